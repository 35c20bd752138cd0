//! Routes one queue's requests to one segment, and asks the masters for a new route after a
//! failure.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Endpoint, Epoch, SegmentId, SnapshotId,
    control::{Code, MasterError},
    pb,
};
use cairn_reactor::{Instant, now, sleep, spawn, sync::Notify};

use crate::{Result, lane::Serials, route::Route, volume_state::VolumeState};

/// How often a router with waiting requests looks for what other threads have learnt.
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
const LOCATE_URGENT_INTERVAL: Duration = Duration::from_millis(100);
const LOCATE_INTERVAL: Duration = Duration::from_millis(200);
/// A failure to connect is reported to the masters only if it is this recent.
const PARTITION_MAX_AGE: Duration = Duration::from_secs(1);
/// A partition is reported only after the masters have answered for this long, which is longer than
/// a fabric link takes to reconnect. Otherwise the client's own network may have been down.
const MASTERS_RESPONSIVE_MIN: Duration = Duration::from_millis(500);
/// An owner that has left a probe unanswered for this long is reported to the masters.
const SILENCE_MIN: Duration = Duration::from_millis(200);

/// Where a request goes, and under which epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub owner: Endpoint,
    pub epoch: Epoch,
}

/// Why a request wants another route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RerouteReason {
    /// The segment needs its first owner.
    Unowned,
    /// The connection to the owner was refused, or broke.
    Unreachable,
    /// The owner is silent, or turns the request down for now.
    Unserved,
}

/// One queue's cached route to one segment, its serials there, and its requests that await a new
/// route.
pub(crate) struct SegmentRouter {
    volume: Arc<VolumeState>,
    pub segment: SegmentId,
    pub route: Arc<Route>,
    pub serials: Serials,
    /// The route's owner, and its version then.
    owner: Cell<(u64, Option<Endpoint>)>,
    /// How many requests wait, for each [`RerouteReason`].
    waiting: [Cell<u32>; 3],
    unreachable: Cell<Option<Endpoint>>,
    /// An owner that the holder cannot connect to, and when that was last seen.
    partitioned: Cell<Option<(Endpoint, Instant)>>,
    watched: Cell<bool>,
    changed: Notify,
}

impl SegmentRouter {
    pub fn new(volume: Arc<VolumeState>, index: u32) -> Self {
        Self {
            segment: SegmentId { volume: volume.id, index },
            route: volume.route(index),
            volume,
            serials: Serials::default(),
            owner: Cell::default(),
            waiting: Default::default(),
            unreachable: Cell::default(),
            partitioned: Cell::default(),
            watched: Cell::default(),
            changed: Notify::new(),
        }
    }

    /// The newest destination that any thread knows.
    pub fn destination(&self) -> Option<Destination> {
        let (epoch, version) = (self.route.epoch(), self.route.version());
        if self.owner.get().0 != version {
            self.owner.set((version, self.route.owner()));
        }
        let (_, owner) = self.owner.get();
        (epoch != Epoch::NONE).then_some(Destination { owner: owner?, epoch })
    }

    /// Whether the segment has ever been written. The holder of `attachment` knows without asking,
    /// since nobody else can write.
    pub async fn is_written(&self, attachment: Epoch) -> Result<bool> {
        self.volume.check(attachment)?;
        if self.route.epoch() == Epoch::NONE && attachment == Epoch::NONE {
            while Box::pin(self.locate(pb::Locate::default())).await.is_err() {
                self.volume.check(attachment)?;
                sleep(LOCATE_INTERVAL).await;
            }
        }
        Ok(self.route.epoch() != Epoch::NONE)
    }

    /// The snapshot to name when reading the volume from this segment, or `None` if the segment is
    /// all zeros.
    pub async fn snapshot_to_read(&self, attachment: Epoch) -> Result<Option<SnapshotId>> {
        Ok(match &self.volume.snapshot {
            Some(snapshot) => snapshot.cuts.contains(&self.segment.index).then_some(snapshot.id),
            None => self.is_written(attachment).await?.then_some(SnapshotId::NONE),
        })
    }

    /// Asks the masters until the destination differs from `tried`, or the volume is gone.
    pub async fn wait_for_new_route(
        self: &Rc<Self>,
        fabric: &Fabric,
        tried: Option<Destination>,
        reason: RerouteReason,
    ) {
        let waiting = &self.waiting[reason as usize];
        waiting.update(|count| count + 1);
        scopeguard::defer!(waiting.update(|count| count - 1));
        if reason == RerouteReason::Unreachable {
            self.unreachable.set(tried.map(|dest| dest.owner));
        }
        while self.routing_state() == (tried, true) {
            self.begin_locating(fabric);
            if !self.watched.replace(true) {
                spawn(self.clone().watch(fabric.clone(), self.routing_state()));
            }
            self.changed.notified().await;
        }
    }

    /// Makes the next `Locate` ask the masters to move the segment away from `owner`.
    pub fn report_partitioned(&self, owner: Endpoint) {
        self.partitioned.set(Some((owner, now())));
    }

    /// The destination, and whether the volume exists.
    fn routing_state(&self) -> (Option<Destination>, bool) {
        (self.destination(), self.volume.check(Epoch::NONE).is_ok())
    }

    /// One timer serves all of the router's waiting requests, and stops with the last of them.
    async fn watch(self: Rc<Self>, fabric: Fabric, mut seen: (Option<Destination>, bool)) {
        loop {
            sleep(WATCH_INTERVAL).await;
            if self.waiting.iter().all(|count| count.get() == 0) {
                return self.watched.set(false);
            }
            let routing_state = self.routing_state();
            if std::mem::replace(&mut seen, routing_state) == routing_state {
                self.begin_locating(&fabric);
            } else {
                self.changed.notify_all();
            }
        }
    }

    fn begin_locating(self: &Rc<Self>, fabric: &Fabric) {
        let has = |reason: RerouteReason| self.waiting[reason as usize].get() > 0;
        let (activate, broken) = (has(RerouteReason::Unowned), has(RerouteReason::Unreachable));
        let interval = if activate || broken { LOCATE_URGENT_INTERVAL } else { LOCATE_INTERVAL };
        let Some(locating) = self.route.begin_locating(interval) else { return };
        let name = |owner: Option<Endpoint>| {
            owner.and_then(|owner| self.route.node_at(owner)).unwrap_or_default()
        };
        let partitioned = self.partitioned.take().filter(|(_, seen)| {
            seen.elapsed() < PARTITION_MAX_AGE
                && self.route.masters_responsive_for() >= MASTERS_RESPONSIVE_MIN
        });
        let owner = self.destination().map(|dest| dest.owner);
        let silence = owner.map(|owner| fabric.silence(owner)).filter(|&it| it >= SILENCE_MIN);
        let call = pb::Locate {
            activate,
            unreachable: name(self.unreachable.get().filter(|_| broken)),
            partitioned: name(partitioned.map(|(owner, _)| owner)),
            silent: name(silence.and(owner)),
            silent_ms: silence.map_or(0, |it| it.as_millis().try_into().unwrap_or(u32::MAX)),
            ..Default::default()
        };
        let router = self.clone();
        spawn(async move {
            let before = router.routing_state();
            let found = router.locate(call).await.inspect_err(|error| {
                tracing::debug!(segment = %router.segment, %error, "cannot locate a segment");
            });
            locating.finish(found.is_ok());
            if router.routing_state() != before {
                router.changed.notify_all();
            }
        });
    }

    async fn locate(&self, call: pb::Locate) -> Result<(), MasterError> {
        let call = pb::Locate { segment: Some(self.segment.into()), ..call };
        let route = self.volume.masters.once.call(call).await.inspect_err(|error| {
            if error.code() == Some(Code::NotFound) {
                self.volume.mark_deleted();
            }
        })?;
        self.route.learn(&route);
        Ok(())
    }
}
