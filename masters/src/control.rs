//! What a process asks of the master that it runs: liveness, readiness, and leadership transfer.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    leadership_transfer::{follows_another, transfer_leadership},
    node::MasterNode,
};

const LEADER_SILENCE_MAX: Duration = Duration::from_secs(3);

/// A handle on a master that stays valid across the master's restarts. Its methods do nothing while
/// the master is not running.
#[derive(Clone, Default)]
pub struct MasterControl {
    node: Arc<Mutex<Weak<MasterNode>>>,
    pub(crate) problem: Arc<Mutex<Option<String>>>,
}

impl MasterControl {
    pub(crate) fn attach(&self, node: &Arc<MasterNode>) {
        *self.node.lock() = Arc::downgrade(node);
    }

    fn node(&self) -> Option<Arc<MasterNode>> {
        self.node.lock().upgrade()
    }

    /// Makes `cairn status` show a problem of the process. The text follows the master's name.
    pub fn report_problem(&self, problem: String) {
        *self.problem.lock() = Some(problem);
    }

    /// Completes once each of the master's three threads has responded.
    pub async fn ping(&self) {
        let Some(node) = self.node() else { return };
        let pinging = node.runtime.clone().spawn(async move {
            node.state.run(|| std::future::ready(())).await;
            node.connections.run(|| std::future::ready(())).await;
        });
        drop(pinging.await);
    }

    /// Whether this master leads and answers calls.
    pub fn is_serving(&self) -> bool {
        self.node().is_some_and(|node| node.call_queue().is_some())
    }

    /// Whether this master serves, or has recently heard from another master that leads.
    pub fn has_leader(&self) -> bool {
        let follows = |node: Arc<MasterNode>| {
            follows_another(&node) && node.leader_silence() < LEADER_SILENCE_MAX
        };
        self.is_serving() || self.node().is_some_and(follows)
    }

    /// Stops this master from campaigning, and transfers leadership if another master can lead.
    pub async fn prepare_to_stop(&self) {
        let Some(node) = self.node() else { return };
        node.stopping.store(true, Relaxed);
        transfer_leadership(&node).await;
    }
}
