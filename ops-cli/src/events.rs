//! `cairn events`: lists and filters the events that the masters have recorded.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cairn_admin::Admin;
use cairn_protocol::pb;
use chrono::{Local, TimeZone};
use serde_json::json;

use crate::console::Console;
use crate::parse;
use crate::render::{escape, table, time};

/// The most peers that the table names for one event.
const PEERS_SHOWN: usize = 3;
const LAST_DEFAULT: usize = 100;
const AROUND_MS: i64 = 30 * 60 * 1000;

/// The filters of `cairn events`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only events of this node, or of links to it
    #[arg(long, value_name = "NODE", value_parser = parse::node_name)]
    node: Option<String>,
    /// Only events whose kind contains this word, such as disk, repair or down
    #[arg(long, value_name = "WORD")]
    kind: Option<String>,
    /// Only events from this time on: 03:00, "2026-03-01 03:00", or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i64>,
    /// Only events up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// Only events within half an hour of this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with_all = ["since", "until"])]
    around: Option<i64>,
    /// Only the latest N [default: 100, or all with --since or --around]
    #[arg(long, value_name = "N")]
    last: Option<usize>,
}

fn parse_time(text: &str) -> Result<i64> {
    parse::unix_ms(text, &Local::now())
}

fn signed_ms(event: &pb::Event) -> i64 {
    event.unix_ms.try_into().unwrap_or(i64::MAX)
}

fn is_about(event: &pb::Event, node: &str) -> bool {
    event.node == node || event.peers.iter().any(|peer| peer == node)
}

/// Formats the time in the local zone, which is also the zone that the options use.
fn local_time(event: &pb::Event) -> String {
    match Local.timestamp_millis_opt(signed_ms(event)).single() {
        Some(at) if at.offset().local_minus_utc() != 0 => at.format("%F %T %:z").to_string(),
        _ => time(event.unix_ms / 1000),
    }
}

pub(crate) fn run(options: Options, admin: &Admin, console: Console) -> Result<()> {
    let Options { node, kind, since, until, around, last } = options;
    let since = since.or(around.map(|at| at - AROUND_MS));
    let until = until.or(around.map(|at| at + AROUND_MS));
    let period = since.unwrap_or(i64::MIN)..=until.unwrap_or(i64::MAX);
    ensure!(
        !period.is_empty(),
        "--since is later than --until; a time of day is the latest that has passed"
    );
    let kind = kind.unwrap_or_default().trim().to_lowercase();
    let all = admin.call(pb::GetEvents {})?.events;
    let is_wanted = |event: &&pb::Event| {
        period.contains(&signed_ms(event))
            && event.kind.contains(&kind)
            && node.as_ref().is_none_or(|name| is_about(event, name))
    };
    let events: Vec<_> = all.iter().filter(is_wanted).collect();
    let last = last.unwrap_or(if since.is_some() { usize::MAX } else { LAST_DEFAULT });
    let events = &events[events.len().saturating_sub(last)..];
    let items = events.iter().map(|event| {
        json!({
            "time": time(event.unix_ms / 1000),
            "unix_ms": event.unix_ms,
            "kind": event.kind,
            "node": event.node,
            "peers": event.peers,
            "reason": event.reason,
        })
    });
    let rows = events.iter().map(|event| {
        let mut peers = event.peers[..event.peers.len().min(PEERS_SHOWN)].join(", ");
        if event.peers.len() > PEERS_SHOWN {
            peers += &format!(" and {} more", event.peers.len() - PEERS_SHOWN);
        }
        [local_time(event), event.kind.clone(), event.node.clone(), peers, event.reason.clone()]
    });
    let text = match (events, all.first()) {
        ([], None) => "There are no events.".to_owned(),
        ([], Some(oldest)) => {
            // A misspelt filter must not look like a quiet night.
            let kinds = BTreeSet::from_iter(all.iter().map(|event| event.kind.as_str()));
            let hint = match &node {
                Some(name) if !all.iter().any(|event| is_about(event, name)) => {
                    format!(" None names {name}; see `cairn node list`.")
                }
                _ if !kinds.iter().any(|known| known.contains(&kind)) => {
                    format!(" Their kinds are {}.", escape(&Vec::from_iter(kinds).join(", ")))
                }
                _ => String::new(),
            };
            format!("No event matches. Events are kept from {} on.{hint}", local_time(oldest))
        }
        _ => table(["TIME", "EVENT", "NODE", "PEERS", "REASON"], rows),
    };
    console.report(items.collect(), text)
}
