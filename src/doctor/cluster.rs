//! Checks the cluster from this host: the credential, the cluster's health and its reachability.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use cairn_ops_cli::{count, time};
use cairn_protocol::{
    control::{Code, MasterError},
    pb::{self, NodeStatus, status::Health},
};
use cairn_security::{CERTIFICATE_FILE, Certificate, Role};
use futures_util::{StreamExt, stream};
use tokio::{net::TcpStream, time::timeout};

use super::{Findings, Verdict};
use crate::{config::Config, node::overview::hidden_nodes};

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const CONNECTIONS_AT_ONCE: usize = 64;

pub fn check(config: &Config, findings: &mut Findings) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match config.reach(control.handle()) {
        Err(error) => {
            findings.relay(Verdict::Failed, "credential", &format!("{error:#}"), "issue a new one")
        }
        Ok((masters, fabric)) => control.block_on(async {
            credential(config, findings);
            let is_client = fabric.guard.principal().is_some_and(|it| it.role == Role::Client);
            let status = match is_client {
                true => masters.join().await.map(|_| None),
                false => masters.call(pb::GetStatus {}).await.map(Some),
            };
            match status {
                Err(error) => {
                    let (check, remedy) = match &error {
                        _ if error.is_outage() => ("masters", "start them"),
                        MasterError::Distrusted(_)
                        | MasterError::Refused { code: Code::Denied, .. } => {
                            findings.0.retain(|it| it.check != "credential");
                            ("credential", "issue a new one")
                        }
                        _ => ("masters", "check `masters` in the configuration"),
                    };
                    findings.relay(Verdict::Failed, check, &error.to_string(), remedy)
                }
                Ok(None) => {
                    findings.ok("masters", "they answer; a client's credential sees no more")
                }
                Ok(Some(mut status)) => {
                    cairn_ops_cli::complete_status(&mut status);
                    judge(&status, findings);
                    reach(&status, findings).await;
                }
            }
        }),
    }
    control.shutdown_background();
    Ok(())
}

fn credential(config: &Config, findings: &mut Findings) {
    let read = config.credential.as_ref().map(|it| Certificate::read(&it.join(CERTIFICATE_FILE)));
    let Some(Ok(Certificate { principal, expires_unix_s, is_expiring, .. })) = read else { return };
    let detail = format!("{principal} expires {}", time(expires_unix_s));
    match is_expiring {
        false => findings.ok("credential", detail),
        true => findings.fault(
            Verdict::Warning,
            "credential",
            detail,
            "renew it with `cairn credential issue --renew`",
        ),
    }
}

fn joined<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    words.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}

fn judge(status: &pb::Status, findings: &mut Findings) {
    if status.health() == Health::Ok {
        findings.ok(
            "health",
            format!(
                "{}, led by {}",
                count(status.nodes.len() as u64, "node"),
                status.master_leader
            ),
        );
    }
    // The worst comes first.
    for (nth, problem) in status.problems.iter().enumerate() {
        let is_grave = nth == 0 && status.health() != Health::Ok;
        let verdict = if is_grave { Verdict::Failed } else { Verdict::Warning };
        findings.relay(verdict, "health", problem, "see `cairn status`");
    }
    let having = |role: &'static str| {
        status.nodes.iter().filter(move |it| it.roles.iter().any(|held| held == role))
    };
    let domains: BTreeSet<_> = having("chunkserver").map(|node| &node.failure_domain).collect();
    for (check, noun, number, least, remedy) in [
        ("masters", "master", having("master").count(), 3, "run three, with `cairn master add`"),
        ("blockservers", "BlockServer", having("blockserver").count(), 2, "start another"),
        ("domains", "failure domain", domains.len(), 3, "add a ChunkServer on another machine"),
    ] {
        let detail = count(number as u64, noun);
        match number >= least {
            true => findings.ok(check, detail),
            false => findings.fault(
                Verdict::Warning,
                check,
                detail + ", so one failure can stop I/O",
                remedy,
            ),
        }
    }
    let releases: BTreeSet<_> =
        status.nodes.iter().map(|it| &it.version).filter(|it| !it.is_empty()).collect();
    match releases.len() {
        ..=1 => findings.ok("releases", joined(releases)),
        _ => findings.fault(
            Verdict::Warning,
            "releases",
            joined(releases),
            "`cairn upgrade status` says who runs which",
        ),
    }
    let hidden = joined(hidden_nodes(status).map(|node| &node.name));
    if !hidden.is_empty() {
        let detail = format!("only their own hosts can scrape {hidden}");
        findings.fault(
            Verdict::Warning,
            "metrics",
            detail,
            "set `metrics` to an address that Prometheus reaches",
        );
    }
}

/// Connects to each node's data port, which a firewall may block even if the masters' is open.
async fn reach(status: &pb::Status, findings: &mut Findings) {
    let knock = async |node: &NodeStatus| {
        let connected = timeout(CONNECT_LIMIT, TcpStream::connect(&node.address)).await;
        (!matches!(connected, Ok(Ok(_)))).then(|| format!("{} at {}", node.name, node.address))
    };
    let nodes = status.nodes.iter().filter(|node| node.up && !node.address.is_empty());
    let answers: Vec<_> =
        stream::iter(nodes).map(knock).buffered(CONNECTIONS_AT_ONCE).collect().await;
    match joined(answers.iter().flatten()).as_str() {
        "" => findings
            .ok("network", format!("this host reaches {}", count(answers.len() as u64, "server"))),
        silent => findings.fault(
            Verdict::Failed,
            "network",
            format!("this host cannot connect to {silent}"),
            "open those ports in the firewall, or correct `advertise`",
        ),
    }
}
