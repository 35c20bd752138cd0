//! Frames through the rings, and waking a peer that sleeps.

use std::cell::Cell;
use std::error::Error;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use cairn_reactor::{BufList, BufMut, FdWatch, Poller, PollerGuard, register_poller};

use super::region::{RING_BYTES, Region};
use crate::Transport;
use crate::channel::ChannelError;
use crate::channel::codec::{self, Header, PREFIX_BYTES_MAX};
use crate::channel::fast_path::{Backend, FastPath, FrameQueues};
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::sync::Wakeup;

pub(super) const DATA: u64 = 1;
pub(super) const ROOM: u64 = 2;
/// The ring is not read while this many received bytes wait to be taken.
const INCOMING_BYTES_MAX: usize = 1 << 20;
/// Each fast path takes 4 MiB. Further connections stay on TCP.
const FAST_PATHS_MAX: usize = 128;

static FAST_PATHS: AtomicUsize = AtomicUsize::new(0);

/// Counts a fast path against `FAST_PATHS_MAX`.
pub(super) struct Permit(());

impl Permit {
    pub(super) fn take() -> io::Result<Self> {
        let taken =
            FAST_PATHS.fetch_update(Relaxed, Relaxed, |n| (n < FAST_PATHS_MAX).then_some(n + 1));
        taken.map(|_| Self(())).map_err(|_| io::ErrorKind::QuotaExceeded.into())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        FAST_PATHS.fetch_sub(1, Relaxed);
    }
}

/// Watches the peer's counters from the reactor, and wakes the fast path when they change.
struct RingPoller {
    region: Region,
    wakeup: Rc<Wakeup>,
    /// The peer's counters as the fast path last read them. `None` if it does not wait for one.
    written_seen: Cell<Option<u64>>,
    read_seen: Cell<Option<u64>>,
    is_armed: Cell<bool>,
}

impl RingPoller {
    fn has_changed(&self) -> bool {
        let theirs = self.region.theirs();
        self.written_seen.get().is_some_and(|seen| theirs.written.0.load(Relaxed) != seen)
            || self.read_seen.get().is_some_and(|seen| theirs.read.0.load(Relaxed) != seen)
    }
}

impl Poller for RingPoller {
    fn poll(&self) {
        if self.is_armed.take() {
            self.region.ours().waits_for.0.store(0, Relaxed);
        }
        if self.has_changed() {
            // One wake-up is enough until the fast path has read the counters again.
            self.written_seen.take();
            self.read_seen.take();
            self.wakeup.wake();
        }
    }

    fn arm(&self) -> bool {
        let waits_for = self.written_seen.get().map_or(0, |_| DATA);
        let waits_for = waits_for | self.read_seen.get().map_or(0, |_| ROOM);
        self.is_armed.set(true);
        self.region.ours().waits_for.0.store(waits_for, Relaxed);
        fence(SeqCst);
        !self.has_changed()
    }
}

/// The shared-memory backend of a fast path.
struct Rings {
    poller: Rc<RingPoller>,
    peer_eventfd: OwnedFd,
    written: u64,
    read: u64,
    /// The peer's count of bytes read, as last loaded. It is loaded only when room runs out.
    freed: u64,
    /// The rest of the body of the first outgoing frame.
    sending: Option<BufList>,
    /// A frame, its body, and how much of that has come.
    receiving: Option<(Header, Frame, BufMut, usize)>,
    _held: (PollerGuard, FdWatch, Permit),
}

pub(super) fn fast_path(
    region: Region,
    own_eventfd: OwnedFd,
    peer_eventfd: OwnedFd,
    permit: Permit,
) -> Rc<FastPath> {
    let wakeup = Rc::new(Wakeup::default());
    let poller = Rc::new(RingPoller {
        region,
        wakeup: wakeup.clone(),
        written_seen: Cell::new(None),
        read_seen: Cell::new(None),
        is_armed: Cell::new(false),
    });
    let rings = Rings {
        _held: (register_poller(poller.clone()), FdWatch::new(own_eventfd), permit),
        poller,
        peer_eventfd,
        written: 0,
        read: 0,
        freed: 0,
        sending: None,
        receiving: None,
    };
    FastPath::new(Transport::SharedMemory, Box::new(rings), wakeup)
}

/// How many bytes `ahead` is past `behind`. More than a ring's length is an error.
fn distance(ahead: u64, behind: u64) -> Result<usize, ChannelError> {
    let bytes = usize::try_from(ahead.wrapping_sub(behind)).ok();
    bytes.filter(|&n| n <= RING_BYTES).ok_or_else(|| ChannelError::bad_frame("overruns its ring"))
}

impl Rings {
    fn room(&mut self, wanted: usize) -> Result<usize, ChannelError> {
        if RING_BYTES - distance(self.written, self.freed)? < wanted {
            self.freed = self.poller.region.theirs().read.0.load(Acquire);
        }
        Ok(RING_BYTES - distance(self.written, self.freed)?)
    }

    fn put(&mut self, bytes: &[u8]) {
        self.poller.region.write(self.written, bytes);
        self.written += bytes.len() as u64;
    }

    /// A frame is released once it is in the ring, since shared memory loses nothing.
    fn send(&mut self, queues: &mut FrameQueues) -> Result<(), ChannelError> {
        while let Some(frame) = queues.outgoing.front_mut() {
            let mut rest = match self.sending.take() {
                Some(rest) => rest,
                None if self.room(PREFIX_BYTES_MAX)? < PREFIX_BYTES_MAX => break,
                None => {
                    frame.lay_out();
                    let mut prefix = [0; PREFIX_BYTES_MAX];
                    let bytes = codec::write_prefix(frame, &mut prefix);
                    self.put(&prefix[..bytes]);
                    frame.body.clone()
                }
            };
            let fitting = self.room(rest.len())?.min(rest.len());
            let mut left = fitting;
            for piece in &rest {
                let part = &piece[..left.min(piece.len())];
                self.put(part);
                left -= part.len();
            }
            if fitting < rest.len() {
                rest.advance(fitting);
                self.sending = Some(rest);
                break;
            }
            queues.outgoing.pop_front();
            queues.released += 1;
        }
        self.poller.read_seen.set((!queues.outgoing.is_empty()).then_some(self.freed));
        Ok(())
    }

    /// A header and its head are always published together.
    fn read_prefix(&mut self, available: usize) -> Result<(Header, Frame), ChannelError> {
        let mut prefix = [0; PREFIX_BYTES_MAX];
        let prefix = &mut prefix[..available.min(PREFIX_BYTES_MAX)];
        self.poller.region.read(self.read, prefix);
        let (header, prefix, _) = Header::split(prefix)?;
        let frame = header.verify(prefix)?;
        self.read += header.prefix_bytes() as u64;
        Ok((header, frame))
    }

    fn receive(&mut self, queues: &mut FrameQueues) -> Result<(), ChannelError> {
        let published = self.poller.region.theirs().written.0.load(Acquire);
        while self.read != published && queues.incoming_bytes < INCOMING_BYTES_MAX {
            let (header, mut frame, mut body, filled) = match self.receiving.take() {
                Some(begun) => begun,
                None => {
                    let (header, frame) = self.read_prefix(distance(published, self.read)?)?;
                    (header, frame, BufMut::new(header.body_bytes()), 0)
                }
            };
            let end = body.len().min(filled + distance(published, self.read)?);
            self.poller.region.read(self.read, &mut body[filled..end]);
            self.read += (end - filled) as u64;
            if end < body.len() {
                self.receiving = Some((header, frame, body, end));
                break;
            }
            header.check_body(&body)?;
            frame.body = body.into();
            queues.deliver(frame);
        }
        let is_behind = self.read != published;
        self.poller.written_seen.set((!is_behind).then_some(published));
        queues.awaited = if is_behind { queues.taken + 1 } else { u64::MAX };
        Ok(())
    }
}

impl Backend for Rings {
    fn advance(&mut self, queues: &mut FrameQueues) -> Result<(), Box<dyn Error>> {
        let (written, read) = (self.written, self.read);
        self.send(queues)?;
        let mut events = 0;
        if self.written != written {
            self.poller.region.ours().written.0.store(self.written, Release);
            events |= DATA;
        }
        self.receive(queues)?;
        let region = &self.poller.region;
        if self.read != read {
            region.ours().read.0.store(self.read, Release);
            events |= ROOM;
        }
        if events != 0 {
            METRICS.copied.shared_memory.inc_by(self.written - written + self.read - read);
            fence(SeqCst);
            let waits_for = &region.theirs().waits_for.0;
            if waits_for.load(Relaxed) & events != 0 && waits_for.swap(0, Relaxed) != 0 {
                let result = rustix::io::write(&self.peer_eventfd, &1u64.to_ne_bytes());
                result.map_err(|cause| format!("cannot wake the peer: {cause}"))?;
            }
        }
        Ok(())
    }
}
