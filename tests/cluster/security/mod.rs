//! Access to a cluster or a volume needs the right credential.

mod binding;
mod lifetime;
mod nbd;
mod refusals;
mod renewal;
mod reports;
mod wire;

use std::{fs, net::SocketAddr};

use serde_json::Value;

use crate::harness::Cluster;

const SMALL: &str = "--masters 1 --blockservers 1 --chunkservers 3";
const OWNER: &str = "blockserver-1";

/// The address in a daemon's configuration, at the top or in `section`.
fn listen(cluster: &Cluster, daemon: &str, section: Option<&str>) -> SocketAddr {
    let config = toml::Value::from(cluster.config(daemon));
    section.map_or(&config, |section| &config[section])["listen"].as_str().unwrap().parse().unwrap()
}

fn audit(cluster: &Cluster) -> Vec<Value> {
    let text = fs::read_to_string(cluster.path("master-1/audit.log")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
