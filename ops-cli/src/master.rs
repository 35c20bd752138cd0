//! `cairn master`: lists, adds and removes the members of the masters' Raft group.

use anyhow::Result;
use cairn_admin::{Admin, cluster};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::console::Console;
use crate::parse;
use crate::render::{section, size, table};

/// The subcommands of `cairn master`.
#[derive(Debug, clap::Subcommand)]
pub enum MasterCommand {
    /// List the masters, and say which one leads
    List,
    /// Make a running, empty master a member
    Add {
        #[arg(value_parser = parse::node_name)]
        name: String,
        /// Where the other masters reach it, as HOST:PORT
        address: String,
    },
    /// Remove a master from the group, whether it is up or down
    Remove {
        #[arg(value_parser = parse::node_name)]
        name: String,
    },
}

pub(crate) fn run(command: MasterCommand, admin: &Admin, console: Console) -> Result<()> {
    match command {
        MasterCommand::List => {
            let status = admin.call(pb::GetStatus {})?;
            let (masters, leader) = (cluster::masters(&status), &status.master_leader);
            let report = masters.iter().map(|master| to_json(master, leader)).collect();
            console.report(report, to_text(&masters, leader))
        }
        MasterCommand::Add { name, address } => {
            admin.call(pb::AddMaster { name: name.clone(), address: address.clone() })?;
            let text = format!(
                "Added master {name}. See that `masters` in every configuration has {address}."
            );
            console.report(json!({ "added": name }), text)
        }
        MasterCommand::Remove { name } => {
            // The status only feeds the hint, so ignore its error and show the removal's.
            let before = admin.call(pb::GetStatus {}).unwrap_or_default();
            admin.call(pb::RemoveMaster { name: name.clone() })?;
            let text = format!("Removed master {name}. {}", after_removal(&before, &name));
            console.report(json!({ "removed": name }), text)
        }
    }
}

fn after_removal(before: &pb::Status, name: &str) -> String {
    let is_master_up = before.masters.iter().any(|it| it.name == name && it.up);
    let remove_node = format!("run `cairn node remove {name}`");
    let remove_role = "take `[master]` out of its configuration";
    let step = match before.nodes.iter().find(|node| node.name == name && node.roles.len() > 1) {
        Some(node) if node.mode() == pb::Mode::Draining => {
            format!("Once it is drained, stop it and {remove_node}.")
        }
        Some(node) if !node.up && !is_master_up => format!(
            "If the server is gone for good, {remove_node} once its chunks are repaired. \
             Otherwise {remove_role}."
        ),
        Some(_) => format!("Its other roles go on: {remove_role}, and restart it."),
        None => "Stop it, if it runs.".into(),
    };
    format!("{step} Then delete its master's directory, and its address from every `masters` list.")
}

fn state(master: &pb::MasterStatus, leader: &str) -> &'static str {
    match master {
        pb::MasterStatus { up: false, problems, .. } if !problems.is_empty() => "failed",
        pb::MasterStatus { up: false, .. } => "down",
        pb::MasterStatus { votes: false, .. } => "joining",
        _ if master.name == leader => "leader",
        _ => "follower",
    }
}

fn problem_sentences(master: &pb::MasterStatus) -> impl Iterator<Item = String> {
    master.problems.iter().map(|problem| format!("Master {} {problem}.", master.name))
}

fn to_json(master: &pb::MasterStatus, leader: &str) -> Value {
    json!({
        "name": master.name,
        "address": master.address,
        "state": state(master, leader),
        "up": master.up,
        "version": master.version,
        "entries_behind": master.entries_behind,
        "free_bytes": master.free_bytes,
        "problems": problem_sentences(master).collect::<Value>(),
    })
}

fn to_text(masters: &[pb::MasterStatus], leader: &str) -> String {
    let rows = masters.iter().map(|master| {
        [
            master.name.clone(),
            state(master, leader).to_owned(),
            master.address.clone(),
            master.version.clone(),
            master.entries_behind.map(|entries| entries.to_string()).unwrap_or_default(),
            master.free_bytes.map(size).unwrap_or_default(),
        ]
    });
    let problems: Vec<_> = masters.iter().flat_map(problem_sentences).collect();
    let text = table(["NAME", "STATE", "ADDRESS", "RELEASE", ">BEHIND", ">FREE"], rows);
    text + &section("Problems", &problems)
}
