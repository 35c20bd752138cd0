//! Scrubs that an operator asks for: their generations and totals.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use cairn_protocol::{pb, unit::UNIT_STRIDE};

use crate::{
    ClusterTracker, Committer, Consensus, State, View,
    chunk_master::diagnosis::ChunkHealth,
    failure::{ApiResult, Code, refuse},
    stored::{self, Role, command::Action},
    tracker::SLICE_CHUNKS,
};

fn chunkservers<'a>(view: &'a View, up: bool) -> impl Iterator<Item = &'a String> {
    let all = view.state.nodes.values().filter(|node| node.process(Role::Chunkserver).is_some());
    all.map(|node| &node.name)
        .filter(move |name| view.liveness.is_up(name, Role::Chunkserver) == up)
}

/// Starts scrubs, adds up the ChunkServers' progress, and commits the results.
pub struct Scrubs<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    /// Each ChunkServer's instance and last report.
    servers: RefCell<BTreeMap<String, (u64, pb::ScrubReport)>>,
    /// Since the running scrub began, or since this term began.
    checked_bytes: Cell<u64>,
    repaired_blocks: Cell<u64>,
}

impl<C: Consensus> Scrubs<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        let (servers, checked_bytes, repaired_blocks) = <_>::default();
        let committer = cluster.committer.clone();
        Self { committer, cluster, servers, checked_bytes, repaired_blocks }
    }

    pub fn apply_report(&self, node: &str, instance: u64, report: pb::ScrubReport) {
        let before = match self.servers.borrow_mut().insert(node.to_owned(), (instance, report)) {
            Some((same, before)) if same == instance => before,
            Some(_) => pb::ScrubReport::default(),
            None => report,
        };
        let add = |sum: &Cell<u64>, more| sum.set(sum.get().saturating_add(more));
        add(&self.checked_bytes, report.checked_bytes.saturating_sub(before.checked_bytes));
        add(&self.repaired_blocks, report.repaired_blocks.saturating_sub(before.repaired_blocks));
    }

    pub fn forget_removed(&self, state: &State) {
        self.servers.borrow_mut().retain(|name, _| state.nodes.contains_key(name));
    }

    fn so_far(&self, view: &View, generation: u64) -> stored::ScrubResult {
        let holds_blocks = |id| view.state.chunks.get(id).is_none_or(|chunk| !chunk.is_parity());
        let items = view.monitor.work.items().filter(|&(id, _)| holds_blocks(id));
        let lost = items.map(|(_, item)| match item.diagnosis.health {
            ChunkHealth::LostBlocks(blocks) => blocks,
            ChunkHealth::Lost => item.length_bytes / UNIT_STRIDE,
            _ => 0,
        });
        stored::ScrubResult {
            generation,
            checked_bytes: self.checked_bytes.get(),
            repaired_blocks: self.repaired_blocks.get(),
            lost_blocks: lost.map(u64::from).sum(),
            skipped_nodes: chunkservers(view, false).cloned().collect(),
        }
    }

    fn finished(&self, view: &mut View) -> Option<stored::ScrubResult> {
        let generation = view.state.cluster.scrub_under_way()?;
        view.catch_up(SLICE_CHUNKS);
        let servers = self.servers.borrow();
        let checked =
            |name| servers.get(name).is_some_and(|(_, it)| it.finished_generation >= generation);
        let is_finished = chunkservers(view, true).all(checked)
            && view.without_inventory().next().is_none()
            && view.monitor.backlog.is_empty()
            && !view.monitor.work.items().any(|(_, item)| item.diagnosis.damaged);
        is_finished.then(|| self.so_far(view, generation))
    }

    /// Commits the running scrub's result, once all servers have finished and nothing is damaged.
    pub async fn finish(&self) -> ApiResult<()> {
        let Some(result) = self.cluster.update(|view| self.finished(view)) else { return Ok(()) };
        self.committer.commit(Action::FinishScrub(result)).await.map(drop)
    }

    pub async fn scrub(&self, request: pb::Scrub) -> ApiResult<pb::ScrubProgress> {
        let generation = if request.generation == 0 {
            if self.cluster.view(|view| view.state.cluster.scrub_under_way().is_none()) {
                self.checked_bytes.set(0);
                self.repaired_blocks.set(0);
            }
            self.committer.commit(Action::BeginScrub(stored::BeginScrub {})).await?
        } else {
            self.committer.confirm().await?;
            request.generation
        };
        self.cluster.view(|view| {
            if generation > view.state.cluster.scrubs_begun {
                let message = format!("there is no scrub {generation}; `cairn scrub` starts one");
                return refuse(Code::NotFound, message);
            }
            let last =
                view.state.cluster.last_scrub.clone().filter(|it| it.generation >= generation);
            let finished = last.is_some();
            let result = last.unwrap_or_else(|| self.so_far(view, generation));
            Ok(pb::ScrubProgress {
                generation,
                finished,
                checked_bytes: result.checked_bytes,
                repaired_blocks: result.repaired_blocks,
                lost_blocks: result.lost_blocks,
                skipped_nodes: result.skipped_nodes,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_scrub_adds_up_across_restarts_and_ends_with_the_last_server_that_is_up() {
        let fixture = Fixture::new(3, 0);
        let scrubs = Scrubs::new(fixture.cluster.clone());
        let report = |node, instance, checked_bytes, finished_generation| {
            let report = pb::ScrubReport { checked_bytes, finished_generation, ..<_>::default() };
            scrubs.apply_report(node, instance, report);
            at_once(scrubs.finish()).unwrap();
        };
        report("c1", 1, 1000, 0);
        let generation = at_once(scrubs.scrub(pb::Scrub::default())).unwrap().generation;
        let progress = || at_once(scrubs.scrub(pb::Scrub { generation })).unwrap();
        fixture.declare_down("c3", Role::Chunkserver);
        report("c1", 1, 1020, 0);
        report("c1", 9, 3, generation);
        assert_eq!((progress().checked_bytes, progress().finished), (23, false));
        report("c2", 2, 0, generation);
        assert_eq!((progress().skipped_nodes, progress().finished), (vec!["c3".to_owned()], true));
    }
}
