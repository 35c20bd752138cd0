//! The state that a ChunkServer's threads share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use cairn_protocol::control::Masters;

use crate::Config;
use crate::assignment::Threads;
use crate::heartbeat_state::HeartbeatState;
use crate::rate_limit::RateLimits;
use crate::slots::DiskSlots;

/// For the code that mounts disks, syncs their archives and sends heartbeats. A serving disk's
/// parts get only what its `ChunkStore` takes from here.
pub(crate) struct Node {
    pub config: Config,
    pub masters: Masters,
    /// Whether the last heartbeat was answered.
    pub masters_reachable: AtomicBool,
    pub threads: usize,
    /// The thread that mounts each of the disks in `config`.
    pub first_threads: Vec<usize>,
    pub workers_up: AtomicUsize,
    pub slots: DiskSlots,
    pub heartbeat: Arc<HeartbeatState>,
    pub limits: Arc<RateLimits>,
}

impl Node {
    pub fn new(config: Config, masters: Masters, threads: usize) -> Self {
        let assignment = Threads::new(threads, &config.thread_nodes);
        let nodes: Vec<_> = config.disks.iter().map(|disk| config.numa_node(disk)).collect();
        Self {
            first_threads: assignment.choose_all(&nodes),
            limits: RateLimits::new(&config).into(),
            config,
            masters,
            masters_reachable: false.into(),
            threads,
            workers_up: 0.into(),
            slots: DiskSlots::new(assignment),
            heartbeat: Arc::default(),
        }
    }
}
