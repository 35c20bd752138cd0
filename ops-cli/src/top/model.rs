//! What `cairn top` knows, with rates worked out from the masters' totals.

use std::collections::{BTreeMap, VecDeque};

use cairn_fabric::{LinkReport, Transport};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::status::health;

const HISTORY_MAX: usize = 512;
/// Holders report once a second, and a sample may fall between two reports.
const REPORT_MS: u64 = 1000;
const IDLE_AFTER_MS: u64 = 2500;

/// A volume's I/O between the last two reports that were seen.
#[derive(Clone, Default)]
pub struct Activity {
    pub iops: u64,
    pub stats: pb::RequestStats,
}

/// The links from one node to another.
#[derive(Default)]
pub struct LinkCell {
    pub transport: String,
    pub p99_us: Option<u64>,
}

/// The data that the panels draw.
#[derive(Default)]
pub struct Model {
    pub status: pb::Status,
    /// Why the last sample failed.
    pub last_error: Option<String>,
    pub volumes: BTreeMap<String, Activity>,
    /// All volumes together, oldest first.
    pub history: VecDeque<Activity>,
    pub links: BTreeMap<(String, String), LinkCell>,
    pub events: Vec<pb::Event>,
    last: Option<pb::Sla>,
}

impl Model {
    pub fn advance(&mut self, status: pb::Status, totals: pb::Sla) {
        // A new leader counts from zero, on a clock of its own.
        let same_term = |last: &pb::Sla| {
            self.status.master_leader == status.master_leader && last.span_ms <= totals.span_ms
        };
        if let Some(last) = self.last.take().filter(same_term) {
            let before: BTreeMap<_, _> = last.volumes.iter().map(|row| (&row.name, row)).collect();
            let (mut known, mut all) = (std::mem::take(&mut self.volumes), Activity::default());
            let (gap_ms, none) = (totals.span_ms - last.span_ms, pb::sla::Row::default());
            for row in &totals.volumes {
                let earlier = before.get(&row.name).copied().unwrap_or(&none);
                let stats = row.stats.clone().unwrap_or_default();
                let stats = stats.since(&earlier.stats.clone().unwrap_or_default());
                let activity = if stats.requests() > 0 {
                    let ms = row.as_of_ms.saturating_sub(earlier.as_of_ms);
                    let ms = ms.clamp(REPORT_MS / 2, gap_ms + REPORT_MS);
                    Activity { iops: stats.requests().saturating_mul(1000).div_ceil(ms), stats }
                } else if totals.span_ms < row.as_of_ms + IDLE_AFTER_MS {
                    known.remove(&row.name).unwrap_or_default()
                } else {
                    continue;
                };
                all.iops = all.iops.saturating_add(activity.iops);
                all.stats.add(&activity.stats);
                self.volumes.insert(row.name.clone(), activity);
            }
            self.history.push_back(all);
            self.history.drain(..self.history.len().saturating_sub(HISTORY_MAX));
        }
        (self.status, self.last) = (status, Some(totals));
    }

    pub fn set_links(&mut self, links: &[(String, LinkReport)], stats: &[pb::sla::Row]) {
        self.links.clear();
        for (to, link) in links {
            let cell = self.links.entry((link.from.clone(), to.clone())).or_default();
            // One thread's link on TCP is what the operator needs to see.
            if cell.transport != Transport::Tcp.name() {
                cell.transport.clone_from(&link.transport);
            }
        }
        for row in stats {
            if let Some(cell) = self.links.get_mut(&(row.from.clone(), row.name.clone())) {
                cell.p99_us = cell.p99_us.max(row.stats.as_ref().map(|it| it.percentile_us(990)));
            }
        }
    }

    pub fn to_json(&self) -> Value {
        let describe = |Activity { iops, stats }: &Activity| {
            let [p50, p99] = [500, 990].map(|permille| stats.percentile_us(permille));
            json!({ "iops": iops, "p50_us": p50, "p99_us": p99, "errors": stats.errors })
        };
        let volumes = self.volumes.iter().map(|(name, activity)| {
            let mut item = describe(activity);
            item["name"] = name.as_str().into();
            item
        });
        let links = self.links.iter().map(|((from, to), LinkCell { transport, p99_us })| {
            json!({ "from": from, "to": to, "transport": transport, "p99_us": p99_us })
        });
        let mut report = describe(&self.history.back().cloned().unwrap_or_default());
        report["health"] = health(&self.status).into();
        report["repair_left_bytes"] = self.status.repair_left_bytes.into();
        (report["volumes"], report["links"]) = (volumes.collect(), links.collect());
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_the_reports_and_not_the_samples() {
        let mut model = Model::default();
        // The leader, when it was asked, when the holder last reported, its total, and the rate.
        for (leader, span_ms, as_of_ms, requests, iops) in [
            ("a", 1010, 1000, 100, None),
            ("a", 1990, 1000, 100, Some(0)),
            ("a", 3010, 3000, 300, Some(100)),
            ("a", 3990, 3000, 300, Some(100)),
            ("a", 6000, 3000, 300, Some(0)),
            ("b", 7000, 6500, 9000, Some(0)),
            ("b", 8000, 7500, 9050, Some(50)),
        ] {
            let stats = Some(pb::RequestStats { buckets: vec![requests], ..<_>::default() });
            let volumes = vec![pb::sla::Row { stats, as_of_ms, ..<_>::default() }];
            let status = pb::Status { master_leader: leader.into(), ..<_>::default() };
            model.advance(status, pb::Sla { span_ms, volumes, ..<_>::default() });
            assert_eq!(model.history.back().map(|all| all.iops), iops, "at {span_ms}");
        }
    }
}
