//! `cairn credential` and `cairn init`: issuing, renewing, revoking and listing credentials.

mod config;
pub mod init;
mod issue;
mod records;
mod renew;
mod values;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use cairn_ops_cli::{Console, note, table, time};
use cairn_protocol::pb;
use cairn_security::{Access, Authority, Certificate, CredentialId, Principal};
use serde_json::json;

pub use self::config::{ADMIN, AUTHORITY, CONFIG_FILE, CREDENTIALS, Config};
use self::values::{describe, now, read_certificate};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a credential with the cluster's authority; this needs no running cluster
    Issue(issue::Options),
    /// Extend credentials' certificates, keeping their keys and rights; this needs no running cluster
    Renew(renew::Options),
    /// Revoke a credential permanently, and close its open connections
    Revoke {
        /// Its identifier, its directory or certificate, or a name, for all of that name
        #[arg(value_name = "NAME|ID|PATH")]
        which: String,
    },
    /// List the credentials that were issued or revoked
    List,
    /// Replace the key that signs capabilities, as the masters do daily
    RotateKey {
        /// End the earlier keys at once; clients then wait for the masters to renew
        #[arg(long)]
        retire: bool,
    },
}

fn issued(config: &Config) -> Result<Vec<Certificate>> {
    Ok(config.authority.as_deref().map(Authority::issued).transpose()?.unwrap_or_default())
}

pub fn run(command: Command, config: &Config, console: Console) -> Result<()> {
    match command {
        Command::Issue(options) => issue::run(options, config, console),
        Command::Renew(options) => renew::run(options, config, console),
        Command::Revoke { which } => revoke(&which, config, console),
        Command::List => list(config, console),
        Command::RotateKey { retire } => {
            config.call(pb::RotateKey { retire })?;
            console.report(json!({ "retired": retire }), "The masters sign with a new key.")
        }
    }
}

fn revocation(credentials: &[(CredentialId, String)]) -> pb::Revoke {
    let one = |(id, name): &(CredentialId, String)| pb::Revocation {
        id: id.0.into(),
        name: name.clone(),
        unix_s: 0,
    };
    pb::Revoke { credentials: credentials.iter().map(one).collect() }
}

/// Tells restored masters of the revocations that the authority has noted since their backup.
pub fn repeat_revocations(config: &Config) -> Result<()> {
    let Some(authority) = config.authority.as_deref().filter(|path| path.exists()) else {
        note("The authority is not here. Revoke again what was revoked after the backup.");
        return Ok(());
    };
    let (mut lost, known) = (Authority::revoked(authority)?, config.call(pb::GetTrust::default())?);
    lost.retain(|(id, _)| known.revoked.iter().all(|it| it.id[..] != id.0));
    if !lost.is_empty() {
        config.call(revocation(&lost))?;
    }
    Ok(())
}

fn revoke(which: &str, config: &Config, console: Console) -> Result<()> {
    let (id, path) = (CredentialId::parse(which), Path::new(which));
    let known = issued(config)?.into_iter().map(|it| (it.principal.id, it.principal.name));
    let mut chosen: Vec<_> = known.filter(|it| it.1 == which || Some(it.0) == id).collect();
    if chosen.is_empty() && path.exists() {
        let Principal { id, name, .. } = read_certificate(path)?.principal;
        chosen.push((id, name));
    } else if chosen.is_empty() {
        let unknown = || {
            format!(
                "no credential is known as {which:?}; see `cairn credential list`, or give its \
                 identifier or the path of its certificate"
            )
        };
        chosen.push((id.with_context(unknown)?, String::new()));
    }
    config.call(revocation(&chosen))?;
    if let Some(authority) = &config.authority
        && let Err(error) =
            chosen.iter().try_for_each(|(id, name)| Authority::record_revoked(authority, *id, name))
    {
        note(&format!("{error}; revoke it again if the masters are restored from an older backup"));
    }
    let items: Vec<_> =
        chosen.iter().map(|(id, name)| json!({ "name": name, "id": id.to_string() })).collect();
    let lines =
        chosen.iter().map(|(id, name)| format!("Revoked {}.\n", format!("{name} {id}").trim()));
    console.report(json!({ "revoked": items }), lines.collect::<String>())
}

fn list(config: &Config, console: Console) -> Result<()> {
    let revoked = config.call(pb::GetTrust::default())?.revoked.into_iter();
    let mut revoked: BTreeMap<_, _> =
        revoked.filter_map(|it| Some((CredentialId::from_bytes(&it.id)?, it.name))).collect();
    let now_s = now().as_secs();
    let (mut items, mut rows) = (Vec::new(), Vec::new());
    for certificate in issued(config)? {
        let Principal { role, name, volumes, id, .. } = &certificate.principal;
        let state = match revoked.remove(id) {
            Some(_) => "revoked",
            None if certificate.expires_unix_s < now_s => "expired",
            None if certificate.is_expiring => "expiring",
            None => "valid",
        };
        let mark = |access| if access == Access::Read { " (read-only)" } else { "" };
        let volumes: Vec<_> = volumes.iter().map(|(name, &it)| name.clone() + mark(it)).collect();
        let (role, until) = (role.name().to_owned(), time(certificate.expires_unix_s));
        rows.push([name.clone(), role, id.to_string(), state.into(), until, volumes.join(", ")]);
        let mut item = describe(&certificate);
        item["state"] = state.into();
        items.push(item);
    }
    // What another authority issued is known only from its revocation.
    for (id, name) in revoked {
        items.push(json!({ "name": name, "id": id.to_string(), "state": "revoked" }));
        let none = String::new;
        rows.push([name, none(), id.to_string(), "revoked".into(), none(), none()]);
    }
    console.report(items.into(), table(["NAME", "ROLE", "ID", "STATE", "EXPIRES", "VOLUMES"], rows))
}
