//! Which disks a ChunkServer is given: at its start, and at a reload that changes nothing else.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use anyhow::Result;
use cairn_chunkserver::ChunkServer;
use cairn_protocol::{
    control::{HEARTBEAT_INTERVAL, Masters},
    pb,
};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::search::{DiskScan, LocatedDisks};
use crate::{
    config::{Config, Daemon},
    node::reload,
    spdk,
};

/// A disk that hangs must not block later reloads.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);

/// The configured disks, with the present names of those that have been renamed.
pub async fn locate(
    node: &str,
    configured: &[PathBuf],
    mounted: Vec<PathBuf>,
    masters: &Masters,
) -> Result<LocatedDisks> {
    let (cluster, paths) = (masters.cluster(), configured.to_vec());
    let scan = spawn_blocking(move || DiskScan::new(cluster, paths)).await?;
    if !scan.has_unmatched_paths() {
        return Ok(LocatedDisks { paths: configured.to_vec(), ..LocatedDisks::default() });
    }
    let nodes = loop {
        match masters.call(pb::GetStatus {}).await {
            Err(error) if error.is_transient() => sleep(HEARTBEAT_INTERVAL).await,
            status => break status.unwrap_or_default().nodes,
        }
    };
    let known = nodes.into_iter().find(|it| it.name == node).unwrap_or_default().disks;
    Ok(spawn_blocking(move || scan.search(&known, &mounted)).await?)
}

struct Started {
    server: ChunkServer,
    masters: Masters,
    /// The disks that the configuration listed at the last reload.
    configured: Mutex<Vec<PathBuf>>,
}

/// Changes the disks of the ChunkServer, once that has started.
#[derive(Clone, Default)]
pub struct Disks(Arc<OnceLock<Started>>);

impl Disks {
    pub fn started(&self, daemon: &Daemon, server: ChunkServer, masters: Masters) {
        let configured = daemon.disks().to_vec().into();
        self.0.get_or_init(|| Started { server, masters, configured });
    }

    /// Carries out a reload in this process if the disks are all that it would change, and returns
    /// whether it has.
    pub async fn reload(&self, daemon: &Daemon) -> bool {
        let Some(Started { server, masters, configured: last }) = self.0.get() else {
            return false;
        };
        let Some(configured) = reloadable_disks(daemon) else { return false };
        let change = async {
            let LocatedDisks { paths, passed_over } =
                locate(&daemon.name, &configured, server.mounted(), masters).await?;
            server.set_skipped(passed_over);
            let last = last
                .lock()
                .map(|mut last| std::mem::replace(&mut *last, configured.clone()))
                .unwrap_or_default();
            if last == configured && server.has_disks(&paths) {
                return Ok(false);
            }
            match server.set_disks(&paths).await {
                true => tracing::info!("reloaded the disks"),
                false => reload::note_failure(
                    "a listed disk has failed, so the unlisted ones stay in use",
                ),
            }
            anyhow::Ok(true)
        };
        let cause = match timeout(RELOAD_TIMEOUT, change).await {
            Ok(Ok(has_changed)) => return has_changed,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "a disk hangs, or the masters do not answer; reload again later".into(),
        };
        reload::note_failure(&cause);
        true
    }
}

/// The disks that the file now lists. `None` if a full reload is needed, because the program,
/// another setting or the set of SPDK disks has changed.
fn reloadable_disks(daemon: &Daemon) -> Option<Vec<PathBuf>> {
    let next = Config::load(&daemon.source.0).ok()?.daemon?;
    let before = spdk::namespaces(daemon.disks()).ok()?;
    let has_drivers = spdk::namespaces(next.disks()).ok()? == before;
    let (old, new) = (&daemon.source.1, &next.source.1);
    let differing = old.iter().chain(new).find(|&(key, _)| old.get(key) != new.get(key));
    if let Some((key, _)) = differing {
        tracing::info!(key, "a setting has changed, so the reload restarts every role");
    }
    (differing.is_none() && has_drivers && reload::is_program_unchanged())
        .then(|| next.disks().to_vec())
}
