//! The identity and rights in a credential, and the URIs that encode them in a certificate.

use std::{collections::BTreeMap, str::FromStr};

use cairn_protocol::names;

use crate::sha256;

const SCHEME: &str = "cairn://";
const WRITABLE: &str = "volume";
const READABLE: &str = "read-only-volume";
/// This URI has another scheme, so that release 0.1.0 ignores it.
const GRANTED: &str = "urn:cairn:granted:";
/// The wildcard that grants access to every volume.
pub const ALL_VOLUMES: &str = "*";

/// The kind of a credential, which decides the calls that it may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A master, BlockServer or ChunkServer.
    Node,
    Admin,
    /// Sees the cluster's state, and no volume's contents.
    ReadOnly,
    /// Uses the volumes that its credential names.
    Client,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Admin => "admin",
            Self::ReadOnly => "read-only",
            Self::Client => "client",
        }
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut roles = [Self::Node, Self::Admin, Self::ReadOnly, Self::Client].into_iter();
        let role = roles.find(|role| role.name().eq_ignore_ascii_case(text));
        role.ok_or_else(|| format!("{text:?} is not one of node, admin, read-only and client"))
    }
}

/// What may be done with a volume's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    Read,
    Write,
}

/// The first half of the SHA-256 of a credential's public key. Revoking it therefore covers every
/// certificate for that key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{:032x}", u128::from_be_bytes(*_0))]
pub struct CredentialId(pub [u8; 16]);

impl CredentialId {
    pub(crate) fn of(public_key: &[u8]) -> Self {
        Self(*sha256(public_key).first_chunk().expect("32 bytes"))
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    /// Parses the 32 hexadecimal digits that `Display` prints.
    pub fn parse(text: &str) -> Option<Self> {
        let is_hex = text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        u128::from_str_radix(text, 16).ok().filter(|_| is_hex).map(|id| Self(id.to_be_bytes()))
    }
}

/// The identity and rights that a credential proves. Its names pass `names::check`, so they are
/// safe to print.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("the {} credential {name}", role.name())]
pub struct Principal {
    /// Keeps clusters apart that share an authority.
    pub cluster: String,
    pub role: Role,
    pub name: String,
    /// The volumes that a client may use, by name or as [`ALL_VOLUMES`].
    pub volumes: BTreeMap<String, Access>,
    /// When `volumes` were granted, in milliseconds since 1970.
    pub granted_unix_ms: u64,
    pub id: CredentialId,
}

impl Principal {
    /// A principal without a key. Its identifier is derived from its name.
    pub fn new(role: Role, name: &str) -> Self {
        let (cluster, id) = ("cairn".to_owned(), CredentialId::of(name.as_bytes()));
        let (volumes, granted_unix_ms) = (BTreeMap::new(), 0);
        Self { cluster, role, name: name.to_owned(), volumes, granted_unix_ms, id }
    }

    pub fn with_volume(mut self, volume: &str, access: Access) -> Self {
        self.volumes.insert(volume.to_owned(), access);
        self
    }

    /// An upper bound on the access to `volume`, which ignores when the grant was made. Use
    /// [`Self::access_to`] to authorize a call.
    pub fn access(&self, volume: &str) -> Access {
        self.access_to(volume, 0)
    }

    /// The principal's access to the contents of a volume and of its snapshots.
    /// `name_freed_unix_ms` is when an earlier volume of that name was deleted, or 0. A grant from
    /// before the deletion covers only the earlier volume.
    pub fn access_to(&self, volume: &str, name_freed_unix_ms: u64) -> Access {
        let named = |name| self.volumes.get(name).copied().unwrap_or(Access::None);
        let is_outdated = name_freed_unix_ms != 0 && self.granted_unix_ms <= name_freed_unix_ms;
        match self.role {
            Role::Client if is_outdated => named(ALL_VOLUMES),
            Role::Node | Role::Admin => Access::Write,
            Role::ReadOnly => Access::None,
            Role::Client => named(volume).max(named(ALL_VOLUMES)),
        }
    }

    /// Explains that the grant for `volume` was for a deleted volume of the same name.
    pub fn outdated_grant_message(&self, volume: &str) -> String {
        format!(
            "was issued for an earlier volume named {volume}, which has been deleted; for this one \
             run `cairn credential issue {} --renew` and name its volumes",
            self.name
        )
    }

    /// The hash of the role and name, to which capabilities are bound. A renewal keeps it.
    pub fn subject(&self) -> [u8; 32] {
        sha256(format!("{}/{}", self.role.name(), self.name).as_bytes())
    }

    pub fn uris(&self) -> Vec<String> {
        let volumes = self.volumes.iter().filter_map(|(name, access)| match access {
            Access::None => None,
            Access::Read => Some((READABLE, name)),
            Access::Write => Some((WRITABLE, name)),
        });
        let claims = [(self.role.name(), &self.name)].into_iter().chain(volumes);
        let granted =
            (self.granted_unix_ms != 0).then(|| format!("{GRANTED}{}", self.granted_unix_ms));
        claims.map(|(kind, name)| uri(&self.cluster, kind, name)).chain(granted).collect()
    }

    /// Ignores URIs of other schemes. An unknown `cairn://` URI might be a restriction, so it is an
    /// error. `granted_unix_ms` is the default, for when no URI gives the time of the grant.
    pub fn from_uris<'a>(
        uris: impl IntoIterator<Item = &'a str>,
        mut granted_unix_ms: u64,
        id: CredentialId,
    ) -> Result<Self, String> {
        let (mut cluster, mut holder, mut volumes) = (None, None, BTreeMap::new());
        for text in uris {
            let malformed =
                || format!("has the malformed URI {:?}", text.get(..200).unwrap_or(text));
            if let Some(time) = text.strip_prefix(GRANTED) {
                granted_unix_ms = time.parse().map_err(|_| malformed())?;
            }
            if !text.starts_with(SCHEME) {
                continue;
            }
            let (uri_cluster, kind, name) = split_uri(text).ok_or_else(malformed)?;
            if *cluster.get_or_insert(uri_cluster) != uri_cluster {
                return Err("names two clusters".to_owned());
            }
            if kind == WRITABLE || kind == READABLE {
                let access = if kind == WRITABLE { Access::Write } else { Access::Read };
                let known = volumes.entry(name.to_owned()).or_insert(access);
                *known = access.max(*known);
            } else if name == ALL_VOLUMES {
                return Err(malformed());
            } else if holder.replace((kind.parse().map_err(|_| malformed())?, name)).is_some() {
                return Err("names two roles".to_owned());
            }
        }
        let (cluster, (role, name)) = cluster.zip(holder).ok_or(
            "names no role; it needs a URI such as cairn://CLUSTER/node/NAME among its subject's \
             alternative names",
        )?;
        if role != Role::Client && !volumes.is_empty() {
            return Err("names volumes, which only a client's may".to_owned());
        }
        let (cluster, name) = (cluster.to_owned(), name.to_owned());
        Ok(Self { cluster, role, name, volumes, granted_unix_ms, id })
    }
}

pub(crate) fn uri(cluster: &str, kind: &str, name: &str) -> String {
    format!("{SCHEME}{cluster}/{kind}/{name}")
}

pub(crate) fn split_uri(text: &str) -> Option<(&str, &str, &str)> {
    let (cluster, rest) = text.strip_prefix(SCHEME)?.split_once('/')?;
    let (kind, name) = rest.split_once('/')?;
    let is_name = |text| names::check("", text).is_ok();
    (is_name(cluster) && (is_name(name) || name == ALL_VOLUMES)).then_some((cluster, kind, name))
}
