//! Completion queues, and the descriptor through which they wake a thread.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};

use super::sys::{self, Opaque};
use super::{Device, VerbsError, check_ptr, check_status};

const BATCH: usize = 32;
/// A work request's identifier is its queue pair's tag, this bit if it receives, and a count.
pub(super) const RECEIVE_BIT: u64 = 1 << 16;
pub(super) const TAG_SHIFT: u32 = 17;

/// A work completion. It means that a request has ended, as have all earlier ones in its queue.
pub(crate) struct Completion(pub(super) sys::Wc);

impl Completion {
    /// Identifies the queue pair. Tags are unique within a process.
    pub(crate) fn tag(&self) -> u64 {
        self.0.wr_id >> TAG_SHIFT
    }

    pub(crate) fn is_retry_exceeded(&self) -> bool {
        self.0.status == sys::IBV_WC_RETRY_EXC_ERR
    }

    pub(crate) fn is_denied(&self) -> bool {
        self.0.status == sys::IBV_WC_REM_ACCESS_ERR
    }

    /// Whether the request failed only because its queue pair had already failed.
    pub(crate) fn is_flushed(&self) -> bool {
        self.0.status == sys::IBV_WC_WR_FLUSH_ERR
    }

    pub(super) fn check(&self, device: &Device) -> Result<(), VerbsError> {
        if self.0.status == sys::IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: for any number, it returns a static C string.
        let text = unsafe { CStr::from_ptr((device.verbs.ibv_wc_status_str)(self.0.status)) };
        Err(VerbsError(format!("{} reports: {}", device.name, text.to_string_lossy())))
    }
}

/// A completion channel.
pub(crate) struct Notifier {
    pub(super) device: Arc<Device>,
    raw: *mut sys::CompChannel,
    /// Counts the times that events were taken, each of which may have disarmed any queue.
    round: Cell<u64>,
}

impl Notifier {
    /// Also returns a descriptor that signals when an armed queue gets a completion.
    pub(crate) fn new(device: &Arc<Device>) -> Result<(Rc<Self>, OwnedFd), VerbsError> {
        // SAFETY: the context is open.
        let raw = unsafe { (device.verbs.ibv_create_comp_channel)(device.context) };
        let raw = check_ptr("make a completion channel", raw)?;
        let notifier = Rc::new(Self { device: device.clone(), raw, round: Cell::new(1) });
        // SAFETY: the channel keeps its descriptor open.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*raw).fd) };
        let copy = fcntl_setfl(descriptor, OFlags::NONBLOCK)
            .map_err(Into::into)
            .and_then(|()| descriptor.try_clone_to_owned());
        Ok((notifier, copy.map_err(|cause| VerbsError::of("watch a completion channel", &cause))?))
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
        self.round.update(|round| round + 1);
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: its queues hold references to it, so they are gone.
        unsafe { (self.device.verbs.ibv_destroy_comp_channel)(self.raw) };
    }
}

/// A completion queue, which several queue pairs of one thread share.
pub(crate) struct CompletionQueue {
    pub(super) notifier: Rc<Notifier>,
    pub(super) raw: Opaque,
    armed_in_round: Cell<u64>,
    batch: Cell<Vec<sys::Wc>>,
}

impl CompletionQueue {
    pub(crate) fn new(notifier: &Rc<Notifier>, entries: usize) -> Result<Rc<Self>, VerbsError> {
        let (device, entries) = (&notifier.device, c_int::try_from(entries).expect("few entries"));
        // SAFETY: the context and the channel are open.
        let raw = unsafe {
            (device.verbs.ibv_create_cq)(device.context, entries, ptr::null_mut(), notifier.raw, 0)
        };
        Ok(Rc::new(Self {
            raw: check_ptr("make a completion queue", raw)?,
            notifier: notifier.clone(),
            armed_in_round: Cell::new(0),
            batch: Cell::default(),
        }))
    }

    /// Passes every waiting completion to `each`, and returns whether there was any.
    pub(crate) fn poll(&self, mut each: impl FnMut(Completion)) -> bool {
        let poll = self.notifier.device.ops.poll_cq.expect("every provider polls");
        let (mut batch, mut any) = (self.batch.take(), false);
        batch.resize(BATCH, sys::Wc::default());
        loop {
            let room = c_int::try_from(BATCH).expect("a small batch");
            // SAFETY: the queue exists, and there is room for this many completions.
            let count = usize::try_from(unsafe { poll(self.raw, room, batch.as_mut_ptr()) });
            let count = count.unwrap_or(0);
            batch[..count].iter().copied().map(Completion).for_each(&mut each);
            any |= count > 0;
            if count < BATCH {
                self.batch.set(batch);
                return any;
            }
        }
    }

    /// Makes the next completion signal the notifier. Completions that are already queued do not.
    pub(crate) fn arm(&self) -> Result<(), VerbsError> {
        let round = self.notifier.round.get();
        if self.armed_in_round.replace(round) == round {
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
