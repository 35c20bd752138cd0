//! The state that the heartbeat task shares with the workers. No request's path takes its lock.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use cairn_protocol::{SegmentId, pb};
use cairn_reactor::remote;

/// The masters' latest directives. A list is replaced only when it changes.
#[derive(Clone, Default)]
pub struct Directives {
    pub assignments: Option<Arc<[pb::Assignment]>>,
    pub disks: Option<Arc<[pb::DiskRoute]>>,
    pub free_permille: u32,
}

#[derive(Default)]
struct State {
    directives: Directives,
    usage: BTreeMap<SegmentId, pb::SegmentUsage>,
    unreported: BTreeSet<SegmentId>,
    disks_invalid: bool,
    subscribers: Vec<remote::Sender<()>>,
}

/// Passes directives from the heartbeat to the workers, and segment usage the other way.
pub struct HeartbeatState {
    pub thread_count: u16,
    /// Has a further reference for each log that is being written, on any worker.
    pub written_logs: Arc<()>,
    state: Mutex<State>,
}

impl HeartbeatState {
    pub fn new(thread_count: u16) -> Self {
        Self { thread_count, written_logs: Arc::default(), state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// A channel that gets a message when the directives change.
    pub fn subscribe(&self) -> remote::Receiver<()> {
        let (subscriber, receiver) = remote::channel(1);
        self.lock().subscribers.push(subscriber);
        receiver
    }

    pub fn directives(&self) -> Directives {
        self.lock().directives.clone()
    }

    pub fn publish(&self, directives: Directives) {
        let mut state = self.lock();
        state.directives = directives;
        // A full channel already has a wake-up pending.
        state.subscribers.iter().for_each(|subscriber| drop(subscriber.try_send(())));
    }

    pub fn report_usage(&self, segment: SegmentId, mut usage: pb::SegmentUsage) {
        let mut state = self.lock();
        usage.serial = state.usage.get(&segment).map_or(0, |old| old.serial);
        let newer = |old: &pb::SegmentUsage| old.epoch <= usage.epoch && *old != usage;
        if state.usage.get(&segment).is_none_or(newer) {
            usage.serial += 1;
            state.usage.insert(segment, usage);
            state.unreported.insert(segment);
        }
    }

    /// Forgets a segment, unless another worker has opened it since.
    pub fn remove_usage(&self, segment: SegmentId, epoch: u64) {
        let mut state = self.lock();
        if state.usage.get(&segment).is_some_and(|usage| usage.epoch == epoch) {
            state.usage.remove(&segment);
        }
    }

    /// The usage that has changed since the last call, or all of it.
    pub fn take_usage(&self, all: bool) -> Vec<pb::SegmentUsage> {
        let mut state = self.lock();
        let changed = std::mem::take(&mut state.unreported);
        if all {
            return state.usage.values().cloned().collect();
        }
        changed.iter().filter_map(|segment| state.usage.get(segment).cloned()).collect()
    }

    /// Makes the heartbeat fetch the list of disks again, after another reply from the masters
    /// contradicted it. Either reply may be the newer.
    pub fn invalidate_disks(&self) {
        self.lock().disks_invalid = true;
    }

    pub fn take_disks_invalid(&self) -> bool {
        std::mem::take(&mut self.lock().disks_invalid)
    }
}
