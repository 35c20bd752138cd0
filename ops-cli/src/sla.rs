//! `cairn sla`: recent latencies and errors by volume, node and link.

use std::time::Duration;

use anyhow::Result;
use cairn_protocol::figures::Stage;
use cairn_protocol::pb::{self, sla::Row};
use serde_json::{Map, Value, json};

use crate::cluster::Cluster;
use crate::console::Console;
use crate::render::table;

/// The tables show only this many rows, the slowest first.
const ROWS_SHOWN: usize = 20;

fn mean_queue_us(figures: &pb::Figures) -> u64 {
    figures.queued_us.checked_div(figures.requests()).unwrap_or(0)
}

fn slow_by_stage(figures: &pb::Figures) -> impl Iterator<Item = (&'static str, u64)> {
    (0..)
        .zip(Stage::ALL)
        .map(|(nth, stage)| (stage.name(), figures.slow.get(nth).copied().unwrap_or(0)))
}

/// Adds the row's statistics to `item`, which holds the keys that name the row.
fn to_json(row: &Row, mut item: Value) -> Value {
    let figures = row.figures.clone().unwrap_or_default();
    let stages: Map<_, _> =
        slow_by_stage(&figures).map(|(name, n)| (name.into(), n.into())).collect();
    for (key, value) in [
        ("requests", figures.requests()),
        ("p50_us", figures.percentile_us(500)),
        ("p99_us", figures.percentile_us(990)),
        ("p999_us", figures.percentile_us(999)),
        ("max_us", figures.longest_us),
        ("mean_queue_us", mean_queue_us(&figures)),
        ("slow", figures.slow_requests()),
        ("errors", figures.errors),
    ] {
        item[key] = value.into();
    }
    item["slow_by_stage"] = stages.into();
    item
}

fn to_text(title: &str, rows: &[Row], name: impl Fn(&Row) -> String) -> String {
    let mut rows: Vec<_> =
        rows.iter().map(|row| (name(row), row.figures.clone().unwrap_or_default())).collect();
    rows.sort_by_key(|(_, figures)| std::cmp::Reverse(figures.percentile_us(990)));
    let more = match rows.len().saturating_sub(ROWS_SHOWN) {
        0 => String::new(),
        hidden => format!("{hidden} faster ones are shown only by --json.\n"),
    };
    let time = |us| match us {
        ..1000 => format!("{us}us"),
        _ => format!("{:.1?}", Duration::from_micros(us)),
    };
    let lines = rows.into_iter().take(ROWS_SHOWN).map(|(name, figures)| {
        let [p50, p99, p999] =
            [500, 990, 999].map(|permille| time(figures.percentile_us(permille)));
        let stages = slow_by_stage(&figures).filter(|&(_, count)| count > 0);
        let slow: Vec<_> = stages.map(|(stage, count)| format!("{count} {stage}")).collect();
        let (requests, errors) = (figures.requests().to_string(), figures.errors.to_string());
        [name, requests, p50, p99, p999, time(mean_queue_us(&figures)), errors, slow.join(", ")]
    });
    table([title, ">REQUESTS", ">P50", ">P99", ">P99.9", ">QUEUED", ">ERRORS", "SLOW"], lines)
        + &more
}

pub(crate) fn run(cluster: &Cluster, console: Console) -> Result<()> {
    let pb::Sla { span_ms, volumes, links, nodes } = cluster.call(pb::GetSla {})?;
    let each = |rows: &[Row], names: fn(&Row) -> Value| -> Value {
        rows.iter().map(|row| to_json(row, names(row))).collect()
    };
    let report = json!({
        "span_s": span_ms / 1000,
        "volumes": each(&volumes, |row| json!({ "volume": row.name })),
        "nodes": each(&nodes, |row| json!({ "node": row.name, "role": row.role })),
        "links": each(&links, |row| json!({ "from": row.from, "to": row.name, "role": row.role })),
    });
    let mut parts = vec![format!("Reads and writes of the last {} s:\n", span_ms / 1000)];
    if volumes.is_empty() && links.is_empty() {
        parts.push("There were none.".to_owned());
    } else {
        parts.push(to_text("VOLUME", &volumes, |row| row.name.clone()));
        parts.push(to_text("NODE", &nodes, |row| format!("{} ({})", row.name, row.role)));
        parts.push(to_text("LINK", &links, |row| {
            format!("{} > {} ({})", row.from, row.name, row.role)
        }));
    }
    console.report(report, parts.join("\n"))
}
