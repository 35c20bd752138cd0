//! A process's handle on the fabric.

use std::net::SocketAddr;
use std::sync::Arc;

use cairn_protocol::ClusterId;
use cairn_protocol::control::Masters;
use cairn_reactor::Handle;
use cairn_reactor::net::Listener;

use crate::node_state::NodeState;
use crate::{Config, Fabric, ReportBuffer, TransportPolicy, listener};

/// The fabric's state that all threads of a process share. Clones are cheap.
#[derive(Clone)]
pub struct FabricNode(Arc<NodeState>);

impl FabricNode {
    /// A node of `cluster` that runs on `threads`.
    pub fn new(cluster: ClusterId, threads: &[Handle], config: Config) -> Self {
        Self(Arc::new(NodeState::new(cluster, threads, config)))
    }

    /// Starts the calling thread's fabric, which lasts as long as its reactor. Call it once on
    /// each thread, with that thread's index.
    pub fn fabric(&self, thread: u16) -> Fabric {
        Fabric::start(&self.0, thread)
    }

    /// Serves `listener` for all threads, from the calling one. From now on, this process's calls
    /// to `advertised` skip the network.
    pub fn listen(&self, listener: Listener, advertised: SocketAddr) {
        self.0.advertised.set(advertised).expect("a node listens once");
        listener::serve(self.0.clone(), listener);
    }

    pub fn policy(&self) -> &TransportPolicy {
        &self.0.policy
    }

    pub fn reports(&self) -> &ReportBuffer {
        &self.0.reports
    }

    /// Reports to the masters each second, and applies the operator's rules from their replies.
    /// Call it before the node listens, and spawn the future once.
    pub fn report_to(&self, masters: Masters) -> impl Future<Output = ()> + use<> {
        let node = self.0.clone();
        node.policy.await_rules();
        async move { node.reports.send_all(&node.config.name, &masters, &node.policy).await }
    }
}
