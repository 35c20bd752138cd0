//! `cairn blacklist`: keeps work away from nodes that are slow or failing.

use std::time::Duration;

use anyhow::Result;
use cairn_admin::{Admin, token};
use cairn_protocol::pb;
use serde_json::json;

use crate::console::Console;
use crate::parse;
use crate::render::table;

/// The subcommands of `cairn blacklist`.
#[derive(Debug, clap::Subcommand)]
pub enum BlacklistCommand {
    /// Move a node's segments away for a while, give it no new chunks, and read from it last
    Add {
        #[arg(value_parser = parse::node_name)]
        node: String,
        /// How long, such as 10m [default: the masters' `blacklist_for`]
        #[arg(long = "for", value_name = "DURATION", value_parser = cairn_config::parse_duration)]
        duration: Option<Duration>,
    },
    /// Remove a node from the blacklist now
    Remove {
        #[arg(value_parser = parse::node_name)]
        node: String,
    },
    /// List the blacklisted nodes, with the reasons
    List,
}

pub(crate) fn run(command: BlacklistCommand, admin: &Admin, console: Console) -> Result<()> {
    let pb::Blacklist { entries } = match command {
        BlacklistCommand::Add { node, duration } => {
            let duration_s = parse::period_s(duration)?;
            admin.call(pb::AddToBlacklist { node, duration_s, token: token() })
        }
        BlacklistCommand::Remove { node } => {
            admin.call(pb::RemoveFromBlacklist { node, token: token() })
        }
        BlacklistCommand::List => admin.call(pb::GetBlacklist {}),
    }?;
    let items = entries.iter().map(|entry| {
        json!({ "node": entry.node, "reason": entry.reason, "expires_in_s": entry.expires_in_s })
    });
    let rows = entries.iter().map(|entry| {
        let (minutes, seconds) = (entry.expires_in_s / 60, entry.expires_in_s % 60);
        [entry.node.clone(), format!("{minutes}m {seconds:02}s"), entry.reason.clone()]
    });
    let text = match entries.len() {
        0 => "No node is blacklisted.".to_owned(),
        _ => table(["NODE", ">EXPIRES IN", "REASON"], rows),
    };
    console.report(items.collect(), text)
}
