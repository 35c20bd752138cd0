//! `cairn doctor`: checks this host and the cluster, and gives a remedy for each problem. It
//! changes nothing, and can run beside a daemon. `cairn nic` runs the NIC's self-tests alone.

mod cluster;
mod daemon;
mod disks;
mod findings;
mod host;
mod huge_pages;
pub mod nic;
mod nics;
mod pfc;

use std::process::ExitCode;

use anyhow::Result;
use cairn_config::ClientConfig;
use cairn_ops_cli::Console;

use self::findings::{Findings, Severity::Failed};
pub use self::{cluster::unscrapable_nodes, daemon::Daemon};

#[derive(clap::Args)]
pub struct Options {
    /// Check only this host
    #[arg(long, conflicts_with = "cluster")]
    host: bool,
    /// Check only the cluster
    #[arg(long)]
    cluster: bool,
}

/// `config` is the outcome of loading the configuration, if one was named.
pub fn run(
    options: &Options,
    config: Result<Option<(ClientConfig, Option<Daemon>)>>,
    console: Console,
) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let config = config.unwrap_or_else(|error| {
        findings.add_error(Failed, "configuration", error, "correct that");
        None
    });
    let daemon = config.as_ref().and_then(|(_, daemon)| daemon.as_ref());
    if !options.cluster {
        host::check(daemon, &mut findings);
        nics::check(daemon, &mut findings);
        disks::check(daemon, &mut findings);
    }
    match &config {
        _ if options.host => {}
        Some((client, _)) => cluster::check(client, &mut findings)?,
        None if options.cluster => {
            let remedy = "give --config FILE, or set CAIRN_CONFIG";
            findings.fail("cluster", "no usable configuration names one", remedy);
        }
        None => findings.skip("cluster", "no usable configuration names one; give --config FILE"),
    }
    console.report(findings.to_json(), findings.to_text())?;
    Ok(if findings.count(Failed) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
