//! Running a mounted disk. It may be a stale disk clone, so it serves only while the masters admit
//! it.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cairn_fabric::Fabric;
use cairn_protocol::DiskId;
use cairn_reactor::{random, remote, sleep, spawn};
use cairn_ussfs::Ussfs;
use futures_util::future::select;

use crate::archive;
use crate::heartbeat_state::DiskDirectives;
use crate::server::Node;
use crate::store::ChunkStore;

/// Disks are often enlarged together, and should not all be remounted at once. Each waits for a
/// random time of up to this, plus up to about thirty times what its mount will take.
const GROWTH_JITTER_MS: u64 = 2000;
const COPIED_BYTES_PER_JITTER_MS: u64 = 16 << 10;

/// The disks for which a worker takes requests.
pub(crate) type ServingDisks = Rc<RefCell<Vec<(DiskId, Weak<ChunkStore>)>>>;

/// What the heartbeat task tells a disk's worker to do with the disk.
pub(crate) enum DiskCommand {
    SetRevision(u64),
    Serve,
    StopServing,
    /// The operator has removed the disk from the cluster.
    Remove,
}

/// Why a disk was unmounted.
pub(crate) enum UnmountReason {
    Grown,
    /// Another worker has mounted a newer copy of the disk.
    NewerCopy,
    Removed,
}

/// A disk's receiving ends of the channels from the heartbeat task.
pub(crate) struct DiskInbox {
    pub commands: remote::Receiver<DiskCommand>,
    pub directives: remote::Receiver<DiskDirectives>,
    /// Signals that the disk should report its archive to the masters.
    pub archive_wakeups: remote::Receiver<()>,
}

/// Lets requests reach a store until this guard is dropped.
struct ServingGuard<'a>(&'a ServingDisks, Weak<ChunkStore>);

impl<'a> ServingGuard<'a> {
    fn new(serving: &'a ServingDisks, store: &Rc<ChunkStore>) -> Self {
        serving.borrow_mut().push((store.fs.id(), Rc::downgrade(store)));
        Self(serving, Rc::downgrade(store))
    }
}

impl Drop for ServingGuard<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().retain(|(_, store)| !store.ptr_eq(&self.1));
    }
}

async fn set_revision(fs: &Ussfs, revision: u64) {
    if let Err(error) = fs.set_revision(revision).await {
        tracing::debug!(disk = %fs.id(), %error, "cannot record a revision");
    }
}

/// Runs a mounted disk until it must be unmounted. When this returns or is dropped, the disk is
/// closed as soon as its last request has ended.
pub(crate) async fn run(
    node: &Arc<Node>,
    fabric: &Fabric,
    (fs, archive): (Ussfs, archive::ArchiveSync),
    DiskInbox { mut commands, directives, archive_wakeups }: DiskInbox,
    serving: &ServingDisks,
) -> UnmountReason {
    let (disk, fs) = (fs.id(), Rc::new(fs));
    let _archiving = spawn(archive.run(fs.clone(), archive_wakeups)).abort_on_drop();
    let run_commands = async {
        let (mut directives, mut started, mut guard) = (Some(directives), None, None);
        loop {
            match commands.recv().await {
                Some(DiskCommand::SetRevision(revision)) => set_revision(&fs, revision).await,
                Some(DiskCommand::Serve) => {
                    if let Some(directives) = directives.take() {
                        started = Some(ChunkStore::start(
                            node.clone(),
                            fabric.clone(),
                            fs.clone(),
                            directives,
                        ));
                    }
                    drop(guard.take());
                    guard =
                        started.as_ref().map(|(store, _tasks)| ServingGuard::new(serving, store));
                }
                Some(DiskCommand::StopServing) => {
                    if guard.take().is_some() {
                        tracing::warn!(%disk, "the masters no longer use a disk; `cairn status` says why");
                    }
                }
                Some(DiskCommand::Remove) => return UnmountReason::Removed,
                None => return UnmountReason::NewerCopy,
            }
        }
    };
    let grown = async {
        loop {
            let jitter_ms = GROWTH_JITTER_MS + fs.until_grown().await / COPIED_BYTES_PER_JITTER_MS;
            sleep(Duration::from_millis(random() % jitter_ms)).await;
            // A remounted disk serves nothing until the masters admit it again.
            if node.masters_reachable.load(Relaxed) {
                return UnmountReason::Grown;
            }
        }
    };
    select(pin!(run_commands), pin!(grown)).await.factor_first().0
}
