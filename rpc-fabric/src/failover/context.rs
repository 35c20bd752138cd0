//! What one thread's fast paths share: the RDMA ports, the policy, and the schedule of probes.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_reactor::sync::Notify;
use cairn_reactor::{Instant, now, random, spawn};

use super::decisions::TcpCause;
use crate::Probing;
use crate::channel::Side;
use crate::channel::control::{Decline, QpInfo};
use crate::channel::fast_path::FastPath;
use crate::channel::protected::Keys;
use crate::node_state::NodeState;
use crate::rdma::{LocalQp, ThreadPort};
use crate::verbs::gid_to_ip;

/// Links come back to RDMA this many probe intervals apart.
const RETURN_INTERVALS: u32 = 5;

/// Creates a thread's queue pairs, and spaces out its links' probes and returns to RDMA.
pub(crate) struct FastPathContext {
    pub(crate) node: Arc<NodeState>,
    pub(crate) probing: Probing,
    /// The bytes of the requests and replies on this thread's RDMA links.
    pub(crate) moved_bytes: Cell<u64>,
    ports: Vec<ThreadPort>,
    policy_changed: Rc<Notify>,
    next_port: Cell<usize>,
    next_probe: Cell<Instant>,
    next_return: Cell<Instant>,
}

/// A real or simulated queue pair that is not connected yet, and the port that it is on.
pub(super) struct PortQp {
    pub(super) port: usize,
    pair: Pair,
}

enum Pair {
    Real(Box<LocalQp>),
    #[cfg(feature = "simulation")]
    Simulated(Box<crate::rdma::sim::SimQp>),
}

/// How an offer ended, or why it cannot be made or accepted. The connection is on TCP afterwards.
pub(super) struct OfferResult {
    pub(super) cause: TcpCause,
    pub(super) reason: String,
    /// For how long the fast path was in use, if it was.
    pub(super) used_for: Option<Duration>,
}

impl OfferResult {
    /// No fast path came into use.
    pub(super) fn refused(cause: TcpCause, reason: String) -> Self {
        Self { cause, reason, used_for: None }
    }
}

impl From<Decline> for OfferResult {
    fn from(Decline { reason, transient }: Decline) -> Self {
        Self::refused(if transient { TcpCause::Failed } else { TcpCause::Permanent }, reason)
    }
}

/// A connected fast path, and for RDMA its port and addresses.
pub(super) struct ConnectedPath {
    pub(super) fast_path: Rc<FastPath>,
    pub(super) port: Option<usize>,
    /// The caller's address and the callee's.
    pub(super) path: String,
}

impl ConnectedPath {
    pub(super) fn shared_memory(fast_path: Rc<FastPath>) -> Self {
        Self { fast_path, port: None, path: String::new() }
    }
}

impl PortQp {
    pub(super) fn qp_info(&self) -> QpInfo {
        match &self.pair {
            Pair::Real(qp) => qp.qp_info(),
            #[cfg(feature = "simulation")]
            Pair::Simulated(qp) => qp.qp_info(),
        }
    }

    pub(super) async fn connect(
        self,
        peer: &QpInfo,
        side: Side,
        keys: Option<&Keys>,
    ) -> Result<ConnectedPath, Decline> {
        let show =
            |qp_info: &QpInfo| gid_to_ip(qp_info.gid.as_slice().try_into().unwrap_or_default());
        let path = match (side, show(&self.qp_info()), show(peer)) {
            (Side::Caller, from, to) | (Side::Callee, to, from) => format!("{from} > {to}"),
        };
        let fast_path = match self.pair {
            Pair::Real(qp) => qp.connect(peer, side, keys).await?,
            #[cfg(feature = "simulation")]
            Pair::Simulated(qp) => qp.connect(peer, side, keys),
        };
        Ok(ConnectedPath { fast_path, port: Some(self.port), path })
    }
}

fn take_turn(next: &Cell<Instant>, interval: Duration) -> Instant {
    let turn = next.get().max(now());
    next.set(turn + interval);
    turn
}

impl FastPathContext {
    pub(crate) fn new(node: Arc<NodeState>) -> Rc<Self> {
        let (mut changes, policy_changed) = (node.policy.subscribe(), Rc::<Notify>::default());
        let waiters = policy_changed.clone();
        spawn(async move {
            while changes.recv().await.is_some() {
                waiters.notify_all();
            }
        });
        let rdma = &node.config.rdma;
        Rc::new(Self {
            probing: rdma.probing(),
            ports: rdma.ports().map(ThreadPort::new).collect(),
            policy_changed,
            moved_bytes: Cell::new(0),
            next_port: Cell::new(usize::from(random() % 2 == 1)),
            next_probe: Cell::new(now()),
            next_return: Cell::new(now()),
            node,
        })
    }

    pub(super) fn port_count(&self) -> usize {
        self.ports.len()
    }

    /// The port that a new link prefers. Links alternate between the two.
    pub(super) fn take_preferred_port(&self) -> usize {
        self.next_port.replace(1 - self.next_port.get())
    }

    /// Reserves the time of a link's next probe. Busy links thereby take turns.
    pub(super) fn take_probe_turn(&self) -> Instant {
        take_turn(&self.next_probe, self.probing.interval)
    }

    pub(super) fn take_return_turn(&self) -> Instant {
        take_turn(&self.next_return, self.probing.interval * RETURN_INTERVALS)
    }

    pub(super) fn policy_version(&self) -> u64 {
        self.node.policy.version()
    }

    pub(super) async fn until_policy_changes(&self, version: u64) {
        while self.policy_version() == version {
            self.policy_changed.notified().await;
        }
    }

    /// Creates a queue pair on the `wanted` port, or else on the other. If both fail, it returns
    /// the error that is sooner worth a retry.
    pub(super) async fn create_qp(&self, wanted: usize) -> Result<PortQp, OfferResult> {
        let mut errors = Vec::new();
        for port in (0..self.ports.len()).map(|nth| (wanted % 2 + nth) % self.ports.len()) {
            match self.create_pair(port).await {
                Ok(pair) => return Ok(PortQp { port, pair }),
                Err(error) => errors.push(error),
            }
        }
        let rank = |error: &OfferResult| match error.cause {
            TcpCause::Failed => 0,
            TcpCause::Disabled => 1,
            _ => 2,
        };
        Err(errors.into_iter().min_by_key(rank).expect("there is a port"))
    }

    async fn create_pair(&self, port: usize) -> Result<Pair, OfferResult> {
        let disabled = |reason| Err(OfferResult::refused(TcpCause::Disabled, reason));
        let enabled = self.node.policy.disabled_reason(port).map_or(Ok(()), disabled);
        #[cfg(feature = "simulation")]
        if let Some(qp) = self.ports[port].rdma.create_sim_qp() {
            enabled?;
            cairn_reactor::sleep(crate::rdma::sim::CREATION_TIME).await;
            return Ok(Pair::Simulated(qp.into()));
        }
        enabled?;
        Ok(Pair::Real(LocalQp::new(&self.ports[port]).await?.into()))
    }
}
