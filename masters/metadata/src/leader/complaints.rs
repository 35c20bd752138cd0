//! Checks a client's complaint about a BlockServer. The server is declared down early only if the
//! leader confirms the complaint: the server's port refuses connections, or the server is silent.

use std::{cell::Cell, net::SocketAddr, time::Duration};

use cairn_protocol::pb;

use super::{Leader, View, segments::POLL_INTERVAL};
use crate::{Consensus, stored::Role};

/// A connection that takes longer is not being refused.
const PORT_CHECK_TIMEOUT: Duration = Duration::from_millis(100);
/// A server that is silent to a client too is down after this fraction of `blockserver_dead_after`.
const HUNG_DIVISOR: u32 = 3;

/// What a client has seen of a segment's owner.
#[derive(Clone, Copy)]
pub(super) enum Complaint {
    /// A connection broke, or could not be made.
    Unreachable,
    /// A probe has gone unanswered for this long.
    Silent(Duration),
}

impl Complaint {
    pub fn against(node: &str, request: &pb::Locate) -> Option<Self> {
        let silence = Duration::from_millis(request.silent_ms.into());
        (node == request.unreachable)
            .then_some(Self::Unreachable)
            .or_else(|| (node == request.silent).then_some(Self::Silent(silence)))
    }
}

impl View<'_> {
    /// Also declares a ChunkServer in the same process down, so that no recovery waits for it.
    fn declare_process_down(&mut self, node: &str, silence_min: Duration) {
        let address = |role| self.state.process(node, role).map(|process| &process.address);
        let liveness = &mut self.soft.liveness;
        liveness.declare_down(node, Role::Blockserver, self.now);
        if address(Role::Chunkserver) == address(Role::Blockserver)
            && liveness.silence(node, Role::Chunkserver, self.now) >= silence_min
        {
            liveness.declare_down(node, Role::Chunkserver, self.now);
        }
    }

    fn is_unheard_since(&self, node: &str, since: Duration) -> bool {
        let liveness = &self.soft.liveness;
        liveness.is_up(node, Role::Blockserver)
            && liveness.heard(node, Role::Blockserver).is_none_or(|heard| heard <= since)
    }
}

impl<C: Consensus> Leader<C> {
    /// Waits until the BlockServer is heard, or is declared down.
    pub(super) async fn check_complaint(&self, node: &str, complaint: Complaint) {
        let (began, settings) = (self.consensus.now(), &self.settings);
        // A process that is only short of CPU time is as silent as a hung one, so both the client
        // and the leader must have missed it for the whole time.
        let (limit, not_before) = match complaint {
            Complaint::Unreachable => (settings.blockserver_unreachable_after, began),
            Complaint::Silent(silence) => {
                let limit = (settings.blockserver_dead_after / HUNG_DIVISOR)
                    .max(settings.blockserver_unreachable_after);
                (limit, began + limit.saturating_sub(silence))
            }
        };
        let undecided = |view: &mut View| {
            let silence = view.soft.liveness.silence(node, Role::Blockserver, view.now);
            if silence >= limit && view.now >= not_before {
                view.declare_process_down(node, limit);
            }
            view.is_unheard_since(node, began) && view.now < began + settings.blockserver_dead_after
        };
        while self.view(undecided) {
            if matches!(complaint, Complaint::Unreachable) && self.check_port(node).await {
                return;
            }
            self.consensus.sleep(POLL_INTERVAL).await;
        }
    }

    /// Declares the node's process down if nothing listens at its address, and returns whether it
    /// did. This may take several calls, since a killed process closes its sockets one by one.
    async fn check_port(&self, node: &str) -> bool {
        let began = self.consensus.now();
        let target = self.view(|view| {
            let process = view.state.process(node, Role::Blockserver)?;
            let address: SocketAddr = process.address.parse().ok()?;
            let is_due = view.soft.liveness.begin_port_check(node, process.instance, view.now);
            is_due.then_some((address, process.instance))
        });
        let Some((address, instance)) = target else { return false };
        let is_refused = Cell::new(false);
        let check = async { is_refused.set(self.consensus.is_refused_at(address).await) };
        self.wait(check, began + PORT_CHECK_TIMEOUT).await;
        self.view(|view| {
            let is_dead = is_refused.get() && view.is_unheard_since(node, began);
            if is_dead {
                view.soft.liveness.note_refusal(node, instance, view.now);
                view.declare_process_down(node, Duration::ZERO);
            }
            is_dead
        })
    }
}
