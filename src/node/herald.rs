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
    control::{Code, MasterError, Masters, Pending, Transport},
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
enum Leave {
    #[default]
    NotYet,
    Unanswered,
    Granted,
}

/// What the masters' replies have said so far.
#[derive(Default)]
struct News {
    /// By role.
    leave: [Leave; 2],
    /// Why the masters will never serve this process again.
    disowned: Option<MasterError>,
}

/// Adds the process's details to every heartbeat, and watches the masters' replies.
pub struct Herald {
    metrics: String,
    portable_driver: bool,
    departing: AtomicBool,
    news: watch::Sender<News>,
}

impl Herald {
    /// Also returns the handle through which the roles must call.
    pub fn new(
        masters: Masters,
        metrics: Option<SocketAddr>,
        portable_driver: bool,
    ) -> (Arc<Self>, Masters) {
        let herald = Arc::new(Self {
            metrics: metrics.map(|address| address.to_string()).unwrap_or_default(),
            portable_driver,
            departing: false.into(),
            news: watch::Sender::default(),
        });
        (herald.clone(), masters.through(|inner| Relay { herald, inner }))
    }

    /// Asks the masters to move these roles' work to other nodes, and waits until they allow the
    /// stop. Returns false if the masters do not answer.
    pub async fn depart(&self, blockserver: bool, chunkserver: bool) -> bool {
        self.departing.store(true, Relaxed);
        let leave = |news: &News| {
            let of = |has, role: Role| if has { news.leave[role as usize] } else { Leave::Granted };
            of(blockserver, Role::BlockServer).min(of(chunkserver, Role::ChunkServer))
        };
        let mut news = self.news.subscribe();
        let news = news.wait_for(|news| leave(news) != Leave::NotYet).await;
        news.is_ok_and(|news| leave(&news) == Leave::Granted)
    }

    /// Returns if a metadata recovery supersedes the incarnation that this process joined, or the
    /// cluster's level rises above this release's. The process must then exit or restart, since
    /// what it knows of the cluster no longer holds.
    pub async fn until_disowned(&self) -> MasterError {
        let mut news = self.news.subscribe();
        let news = news.wait_for(|news| news.disowned.is_some()).await.expect("self is the sender");
        news.disowned.clone().expect("it was waited for")
    }
}

/// Wraps the transport to the masters, for a [`NodeLifecycle`].
struct Relay {
    herald: Arc<Herald>,
    inner: Arc<dyn Transport>,
}

impl Transport for Relay {
    fn send(&self, mut request: pb::Request) -> Pending {
        let (herald, departing) = (self.herald.clone(), self.herald.departing.load(Relaxed));
        let (node, role) = match &mut request.body {
            Some(Request::BlockHeartbeat(beat)) => (beat.node.as_mut(), Some(Role::BlockServer)),
            Some(Request::ChunkHeartbeat(beat)) => (beat.node.as_mut(), Some(Role::ChunkServer)),
            Some(Request::ClientHeartbeat(beat)) => (beat.node.as_mut(), None),
            _ => (None, None),
        };
        if let Some(node) = node {
            node.metrics.clone_from(&herald.metrics);
            (node.portable_driver, node.departing) = (herald.portable_driver, departing);
        }
        let pending = self.inner.send(request);
        Box::pin(async move {
            let result = pending.await;
            let answer = |may_stop| if may_stop { Leave::Granted } else { Leave::NotYet };
            let leave = match result.as_ref().ok().and_then(|reply| reply.body.as_ref()) {
                Some(Reply::BlockOrders(orders)) => answer(orders.may_stop),
                Some(Reply::ChunkOrders(orders)) => answer(orders.may_stop),
                Some(Reply::Failure(failure))
                    if matches!(failure.code(), Code::Obsolete | Code::Superseded) =>
                {
                    let (code, message) = (failure.code(), failure.message.clone());
                    let refusal = MasterError::Refused { code, message };
                    herald.news.send_modify(|news| news.disowned = Some(refusal));
                    Leave::Unanswered
                }
                _ => Leave::Unanswered,
            };
            if let Some(role) = role.filter(|_| departing) {
                herald.news.send_modify(|news| news.leave[role as usize] = leave);
            }
            result
        })
    }
}
