//! `cairn upgrade`: shows how far an upgrade has come, and raises the cluster's level.

use anyhow::Result;
use cairn_admin::{Admin, upgrade};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::console::Console;
use crate::render::{fields, non_empty, section, table};

/// The subcommands of `cairn upgrade`.
#[derive(Debug, clap::Subcommand)]
pub enum UpgradeCommand {
    /// Show the cluster's level, each process's release, and what is left to upgrade
    Status,
    /// Raise the cluster's level, after which no process can go back to the older release
    Finish,
}

pub(crate) fn run(command: UpgradeCommand, admin: &Admin, console: Console) -> Result<()> {
    let (upgrade, to_text): (_, fn(&pb::Upgrade) -> String) = match command {
        UpgradeCommand::Status => (upgrade::status(admin)?, to_text),
        UpgradeCommand::Finish => {
            (upgrade::finish(admin)?, |it| format!("The cluster is at level {}.", it.level))
        }
    };
    console.report(to_json(&upgrade), to_text(&upgrade))
}

fn to_json(upgrade: &pb::Upgrade) -> Value {
    let process = |process: &pb::upgrade::Process| {
        json!({
            "name": process.name,
            "roles": process.roles,
            "release": non_empty(&process.release),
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
    let text = fields(&[("Level", level.to_string()), ("Upgrade", state)]);
    let rows = processes.iter().map(|process| {
        let supports = match process.level_max {
            0 => "no answer".to_owned(),
            level => level.to_string(),
        };
        [process.name.clone(), process.roles.join(","), process.release.clone(), supports]
    });
    let processes = table(["NAME", "ROLES", "RELEASE", "HIGHEST LEVEL"], rows);
    format!("{text}{}\n{processes}", section("Left to do", obstacles))
}
