//! Runs a test against the mock cluster, over the real fabric.

use std::time::Duration;

use cairn_client::{Client, Config};
use cairn_fabric::{Fabric, FabricNode};
use cairn_protocol::{ClusterId, control::Masters};
use cairn_reactor::{Handle, net::Listener, sim::Sim};

use crate::mock::Mock;

/// The mock cluster, and the client's fabrics for reaching it.
pub struct Cluster {
    pub mock: Mock,
    /// As two threads of one process would have.
    pub fabrics: [Fabric; 2],
}

impl Cluster {
    /// Servers 0 and 1 work. Nothing listens at the address of server 2.
    fn start() -> Self {
        let node = |threads| {
            FabricNode::new(
                ClusterId(1),
                &vec![Handle::current(); threads],
                cairn_fabric::Config::unchecked(),
            )
        };
        let mock = Mock::new();
        for server in 0..3 {
            let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).unwrap();
            let address = listener.local_addr().unwrap();
            mock.state().servers.push(address);
            if server < 2 {
                let node = node(1);
                mock.serve(&node.fabric(0), server);
                node.listen(listener, address);
            }
        }
        let node = node(2);
        Self { mock, fabrics: [node.fabric(0), node.fabric(1)] }
    }

    pub fn client(&self, holder: &str) -> Client {
        Client::new(Config::new(holder), Masters::new(self.mock.clone()))
    }
}

pub fn run(test: impl AsyncFnOnce(Cluster)) {
    let sim = Sim::new(1);
    sim.set_time_limit(Duration::from_secs(600));
    sim.block_on(async { test(Cluster::start()).await });
}
