//! `cairn nic`: self-tests of this machine's RDMA NIC, which need no cluster.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::parse_ip;
use cairn_fabric::{CheckResult, RdmaConfig};
use cairn_ops_cli::{Console, table};
use serde_json::json;

use crate::nics::self_test;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Try everything that Cairn asks of an RDMA NIC, through loopback queue pairs
    Qualify {
        /// The NIC's address [default: that of the node which --config describes]
        #[arg(value_parser = parse_ip)]
        address: Option<IpAddr>,
    },
}

/// `node` is from the file that `--config` or the environment names.
pub fn run(
    Command::Qualify { address }: Command,
    node: Option<RdmaConfig>,
    console: Console,
) -> Result<()> {
    let mut settings = node.or_else(|| Some(RdmaConfig::new(address?, 1))).context(
        "give the NIC's address, or --config with the file of a BlockServer or ChunkServer",
    )?;
    settings.address = address.unwrap_or(settings.address);

    let (mut items, mut rows, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (check, outcome) in self_test(settings) {
        let (result, detail) = match outcome {
            CheckResult::Passed(detail) => ("passed", detail),
            CheckResult::Absent(detail) => ("absent", detail),
            CheckResult::Failed(detail) => ("failed", detail),
        };
        failed.extend((result == "failed").then(|| format!("{check}: {detail}")));
        items.push(json!({ "check": check, "result": result, "detail": detail }));
        rows.push([check.into(), result.into(), detail]);
    }
    console.report(items.into(), table(["CHECK", "RESULT", "DETAIL"], rows))?;
    ensure!(failed.is_empty(), "the NIC does not qualify; {}", failed.join("; "));
    Ok(())
}
