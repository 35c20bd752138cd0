//! Feeds commands, heartbeats and timers to the trackers, and keeps each chunk's diagnosis current.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    ChunkId, DiskId,
    pb::{self, replica_task::Action},
};

use super::{
    Space,
    backlog::Backlog,
    diagnosis::{ChunkDiagnosis, ChunkHealth},
    disks::DiskTracker,
    examiner::Examiner,
    inspector::ChunkInspector,
    replica::Presence,
    reports::ReplicaTracker,
    table::Change,
    work::{RepairProgress, WorkQueues},
};
use crate::{Settings, State, liveness::Liveness};

/// Drops cost a ChunkServer far less than repairs, so it gets this many times as many.
const DROPS_PER_TASK: usize = 8;
const FREEING_HEARTBEATS: u8 = 3;

/// The ChunkMaster's soft state. Its work is in proportion to what changes: a chunk that needs
/// nothing has no work item, and is not examined until it is marked dirty.
#[derive(Default)]
pub struct ChunkMonitor {
    pub(super) settings: Settings,
    pub disks: DiskTracker,
    pub replicas: ReplicaTracker,
    pub work: WorkQueues,
    pub backlog: Backlog,
    /// The space that deleted chunks had reserved, until their work items account for it.
    deleted_bytes: BTreeMap<ChunkId, u32>,
    change_log_end: usize,
    kept_unlisted: bool,
}

impl ChunkMonitor {
    pub fn new(settings: Settings) -> Self {
        Self { backlog: Backlog::new(settings.dirty_max), settings, ..Self::default() }
    }

    pub fn space<'a>(&'a self, state: &'a State) -> Space<'a> {
        Space { settings: &self.settings, chunks: &state.chunks, disks: &self.disks }
    }

    pub fn inspector<'a>(&'a self, state: &'a State) -> ChunkInspector<'a> {
        let Self { disks, replicas, work, .. } = self;
        ChunkInspector { chunks: &state.chunks, disks, replicas, work }
    }

    /// Catches up with committed state and with timers.
    pub fn catch_up(&mut self, state: &State, liveness: &Liveness, now: Duration) {
        let end = std::mem::replace(&mut self.change_log_end, state.chunks.change_log_end());
        match state.chunks.changes_since(end) {
            // A new leader marks every chunk anyway, when it first sees the chunk's disks.
            _ if self.disks.stamp == 0 => {}
            Some(changes) => changes.for_each(|&(id, change)| self.note_change(id, change, now)),
            None => self.backlog.begin_scan(),
        }
        let keeps_unlisted = state.cluster.keeps_unlisted();
        if std::mem::replace(&mut self.kept_unlisted, keeps_unlisted) && !keeps_unlisted {
            self.backlog.begin_scan();
        }
        while let Some(&(due, chunk)) = self.backlog.timers.first()
            && due <= now
        {
            self.backlog.timers.pop_first();
            self.backlog.dirty.insert(chunk);
            if self.replicas.settling.get(&chunk).is_some_and(|&until| until <= now) {
                self.replicas.settling.remove(&chunk);
            }
        }
        let Some(affected) = self.disks.update(state, liveness) else { return };
        for &id in &affected {
            if self.disks.status(id).presence == Presence::Gone {
                self.forget_inventory(state, id);
            }
            self.mark_disk(state, id);
        }
        if !affected.is_empty() {
            self.mark_work_items();
        }
        self.work.unpark();
    }

    fn note_change(&mut self, chunk: ChunkId, change: Change, now: Duration) {
        self.backlog.dirty.insert(chunk);
        self.work.space_freed = true;
        match change {
            Change::Advanced => {
                let until = now + self.settings.replica_grace;
                self.replicas.settling.insert(chunk, until);
                self.backlog.timers.insert((until, chunk));
            }
            Change::Deleted { reserved_bytes } => {
                self.deleted_bytes.insert(chunk, reserved_bytes);
            }
            Change::Rearranged => {}
        }
    }

    /// Marks as dirty every chunk that a disk holds or should hold.
    fn mark_disk(&mut self, state: &State, id: DiskId) {
        let listed = state.chunks.disk(id).map(|disk| &disk.chunks);
        let reported = &self.replicas.inventory(id).reported;
        let count = reported.len().max(listed.map_or(0, BTreeSet::len));
        self.backlog.mark(count, listed.into_iter().flatten().chain(reported));
    }

    fn mark_work_items(&mut self) {
        self.backlog.mark(self.work.items.len(), self.work.items.keys());
    }

    /// Discards what a disk has reported, as when its server restarts.
    pub fn forget_inventory(&mut self, state: &State, disk: DiskId) {
        if self.replicas.accepts_reports(disk) {
            self.mark_disk(state, disk);
        }
        self.replicas.forget(disk);
    }

    /// Applies a heartbeat's reports on these disks.
    pub fn apply_reports(
        &mut self,
        state: &State,
        disks: &[DiskId],
        heartbeat: &pb::ChunkHeartbeat,
    ) {
        for report in heartbeat.disks.iter().filter(|report| disks.contains(&DiskId(report.id))) {
            let id = DiskId(report.id);
            if heartbeat.begins_inventory {
                self.forget_inventory(state, id);
            }
            let (tracked, inventory) = (self.disks.get_mut(id), self.replicas.inventory(id));
            inventory.is_begun |= heartbeat.begins_inventory;
            self.work.space_freed |= report.used_bytes < tracked.used_bytes;
            let set_aside_bytes =
                report.archive_room_bytes.saturating_add(report.write_ahead_bytes);
            (tracked.used_bytes, tracked.set_aside_bytes) =
                (report.used_bytes, set_aside_bytes.min(report.capacity_bytes));
            tracked.has_write_ahead_area = report.write_ahead_bytes > 0;
            if !heartbeat.more {
                let passed = u8::from(!heartbeat.early);
                inventory.freeing_heartbeats = inventory.freeing_heartbeats.saturating_sub(passed);
                self.backlog.dirty.extend(std::mem::take(&mut inventory.dropping));
            }
            if tracked.out_of_space != report.out_of_space {
                tracked.out_of_space = report.out_of_space;
                self.mark_work_items();
                self.work.space_freed = true;
            }
        }
        for replica in heartbeat.replicas.iter().filter(|r| disks.contains(&DiskId(r.disk))) {
            let chunk = ChunkId(replica.chunk);
            if self.replicas.accepts_reports(DiskId(replica.disk))
                && (self.replicas.apply_report(replica) || self.work.items.contains_key(&chunk))
            {
                self.backlog.dirty.insert(chunk);
            }
        }
        for &disk in disks.iter().filter(|_| !heartbeat.more) {
            if std::mem::take(&mut self.replicas.inventory(disk).is_begun) {
                self.replicas.inventory(disk).is_complete = true;
                self.mark_disk(state, disk);
                self.work.unpark();
            }
        }
    }

    /// Examines up to `limit` chunks: first the dirty chunks, then those of the full scan.
    pub fn examine_dirty(&mut self, state: &State, now: Duration, limit: usize) {
        let mut examined = 0;
        while examined < limit && !self.backlog.is_empty() {
            let Some(first) = self.backlog.dirty.pop_first() else {
                self.backlog.advance_scan(&state.chunks, &self.replicas, &self.work);
                continue;
            };
            let needs_nothing = self.inspector(state).needs_nothing(first);
            for chunk in state.chunks.with_siblings(first) {
                self.backlog.dirty.remove(&chunk);
                // Debug builds run the full diagnosis too, and check the fast path against it.
                if !needs_nothing || cfg!(debug_assertions) {
                    self.examine(state, chunk, now, |_| {});
                    debug_assert!(!needs_nothing || !self.work.items.contains_key(&chunk));
                }
                examined += 1;
            }
        }
    }

    /// Diagnoses a chunk again, after `adjust` has changed the work under way for it.
    pub(super) fn examine(
        &mut self,
        state: &State,
        id: ChunkId,
        now: Duration,
        adjust: impl FnOnce(&mut RepairProgress),
    ) {
        let mut item = self.work.dequeue(&mut self.disks, id);
        let (asked, left_bytes) = (item.owner_requests(), item.left_bytes());
        let was_repairable = item.diagnosis.health != ChunkHealth::Lost
            && !(item.diagnosis.sources.is_empty() && item.diagnosis.siblings.is_empty());
        adjust(&mut item.progress);
        item.scan = self.backlog.scan;
        item.length_bytes = self.deleted_bytes.remove(&id).unwrap_or(item.length_bytes);
        let chunk = state.chunks.get(id);
        match chunk {
            Some(chunk) => {
                item.length_bytes = chunk.reserved_bytes();
                let Self { settings, disks, replicas, work, backlog, .. } = self;
                let chunks = ChunkInspector { chunks: &state.chunks, disks, replicas, work };
                let mut examiner = Examiner { state, chunks, backlog, settings, now };
                item.diagnosis = examiner.diagnose(chunk, &mut item.progress);
            }
            None if state.is_deleted(id) => {
                let tasks =
                    self.replicas.reports_of(id).map(|(disk, _)| (disk, Action::Drop)).collect();
                item.diagnosis = ChunkDiagnosis { tasks, ..ChunkDiagnosis::default() };
            }
            // During a restore an unknown chunk is kept, and takes space.
            None if state.is_restoring() => item.diagnosis = ChunkDiagnosis::default(),
            None => return,
        }
        item.progress.targets.retain(|(disk, _)| item.diagnosis.targets.contains(disk));
        if item.progress.targets.is_empty() && item.progress.moving.take().is_some() {
            self.backlog.dirty.insert(id);
        }
        if item.progress.moving.is_some() {
            // A move for balancing does not count as a missing copy.
            item.diagnosis.missing_copies = item.diagnosis.missing_copies.saturating_sub(1);
        }

        let (length_bytes, targets) = (item.length_bytes, &item.diagnosis.targets);
        let strays = self.replicas.reports_of(id).filter(|(disk, _)| !targets.contains(disk));
        item.unlisted = strays
            .map(|(disk, report)| (disk, report.length_bytes.max(length_bytes)))
            .chain(targets.iter().map(|&disk| (disk, length_bytes)))
            .filter(|&(disk, _)| chunk.is_none_or(|it| it.reserved_disks().all(|d| d != disk)))
            .filter_map(|(id, bytes)| Some((id, state.disk(id)?.footprint_bytes(bytes))))
            .collect();

        if item.owner_requests() != asked && item.owner_requests().contains(&true) {
            self.work.owner_requests.push(id);
        }
        if chunk.is_some() && was_repairable && item.diagnosis.health != ChunkHealth::Lost {
            self.work.repair_done_bytes += left_bytes.saturating_sub(item.left_bytes());
        }
        if !item.is_done() {
            self.work.enqueue(&mut self.disks, id, item);
        }
        if self.work.repair_left_bytes == 0 {
            self.work.repair_done_bytes = 0;
        }
    }

    /// Call this once every proposed relocation has been applied or never will be.
    pub fn end_relocations(&mut self) {
        self.backlog.dirty.append(&mut self.work.relocating);
    }

    /// Whether dropped replicas are about to free their space, or may be.
    pub fn is_freeing_space(&self) -> bool {
        if !self.deleted_bytes.is_empty() || self.backlog.is_scanning() {
            return true;
        }
        self.disks.having(|it| it.presence == Presence::Up).any(|id| {
            let inventory = &self.replicas.inventories[&id];
            !inventory.is_complete || inventory.freeing_heartbeats > 0 || self.work.has_drops(&[id])
        })
    }

    pub fn used_bytes(&self, disk: DiskId) -> Option<u64> {
        self.replicas.is_inventoried(disk).then(|| self.disks.by_id[&disk].used_bytes)
    }

    /// The tasks for one node's disks. `may_drop` requires that leadership was confirmed after the
    /// disks reported.
    pub fn tasks(
        &mut self,
        state: &State,
        disks: &[DiskId],
        may_drop: bool,
    ) -> Vec<pb::ReplicaTask> {
        let Settings { tasks_per_node: limit, task_bytes_per_node, .. } = self.settings;
        let drops = if may_drop { limit * DROPS_PER_TASK } else { 0 };
        let Self { disks: tracker, replicas, work, backlog, .. } = self;
        let mut tasks = Vec::new();
        for (action, limit) in
            [(Action::Drop, drops), (Action::Seal, limit), (Action::Repair, limit)]
        {
            let mut due = Vec::new();
            for &disk in disks {
                let queue = work.by_disk.get(&disk).and_then(|it| it.tasks.get(&action));
                let queue = queue.into_iter().flatten().take(limit);
                let current = queue.filter(|(_, id)| {
                    backlog.is_current(work, *id) && !work.relocating.contains(id)
                });
                due.extend(current.map(|&(good_copies, id)| (good_copies, id, disk)));
            }
            due.sort_unstable();
            let mut bytes = 0;
            for (good_copies, id, disk) in due.into_iter().take(limit) {
                let mut task = pb::ReplicaTask { disk: disk.0, chunk: id.0, ..Default::default() };
                task.set_action(action);
                if action == Action::Drop {
                    replicas.inventory(disk).dropping.insert(id);
                    replicas.inventory(disk).freeing_heartbeats = FREEING_HEARTBEATS;
                    backlog.dirty.insert(id);
                } else if let Some(chunk) = state.chunks.get(id) {
                    let diagnosis = &work.items[&id].diagnosis;
                    let sources = diagnosis.sources.iter().filter(|&&s| s != disk);
                    task.sources = sources.filter_map(|&it| tracker.route(state, it)).collect();
                    (task.length_bytes, task.alignment_bytes) =
                        (chunk.sealed_bytes(), chunk.alignment_bytes);
                    let route = |&(shard, disk): &(ChunkId, DiskId)| {
                        let disk = Some(tracker.route(state, disk)?);
                        Some(pb::ShardRoute { chunk: shard.0, disk })
                    };
                    task.siblings = diagnosis.siblings.iter().filter_map(route).collect();
                    task.group = chunk.group().map(Into::into);
                    task.good_copies = good_copies.try_into().unwrap_or(u32::MAX);
                }
                bytes += u64::from(task.length_bytes);
                tasks.push(task);
                if action == Action::Repair && bytes >= task_bytes_per_node {
                    break;
                }
            }
        }
        tasks
    }
}
