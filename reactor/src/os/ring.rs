//! The io_uring itself. A request's memory is released only by its completion.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use super::engine::{Completions, Doorbell, Engine};
use super::in_flight::InFlightOp;
use super::multishot::{self, MultishotReceives};
use super::registered_buffers::RegisteredBuffers;
use super::registered_files::RegisteredFiles;
use super::watches::{self, Watches};
use super::zero_copy::{self, ZeroCopySends};
use super::{blocking_pool::BlockingPool, file};
use crate::driver::{Command, Descriptor, DiskRequest, Request, Token};
use crate::{StartError, buf};

// Rings count against locked memory; these take 40 KiB. Neither limits what may be in flight.
const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 1024;

const DOORBELL: u64 = u64::MAX;
const CANCELLATION: u64 = u64::MAX - 1;

/// The io_uring back end of one reactor.
pub(super) struct Ring {
    ring: IoUring,
    doorbell: Doorbell,
    /// Whether the kernel raises a flag when it has completions to post.
    has_taskrun_flag: bool,
    /// By token.
    ops: Vec<Option<Box<InFlightOp>>>,
    in_flight: usize,
    /// Entries not yet in the submission queue, in order.
    backlog: VecDeque<squeue::Entry>,
    watches: Watches,
    zero_copy: ZeroCopySends,
    multishot: MultishotReceives,
    files: RegisteredFiles,
    buffers: RegisteredBuffers,
    /// For discards on block devices, which io_uring has only since Linux 6.12.
    blocking_pool: BlockingPool,
}

/// The best ring that the kernel offers, and whether it has `IORING_SETUP_TASKRUN_FLAG`.
fn create() -> io::Result<(IoUring, bool)> {
    let build = |cooperative: bool, deferred: bool| {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(COMPLETION_ENTRIES);
        if cooperative {
            builder.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all();
        }
        if deferred {
            builder.setup_single_issuer().setup_defer_taskrun();
        }
        builder.build(SUBMISSION_ENTRIES).map(|ring| (ring, cooperative))
    };
    let unknown_flag = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
    build(true, true)
        .or_else(|error| if unknown_flag(&error) { build(true, false) } else { Err(error) })
        .or_else(|error| if unknown_flag(&error) { build(false, false) } else { Err(error) })
}

impl Ring {
    pub(super) fn new(doorbell: Doorbell) -> Result<Self, StartError> {
        let (ring, has_taskrun_flag) = create().map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => StartError::Forbidden(error),
            Some(libc::EINVAL) => StartError::KernelTooOld,
            _ => StartError::Resources(error),
        })?;
        // Multishot polls have no feature bit, but came in the same release as this one.
        if !ring.params().is_feature_resource_tagging() {
            return Err(StartError::KernelTooOld);
        }
        Ok(Self {
            // Before Linux 7.0, one could miss a reset that arrived together with data.
            multishot: MultishotReceives::new(linux_major_version() >= Some(7)),
            files: RegisteredFiles::default(),
            // Until 6.7, NVMe could fail a transfer from within one. This feature is of Linux 6.12.
            buffers: RegisteredBuffers::new(ring.params().is_feature_min_timeout()),
            ring,
            has_taskrun_flag,
            ops: Vec::new(),
            in_flight: 0,
            backlog: [watch(&doorbell)].into(),
            watches: Watches::default(),
            zero_copy: ZeroCopySends::if_memory_is_unlimited(),
            blocking_pool: BlockingPool::new(doorbell.clone()),
            doorbell,
        })
    }

    /// Gives a request an entry of its own.
    fn start(&mut self, token: Token, request: Request) -> io::Result<()> {
        if self.ops.len() <= token.0 {
            self.ops.resize_with(token.0 + 1, || None);
        }
        let op = self.ops[token.0].get_or_insert_with(InFlightOp::new);
        let file_index = match &request {
            Request::Disk(request) => self.files.acquire(&request.disk),
            Request::Socket(_) => None,
        };
        op.begin(request)?;
        op.file_index = file_index;
        // A file in memory is copied, and pins no pages.
        if !file_index.is_some_and(|index| self.files.is_in_memory(index))
            && let Some(region) = buf::pinned_region()
        {
            // SAFETY: the process has one pinned region, which keeps its pages for ever.
            unsafe { op.use_registered_buffer(&self.ring.submitter(), &mut self.buffers, &region) };
        }
        self.in_flight += 1;
        self.backlog.push_back(op.entry(token, &mut self.zero_copy));
        Ok(())
    }

    fn deliver_multishot(&mut self, completions: &mut Completions) {
        while let Some((token, request)) = self.multishot.deliver(completions) {
            self.start(token, Request::Socket(request)).expect("only a connect fails early");
        }
    }

    fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.multishot.is_busy()
    }

    fn has_unposted(&mut self) -> bool {
        let queue = self.ring.submission();
        queue.taskrun() || queue.cq_overflow()
    }

    fn fill_submission_queue(&mut self) {
        let mut queue = self.ring.submission();
        // SAFETY: an entry points only into its boxed `InFlightOp` and that op's buffers, which are
        // left alone until it completes. Dropping the ring waits for that, or leaks them.
        while self.backlog.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            self.backlog.pop_front();
        }
    }

    fn enter(&mut self, max_wait: Option<Duration>) {
        let queued = u32::try_from(self.ring.submission().len()).expect("a small queue");
        let result = match max_wait {
            None => self.ring.submit_and_wait(1),
            Some(Duration::ZERO) => {
                if queued == 0 && self.has_taskrun_flag && !self.has_unposted() {
                    return;
                }
                let flags = EnterFlags::GETEVENTS.bits();
                // SAFETY: no argument is passed, and the queued entries are valid.
                unsafe { self.ring.submitter().enter::<libc::sigset_t>(queued, 0, flags, None) }
            }
            Some(max_wait) => {
                let limit = Timespec::from(max_wait.min(Duration::from_secs(86_400)));
                self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&limit))
            }
        };
        if let Err(error) = result {
            // After any of these, what was not submitted stays queued for the next turn.
            let transient = [libc::ETIME, libc::EINTR, libc::EBUSY, libc::EAGAIN, libc::ENOMEM];
            let code = error.raw_os_error().unwrap_or_default();
            assert!(transient.contains(&code), "io_uring_enter failed: {error}");
        }
    }

    fn reap(&mut self, completions: &mut Completions) -> usize {
        let (ring, _, queue) = self.ring.split();
        let reaped = queue.len();
        for completion in queue {
            let result = match completion.user_data() {
                CANCELLATION => None,
                DOORBELL => {
                    let has_ended = !cqueue::more(completion.flags());
                    self.backlog.extend(has_ended.then(|| watch(&self.doorbell)));
                    None
                }
                watches::FIRST_ID.. => {
                    self.backlog.extend(self.watches.complete(&completion));
                    None
                }
                id @ zero_copy::FIRST_ID.. => {
                    self.zero_copy.complete(id, completion.result(), completion.flags())
                }
                multishot::FIRST_ID.. => {
                    // SAFETY: the queue yields each of the kernel's completions once.
                    unsafe { self.multishot.complete(&completion, &mut self.backlog) };
                    None
                }
                id => Some((Token(usize::try_from(id).expect("a token")), completion.result())),
            };
            let Some((token, status)) = result else { continue };
            let op = self.ops[token.0].as_mut().expect("a request in flight");
            // SAFETY: this is the completion of the op's only outstanding entry.
            match unsafe { op.finish(status) } {
                Some(result) => {
                    self.in_flight -= 1;
                    if let Some(index) = op.file_index.take() {
                        self.files.release(&ring, index);
                    }
                    completions.push((token, result));
                }
                None => self.backlog.push_back(op.entry(token, &mut self.zero_copy)),
            }
        }
        reaped
    }
}

impl Engine for Ring {
    fn submit(&mut self, token: Token, request: Request) -> io::Result<()> {
        let request = match request {
            Request::Disk(request) if is_device_discard(&request) => {
                self.blocking_pool.submit(token, request);
                return Ok(());
            }
            Request::Socket(request) => {
                let ring = self.ring.submitter();
                match self.multishot.submit(&ring, token, request, &mut self.backlog) {
                    Some(request) => Request::Socket(request),
                    None => return Ok(()),
                }
            }
            request => request,
        };
        self.start(token, request)
    }

    /// Entries are submitted in order, so this cannot hit a later user of the token.
    fn cancel(&mut self, token: Token) {
        self.multishot.cancel(token);
        if let Some(Some(op)) = self.ops.get_mut(token.0)
            && op.waits_for_peer()
            && !mem::replace(&mut op.cancelled, true)
        {
            let entry = opcode::AsyncCancel::new(op.id).build();
            self.backlog.push_back(entry.user_data(CANCELLATION));
        }
    }

    fn watch(&mut self, descriptor: OwnedFd, signalled: Rc<Cell<bool>>) -> usize {
        let (key, entry) = self.watches.add(descriptor, signalled);
        self.backlog.push_back(entry);
        key
    }

    fn unwatch(&mut self, key: usize) {
        if let Some(id) = self.watches.remove(key) {
            self.backlog.push_back(opcode::AsyncCancel::new(id).build().user_data(CANCELLATION));
        }
    }

    fn register(&mut self, descriptor: &Descriptor) {
        if descriptor.is::<File>() {
            self.files.register(&self.ring.submitter(), descriptor);
        } else {
            self.multishot.register(descriptor);
        }
    }

    fn unregister(&mut self, descriptor: &Descriptor) {
        if descriptor.is::<File>() {
            self.files.unregister(&self.ring.submitter(), descriptor);
        } else {
            self.multishot.unregister(descriptor, &mut self.backlog);
        }
    }

    fn note_shutdown(&mut self, socket: &Descriptor) {
        self.multishot.note_shutdown(socket, &mut self.backlog);
    }

    fn poll(&mut self, mut max_wait: Option<Duration>, completions: &mut Completions) {
        self.deliver_multishot(completions);
        loop {
            self.fill_submission_queue();
            if !self.backlog.is_empty() || !completions.is_empty() {
                max_wait = Some(Duration::ZERO);
            }
            self.enter(max_wait);
            let reaped = self.reap(completions);
            self.deliver_multishot(completions);
            if self.blocking_pool.is_busy() {
                self.blocking_pool.collect(completions);
            }
            // A kernel that posts deferred completions in batches flags the remainder, which must
            // be seen before any timer expires.
            let unposted = reaped > 0 && self.has_unposted();
            if self.backlog.is_empty() && !(unposted && self.is_busy()) {
                return;
            }
            max_wait = Some(Duration::ZERO);
        }
    }

    fn drain(&mut self) {
        (0..self.ops.len()).for_each(|index| self.cancel(Token(index)));
        self.multishot.unregister_all(&mut self.backlog);
        while self.is_busy() || self.blocking_pool.is_busy() {
            self.poll(None, &mut Vec::new());
        }
        self.files.clear(&self.ring.submitter());
    }

    /// The ring's own descriptor would not do: a deferred completion wakes only the eventfd.
    fn report_to(&self, _epoll: &OwnedFd, eventfd: &OwnedFd) -> io::Result<()> {
        self.ring.submitter().register_eventfd(eventfd.as_raw_fd())
    }
}

fn linux_major_version() -> Option<u32> {
    rustix::system::uname().release().to_str().ok()?.split('.').next()?.parse().ok()
}

fn is_device_discard(request: &DiskRequest) -> bool {
    matches!(request.command, Command::Discard { .. }) && file::is_device(file::of(&request.disk))
}

fn watch(doorbell: &Doorbell) -> squeue::Entry {
    watches::edges_of(doorbell).user_data(DOORBELL)
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Only a failed drain leaves requests, and the kernel may still write to their buffers.
        if self.in_flight > 0 {
            mem::forget(mem::take(&mut self.ops));
        }
    }
}

#[cfg(test)]
mod multishot_tests;
#[cfg(test)]
mod registered_tests;
#[cfg(test)]
mod tests;
