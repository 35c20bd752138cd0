//! The chunks that need work, and the queues in which that work waits.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{ChunkId, DiskId, pb::replica_task::Action};

use super::{
    diagnosis::{ChunkDiagnosis, ChunkHealth},
    disks::DiskTracker,
    replica::Content,
};

const UNPARK_INTERVAL: Duration = Duration::from_secs(2);

/// The work that this leader has under way for a chunk. It is kept from one diagnosis to the next.
#[derive(Default)]
pub struct RepairProgress {
    /// Disks that are getting a new replica, each with a deadline that moves while it works.
    pub targets: Vec<(DiskId, Duration)>,
    /// The replica that balancing is moving.
    pub moving: Option<DiskId>,
    /// The last target that was given up.
    pub failed_target: Option<DiskId>,
    /// One of the chunk's disks was missing, and not every replica has been seen sealed since.
    pub missed_disk: bool,
    /// The sources of the last search for lost blocks, and when that search began.
    pub retry: Option<(Vec<(DiskId, Content)>, Duration)>,
}

/// A chunk that needs work: its diagnosis, and the work under way for it.
#[derive(Default)]
pub struct WorkItem {
    pub diagnosis: ChunkDiagnosis,
    /// The space that each replica may take.
    pub length_bytes: u32,
    pub(super) progress: RepairProgress,
    /// The number of the latest full scan when the chunk was diagnosed.
    pub(super) scan: u64,
    /// The space that its targets and strays take, by disk.
    pub(super) unlisted: Vec<(DiskId, u64)>,
}

impl WorkItem {
    pub(super) fn left_bytes(&self) -> u64 {
        match self.diagnosis.health {
            ChunkHealth::Lost => 0,
            _ => self.diagnosis.missing_copies as u64 * u64::from(self.length_bytes),
        }
    }

    /// Whether the chunk's owner is asked to seal it, and to empty it.
    pub(super) fn owner_requests(&self) -> [bool; 2] {
        [self.diagnosis.needs_seal, self.diagnosis.needs_evacuation]
    }

    pub(super) fn is_done(&self) -> bool {
        let diagnosis = &self.diagnosis;
        diagnosis.health == ChunkHealth::Healthy
            && diagnosis.missing_copies == 0
            && !diagnosis.needs_seal
            && diagnosis.wants_target.is_none()
            && diagnosis.tasks.is_empty()
            && diagnosis.targets.is_empty()
            && diagnosis.retire.is_empty()
            && self.unlisted.is_empty()
    }
}

/// The work that is queued for one disk.
#[derive(Default)]
pub struct DiskQueue {
    /// The tasks by action, the chunk with the fewest good copies first.
    pub tasks: BTreeMap<Action, BTreeSet<(usize, ChunkId)>>,
    /// The number and total length of the new replicas that this disk is to get.
    pub incoming: usize,
    pub incoming_bytes: u64,
}

impl DiskQueue {
    pub fn has_task(&self, action: Action) -> bool {
        self.tasks.get(&action).is_some_and(|queue| !queue.is_empty())
    }
}

/// The [`WorkItem`]s, with the queues and totals that follow from their diagnoses.
#[derive(Default)]
pub struct WorkQueues {
    pub(super) items: BTreeMap<ChunkId, WorkItem>,
    pub(super) by_disk: BTreeMap<DiskId, DiskQueue>,
    /// How many chunks have too few good copies, and which of them cannot be read in full.
    pub unhealthy: usize,
    unreadable: BTreeSet<ChunkId>,
    /// Chunks that need a target, by good copies; and chunks for which no target was found.
    pub(super) needs_target: BTreeSet<(usize, ChunkId)>,
    pub(super) parked: BTreeSet<(usize, ChunkId)>,
    /// Space was freed since the parked chunks were tried.
    pub(super) space_freed: bool,
    unparked_at: Duration,
    /// Chunks whose list of disks should change, and chunks for which the change is being proposed.
    pub(super) to_relocate: BTreeSet<ChunkId>,
    pub(super) relocating: BTreeSet<ChunkId>,
    /// Chunks whose owners must newly be asked to seal or empty them.
    pub owner_requests: Vec<ChunkId>,
    pub repair_left_bytes: u64,
    pub repair_done_bytes: u64,
}

impl WorkQueues {
    /// The unhealthy chunks that cannot be read in full.
    pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (ChunkId, ChunkHealth)> {
        self.unreadable.iter().map(|id| (*id, self.items[id].diagnosis.health))
    }

    pub fn items(&self) -> impl Iterator<Item = (ChunkId, &WorkItem)> {
        self.items.iter().map(|(&chunk, item)| (chunk, item))
    }

    pub fn diagnosis(&self, chunk: ChunkId) -> Option<&ChunkDiagnosis> {
        self.items.get(&chunk).map(|item| &item.diagnosis)
    }

    /// How many chunks lack a replica for which no disk in another domain has room.
    pub fn unplaceable(&self) -> usize {
        self.parked.len()
    }

    /// Whether some ChunkServer has replicas to create or repair.
    pub fn is_repairing(&self) -> bool {
        self.by_disk.values().any(|queue| queue.incoming > 0 || queue.has_task(Action::Repair))
    }

    pub fn has_drops(&self, disks: &[DiskId]) -> bool {
        disks.iter().filter_map(|disk| self.by_disk.get(disk)).any(|it| it.has_task(Action::Drop))
    }

    pub(super) fn unpark(&mut self) {
        self.needs_target.append(&mut self.parked);
    }

    pub(super) fn unpark_if_due(&mut self, now: Duration) {
        if self.space_freed && now >= self.unparked_at + UNPARK_INTERVAL {
            (self.space_freed, self.unparked_at) = (false, now);
            self.unpark();
        }
    }

    fn queue(&mut self, disk: DiskId) -> &mut DiskQueue {
        self.by_disk.entry(disk).or_default()
    }

    pub(super) fn enqueue(&mut self, disks: &mut DiskTracker, id: ChunkId, item: WorkItem) {
        let key = (item.diagnosis.good_copies, id);
        for &(disk, action) in &item.diagnosis.tasks {
            self.queue(disk).tasks.entry(action).or_default().insert(key);
        }
        for &disk in &item.diagnosis.targets {
            self.queue(disk).incoming += 1;
            self.queue(disk).incoming_bytes += u64::from(item.length_bytes);
        }
        item.unlisted.iter().for_each(|&(disk, bytes)| disks.reserve(disk, bytes));
        if !(item.diagnosis.join.is_empty() && item.diagnosis.retire.is_empty()) {
            self.to_relocate.insert(id);
        } else if item.diagnosis.wants_target.is_some() {
            self.needs_target.insert(key);
        }
        self.unhealthy += usize::from(item.diagnosis.health != ChunkHealth::Healthy);
        if !matches!(item.diagnosis.health, ChunkHealth::Healthy | ChunkHealth::Degraded) {
            self.unreadable.insert(id);
        }
        self.repair_left_bytes += item.left_bytes();
        self.items.insert(id, item);
    }

    /// Undoes [`Self::enqueue`].
    pub(super) fn dequeue(&mut self, disks: &mut DiskTracker, id: ChunkId) -> WorkItem {
        let Some(item) = self.items.remove(&id) else { return WorkItem::default() };
        let key = (item.diagnosis.good_copies, id);
        for &(disk, action) in &item.diagnosis.tasks {
            self.queue(disk).tasks.entry(action).or_default().remove(&key);
        }
        for &disk in &item.diagnosis.targets {
            self.queue(disk).incoming -= 1;
            self.queue(disk).incoming_bytes -= u64::from(item.length_bytes);
        }
        item.unlisted.iter().for_each(|&(disk, bytes)| disks.unreserve(disk, bytes));
        self.needs_target.remove(&key);
        self.parked.remove(&key);
        self.to_relocate.remove(&id);
        self.unhealthy -= usize::from(item.diagnosis.health != ChunkHealth::Healthy);
        self.unreadable.remove(&id);
        self.repair_left_bytes -= item.left_bytes();
        item
    }
}
