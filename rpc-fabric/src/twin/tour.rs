//! The life of one fast path: driving it, switching to it, and falling back to TCP at its end.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use cairn_reactor::{Instant, Task, now, spawn};

use super::control::{Abandon, Control, tidy};
use super::lane::Fault;
use super::means::Route;
use super::steward::{Side, Steward, out_of_turn};
use super::verdict::Cause;
use crate::channel::{ChannelError, tcp};
use crate::metrics::METRICS;
use crate::switchboard::OPERATOR_S_CHOICE;

/// Why a [`FastPathSession`] ends.
pub(super) enum Stop {
    Broken(ChannelError),
    PeerLeft(Abandon),
    Leave(Cause, String),
}

impl From<ChannelError> for Stop {
    fn from(error: ChannelError) -> Self {
        Self::Broken(error)
    }
}

/// How an offer ended. The connection is on TCP afterwards.
pub(super) struct Ending {
    pub(super) cause: Cause,
    pub(super) reason: String,
    /// For how long the fast path was in use, if it was.
    pub(super) carried: Option<Duration>,
}

enum News<T> {
    Heard(Option<Control>),
    Fault(Fault),
    Orders,
    Done(T),
}

/// One fast path, from its acceptance until both ends are back on TCP.
pub(super) struct Tour<'a> {
    pub(super) steward: &'a mut Steward,
    pub(super) route: Route,
    /// A separate task, so that frames flow whatever the manager waits for.
    driver: Task<Fault>,
    orders_seen: Option<u64>,
    pub(super) switched_at: Option<Instant>,
    peer_switched: bool,
}

impl<'a> Tour<'a> {
    pub(super) fn begin(steward: &'a mut Steward, route: Route) -> Self {
        steward.shared.lane.replace(Some(route.lane.clone()));
        let driver = spawn(route.lane.clone().drive()).abort_on_drop();
        Self { steward, route, driver, orders_seen: None, switched_at: None, peer_switched: false }
    }

    /// Sends this end's further frames over the fast path.
    pub(super) async fn switch(&mut self) -> Result<(), ChannelError> {
        let Route { lane, path, .. } = &self.route;
        let mut outlet = self.steward.shared.outlet.lock().await;
        outlet.say(Control::Switch(())).await?;
        outlet.lane = Some(lane.clone());
        self.switched_at = Some(now());
        (self.steward.observer)(lane.transport, path);
        Ok(())
    }

    pub(super) fn note_activity(&self, stumbled: bool) {
        let (journal, peer) = (self.steward.means.node.journal(), &self.steward.vitals.peer);
        self.route.port.inspect(|&port| journal.note_activity(port, peer, stumbled));
    }

    /// Handles control messages, faults and changes of policy until `work` is done.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Stop> {
        self.wait_or_pong(work).await?.ok_or_else(|| out_of_turn().into())
    }

    /// Like [`Self::wait`], but returns `None` if the peer answers a ping first.
    pub(super) async fn wait_or_pong<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Stop> {
        let (means, side, mut work) = (self.steward.means.clone(), self.steward.side, pin!(work));
        loop {
            let version = means.orders_version();
            if self.orders_seen.replace(version) != Some(version) {
                self.obey_orders()?;
            }
            let mut orders = pin!(means.orders_differ_from(version));
            let news = poll_fn(|cx| {
                if let Poll::Ready(fault) = Pin::new(&mut self.driver).poll(cx) {
                    Poll::Ready(News::Fault(fault))
                } else if let Poll::Ready(control) = self.steward.inbox.poll_recv(cx) {
                    Poll::Ready(News::Heard(control))
                } else if orders.as_mut().poll(cx).is_ready() {
                    Poll::Ready(News::Orders)
                } else {
                    work.as_mut().poll(cx).map(News::Done)
                }
            });
            let control = match news.await {
                News::Done(outcome) => return Ok(Some(outcome)),
                News::Orders => continue,
                News::Fault(fault) => return Err(Stop::Leave(Cause::Failed, fault)),
                News::Heard(control) => control.ok_or(ChannelError::Closed)?,
            };
            match control {
                Control::Abandon(theirs) => return Err(Stop::PeerLeft(theirs)),
                Control::Pong(()) if side == Side::Caller => return Ok(None),
                Control::Ping(ping) if side == Side::Callee => {
                    if ping.in_use {
                        self.note_activity(ping.stumbled);
                    }
                    self.steward.say(Control::Pong(())).await?;
                }
                Control::Switch(()) if !std::mem::replace(&mut self.peer_switched, true) => {
                    if side == Side::Callee {
                        self.switch().await?;
                    }
                }
                _ => return Err(out_of_turn().into()),
            }
        }
    }

    fn obey_orders(&self) -> Result<(), Stop> {
        if self.steward.is_kept_on_tcp() {
            return Err(Stop::Leave(Cause::Ordered, OPERATOR_S_CHOICE.into()));
        }
        match self.route.port.and_then(|port| self.steward.means.node.switchboard().bar(port)) {
            Some(reason) => Err(Stop::Leave(Cause::Ordered, self.steward.locate(&reason))),
            None => Ok(()),
        }
    }

    /// Moves both directions back to TCP, without losing a frame or repeating one.
    pub(super) async fn end(self, stop: Stop) -> Result<Ending, ChannelError> {
        let (theirs, cause, reason) = match stop {
            Stop::Broken(error) => return Err(error),
            Stop::PeerLeft(theirs) => {
                let cause = if theirs.orderly { Cause::Ordered } else { Cause::Failed };
                (Some(theirs), cause, String::new())
            }
            Stop::Leave(cause, reason) => (None, cause, reason),
        };
        if cause == Cause::Failed {
            self.note_activity(true);
        }
        let Self { steward, route: Route { lane, .. }, driver, switched_at, .. } = self;
        let shared = steward.shared.clone();
        let mut outlet = shared.outlet.lock().await;
        drop(driver);
        let switched = outlet.lane.take().is_some();
        let abandon = |taken| {
            let orderly = cause != Cause::Failed;
            Control::Abandon(Abandon { taken, reason: reason.clone(), orderly })
        };
        let hear = async |steward: &mut Steward| match theirs {
            Some(theirs) => Ok(theirs),
            None => steward.hear_abandon().await,
        };
        let theirs = if lane.is_lossless() {
            // The peer drains the ring before it reads the frames after the `Abandon`.
            let mut unsent = lane.stop_sending()?;
            unsent.insert(0, abandon(0).into_frame());
            tcp::send(&outlet.stream, &mut unsent).await?;
            drop(outlet);
            hear(steward).await?
        } else {
            let mut queues = lane.close();
            outlet.say(abandon(queues.taken)).await?;
            // New frames must wait behind those to be sent again. If this end never switched, they
            // must not wait: the peer's `Abandon` may lie behind requests that are read only once
            // replies have been sent.
            let outlet = switched.then_some(outlet);
            let theirs = hear(steward).await?;
            let arrived: Option<usize> =
                theirs.taken.checked_sub(queues.released).and_then(|n| n.try_into().ok());
            let arrived = arrived.filter(|&arrived| arrived <= queues.outgoing.len());
            let arrived =
                arrived.ok_or_else(|| ChannelError::bad_frame("asks for frames not kept"))?;
            if let Some(outlet) = outlet {
                tcp::send(&outlet.stream, &mut queues.outgoing.drain(arrived..).collect()).await?;
            }
            theirs
        };
        shared.lane.take();
        METRICS.fallbacks.inc_by(switched.into());
        // The caller's reason takes precedence, so that both ends report the same.
        let reason = match (steward.side, tidy(&theirs.reason)) {
            (_, theirs) if reason.is_empty() => theirs,
            (Side::Callee, theirs) if !theirs.is_empty() => theirs,
            _ => reason,
        };
        Ok(Ending { cause, reason, carried: switched_at.map(Instant::elapsed) })
    }
}
