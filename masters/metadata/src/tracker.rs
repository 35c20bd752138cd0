//! What a leader has learnt of nodes, chunks and segments, kept in step with the committed state.
//!
//! Work that grows with the chunks is split into slices, with pauses between them. Heartbeats share
//! the leader's thread, and a node whose heartbeat waits too long is taken for dead.

use std::{
    cell::{RefCell, RefMut},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{ChunkId, DiskId, VolumeId, pb};
use fastrand::Rng;
use tokio::sync::Mutex;

use crate::{
    Committer, Consensus, Settings, State,
    block_master::{Assignments, Usage, describe},
    chunk_master::{ChunkMonitor, Space, diagnosis::ChunkHealth},
    failure::ApiResult,
    liveness::Liveness,
    stored::{self, Node, Role, Volume},
};

/// How many dirty chunks each view examines. The rest are the backlog.
pub const EXAMINE_MAX: usize = 64;
/// How many chunks one slice visits, in a few milliseconds.
pub const SLICE_CHUNKS: usize = 2048;
const PAUSE: Duration = Duration::from_millis(1);
/// Work on fewer chunks costs no more than the call that asks for it.
const FREE_CHUNKS: usize = 64;
/// How long a poll waits for every node to be heard. By default a dead node is down by then.
pub const POLL_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long a problem that a heartbeat showed stays in the status.
pub const NOTICE_TTL: Duration = Duration::from_secs(10);
const NOTICES_MAX: usize = 64;

/// The soft state on which all decisions rest. The next leader learns it again from the nodes.
pub struct ClusterTracker<C> {
    pub committer: Rc<Committer<C>>,
    liveness: RefCell<Liveness>,
    monitor: RefCell<ChunkMonitor>,
    /// For the choice of disks.
    rng: RefCell<Rng>,
    usage: RefCell<Usage>,
    assignments: RefCell<Assignments>,
    /// Problems that only heartbeats show, and when each was last seen.
    notices: RefCell<BTreeMap<String, Duration>>,
    /// How many chunks large requests have visited since one of them paused. This lock is first
    /// come, first served, and needs no runtime.
    turns: Mutex<usize>,
}

/// The committed state and the soft state at one moment, consistent with each other.
pub struct View<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub now: Duration,
    pub liveness: &'a mut Liveness,
    pub monitor: &'a mut ChunkMonitor,
    pub rng: &'a mut Rng,
    pub usage: &'a mut Usage,
    pub assignments: &'a mut Assignments,
    notices: &'a mut BTreeMap<String, Duration>,
}

impl<C: Consensus> ClusterTracker<C> {
    pub fn new(committer: Rc<Committer<C>>) -> Self {
        let random = || committer.consensus().random();
        Self {
            liveness: Liveness::new(committer.settings.clone(), committer.now()).into(),
            monitor: ChunkMonitor::new(committer.settings.clone()).into(),
            rng: Rng::with_seed(random()).into(),
            usage: RefCell::default(),
            assignments: Assignments::new(random()).into(),
            notices: RefCell::default(),
            turns: 0.into(),
            committer,
        }
    }

    /// Catches up with the committed state, and lets `look` read the result. Calls cannot nest.
    pub fn view<T>(&self, look: impl FnOnce(&View) -> T) -> T {
        self.update(|view| look(view))
    }

    /// As [`Self::view`], but `change` may record what it has learnt or decided.
    pub fn update<T>(&self, change: impl FnOnce(&mut View) -> T) -> T {
        self.committer.read(|state| {
            let mut view = View {
                state,
                settings: &self.committer.settings,
                now: self.committer.now(),
                liveness: &mut self.liveness.borrow_mut(),
                monitor: &mut self.monitor.borrow_mut(),
                rng: &mut self.rng.borrow_mut(),
                usage: &mut self.usage.borrow_mut(),
                assignments: &mut self.assignments.borrow_mut(),
                notices: &mut self.notices.borrow_mut(),
            };
            view.liveness.restart_clocks(self.committer.listening_since());
            view.catch_up(EXAMINE_MAX);
            change(&mut view)
        })
    }

    /// The monitor without catching up, to release what a proposal held.
    pub fn monitor(&self) -> RefMut<'_, ChunkMonitor> {
        self.monitor.borrow_mut()
    }

    /// Returns at a moment when every diagnosis is up to date.
    pub async fn clear_backlog(&self) {
        while self.update(|view| {
            view.catch_up(SLICE_CHUNKS);
            !view.monitor.backlog.is_empty()
        }) {
            self.committer.sleep(PAUSE).await;
        }
    }

    /// Waits for the turn of a request that is about to visit this many chunks.
    pub async fn take_turn(&self, chunks: usize) {
        if chunks < FREE_CHUNKS {
            return;
        }
        let mut since_pause = self.turns.lock().await;
        if *since_pause >= SLICE_CHUNKS {
            self.committer.sleep(PAUSE).await;
            *since_pause = 0;
        }
        *since_pause += chunks;
    }

    /// Gives a new leader a moment to hear from the nodes, and brings every diagnosis up to date.
    pub async fn await_reports(&self) -> ApiResult<()> {
        self.committer.confirm().await?;
        let deadline = self.committer.now() + self.committer.settings.chunkserver_down_after / 2;
        let waits = |view: &View| {
            view.now < deadline && (view.lacks_usage() || view.without_inventory().next().is_some())
        };
        while self.view(waits) {
            self.committer.sleep(self.committer.settings.tick / 2).await;
        }
        self.clear_backlog().await;
        Ok(())
    }

    /// Describes the volume that a command has created or changed.
    pub fn describe(&self, id: u64) -> ApiResult<pb::VolumeInfo> {
        self.view(|view| Ok(view.volume_info(view.state.blocks.volume(VolumeId(id))?)))
    }
}

impl View<'_> {
    /// Applies new commands and timeouts, and examines up to `examine_max` dirty chunks.
    pub fn catch_up(&mut self, examine_max: usize) {
        self.liveness.observe(self.state, self.now);
        self.monitor.catch_up(self.state, self.liveness, self.now);
        self.monitor.examine_dirty(self.state, self.now, examine_max);
        for chunk in self.monitor.work.owner_requests.drain(..) {
            self.assignments.note_owner_request(self.state, chunk);
        }
    }

    pub fn forget_removed(&mut self) {
        self.assignments.forget_removed(self.state);
        self.notices.retain(|_, seen| self.now < *seen + NOTICE_TTL);
    }

    /// Shows a problem in the status for [`NOTICE_TTL`].
    pub fn notice(&mut self, problem: String) {
        if self.notices.len() < NOTICES_MAX || self.notices.contains_key(&problem) {
            self.notices.insert(problem, self.now);
        }
    }

    pub fn withdraw_notices(&mut self, prefix: &str) {
        self.notices.retain(|notice, _| !notice.starts_with(prefix));
    }

    pub fn notices(&self) -> impl Iterator<Item = &String> {
        self.notices.keys()
    }

    pub fn is_in_use(&self, disk: &stored::Disk) -> bool {
        disk.is_present() && self.liveness.is_up(&disk.node, Role::Chunkserver)
    }

    /// Whether a BlockServer is up that may be given segments, if only as a fallback.
    pub fn has_blockserver(&self) -> bool {
        let is_up = |node: &Node| self.liveness.is_up(&node.name, Role::Blockserver);
        self.state.nodes.values().any(|node| node.can_be_fallback() && is_up(node))
    }

    /// The ChunkServers that count as up, but whose inventory this leader lacks.
    pub fn without_inventory(&self) -> impl Iterator<Item = &str> {
        self.state.nodes.keys().map(String::as_str).filter(|node| {
            let mut present =
                self.state.chunks.disks_of(node).filter(|(_, d)| d.record.is_present());
            self.liveness.is_up(node, Role::Chunkserver)
                && present.any(|(id, _)| !self.monitor.replicas.is_inventoried(id))
        })
    }

    /// Whether some owner counts as up, but has not told this leader of all its segments.
    pub fn lacks_usage(&self) -> bool {
        let is_up = |node: &&String| self.liveness.is_up(node, Role::Blockserver);
        self.state.blocks.owners().keys().filter(is_up).any(|it| !self.assignments.is_echoed(it))
    }

    pub fn is_lost(&self, chunk: ChunkId) -> bool {
        self.monitor.work.diagnosis(chunk).is_some_and(|it| it.health == ChunkHealth::Lost)
    }

    pub fn space(&self) -> Space<'_> {
        self.monitor.space(self.state)
    }

    pub fn full_permille(&self) -> u32 {
        1000 - self.space().capacity().free_permille().min(1000)
    }

    /// The routes to the disks of these chunks.
    pub fn routes<'c>(
        &self,
        chunks: impl IntoIterator<Item = &'c pb::ChunkInfo>,
    ) -> Vec<pb::DiskRoute> {
        let disks: BTreeSet<_> = chunks.into_iter().flat_map(|chunk| &chunk.disks).collect();
        let route = |&id| self.monitor.disks.route(self.state, DiskId(id));
        disks.into_iter().filter_map(route).collect()
    }

    pub fn hears_holder(&self, volume: &Volume) -> bool {
        let instance = volume.holder_id.as_ref().map_or(0, |id| id.instance);
        self.liveness.is_holder_alive(&volume.holder, instance)
    }

    pub fn volume_info(&self, volume: &Volume) -> pb::VolumeInfo {
        self.with_soft_state(volume, describe::volume_info(self.state, volume))
    }

    pub fn with_soft_state(&self, volume: &Volume, stored: pb::VolumeInfo) -> pb::VolumeInfo {
        pb::VolumeInfo {
            holder_alive: self.hears_holder(volume),
            used_bytes: self.usage.mapped_bytes(self.state, VolumeId(volume.id)),
            ..stored
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn notices_are_limited_and_expire_unless_repeated() {
        let fixture = Fixture::new(0, 0);
        fixture.cluster.update(|view| (0..100).for_each(|nth| view.notice(nth.to_string())));
        assert_eq!(fixture.cluster.view(|view| view.notices().count()), NOTICES_MAX);
        fixture.run_ms(10_000);
        fixture.cluster.update(|view| {
            view.notice("7".into());
            view.forget_removed();
            assert!(view.notices().eq(["7"]));
        });
    }

    #[test]
    fn a_missing_inventory_is_awaited_for_a_limited_time() {
        let fixture = Fixture::new(2, 0);
        at_once(fixture.cluster.await_reports()).unwrap();
        fixture.cluster.update(|view| view.monitor.forget_inventory(view.state, DiskId(2)));
        fixture.run(fixture.cluster.await_reports()).unwrap();
        assert_eq!(fixture.committer.now(), Duration::from_secs(1));
        assert!(fixture.cluster.view(|view| view.without_inventory().eq(["c2"])));
    }
}
