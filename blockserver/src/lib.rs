//! The BlockServer: segments as logs over replicated chunks.
//!
//! It owns each assigned segment's log, index, snapshots and GC, and keeps nothing on a local disk.
//! It must not know how a ChunkServer stores a chunk, how the masters agree, or which protocol a
//! client speaks to its guest.
//!
//! Each part imports only those after it: `worker`, `segment`, `gc`, `log`, then `map` and `stream`
//! side by side, `chunks`, `meta` and `cluster`.

mod chunks;
mod cluster;
mod config;
mod disks;
mod format_error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gc;
mod heartbeat;
mod heartbeat_state;
mod index;
mod index_cache;
mod lanes;
mod latency;
mod limits;
mod log;
mod map;
mod meta;
mod metrics;
#[cfg(test)]
mod pinned;
mod policy;
mod records;
mod requests;
mod segment;
mod shares;
mod stream;
mod tail;
#[cfg(test)]
mod testing;
mod worker;

use std::sync::Arc;

use cairn_fabric::Fabric;
use cairn_protocol::control::Masters;
pub use config::Config;

use crate::{cluster::Cluster, heartbeat_state::HeartbeatState};

/// A node's BlockServer, shared by its workers.
#[derive(Clone)]
pub struct BlockServer {
    config: Arc<Config>,
    masters: Masters,
    heartbeat_state: Arc<HeartbeatState>,
}

impl BlockServer {
    pub fn new(config: Config, masters: Masters, thread_count: u16) -> Self {
        config.assert_valid();
        let heartbeat_state = Arc::new(HeartbeatState::new(thread_count));
        Self { config: Arc::new(config), masters, heartbeat_state }
    }

    /// Starts a worker on the calling thread. Thread 0 also reports to the masters.
    pub fn start(&self, fabric: Fabric) {
        metrics::register();
        let Self { config, masters, heartbeat_state } = self.clone();
        let cluster = Cluster::new(config, fabric, masters, heartbeat_state);
        if cluster.fabric.thread() == 0 {
            cairn_reactor::spawn(heartbeat::run(cluster.clone()));
        }
        worker::start(cluster);
    }
}
