//! The task that manages a connection's transports, and the callee's handling of offers.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;

use cairn_reactor::sync::mpsc;
use futures_util::future::{Either, select};

use super::caller::Caller;
use super::context::{ConnectedPath, FastPathError};
use super::control::{Abandon, Accept, Control, Decline, Offer, sanitize};
use super::session::FastPathSession;
use super::{CallStats, FastPathContext, Observer, SendSide, Shared};
use crate::channel::tcp::Stream;
use crate::channel::{ChannelError, tcp};
use crate::policy::OPERATOR_REASON;
use crate::{Transport, shm};

/// Which end of a connection this is. The caller opened it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Caller,
    Callee,
}

/// Handles one connection's control messages, and moves it between TCP and fast paths.
pub(super) struct TransportManager {
    pub(super) side: Side,
    pub(super) shared: Rc<Shared>,
    pub(super) inbox: mpsc::Receiver<Control>,
    pub(super) context: Rc<FastPathContext>,
    pub(super) observer: Observer,
    pub(super) stats: Rc<CallStats>,
    pub(super) stream: Stream,
}

pub(super) fn out_of_turn() -> ChannelError {
    ChannelError::bad_frame("is out of turn")
}

impl SendSide {
    pub(super) async fn send(&self, control: Control) -> Result<(), ChannelError> {
        tcp::send(&self.stream, &mut vec![control.into_frame()]).await
    }
}

impl TransportManager {
    pub(super) async fn run(mut self) {
        let outcome = match self.side {
            Side::Caller => Caller::new(&mut self).make_offers().await,
            Side::Callee => self.answer_offers().await,
        };
        if let Err(error) = outcome {
            if let ChannelError::BadFrame(_) = error {
                tracing::warn!(peer = ?self.stream.peer_addr(), "closing a connection: {error}");
            }
            self.stream.shutdown();
            self.shared.output.lock().await.fast_path = None;
            self.shared.fast_path.take().inspect(|fast_path| drop(fast_path.close()));
        }
    }

    /// Dropping the future may leave half a frame sent, so drop it only with the connection.
    pub(super) async fn send(&self, control: Control) -> Result<(), ChannelError> {
        self.shared.output.lock().await.send(control).await
    }

    pub(super) async fn receive(&mut self) -> Result<Control, ChannelError> {
        self.inbox.recv().await.ok_or(ChannelError::Closed)
    }

    /// `None` if this node's policy changes first, or has changed since `version`.
    pub(super) async fn receive_or_new_policy(
        &mut self,
        version: u64,
    ) -> Result<Option<Control>, ChannelError> {
        let context = self.context.clone();
        match select(pin!(self.receive()), pin!(context.until_policy_changes(version))).await {
            Either::Left((control, _)) => control.map(Some),
            Either::Right(_) => Ok(None),
        }
    }

    pub(super) async fn receive_abandon(&mut self) -> Result<Abandon, ChannelError> {
        loop {
            match self.receive().await? {
                Control::Abandon(theirs) => return Ok(theirs),
                Control::Switch(()) | Control::Ping(_) | Control::Pong(()) => {}
                _ => return Err(out_of_turn()),
            }
        }
    }

    /// The callee enforces the operator's rules, since only it knows both nodes' names.
    pub(super) fn is_kept_on_tcp(&self) -> bool {
        let node = &self.context.node;
        self.side == Side::Callee
            && node.policy().keeps_on_tcp(&self.stats.peer, &node.config().name)
    }

    /// The callee adds its name to a reason, or the caller would read the fault as its own.
    pub(super) fn with_location(&self, reason: &str) -> String {
        match self.side {
            Side::Caller => reason.to_owned(),
            Side::Callee => format!("at {}: {reason}", self.context.node.config().name),
        }
    }

    async fn answer_offers(&mut self) -> Result<(), ChannelError> {
        // After a `Hold`, the version of the policy that caused it.
        let (context, mut held_by) = (self.context.clone(), None);
        loop {
            let control = match held_by.take() {
                None => Some(self.receive().await?),
                Some(version) => self.receive_or_new_policy(version).await?,
            };
            let offer = match control {
                Some(Control::Offer(offer)) => offer,
                Some(_) => return Err(out_of_turn()),
                None => {
                    self.send(Control::Invite(())).await?;
                    continue;
                }
            };
            let mut version = context.policy_version();
            while context.node.policy().awaits_rules() {
                context.until_policy_changes(version).await;
                version = context.policy_version();
            }
            let reason = match self.try_accept(&offer).await {
                Ok((connected, accept)) => {
                    let mut session = FastPathSession::begin(self, connected);
                    session.manager.send(Control::Accept(accept)).await?;
                    let Err(stop) = session.wait(pending::<std::convert::Infallible>()).await;
                    session.end(stop).await?.reason
                }
                Err(FastPathError::Disabled(reason)) => {
                    held_by = Some(version);
                    self.send(Control::Hold(reason.clone())).await?;
                    reason
                }
                Err(FastPathError::Declined(decline)) => {
                    self.send(Control::Decline(decline.clone())).await?;
                    decline.reason
                }
            };
            (self.observer)(Transport::Tcp, &reason);
        }
    }

    async fn try_accept(&self, offer: &Offer) -> Result<(ConnectedPath, Accept), FastPathError> {
        let context = &self.context;
        if self.is_kept_on_tcp() {
            return Err(FastPathError::Disabled(OPERATOR_REASON.into()));
        }
        if let Some(qp_info) = &offer.rdma {
            if !self.stream.peer_is_node() {
                let reason = crate::rdma::CLIENT_REASON.into();
                return Err(FastPathError::Declined(Decline { reason, transient: false }));
            }
            context.check_podset(qp_info).map_err(FastPathError::Declined)?;
            let qp = context.create_qp(offer.second_port.into()).map_err(|error| match error {
                FastPathError::Disabled(reason) => {
                    FastPathError::Disabled(self.with_location(&reason))
                }
                FastPathError::Declined(own) => FastPathError::Declined(Decline {
                    reason: self.with_location(&own.reason),
                    ..own
                }),
            })?;
            let (two_ports, second_port) = (context.port_count() > 1, qp.port == 1);
            let accept = Accept { rdma: Some(qp.qp_info()), two_ports, second_port };
            return Ok((qp.connect(qp_info, self).await.map_err(FastPathError::Declined)?, accept));
        }
        let token = offer.rendezvous.filter(|_| context.node.config().shared_memory);
        let fast_path = token.and_then(|token| shm::provide(token).ok());
        let declined = || {
            FastPathError::Declined(Decline {
                reason: sanitize(&offer.no_rdma_reason),
                transient: false,
            })
        };
        Ok((ConnectedPath::shared_memory(fast_path.ok_or_else(declined)?), Accept::default()))
    }
}
