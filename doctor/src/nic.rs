//! `cairn nic`: self-tests of this machine's RDMA NIC, which need no cluster.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::parse_ip;
use cairn_fabric::{CheckResult, RdmaConfig};
use cairn_ops_cli::{Console, table};
use serde_json::json;

/// Enough for the largest self-test, and little enough to run beside a daemon.
const MEMORY_BYTES: usize = 16 << 20;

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
    json: bool,
) -> Result<()> {
    let mut settings = node.or_else(|| Some(RdmaConfig::new(address?, 1))).context(
        "give the NIC's address, or --config with the file of a BlockServer or ChunkServer",
    )?;
    settings.address = address.unwrap_or(settings.address);
    (settings.enabled, settings.memory_bytes) = (Some(true), MEMORY_BYTES);

    let rows: Vec<_> = (cairn_fabric::qualify(&settings).into_iter())
        .map(|(check, outcome)| match outcome {
            CheckResult::Passed(detail) => [check.into(), "passed".into(), detail],
            CheckResult::Absent(detail) => [check.into(), "absent".into(), detail],
            CheckResult::Failed(detail) => [check.into(), "failed".into(), detail],
        })
        .collect();
    let items = rows
        .iter()
        .map(|[check, result, detail]| json!({"check": check, "result": result, "detail": detail}));
    Console::new(json)
        .report(items.collect(), table(["CHECK", "RESULT", "DETAIL"], rows.clone()))?;
    let failed: Vec<_> = (rows.iter().filter(|[_, result, _]| result == "failed"))
        .map(|[check, _, detail]| format!("{check}: {detail}"))
        .collect();
    ensure!(failed.is_empty(), "the NIC does not qualify; {}", failed.join("; "));
    Ok(())
}
