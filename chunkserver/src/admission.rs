//! A mounted disk may be an old copy of one, so it serves only while the masters admit it.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use cairn_fabric::Fabric;
use cairn_protocol::DiskId;
use cairn_reactor::{remote, spawn};
use cairn_ussfs::Ussfs;

use crate::archive;
use crate::board::Orders;
use crate::server::Node;
use crate::store::Store;

/// The disks for which a thread takes requests.
pub(crate) type Serving = Rc<RefCell<Vec<(DiskId, Weak<Store>)>>>;

pub(crate) enum Directive {
    Revise(u64),
    Serve,
    Withdraw,
}

/// A disk's ends of the channels from the heartbeats.
pub(crate) struct Inbox {
    pub directives: remote::Receiver<Directive>,
    pub orders: remote::Receiver<Orders>,
    /// The masters want to hear of its archive.
    pub archive_calls: remote::Receiver<()>,
}

async fn revise(fs: &Ussfs, revision: u64) {
    if let Err(error) = fs.set_revision(revision).await {
        tracing::debug!(disk = %fs.id(), %error, "cannot record a revision");
    }
}

/// Ends, and unmounts the disk, if another thread finds a newer copy of it.
pub(crate) async fn run(
    node: Arc<Node>,
    fabric: Fabric,
    (fs, archive): (Ussfs, archive::Sync),
    inbox: Inbox,
    serving: Serving,
) {
    let (disk, Inbox { mut directives, orders, archive_calls }) = (fs.id(), inbox);
    let fs = Rc::new(fs);
    let _archiving = spawn(archive.run(fs.clone(), archive_calls)).abort_on_drop();
    loop {
        match directives.recv().await {
            Some(Directive::Revise(revision)) => revise(&fs, revision).await,
            Some(Directive::Serve) => break,
            Some(Directive::Withdraw) => {}
            None => return,
        }
    }
    let store = Store::start(node, fabric, fs, orders);
    let serve = || serving.borrow_mut().push((disk, Rc::downgrade(&store)));
    serve();
    while let Some(directive) = directives.recv().await {
        match directive {
            Directive::Revise(revision) => revise(&store.fs, revision).await,
            Directive::Serve => serve(),
            Directive::Withdraw => {
                tracing::warn!(%disk, "the masters no longer use a disk; `cairn status` says why");
                serving.borrow_mut().retain(|(id, _)| *id != disk);
            }
        }
    }
}
