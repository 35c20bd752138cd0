//! A request as the kernel sees it: its submission entry, and the memory that the entry points to.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::{io, mem, ptr};

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, FsyncFlags, Timespec};
use io_uring::{Submitter, opcode};
use socket2::{SockAddr, Socket};

use super::engine::IOV_MAX;
use super::registered_buffers::RegisteredBuffers;
use super::retry::Retries;
use super::zero_copy::{REPORT_USAGE, ZeroCopySends};
use super::{file, socket};
use crate::BufList;
use crate::driver::SocketRequest::{self, Accept, Connect, Recv, Send};
use crate::driver::{Command, Descriptor, DiskRequest, Outcome, Request, Token, os_error};

/// Longer transfers are continued like any short one.
const TRANSFER_BYTES_MAX: u32 = 1 << 30;

/// A request in the ring. It is boxed and reused, so that the memory that its entry points to
/// neither moves nor is allocated again.
pub(super) struct InFlightOp {
    request: Option<Request>,
    /// How much of a disk transfer has completed.
    done_bytes: usize,
    retries: Retries,
    /// The registered buffer that holds all of a disk transfer.
    pub(super) buffer_index: Option<u16>,
    /// Its disk's index among the registered files, which the ring sets and releases.
    pub(super) file_index: Option<u32>,
    /// If set, the next entry is a timer, after which the request is retried.
    pause: Option<Timespec>,
    connecting: Option<(Descriptor, SockAddr)>,
    vectors: Vec<libc::iovec>,
    message: libc::msghdr,
    /// The `user_data` of its latest entry.
    pub(super) id: u64,
    pub(super) cancelled: bool,
}

fn socket_fd(descriptor: &Descriptor) -> Fd {
    Fd(socket::of(descriptor).as_raw_fd())
}

fn capped(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX).min(TRANSFER_BYTES_MAX)
}

fn gather(vectors: &mut Vec<libc::iovec>, data: &BufList) {
    vectors.clear();
    vectors.extend(data.iter().take(IOV_MAX).map(|part| libc::iovec {
        iov_base: part.as_ptr().cast_mut().cast(),
        iov_len: part.len(),
    }));
}

impl InFlightOp {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            request: None,
            done_bytes: 0,
            retries: Retries::default(),
            buffer_index: None,
            file_index: None,
            pause: None,
            connecting: None,
            vectors: Vec::new(),
            // SAFETY: a message header of zeros is valid, and empty.
            message: unsafe { mem::zeroed() },
            id: 0,
            cancelled: false,
        })
    }

    pub(super) fn begin(&mut self, request: Request) -> io::Result<()> {
        assert!(self.request.is_none(), "a token was reused while in flight");
        if let Request::Socket(Connect { to }) = &request {
            let (socket, address) = socket::create(to)?;
            self.connecting = Some((Arc::new(socket), address));
        }
        (self.request, self.done_bytes, self.cancelled) = (Some(request), 0, false);
        (self.retries, self.buffer_index) = (Retries::default(), None);
        Ok(())
    }

    /// Makes a disk transfer that has just begun use a registered buffer, if one can hold it.
    ///
    /// # Safety
    ///
    /// As for [`RegisteredBuffers::index_of`].
    pub(super) unsafe fn use_registered_buffer(
        &mut self,
        ring: &Submitter,
        buffers: &mut RegisteredBuffers,
        region: &Range<usize>,
    ) {
        let Some(Request::Disk(request)) = &self.request else { return };
        let memory = match &request.command {
            Command::Read { buf, .. } => Some(&**buf),
            Command::Write { data, .. } if data.iter().len() == 1 => {
                data.iter().next().map(|only| &**only)
            }
            _ => None,
        };
        // SAFETY: the caller vouches for the region.
        self.buffer_index = memory.and_then(|it| unsafe { buffers.index_of(ring, region, it) });
    }

    /// Whether this is a socket request in flight, which might wait for ever.
    pub(super) fn waits_for_peer(&self) -> bool {
        matches!(self.request, Some(Request::Socket(_)))
    }

    /// The entry for what remains. Its pointers and descriptor stay valid until [`Self::finish`].
    pub(super) fn entry(&mut self, token: Token, zero_copy: &mut ZeroCopySends) -> Entry {
        let zero_copy_id = match &self.request {
            Some(Request::Socket(Send { socket, data })) => zero_copy.begin(token, socket, data),
            _ => None,
        };
        self.id = zero_copy_id.unwrap_or(token.0 as u64);
        self.build(zero_copy_id.is_some()).user_data(self.id)
    }

    fn build(&mut self, is_zero_copy: bool) -> Entry {
        if let Some(pause) = &self.pause {
            return opcode::Timeout::new(pause).build();
        }
        match self.request.as_mut().expect("a request in flight") {
            Request::Socket(Connect { .. }) => {
                let (socket, to) = self.connecting.as_ref().expect("a socket to connect");
                opcode::Connect::new(socket_fd(socket), to.as_ptr().cast(), to.len()).build()
            }
            Request::Socket(Accept { listener }) => {
                opcode::Accept::new(socket_fd(listener), ptr::null_mut(), ptr::null_mut())
                    .flags(libc::SOCK_CLOEXEC)
                    .build()
            }
            Request::Socket(Recv { socket, buf, at, fill }) => {
                let room = &mut buf[*at..];
                opcode::Recv::new(socket_fd(socket), room.as_mut_ptr(), capped(room.len()))
                    .flags(if *fill { libc::MSG_WAITALL } else { 0 })
                    .build()
            }
            Request::Socket(Send { socket, data }) => {
                if let ([only], false) = (data.iter().as_slice(), is_zero_copy) {
                    return opcode::Send::new(socket_fd(socket), only.as_ptr(), capped(only.len()))
                        .flags(libc::MSG_NOSIGNAL)
                        .build();
                }
                gather(&mut self.vectors, data);
                self.message.msg_iov = self.vectors.as_mut_ptr();
                self.message.msg_iovlen = self.vectors.len();
                let (fd, message) = (socket_fd(socket), &raw const self.message);
                let flags = libc::MSG_NOSIGNAL.cast_unsigned();
                if is_zero_copy {
                    opcode::SendMsgZc::new(fd, message).flags(flags).ioprio(REPORT_USAGE).build()
                } else {
                    opcode::SendMsg::new(fd, message).flags(flags).build()
                }
            }
            Request::Disk(request) => {
                let (disk, flags) = match self.file_index {
                    Some(index) => (index.cast_signed(), Flags::FIXED_FILE),
                    None => (file::of(&request.disk).as_raw_fd(), Flags::empty()),
                };
                let (command, vectors) = (&mut request.command, &mut self.vectors);
                disk_entry(Fd(disk), command, self.done_bytes, self.buffer_index, vectors)
                    .flags(flags)
            }
        }
    }

    /// Takes the result of the last entry. `None` means that another entry must be submitted.
    ///
    /// # Safety
    ///
    /// `status` must be the kernel's completion of that entry.
    pub(super) unsafe fn finish(&mut self, status: i32) -> Option<io::Result<Outcome>> {
        if self.pause.take().is_some() {
            return None;
        }
        match self.request.take().expect("a completion without a request") {
            Request::Disk(request) => self.finish_disk(request, status),
            // SAFETY: the caller guarantees the status.
            Request::Socket(request) => unsafe { self.finish_socket(request, status) },
        }
    }

    fn finish_disk(
        &mut self,
        mut request: DiskRequest,
        status: i32,
    ) -> Option<io::Result<Outcome>> {
        if let Ok(bytes) = usize::try_from(status) {
            self.done_bytes += bytes;
            let is_short = match &mut request.command {
                Command::Read { buf, .. } => self.done_bytes < buf.len(),
                Command::Write { data, .. } => {
                    data.advance(bytes);
                    !data.is_empty()
                }
                _ => false,
            };
            if !is_short {
                return Some(Ok(request.command.into_outcome()));
            } else if bytes == 0 {
                return Some(Err(io::Error::other("the disk has shrunk since it was opened")));
            }
        } else if let Some(pause) = self.retries.next_backoff(&request, -status) {
            self.pause = Some(pause.into());
        } else if status == -libc::EOPNOTSUPP && matches!(request.command, Command::Discard { .. })
        {
            return Some(Ok(Outcome::Done));
        } else {
            return Some(Err(os_error(-status)));
        }
        self.request = Some(Request::Disk(request));
        None
    }

    /// # Safety
    ///
    /// As for [`Self::finish`].
    unsafe fn finish_socket(
        &mut self,
        request: SocketRequest,
        status: i32,
    ) -> Option<io::Result<Outcome>> {
        let is_accept = matches!(request, Accept { .. });
        let transient = status == -libc::EINTR || (is_accept && status == -libc::ECONNABORTED);
        if transient && !self.cancelled {
            self.request = Some(Request::Socket(request));
            return None;
        }
        let connecting = self.connecting.take();
        if self.cancelled && (transient || status == -libc::ECANCELED) {
            return Some(Ok(Outcome::Cancelled(request)));
        }
        let Ok(bytes) = usize::try_from(status) else { return Some(Err(os_error(-status))) };
        Some(match request {
            Connect { .. } => socket::established(connecting.expect("a socket").0),
            // SAFETY: an accept completes with a new descriptor, which nothing else owns.
            Accept { .. } => socket::established(Arc::new(unsafe { Socket::from_raw_fd(status) })),
            Recv { buf, .. } => Ok(Outcome::Received { buf, bytes }),
            Send { mut data, .. } => {
                data.advance(bytes);
                Ok(Outcome::Sent { rest: data })
            }
        })
    }
}

/// The entry for what follows the first `done` bytes. A write's entry points into `vectors`.
fn disk_entry(
    disk: Fd,
    command: &mut Command,
    done: usize,
    buffer_index: Option<u16>,
    vectors: &mut Vec<libc::iovec>,
) -> Entry {
    match command {
        Command::Read { offset, buf } => {
            let room = &mut buf[done..];
            let (start, len, offset) =
                (room.as_mut_ptr(), capped(room.len()), *offset + done as u64);
            match buffer_index {
                Some(index) => {
                    opcode::ReadFixed::new(disk, start, len, index).offset(offset).build()
                }
                None => opcode::Read::new(disk, start, len).offset(offset).build(),
            }
        }
        Command::Write { offset, data, durable } => {
            gather(vectors, data);
            let (address, bytes) = (vectors.first().map(|v| v.iov_base), data.len());
            tracing::trace!(target: "buffers", ?address, bytes, "writing to a disk");
            let (offset, flags) =
                (*offset + done as u64, if *durable { libc::RWF_DSYNC } else { 0 });
            match (buffer_index, data.iter().as_slice()) {
                (Some(index), [only]) => {
                    opcode::WriteFixed::new(disk, only.as_ptr(), capped(only.len()), index)
                        .offset(offset)
                        .rw_flags(flags)
                        .build()
                }
                _ => opcode::Writev::new(disk, vectors.as_ptr(), capped(vectors.len()))
                    .offset(offset)
                    .rw_flags(flags)
                    .build(),
            }
        }
        Command::Flush => opcode::Fsync::new(disk).flags(FsyncFlags::DATASYNC).build(),
        // Only a regular file's discard comes here.
        Command::Discard { offset, len } => opcode::Fallocate::new(disk, *len)
            .offset(*offset)
            .mode(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE)
            .build(),
    }
}
