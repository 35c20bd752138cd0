//! Where a segment is served, as all of a volume's threads know it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use cairn_protocol::{Endpoint, Epoch, pb};
use cairn_reactor::{Instant, now};
use parking_lot::Mutex;

use crate::single_flight::{FlightGuard, SingleFlight};

/// The masters count as responsive while their answers are less than this far apart.
const RESPONSIVE_WITHIN: Duration = Duration::from_secs(1);

/// One segment's owner and the lowest epoch that may serve it. Neither ever goes back.
#[derive(Default)]
pub(crate) struct Route {
    epoch: AtomicU64,
    /// Counts the changes of owner, so that a thread can check its copy without the lock.
    version: AtomicU64,
    state: Mutex<State>,
    locating: SingleFlight,
}

#[derive(Default)]
struct State {
    owner: Option<Endpoint>,
    node: String,
    /// The epoch that the masters gave with the owner.
    assigned: Epoch,
    located: Option<Instant>,
    /// The first and the latest of an unbroken series of `Locate` calls that were answered
    /// promptly.
    answered: Option<(Instant, Instant)>,
}

impl State {
    /// When the series began, unless it is out of date because the calls have paused.
    fn answered_since(&self) -> Option<Instant> {
        let (first, latest) = self.answered?;
        (latest.elapsed() < RESPONSIVE_WITHIN).then_some(first)
    }
}

impl Route {
    /// None until the segment is known to have been written.
    pub fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(SeqCst))
    }

    pub fn raise(&self, epoch: Epoch) {
        self.epoch.fetch_max(epoch.0, SeqCst);
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    pub fn owner(&self) -> Option<Endpoint> {
        self.state.lock().owner
    }

    /// The name of the owner's node, if the owner is still `endpoint`.
    pub fn node_at(&self, endpoint: Endpoint) -> Option<String> {
        let state = self.state.lock();
        (state.owner == Some(endpoint)).then(|| state.node.clone())
    }

    /// Records a route from the masters, unless a newer one is known.
    pub fn learn(&self, route: &pb::SegmentRoute) {
        let mut state = self.state.lock();
        // An equal epoch counts, since a node may come back at another address.
        if Epoch(route.epoch) >= state.assigned
            && let Some(owner) = Endpoint::parse(&route.address, route.thread)
        {
            state.assigned = Epoch(route.epoch);
            state.node.clone_from(&route.node);
            if state.owner.replace(owner) != Some(owner) {
                self.version.fetch_add(1, SeqCst);
            }
        }
        self.raise(Epoch(route.epoch));
    }

    /// For how long the masters have answered every `Locate` promptly.
    pub fn masters_responsive_for(&self) -> Duration {
        self.state.lock().answered_since().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The right to ask the masters, unless somebody is asking or began to within `interval`.
    pub fn begin_locating(self: &Arc<Self>, interval: Duration) -> Option<LocateGuard> {
        let mut state = self.state.lock();
        if state.located.is_some_and(|at| now() < at + interval) {
            return None;
        }
        let flight = self.locating.try_begin()?;
        state.located = Some(flight.began);
        Some(LocateGuard(self.clone(), flight))
    }
}

/// Held while the one `Locate` of a segment is in flight.
pub(crate) struct LocateGuard(Arc<Route>, FlightGuard);

impl LocateGuard {
    pub fn finish(self, answered: bool) {
        let mut state = self.0.state.lock();
        let is_prompt = answered && self.1.began.elapsed() < RESPONSIVE_WITHIN;
        state.answered = is_prompt.then(|| (state.answered_since().unwrap_or_else(now), now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_answer_does_not_show_that_the_masters_are_responsive() {
        cairn_reactor::sim::Sim::new(1).block_on(async {
            let route = Arc::new(Route::default());
            let search = || route.begin_locating(Duration::ZERO).unwrap().finish(true);
            for _ in 0..4 {
                search();
                cairn_reactor::sleep(RESPONSIVE_WITHIN / 2).await;
            }
            assert!(route.masters_responsive_for() >= RESPONSIVE_WITHIN * 2);
            cairn_reactor::sleep(RESPONSIVE_WITHIN).await;
            assert_eq!(route.masters_responsive_for(), Duration::ZERO);
            search();
            assert!(route.masters_responsive_for() < RESPONSIVE_WITHIN / 10);
        });
    }

    #[test]
    fn routes_and_epochs_only_rise() {
        let route = Route::default();
        route.raise(Epoch(2));
        for (epoch, address, expected_epoch, expected_port) in [
            (0, "", 2, None),
            (1, "127.0.0.1:1", 2, Some(1)),
            (5, "127.0.0.1:2", 5, Some(2)),
            (4, "127.0.0.1:1", 5, Some(2)),
            (5, "127.0.0.1:3", 5, Some(3)),
            (6, "", 6, Some(3)),
        ] {
            route.learn(&pb::SegmentRoute { epoch, address: address.into(), ..Default::default() });
            let port = route.owner().map(|owner| owner.address.port());
            assert_eq!((route.epoch(), port), (Epoch(expected_epoch), expected_port));
        }
    }
}
