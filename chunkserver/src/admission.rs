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
use crate::board::Orders;
use crate::server::Node;
use crate::store::Store;

/// Disks are often enlarged together, and should not all be remounted at once. Each waits for a
/// random time of up to this, plus up to about thirty times what its mount will take.
const GROWTH_SPREAD_MS: u64 = 2000;
const COPIED_BYTES_PER_SPREAD_MS: u64 = 16 << 10;

/// The disks for which a worker takes requests.
pub(crate) type Serving = Rc<RefCell<Vec<(DiskId, Weak<Store>)>>>;

/// What the heartbeat task tells a disk's worker to do with the disk.
pub(crate) enum Directive {
    Revise(u64),
    Serve,
    Withdraw,
    /// The operator has removed the disk from the cluster.
    Release,
}

/// Why a disk was unmounted.
pub(crate) enum End {
    Grown,
    /// Another worker has mounted a newer copy of the disk.
    Displaced,
    Removed,
}

/// A disk's receiving ends of the channels from the heartbeat task.
pub(crate) struct Inbox {
    pub directives: remote::Receiver<Directive>,
    pub orders: remote::Receiver<Orders>,
    /// Signals that the disk should report its archive to the masters.
    pub archive_calls: remote::Receiver<()>,
}

/// Lets requests reach a store until this guard is dropped.
struct Served<'a>(&'a Serving, Weak<Store>);

impl<'a> Served<'a> {
    fn new(serving: &'a Serving, store: &Rc<Store>) -> Self {
        serving.borrow_mut().push((store.fs.id(), Rc::downgrade(store)));
        Self(serving, Rc::downgrade(store))
    }
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().retain(|(_, store)| !store.ptr_eq(&self.1));
    }
}

async fn revise(fs: &Ussfs, revision: u64) {
    if let Err(error) = fs.set_revision(revision).await {
        tracing::debug!(disk = %fs.id(), %error, "cannot record a revision");
    }
}

/// Runs a mounted disk until it must be unmounted. When this returns or is dropped, the disk is
/// closed as soon as its last request has ended.
pub(crate) async fn run(
    node: &Arc<Node>,
    fabric: &Fabric,
    (fs, archive): (Ussfs, archive::Sync),
    Inbox { mut directives, orders, archive_calls }: Inbox,
    serving: &Serving,
) -> End {
    let (disk, fs) = (fs.id(), Rc::new(fs));
    let _archiving = spawn(archive.run(fs.clone(), archive_calls)).abort_on_drop();
    let directed = async {
        let (mut orders, mut started, mut served) = (Some(orders), None, None);
        loop {
            match directives.recv().await {
                Some(Directive::Revise(revision)) => revise(&fs, revision).await,
                Some(Directive::Serve) => {
                    if let Some(orders) = orders.take() {
                        started =
                            Some(Store::start(node.clone(), fabric.clone(), fs.clone(), orders));
                    }
                    drop(served.take());
                    served = started.as_ref().map(|(store, _tasks)| Served::new(serving, store));
                }
                Some(Directive::Withdraw) => {
                    if served.take().is_some() {
                        tracing::warn!(%disk, "the masters no longer use a disk; `cairn status` says why");
                    }
                }
                Some(Directive::Release) => return End::Removed,
                None => return End::Displaced,
            }
        }
    };
    let grown = async {
        loop {
            let spread_ms = GROWTH_SPREAD_MS + fs.until_grown().await / COPIED_BYTES_PER_SPREAD_MS;
            sleep(Duration::from_millis(random() % spread_ms)).await;
            // A remounted disk serves nothing until the masters admit it again.
            if node.masters_answer.load(Relaxed) {
                return End::Grown;
            }
        }
    };
    select(pin!(directed), pin!(grown)).await.factor_first().0
}
