//! A master's configuration.

use std::{net::SocketAddr, path::PathBuf};

use cairn_metadata::Settings;

/// What a master needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub directory: PathBuf,
    /// Every master as HOST:PORT, this one included. The list bootstraps a new group; from then on
    /// the Raft log records the members.
    pub masters: Vec<String>,
    /// How many entries the Raft log gains before a Raft snapshot is taken. A large state waits
    /// longer.
    pub snapshot_after_entries: u64,
    pub settings: Settings,
    /// Where this process serves metrics. The other masters pass the address on to Prometheus.
    pub metrics: Option<SocketAddr>,
}

impl Config {
    pub fn new(name: String, directory: PathBuf, masters: Vec<String>) -> Self {
        Self {
            name,
            directory,
            masters,
            snapshot_after_entries: 4096,
            settings: <_>::default(),
            metrics: None,
        }
    }
}
