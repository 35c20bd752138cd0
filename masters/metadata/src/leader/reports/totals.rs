//! Counters that only grow during a term, for monitoring systems that compute rates themselves.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{VolumeId, pb};

use crate::{State, committer::millis, stored::Role};

/// Each volume is about 35 series in Prometheus. Further volumes share the row without a name.
const VOLUMES_MAX: usize = 500;

/// A counter, and when it last grew.
type Total = (pb::RequestStats, Duration);

/// This term's I/O counters, by volume and by node.
#[derive(Default)]
pub struct Totals {
    volumes: BTreeMap<VolumeId, Total>,
    /// By the node that was called, and its role.
    nodes: BTreeMap<(String, &'static str), Total>,
}

fn grow((sum, as_of): &mut Total, stats: &pb::RequestStats, now: Duration) {
    sum.add(stats);
    *as_of = now;
}

/// A row of a table of stats. `from` is the caller, if the row is about one link.
pub fn sla_row(from: &str, name: &str, role: &str, stats: pb::RequestStats) -> pb::sla::Row {
    let [from, name, role] = [from, name, role].map(str::to_owned);
    pb::sla::Row { from, name, role, stats: Some(stats), as_of_ms: 0 }
}

impl Totals {
    pub fn add_volume(&mut self, id: VolumeId, stats: &pb::RequestStats, now: Duration) {
        let has_row = self.volumes.len() < VOLUMES_MAX || self.volumes.contains_key(&id);
        let row = if has_row { id } else { VolumeId::NONE };
        grow(self.volumes.entry(row).or_default(), stats, now);
    }

    pub fn add_calls(&mut self, node: &str, role: Role, stats: &pb::RequestStats, now: Duration) {
        grow(self.nodes.entry((node.to_owned(), role.name())).or_default(), stats, now);
    }

    pub fn forget_removed(&mut self, state: &State) {
        self.volumes.retain(|&id, _| id == VolumeId::NONE || state.blocks.volume(id).is_ok());
        self.nodes.retain(|(node, _), _| state.nodes.contains_key(node));
    }

    pub fn report(&self, state: &State, now: Duration) -> pb::Sla {
        let row = |name: &str, role: &str, (stats, as_of): &Total| pb::sla::Row {
            as_of_ms: millis(*as_of),
            ..sla_row("", name, role, stats.clone())
        };
        let volumes = self.volumes.iter().filter_map(|(&id, total)| {
            let name = if id == VolumeId::NONE { "" } else { &state.blocks.volume(id).ok()?.name };
            Some(row(name, "", total))
        });
        let nodes = self.nodes.iter().map(|((node, role), total)| row(node, role, total)).collect();
        pb::Sla { span_ms: millis(now), volumes: volumes.collect(), links: Vec::new(), nodes }
    }
}
