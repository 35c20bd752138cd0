//! The life of one fast path: driving it, switching to it, and falling back to TCP at its end.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use cairn_reactor::{Instant, Task, now, spawn};

use super::context::{ConnectedPath, OfferResult};
use super::decisions::TcpCause;
use super::manager::{TransportManager, out_of_turn};
use crate::channel::control::{Abandon, Control, sanitize};
use crate::channel::fast_path::Fault;
use crate::channel::{ChannelError, Side};
use crate::metrics::METRICS;
use crate::policy::OPERATOR_REASON;

/// Why a [`FastPathSession`] ends.
pub(super) enum StopReason {
    Broken(ChannelError),
    PeerLeft(Abandon),
    Leave(TcpCause, String),
}

impl From<ChannelError> for StopReason {
    fn from(error: ChannelError) -> Self {
        Self::Broken(error)
    }
}

enum Event<T> {
    Received(Option<Control>),
    Fault(Fault),
    PolicyChanged,
    Done(T),
}

/// One fast path, from its acceptance until both ends are back on TCP.
pub(super) struct FastPathSession<'a> {
    pub(super) manager: &'a mut TransportManager,
    pub(super) connected: ConnectedPath,
    /// A separate task, so that frames flow whatever the manager waits for.
    driver: Task<Fault>,
    policy_seen: Option<u64>,
    pub(super) switched_at: Option<Instant>,
    peer_switched: bool,
}

impl<'a> FastPathSession<'a> {
    pub(super) fn begin(manager: &'a mut TransportManager, connected: ConnectedPath) -> Self {
        manager.shared.fast_path.replace(Some(connected.fast_path.clone()));
        let driver = spawn(connected.fast_path.clone().drive()).abort_on_drop();
        let (policy_seen, switched_at) = (None, None);
        Self { manager, connected, driver, policy_seen, switched_at, peer_switched: false }
    }

    /// Sends this end's further frames over the fast path.
    pub(super) async fn switch(&mut self) -> Result<(), ChannelError> {
        let ConnectedPath { fast_path, path, .. } = &self.connected;
        let mut output = self.manager.shared.output.lock().await;
        output.send(Control::Switch(())).await?;
        output.fast_path = Some(fast_path.clone());
        self.switched_at = Some(now());
        (self.manager.observer)(fast_path.transport, path);
        Ok(())
    }

    pub(super) fn note_activity(&self, was_late: bool) {
        let (reports, peer) = (&self.manager.context.node.reports, &self.manager.stats.peer);
        self.connected.port.inspect(|&port| reports.note_activity(port, peer, was_late));
    }

    /// Handles control messages, faults and changes of policy until `work` is done.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, StopReason> {
        self.wait_or_pong(work).await?.ok_or_else(|| out_of_turn().into())
    }

    /// Like [`Self::wait`], but returns `None` if the peer answers a ping first.
    pub(super) async fn wait_or_pong<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, StopReason> {
        let (context, side, mut work) =
            (self.manager.context.clone(), self.manager.side, pin!(work));
        loop {
            let version = context.policy_version();
            if self.policy_seen.replace(version) != Some(version) {
                self.check_policy()?;
            }
            let mut new_policy = pin!(context.until_policy_changes(version));
            let event = poll_fn(|cx| {
                if let Poll::Ready(fault) = Pin::new(&mut self.driver).poll(cx) {
                    Poll::Ready(Event::Fault(fault))
                } else if let Poll::Ready(control) = self.manager.inbox.poll_recv(cx) {
                    Poll::Ready(Event::Received(control))
                } else if new_policy.as_mut().poll(cx).is_ready() {
                    Poll::Ready(Event::PolicyChanged)
                } else {
                    work.as_mut().poll(cx).map(Event::Done)
                }
            });
            let control = match event.await {
                Event::Done(outcome) => return Ok(Some(outcome)),
                Event::PolicyChanged => continue,
                Event::Fault(fault) => return Err(StopReason::Leave(TcpCause::Failed, fault)),
                Event::Received(control) => control.ok_or(ChannelError::Closed)?,
            };
            match control {
                Control::Abandon(theirs) => return Err(StopReason::PeerLeft(theirs)),
                Control::Pong(()) if side == Side::Caller => return Ok(None),
                Control::Ping(ping) if side == Side::Callee => {
                    if ping.in_use {
                        self.note_activity(ping.was_late);
                    }
                    self.manager.send(Control::Pong(())).await?;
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

    fn check_policy(&self) -> Result<(), StopReason> {
        if self.manager.is_kept_on_tcp() {
            return Err(StopReason::Leave(TcpCause::Closed, OPERATOR_REASON.into()));
        }
        let policy = &self.manager.context.node.policy;
        let reason = self.connected.port.and_then(|port| policy.disabled_reason(port));
        let Some(reason) = reason else { return Ok(()) };
        Err(StopReason::Leave(TcpCause::Closed, self.manager.with_location(&reason)))
    }

    /// Moves both directions back to TCP, without losing a frame or repeating one.
    pub(super) async fn end(self, stop: StopReason) -> Result<OfferResult, ChannelError> {
        let (theirs, cause, reason) = match stop {
            StopReason::Broken(error) => return Err(error),
            StopReason::PeerLeft(theirs) => {
                let cause = if theirs.orderly { TcpCause::Closed } else { TcpCause::Failed };
                (Some(theirs), cause, String::new())
            }
            StopReason::Leave(cause, reason) => (None, cause, reason),
        };
        if cause == TcpCause::Failed {
            self.note_activity(true);
        }
        let Self { manager, connected, driver, switched_at, .. } = self;
        let (fast_path, shared) = (connected.fast_path, manager.shared.clone());
        let mut output = shared.output.lock().await;
        drop(driver);
        let switched = output.fast_path.take().is_some();
        let abandon = |taken| {
            let orderly = cause != TcpCause::Failed;
            Control::Abandon(Abandon { taken, reason: reason.clone(), orderly })
        };
        let peer_abandon = async |manager: &mut TransportManager| match theirs {
            Some(theirs) => Ok(theirs),
            None => manager.receive_abandon().await,
        };
        let theirs = if fast_path.is_lossless() {
            // The peer drains the ring before it reads the frames after the `Abandon`.
            let mut unsent = fast_path.stop_sending()?;
            unsent.insert(0, abandon(0).into_frame());
            output.stream.send(&mut unsent).await?;
            drop(output);
            peer_abandon(manager).await?
        } else {
            let mut queues = fast_path.close();
            output.send(abandon(queues.taken)).await?;
            // New frames must wait behind those to be sent again. If this end never switched, they
            // must not wait: the peer's `Abandon` may lie behind requests that are read only once
            // replies have been sent.
            let output = switched.then_some(output);
            let theirs = peer_abandon(manager).await?;
            let arrived = (theirs.taken.checked_sub(queues.released))
                .and_then(|arrived| usize::try_from(arrived).ok())
                .filter(|&arrived| arrived <= queues.outgoing.len())
                .ok_or_else(|| ChannelError::bad_frame("asks for frames not kept"))?;
            if let Some(output) = output {
                output.stream.send(&mut queues.outgoing.drain(arrived..).collect()).await?;
            }
            theirs
        };
        shared.fast_path.take();
        METRICS.fallbacks.inc_by(switched.into());
        // The caller's reason takes precedence, so that both ends report the same.
        let reason = match (manager.side, sanitize(&theirs.reason)) {
            (_, theirs) if reason.is_empty() => theirs,
            (Side::Callee, theirs) if !theirs.is_empty() => theirs,
            _ => reason,
        };
        Ok(OfferResult { cause, reason, used_for: switched_at.map(Instant::elapsed) })
    }
}
