//! A process's lifecycle, carried in its roles' heartbeats: it asks the masters for permission to
//! stop, and learns when they will no longer serve it.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cairn_protocol::{
    control::{Code, MasterError, Masters, PendingReply, Transport},
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use tokio::sync::watch;

#[derive(Clone, Copy)]
enum Role {
    BlockServer,
    ChunkServer,
}

/// The masters' answer to a role that wants to stop, from the worst to the best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum StopPermission {
    #[default]
    NotYet,
    Unanswered,
    Granted,
}

/// What the masters' replies have said so far.
#[derive(Default)]
struct LifecycleState {
    /// By role.
    permission: [StopPermission; 2],
    /// Why the masters will never serve this process again.
    fatal_refusal: Option<MasterError>,
}

/// Adds the process's details to every heartbeat, and watches the masters' replies.
pub struct NodeLifecycle {
    metrics: String,
    portable_driver: bool,
    departing: AtomicBool,
    state: watch::Sender<LifecycleState>,
}

impl NodeLifecycle {
    /// Also returns the handle through which the roles must call.
    pub fn new(
        masters: Masters,
        metrics: Option<SocketAddr>,
        portable_driver: bool,
    ) -> (Arc<Self>, Masters) {
        let lifecycle = Arc::new(Self {
            metrics: metrics.map(|address| address.to_string()).unwrap_or_default(),
            portable_driver,
            departing: false.into(),
            state: watch::Sender::default(),
        });
        (lifecycle.clone(), masters.wrap_transport(|inner| LifecycleTransport { lifecycle, inner }))
    }

    /// Asks the masters to move these roles' work to other nodes, and waits until they allow the
    /// stop. Returns false if the masters do not answer.
    pub async fn request_stop(&self, blockserver: bool, chunkserver: bool) -> bool {
        self.departing.store(true, Relaxed);
        let permission = |state: &LifecycleState| {
            let of = |has, role: Role| {
                if has { state.permission[role as usize] } else { StopPermission::Granted }
            };
            of(blockserver, Role::BlockServer).min(of(chunkserver, Role::ChunkServer))
        };
        let mut state = self.state.subscribe();
        let state = state.wait_for(|state| permission(state) != StopPermission::NotYet).await;
        state.is_ok_and(|state| permission(&state) == StopPermission::Granted)
    }

    /// Returns if a metadata recovery supersedes the incarnation that this process joined, or the
    /// cluster's level rises above this release's. The process must then exit or restart, since
    /// what it knows of the cluster no longer holds.
    pub async fn until_refused(&self) -> MasterError {
        let mut state = self.state.subscribe();
        let state = state
            .wait_for(|state| state.fatal_refusal.is_some())
            .await
            .expect("self is the sender");
        state.fatal_refusal.clone().expect("it was waited for")
    }
}

/// Wraps the transport to the masters, for a [`NodeLifecycle`].
struct LifecycleTransport {
    lifecycle: Arc<NodeLifecycle>,
    inner: Arc<dyn Transport>,
}

impl Transport for LifecycleTransport {
    fn send(&self, mut request: pb::Request) -> PendingReply {
        let (lifecycle, departing) =
            (self.lifecycle.clone(), self.lifecycle.departing.load(Relaxed));
        let (node, role) = match &mut request.body {
            Some(Request::BlockHeartbeat(heartbeat)) => {
                (heartbeat.node.as_mut(), Some(Role::BlockServer))
            }
            Some(Request::ChunkHeartbeat(heartbeat)) => {
                (heartbeat.node.as_mut(), Some(Role::ChunkServer))
            }
            Some(Request::ClientHeartbeat(heartbeat)) => (heartbeat.node.as_mut(), None),
            _ => (None, None),
        };
        if let Some(node) = node {
            node.metrics.clone_from(&lifecycle.metrics);
            (node.portable_driver, node.departing) = (lifecycle.portable_driver, departing);
        }
        let pending = self.inner.send(request);
        Box::pin(async move {
            let result = pending.await;
            let answer =
                |may_stop| if may_stop { StopPermission::Granted } else { StopPermission::NotYet };
            let permission = match result.as_ref().ok().and_then(|reply| reply.body.as_ref()) {
                Some(Reply::BlockDirectives(directives)) => answer(directives.may_stop),
                Some(Reply::ChunkDirectives(directives)) => answer(directives.may_stop),
                Some(Reply::Failure(failure))
                    if matches!(failure.code(), Code::Obsolete | Code::Superseded) =>
                {
                    let (code, message) = (failure.code(), failure.message.clone());
                    let refusal = MasterError::Refused { code, message };
                    lifecycle.state.send_modify(|state| state.fatal_refusal = Some(refusal));
                    StopPermission::Unanswered
                }
                _ => StopPermission::Unanswered,
            };
            if let Some(role) = role.filter(|_| departing) {
                lifecycle.state.send_modify(|state| state.permission[role as usize] = permission);
            }
            result
        })
    }
}
