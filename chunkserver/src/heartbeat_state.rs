//! State that the workers share with the heartbeat task: what the next heartbeat reports, and the
//! channels that carry the masters' directives to each disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use cairn_protocol::pb::{self, replica_report::State, replica_task::Action};
use cairn_protocol::{ChunkId, DiskId, INCARNATION_SHIFT};
use cairn_reactor::remote;
use cairn_ussfs::{ChunkInfo, ChunkState, DiskStatus, Ussfs};

use crate::metrics;
use crate::slots::SlotId;

/// Batches of tasks that a disk's worker has yet to take. The masters repeat any beyond these.
const BATCHES_MAX: usize = 8;

/// What one heartbeat's reply asks of one disk.
pub(crate) struct DiskDirectives {
    pub tasks: Vec<pb::ReplicaTask>,
    pub scrub_generation: u64,
}

/// What the heartbeat task tells a disk's worker to do with the disk.
pub(crate) enum DiskCommand {
    SetRevision(u64),
    Serve,
    StopServing,
    /// The operator has removed the disk from the cluster.
    Remove,
}

/// A disk's receiving ends of the channels from the heartbeat task.
pub(crate) struct DiskInbox {
    pub commands: remote::Receiver<DiskCommand>,
    pub directives: remote::Receiver<DiskDirectives>,
    /// Signals that the disk should report its archive to the masters.
    pub archive_wakeups: remote::Receiver<()>,
}

struct DiskEntry {
    slot: SlotId,
    /// A heartbeat has listed the disk. The reply to an earlier heartbeat does not apply to it.
    is_reported: bool,
    /// Its `awaits_admission` is kept up to date.
    report: pb::DiskReport,
    /// Sorts clones of one disk from old to new, as far as their own contents can tell.
    recency: (u64, ChunkId, u32),
    commands: remote::Sender<DiskCommand>,
    revision_requested: u64,
    status: Arc<DiskStatus>,
    directives: remote::Sender<DiskDirectives>,
    archive_wakeups: remote::Sender<()>,
    scrub_requested: u64,
    scrub_finished: u64,
}

impl DiskEntry {
    /// A command that does not fit in the channel is sent after the next heartbeat.
    fn send_commands(&mut self, is_unused: bool, revision: Option<u64>) {
        let command = if is_unused { DiskCommand::StopServing } else { DiskCommand::Serve };
        if is_unused != self.report.awaits_admission && self.commands.try_send(command).is_ok() {
            self.report.awaits_admission = is_unused;
        }
        if let Some(revision) = revision
            && self.commands.try_send(DiskCommand::SetRevision(revision)).is_ok()
        {
            self.revision_requested = revision;
        }
    }
}

type ReplicaKey = (DiskId, ChunkId);

#[derive(Default)]
struct Inner {
    /// A heartbeat has been made, so any of the disks may be serving.
    has_reported: bool,
    /// A disk has been mounted since the last inventory began.
    inventory_due: bool,
    disks: BTreeMap<DiskId, DiskEntry>,
    duplicates: Vec<(SlotId, pb::DiskReport)>,
    replicas: BTreeMap<ReplicaKey, pb::ReplicaReport>,
    /// Replicas whose latest state has not been reported to the masters.
    changed: BTreeSet<ReplicaKey>,
    /// The first replica that the inventory under way has yet to report.
    inventory_next: Option<ReplicaKey>,
    /// Counts the drop tasks that a worker has yet to run. Meanwhile the replica is reported
    /// absent.
    dropping: BTreeMap<ReplicaKey, u32>,
    checked_bytes: u64,
    repaired_blocks: u64,
}

impl Inner {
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
pub(crate) struct HeartbeatState(Mutex<Inner>);

impl HeartbeatState {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().expect("a panic stops the process")
    }

    /// Registers a disk in place of what the slot had. Of two clones of a disk, the first is kept
    /// if it may already be serving, and otherwise the newer. Returns `None` if this one is not
    /// kept.
    pub fn add_disk(
        &self,
        slot: SlotId,
        fs: &Ussfs,
        path: &Path,
        thread: u16,
    ) -> Option<DiskInbox> {
        let mut inner = self.lock();
        inner.remove_disk(slot);
        let disk = fs.id();
        let newest = fs.chunk_before(ChunkId::NONE).unwrap_or_default();
        let revision = fs.status().revision();
        let recency = (revision, newest, fs.info(newest).map_or(0, |info| info.length_bytes));
        let report = pb::DiskReport {
            id: disk.0,
            path: path.to_string_lossy().into_owned(),
            thread: thread.into(),
            capacity_bytes: fs.capacity_bytes(),
            alignment_bytes: fs.alignment_bytes(),
            extent_bytes: fs.extent_bytes(),
            incarnation: newest_incarnation(fs),
            revision,
            newest_chunk: newest.0,
            awaits_admission: true,
            ..Default::default()
        };
        let prevails = |other: &DiskEntry| inner.has_reported || other.recency >= recency;
        if inner.disks.get(&disk).is_some_and(prevails) {
            inner.duplicates.push((slot, report));
            return None;
        }
        let (directives, commands) = (remote::channel(BATCHES_MAX), remote::channel(BATCHES_MAX));
        let archive_wakeups = remote::channel(1);
        inner.inventory_due = true;
        let entry = DiskEntry {
            slot,
            is_reported: false,
            archive_wakeups: archive_wakeups.0,
            report,
            recency,
            commands: commands.0,
            revision_requested: 0,
            status: fs.status().clone(),
            directives: directives.0,
            scrub_requested: 0,
            scrub_finished: 0,
        };
        if let Some(older) = inner.disks.insert(disk, entry) {
            inner.duplicates.push((older.slot, older.report));
            inner.replicas.retain(|key, _| key.0 != disk);
        }
        for (chunk, info) in fs.list() {
            inner.replicas.insert((disk, chunk), replica_report((disk, chunk), &info, false));
        }
        Some(DiskInbox {
            commands: commands.1,
            directives: directives.1,
            archive_wakeups: archive_wakeups.1,
        })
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
        self.lock().disks.values().any(|it| it.slot == slot && it.status.failure().is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.lock().disks.is_empty()
    }

    pub fn awaits_admission(&self, disk: DiskId) -> bool {
        self.lock().disks.get(&disk).is_none_or(|entry| entry.report.awaits_admission)
    }

    pub fn update_archive(&self, disk: DiskId, known: u64, reserved_bytes: u64) {
        if let Some(DiskEntry { report, .. }) = self.lock().disks.get_mut(&disk) {
            (report.archive_known, report.archive_room_bytes) = (known, reserved_bytes);
        }
    }

    /// Has every disk report its archive to the masters, or that it has none.
    pub fn wake_archives(&self) {
        for entry in self.lock().disks.values() {
            entry.archive_wakeups.try_send(()).ok();
        }
    }

    /// Records a replica's state for the next heartbeat. A replica that does not exist yet is
    /// reported while its repair is queued, so that the masters do not choose another disk for it.
    pub fn update_replica(&self, key: ReplicaKey, info: Option<&ChunkInfo>, repairing: bool) {
        let report = match info {
            Some(info) => Some(replica_report(key, info, repairing)),
            None => repairing.then(|| pb::ReplicaReport { repairing, ..absent_report(key) }),
        };
        let mut inner = self.lock();
        if inner.dropping.contains_key(&key) || !inner.disks.contains_key(&key.0) {
            return;
        }
        let before = match report {
            Some(report) => inner.replicas.insert(key, report),
            None => inner.replicas.remove(&key),
        };
        if before != report {
            inner.changed.insert(key);
        }
    }

    /// A disk's worker has run a drop task.
    pub fn finish_drop(&self, key: ReplicaKey) {
        let mut inner = self.lock();
        match inner.dropping.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(inner.dropping.remove(&key)),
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
        let inner = &mut *self.lock();
        inner.has_reported = true;
        inner.disks.values_mut().for_each(|entry| entry.is_reported = true);
        let begins_inventory = std::mem::take(&mut inner.inventory_due) || begins_inventory;
        if begins_inventory {
            inner.changed.clear();
            inner.inventory_next = Some((DiskId(0), ChunkId(0)));
        }
        let changed = std::iter::from_fn(|| inner.changed.pop_first()).take(reports_max);
        let mut replicas: Vec<_> = changed
            .map(|key| inner.replicas.get(&key).copied().unwrap_or(absent_report(key)))
            .collect();
        if let Some(next) = inner.inventory_next {
            let mut rest = inner.replicas.range(next..);
            replicas.extend(rest.by_ref().take(reports_max).map(|(_, report)| *report));
            inner.inventory_next = rest.next().map(|(&key, _)| key);
        }
        let more = inner.inventory_next.is_some() || !inner.changed.is_empty();
        let newest_chunk = |disk: DiskId| {
            let mut replicas = inner.replicas.range((disk, ChunkId(0))..=(disk, ChunkId(u64::MAX)));
            replicas.next_back().map_or(0, |(key, _)| key.1.0)
        };
        let disks = inner.disks.iter().map(|(&disk, entry)| pb::DiskReport {
            revision: entry.status.revision(),
            changed: entry.status.has_changed(),
            newest_chunk: newest_chunk(disk),
            used_bytes: entry.status.used_bytes(),
            write_ahead_bytes: entry.status.write_ahead_bytes(),
            failure: entry.status.failure().unwrap_or_default().to_owned(),
            out_of_space: entry.status.out_of_space(),
            ..entry.report.clone()
        });
        // A scrub is reported as finished only once all that it found has been reported.
        let finished = inner.disks.values().map(|entry| match entry.status.failure() {
            _ if more => 0,
            Some(_) => entry.scrub_requested,
            None => entry.scrub_finished,
        });
        let scrub = pb::ScrubReport {
            finished_generation: finished.min().unwrap_or(u64::MAX),
            checked_bytes: inner.checked_bytes,
            repaired_blocks: inner.repaired_blocks,
        };
        pb::ChunkHeartbeat {
            disks: disks.collect(),
            duplicates: inner.duplicates.iter().map(|(_, report)| report.clone()).collect(),
            begins_inventory,
            replicas,
            more,
            scrub: Some(scrub),
            ..Default::default()
        }
    }

    pub fn mark_unreported(&self, replicas: Vec<ReplicaKey>) {
        self.lock().changed.extend(replicas);
    }

    /// Whether a disk has yet to record the revision that the masters gave it.
    pub fn has_pending_revision(&self) -> bool {
        self.lock().disks.values().any(|entry| entry.status.revision() < entry.revision_requested)
    }

    /// Passes a reply's directives to the disks' workers.
    pub fn dispatch(&self, reply: pb::ChunkDirectives) {
        let inner = &mut *self.lock();
        let mut batches: BTreeMap<DiskId, Vec<pb::ReplicaTask>> = BTreeMap::new();
        for task in reply.tasks {
            let key = (DiskId(task.disk), ChunkId(task.chunk));
            // The masters issued the task without knowing that it had just been done.
            let is_outdated = inner.changed.contains(&key)
                && inner.replicas.get(&key).is_some_and(|report| {
                    report.state() == State::Sealed && !report.damaged && !report.repairing
                });
            if task.action() == Action::Drop || !is_outdated {
                batches.entry(key.0).or_default().push(task);
            }
        }
        for (&disk, entry) in inner.disks.iter_mut().filter(|(_, entry)| entry.is_reported) {
            let is_unused = reply.unused_disks.contains(&disk.0);
            entry.send_commands(is_unused, reply.revisions.get(&disk.0).copied());
            if reply.removed_disks.contains(&disk.0) {
                entry.commands.try_send(DiskCommand::Remove).ok();
            }
            if reply.archive_disks.contains(&disk.0) {
                entry.archive_wakeups.try_send(()).ok();
            }
            let tasks = batches.remove(&disk).unwrap_or_default();
            let scrub_generation = reply.scrub_generation.max(entry.scrub_requested);
            if entry.report.awaits_admission {
                // A disk that is not admitted must not hold up a scrub.
                (entry.scrub_requested, entry.scrub_finished) =
                    (scrub_generation, scrub_generation);
                continue;
            }
            if tasks.is_empty() && scrub_generation == entry.scrub_requested {
                continue;
            }
            let drops = tasks.iter().filter(|task| task.action() == Action::Drop);
            let drops: Vec<_> = drops.map(|task| (disk, ChunkId(task.chunk))).collect();
            if entry.directives.try_send(DiskDirectives { tasks, scrub_generation }).is_ok() {
                entry.scrub_requested = scrub_generation;
                for key in drops {
                    *inner.dropping.entry(key).or_default() += 1;
                    inner.replicas.remove(&key);
                    inner.changed.insert(key);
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

fn absent_report((disk, chunk): ReplicaKey) -> pb::ReplicaReport {
    pb::ReplicaReport { disk: disk.0, chunk: chunk.0, ..Default::default() }
}

fn replica_report(key: ReplicaKey, info: &ChunkInfo, repairing: bool) -> pb::ReplicaReport {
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
        repairing,
        ..absent_report(key)
    }
}
