//! `cairn credential renew`: extends certificates, and keeps their keys and rights.

use std::{fmt::Write, time::Duration};

use anyhow::{Result, ensure};
use cairn_ops_cli::{Console, time};
use cairn_security::{CERTIFICATE_FILE, Certificate, CredentialSpec, Principal, Role};
use serde_json::json;

use crate::config::Config;
use crate::records::{AuthorityRecords, Location};
use crate::values::{describe, now, parse_credential_name, parse_lifetime};

/// A directory beside the authority, for the certificates of credentials that are not on this
/// machine.
const RENEWED: &str = "renewed";

#[derive(clap::Args)]
pub struct Options {
    /// Whose
    #[arg(value_name = "NAME", value_parser = parse_credential_name, required_unless_present = "all")]
    names: Vec<String>,
    /// All that the authority has issued, except short-lived ones that have expired and are no node's
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// How long they last from now [default: as long as each did]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_lifetime)]
    life: Option<Duration>,
}

/// Whether `old` was temporary access that has expired, which `--all` must not bring back.
fn is_expired_short_lived(old: &Certificate) -> bool {
    // Release 0.1.0 read the clock twice, so its default life can be a second short.
    let is_short = CredentialSpec::like(old).lifetime + Duration::from_secs(60)
        < CredentialSpec::DEFAULT_LIFETIME;
    is_short && old.principal.role != Role::Node && old.expires_unix_s < now().as_secs()
}

pub fn run(options: Options, config: &Config, console: Console) -> Result<()> {
    let records = AuthorityRecords::open(config)?;
    for name in &options.names {
        ensure!(
            records.named(name, None).next().is_some(),
            "this authority has issued no credential named {name}; see `cairn credential list`"
        );
    }
    let (mut renewed, mut left_out, mut text) = (Vec::new(), Vec::new(), String::new());
    let mut failures = Vec::new();
    for old in &records.issued {
        let principal @ Principal { name, id, .. } = &old.principal;
        if !options.all && !options.names.contains(name) {
            continue;
        }
        let (directory, file, is_installed) = match records.locate(principal) {
            Location::Directory(directory) => (directory, CERTIFICATE_FILE.to_owned(), true),
            Location::Unknown => (records.base.join(RENEWED), format!("{name}-{id}.crt"), false),
            Location::Replaced => {
                writeln!(text, "Left out {principal} ({id}), which a later one has replaced.")?;
                left_out.push(describe(old));
                continue;
            }
        };
        if options.all && is_expired_short_lived(old) {
            writeln!(text, "Left out {principal}, which has expired; to renew it, name it.")?;
            left_out.push(describe(old));
            continue;
        }
        let mut spec = CredentialSpec::like(old);
        spec.lifetime = options.life.unwrap_or(spec.lifetime);
        match records.authority.extend(&spec, &directory, &file) {
            Ok(new) => {
                let (path, until) = (directory.join(file), time(new.expires_unix_s));
                writeln!(text, "Renewed {principal} until {until}: {path:?}")?;
                if !is_installed {
                    text += "  Its directory was not found; copy that file over its tls.crt.\n";
                }
                let mut item = describe(&new);
                item["installed"] = is_installed.into();
                item["certificate"] = path.to_string_lossy().into();
                renewed.push(item);
            }
            Err(error) => failures.push(format!("cannot renew {principal}: {error}")),
        }
    }
    text += "Where a credential is used on another machine, copy the certificate over its tls.crt.\n\
             Running daemons take it into use within a second.";
    console.report(json!({ "renewed": renewed, "left_out": left_out }), text)?;
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
