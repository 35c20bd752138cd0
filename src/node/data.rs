//! Starting the roles that run on the reactors: ChunkServer, BlockServer and gateway.

mod disks;
mod search;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cairn_blockserver::BlockServer;
use cairn_chunkserver::ChunkServer;
use cairn_client::{Client, Place};
use cairn_fabric::{FabricNode, Rdma};
use cairn_frontends::nbd::{Gateway, SuspendedGateway};
use cairn_protocol::control::Masters;
use cairn_reactor::{Handle, spawn};
use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use self::disks::Disks;
use super::sockets::{GatewaySockets, Sockets};
use crate::config::Daemon;

const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// Without a NIC to register it with, the buffer region is plain huge pages, allocated on first
/// use. They save the kernel most of its work on a large direct I/O.
const HUGE_BYTES_PER_THREAD: usize = 160 << 20;
const STOPPED: &str = "a reactor thread has stopped";

/// Roles that have not started yet. Their sockets are bound, and thread 0 holds them meanwhile.
pub struct BoundRoles<'a> {
    daemon: &'a Daemon,
    threads: &'a [Handle],
    open: oneshot::Sender<(FabricNode, Option<Gateway>)>,
    /// The gateway's connections from before a reload.
    connections: SuspendedGateway,
    disks: Disks,
}

/// What a reload needs of the roles.
pub struct ReloadHandle {
    gateway: oneshot::Sender<oneshot::Sender<GatewaySockets>>,
    pub disks: Disks,
}

impl ReloadHandle {
    /// Suspends the gateway, and returns its sockets. They are empty if the daemon has no gateway.
    pub async fn suspend(self) -> GatewaySockets {
        let (reply, sockets) = oneshot::channel();
        self.gateway.send(reply).ok();
        sockets.await.unwrap_or_default()
    }
}

pub async fn bind<'a>(
    daemon: &'a Daemon,
    threads: &'a [Handle],
    GatewaySockets { listeners, connections }: GatewaySockets,
) -> Result<(BoundRoles<'a>, ReloadHandle)> {
    let (port, gateway) = (daemon.port, daemon.gateway.clone());
    let (report, bound) = oneshot::channel();
    let (open, opened) = oneshot::channel();
    let (reload_handle, suspend) = oneshot::channel();
    drop(threads[0].spawn(async move || match Sockets::bind(port, gateway, listeners) {
        Ok(sockets) => {
            report.send(Ok(())).ok();
            sockets.serve(opened, suspend).await;
        }
        Err(error) => drop(report.send(Err(error))),
    }));
    bound.await.context(STOPPED)??;
    let disks = Disks::default();
    let reload_handle = ReloadHandle { gateway: reload_handle, disks: disks.clone() };
    Ok((BoundRoles { daemon, threads, open, connections, disks }, reload_handle))
}

impl BoundRoles<'_> {
    /// Waits for the masters, then starts every role on every thread.
    pub async fn start(self, masters: Masters) -> Result<()> {
        let Self { daemon, threads, open, connections, disks } = self;
        // Before any role takes a buffer, so that all of them are registered.
        let rdma = match daemon.rdma.clone() {
            Some(config) => tokio::task::spawn_blocking(move || Rdma::open(&config)).await?,
            None => Rdma::default(),
        };
        if !rdma.is_expected() {
            let bytes = HUGE_BYTES_PER_THREAD * threads.len();
            let pinned = cairn_reactor::pin_buffers(bytes, threads.len(), |_| Ok(()));
            pinned.context("cannot map memory for buffers")?;
        }
        let masters = join(&masters).await;
        let mut place = Place::default();
        if daemon.gateway.is_some() {
            let (cluster, name) = (masters.cluster(), daemon.name.clone());
            let take = move || cairn_frontends::claim_place(cluster, &name, &name);
            place = tokio::task::spawn_blocking(take).await??;
        }
        let (guard, trust_masters) = (daemon.fabric.guard.clone(), masters.clone());
        let trust_loaded = threads[0].spawn(async move || {
            cairn_fabric::learn_trust(&guard, &trust_masters).await;
            cairn_reactor::spawn(cairn_fabric::follow_trust(guard, trust_masters));
        });
        trust_loaded.await.ok().context(STOPPED)?;
        let count = u16::try_from(threads.len())?;
        let uses_rdma = rdma.is_expected();
        let cluster_level = masters.level().clone();
        let fabric = cairn_fabric::Config { rdma, cluster_level, ..daemon.fabric.clone() };
        let node = FabricNode::new(masters.cluster(), threads, fabric);
        let (reporter, listeners) = (node.clone(), masters.clone());
        let reporting = threads[0].spawn(async move || drop(spawn(reporter.report_to(listeners))));
        reporting.await.ok().context(STOPPED)?;
        super::watchdog::start(daemon, &node, uses_rdma)?;
        let mut chunkserver = None;
        if let Some(config) = daemon.chunkserver.clone() {
            let found = disks::locate(&daemon.name, &config.disks, Vec::new(), &masters).await?;
            let config = cairn_chunkserver::Config { disks: found.paths, ..config };
            let server = chunkserver.insert(ChunkServer::new(config, masters.clone(), count));
            server.set_skipped(found.passed_over);
        }
        let new_blockserver = |config| BlockServer::new(config, masters.clone(), count);
        let blockserver = daemon.blockserver.clone().map(new_blockserver);
        let config =
            cairn_client::Config { gateway: true, ..cairn_client::Config::new(&daemon.name) };
        let client = Client::new(config, masters.clone()).at(place);
        let gateway =
            daemon.gateway.as_ref().map(|role| Gateway::new(client.clone(), role.config.clone()));
        // The heartbeat starts as soon as the gateway may hold a volume.
        let mut heartbeat = gateway.is_some().then_some(move || client.heartbeat());

        let (mut gateway_starts, mut starts) = (Vec::new(), Vec::new());
        for (index, thread) in (0..).zip(threads) {
            let roles = (node.clone(), chunkserver.clone(), blockserver.clone(), gateway.clone());
            let (report, gateway_started) = oneshot::channel();
            let started = thread.spawn(async move || {
                let (node, chunkserver, blockserver, gateway) = roles;
                let fabric = node.fabric(index);
                // First, so that the clients of a reload do not wait until the disks are mounted.
                if let Some(gateway) = gateway {
                    gateway.start(fabric.clone());
                }
                report.send(()).ok();
                if let Some(server) = chunkserver {
                    let left_out = server.start(fabric.clone()).await?.len();
                    if left_out > 0 {
                        tracing::warn!(left_out, "going on without some disks");
                    }
                }
                if let Some(server) = blockserver {
                    server.start(fabric);
                }
                anyhow::Ok(())
            });
            gateway_starts.push(gateway_started);
            starts.push(async { started.await.ok().context(STOPPED)? });
        }
        try_join_all(gateway_starts).await.context(STOPPED)?;
        if let Some(gateway) = &gateway {
            if let Some(heartbeat) = heartbeat.take_if(|_| !connections.sockets.is_empty()) {
                drop(threads[0].spawn(heartbeat));
            }
            gateway.restore(connections).await;
        }
        try_join_all(starts).await?;
        if let Some(server) = chunkserver {
            disks.started(daemon, server, masters);
        }
        if let Some(heartbeat) = heartbeat {
            drop(threads[0].spawn(heartbeat));
        }
        open.send((node, gateway)).ok().context(STOPPED)
    }
}

async fn join(masters: &Masters) -> Masters {
    let (mut reported, mut when) = (None, Instant::now());
    loop {
        match masters.join().await {
            Ok(joined) => return joined,
            Err(error)
                if reported.as_ref() != Some(&error) || when.elapsed() > WARNING_INTERVAL =>
            {
                tracing::warn!("waiting for the masters: {error}");
                (reported, when) = (Some(error), Instant::now());
            }
            Err(_) => {}
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
