//! State that the workers share with the heartbeat task: what the next heartbeat reports, and the
//! channels that carry the masters' directives to each disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use cairn_protocol::pb::{self, replica_order::Action, replica_report::State};
use cairn_protocol::{ChunkId, DiskId, INCARNATION_SHIFT};
use cairn_reactor::remote;
use cairn_ussfs::{ChunkInfo, ChunkState, Ussfs, Vitals};

use crate::admission::{Directive, Inbox};
use crate::metrics;
use crate::slots::SlotId;

/// Batches of tasks that a disk's worker has yet to take. The masters repeat any beyond these.
const ORDER_BATCHES_MAX: usize = 8;

/// What one heartbeat's reply asks of one disk.
pub(crate) struct Orders {
    pub replicas: Vec<pb::ReplicaOrder>,
    pub scrub_generation: u64,
}

struct DiskEntry {
    slot: SlotId,
    /// A heartbeat has listed the disk. The reply to an earlier heartbeat does not apply to it.
    is_reported: bool,
    /// Its `awaits_admission` is kept up to date.
    report: pb::DiskReport,
    /// Sorts clones of one disk from old to new, as far as their own contents can tell.
    recency: (u64, ChunkId, u32),
    directives: remote::Sender<Directive>,
    revision_ordered: u64,
    vitals: Arc<Vitals>,
    orders: remote::Sender<Orders>,
    archive_calls: remote::Sender<()>,
    scrub_ordered: u64,
    scrub_finished: u64,
}

impl DiskEntry {
    /// A command that does not fit in the channel is sent after the next heartbeat.
    fn direct(&mut self, is_unused: bool, revision: Option<u64>) {
        let directive = if is_unused { Directive::Withdraw } else { Directive::Serve };
        if is_unused != self.report.awaits_admission && self.directives.try_send(directive).is_ok()
        {
            self.report.awaits_admission = is_unused;
        }
        if let Some(revision) = revision
            && self.directives.try_send(Directive::Revise(revision)).is_ok()
        {
            self.revision_ordered = revision;
        }
    }
}

type Key = (DiskId, ChunkId);

#[derive(Default)]
struct Posted {
    threads_up: usize,
    /// A heartbeat has been made, so any of the disks may be serving.
    has_reported: bool,
    /// A disk has been mounted since the last inventory began.
    inventory_due: bool,
    disks: BTreeMap<DiskId, DiskEntry>,
    duplicates: Vec<(SlotId, pb::DiskReport)>,
    replicas: BTreeMap<Key, pb::ReplicaReport>,
    /// Replicas whose latest state has not been reported to the masters.
    changed: BTreeSet<Key>,
    /// The first replica that the inventory under way has yet to report.
    inventory_next: Option<Key>,
    /// Counts the drop tasks that a worker has yet to run. Meanwhile the replica is reported
    /// absent.
    dropping: BTreeMap<Key, u32>,
    checked_bytes: u64,
    repaired_blocks: u64,
}

impl Posted {
    fn remove_disk(&mut self, slot: SlotId) {
        self.duplicates.retain(|(other, _)| *other != slot);
        let found = self.disks.iter().find(|(_, entry)| entry.slot == slot);
        let Some((&disk, _)) = found else { return };
        self.disks.remove(&disk);
        self.replicas.retain(|key, _| key.0 != disk);
        self.changed.retain(|key| key.0 != disk);
        self.dropping.retain(|key, _| key.0 != disk);
        metrics::forget_disk(disk);
    }
}

/// The node's disks and replicas, as heartbeats report them.
#[derive(Default)]
pub(crate) struct Board(Mutex<Posted>);

impl Board {
    fn lock(&self) -> MutexGuard<'_, Posted> {
        self.0.lock().expect("a panic stops the process")
    }

    /// Registers a disk in place of what the slot had. Of two clones of a disk, the first is kept
    /// if it may already be serving, and otherwise the newer. Returns `None` if this one is not
    /// kept.
    pub fn add_disk(&self, slot: SlotId, fs: &Ussfs, path: &Path, thread: u16) -> Option<Inbox> {
        let mut posted = self.lock();
        posted.remove_disk(slot);
        let disk = fs.id();
        let newest = fs.chunk_before(ChunkId::NONE).unwrap_or_default();
        let revision = fs.vitals().revision();
        let recency = (revision, newest, fs.info(newest).map_or(0, |info| info.length_bytes));
        let report = pb::DiskReport {
            id: disk.0,
            path: path.to_string_lossy().into_owned(),
            thread: thread.into(),
            capacity_bytes: fs.capacity_bytes(),
            granule_bytes: fs.granule_bytes(),
            extent_bytes: fs.extent_bytes(),
            incarnation: newest_incarnation(fs),
            revision,
            newest_chunk: newest.0,
            awaits_admission: true,
            ..Default::default()
        };
        if posted
            .disks
            .get(&disk)
            .is_some_and(|other| posted.has_reported || other.recency >= recency)
        {
            posted.duplicates.push((slot, report));
            return None;
        }
        let (orders, directives) =
            (remote::channel(ORDER_BATCHES_MAX), remote::channel(ORDER_BATCHES_MAX));
        let archive_calls = remote::channel(1);
        posted.inventory_due = true;
        let entry = DiskEntry {
            slot,
            is_reported: false,
            archive_calls: archive_calls.0,
            report,
            recency,
            directives: directives.0,
            revision_ordered: 0,
            vitals: fs.vitals().clone(),
            orders: orders.0,
            scrub_ordered: 0,
            scrub_finished: 0,
        };
        if let Some(older) = posted.disks.insert(disk, entry) {
            posted.duplicates.push((older.slot, older.report));
            posted.replicas.retain(|key, _| key.0 != disk);
        }
        for (chunk, info) in fs.list() {
            posted.replicas.insert((disk, chunk), describe((disk, chunk), &info, false));
        }
        Some(Inbox { directives: directives.1, orders: orders.1, archive_calls: archive_calls.1 })
    }

    pub fn remove_disk(&self, slot: SlotId) {
        self.lock().remove_disk(slot);
    }

    pub fn rename_disk(&self, slot: SlotId, path: &Path) {
        for entry in self.lock().disks.values_mut().filter(|entry| entry.slot == slot) {
            entry.report.path = path.to_string_lossy().into_owned();
        }
    }

    pub fn is_retired(&self, slot: SlotId) -> bool {
        self.lock().disks.values().any(|it| it.slot == slot && it.vitals.failure().is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.lock().disks.is_empty()
    }

    pub fn awaits_admission(&self, disk: DiskId) -> bool {
        self.lock().disks.get(&disk).is_none_or(|entry| entry.report.awaits_admission)
    }

    pub fn post_archive(&self, disk: DiskId, known: u64, room_bytes: u64) {
        if let Some(DiskEntry { report, .. }) = self.lock().disks.get_mut(&disk) {
            (report.archive_known, report.archive_room_bytes) = (known, room_bytes);
        }
    }

    /// Has every disk report its archive to the masters, or that it has none.
    pub fn call_archives(&self) {
        for entry in self.lock().disks.values() {
            entry.archive_calls.try_send(()).ok();
        }
    }

    pub fn thread_is_up(&self) {
        self.lock().threads_up += 1;
    }

    pub fn threads_up(&self) -> usize {
        self.lock().threads_up
    }

    /// Records a replica's state for the next heartbeat. A replica that does not exist yet is
    /// reported while its repair is queued, so that the masters do not choose another disk for it.
    pub fn post(&self, key: Key, info: Option<&ChunkInfo>, mending: bool) {
        let report = match info {
            Some(info) => Some(describe(key, info, mending)),
            None => mending.then(|| pb::ReplicaReport { mending, ..absent(key) }),
        };
        let mut posted = self.lock();
        if posted.dropping.contains_key(&key) || !posted.disks.contains_key(&key.0) {
            return;
        }
        let before = match report {
            Some(report) => posted.replicas.insert(key, report),
            None => posted.replicas.remove(&key),
        };
        if before != report {
            posted.changed.insert(key);
        }
    }

    /// A disk's worker has run a drop task.
    pub fn dropped(&self, key: Key) {
        let mut posted = self.lock();
        match posted.dropping.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(posted.dropping.remove(&key)),
        }
    }

    pub fn add_checked(&self, bytes: u32) {
        self.lock().checked_bytes += u64::from(bytes);
        metrics::CHECKED_BYTES.inc_by(bytes.into());
    }

    pub fn add_repaired(&self, blocks: u32) {
        self.lock().repaired_blocks += u64::from(blocks);
        metrics::REPAIRED_BLOCKS.inc_by(blocks.into());
    }

    pub fn finish_scrub(&self, disk: DiskId, generation: u64) {
        if let Some(entry) = self.lock().disks.get_mut(&disk) {
            entry.scrub_finished = generation;
        }
    }

    /// The next heartbeat, without its node and serial. Its replicas count as reported, unless they
    /// are handed to [`Self::mark_unreported`].
    pub fn report(&self, begins_inventory: bool, reports_max: usize) -> pb::ChunkHeartbeat {
        let posted = &mut *self.lock();
        posted.has_reported = true;
        posted.disks.values_mut().for_each(|entry| entry.is_reported = true);
        let begins_inventory = std::mem::take(&mut posted.inventory_due) || begins_inventory;
        if begins_inventory {
            posted.changed.clear();
            posted.inventory_next = Some((DiskId(0), ChunkId(0)));
        }
        let changed = std::iter::from_fn(|| posted.changed.pop_first()).take(reports_max);
        let mut replicas: Vec<_> =
            changed.map(|key| posted.replicas.get(&key).copied().unwrap_or(absent(key))).collect();
        if let Some(next) = posted.inventory_next {
            let mut rest = posted.replicas.range(next..);
            replicas.extend(rest.by_ref().take(reports_max).map(|(_, report)| *report));
            posted.inventory_next = rest.next().map(|(&key, _)| key);
        }
        let more = posted.inventory_next.is_some() || !posted.changed.is_empty();
        let newest_chunk = |disk: DiskId| {
            let mut replicas =
                posted.replicas.range((disk, ChunkId(0))..=(disk, ChunkId(u64::MAX)));
            replicas.next_back().map_or(0, |(key, _)| key.1.0)
        };
        let disks = posted.disks.iter().map(|(&disk, entry)| pb::DiskReport {
            revision: entry.vitals.revision(),
            changed: entry.vitals.has_changed(),
            newest_chunk: newest_chunk(disk),
            used_bytes: entry.vitals.used_bytes(),
            failure: entry.vitals.failure().unwrap_or_default().to_owned(),
            out_of_space: entry.vitals.out_of_space(),
            ..entry.report.clone()
        });
        // A scrub is reported as finished only once all that it found has been reported.
        let finished = posted.disks.values().map(|entry| match entry.vitals.failure() {
            _ if more => 0,
            Some(_) => entry.scrub_ordered,
            None => entry.scrub_finished,
        });
        let scrub = pb::ScrubReport {
            finished_generation: finished.min().unwrap_or(u64::MAX),
            checked_bytes: posted.checked_bytes,
            repaired_blocks: posted.repaired_blocks,
        };
        let (disks, scrub) = (disks.collect(), Some(scrub));
        let duplicates = posted.duplicates.iter().map(|(_, report)| report.clone()).collect();
        pb::ChunkHeartbeat {
            disks,
            duplicates,
            begins_inventory,
            replicas,
            more,
            scrub,
            ..Default::default()
        }
    }

    pub fn unheard(&self, replicas: Vec<Key>) {
        self.lock().changed.extend(replicas);
    }

    /// Whether a disk has yet to record the revision that the masters gave it.
    pub fn is_revising(&self) -> bool {
        self.lock().disks.values().any(|entry| entry.vitals.revision() < entry.revision_ordered)
    }

    /// Passes a reply's directives to the disks' workers.
    pub fn dispatch(&self, reply: pb::ChunkOrders) {
        let posted = &mut *self.lock();
        let mut batches: BTreeMap<DiskId, Vec<pb::ReplicaOrder>> = BTreeMap::new();
        for order in reply.orders {
            let key = (DiskId(order.disk), ChunkId(order.chunk));
            // The masters issued the task without knowing that it had just been done.
            let overtaken = posted.changed.contains(&key)
                && posted.replicas.get(&key).is_some_and(|report| {
                    report.state() == State::Sealed && !report.damaged && !report.mending
                });
            if order.action() == Action::Drop || !overtaken {
                batches.entry(key.0).or_default().push(order);
            }
        }
        for (&disk, entry) in posted.disks.iter_mut().filter(|(_, entry)| entry.is_reported) {
            entry.direct(
                reply.unused_disks.contains(&disk.0),
                reply.revisions.get(&disk.0).copied(),
            );
            if reply.removed_disks.contains(&disk.0) {
                entry.directives.try_send(Directive::Release).ok();
            }
            if reply.archive_disks.contains(&disk.0) {
                entry.archive_calls.try_send(()).ok();
            }
            let replicas = batches.remove(&disk).unwrap_or_default();
            let scrub_generation = reply.scrub_generation.max(entry.scrub_ordered);
            if entry.report.awaits_admission {
                // A disk that is not admitted must not hold up a scrub.
                (entry.scrub_ordered, entry.scrub_finished) = (scrub_generation, scrub_generation);
                continue;
            }
            if replicas.is_empty() && scrub_generation == entry.scrub_ordered {
                continue;
            }
            let drops = replicas.iter().filter(|order| order.action() == Action::Drop);
            let drops: Vec<_> = drops.map(|order| (disk, ChunkId(order.chunk))).collect();
            if entry.orders.try_send(Orders { replicas, scrub_generation }).is_ok() {
                entry.scrub_ordered = scrub_generation;
                for key in drops {
                    *posted.dropping.entry(key).or_default() += 1;
                    posted.replicas.remove(&key);
                    posted.changed.insert(key);
                }
            }
        }
    }
}

/// Masters that are restored from a backup must start above every incarnation on the disks.
fn newest_incarnation(fs: &Ussfs) -> u32 {
    let newest = fs.list().into_iter().map(|(chunk, info)| chunk.0.max(info.epoch.0)).max();
    (newest.unwrap_or(0) >> INCARNATION_SHIFT).try_into().expect("16 bits")
}

fn absent((disk, chunk): Key) -> pb::ReplicaReport {
    pb::ReplicaReport { disk: disk.0, chunk: chunk.0, ..Default::default() }
}

fn describe(key: Key, info: &ChunkInfo, mending: bool) -> pb::ReplicaReport {
    let (state, length_bytes) = match info.state {
        ChunkState::Open => (State::Open, 0),
        ChunkState::Partial => (State::Partial, 0),
        ChunkState::Sealed => (State::Sealed, info.length_bytes),
    };
    pb::ReplicaReport {
        state: state.into(),
        length_bytes,
        damaged: info.damaged,
        lost_blocks: info.lost_blocks,
        mending,
        ..absent(key)
    }
}
