//! The node's list of disks: a slot for each configured path, which belongs to one worker.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use cairn_protocol::pb;
use cairn_reactor::remote::{self, oneshot};

use crate::assignment::Threads;
use crate::read_service::ReadJob;
use crate::{Config, Error};

/// Tells a slot from an earlier one at the same path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId(u64);

/// One configured path, and the thread whose worker mounts it.
#[derive(Clone)]
pub(crate) struct DiskSlot {
    pub id: SlotId,
    pub path: PathBuf,
    pub thread: usize,
    /// Why its disk is not mounted, once that has been tried.
    pub problem: Option<pb::UnmountedDisk>,
}

/// What a worker is asked to start.
pub(crate) enum Job {
    Mount(MountJob),
    Read(Box<ReadJob>),
}

/// Asks a worker to run a new slot.
pub(crate) struct MountJob {
    pub id: SlotId,
    /// Fails when the slot is removed.
    pub stop: oneshot::Receiver<Infallible>,
    pub outcome: oneshot::Sender<Result<(), Error>>,
}

#[derive(Default)]
struct SlotTable {
    /// Dropping a slot's sender unmounts its disk.
    slots: Vec<(DiskSlot, oneshot::Sender<Infallible>)>,
    last_id: u64,
    skipped: Vec<pb::UnmountedDisk>,
    watchers: Vec<remote::Sender<()>>,
}

impl SlotTable {
    fn note_change(&self) {
        for watcher in &self.watchers {
            watcher.try_send(()).ok();
        }
    }
}

/// A node's slots, and the channels that hand new ones to the workers.
pub(crate) struct DiskSlots {
    table: Mutex<SlotTable>,
    assignment: Threads,
    threads: Vec<remote::Sender<Job>>,
    /// Each worker's receiver, until the worker takes it.
    jobs: Mutex<Vec<Option<remote::Receiver<Job>>>>,
}

impl DiskSlots {
    pub fn new(assignment: Threads) -> Self {
        let channels = (0..assignment.count()).map(|_| remote::channel(2 * Config::DISKS_MAX));
        let (threads, jobs) = channels.map(|(sender, jobs)| (sender, Some(jobs))).unzip();
        Self { table: Mutex::default(), assignment, threads, jobs: Mutex::new(jobs) }
    }

    fn lock(&self) -> MutexGuard<'_, SlotTable> {
        self.table.lock().expect("a panic stops the process")
    }

    pub fn take_jobs(&self, thread: usize) -> remote::Receiver<Job> {
        let jobs = &mut self.jobs.lock().expect("a panic stops the process")[thread];
        jobs.take().expect("a thread starts once")
    }

    /// The thread for one more disk, which is on this NUMA node.
    pub fn choose_thread(&self, node: Option<u32>) -> usize {
        let taken: Vec<_> = self.lock().slots.iter().map(|(slot, _)| slot.thread).collect();
        self.assignment.choose(&taken, taken.len() + 1, node)
    }

    /// Has the worker on `thread` mount a disk. The receiver gets the result of the first attempt.
    pub fn add(&self, path: &Path, thread: usize) -> oneshot::Receiver<Result<(), Error>> {
        let table = &mut *self.lock();
        table.last_id += 1;
        let (id, (stopper, stop)) = (SlotId(table.last_id), remote::oneshot());
        let (outcome, awaited) = remote::oneshot();
        if self.threads[thread].try_send(Job::Mount(MountJob { id, stop, outcome })).is_ok() {
            table.slots.push((DiskSlot { id, path: path.into(), thread, problem: None }, stopper));
            table.note_change();
        }
        awaited
    }

    pub fn remove(&self, id: SlotId) {
        let mut table = self.lock();
        table.slots.retain(|(slot, _)| slot.id != id);
        table.note_change();
    }

    /// The threads that should read a slot's disk. A disk that is not mounted takes up no thread.
    pub fn readers_of(&self, id: SlotId) -> Vec<u8> {
        let table = self.lock();
        let mounted = table.slots.iter().map(|(slot, _)| slot).filter(|it| it.problem.is_none());
        let (ids, taken): (Vec<_>, Vec<_>) = mounted.map(|slot| (slot.id, slot.thread)).unzip();
        let nth = ids.iter().position(|&it| it == id);
        nth.map(|nth| self.assignment.readers(&taken).swap_remove(nth)).unwrap_or_default()
    }

    /// Signals whenever [`Self::readers_of`] may have changed.
    pub fn watch(&self) -> remote::Receiver<()> {
        let ((sender, changes), mut table) = (remote::channel(1), self.lock());
        table.watchers.retain(|watcher| !watcher.is_closed());
        table.watchers.push(sender);
        changes
    }

    /// Returns whether the worker on `thread` has been given the job.
    pub fn start_reader(&self, thread: u8, job: ReadJob) -> bool {
        self.threads[usize::from(thread)].try_send(Job::Read(job.into())).is_ok()
    }

    pub fn rename(&self, id: SlotId, path: &Path) {
        self.with(id, |slot| slot.path = path.into());
    }

    /// `None` once the slot has been removed.
    pub fn path(&self, id: SlotId) -> Option<PathBuf> {
        self.with(id, |slot| slot.path.clone())
    }

    pub fn list(&self) -> Vec<DiskSlot> {
        self.lock().slots.iter().map(|(slot, _)| slot.clone()).collect()
    }

    pub fn problems(&self) -> Vec<pb::UnmountedDisk> {
        let table = self.lock();
        let own = table.slots.iter().filter_map(|(slot, _)| slot.problem.as_ref());
        own.chain(&table.skipped).cloned().collect()
    }

    pub fn set_skipped(&self, paths: Vec<pb::UnmountedDisk>) {
        self.lock().skipped = paths;
    }

    fn with<T>(&self, id: SlotId, work: impl FnOnce(&mut DiskSlot) -> T) -> Option<T> {
        self.lock().slots.iter_mut().map(|(slot, _)| slot).find(|slot| slot.id == id).map(work)
    }

    /// Returns whether the slot's problem changed.
    pub fn set_problem(&self, id: SlotId, problem: Option<pb::UnmountedDisk>) -> bool {
        let replace =
            |slot: &mut DiskSlot| std::mem::replace(&mut slot.problem, problem.clone()) != problem;
        let has_changed = self.with(id, replace).unwrap_or(false);
        if has_changed {
            self.lock().note_change();
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::sim::Sim;

    use super::*;

    #[test]
    fn a_slot_goes_to_the_least_loaded_worker_and_its_removal_stops_its_job() {
        Sim::new(1).block_on(async {
            let slots = DiskSlots::new(Threads::new(2, &[]));
            let mut jobs = [0, 1].map(|thread| slots.take_jobs(thread));
            for (path, thread) in [("a", Some(0)), ("b", Some(0)), ("c", None), ("d", None)] {
                drop(slots.add(path.as_ref(), thread.unwrap_or(slots.choose_thread(None))));
            }
            assert!(slots.list().iter().map(|slot| slot.thread).eq([0, 0, 1, 1]));

            let Some(Job::Mount(job)) = jobs[1].recv().await else { panic!("no disk to mount") };
            assert_eq!(slots.path(job.id), Some("c".into()));
            let problem = || Some(pb::UnmountedDisk::default());
            assert!(slots.set_problem(job.id, problem()) && !slots.set_problem(job.id, problem()));
            assert_eq!(slots.problems().len(), 1);
            slots.remove(job.id);
            assert!(job.stop.await.is_err() && slots.problems().is_empty());
        });
    }
}
