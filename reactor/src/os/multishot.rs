//! Multishot receives: one entry serves all the receives of a socket whose messages are small.
//!
//! That saves each receive an attempt that finds nothing, and the arming of a poll. It costs a copy
//! out of a provided buffer, so large receives stay ordinary ones. A socket never has both kinds in
//! the kernel at once, and an ordinary one starts only when every earlier byte has been handed on.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::types::Fd;
use io_uring::{Submitter, cqueue, opcode, squeue};
use slab::Slab;

use super::engine::Completions;
use super::provided_buffers::{BUFFER_BYTES, Filled, GROUP, ProvidedBuffers};
use super::socket;
use crate::driver::{Descriptor, Outcome, SocketRequest, Token, os_error};

/// A receive's entry carries this plus its key, which no token reaches.
pub(super) const FIRST_ID: u64 = 1 << 60;
/// Added to that for the entry that cancels it.
const CANCELLATION: u64 = 1 << 59;
/// A socket goes multishot after this many small receives in a row, which save about as much as
/// one large message then loses.
pub(super) const SMALL_RECEIVES_MIN: u32 = 64;

type Backlog = VecDeque<squeue::Entry>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Armed,
    Cancelling,
}

struct Receiver {
    /// Keeps the descriptor's number from being reused.
    socket: Descriptor,
    is_registered: bool,
    is_shut_down: bool,
    state: State,
    small_receives: u32,
    filled: VecDeque<Filled>,
    /// The error that follows those bytes. The socket reports it only once.
    error: Option<i32>,
    waiting: Option<(Token, SocketRequest)>,
}

/// The registered sockets of one ring, and the receives that wait for their multishot entries.
#[derive(Default)]
pub(super) struct MultishotReceives {
    /// A refusal by the kernel clears this for good.
    pub(super) is_allowed: bool,
    /// Made when first needed. They bound what all the sockets together read ahead.
    buffers: Option<ProvidedBuffers>,
    receivers: Slab<Receiver>,
    keys: BTreeMap<RawFd, usize>,
    /// The key of the receiver at which a request waits, by token.
    waiting_at: Vec<Option<usize>>,
    /// The receivers whose waiting request may be able to go on.
    changed: Vec<usize>,
    cancelled: Completions,
    in_kernel: usize,
}

impl MultishotReceives {
    pub(super) fn new(is_allowed: bool) -> Self {
        let mut receives = Self::default();
        receives.is_allowed = is_allowed;
        receives
    }

    /// Whether the kernel has an entry that may still fill a buffer.
    pub(super) fn is_busy(&self) -> bool {
        self.in_kernel > 0
    }

    pub(super) fn register(&mut self, socket: &Descriptor) {
        let key = self.receivers.insert(Receiver {
            socket: socket.clone(),
            is_registered: true,
            is_shut_down: false,
            state: State::Idle,
            small_receives: 0,
            filled: VecDeque::new(),
            error: None,
            waiting: None,
        });
        assert!(self.keys.insert(fd_of(socket), key).is_none(), "a socket has two readers");
    }

    /// Drops what was read ahead, and lets go of the socket as soon as the kernel has.
    pub(super) fn unregister(&mut self, socket: &Descriptor, backlog: &mut Backlog) {
        if let Some(key) = self.keys.remove(&fd_of(socket)) {
            self.retire(key, backlog);
        }
    }

    pub(super) fn unregister_all(&mut self, backlog: &mut Backlog) {
        mem::take(&mut self.keys).into_values().for_each(|key| self.retire(key, backlog));
    }

    /// A multishot entry may miss a local shutdown that comes together with data.
    pub(super) fn note_shutdown(&mut self, socket: &Descriptor, backlog: &mut Backlog) {
        if let Some(&key) = self.keys.get(&fd_of(socket)) {
            self.receivers[key].is_shut_down = true;
            self.receivers[key].stop(key, backlog);
        }
    }

    /// Takes a receive, or gives the request back if it needs an entry of its own.
    pub(super) fn submit(
        &mut self,
        ring: &Submitter,
        token: Token,
        request: SocketRequest,
        backlog: &mut Backlog,
    ) -> Option<SocketRequest> {
        let SocketRequest::Recv { socket, buf, fill, .. } = &request else { return Some(request) };
        let Some(&key) = self.keys.get(&fd_of(socket)) else { return Some(request) };
        // A reader's window follows the size of what arrives.
        let is_small = !fill && buf.len() <= BUFFER_BYTES;
        let receiver = &mut self.receivers[key];
        receiver.small_receives =
            if is_small { receiver.small_receives.saturating_add(1) } else { 0 };
        if !is_small {
            receiver.stop(key, backlog);
        }
        if receiver.has_outcome() {
            self.changed.push(key);
        } else if receiver.state == State::Idle && !self.try_arm(ring, key, backlog) {
            return Some(request);
        }
        let earlier = self.receivers[key].waiting.replace((token, request));
        assert!(earlier.is_none(), "a socket has two receives");
        if self.waiting_at.len() <= token.0 {
            self.waiting_at.resize(token.0 + 1, None);
        }
        self.waiting_at[token.0] = Some(key);
        None
    }

    /// Ends the request if it waits here. The socket goes on receiving, so no byte is lost.
    pub(super) fn cancel(&mut self, token: Token) {
        if let Some(key) = self.waiting_at.get_mut(token.0).and_then(Option::take) {
            let (_, request) = self.receivers[key].waiting.take().expect("a waiting request");
            self.cancelled.push((token, Ok(Outcome::Cancelled(request))));
        }
    }

    /// # Safety
    ///
    /// `completion` must be the kernel's, for an entry of this module, and be passed only once.
    pub(super) unsafe fn complete(&mut self, completion: &cqueue::Entry, backlog: &mut Backlog) {
        let (id, status) = (completion.user_data() - FIRST_ID, completion.result());
        let key = usize::try_from(id & !CANCELLATION).expect("a key");
        if id & CANCELLATION != 0 {
            // A cancellation misses a receive that the kernel is just running.
            if status < 0 && self.receivers.get(key).is_some_and(|it| it.state == State::Cancelling)
            {
                backlog.push_back(cancellation(key));
            }
            return;
        }
        let receiver = &mut self.receivers[key];
        if let Some(buffer) = cqueue::buffer_select(completion.flags()) {
            // SAFETY: the caller guarantees the completion.
            let filled = unsafe { Filled::new(buffer, usize::try_from(status).unwrap_or(0)) };
            if receiver.is_registered && !filled.is_empty() {
                receiver.filled.push_back(filled);
            } else {
                self.buffers.as_mut().expect("provided buffers").recycle(filled);
            }
        }
        self.changed.push(key);
        if cqueue::more(completion.flags()) {
            return;
        }
        (receiver.state, receiver.small_receives) = (State::Idle, 0);
        self.in_kernel -= 1;
        match -status {
            // An ordinary receive takes over, and sees the end of the stream for itself.
            ..=0 | libc::ENOBUFS | libc::ECANCELED | libc::ENOMEM | libc::EINTR | libc::EAGAIN => {}
            libc::EINVAL | libc::EOPNOTSUPP => self.is_allowed = false,
            code => receiver.error = Some(code),
        }
        if !receiver.is_registered {
            self.receivers.remove(key);
        }
    }

    /// Completes the requests that can be, until it meets one that now needs an entry of its own.
    pub(super) fn deliver(
        &mut self,
        completions: &mut Completions,
    ) -> Option<(Token, SocketRequest)> {
        completions.append(&mut self.cancelled);
        while let Some(key) = self.changed.pop() {
            let Some(receiver) = self.receivers.get_mut(key) else { continue };
            let can_go_on = receiver.has_outcome() || receiver.state == State::Idle;
            let Some((token, request)) = receiver.waiting.take_if(|_| can_go_on) else { continue };
            self.waiting_at[token.0] = None;
            if !receiver.filled.is_empty() {
                let SocketRequest::Recv { mut buf, at, .. } = request else {
                    unreachable!("only receives wait")
                };
                let buffers = self.buffers.as_mut().expect("provided buffers");
                let bytes = receiver.read(buffers, &mut buf[at..]);
                completions.push((token, Ok(Outcome::Received { buf, bytes })));
            } else if let Some(code) = receiver.error.take() {
                completions.push((token, Err(os_error(code))));
            } else {
                return Some((token, request));
            }
        }
        None
    }

    fn try_arm(&mut self, ring: &Submitter, key: usize, backlog: &mut Backlog) -> bool {
        let receiver = &mut self.receivers[key];
        if !self.is_allowed || receiver.is_shut_down || receiver.small_receives < SMALL_RECEIVES_MIN
        {
            return false;
        }
        if self.buffers.is_none() {
            match ProvidedBuffers::register(ring) {
                Ok(buffers) => self.buffers = Some(buffers),
                Err(error) => {
                    tracing::info!(%error, "io_uring gives this thread no multishot receives");
                    self.is_allowed = false;
                    return false;
                }
            }
        }
        let entry = opcode::RecvMulti::new(Fd(fd_of(&receiver.socket)), GROUP).build();
        backlog.push_back(entry.user_data(FIRST_ID + key as u64));
        receiver.state = State::Armed;
        self.in_kernel += 1;
        true
    }

    fn retire(&mut self, key: usize, backlog: &mut Backlog) {
        if let Some((token, _)) = self.receivers[key].waiting {
            self.cancel(token);
        }
        let receiver = &mut self.receivers[key];
        receiver.is_registered = false;
        receiver.stop(key, backlog);
        for filled in receiver.filled.drain(..) {
            self.buffers.as_mut().expect("provided buffers").recycle(filled);
        }
        if receiver.state == State::Idle {
            self.receivers.remove(key);
        }
    }
}

impl Receiver {
    fn has_outcome(&self) -> bool {
        !self.filled.is_empty() || self.error.is_some()
    }

    fn stop(&mut self, key: usize, backlog: &mut Backlog) {
        if self.state == State::Armed {
            self.state = State::Cancelling;
            backlog.push_back(cancellation(key));
        }
    }

    fn read(&mut self, buffers: &mut ProvidedBuffers, into: &mut [u8]) -> usize {
        let mut bytes = 0;
        while let Some(mut filled) = self.filled.pop_front() {
            bytes += buffers.read(&mut filled, &mut into[bytes..]);
            if !filled.is_empty() {
                self.filled.push_front(filled);
                break;
            }
            buffers.recycle(filled);
        }
        bytes
    }
}

fn fd_of(socket: &Descriptor) -> RawFd {
    socket::of(socket).as_raw_fd()
}

/// Entries are submitted in order, so this cannot hit a later receive with the same key.
fn cancellation(key: usize) -> squeue::Entry {
    let id = FIRST_ID + key as u64;
    opcode::AsyncCancel::new(id).build().user_data(id + CANCELLATION)
}

impl Drop for MultishotReceives {
    fn drop(&mut self) {
        // Only a failed drain leaves entries, and the kernel may still write to the buffers.
        if self.is_busy() {
            mem::forget(self.buffers.take());
        }
    }
}
