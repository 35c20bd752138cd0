//! The order of a disk's repairs, and the pause after one has failed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cairn_protocol::ChunkId;
use cairn_protocol::pb::ReplicaTask;
use cairn_reactor::sync::Notify;
use cairn_reactor::{Instant, now};

/// The masters repeat the tasks that do not fit.
const QUEUE_MAX: usize = 4096;
const BACKOFF_MIN: Duration = Duration::from_millis(500);
const BACKOFF_MAX: Duration = Duration::from_secs(16);

/// A disk's waiting, running and recently failed repairs.
#[derive(Default)]
pub(crate) struct RepairQueue {
    state: RefCell<State>,
    queued: Notify,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<ChunkId, ReplicaTask>,
    /// The waiting chunks, those with the fewest good replicas first.
    by_urgency: BTreeSet<(u32, ChunkId)>,
    running: BTreeSet<ChunkId>,
    failed: BTreeMap<ChunkId, FailedRepair>,
}

/// Keeps a failed repair from being retried at once with the same sources.
struct FailedRepair {
    task: ReplicaTask,
    at: Instant,
    backoff: Duration,
}

impl State {
    fn remove(&mut self, chunk: ChunkId) -> Option<ReplicaTask> {
        let task = self.waiting.remove(&chunk)?;
        self.by_urgency.remove(&(task.good_copies, chunk));
        Some(task)
    }
}

impl RepairQueue {
    pub fn is_repairing(&self, chunk: ChunkId) -> bool {
        let state = self.state.borrow();
        state.waiting.contains_key(&chunk) || state.running.contains(&chunk)
    }

    pub fn enqueue(&self, chunk: ChunkId, task: ReplicaTask) {
        let mut state = self.state.borrow_mut();
        state.remove(chunk);
        let too_soon = state.failed.get(&chunk).is_some_and(|failure| {
            (&failure.task.sources, &failure.task.siblings) == (&task.sources, &task.siblings)
                && failure.at.elapsed() < failure.backoff
        });
        if !too_soon && !state.running.contains(&chunk) && state.waiting.len() < QUEUE_MAX {
            state.by_urgency.insert((task.good_copies, chunk));
            state.waiting.insert(chunk, task);
            self.queued.notify_one();
        }
    }

    /// Forgets a repair that has not begun.
    pub fn cancel(&self, chunk: ChunkId) {
        self.state.borrow_mut().remove(chunk);
    }

    /// Waits for the most urgent repair, which counts as running until [`Self::end`].
    pub async fn begin_next(&self) -> (ChunkId, ReplicaTask) {
        while self.state.borrow().by_urgency.is_empty() {
            self.queued.notified().await;
        }
        let mut state = self.state.borrow_mut();
        let &(_, chunk) = state.by_urgency.first().expect("it is not empty");
        state.running.insert(chunk);
        (chunk, state.remove(chunk).expect("it is waiting"))
    }

    pub fn end(&self, chunk: ChunkId, task: ReplicaTask, finished: bool) {
        let mut state = self.state.borrow_mut();
        state.running.remove(&chunk);
        let earlier = state.failed.remove(&chunk);
        if !finished {
            let backoff =
                earlier.map_or(BACKOFF_MIN, |failure| BACKOFF_MAX.min(failure.backoff * 2));
            state.failed.retain(|_, failure| failure.at.elapsed() < 4 * BACKOFF_MAX);
            if state.failed.len() < QUEUE_MAX {
                state.failed.insert(chunk, FailedRepair { task, at: now(), backoff });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use cairn_protocol::pb::DiskRoute;
    use cairn_reactor::{sim::Sim, sleep};

    use super::*;

    fn task(good_copies: u32) -> ReplicaTask {
        ReplicaTask { good_copies, ..Default::default() }
    }

    #[test]
    fn chunks_with_the_fewest_copies_come_first_and_none_runs_twice() {
        Sim::new(1).block_on(async {
            let queue = RepairQueue::default();
            for (chunk, good_copies) in [(1, 2), (2, 2), (3, 1), (4, 0), (2, 1)] {
                queue.enqueue(ChunkId(chunk), task(good_copies));
            }
            queue.cancel(ChunkId(4));
            for chunk in [2, 3, 1].map(ChunkId) {
                assert_eq!(queue.begin_next().await.0, chunk);
                queue.enqueue(chunk, task(0));
                assert!(queue.is_repairing(chunk));
                queue.end(chunk, task(0), true);
                assert!(!queue.is_repairing(chunk));
            }
        });
    }

    #[test]
    fn a_failed_repair_backs_off_unless_its_sources_change() {
        Sim::new(1).block_on(async {
            let (queue, chunk) = (RepairQueue::default(), ChunkId(1));
            let accepts = |task| {
                queue.enqueue(chunk, task);
                queue.is_repairing(chunk)
            };
            for backoff in [BACKOFF_MIN, 2 * BACKOFF_MIN] {
                queue.end(chunk, task(1), false);
                sleep(backoff * 3 / 4).await;
                assert!(!accepts(task(1)));
                assert!(accepts(ReplicaTask { sources: vec![DiskRoute::default()], ..task(1) }));
                sleep(backoff / 2).await;
                assert!(accepts(task(1)));
                queue.begin_next().await;
            }
        });
    }
}
