//! `cairn metadata recover`: bringing the masters' state back from the storage disks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use cairn_config::parse_duration;
use cairn_masters::RegroupResult;
use cairn_ops_cli::{Console, confirm, count, escape, note};
use cairn_protocol::{
    ClusterId,
    control::{MasterError, Masters},
    pb::{self, metadata_recovery::Phase},
};
use cairn_sdk::Connection;
use cairn_security::Guard;
use cairn_security_cli::Config;
use serde_json::{Value, json};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long `--force` waits for nodes that are still starting, before it goes on without them.
const FORCE_DELAY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// Go on without the nodes that are awaited, and give up whatever only they have
    #[arg(long)]
    force: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// How long to wait for masters and nodes. A recovery that has begun goes on afterwards
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    wait: Duration,
}

/// What one poll of the masters found.
pub enum RecoveryProgress {
    /// A surviving master has begun to form a new Raft group.
    Regrouped,
    Reported(pb::MetadataRecovery),
    /// No master leads, for this reason.
    Leaderless(String),
}

/// Asks the leader for the state of metadata recovery. Without a leader, regroups the masters if
/// they cannot elect one.
pub async fn poll_recovery(
    masters: &Masters,
    addresses: &[String],
    guard: &Guard,
) -> Result<RecoveryProgress> {
    let cause = match masters.call(pb::GetRecovery {}).await {
        Ok(recovery) => return Ok(RecoveryProgress::Reported(recovery)),
        Err(MasterError::Unreachable(cause)) => cause,
        Err(refusal) => bail!("{}", escape(&refusal.to_string())),
    };
    let regrouping = cairn_masters::regroup(addresses, guard.clone()).await;
    Ok(match regrouping.map_err(|refusal| anyhow!(escape(&refusal)))? {
        RegroupResult::Begun => RecoveryProgress::Regrouped,
        RegroupResult::NotNeeded => RecoveryProgress::Leaderless(cause),
        RegroupResult::WaitingFor(address) => RecoveryProgress::Leaderless(format!(
            "a new group needs every listed master, and {address} is away; start it, with an empty \
             directory if it has lost its own"
        )),
    })
}

fn contents(recovery: &pb::MetadataRecovery) -> String {
    format!(
        "cluster {}, with {} and {} in {}",
        ClusterId(recovery.cluster),
        count(recovery.volumes, "volume"),
        count(recovery.snapshots, "snapshot"),
        count(recovery.chunks, "chunk")
    )
}

pub(crate) fn describe(recovery: &pb::MetadataRecovery) -> String {
    let mut lines = Vec::new();
    if recovery.from_disks {
        lines.push(format!("Found on the disks: {}.", contents(recovery)));
    }
    for (title, nodes) in [("Heard", &recovery.heard_nodes), ("Awaited", &recovery.awaited_nodes)] {
        if !nodes.is_empty() {
            lines.push(format!("{title}: {}.", escape(&nodes.join(", "))));
        }
    }
    lines.join("\n")
}

pub(crate) fn to_json(recovery: &pb::MetadataRecovery) -> Value {
    json!({
        "phase": recovery.phase().as_str_name().to_lowercase(),
        "cluster": ClusterId(recovery.cluster).to_string(),
        "volumes": recovery.volumes,
        "snapshots": recovery.snapshots,
        "chunks": recovery.chunks,
        "heard_nodes": recovery.heard_nodes,
        "awaited_nodes": recovery.awaited_nodes,
    })
}

pub fn run(options: &Options, config: &Config, console: Console) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Connection { masters, fabric } = Connection::open_on(&config.client, control.handle())?;
    let (mut without, mut shown) = (None::<Vec<String>>, String::new());
    let (mut since, mut has_worked) = (Instant::now(), false);
    let mut offered = None;
    // Transient errors are ignored: after a change of leader, the loop sends the request again.
    let send = |request: pb::Recover| match control.block_on(masters.call(request)) {
        Err(error) if !error.is_transient() => Err(anyhow!(escape(&error.to_string()))),
        _ => Ok(()),
    };
    let recovery = loop {
        let waiting_for = match control.block_on(poll_recovery(&masters, &config.client.masters, &fabric.guard))? {
            RecoveryProgress::Regrouped => {
                has_worked = true;
                note("Most masters have lost their directories. A survivor is forming a new group with them.");
                "the masters do not form a new group".to_owned()
            }
            RecoveryProgress::Reported(it) if it.phase() == Phase::Blank => {
                // Revocations go first, so that the masters take no archive from a revoked node.
                if config.authority.as_ref().is_some_and(|path| path.exists()) {
                    cairn_security_cli::repeat_revocations(config)?;
                }
                (has_worked, offered) = (true, Some(it.cluster));
                send(pb::Recover::default())?;
                it.obstacle
            }
            RecoveryProgress::Leaderless(cause) => cause,
            RecoveryProgress::Reported(it) if it.phase() == Phase::Serving && it.blank && !has_worked => {
                "the masters are blank, and no storage node has shown them an archive; start the \
                 nodes, or if the cluster was never upgraded from 0.1.0 use `cairn metadata restore`"
                    .to_owned()
            }
            // A new leader needs the nodes' archives, and the request, again.
            RecoveryProgress::Reported(it) if it.phase() == Phase::Serving && offered.is_some_and(|id| id != it.cluster) => {
                "the storage nodes no longer show the masters their archive; check their logs".to_owned()
            }
            RecoveryProgress::Reported(it) if it.phase() == Phase::Serving => break it,
            RecoveryProgress::Reported(it) => {
                has_worked = true;
                let text = describe(&it);
                if !text.is_empty() && std::mem::replace(&mut shown, text) != shown {
                    note(&shown);
                }
                let is_waiting = it.phase() == Phase::Waiting;
                if !is_waiting {
                    since = Instant::now();
                } else if options.force && without.is_none() && since.elapsed() > FORCE_DELAY {
                    confirm(&describe_loss(&it), options.yes)?;
                    (without, since) = (Some(it.awaited_nodes), Instant::now());
                }
                if let Some(without) = without.clone().filter(|_| is_waiting) {
                    send(pb::Recover { force: true, without })?;
                }
                it.obstacle
            }
        };
        let limit = if options.force { options.wait.max(2 * FORCE_DELAY) } else { options.wait };
        if since.elapsed() > limit {
            bail!("{}", escape(&waiting_for));
        }
        std::thread::sleep(POLL_INTERVAL);
    };
    let mut text = match has_worked {
        true => format!("Recovered {}.", contents(&recovery)),
        false => format!("There is nothing to recover. The masters serve {}.", contents(&recovery)),
    };
    let restoration = control.block_on(masters.call(pb::GetRestoration {}));
    if restoration.context("cannot ask the masters")?.backup_unix_s != 0 {
        text += "\nThat state may be out of date, so its volumes are held; see `cairn metadata status`.";
    }
    let mut report = to_json(&recovery);
    report["recovered"] = has_worked.into();
    console.report(report, text)
}

fn describe_loss(recovery: &pb::MetadataRecovery) -> String {
    let nodes = match &recovery.awaited_nodes[..] {
        [] => "the disks that are lost".to_owned(),
        nodes => escape(&nodes.join(", ")),
    };
    format!(
        "serve {}, give up any later write or command that only {nodes} had, and restart every \
         daemon",
        contents(recovery)
    )
}
