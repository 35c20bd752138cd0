//! Counters that only grow during a term, for monitoring systems that compute rates themselves.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{VolumeId, pb};

use super::Leader;
use crate::{Consensus, State, failure::ApiResult};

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

impl Totals {
    pub fn add_volume(&mut self, id: VolumeId, stats: &pb::RequestStats, now: Duration) {
        let has_row = self.volumes.len() < VOLUMES_MAX || self.volumes.contains_key(&id);
        let row = if has_row { id } else { VolumeId::NONE };
        grow(self.volumes.entry(row).or_default(), stats, now);
    }

    pub fn add_calls(&mut self, node: &str, chunks: bool, stats: &pb::RequestStats, now: Duration) {
        let role = if chunks { "chunkserver" } else { "blockserver" };
        grow(self.nodes.entry((node.to_owned(), role)).or_default(), stats, now);
    }

    pub fn forget_removed(&mut self, state: &State) {
        self.volumes.retain(|&id, _| id == VolumeId::NONE || state.blocks.volume(id).is_ok());
        self.nodes.retain(|(node, _), _| state.nodes.contains_key(node));
    }

    fn report(&self, state: &State, now: Duration) -> pb::Sla {
        let ms = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let row = |name: &str, role: &str, (stats, as_of): &Total| pb::sla::Row {
            from: String::new(),
            name: name.to_owned(),
            role: role.to_owned(),
            stats: Some(stats.clone()),
            as_of_ms: ms(*as_of),
        };
        let volumes = self.volumes.iter().filter_map(|(&id, total)| {
            let name = if id == VolumeId::NONE { "" } else { &state.blocks.volume(id).ok()?.name };
            Some(row(name, "", total))
        });
        let nodes = self.nodes.iter().map(|((node, role), total)| row(node, role, total));
        pb::Sla {
            span_ms: ms(now),
            volumes: volumes.collect(),
            links: Vec::new(),
            nodes: nodes.collect(),
        }
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn totals(&self) -> ApiResult<pb::Sla> {
        self.confirm().await?;
        Ok(self.view(|view| view.soft.io_stats.totals.report(view.state, view.now)))
    }
}
