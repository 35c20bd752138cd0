//! `cairn scrub`: starts a scrub of the whole cluster, and reports its result.

use anyhow::Result;
use cairn_admin::{Admin, cluster::await_scrub};
use cairn_protocol::pb;
use serde_json::json;

use crate::render::{count, escape, size};
use crate::{console::Console, progress::ProgressLine};

pub(crate) fn run(wait: bool, admin: &Admin, console: Console) -> Result<()> {
    let mut scrub = admin.call(pb::Scrub { generation: 0 })?;
    if wait && !scrub.finished {
        scrub = await_scrub(admin, scrub.generation, &ProgressLine::default())?;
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
