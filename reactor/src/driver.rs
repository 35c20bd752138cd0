//! The interface between the executor and the outside world, real or simulated.
//!
//! A driver owns its thread's loop. It takes [`Request`]s, completes each exactly once in the
//! executor's table of requests, and gives the executor a turn after every poll for I/O.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use crate::error::{BindError, OpenError};
use crate::{Buf, BufList, BufMut, Instant};

/// The kernel tears a killed process's ring down in the background, so its ports and locks outlive
/// it for a moment. A restart must not mistake them for a live process's, and retries after each of
/// these pauses.
pub(crate) const IN_USE_BACKOFF_MS: [u64; 10] = [1, 4, 15, 40, 100, 200, 400, 800, 1000, 1000];

/// A driver's open socket or disk. It closes once its owners and its requests are all gone.
pub(crate) type Descriptor = Arc<dyn Any + Send + Sync>;

/// Names a request from its submission to its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Token(pub(crate) usize);

/// Where a stream socket listens or connects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// A disk's size, block sizes and cache; see the methods of [`crate::disk::Disk`] with the same names.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub size_bytes: u64,
    pub logical_block_bytes: u32,
    pub physical_block_bytes: u32,
    pub has_write_cache: bool,
}

/// An I/O request to a driver. It owns its buffers, so they outlive a caller that stops waiting.
pub(crate) enum Request {
    Socket(SocketRequest),
    Disk(DiskRequest),
}

/// A request that may wait for a peer for ever, and so can be cancelled. `Recv` receives into
/// `buf[at..]`, and its `fill` asks the driver to wait until the buffer is full.
pub(crate) enum SocketRequest {
    Connect { to: Address },
    Accept { listener: Descriptor },
    Recv { socket: Descriptor, buf: BufMut, at: usize, fill: bool },
    Send { socket: Descriptor, data: BufList },
}

/// A command for one of the driver's disks. It cannot be cancelled.
pub(crate) struct DiskRequest {
    pub(crate) disk: Descriptor,
    pub(crate) command: Command,
}

/// A request of [`crate::disk::Disk`], which has checked that it is aligned, in range and not
/// empty. A transfer completes whole, or fails.
pub enum Command {
    Read { offset: u64, buf: BufMut },
    Write { offset: u64, data: BufList, durable: bool },
    Flush,
    Discard { offset: u64, len: u64 },
}

impl Command {
    /// The outcome of a command that has succeeded.
    pub(crate) fn into_outcome(self) -> Outcome {
        match self {
            Self::Read { buf, .. } => Outcome::Read(buf.freeze()),
            _ => Outcome::Done,
        }
    }
}

/// The result of a [`Request`] that did not fail. `Cancelled` gives back a request that was
/// cancelled before it moved a byte, with its buffers.
pub(crate) enum Outcome {
    Connected { socket: Descriptor, peer: Option<SocketAddr> },
    Received { buf: BufMut, bytes: usize },
    Sent { rest: BufList },
    Cancelled(SocketRequest),
    Read(Buf),
    Done,
}

/// A reactor's source of time, randomness, sockets and disks: Linux, or the simulator.
pub(crate) trait Driver {
    fn now(&self) -> Instant;
    fn random(&self) -> u64;

    /// Staggers the ticks of simulated processes, which share one clock; see [`crate::next_tick`].
    fn tick_offset_ns(&self) -> u64 {
        0
    }

    fn sabotaged(&self, _safeguard: Safeguard) -> bool {
        false
    }
    fn submit(&self, token: Token, request: Request);
    /// Makes a socket request complete soon, possibly as [`Outcome::Cancelled`]. Any other token
    /// is ignored, even one that the driver has never seen.
    fn cancel(&self, token: Token);
    /// Also returns the address that a TCP listener was given.
    fn bind(&self, address: &Address) -> Result<(Descriptor, Option<SocketAddr>), BindError>;
    fn shutdown(&self, socket: &Descriptor, how: std::net::Shutdown);
    /// Whether the peer is known to have closed its side, even if there is data left to read.
    fn has_hung_up(&self, socket: &Descriptor) -> bool;
    /// With `blocking`, this may block the thread until a dead process has released the disk.
    fn open_disk(&self, path: &Path, blocking: bool) -> Result<(Descriptor, Geometry), OpenError>;
    /// The size that an open disk has now.
    fn disk_size(&self, disk: &Descriptor) -> io::Result<u64>;
    /// Wakes the thread and sets the flag whenever `descriptor` signals. Returns a key for
    /// [`Self::unwatch`], unless the driver has no file descriptors.
    fn watch(&self, _descriptor: OwnedFd, _signalled: Rc<Cell<bool>>) -> Option<usize> {
        None
    }
    fn unwatch(&self, _key: usize) {}
    /// Says that this thread will make many requests of a disk, or all the receives of a socket.
    /// Until [`Self::unregister`], the driver may keep it open, and read ahead from a socket.
    fn register(&self, _descriptor: &Descriptor) {}
    fn unregister(&self, _descriptor: &Descriptor) {}
}

pub(crate) fn os_error(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// A protection that a simulation can disable, to prove that its checks would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Safeguard {
    /// Refusing writes from a deposed owner.
    Fence,
    /// Making a write durable before acknowledging it.
    Flush,
    /// Dropping a request that has already taken effect.
    DuplicateCheck,
    /// Verifying checksums.
    CrcCheck,
    /// Waiting in segment recovery for a replica that may have acknowledged writes.
    ReplicaWait,
    /// Telling a damaged append from one that was never acknowledged.
    DamagedTail,
}
