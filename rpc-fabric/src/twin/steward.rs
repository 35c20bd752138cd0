//! The task that manages a connection's transports, and the callee's handling of offers.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;

use cairn_reactor::sync::mpsc;
use futures_util::future::{Either, select};

use super::caller::Caller;
use super::control::{Abandon, Accept, Control, Decline, Offer, tidy};
use super::means::{Excuse, Route};
use super::tour::Tour;
use super::{Means, Observer, Outlet, Shared, Vitals};
use crate::channel::tcp::Stream;
use crate::channel::{ChannelError, tcp};
use crate::switchboard::OPERATOR_S_CHOICE;
use crate::{Transport, shm};

/// Which end of a connection this is. The caller opened it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Caller,
    Callee,
}

/// Handles one connection's control messages, and moves it between TCP and fast paths.
pub(super) struct Steward {
    pub(super) side: Side,
    pub(super) shared: Rc<Shared>,
    pub(super) inbox: mpsc::Receiver<Control>,
    pub(super) means: Rc<Means>,
    pub(super) observer: Observer,
    pub(super) vitals: Rc<Vitals>,
    pub(super) stream: Stream,
}

pub(super) fn out_of_turn() -> ChannelError {
    ChannelError::bad_frame("is out of turn")
}

impl Outlet {
    pub(super) async fn say(&self, control: Control) -> Result<(), ChannelError> {
        tcp::send(&self.stream, &mut vec![control.into_frame()]).await
    }
}

impl Steward {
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
            self.shared.outlet.lock().await.lane = None;
            self.shared.lane.take().inspect(|lane| drop(lane.close()));
        }
    }

    /// Dropping the future may leave half a frame sent, so drop it only with the connection.
    pub(super) async fn say(&self, control: Control) -> Result<(), ChannelError> {
        self.shared.outlet.lock().await.say(control).await
    }

    pub(super) async fn hear(&mut self) -> Result<Control, ChannelError> {
        self.inbox.recv().await.ok_or(ChannelError::Closed)
    }

    /// `None` if this node's policy changes first, or has changed since `version`.
    pub(super) async fn hear_unless_orders_change(
        &mut self,
        version: u64,
    ) -> Result<Option<Control>, ChannelError> {
        let means = self.means.clone();
        match select(pin!(self.hear()), pin!(means.orders_differ_from(version))).await {
            Either::Left((control, _)) => control.map(Some),
            Either::Right(_) => Ok(None),
        }
    }

    pub(super) async fn hear_abandon(&mut self) -> Result<Abandon, ChannelError> {
        loop {
            match self.hear().await? {
                Control::Abandon(theirs) => return Ok(theirs),
                Control::Switch(()) | Control::Ping(_) | Control::Pong(()) => {}
                _ => return Err(out_of_turn()),
            }
        }
    }

    /// The callee enforces the operator's rules, since only it knows both nodes' names.
    pub(super) fn is_kept_on_tcp(&self) -> bool {
        let node = &self.means.node;
        self.side == Side::Callee
            && node.switchboard().keeps_on_tcp(&self.vitals.peer, &node.config().name)
    }

    /// The callee adds its name to a reason, or the caller would read the fault as its own.
    pub(super) fn locate(&self, reason: &str) -> String {
        match self.side {
            Side::Caller => reason.to_owned(),
            Side::Callee => format!("at {}: {reason}", self.means.node.config().name),
        }
    }

    async fn answer_offers(&mut self) -> Result<(), ChannelError> {
        // After a `Hold`, the version of the policy that caused it.
        let (means, mut held_by) = (self.means.clone(), None);
        loop {
            let control = match held_by.take() {
                None => Some(self.hear().await?),
                Some(version) => self.hear_unless_orders_change(version).await?,
            };
            let offer = match control {
                Some(Control::Offer(offer)) => offer,
                Some(_) => return Err(out_of_turn()),
                None => {
                    self.say(Control::Invite(())).await?;
                    continue;
                }
            };
            let mut version = means.orders_version();
            while means.node.switchboard().awaits_rules() {
                means.orders_differ_from(version).await;
                version = means.orders_version();
            }
            let reason = match self.consider(&offer).await {
                Ok((route, accept)) => {
                    let mut tour = Tour::begin(self, route);
                    tour.steward.say(Control::Accept(accept)).await?;
                    let Err(stop) = tour.wait(pending::<std::convert::Infallible>()).await;
                    tour.end(stop).await?.reason
                }
                Err(Excuse::Barred(reason)) => {
                    held_by = Some(version);
                    self.say(Control::Hold(reason.clone())).await?;
                    reason
                }
                Err(Excuse::Declined(decline)) => {
                    self.say(Control::Decline(decline.clone())).await?;
                    decline.reason
                }
            };
            (self.observer)(Transport::Tcp, &reason);
        }
    }

    async fn consider(&self, offer: &Offer) -> Result<(Route, Accept), Excuse> {
        let means = &self.means;
        if self.is_kept_on_tcp() {
            return Err(Excuse::Barred(OPERATOR_S_CHOICE.into()));
        }
        if let Some(card) = &offer.rdma {
            if !self.stream.peer_is_node() {
                let reason = crate::rdma::CLIENT.into();
                return Err(Excuse::Declined(Decline { reason, passing: false }));
            }
            means.check_podset(card).map_err(Excuse::Declined)?;
            let end = means.open_end(offer.second_port.into()).map_err(|excuse| match excuse {
                Excuse::Barred(reason) => Excuse::Barred(self.locate(&reason)),
                Excuse::Declined(own) => {
                    Excuse::Declined(Decline { reason: self.locate(&own.reason), ..own })
                }
            })?;
            let (two_ports, second_port) = (means.port_count() > 1, end.port == 1);
            let accept = Accept { rdma: Some(end.card()), two_ports, second_port };
            return Ok((end.connect(card, self).await.map_err(Excuse::Declined)?, accept));
        }
        let token = offer.rendezvous.filter(|_| means.node.config().shared_memory);
        let lane = token.and_then(|token| shm::provide(token).ok());
        let declined = || Excuse::Declined(Decline { reason: tidy(&offer.excuse), passing: false });
        Ok((Route::shared_memory(lane.ok_or_else(declined)?), Accept::default()))
    }
}
