//! What both ends use to move a connection between transports: its control messages and its output.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;

use cairn_reactor::sync::{Mutex, mpsc};
use futures_util::future::{Either, select};

use super::{CallStats, FastPathContext};
use crate::Transport;
use crate::channel::control::{Abandon, Control};
use crate::channel::fast_path::FastPath;
use crate::channel::tcp::Stream;
use crate::channel::{ChannelError, Side};

/// Is told of each change of transport, with the reason for TCP or the addresses for RDMA.
pub(crate) type Observer = Box<dyn Fn(Transport, &str)>;

/// What a connection's manager shares with its sender and its receiver.
pub(super) struct Shared {
    /// The holder of this lock may write to TCP, or queue frames on the fast path.
    pub(super) output: Mutex<SendSide>,
    pub(super) fast_path: RefCell<Option<Rc<FastPath>>>,
    pub(super) stream: Rc<Stream>,
}

/// Where frames are sent: the fast path once this end has switched, and otherwise TCP.
pub(super) struct SendSide {
    pub(super) stream: Rc<Stream>,
    pub(super) fast_path: Option<Rc<FastPath>>,
}

/// Handles one connection's control messages, and moves it between TCP and fast paths.
pub(super) struct TransportManager {
    pub(super) side: Side,
    pub(super) shared: Rc<Shared>,
    pub(super) inbox: mpsc::Receiver<Control>,
    pub(super) context: Rc<FastPathContext>,
    pub(super) observer: Observer,
    pub(super) stats: Rc<CallStats>,
}

pub(super) fn out_of_turn() -> ChannelError {
    ChannelError::bad_frame("is out of turn")
}

impl SendSide {
    pub(super) async fn send(&self, control: Control) -> Result<(), ChannelError> {
        self.stream.send(&mut vec![control.into_frame()]).await
    }
}

impl TransportManager {
    /// Ends the connection, and its fast path.
    pub(super) async fn close(&self, error: ChannelError) {
        let socket = &self.shared.stream.socket;
        if let ChannelError::BadFrame(_) = error {
            tracing::warn!(peer = ?socket.peer_addr(), "closing a connection: {error}");
        }
        socket.shutdown();
        self.shared.output.lock().await.fast_path = None;
        self.shared.fast_path.take().inspect(|fast_path| drop(fast_path.close()));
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
        self.side == Side::Callee && node.policy.keeps_on_tcp(&self.stats.peer, &node.config.name)
    }

    /// The callee adds its name to a reason, or the caller would read the fault as its own.
    pub(super) fn with_location(&self, reason: &str) -> String {
        match self.side {
            Side::Caller => reason.to_owned(),
            Side::Callee => format!("at {}: {reason}", self.context.node.config.name),
        }
    }
}
