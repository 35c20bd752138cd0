//! A cluster's own certificate authority: a directory with the authority's key, a copy of every
//! certificate that it has issued, and the path that each was written to. No daemon needs it.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SanType, SignatureAlgorithm,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use webpki::EndEntityCert;

use crate::{
    CERTIFICATE_FILE, Certificate, CredentialId, Error, Principal, Role,
    certificate::{MALFORMED, Validity, public_key},
    credential::{AUTHORITY_FILE, Credential, CredentialFiles, KEY_FILE, read_file},
    principal::{split_uri, uri},
    unix_s,
};

const AUTHORITY_KEY_FILE: &str = "ca.key";
const ISSUED: &str = "issued";
const REVOKED: &str = ".revoked";
const KIND: &str = "authority";
const YEAR_S: u64 = 365 * 24 * 3600;
const AUTHORITY_LIFETIME_S: u64 = 30 * YEAR_S;
/// Certificates are backdated by this much, for programs that tolerate no clock skew.
const BACKDATING_S: u64 = 3600;
/// A TLS handshake message is limited to 64 KiB.
const CERTIFICATE_BYTES_MAX: usize = 60 << 10;
/// The file names that QEMU and libnbd look for in a directory, and the files that they link to.
const ALIASES: [(&str, &str); 3] = [
    ("ca-cert.pem", AUTHORITY_FILE),
    ("client-cert.pem", CERTIFICATE_FILE),
    ("client-key.pem", KEY_FILE),
];

/// Describes a credential for an [`Authority`] to issue.
#[derive(Clone, Debug)]
pub struct CredentialSpec {
    /// The principal's cluster and identifier are ignored.
    pub principal: Principal,
    /// The host names and addresses by which NBD clients reach the credential's process.
    pub hosts: Vec<String>,
    pub lifetime: Duration,
}

impl CredentialSpec {
    pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(5 * YEAR_S);

    pub fn new(principal: Principal) -> Self {
        Self { principal, hosts: Vec::new(), lifetime: Self::DEFAULT_LIFETIME }
    }

    /// A spec with the principal, hosts and lifetime of `old`, which an [`Authority`] issued.
    pub fn like(old: &Certificate) -> Self {
        let lifetime_s = old.expires_unix_s.saturating_sub(old.begins_unix_s + BACKDATING_S);
        let (principal, hosts) = (old.principal.clone(), old.hosts.clone());
        Self { principal, hosts, lifetime: Duration::from_secs(lifetime_s) }
    }
}

/// The public half of a key that [`Authority::issue`] made.
struct IssuedKey(Vec<u8>, &'static SignatureAlgorithm);

impl IssuedKey {
    /// `id` covers the curve too, which is `rcgen`'s choice and so may differ between releases.
    fn of(certificate: &CertificateDer, id: CredentialId) -> Option<Self> {
        let key = public_key(certificate)?;
        let curves = [&rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ECDSA_P256_SHA256].into_iter();
        let mut candidates = curves.map(|curve| Self(key.clone(), curve));
        candidates.find(|key| CredentialId::of(&key.subject_public_key_info()) == id)
    }
}

impl PublicKeyData for IssuedKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.1
    }
}

/// Issues and renews a cluster's credentials, and keeps a record of them.
pub struct Authority {
    directory: PathBuf,
    cluster: String,
    certificate: Vec<u8>,
    until_s: u64,
    issuer: Issuer<'static, KeyPair>,
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Issue(error.to_string())
    }
}

fn params(
    hosts: &[String],
    name: &str,
    uris: Vec<String>,
    [now_s, until_s]: [u64; 2],
) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    for uri in uris {
        params.subject_alt_names.push(SanType::URI(uri.try_into()?));
    }
    let date = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
    params.not_before = date(now_s.saturating_sub(BACKDATING_S));
    params.not_after = date(until_s);
    Ok(params)
}

fn authority_params(cluster: &str) -> Result<CertificateParams, Error> {
    let (name, uris) = (format!("Cairn authority of {cluster}"), vec![uri(cluster, KIND, "root")]);
    let mut params = params(&[], &name, uris, [unix_s(), unix_s() + AUTHORITY_LIFETIME_S])?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

fn make_directory(path: &Path) -> Result<(), Error> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(|cause| Error::Write(path.into(), cause))
}

/// Writes a file atomically, and never lets other users read it. A replaced file's owner and group
/// read permission carry over, so that a daemon that is not root can still read the new file.
fn write(directory: &Path, name: &str, bytes: &[u8]) -> Result<(), Error> {
    let (path, temporary) = (directory.join(name), directory.join(format!(".{name}.new")));
    let write = || {
        fs::remove_file(&temporary).ok();
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        if let Ok(old) = fs::metadata(&path) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(Permissions::from_mode(0o600 | old.mode() & 0o040))?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&temporary, &path)?;
        File::open(directory)?.sync_all()
    };
    write().map_err(|cause| Error::Write(path.clone(), cause))
}

impl Authority {
    /// Whether `directory` holds an authority.
    pub fn exists(directory: &Path) -> bool {
        directory.join(AUTHORITY_FILE).symlink_metadata().is_ok()
    }

    /// Creates an authority for `cluster`. Fails if `directory` already holds one.
    pub fn create(directory: &Path, cluster: &str) -> Result<Self, Error> {
        if Self::exists(directory) {
            return Err(Error::Write(directory.into(), io::ErrorKind::AlreadyExists.into()));
        }
        let key = KeyPair::generate()?;
        let certificate = authority_params(cluster)?.self_signed(&key)?;
        make_directory(&directory.join(ISSUED))?;
        write(directory, AUTHORITY_KEY_FILE, key.serialize_pem().as_bytes())?;
        write(directory, AUTHORITY_FILE, certificate.pem().as_bytes())?;
        Self::open(directory)
    }

    pub fn open(directory: &Path) -> Result<Self, Error> {
        let foreign = |file| {
            let text = "was not made by `cairn init`; issue certificates with its own tools";
            Error::Unusable(directory.join(file), text.to_owned())
        };
        let certificate = read_file(directory.join(AUTHORITY_FILE), false)?;
        let describe = || {
            let der = CertificateDer::from_pem_slice(&certificate).ok()?;
            let parsed = EndEntityCert::try_from(&der).ok()?;
            let own = parsed.valid_uri_names().filter_map(split_uri).find(|uri| uri.1 == KIND)?;
            Some((own.0.to_owned(), Validity::of(&der)?.until_s))
        };
        let (cluster, until_s) = describe().ok_or_else(|| foreign(AUTHORITY_FILE))?;
        let key = read_file(directory.join(AUTHORITY_KEY_FILE), true)?;
        let key = KeyPair::from_pem(&String::from_utf8_lossy(&key));
        let key = key.map_err(|_| foreign(AUTHORITY_KEY_FILE))?;
        let issuer = Issuer::new(authority_params(&cluster)?, key);
        Ok(Self { directory: directory.into(), cluster, certificate, until_s, issuer })
    }

    fn sign(&self, spec: &CredentialSpec, key: &impl PublicKeyData) -> Result<Vec<u8>, Error> {
        let principal = Principal { cluster: self.cluster.clone(), ..spec.principal.clone() };
        let now_s = unix_s();
        let until_s = self.until_s.min(now_s.saturating_add(spec.lifetime.as_secs()));
        let mut params = params(&spec.hosts, &principal.name, principal.uris(), [now_s, until_s])?;
        // The key usage extension is left out: QEMU would demand a usage that is meaningless for
        // this key.
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if principal.role == Role::Node || !spec.hosts.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let certificate = params.signed_by(key, &self.issuer)?;
        if certificate.der().len() > CERTIFICATE_BYTES_MAX {
            return Err(Error::Issue("it would be over 60 KiB; name fewer volumes".to_owned()));
        }
        Ok(certificate.pem().into())
    }

    /// Issues a credential with a new key into `directory`, replacing any credential there.
    pub fn issue(&self, spec: &CredentialSpec, directory: &Path) -> Result<Certificate, Error> {
        let key = KeyPair::generate()?;
        // While an authority is being replaced, `ca.crt` lists the old and the new. Keep both.
        let listed = |pem: &[u8]| CertificateDer::pem_slice_iter(pem).flatten().collect::<Vec<_>>();
        let trusted = fs::read(directory.join(AUTHORITY_FILE)).ok();
        let trusted = trusted
            .filter(|pem| listed(&self.certificate).iter().all(|own| listed(pem).contains(own)));
        let files = CredentialFiles {
            certificate: self.sign(spec, &key)?,
            key: key.serialize_pem().into(),
            authorities: trusted.unwrap_or_else(|| self.certificate.clone()),
        };
        let Credential { files, principal, .. } = Credential::new(files, directory)?;

        // Record the credential before it can be used, so that it can always be revoked by name.
        let (issued, record) = (self.directory.join(ISSUED), format!("{}.crt", principal.id));
        [directory, &issued].into_iter().try_for_each(make_directory)?;
        write(&issued, &record, &files.certificate)?;
        write(&issued, &format!("{}.path", principal.id), directory.as_os_str().as_bytes())?;
        write(directory, AUTHORITY_FILE, &files.authorities)?;
        write(directory, KEY_FILE, &files.key)?;
        write(directory, CERTIFICATE_FILE, &files.certificate)?;
        for (alias, file) in ALIASES {
            // The aliases are a convenience, and not every file system has symbolic links.
            symlink(file, directory.join(alias)).ok();
        }
        Certificate::read(&directory.join(CERTIFICATE_FILE))
    }

    /// Signs a new certificate for a key that this authority issued, and writes it to
    /// `directory/file`. A revocation applies to the key, so a revoked credential stays revoked.
    pub fn extend(
        &self,
        spec: &CredentialSpec,
        directory: &Path,
        file: &str,
    ) -> Result<Certificate, Error> {
        let (issued, record) = (self.directory.join(ISSUED), format!("{}.crt", spec.principal.id));
        let old = CertificateDer::from_pem_slice(&read_file(issued.join(&record), false)?).ok();
        let key = old.and_then(|old| IssuedKey::of(&old, spec.principal.id));
        let key = key.ok_or_else(|| Error::Unusable(issued.join(&record), MALFORMED.to_owned()))?;
        let certificate = self.sign(spec, &key)?;
        make_directory(directory)?;
        write(directory, file, &certificate)?;
        write(&issued, &record, &certificate)?;
        Certificate::read(&issued.join(record))
    }

    /// The directory that a credential was written to. Release 0.1.0 kept no record of it.
    pub fn destination(&self, id: CredentialId) -> Option<PathBuf> {
        let bytes = fs::read(self.directory.join(ISSUED).join(format!("{id}.path"))).ok()?;
        Some(OsString::from_vec(bytes).into())
    }

    /// Records a revocation in the authority's `directory`, where it outlives the masters' state.
    pub fn record_revoked(directory: &Path, id: CredentialId, name: &str) -> Result<(), Error> {
        write(&directory.join(ISSUED), &format!("{id}{REVOKED}"), name.as_bytes())
    }

    /// The identifiers and names of the credentials that [`Self::record_revoked`] recorded.
    pub fn revoked(directory: &Path) -> Result<Vec<(CredentialId, String)>, Error> {
        let directory = directory.join(ISSUED);
        let read = || {
            let mut all = Vec::new();
            for entry in fs::read_dir(&directory)? {
                let (file, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
                let id = file.to_str().and_then(|file| file.strip_suffix(REVOKED));
                if let Some(id) = id.and_then(CredentialId::parse) {
                    all.push((id, fs::read_to_string(path)?));
                }
            }
            Ok(all)
        };
        read().map_err(|cause| Error::Read(directory.clone(), cause))
    }

    /// The certificates that the authority in `directory` has issued, sorted by name. Needs no key.
    pub fn issued(directory: &Path) -> Result<Vec<Certificate>, Error> {
        let directory = directory.join(ISSUED);
        let unreadable = |cause| Error::Read(directory.clone(), cause);
        let mut all = Vec::new();
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            if path.extension().is_some_and(|extension| extension == "crt") {
                all.push(Certificate::read(&path)?);
            }
        }
        all.sort_by_key(|it| (it.principal.name.clone(), it.expires_unix_s, it.principal.id));
        Ok(all)
    }
}
