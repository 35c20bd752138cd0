//! `cairn scrub`: starts a scrub of the whole cluster, and reports its result.

use anyhow::Result;
use cairn_protocol::pb;
use serde_json::json;

use crate::cluster::Cluster;
use crate::console::{Console, spinner};
use crate::render::{count, escape, size};

pub(crate) fn run(wait: bool, cluster: &Cluster, console: Console) -> Result<()> {
    let mut scrub = cluster.call(pb::Scrub { generation: 0 })?;
    if wait && !scrub.finished {
        let line = spinner();
        scrub = cluster.poll(pb::Scrub { generation: scrub.generation }, |progress| {
            line.set_message(format!("Scrubbing: {} checked", size(progress.checked_bytes)));
            Ok(progress.finished.then_some(progress))
        })?;
    }
    let json = json!({
        "finished": scrub.finished,
        "checked_bytes": scrub.checked_bytes,
        "repaired_blocks": scrub.repaired_blocks,
        "lost_blocks": scrub.lost_blocks,
        "skipped_nodes": scrub.skipped_nodes,
    });
    console.report(json, to_text(&scrub))
}

fn to_text(scrub: &pb::ScrubProgress) -> String {
    if !scrub.finished {
        return "A scrub has started in the background.".to_owned();
    }
    let mut text = format!(
        "Checked {}: {} repaired, {} lost.\n",
        size(scrub.checked_bytes),
        count(scrub.repaired_blocks, "block"),
        scrub.lost_blocks
    );
    if scrub.lost_blocks > 0 {
        text += "Reads of lost blocks fail. `cairn status` names the volumes.\n";
    }
    if !scrub.skipped_nodes.is_empty() {
        text += &format!("Down, and not checked: {}.\n", escape(&scrub.skipped_nodes.join(", ")));
    }
    text
}
