//! Starting a ChunkServer's worker on each of a process's threads, and changing its list of disks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cairn_fabric::Fabric;
use cairn_protocol::control::{HEARTBEAT_INTERVAL, Masters};
use cairn_protocol::wire::Service;
use cairn_protocol::{DiskId, pb};
use cairn_reactor::disk::NvmeName;
use cairn_reactor::{sleep, spawn};
use cairn_ussfs::MountError;
use futures_util::future::join_all;

use crate::admission::ServingDisks;
use crate::heartbeat_state::HeartbeatState;
use crate::rate_limit::RateLimits;
use crate::slots::{self, DiskSlots, SlotInfo};
use crate::{Config, foreign, heartbeat, requests};

/// Why a ChunkServer did not start, or does not use a disk.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a repair rate must be above zero")]
    ZeroRate,
    #[error(transparent)]
    Mount(#[from] MountError),
    #[error(
        "the disk {0:?} has an archive of version {1}, which this release does not know; upgrade \
         this node"
    )]
    ArchiveVersion(PathBuf, u32),
    #[error(
        "{0:?} is a copy of disk {1}, which is mounted from another path; list only one of them, and \
         restart the node to change from one to the other"
    )]
    Copy(PathBuf, DiskId),
}

impl Error {
    /// Whether a disk has broken, as opposed to being one that should not have been configured.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Mount(error) if error.is_fault())
    }
}

/// What a ChunkServer's workers share.
pub(crate) struct Node {
    pub config: Config,
    pub masters: Masters,
    /// Whether the last heartbeat was answered.
    pub masters_reachable: AtomicBool,
    pub threads: usize,
    pub slots: DiskSlots,
    pub heartbeat: HeartbeatState,
    pub limits: RateLimits,
}

/// One node's ChunkServer.
#[derive(Clone)]
pub struct ChunkServer(Arc<Node>);

impl ChunkServer {
    pub fn new(config: Config, masters: Masters, thread_count: u16) -> Self {
        let threads = usize::from(thread_count.max(1));
        Self(Arc::new(Node {
            limits: RateLimits::new(&config),
            config,
            masters,
            masters_reachable: false.into(),
            threads,
            slots: DiskSlots::new(threads),
            heartbeat: HeartbeatState::default(),
        }))
    }

    /// Mounts and serves the calling thread's disks, and returns the errors of those that it left
    /// out. Call it once on every thread. Heartbeats begin when all those calls have succeeded.
    pub async fn start(&self, fabric: Fabric) -> Result<Vec<Error>, Error> {
        let node = &self.0;
        let config = &node.config;
        if config.repair_busy_bytes_per_second == Some(0)
            || config.repair_idle_bytes_per_second == 0
        {
            return Err(Error::ZeroRate);
        }
        let (thread, serving) = (usize::from(fabric.thread()), ServingDisks::default());
        let mut jobs = node.slots.take_jobs(thread);
        let shared = (node.clone(), fabric.clone(), serving.clone());
        spawn(async move {
            while let Some(job) = jobs.recv().await {
                let (node, fabric, serving) = shared.clone();
                spawn(slots::run(node, fabric, serving, job));
            }
        });
        // Mount concurrently: a disk with no archive for blank masters must not hold up the others.
        let own = config.disks.iter().skip(thread).step_by(node.threads);
        let mounts = own.map(async |path| match node.slots.add(path, Some(thread)).await.ok()? {
            Err(Error::Mount(error)) if foreign::cluster_of(&error).is_some() => {
                foreign::offer_archive(node, path, slots::options(config, path), error).await.err()
            }
            outcome => outcome.err(),
        });
        let mut left_out: Vec<_> = join_all(mounts).await.into_iter().flatten().collect();
        if let Some(nth) = left_out.iter().position(|error| self.stops_first_start(error))
            && !self.is_known().await
        {
            node.slots.list().iter().for_each(|slot| node.slots.remove(slot.id));
            return Err(left_out.swap_remove(nth));
        }
        // The handler lives in the fabric, which each store holds. To avoid a cycle, only tasks own
        // stores.
        fabric.serve(Service::Chunk, move |incoming| requests::handle(&serving.borrow(), incoming));
        node.heartbeat.worker_is_up();
        if thread == 0 {
            spawn(heartbeat::run(node.clone(), fabric));
        }
        Ok(left_out)
    }

    /// A configuration mistake stops a new node, so that its operator sees it, unless that would
    /// stop other roles. A disk of another cluster always does: the node may have the wrong
    /// masters.
    fn stops_first_start(&self, error: &Error) -> bool {
        let is_foreign = matches!(error, Error::Mount(it) if foreign::cluster_of(it).is_some());
        is_foreign
            || self.0.config.is_only_role && !error.is_fault() && !matches!(error, Error::Copy(..))
    }

    /// Whether the masters list this ChunkServer.
    async fn is_known(&self) -> bool {
        let Node { config, masters, .. } = &*self.0;
        let status = loop {
            match masters.call(pb::GetStatus {}).await {
                Ok(status) => break status,
                Err(error) if error.is_transient() => sleep(HEARTBEAT_INTERVAL).await,
                Err(_) => return false,
            }
        };
        let own = status.nodes.iter().filter(|node| node.name == config.name);
        own.flat_map(|node| &node.roles).any(|role| role == "chunkserver")
    }

    /// The paths of the mounted disks.
    pub fn mounted(&self) -> Vec<PathBuf> {
        let slots = self.0.slots.list().into_iter();
        slots.filter(|slot| !slot.has_problem).map(|slot| slot.path).collect()
    }

    /// Sets the configured paths that the caller left out, with the causes, for heartbeats to
    /// report.
    pub fn set_skipped(&self, paths: Vec<pb::UnmountedDisk>) {
        self.0.slots.set_skipped(paths);
    }

    /// Whether [`Self::set_disks`] would find nothing to do.
    pub fn has_disks(&self, paths: &[PathBuf]) -> bool {
        let slots = self.0.slots.list();
        slots.len() == paths.len()
            && slots.iter().all(|slot| paths.contains(&slot.path) && !self.is_worth_retrying(slot))
    }

    /// Bringing up a controller in user space would hold the thread for seconds.
    fn is_worth_retrying(&self, slot: &SlotInfo) -> bool {
        (slot.has_problem || self.0.heartbeat.is_retired(slot.id))
            && matches!(NvmeName::of(&slot.path), Ok(None))
    }

    /// Mounts the disks that are new or have failed, and unmounts those that are not listed. The
    /// others keep serving. It may be called from any thread, by one caller at a time.
    ///
    /// If a path fails, it may be a misspelling of an old one. Then no disk that works is
    /// unmounted, and this returns false.
    pub async fn set_disks(&self, paths: &[PathBuf]) -> bool {
        let Node { slots, heartbeat, .. } = &*self.0;
        let (kept, mut unlisted): (Vec<_>, Vec<_>) =
            slots.list().into_iter().partition(|slot| paths.contains(&slot.path));
        let failed = unlisted.extract_if(.., |it| it.has_problem || heartbeat.is_retired(it.id));
        failed.for_each(|slot| slots.remove(slot.id));
        let mut added = Vec::new();
        for path in paths {
            if let Some(slot) = kept.iter().find(|slot| slot.path == *path) {
                if self.is_worth_retrying(slot) {
                    slots.remove(slot.id);
                    added.push(slots.add(path, Some(slot.thread)));
                }
            } else if let Some(nth) = unlisted.iter().position(|it| is_alias(&it.path, path)) {
                let id = unlisted.swap_remove(nth).id;
                slots.rename(id, path);
                heartbeat.rename_disk(id, path);
            } else {
                added.push(slots.add(path, None));
            }
        }
        let all_mounted = join_all(added).await.iter().all(|it| matches!(it, Ok(Ok(()))));
        let is_complete = all_mounted || unlisted.is_empty();
        for slot in unlisted.iter().filter(|_| is_complete) {
            tracing::info!(path = ?slot.path, "unmounting a disk that is no longer listed");
            slots.remove(slot.id);
        }
        is_complete
    }
}

/// Whether both paths resolve to the same file, as through a symlink in `/dev/disk/by-id`.
fn is_alias(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}
