//! A process's lifecycle, carried in its roles' heartbeats: it asks the masters for permission to
//! stop, and learns when they will no longer serve it.
//!
//! It needs no runtime, so the daemon and the simulator stop a node through the same code.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cairn_protocol::{
    control::{Code, MasterError, Masters, PendingReply, Transport},
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use futures_util::future::{Either, select};
use tokio::sync::watch;

/// The roles whose work a process hands over before it stops.
#[derive(Clone, Copy, Default)]
pub struct ServerRoles {
    pub blockserver: bool,
    pub chunkserver: bool,
}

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

/// Adds the process's details to every heartbeat, and watches the masters' replies.
pub struct NodeLifecycle {
    metrics: String,
    portable_driver: bool,
    departing: AtomicBool,
    /// By role. Each channel has one waiter: tokio would wake several in a random order, which a
    /// simulation could not replay.
    permissions: watch::Sender<[StopPermission; 2]>,
    /// Why the masters will never serve this process again.
    fatal_refusal: watch::Sender<Option<MasterError>>,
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
            permissions: watch::Sender::default(),
            fatal_refusal: watch::Sender::default(),
        });
        (lifecycle.clone(), masters.wrap_transport(|inner| LifecycleTransport { lifecycle, inner }))
    }

    /// Moves this process's work to others, as SIGTERM asks, and returns whether that finished
    /// before `limit`. The process must then exit. `resign` gives up Raft leadership. It comes
    /// first, so that one leader handles the rest.
    pub async fn hand_over(
        &self,
        roles: ServerRoles,
        resign: impl Future,
        limit: impl Future,
    ) -> bool {
        tracing::info!("handing over before stopping; SIGINT cuts that short");
        let handed_over = async {
            resign.await;
            self.request_stop(roles).await
        };
        match select(pin!(handed_over), pin!(limit)).await {
            Either::Left((true, _)) => {
                tracing::info!("handed over what others could take");
                return true;
            }
            Either::Left(_) => tracing::warn!("the masters do not answer; the rest fails over"),
            Either::Right(_) => tracing::warn!("`hand_over_limit` has passed; the rest fails over"),
        }
        false
    }

    /// Asks the masters to move these roles' work to other nodes, and waits until they allow the
    /// stop. Returns false if the masters do not answer.
    async fn request_stop(&self, roles: ServerRoles) -> bool {
        self.departing.store(true, Relaxed);
        let worst = |all: &[StopPermission; 2]| {
            let of = |has, role| if has { all[role as usize] } else { StopPermission::Granted };
            of(roles.blockserver, Role::BlockServer).min(of(roles.chunkserver, Role::ChunkServer))
        };
        let mut permissions = self.permissions.subscribe();
        let answered = permissions.wait_for(|all| worst(all) != StopPermission::NotYet).await;
        answered.is_ok_and(|all| worst(&all) == StopPermission::Granted)
    }

    /// Returns if a metadata recovery supersedes the incarnation that this process joined, or the
    /// cluster's level rises above this release's. The process must then exit or restart, since
    /// what it knows of the cluster no longer holds.
    pub async fn until_refused(&self) -> MasterError {
        let mut refusal = self.fatal_refusal.subscribe();
        let refusal = refusal.wait_for(Option::is_some).await.expect("self is the sender");
        refusal.clone().expect("it was waited for")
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
                    lifecycle
                        .fatal_refusal
                        .send_replace(Some(MasterError::Refused { code, message }));
                    StopPermission::Unanswered
                }
                _ => StopPermission::Unanswered,
            };
            if let Some(role) = role.filter(|_| departing) {
                lifecycle.permissions.send_modify(|all| all[role as usize] = permission);
            }
            result
        })
    }
}
