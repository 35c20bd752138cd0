//! Starting a ChunkServer's worker on each of a process's threads, and changing its list of disks.

use std::path::{Path, PathBuf};
use std::sync::{Arc, atomic::Ordering::Release};

use cairn_fabric::Fabric;
use cairn_protocol::control::{HEARTBEAT_INTERVAL, Masters};
use cairn_protocol::pb;
use cairn_protocol::wire::Service;
use cairn_reactor::disk::NvmeName;
use cairn_reactor::{sleep, spawn};
use futures_util::future::join_all;

use crate::dispatch::ServingDisks;
use crate::node::Node;
use crate::slots::DiskSlot;
use crate::worker::Worker;
use crate::{Config, Error, foreign, heartbeat};

/// One node's ChunkServer.
#[derive(Clone)]
pub struct ChunkServer(Arc<Node>);

impl ChunkServer {
    pub fn new(config: Config, masters: Masters, thread_count: u16) -> Self {
        Self(Arc::new(Node::new(config, masters, thread_count.max(1).into())))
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
        Worker::start(node.clone(), fabric.clone(), serving.clone());
        // Mount concurrently: a disk with no archive for blank masters must not hold up the others.
        let own = config.disks.iter().zip(&node.first_threads).filter(|&(_, &it)| it == thread);
        let mounts = own.map(async |(path, _)| match node.slots.add(path, thread).await.ok()? {
            Err(Error::Mount(error)) if foreign::cluster_of(&error).is_some() => {
                foreign::offer_archive(node, path, error).await.err()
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
        fabric.serve(Service::Chunk, move |incoming| serving.handle(incoming));
        node.workers_up.fetch_add(1, Release);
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
        slots.filter(|slot| slot.problem.is_none()).map(|slot| slot.path).collect()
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

    fn has_failed(&self, slot: &DiskSlot) -> bool {
        slot.problem.is_some() || self.0.heartbeat.is_retired(slot.id)
    }

    /// Bringing up a controller in user space would hold the thread for seconds.
    fn is_worth_retrying(&self, slot: &DiskSlot) -> bool {
        self.has_failed(slot) && matches!(NvmeName::of(&slot.path), Ok(None))
    }

    /// Mounts the disks that are new or have failed, and unmounts those that are not listed. The
    /// others keep serving. It may be called from any thread, by one caller at a time.
    ///
    /// If a path fails, it may be a misspelling of an old one. Then no disk that works is
    /// unmounted, and this returns false.
    pub async fn set_disks(&self, paths: &[PathBuf]) -> bool {
        let Node { config, slots, heartbeat, .. } = &*self.0;
        let (kept, mut unlisted): (Vec<_>, Vec<_>) =
            slots.list().into_iter().partition(|slot| paths.contains(&slot.path));
        let failed = unlisted.extract_if(.., |it| self.has_failed(it));
        failed.for_each(|slot| slots.remove(slot.id));
        let mut added = Vec::new();
        for path in paths {
            if let Some(slot) = kept.iter().find(|slot| slot.path == *path) {
                if self.is_worth_retrying(slot) {
                    slots.remove(slot.id);
                    added.push(slots.add(path, slot.thread));
                }
            } else if let Some(nth) = unlisted.iter().position(|it| is_alias(&it.path, path)) {
                let id = unlisted.swap_remove(nth).id;
                slots.rename(id, path);
                heartbeat.rename_disk(id, path);
            } else {
                added.push(slots.add(path, slots.choose_thread(config.numa_node(path))));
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
