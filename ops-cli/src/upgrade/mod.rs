//! `cairn upgrade`: shows how far an upgrade has come, and raises the cluster's level.

pub(crate) mod v1;

use anyhow::{Result, anyhow, bail};
use cairn_protocol::control::{Call, Code, MasterError};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::cluster::{Cluster, escape_error};
use crate::console::Console;
use crate::render::{bullets, escape, fields, table};

/// The subcommands of `cairn upgrade`.
#[derive(Debug, clap::Subcommand)]
pub enum UpgradeCommand {
    /// Show the cluster's level, each process's release, and what is left to upgrade
    Status,
    /// Raise the cluster's level, after which no process can go back to the older release
    Finish,
}

pub(crate) fn run(command: UpgradeCommand, cluster: &Cluster, console: Console) -> Result<()> {
    let upgrade = match command {
        UpgradeCommand::Status => match ask(cluster, pb::GetUpgrade {}).map_err(escape_error)? {
            Some(upgrade) => upgrade,
            None => v1::upgrade(&cluster.call(pb::GetStatus {})?),
        },
        UpgradeCommand::Finish => {
            match ask(cluster, pb::FinishUpgrade {}).map_err(unknown_outcome)? {
                Some(upgrade) => upgrade,
                None => {
                    let obstacles = v1::upgrade(&cluster.call(pb::GetStatus {})?).obstacles;
                    bail!("the cluster stays at level 1. {}", escape(&obstacles.join(" ")));
                }
            }
        }
    };
    let text = match command {
        UpgradeCommand::Status => to_text(&upgrade),
        UpgradeCommand::Finish => format!("The cluster is at level {}.", upgrade.level),
    };
    console.report(to_json(&upgrade), text)
}

/// `None` if the leading master does not know the call.
fn ask(
    cluster: &Cluster,
    call: impl Call<Reply = pb::Upgrade>,
) -> Result<Option<pb::Upgrade>, MasterError> {
    match cluster.try_call(call) {
        Err(error) if error.code() == Some(Code::Invalid) => Ok(None),
        reply => reply.map(Some),
    }
}

/// Warns that the call may still take effect: a leader may have logged it before it stopped
/// answering.
fn unknown_outcome(error: MasterError) -> anyhow::Error {
    if !error.is_transient() {
        return escape_error(error);
    }
    anyhow!(
        "{}. The level may still be raised, so downgrade nothing until `cairn upgrade status` \
         shows the outcome",
        escape_error(error)
    )
}

fn to_json(upgrade: &pb::Upgrade) -> Value {
    let process = |process: &pb::upgrade::Process| {
        json!({
            "name": process.name,
            "roles": process.roles,
            "release": Some(&process.release).filter(|release| !release.is_empty()),
            // Whatever was admitted supports the cluster's level.
            "level_max": process.level_max.max(upgrade.level),
            "heard": process.level_max != 0,
        })
    };
    json!({
        "level": upgrade.level,
        "level_max": upgrade.level_max,
        "nodes": upgrade.processes.iter().map(process).collect::<Value>(),
        "obstacles": upgrade.obstacles,
    })
}

fn to_text(upgrade: &pb::Upgrade) -> String {
    let pb::Upgrade { level, level_max, processes, obstacles } = upgrade;
    let state = match (obstacles.is_empty(), level < level_max) {
        (false, _) => "unfinished".to_owned(),
        (true, true) => format!("ready; `cairn upgrade finish` raises the level to {level_max}"),
        (true, false) => "none under way".to_owned(),
    };
    let mut text = fields(&[("Level", level.to_string()), ("Upgrade", state)]);
    if !obstacles.is_empty() {
        text += &format!("\nLeft to do:\n{}", bullets(obstacles));
    }
    let rows = processes.iter().map(|process| {
        let supports = match process.level_max {
            0 => "no answer".to_owned(),
            level => level.to_string(),
        };
        [process.name.clone(), process.roles.join(","), process.release.clone(), supports]
    });
    format!("{text}\n{}", table(["NAME", "ROLES", "RELEASE", "HIGHEST LEVEL"], rows))
}
