//! `cairn credential issue`: makes a credential, or replaces one with a new key.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::parse_name;
use cairn_ops_cli::{Console, time};
use cairn_protocol::pb;
use cairn_security::{
    ALL_VOLUMES, Access, CERTIFICATE_FILE, Certificate, CredentialSpec, Principal, Role,
};

use crate::config::{CONFIG_FILE, Config, write_config};
use crate::records::AuthorityRecords;
use crate::values::{describe, now, parse_credential_name, parse_lifetime};

/// How long to wait for the masters' clock.
const CLOCK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// Whom it is for, as the audit log will say
    #[arg(value_parser = parse_credential_name)]
    name: String,
    /// node, admin, read-only or client [default: client]
    #[arg(long)]
    role: Option<Role>,
    /// A volume that a client may read and write, or '*' for all
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_volume)]
    volume: Vec<String>,
    /// One that it may only read
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_volume)]
    read_only_volume: Vec<String>,
    /// For a gateway that serves NBD over TLS: a name or address by which its clients reach it
    #[arg(long, value_delimiter = ',', value_parser = parse_host)]
    host: Vec<String>,
    /// How long it lasts [default: 1825d]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_lifetime)]
    life: Option<Duration>,
    /// Where to put it [default: credentials/NAME beside the authority]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace the one of this name with a new key, keeping its directory and whatever is not given
    /// here. The old one stays valid until it is revoked
    #[arg(long)]
    renew: bool,
}

fn parse_volume(text: &str) -> Result<String> {
    if text == ALL_VOLUMES { Ok(text.to_owned()) } else { parse_name("volume", text) }
}

fn parse_host(text: &str) -> Result<String> {
    let is_name = text.split('.').all(|label| {
        !label.is_empty() && label.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
    });
    let is_host = is_name || text.parse::<IpAddr>().is_ok();
    ensure!(is_host, "give a host's name or IP address, without a port");
    Ok(text.to_lowercase())
}

impl Options {
    fn volumes(&self) -> Result<BTreeMap<String, Access>> {
        let mut volumes = BTreeMap::new();
        let readable = self.read_only_volume.iter().map(|name| (name, Access::Read));
        for (name, access) in readable.chain(self.volume.iter().map(|it| (it, Access::Write))) {
            let earlier = volumes.insert(name.clone(), access);
            ensure!(earlier.is_none_or(|it| it == access), "{name} is both writable and read-only");
        }
        Ok(volumes)
    }

    fn directory(&self, records: &AuthorityRecords) -> Result<PathBuf> {
        match &self.out {
            Some(out) => std::path::absolute(out).context("--out is empty"),
            None if self.renew => records.directory_to_renew(&self.name, self.role),
            None => Ok(records.default_directory(&self.name)),
        }
    }
}

/// The time to record in a grant. The masters compare it with the time of a volume's deletion, so
/// their clock is preferred. Without them, this machine's is used.
fn grant_time_ms(config: &Config) -> u64 {
    match config.call_within(CLOCK_TIMEOUT, pb::Hello {}) {
        Ok(reply) if reply.unix_ms != 0 => reply.unix_ms,
        _ => now().as_millis().try_into().unwrap_or(u64::MAX),
    }
}

pub fn run(options: Options, config: &Config, console: Console) -> Result<()> {
    let records = AuthorityRecords::open(config)?;
    let (path, volumes) = (options.directory(&records)?, options.volumes()?);
    let is_occupied = path.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    let present = Certificate::read(&path.join(CERTIFICATE_FILE)).ok();
    // Rights come from the authority's record, since a credential's user can edit its directory.
    let mut earlier = records.named(&options.name, options.role).filter(|_| options.renew);
    let earlier = match &present {
        Some(present) => earlier.find(|it| it.principal.id == present.principal.id),
        None => earlier.max_by_key(|it| (it.begins_unix_s, it.principal.granted_unix_ms)),
    };
    let mut spec = earlier.map(CredentialSpec::like).unwrap_or_else(|| {
        let hosts = present.as_ref().map(|it| it.hosts.clone()).unwrap_or_default();
        let principal = Principal::new(options.role.unwrap_or(Role::Client), &options.name);
        CredentialSpec { hosts, ..CredentialSpec::new(principal) }
    });
    spec.lifetime = options.life.unwrap_or(spec.lifetime);
    if !options.host.is_empty() {
        spec.hosts = options.host;
    }
    let principal = &mut spec.principal;
    match principal.role {
        Role::Client => ensure!(
            !(volumes.is_empty() && principal.volumes.is_empty()),
            "a client needs --volume NAME or --read-only-volume NAME; for others give --role"
        ),
        _ => ensure!(
            volumes.is_empty(),
            "only a client's credential names volumes; use --role client"
        ),
    }
    if is_occupied {
        ensure!(
            present.is_some_and(|it| it.principal.subject() == principal.subject()),
            "{path:?} holds something other than {principal}; choose an empty --out"
        );
        ensure!(options.renew, "{path:?} holds {principal} already; add --renew to replace it");
    }
    if volumes.keys().any(|name| name != ALL_VOLUMES) {
        principal.granted_unix_ms = grant_time_ms(config);
    }
    if !volumes.is_empty() {
        principal.volumes = volumes;
    }
    let issued = records.authority.issue(&spec, &path)?;
    write_config(&path, &config.client.masters, &[("credential", ".")])?;
    let mut report = describe(&issued);
    report["directory"] = path.to_string_lossy().into();
    let text = format!(
        "Issued {} ({}) in {path:?}. It expires {}.\nName that directory as `credential` in a \
         configuration, or use the {CONFIG_FILE} in it.",
        issued.principal,
        issued.principal.id,
        time(issued.expires_unix_s)
    );
    console.report(report, text)
}
