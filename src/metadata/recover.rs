//! `cairn metadata recover`: bringing the masters' state back from the storage disks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use cairn_ops_cli::{Console, confirm, count, escape, note, parse_duration};
use cairn_protocol::{
    ClusterId,
    control::{MasterError, Masters},
    pb::{self, recovery::Phase},
};
use cairn_security::Guard;
use serde_json::{Value, json};

use crate::config::Config;

pub const POLL: Duration = Duration::from_millis(100);
/// Nodes that have just been started get this long before `--force` goes on without them.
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

pub enum Step {
    /// The masters have been told to do something.
    Begun,
    Reported(pb::Recovery),
    /// No master leads, for this reason.
    Leaderless(String),
}

/// Does the next thing that a recovery needs, if any. `without` are the nodes to give up on.
pub async fn advance(
    masters: &Masters,
    addresses: &[String],
    guard: &Guard,
    without: Option<&[String]>,
) -> Result<Step> {
    let step = async {
        let recovery = masters.call(pb::GetRecovery {}).await?;
        let is_excused = |nodes: &&[String]| {
            recovery.phase() == Phase::Waiting
                && recovery.awaited_nodes.iter().all(|node| nodes.contains(node))
        };
        let request = match without.filter(is_excused) {
            Some(nodes) => pb::Recover { force: true, without: nodes.into() },
            None if recovery.phase() == Phase::Blank => pb::Recover::default(),
            None => return Ok(Step::Reported(recovery)),
        };
        masters.call(request).await.map(|_| Step::Begun)
    };
    match step.await {
        Err(MasterError::Unreachable(cause)) => {
            let survivor = cairn_masters::regroup(addresses, guard.clone()).await;
            let survivor = survivor.map_err(|refusal| anyhow!(escape(&refusal)))?;
            Ok(survivor.map_or(Step::Leaderless(cause), |_| Step::Begun))
        }
        result => result.map_err(|error| anyhow!(escape(&error.to_string()))),
    }
}

fn contents(recovery: &pb::Recovery) -> String {
    format!(
        "cluster {}, with {} and {} in {}",
        ClusterId(recovery.cluster),
        count(recovery.volumes, "volume"),
        count(recovery.snapshots, "snapshot"),
        count(recovery.chunks, "chunk")
    )
}

fn describe(recovery: &pb::Recovery) -> String {
    let mut lines = Vec::new();
    if recovery.from_disks {
        lines.push(format!("Found on the disks: {}.", contents(recovery)));
    }
    for (title, nodes) in [("Heard", &recovery.heard_nodes), ("Awaited", &recovery.awaited_nodes)] {
        lines.extend(
            (!nodes.is_empty()).then(|| format!("{title}: {}.", escape(&nodes.join(", ")))),
        );
    }
    lines.join("\n")
}

fn to_json(recovery: &pb::Recovery) -> Value {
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

/// `cairn metadata status`, for masters that do not serve yet.
pub fn status(recovery: &pb::Recovery, console: Console) -> Result<()> {
    let mut report = super::restoration_json(&pb::Restoration::default());
    report["restoring"] = true.into();
    report["awaited_nodes"] = recovery.awaited_nodes.clone().into();
    report["recovery"] = to_json(recovery);
    let text =
        format!("{}\nNothing is served yet: {}.", describe(recovery), escape(&recovery.obstacle));
    console.report(report, text.trim_start())
}

pub fn run(options: &Options, config: &Config, console: Console) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (masters, fabric) = config.reach(control.handle())?;
    let (mut without, mut shown) = (None::<Vec<String>>, String::new());
    let (mut since, mut has_worked, mut has_revoked) = (Instant::now(), false, false);
    let recovery = loop {
        // First, so that blank masters take no archive from a node that has been shut out.
        has_revoked = has_revoked
            || control.block_on(masters.call(pb::GetRecovery {})).is_ok_and(|it| {
                (it.blank || it.phase() == Phase::Blank) && repeat_revocations(config)
            });
        let step = advance(&masters, &config.masters, &fabric.guard, without.as_deref());
        let obstacle = match control.block_on(step)? {
            Step::Begun => {
                has_worked = true;
                "the masters do not begin".to_owned()
            }
            Step::Leaderless(cause) => cause,
            Step::Reported(it) if it.phase() == Phase::Serving && it.blank && !has_worked => {
                "the masters are blank, and no storage node has shown them an archive; start the \
                 nodes, or if the cluster was never upgraded from 0.1.0 use `cairn metadata restore`"
                    .to_owned()
            }
            Step::Reported(it) if it.phase() == Phase::Serving => break it,
            Step::Reported(it) => {
                has_worked = true;
                let text = describe(&it);
                if !text.is_empty() && std::mem::replace(&mut shown, text) != shown {
                    note(&shown);
                }
                if it.phase() == Phase::Loading {
                    since = Instant::now();
                } else if options.force && without.is_none() && since.elapsed() > FORCE_DELAY {
                    confirm(&cost(&it), options.yes)?;
                    (without, since) = (Some(it.awaited_nodes), Instant::now());
                }
                it.obstacle
            }
        };
        let limit = if options.force { options.wait.max(2 * FORCE_DELAY) } else { options.wait };
        if since.elapsed() > limit {
            bail!("{}", escape(&obstacle));
        }
        std::thread::sleep(POLL);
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

/// Says whether that is done, or cannot be done here.
fn repeat_revocations(config: &Config) -> bool {
    !config.authority.as_ref().is_some_and(|path| path.exists())
        || crate::credential::repeat_revocations(config).is_ok()
}

fn cost(recovery: &pb::Recovery) -> String {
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
