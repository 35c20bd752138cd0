//! Starting a ChunkServer on each of a process's threads.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cairn_fabric::Fabric;
use cairn_protocol::control::{HEARTBEAT_INTERVAL, Masters};
use cairn_protocol::pb;
use cairn_protocol::wire::Service;
use cairn_reactor::disk::OpenError;
use cairn_reactor::{sleep, spawn};
use cairn_ussfs::{MountError, Options};
use futures_util::future::join_all;

use crate::admission::{self, Serving};
use crate::board::Board;
use crate::pace::Pace;
use crate::{Config, archive, foreign, heartbeat, requests};

/// Why a ChunkServer did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a ChunkServer needs at least one disk; list some in its configuration")]
    NoDisks,
    #[error("a repair rate must be above zero")]
    ZeroRate,
    #[error(transparent)]
    Mount(#[from] MountError),
    #[error("no disk is usable: {0}")]
    AllDisksFailed(MountError),
    #[error(
        "the disk {0:?} has an archive of version {1}, which this release does not know; upgrade \
         this node"
    )]
    ArchiveVersion(PathBuf, u32),
}

/// What a ChunkServer's threads share.
pub(crate) struct Node {
    pub config: Config,
    pub masters: Masters,
    pub threads: usize,
    pub board: Board,
    pub pace: Pace,
}

/// One node's ChunkServer.
#[derive(Clone)]
pub struct ChunkServer(Arc<Node>);

impl ChunkServer {
    pub fn new(config: Config, masters: Masters, thread_count: u16) -> Self {
        let threads = usize::from(thread_count.max(1));
        let pace = Pace::new(&config);
        Self(Arc::new(Node { config, masters, threads, board: Board::default(), pace }))
    }

    /// Mounts and serves the calling thread's disks. It is called once on every thread, and the
    /// masters hear of the node when all those calls have succeeded.
    pub async fn start(&self, fabric: Fabric) -> Result<(), Error> {
        let node = &self.0;
        let config = &node.config;
        if config.disks.is_empty() {
            return Err(Error::NoDisks);
        }
        if config.repair_busy_bytes_per_second.min(config.repair_idle_bytes_per_second) == 0 {
            return Err(Error::ZeroRate);
        }
        let thread = usize::from(fabric.thread());
        let (mut mounted, mut foreign) = (Vec::new(), Vec::new());
        for path in config.disks.iter().skip(thread).step_by(node.threads) {
            let sparse = config.sparse.unwrap_or_else(|| is_sparse_file(path));
            let options = Options { extent_bytes: config.extent_bytes, sparse };
            match foreign::mount(node, path, fabric.cluster(), options).await {
                Ok(fs) => {
                    let archive = archive::Sync::load(node, &fs, path, fabric.cluster()).await?;
                    tracing::info!(?path, disk = %fs.id(), chunks = fs.chunk_count(), "mounted");
                    if let Some(inbox) = node.board.add_disk(&fs, path, fabric.thread()) {
                        archive.post(&fs);
                        mounted.push((inbox, (fs, archive)));
                    }
                }
                Err(error) if foreign::cluster_of(&error).is_some() => {
                    foreign.push(foreign::offer(node, path, options, error));
                }
                Err(error) if error.is_fault() || self.has_vanished(&error).await => {
                    if node.board.count_left_out() == config.disks.len() {
                        return Err(Error::AllDisksFailed(error));
                    }
                    tracing::error!(%error, "going on without a disk");
                }
                Err(error) => return Err(error.into()),
            }
        }
        // One that has nothing to offer must not silence the others.
        join_all(foreign).await.into_iter().try_for_each(|offer| offer.map(drop))?;
        // The handler lives in the fabric, which each store holds: only tasks may own a store.
        let serving = Serving::default();
        for (inbox, disk) in mounted {
            spawn(admission::run(node.clone(), fabric.clone(), disk, inbox, serving.clone()));
        }
        fabric.serve(Service::Chunk, move |incoming| requests::handle(&serving.borrow(), incoming));
        node.board.thread_is_up();
        if thread == 0 {
            spawn(heartbeat::run(node.clone(), fabric));
        }
        Ok(())
    }

    /// Whether nothing is at a path where the masters list a disk of this node. A drive that dies
    /// often takes its path with it, whereas any other missing path is a mistake.
    async fn has_vanished(&self, error: &MountError) -> bool {
        let MountError::Open(OpenError::NotFound(path)) = error else { return false };
        let Node { config, masters, .. } = &*self.0;
        let status = loop {
            match masters.call(pb::GetStatus {}).await {
                Ok(status) => break status,
                Err(error) if error.is_transient() => sleep(HEARTBEAT_INTERVAL).await,
                Err(_) => return false,
            }
        };
        let own = status.nodes.iter().filter(|node| node.name == config.name);
        own.flat_map(|node| &node.disks).any(|disk| disk.path == path.to_string_lossy())
    }
}

fn is_sparse_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.blocks() * 512 < file.len())
}
