//! The two lowest layers of a leader, on which each of its owners is tested alone.

use std::{pin::pin, rc::Rc, task::Poll, time::Duration};

use cairn_protocol::{ChunkId, DiskId, SegmentId, VolumeId, pb};

use super::cluster::{DISK_BYTES, EXTENT_BYTES, RaftLog, poll};
use crate::{
    ClusterTracker, Committer, Settings,
    committer::Phase,
    stored::{self, Role, assign::Move, command::Action, update_segment::Allocation},
};

const STEP_MS: u64 = 10;

/// A serving [`Committer`] and its tracker, in virtual time. No background loop runs.
pub struct Fixture {
    pub log: Rc<RaftLog>,
    pub committer: Rc<Committer<Rc<RaftLog>>>,
    pub cluster: Rc<ClusterTracker<Rc<RaftLog>>>,
}

impl Fixture {
    /// ChunkServer `cN` has the empty disk N. BlockServer `bN` has the port 100 + N.
    pub fn new(chunkservers: u64, blockservers: u64) -> Self {
        Self::bootstrapped_by(pb::Release::current(), chunkservers, blockservers)
    }

    pub fn bootstrapped_by(release: pb::Release, chunkservers: u64, blockservers: u64) -> Self {
        let log = Rc::new(RaftLog::default());
        log.release.replace(release);
        let committer = Rc::new(Committer::new(log.clone(), Settings::default()));
        let fixture =
            Self { log, cluster: Rc::new(ClusterTracker::new(committer.clone())), committer };
        fixture.run(fixture.committer.bootstrap()).unwrap();
        fixture.committer.enter(Phase::Serving);
        for id in 1..=chunkservers {
            let disk = stored::Disk {
                id,
                node: format!("c{id}"),
                capacity_bytes: DISK_BYTES,
                alignment_bytes: 4096,
                extent_bytes: EXTENT_BYTES,
                condition: stored::disk::Condition::Present.into(),
                ..<_>::default()
            };
            fixture.register(format!("c{id}"), Role::Chunkserver, id, vec![disk]);
            let disks = vec![pb::DiskReport { id, ..<_>::default() }];
            let inventory = pb::ChunkHeartbeat { disks, begins_inventory: true, ..<_>::default() };
            fixture
                .cluster
                .update(|it| it.monitor.apply_reports(it.state, &[DiskId(id)], &inventory));
        }
        for number in 1..=blockservers {
            fixture.register(format!("b{number}"), Role::Blockserver, 100 + number, Vec::new());
        }
        fixture
    }

    fn register(&self, node: String, role: Role, instance: u64, disks: Vec<stored::Disk>) {
        let process = Some(stored::Process {
            role: role.into(),
            address: format!("127.0.0.1:{instance}"),
            failure_domain: node.clone(),
            threads: 1,
            instance,
            ..<_>::default()
        });
        let command = stored::Register { node: node.clone(), process, disks, ..<_>::default() };
        self.commit(Action::Register(command));
        self.hear(&node, role);
    }

    /// Lets time pass until `work` is done.
    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            match poll(work.as_mut()) {
                Poll::Ready(result) => return result,
                Poll::Pending => self.run_ms(STEP_MS),
            }
        }
    }

    /// The tracker catches up at each step, so that it does not take the leader for stalled.
    pub fn run_ms(&self, milliseconds: u64) {
        for _ in 0..milliseconds / STEP_MS {
            self.log.now.set(self.log.now.get() + Duration::from_millis(STEP_MS));
            self.cluster.view(|_| {});
        }
    }

    pub fn commit(&self, action: Action) -> u64 {
        self.run(self.committer.commit(action)).unwrap()
    }

    pub fn commits(&self) -> usize {
        self.log.commands.borrow().len()
    }

    pub fn hear(&self, node: &str, role: Role) {
        self.cluster.update(|view| view.liveness.hear(node, role));
    }

    pub fn declare_down(&self, node: &str, role: Role) {
        self.cluster.update(|view| view.liveness.declare_down(node, role));
    }

    pub fn is_up(&self, node: &str, role: Role) -> bool {
        self.cluster.view(|view| view.liveness.is_up(node, role))
    }

    /// Creates a volume of one segment, which has no owner yet.
    pub fn create(&self, name: &str) -> SegmentId {
        let volume = stored::Volume {
            name: name.into(),
            size_bytes: 1 << 30,
            segment_bytes: 1 << 30,
            stripe_bytes: 1 << 20,
            stripe_width: 1,
            ..<_>::default()
        };
        SegmentId { volume: VolumeId(self.commit(Action::CreateVolume(volume))), index: 0 }
    }

    /// Creates a volume whose segment `node` owns, and returns the segment's epoch too.
    pub fn create_on(&self, name: &str, node: &str) -> (SegmentId, u64) {
        let (id, to) = (self.create(name), Some(stored::Owner { node: node.into(), thread: 0 }));
        let moves = vec![Move { volume: id.volume.0, index: 0, from: None, to }];
        self.commit(Action::Assign(stored::Assign { moves, failover: false }));
        (id, self.committer.read(|state| state.blocks.segment(id).unwrap().epoch))
    }

    /// Creates a volume on `b1`, with a sealed chunk on these disks.
    pub fn create_with_chunk(&self, name: &str, disks: &[u64]) -> (SegmentId, ChunkId) {
        let (id, epoch) = self.create_on(name, "b1");
        let update =
            |serial| stored::UpdateSegment { volume: id.volume.0, epoch, serial, ..<_>::default() };
        let claims = disks.iter().map(|&disk| stored::Claim { disk, keep_bytes: 0 }).collect();
        let allocation = Some(Allocation {
            purpose: stored::Purpose::Cold.into(),
            alignment_bytes: 4096,
            capacity_bytes: EXTENT_BYTES,
            claims,
            code: None,
        });
        self.commit(Action::UpdateSegment(stored::UpdateSegment { allocation, ..update(1) }));
        let chunk = self.committer.read(|state| state.blocks.segment(id).unwrap().allocated[0]);
        let seal = vec![stored::update_segment::Seal {
            chunk,
            length_bytes: 4096,
            complete_on: disks.into(),
        }];
        self.commit(Action::UpdateSegment(stored::UpdateSegment { seal, ..update(2) }));
        (id, ChunkId(chunk))
    }

    /// Records the disks as the archive's, and returns a report from each at the present position.
    pub fn keep_archive_on(&self, disks: &[u64]) -> Vec<pb::SyncArchive> {
        let command = stored::SetArchiveDisks { disks: disks.into(), previous: Vec::new() };
        self.commit(Action::SetArchiveDisks(command));
        let (cluster, head) = self.committer.read(|state| (state.cluster().0, state.mark()));
        let summary =
            Some(pb::ArchiveSummary { head: Some(head), known: head.position, ..<_>::default() });
        let report = |&disk| pb::SyncArchive {
            cluster,
            disk,
            node: format!("c{disk}"),
            summary,
            ..<_>::default()
        };
        disks.iter().map(report).collect()
    }
}

/// The result of work that must not wait.
pub fn at_once<T>(work: impl Future<Output = T>) -> T {
    let Poll::Ready(result) = poll(pin!(work)) else { panic!("the work waits") };
    result
}
