//! An open volume, and each queue's use of it.

use std::{
    cell::Cell,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use cairn_fabric::Fabric;
use parking_lot::Mutex;

use crate::{
    cluster::Cluster,
    error::{Error, Result},
};

/// `cairn_volume`.
pub struct Volume {
    pub cluster: Cluster,
    opened: cairn_sdk::Volume,
    is_writable: bool,
    status: Arc<Status>,
}

/// What a volume's handle shares with the queues that have used it.
#[derive(Default)]
struct Status {
    is_closed: AtomicBool,
    /// A queue was destroyed with a change in flight. That change could overwrite a later one, and
    /// only a new attachment prevents it (safety rule 5).
    has_abandoned_change: AtomicBool,
    /// Each queue counts its own requests in flight, so that threads share no cache line.
    in_flight: Mutex<Vec<Weak<AtomicUsize>>>,
}

impl Volume {
    pub fn open(cluster: &Cluster, name: &str, is_writable: bool) -> Result<Self> {
        let opened = cluster.connection.open(name).wait()?;
        if is_writable && opened.shared().is_read_only() {
            return Err(cairn_client::Error::ReadOnly.into());
        }
        // A connection is one holder, whose second attachment would end its first.
        if is_writable && !cluster.writable.lock().insert(opened.shared().id()) {
            let message = format!("{name:?} is already open for writing; share that handle");
            return Err(Error::new(libc::EBUSY, message));
        }
        let volume = Self { cluster: cluster.clone(), opened, is_writable, status: Arc::default() };
        if is_writable {
            volume.opened.attach().wait()?;
        }
        Ok(volume)
    }

    pub fn size_bytes(&self) -> u64 {
        self.opened.size_bytes()
    }

    /// Differs from that of any other handle, open or closed, that still has a [`VolumeQueue`].
    pub fn key(&self) -> usize {
        Arc::as_ptr(&self.status).addr()
    }

    /// Refuses a request that this handle must not make.
    pub fn admit(&self, is_change: bool) -> Result<()> {
        if self.status.has_abandoned_change.load(Acquire) {
            let message = "a queue was destroyed while it was changing the volume; close the \
                           volume and open it again";
            return Err(Error::new(libc::ESTALE, message));
        }
        if is_change && !self.is_writable {
            let message = "the volume was opened without CAIRN_VOLUME_WRITE";
            return Err(Error::new(libc::EROFS, message));
        }
        Ok(())
    }

    pub fn check_idle(&self) -> Result<()> {
        let counts = self.status.in_flight.lock();
        match counts.iter().filter_map(Weak::upgrade).map(|it| it.load(Acquire)).sum::<usize>() {
            0 => Ok(()),
            count => Err(Error::new(
                libc::EBUSY,
                format_args!("the volume has requests in flight ({count}); wait for them first"),
            )),
        }
    }

    pub fn close(self) -> Result<()> {
        if self.is_writable {
            self.opened.detach().wait()?;
        }
        Ok(())
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.status.is_closed.store(true, Relaxed);
        if self.is_writable {
            self.cluster.writable.lock().remove(&self.opened.shared().id());
        }
    }
}

/// One queue's use of one volume.
pub struct VolumeQueue {
    pub io: cairn_client::Queue,
    status: Arc<Status>,
    /// Only this thread writes it.
    in_flight: Arc<AtomicUsize>,
    changes_in_flight: Cell<usize>,
}

impl VolumeQueue {
    pub fn new(volume: &Volume, fabric: &Fabric) -> Self {
        let (status, in_flight) = (volume.status.clone(), Arc::default());
        let mut counts = volume.status.in_flight.lock();
        counts.retain(|count| count.strong_count() > 0);
        counts.push(Arc::downgrade(&in_flight));
        let io = volume.opened.shared().queue(fabric);
        Self { io, status, in_flight, changes_in_flight: Cell::new(0) }
    }

    pub fn is_closed(&self) -> bool {
        self.status.is_closed.load(Relaxed)
    }

    pub fn note_start(&self, is_change: bool) {
        self.in_flight.store(self.in_flight.load(Relaxed) + 1, Release);
        self.changes_in_flight.update(|count| count + usize::from(is_change));
    }

    pub fn note_end(&self, is_change: bool) {
        self.in_flight.store(self.in_flight.load(Relaxed) - 1, Release);
        self.changes_in_flight.update(|count| count - usize::from(is_change));
    }
}

impl Drop for VolumeQueue {
    fn drop(&mut self) {
        if self.changes_in_flight.get() > 0 {
            self.status.has_abandoned_change.store(true, Release);
        }
    }
}
