//! What one thread's fast paths share: the RDMA ports, the policy, and the schedule of probes.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::sync::Notify;
use cairn_reactor::{Instant, now, random, spawn};

use super::Side;
use super::control::{Card, Decline};
use super::lane::Lane;
use super::steward::Steward;
use crate::rdma::{self, Hub, imitation};
use crate::verbs::show_gid;
use crate::{FabricNode, Probing, Rdma};

/// Links come back to RDMA this many probe intervals apart.
const RETURN_INTERVALS: u32 = 5;

/// Creates a thread's queue pairs, and spaces out its links' probes and returns to RDMA.
pub(crate) struct Means {
    pub(super) node: FabricNode,
    pub(crate) rules: Probing,
    /// The bytes of the requests and replies on this thread's RDMA links.
    pub(crate) moved_bytes: Cell<u64>,
    ports: Vec<(Rdma, Hub)>,
    new_orders: Rc<Notify>,
    next_home: Cell<usize>,
    next_probe: Cell<Instant>,
    next_return: Cell<Instant>,
}

/// A real or simulated queue pair that is not connected yet, and the port that it is on.
pub(super) struct End {
    pub(super) port: usize,
    pair: Pair,
}

enum Pair {
    Real(Box<rdma::End>),
    Imitated(Box<imitation::End>),
}

/// Why a fast path cannot be set up: the policy forbids it, or an end declines.
pub(super) enum Excuse {
    Barred(String),
    Declined(Decline),
}

/// A connected fast path, and for RDMA its port and addresses.
pub(super) struct Route {
    pub(super) lane: Rc<Lane>,
    pub(super) port: Option<usize>,
    /// The caller's address and the callee's.
    pub(super) path: String,
}

impl Route {
    pub(super) fn shared_memory(lane: Rc<Lane>) -> Self {
        Self { lane, port: None, path: String::new() }
    }
}

impl End {
    pub(super) fn card(&self) -> Card {
        match &self.pair {
            Pair::Real(end) => end.card(),
            Pair::Imitated(end) => end.card(),
        }
    }

    pub(super) async fn connect(self, peer: &Card, steward: &Steward) -> Result<Route, Decline> {
        let side = steward.side;
        let show = |card: &Card| show_gid(card.gid.as_slice().try_into().unwrap_or_default());
        let path = match (side, show(&self.card()), show(peer)) {
            (Side::Caller, from, to) | (Side::Callee, to, from) => format!("{from} > {to}"),
        };
        let lane = match self.pair {
            Pair::Real(end) => end.connect(peer, side, steward.stream.keys()).await?,
            Pair::Imitated(end) => end.connect(peer, side, steward.stream.keys()),
        };
        Ok(Route { lane, port: Some(self.port), path })
    }
}

fn take_turn(next: &Cell<Instant>, interval: Duration) -> Instant {
    let turn = next.get().max(now());
    next.set(turn + interval);
    turn
}

impl Means {
    pub(crate) fn new(node: FabricNode) -> Rc<Self> {
        let (mut bell, new_orders) = (node.switchboard().subscribe(), Rc::<Notify>::default());
        let waiters = new_orders.clone();
        spawn(async move {
            while bell.recv().await.is_some() {
                waiters.notify_all();
            }
        });
        let rdma = &node.config().rdma;
        let with_hub = |port: Rdma| (port.clone(), Hub::new(port, node.threads()));
        Rc::new(Self {
            rules: rdma.probing(),
            ports: rdma.ports().map(with_hub).collect(),
            new_orders,
            moved_bytes: Cell::new(0),
            next_home: Cell::new(usize::from(random() % 2 == 1)),
            next_probe: Cell::new(now()),
            next_return: Cell::new(now()),
            node,
        })
    }

    pub(super) fn port_count(&self) -> usize {
        self.ports.len()
    }

    /// The port that a new link prefers. Links alternate between the two.
    pub(super) fn take_home(&self) -> usize {
        self.next_home.replace(1 - self.next_home.get())
    }

    /// Reserves the time of a link's next probe. Busy links thereby take turns.
    pub(super) fn take_probe_turn(&self) -> Instant {
        take_turn(&self.next_probe, self.rules.interval)
    }

    pub(super) fn take_return_turn(&self) -> Instant {
        take_turn(&self.next_return, self.rules.interval * RETURN_INTERVALS)
    }

    pub(super) fn orders_version(&self) -> u64 {
        self.node.switchboard().version()
    }

    pub(super) async fn orders_differ_from(&self, version: u64) {
        while self.orders_version() == version {
            self.new_orders.notified().await;
        }
    }

    pub(super) fn check_podset(&self, card: &Card) -> Result<(), Decline> {
        self.ports[0].1.check_podset(card)
    }

    /// Creates a queue pair on the `wanted` port, or else on the other. If both fail, it returns
    /// the error that is sooner worth a retry.
    pub(super) fn open_end(&self, wanted: usize) -> Result<End, Excuse> {
        let mut excuses = Vec::new();
        for port in (0..self.ports.len()).map(|nth| (wanted % 2 + nth) % self.ports.len()) {
            let (rdma, hub) = &self.ports[port];
            let pair = match (self.node.switchboard().bar(port), rdma.imitated_end()) {
                (Some(reason), _) => Err(Excuse::Barred(reason)),
                (None, Some(end)) => Ok(Pair::Imitated(end.into())),
                (None, None) => {
                    hub.open_end().map(|end| Pair::Real(end.into())).map_err(Excuse::Declined)
                }
            };
            match pair {
                Ok(pair) => return Ok(End { port, pair }),
                Err(excuse) => excuses.push(excuse),
            }
        }
        let rank = |excuse: &Excuse| match excuse {
            Excuse::Declined(Decline { passing: true, .. }) => 0,
            Excuse::Barred(_) => 1,
            Excuse::Declined(_) => 2,
        };
        Err(excuses.into_iter().min_by_key(rank).expect("there is a port"))
    }
}
