//! Completion queues, and the descriptor through which they wake a thread.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cairn_reactor::Locality;
use rustix::fs::{OFlags, fcntl_setfl};

use super::sys::{self, Opaque};
use super::{Device, VerbsError, check_ptr, check_status, vectors};
use crate::sync::lock;

const BATCH: usize = 32;
/// A work request's identifier is its queue pair's tag, this bit if it receives, and a count.
pub(super) const RECEIVE_BIT: u64 = 1 << 16;
pub(super) const TAG_SHIFT: u32 = 17;

/// A work completion. It means that a request has ended, as have all earlier ones in its queue.
pub(crate) struct Completion {
    pub(super) id: u64,
    status: u32,
    /// The length of a received message.
    pub(super) bytes: u32,
}

impl Completion {
    /// Identifies the queue pair. Tags are unique within a process.
    pub(crate) fn tag(&self) -> u64 {
        self.id >> TAG_SHIFT
    }

    pub(crate) fn is_retry_exceeded(&self) -> bool {
        self.status == sys::IBV_WC_RETRY_EXC_ERR
    }

    pub(crate) fn is_denied(&self) -> bool {
        self.status == sys::IBV_WC_REM_ACCESS_ERR
    }

    /// Whether the request failed only because its queue pair had already failed.
    pub(crate) fn is_flushed(&self) -> bool {
        self.status == sys::IBV_WC_WR_FLUSH_ERR
    }

    pub(super) fn check(&self, device: &Device) -> Result<(), VerbsError> {
        if self.status == sys::IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: for any number, it returns a static C string.
        let text = unsafe { CStr::from_ptr((device.verbs.ibv_wc_status_str)(self.status)) };
        Err(VerbsError(format!("{} reports: {}", device.name, text.to_string_lossy())))
    }
}

/// One thread's completion channel, and the vector whose interrupts signal it.
pub(crate) struct Notifier {
    pub(super) device: Arc<Device>,
    raw: *mut sys::CompChannel,
    vector: usize,
    /// Counts the times that events were taken, each of which may have disarmed any queue.
    round: AtomicU64,
}

// SAFETY: libibverbs lets any thread use a completion channel.
unsafe impl Send for Notifier {}
// SAFETY: as above.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// A notifier for the thread that runs at `thread`.
    pub(crate) fn new(device: &Arc<Device>, thread: &Locality) -> Result<Arc<Self>, VerbsError> {
        // SAFETY: the context is open.
        let raw = unsafe { (device.verbs.ibv_create_comp_channel)(device.context) };
        let raw = check_ptr("make a completion channel", raw)?;
        let interrupts = vectors::interrupt_cpus(Path::new("/"), &device.name);
        let users = &mut *lock(&device.vector_users);
        let vector = vectors::choose(users, &interrupts, thread);
        users[vector] += 1;
        Ok(Arc::new(Self { device: device.clone(), raw, vector, round: AtomicU64::new(1) }))
    }

    pub(crate) fn vector(&self) -> usize {
        self.vector
    }

    /// A descriptor that signals when an armed queue gets a completion.
    pub(crate) fn descriptor(&self) -> Result<OwnedFd, VerbsError> {
        // SAFETY: the channel keeps its descriptor open.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*self.raw).fd) };
        let copy = fcntl_setfl(descriptor, OFlags::NONBLOCK)
            .map_err(Into::into)
            .and_then(|()| descriptor.try_clone_to_owned());
        copy.map_err(|cause| VerbsError::of("watch a completion channel", &cause))
    }

    /// Call it after the descriptor has signalled. Until then an mlx5 queue cannot be armed again.
    pub(crate) fn take_events(&self) {
        let (verbs, mut queue, mut context) = (self.device.verbs, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is open, and an event names a queue that has not been destroyed.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.raw, &raw mut queue, &raw mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        self.round.fetch_add(1, Relaxed);
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        lock(&self.device.vector_users)[self.vector] -= 1;
        // SAFETY: its queues hold references to it, so they are gone.
        unsafe { (self.device.verbs.ibv_destroy_comp_channel)(self.raw) };
    }
}

/// A completion queue, which several queue pairs of one thread share.
pub(crate) struct CompletionQueue {
    pub(super) notifier: Arc<Notifier>,
    pub(super) raw: Opaque,
    armed_in_round: AtomicU64,
}

// SAFETY: a queue that is in no thread domain has a lock, so any thread may use it.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(crate) fn new(notifier: &Arc<Notifier>, entries: usize) -> Result<Arc<Self>, VerbsError> {
        let (device, entries) = (&notifier.device, c_int::try_from(entries).expect("few entries"));
        let create = |vector: usize| {
            let (create, vector) = (device.verbs.ibv_create_cq, vector.try_into().expect("few"));
            // SAFETY: the context and the channel are open.
            let raw =
                unsafe { create(device.context, entries, ptr::null_mut(), notifier.raw, vector) };
            check_ptr("make a completion queue", raw)
        };
        // A driver may set a vector up on its first use, and find no interrupt left for it.
        let raw = create(notifier.vector).or_else(|_| create(0))?;
        Ok(Arc::new(Self { raw, notifier: notifier.clone(), armed_in_round: AtomicU64::new(0) }))
    }

    /// Passes every waiting completion to `each`, and returns whether there was any.
    pub(crate) fn poll(&self, mut each: impl FnMut(Completion)) -> bool {
        let poll = self.notifier.device.ops.poll_cq.expect("every provider polls");
        let (mut batch, mut any) = ([MaybeUninit::<sys::Wc>::uninit(); BATCH], false);
        loop {
            let room = c_int::try_from(BATCH).expect("a small batch");
            // SAFETY: the queue exists, and there is room for this many completions.
            let count = usize::try_from(unsafe { poll(self.raw, room, batch.as_mut_ptr().cast()) });
            let count = count.unwrap_or(0);
            for entry in &batch[..count] {
                let entry = entry.as_ptr();
                // SAFETY: a provider always sets these two fields, and the length of a receive that
                // has succeeded.
                each(unsafe {
                    let (id, status) = ((*entry).wr_id, (*entry).status);
                    let has_length = status == sys::IBV_WC_SUCCESS && id & RECEIVE_BIT != 0;
                    Completion { id, status, bytes: if has_length { (*entry).byte_len } else { 0 } }
                });
            }
            any |= count > 0;
            if count < BATCH {
                return any;
            }
        }
    }

    /// Makes the next completion signal the notifier. Completions that are already queued do not.
    pub(crate) fn arm(&self) -> Result<(), VerbsError> {
        let round = self.notifier.round.load(Relaxed);
        if self.armed_in_round.swap(round, Relaxed) == round {
            return Ok(());
        }
        let notify = self.notifier.device.ops.req_notify_cq.expect("every provider notifies");
        // SAFETY: the queue exists.
        check_status("arm a completion queue", unsafe { notify(self.raw, 0) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, and so are gone. Each event taken was acknowledged.
        unsafe { (self.notifier.device.verbs.ibv_destroy_cq)(self.raw) };
    }
}
