//! The fallback where io_uring is unavailable: epoll for sockets, and threads for disks.

use std::cell::Cell;
use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, io::IoSlice, mem};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use slab::Slab;
use socket2::Socket;

use super::blocking_pool::BlockingPool;
use super::engine::{Completions, Doorbell, Engine, IOV_MAX};
use super::socket;
use crate::driver::SocketRequest::{self, Accept, Connect, Recv, Send};
use crate::driver::{Descriptor, Outcome, Request, Token};

const EVENTS_MAX: usize = 1024;
/// An event's data is a socket's descriptor, this plus a watch's key, or `DOORBELL`.
const FIRST_WATCH: u64 = 1 << 32;
const DOORBELL: u64 = u64::MAX;
/// Watched descriptors and the doorbell are never read, so they are edge-triggered.
const EDGES: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// A request that may have to wait for its socket.
struct SocketOp {
    request: SocketRequest,
    socket: Descriptor,
}

/// Queued in order, so that a send that is cancelled at once is still tried once, as on io_uring.
enum Step {
    Try(Token),
    Cancel(Token),
}

/// The portable back end of one reactor.
pub(super) struct Portable {
    epoll: OwnedFd,
    blocking_pool: BlockingPool,
    /// By token.
    ops: Vec<Option<SocketOp>>,
    /// Each socket is armed for one event at a time, since it may move to another thread.
    waiting: HashMap<RawFd, Vec<Token>>,
    steps: Vec<Step>,
    watches: Slab<(OwnedFd, Rc<Cell<bool>>)>,
    events: Vec<Event>,
}

impl SocketOp {
    fn begin(request: SocketRequest) -> io::Result<Self> {
        let socket = match &request {
            Connect { to } => {
                let (socket, address) = socket::create(to)?;
                socket.set_nonblocking(true)?;
                match socket.connect(&address) {
                    Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                        return Err(error);
                    }
                    _ => Arc::new(socket) as Descriptor,
                }
            }
            Accept { listener } => {
                socket::of(listener).set_nonblocking(true)?;
                listener.clone()
            }
            Recv { socket, .. } | Send { socket, .. } => socket.clone(),
        };
        Ok(Self { request, socket })
    }

    fn interest(&self) -> EventFlags {
        match self.request {
            Accept { .. } | Recv { .. } => EventFlags::IN,
            _ => EventFlags::OUT,
        }
    }

    /// Gives up the request's buffers only if it succeeds.
    fn try_complete(&mut self) -> io::Result<Outcome> {
        let raw = socket::of(&self.socket);
        match &mut self.request {
            Connect { .. } => {
                is_connected(raw).and_then(|()| socket::established(self.socket.clone()))
            }
            Accept { .. } => socket::established(Arc::new(raw.accept()?.0)),
            Recv { buf, at, .. } => {
                let (_, bytes) = rustix::net::recv(raw, &mut buf[*at..], RecvFlags::DONTWAIT)?;
                Ok(Outcome::Received { buf: mem::take(buf), bytes })
            }
            Send { data, .. } => {
                let parts: Vec<_> = data.iter().take(IOV_MAX).map(|it| IoSlice::new(it)).collect();
                let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
                data.advance(raw.send_vectored_with_flags(&parts, flags)?);
                Ok(Outcome::Sent { rest: mem::take(data) })
            }
        }
    }

    /// Whether `error` means only that the socket is not ready.
    fn must_wait(&self, error: &io::Error) -> bool {
        match Errno::from_io_error(error) {
            Some(Errno::CONNABORTED) => matches!(self.request, Accept { .. }),
            code => matches!(code, Some(Errno::AGAIN | Errno::INTR)),
        }
    }
}

fn is_connected(socket: &Socket) -> io::Result<()> {
    match (socket.take_error()?, socket.peer_addr()) {
        (Some(error), _) => Err(error),
        // If the connect has only just failed, the socket is ready, and the next try finds why.
        (None, Err(error)) if error.kind() == io::ErrorKind::NotConnected => {
            Err(Errno::AGAIN.into())
        }
        (None, peer) => peer.and_then(|_| socket.set_nonblocking(false)),
    }
}

impl Portable {
    pub(super) fn new(doorbell: Doorbell) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &doorbell, EventData::new_u64(DOORBELL), EDGES)?;
        Ok(Self {
            blocking_pool: BlockingPool::new(doorbell),
            epoll,
            ops: Vec::new(),
            waiting: HashMap::new(),
            steps: Vec::new(),
            watches: Slab::new(),
            events: Vec::with_capacity(EVENTS_MAX),
        })
    }

    fn attempt(&mut self, token: Token, completions: &mut Completions) {
        let mut op = self.ops[token.0].take().expect("a request in flight");
        match op.try_complete() {
            Err(error) if op.must_wait(&error) => {}
            result => return completions.push((token, result)),
        }
        let raw = socket::of(&op.socket);
        let others = self.waiting.get(&raw.as_raw_fd()).into_iter().flatten();
        let others = others.filter_map(|other| self.ops[other.0].as_ref());
        let flags = others.fold(EventFlags::ONESHOT | op.interest(), |all, it| all | it.interest());
        let data = EventData::new_u64(raw.as_raw_fd().cast_unsigned().into());
        let armed = match epoll::modify(&self.epoll, raw, data, flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, raw, data, flags),
            modified => modified,
        };
        match armed {
            Ok(()) => {
                self.waiting.entry(raw.as_raw_fd()).or_default().push(token);
                self.ops[token.0] = Some(op);
            }
            Err(error) => completions.push((token, Err(error.into()))),
        }
    }

    /// The socket stays armed, which costs one spurious event.
    fn cancel_now(&mut self, token: Token, completions: &mut Completions) {
        let Some(op) = self.ops[token.0].take() else { return };
        if let Some(tokens) = self.waiting.get_mut(&socket::of(&op.socket).as_raw_fd()) {
            tokens.retain(|&other| other != token);
        }
        completions.push((token, Ok(Outcome::Cancelled(op.request))));
    }
}

impl Engine for Portable {
    fn submit(&mut self, token: Token, request: Request) -> io::Result<()> {
        match request {
            Request::Disk(request) => self.blocking_pool.submit(token, request),
            Request::Socket(request) => {
                if self.ops.len() <= token.0 {
                    self.ops.resize_with(token.0 + 1, || None);
                }
                self.ops[token.0] = Some(SocketOp::begin(request)?);
                self.steps.push(Step::Try(token));
            }
        }
        Ok(())
    }

    fn cancel(&mut self, token: Token) {
        if self.ops.get(token.0).is_some_and(Option::is_some) {
            self.steps.push(Step::Cancel(token));
        }
    }

    fn watch(&mut self, descriptor: OwnedFd, signalled: Rc<Cell<bool>>) -> usize {
        let entry = self.watches.vacant_entry();
        let (key, data) = (entry.key(), EventData::new_u64(FIRST_WATCH + entry.key() as u64));
        if let Err(error) = epoll::add(&self.epoll, &descriptor, data, EDGES) {
            tracing::error!(%error, "cannot watch a descriptor, so its signals are missed");
        }
        entry.insert((descriptor, signalled));
        key
    }

    fn unwatch(&mut self, key: usize) {
        // Closing the descriptor is not enough while a duplicate is open.
        let _ = epoll::delete(&self.epoll, self.watches.remove(key).0);
    }

    fn poll(&mut self, max_wait: Option<Duration>, completions: &mut Completions) {
        let mut steps = mem::take(&mut self.steps);
        for step in steps.drain(..) {
            match step {
                Step::Try(token) => self.attempt(token, completions),
                Step::Cancel(token) => self.cancel_now(token, completions),
            }
        }
        self.steps = steps;

        let max_wait = if completions.is_empty() { max_wait } else { Some(Duration::ZERO) };
        let limit = max_wait.map(|it| it.min(Duration::from_secs(86_400)));
        let limit = limit.map(|it| Timespec::try_from(it).expect("a day fits"));
        let mut events = mem::take(&mut self.events);
        let mut wait = |limit: Option<Timespec>| {
            epoll::wait(&self.epoll, spare_capacity(&mut events), limit.as_ref())
        };
        // A signal must not make this poll return nothing, or timeouts would fire before replies.
        let waited = wait(limit).or_else(|_| wait(Some(Timespec::default())));
        assert!(matches!(waited, Ok(_) | Err(Errno::INTR)), "epoll_wait failed: {waited:?}");
        for event in events.drain(..) {
            match { event.data }.u64() {
                DOORBELL => {}
                id @ FIRST_WATCH.. => {
                    self.watches[usize::try_from(id - FIRST_WATCH).expect("a key")].1.set(true);
                }
                fd => {
                    let tokens = self.waiting.remove(&fd.try_into().expect("a descriptor"));
                    tokens.into_iter().flatten().for_each(|it| self.attempt(it, completions));
                }
            }
        }
        self.events = events;
        self.blocking_pool.collect(completions);
    }

    /// Tries the last sends, and waits until the disks have finished.
    fn drain(&mut self) {
        self.poll(Some(Duration::ZERO), &mut Vec::new());
        (self.ops, self.waiting) = Default::default();
        while self.blocking_pool.is_busy() {
            self.poll(None, &mut Vec::new());
        }
    }

    fn report_to(&self, outer: &OwnedFd, _eventfd: &OwnedFd) -> io::Result<()> {
        Ok(epoll::add(outer, &self.epoll, EventData::new_u64(0), EventFlags::IN)?)
    }
}
