//! Runs the PFC watchdog beside a storage node's fabric.

use std::{
    collections::BTreeMap,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Instant,
};

use anyhow::{Context, Result};
use cairn_fabric::FabricNode;
use cairn_watchdog::{Links, Watchdog};

use crate::config::Daemon;

/// The watchdog's access to the fabric.
struct FabricLinks(FabricNode);

impl Links for FabricLinks {
    fn set_disabled(&self, port: usize, reason: Option<String>) {
        self.0.policy().set_port_disabled(port, reason);
    }

    fn take_activity(&self, port: usize) -> BTreeMap<String, u64> {
        self.0.reports().take_activity(port)
    }

    fn record(&self, kind: &str, peers: Vec<String>, reason: &str) {
        self.0.reports().record(kind, peers, reason);
    }

    fn set_alerts(&self, alerts: Vec<String>) {
        self.0.reports().set_alerts(alerts);
    }
}

/// Dropping it stops the watchdog, and waits until that has undone its changes.
struct WatchdogThread(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Drop for WatchdogThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

/// Starts the watchdog if the node is meant to use RDMA or has a `[watchdog]` section. It runs
/// until tokio's runtime ends.
pub fn start(daemon: &Daemon, node: &FabricNode, uses_rdma: bool) -> Result<()> {
    let config = daemon.watchdog.clone().or_else(|| uses_rdma.then(Default::default));
    let (Some(config), Some(rdma), Some(port)) = (config, &daemon.rdma, daemon.port) else {
        return Ok(());
    };
    let addresses: Vec<_> = [rdma.address].into_iter().chain(rdma.second_address).collect();
    let (name, links, (stop, stopped)) =
        (daemon.name.clone(), FabricLinks(node.clone()), mpsc::channel());
    let watch = move || {
        let (interval, mut last_poll) = (config.interval, Instant::now());
        let mut watchdog = Watchdog::new(config, &name, &addresses, port.advertise.ip(), links);
        while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            watchdog.poll(std::mem::replace(&mut last_poll, Instant::now()).elapsed());
        }
    };
    let thread = thread::Builder::new().name("watchdog".into()).spawn(watch);
    let running = WatchdogThread(Some((stop, thread.context("cannot start the watchdog")?)));
    tokio::spawn(async move {
        let _running = running;
        std::future::pending::<()>().await;
    });
    Ok(())
}
