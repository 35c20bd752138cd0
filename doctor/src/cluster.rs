//! Checks the cluster from this host: the credential, the cluster's health and its reachability.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use cairn_admin::{cluster::has_role, upgrade::complete_status};
use cairn_config::ClientConfig;
use cairn_ops_cli::{count, time};
use cairn_protocol::{
    control::{Code, MasterError},
    pb::{self, NodeStatus, status::Health},
};
use cairn_sdk::Connection;
use cairn_security::{CERTIFICATE_FILE, Certificate, Role};
use futures_util::{StreamExt, stream};
use tokio::{net::TcpStream, time::timeout};

use crate::findings::Findings;
use crate::findings::Severity::{Failed, Warning};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECTIONS_AT_ONCE: usize = 64;

pub fn check(config: &ClientConfig, findings: &mut Findings) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match Connection::open_on(config, control.handle()) {
        Err(error) => findings.add_error(Failed, "credential", error, "issue a new one"),
        Ok(connection) => {
            check_credential(config, findings);
            if let Err(error) = control.block_on(check_masters(connection, findings)) {
                explain(error, findings);
            }
        }
    }
    control.shutdown_background();
    Ok(())
}

async fn check_masters(connection: Connection, findings: &mut Findings) -> Result<(), MasterError> {
    if connection.fabric.guard.principal().is_some_and(|it| it.role == Role::Client) {
        connection.masters.join().await?;
        findings.ok("masters", "they answer; a client's credential sees no more");
    } else {
        let mut status = connection.masters.call(pb::GetStatus {}).await?;
        complete_status(&mut status);
        check_status(&status, findings);
        check_reachability(&status, findings).await;
    }
    Ok(())
}

/// Says why the masters gave no answer.
fn explain(error: MasterError, findings: &mut Findings) {
    let (check, remedy) = match error {
        _ if error.is_outage() => ("masters", "start them"),
        MasterError::Distrusted(_) | MasterError::Refused { code: Code::Denied, .. } => {
            findings.0.retain(|it| it.check != "credential");
            ("credential", "issue a new one")
        }
        _ => ("masters", "check `masters` in the configuration"),
    };
    findings.add_error(Failed, check, error, remedy);
}

fn is_loopback(address: &str) -> bool {
    address.parse().is_ok_and(|at: SocketAddr| at.ip().is_loopback())
        || address.starts_with("localhost:")
}

/// The nodes whose metrics only their own host can read, in a cluster of several hosts.
pub fn unscrapable_nodes(status: &pb::Status) -> impl Iterator<Item = &pb::NodeStatus> {
    let is_spread =
        status.nodes.iter().any(|it| !it.address.is_empty() && !is_loopback(&it.address));
    status.nodes.iter().filter(move |node| is_spread && is_loopback(&node.metrics))
}

fn check_credential(config: &ClientConfig, findings: &mut Findings) {
    let read = config.credential.as_ref().map(|it| Certificate::read(&it.join(CERTIFICATE_FILE)));
    let Some(Ok(Certificate { principal, expires_unix_s, is_expiring, .. })) = read else { return };
    let detail = format!("{principal} expires {}", time(expires_unix_s));
    match is_expiring {
        false => findings.ok("credential", &detail),
        true => {
            findings.warn("credential", &detail, "renew it with `cairn credential issue --renew`")
        }
    }
}

fn joined<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    words.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}

fn check_status(status: &pb::Status, findings: &mut Findings) {
    if status.health() == Health::Ok {
        let nodes = count(status.nodes.len() as u64, "node");
        findings.ok("health", &format!("{nodes}, led by {}", status.master_leader));
    }
    // The worst comes first.
    for (nth, problem) in status.problems.iter().enumerate() {
        let severity = if nth == 0 && status.health() != Health::Ok { Failed } else { Warning };
        findings.add_error(severity, "health", problem, "see `cairn status`");
    }
    let having = |role| status.nodes.iter().filter(move |node| has_role(node, role));
    let domains: BTreeSet<_> = having("chunkserver").map(|node| &node.failure_domain).collect();
    for (check, noun, number, min, remedy) in [
        ("masters", "master", having("master").count(), 3, "run three, with `cairn master add`"),
        ("blockservers", "BlockServer", having("blockserver").count(), 2, "start another"),
        ("domains", "failure domain", domains.len(), 3, "add a ChunkServer on another machine"),
    ] {
        let detail = count(number as u64, noun);
        match number >= min {
            true => findings.ok(check, &detail),
            false => findings.warn(check, &(detail + ", so one failure can stop I/O"), remedy),
        }
    }
    let releases: BTreeSet<_> =
        status.nodes.iter().map(|it| &it.version).filter(|it| !it.is_empty()).collect();
    match releases.len() {
        ..=1 => findings.ok("releases", &joined(releases)),
        _ => findings.warn(
            "releases",
            &joined(releases),
            "`cairn upgrade status` says who runs which",
        ),
    }
    let hidden = joined(unscrapable_nodes(status).map(|node| &node.name));
    if !hidden.is_empty() {
        let detail = format!("only their own hosts can scrape {hidden}");
        findings.warn("metrics", &detail, "set `metrics` to an address that Prometheus reaches");
    }
}

/// Connects to each node's data port, which a firewall may block even if the masters' is open.
async fn check_reachability(status: &pb::Status, findings: &mut Findings) {
    let try_connect = async |node: &NodeStatus| {
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&node.address)).await;
        (!matches!(connected, Ok(Ok(_)))).then(|| format!("{} at {}", node.name, node.address))
    };
    let nodes = status.nodes.iter().filter(|node| node.up && !node.address.is_empty());
    let answers: Vec<_> =
        stream::iter(nodes).map(try_connect).buffered(CONNECTIONS_AT_ONCE).collect().await;
    let unreachable = joined(answers.iter().flatten());
    if unreachable.is_empty() {
        let servers = count(answers.len() as u64, "server");
        return findings.ok("network", &format!("this host reaches {servers}"));
    }
    let remedy = "open those ports in the firewall, or correct `advertise`";
    findings.fail("network", &format!("this host cannot connect to {unreachable}"), remedy);
}
