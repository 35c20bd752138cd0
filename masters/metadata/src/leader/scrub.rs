//! Scrubs that an operator asks for: their generations and totals.

use std::collections::BTreeMap;

use cairn_protocol::{pb, unit::UNIT_STRIDE};

use super::{Leader, View, slicing::SLICE_CHUNKS};
use crate::{
    Consensus,
    chunk_master::diagnosis::ChunkHealth,
    failure::{ApiResult, Code, refuse},
    stored::{self, Role, command::Action},
};

/// The ChunkServers' scrub progress, as this leader has heard it.
#[derive(Default)]
pub struct Scrubs {
    /// Each ChunkServer's instance and last report.
    servers: BTreeMap<String, (u64, pb::ScrubReport)>,
    /// Since the running scrub began, or since this term began.
    checked_bytes: u64,
    repaired_blocks: u64,
}

impl Scrubs {
    pub fn apply_report(&mut self, node: &str, instance: u64, report: pb::ScrubReport) {
        let before = match self.servers.insert(node.to_owned(), (instance, report)) {
            Some((same, before)) if same == instance => before,
            Some(_) => pb::ScrubReport::default(),
            None => report,
        };
        let add = |sum: u64, now: u64, before: u64| sum.saturating_add(now.saturating_sub(before));
        self.checked_bytes = add(self.checked_bytes, report.checked_bytes, before.checked_bytes);
        self.repaired_blocks =
            add(self.repaired_blocks, report.repaired_blocks, before.repaired_blocks);
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.servers.retain(|name, _| keep(name));
    }
}

impl View<'_> {
    pub(super) fn scrub_under_way(&self) -> Option<u64> {
        Some(self.state.cluster.scrubs_begun).filter(|&begun| begun > self.state.scrubs_finished())
    }

    fn chunkservers(&self, up: bool) -> impl Iterator<Item = &String> {
        let all =
            self.state.nodes.values().filter(|node| node.process(Role::Chunkserver).is_some());
        all.map(|node| &node.name)
            .filter(move |name| self.soft.liveness.is_up(name, Role::Chunkserver) == up)
    }

    fn scrub_so_far(&self, generation: u64) -> stored::ScrubResult {
        let holds_blocks = |id| self.state.chunks.get(id).is_none_or(|chunk| !chunk.is_parity());
        let items = self.soft.monitor.work_items().filter(|&(id, _)| holds_blocks(id));
        let lost = items.map(|(_, item)| match item.diagnosis.health {
            ChunkHealth::LostBlocks(blocks) => blocks,
            ChunkHealth::Lost => item.length_bytes / UNIT_STRIDE,
            _ => 0,
        });
        stored::ScrubResult {
            generation,
            checked_bytes: self.soft.scrubs.checked_bytes,
            repaired_blocks: self.soft.scrubs.repaired_blocks,
            lost_blocks: lost.map(u64::from).sum(),
            skipped_nodes: self.chunkservers(false).cloned().collect(),
        }
    }

    fn finished_scrub(&mut self) -> Option<stored::ScrubResult> {
        let generation = self.scrub_under_way()?;
        self.catch_up(SLICE_CHUNKS);
        let checked = |name: &String| {
            self.soft
                .scrubs
                .servers
                .get(name)
                .is_some_and(|(_, r)| r.finished_generation >= generation)
        };
        if !self.chunkservers(true).all(checked) || self.without_inventory().next().is_some() {
            return None;
        }
        let monitor = &self.soft.monitor;
        let repaired =
            !monitor.has_backlog() && !monitor.work_items().any(|(_, item)| item.diagnosis.damaged);
        repaired.then(|| self.scrub_so_far(generation))
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn finish_scrub(&self) -> ApiResult<()> {
        match self.view(|view| view.finished_scrub()) {
            Some(result) => self.commit(Action::FinishScrub(result)).await.map(drop),
            None => Ok(()),
        }
    }

    pub(super) async fn scrub(&self, request: pb::Scrub) -> ApiResult<pb::ScrubProgress> {
        let generation = if request.generation == 0 {
            self.view(|view| {
                if view.scrub_under_way().is_none() {
                    (view.soft.scrubs.checked_bytes, view.soft.scrubs.repaired_blocks) = (0, 0);
                }
            });
            self.commit(Action::BeginScrub(stored::BeginScrub {})).await?
        } else {
            self.confirm().await?;
            request.generation
        };
        self.view(|view| {
            if generation > view.state.cluster.scrubs_begun {
                return refuse(
                    Code::NotFound,
                    format!("there is no scrub {generation}; `cairn scrub` starts one"),
                );
            }
            let last =
                view.state.cluster.last_scrub.clone().filter(|last| last.generation >= generation);
            let finished = last.is_some();
            let stored::ScrubResult {
                checked_bytes,
                repaired_blocks,
                lost_blocks,
                skipped_nodes,
                ..
            } = last.unwrap_or_else(|| view.scrub_so_far(generation));
            Ok(pb::ScrubProgress {
                generation,
                finished,
                checked_bytes,
                repaired_blocks,
                lost_blocks,
                skipped_nodes,
            })
        })
    }
}
