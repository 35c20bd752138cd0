//! `cairn sla`: recent latencies and errors by volume, node and link.

use std::time::Duration;

use anyhow::Result;
use cairn_admin::Admin;
use cairn_protocol::pb::{self, sla::Row};
use cairn_protocol::stats::Stage;
use serde_json::{Value, json};

use crate::console::Console;
use crate::render::table;

/// The tables show only this many rows, the slowest first.
const ROWS_SHOWN: usize = 20;

fn mean_queue_us(stats: &pb::RequestStats) -> u64 {
    stats.queued_us.checked_div(stats.requests()).unwrap_or(0)
}

fn slow_by_stage(stats: &pb::RequestStats) -> impl Iterator<Item = (&'static str, u64)> {
    let counts = stats.slow.iter().copied().chain(std::iter::repeat(0));
    Stage::ALL.into_iter().map(|stage| stage.name()).zip(counts)
}

/// Adds the row's statistics to `item`, which holds the keys that name the row.
fn to_json(row: &Row, mut item: Value) -> Value {
    let stats = row.stats.clone().unwrap_or_default();
    for (key, value) in [
        ("requests", stats.requests()),
        ("p50_us", stats.percentile_us(500)),
        ("p99_us", stats.percentile_us(990)),
        ("p999_us", stats.percentile_us(999)),
        ("max_us", stats.longest_us),
        ("mean_queue_us", mean_queue_us(&stats)),
        ("slow", stats.slow_requests()),
        ("errors", stats.errors),
    ] {
        item[key] = value.into();
    }
    item["slow_by_stage"] = slow_by_stage(&stats).collect();
    item
}

fn to_text(title: &str, rows: &[Row], name: impl Fn(&Row) -> String) -> String {
    let mut rows: Vec<_> =
        rows.iter().map(|row| (name(row), row.stats.clone().unwrap_or_default())).collect();
    rows.sort_by_key(|(_, stats)| std::cmp::Reverse(stats.percentile_us(990)));
    let more = match rows.len().saturating_sub(ROWS_SHOWN) {
        0 => String::new(),
        hidden => format!("{hidden} faster ones are shown only by --json.\n"),
    };
    let time = |us| match us {
        ..1000 => format!("{us}us"),
        _ => format!("{:.1?}", Duration::from_micros(us)),
    };
    let lines = rows.into_iter().take(ROWS_SHOWN).map(|(name, stats)| {
        let [p50, p99, p999] = [500, 990, 999].map(|permille| time(stats.percentile_us(permille)));
        let stages = slow_by_stage(&stats).filter(|&(_, count)| count > 0);
        let slow: Vec<_> = stages.map(|(stage, count)| format!("{count} {stage}")).collect();
        let (requests, errors) = (stats.requests().to_string(), stats.errors.to_string());
        [name, requests, p50, p99, p999, time(mean_queue_us(&stats)), errors, slow.join(", ")]
    });
    table([title, ">REQUESTS", ">P50", ">P99", ">P99.9", ">QUEUED", ">ERRORS", "SLOW"], lines)
        + &more
}

pub(crate) fn run(admin: &Admin, console: Console) -> Result<()> {
    let pb::Sla { span_ms, volumes, links, nodes } = admin.call(pb::GetSla {})?;
    let each = |rows: &[Row], names: fn(&Row) -> Value| -> Value {
        rows.iter().map(|row| to_json(row, names(row))).collect()
    };
    let report = json!({
        "span_s": span_ms / 1000,
        "volumes": each(&volumes, |row| json!({ "volume": row.name })),
        "nodes": each(&nodes, |row| json!({ "node": row.name, "role": row.role })),
        "links": each(&links, |row| json!({ "from": row.from, "to": row.name, "role": row.role })),
    });
    let tables = [
        to_text("VOLUME", &volumes, |row| row.name.clone()),
        to_text("NODE", &nodes, |row| format!("{} ({})", row.name, row.role)),
        to_text("LINK", &links, |row| format!("{} > {} ({})", row.from, row.name, row.role)),
    ];
    let is_idle = volumes.is_empty() && links.is_empty();
    let text = if is_idle { "There were none.".to_owned() } else { tables.join("\n") };
    console.report(report, format!("Reads and writes of the last {} s:\n\n{text}", span_ms / 1000))
}
