//! `cairn credential renew`: extends certificates, and keeps their keys and rights.

use std::{fmt::Write, time::Duration};

use anyhow::{Result, ensure};
use cairn_ops_cli::{Console, time};
use cairn_security::{CERTIFICATE_FILE, Certificate, Order, Principal, Role};
use serde_json::json;

use super::{
    describe, now, parse_holder, parse_life,
    records::{Location, Records},
};
use crate::config::Config;

/// A directory beside the authority, for the certificates of credentials that are not on this
/// machine.
const RENEWED: &str = "renewed";

#[derive(clap::Args)]
pub struct Options {
    /// Whose
    #[arg(value_name = "NAME", value_parser = parse_holder, required_unless_present = "all")]
    names: Vec<String>,
    /// All that the authority has issued, except short-lived ones that have expired and are no node's
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// How long they last from now [default: as long as each did]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_life)]
    life: Option<Duration>,
}

/// Whether `old` was temporary access that has expired, which `--all` must not bring back.
fn has_lapsed(old: &Certificate) -> bool {
    // Release 0.1.0 read the clock twice, so its default life can be a second short.
    let is_short = Order::like(old).life + Duration::from_secs(60) < Order::DEFAULT_LIFE;
    is_short && old.principal.role != Role::Node && old.expires_unix_s < now().as_secs()
}

pub fn run(options: Options, config: &Config, console: Console) -> Result<()> {
    let records = Records::open(config)?;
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
        if options.all && has_lapsed(old) {
            writeln!(text, "Left out {principal}, which has expired; to renew it, name it.")?;
            left_out.push(describe(old));
            continue;
        }
        let mut order = Order::like(old);
        order.life = options.life.unwrap_or(order.life);
        match records.authority.extend(&order, &directory, &file) {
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
