//! Reading frames: many small ones for each receive, and large payloads without a copy.

use std::{io, mem};

use super::{DetachedStream, Interrupt, Stream, submit};
use crate::driver::{Outcome, SocketRequest};
use crate::executor::{Op, Registration};
use crate::{Buf, BufMut};

/// Holds a header and one block, and is all that an idle connection costs.
const WINDOW_BYTES_MIN: usize = 8 << 10;
const WINDOW_BYTES_MAX: usize = 256 << 10;
/// Below this, a copy is cheaper than a direct receive, which cannot read the next frames too.
const DIRECT_BYTES_MIN: usize = 32 << 10;
/// The window halves after this many receives in a row that left most of it unused.
const SPARSE_RECEIVES_MAX: u32 = 16;

/// The buffered receiving side of a [`Stream`].
///
/// A stream that ends too early is an [`io::ErrorKind::UnexpectedEof`]. The futures of `peek`,
/// `read_array` and `at_end` may be dropped without losing a byte, though the next read then waits
/// for the receive that they began. Dropping any other leaves the position in the stream unknown.
pub struct Reader {
    stream: Stream,
    /// Moved into `receiving` while a receive is in flight.
    buf: BufMut,
    start: usize,
    end: usize,
    receiving: Option<Op>,
    registration: Option<Registration>,
    interrupt: Option<Interrupt>,
    window_bytes: usize,
    window_max_bytes: usize,
    sparse_receives: u32,
}

impl Reader {
    /// Reads from `stream`, which it keeps open. Nothing else may receive from it.
    pub fn new(stream: &Stream) -> Self {
        Self::resume(stream, &[])
    }

    /// A reader that yields `unread` first: the inverse of [`Self::detach`].
    pub fn resume(stream: &Stream, unread: &[u8]) -> Self {
        Self {
            stream: stream.clone(),
            buf: BufMut::copy_from(unread),
            start: 0,
            end: unread.len(),
            receiving: None,
            registration: None,
            interrupt: None,
            window_bytes: WINDOW_BYTES_MIN,
            window_max_bytes: WINDOW_BYTES_MAX,
            sparse_receives: 0,
        }
    }

    /// Limits read-ahead, and so the reader's memory, to `bytes`, but not below the minimum window.
    pub fn limit_window(&mut self, bytes: usize) {
        self.window_max_bytes = bytes.clamp(WINDOW_BYTES_MIN, WINDOW_BYTES_MAX);
    }

    /// Gives up [`Self::detach`], so that the driver may receive between reads. That makes small
    /// messages cheaper.
    pub fn stay_on_thread(&mut self) {
        // Only TCP tells a multishot receive that the end of the stream follows the last bytes.
        if self.registration.is_none() && self.stream.peer.is_some() {
            self.registration = Some(Registration::new(self.stream.socket.clone()));
        }
    }

    /// Once `interrupt` is raised, a read that needs more than is buffered fails as
    /// [`io::ErrorKind::Interrupted`]. Except for [`Self::skip`], it then has consumed nothing.
    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.interrupt = interrupt;
    }

    /// The stream and the bytes read ahead, for another thread. Panics if a read was abandoned.
    pub fn detach(self) -> (DetachedStream, Buf) {
        assert!(self.receiving.is_none(), "a reader was detached in the middle of a read");
        assert!(self.registration.is_none(), "a reader that stays on its thread was detached");
        let unread = Buf::copy_from(self.buffered());
        (self.stream.detach(), unread)
    }

    /// The stream, for sending.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The bytes that can be read without waiting.
    pub fn buffered(&self) -> &[u8] {
        self.buf.get(self.start..self.end).unwrap_or_default()
    }

    /// Drops `len` of the [`Self::buffered`] bytes.
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.buffered().len(), "consumed more than was buffered");
        self.start += len;
    }

    /// Waits for another byte, or for the end of the stream, and says whether it was the end.
    pub async fn at_end(&mut self) -> io::Result<bool> {
        Ok(!self.fill(1).await?)
    }

    /// The next `len` bytes, left unread. The caller bounds `len`.
    pub async fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        if self.buffered().len() < len && !self.fill(len).await? {
            return Err(ended_early());
        }
        Ok(&self.buffered()[..len])
    }

    /// The next `N` bytes.
    pub async fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.peek(N).await?);
        self.consume(N);
        Ok(array)
    }

    /// The next `len` bytes in an aligned buffer of their own. The caller bounds `len`.
    pub async fn read_buf(&mut self, len: usize) -> io::Result<Buf> {
        self.read_into(BufMut::for_overwrite(len), 0).await.map(BufMut::freeze)
    }

    /// Fills `buf[at..]` with the next bytes.
    pub async fn read_into(&mut self, mut buf: BufMut, mut at: usize) -> io::Result<BufMut> {
        let first = at;
        loop {
            let ready = self.buffered().len().min(buf.len() - at);
            buf[at..at + ready].copy_from_slice(&self.buffered()[..ready]);
            self.consume(ready);
            at += ready;
            if at == buf.len() {
                return Ok(buf);
            }
            if buf.len() - at >= DIRECT_BYTES_MIN && self.receiving.is_none() {
                break;
            }
            if let Err(error) = self.peek(1).await {
                (self.buf, self.start, self.end) = (buf, first, at);
                return Err(error);
            }
        }
        // Large payloads come in runs, and whatever is read ahead of the next must be copied.
        self.window_bytes = (self.window_bytes / 2).max(WINDOW_BYTES_MIN);
        // Some kernels do not report how much a cancelled `MSG_WAITALL` receive had taken.
        let fill = self.interrupt.is_none();
        while at < buf.len() {
            if self.is_interrupted() {
                (self.buf, self.start, self.end) = (buf, first, at);
                return Err(io::ErrorKind::Interrupted.into());
            }
            let bytes;
            let mut op = self.start_recv(buf, at, fill);
            (buf, bytes) = receive(&mut op, self.interrupt.as_ref()).await?;
            if bytes == Some(0) {
                return Err(ended_early());
            }
            at += bytes.unwrap_or(0);
        }
        Ok(buf)
    }

    /// Discards the next `len` bytes, in bounded memory.
    pub async fn skip(&mut self, mut len: usize) -> io::Result<()> {
        while len > 0 {
            self.peek(1).await?;
            let ready = self.buffered().len().min(len);
            self.consume(ready);
            len -= ready;
        }
        Ok(())
    }

    /// Buffers at least `len` bytes, or returns false at the end of the stream.
    async fn fill(&mut self, len: usize) -> io::Result<bool> {
        while self.buffered().len() < len {
            if self.receiving.is_none() {
                if self.is_interrupted() {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                let buf = self.make_room(len);
                self.receiving = Some(self.start_recv(buf, self.end, false));
            }
            let op = self.receiving.as_mut().expect("a receive was started");
            let result = receive(op, self.interrupt.as_ref()).await;
            self.receiving = None;
            let bytes;
            (self.buf, bytes) = result.inspect_err(|_| self.end = 0)?;
            if bytes == Some(0) {
                return Ok(false);
            }
            self.end += bytes.unwrap_or(0);
            self.adapt_window();
        }
        Ok(true)
    }

    fn start_recv(&self, buf: BufMut, at: usize, fill: bool) -> Op {
        assert!(at < buf.len(), "no room to receive into");
        submit(SocketRequest::Recv { socket: self.stream.socket.clone(), buf, at, fill })
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(Interrupt::is_raised)
    }

    /// Takes a buffer of the right size, with the unread bytes at its front.
    fn make_room(&mut self, len: usize) -> BufMut {
        let unread = self.start..self.end;
        (self.start, self.end) = (0, unread.len());
        let mut old = mem::take(&mut self.buf);
        let size = self.window_bytes.max(len);
        if old.len() == size {
            old.copy_within(unread, 0);
            return old;
        }
        let mut new = BufMut::for_overwrite(size);
        new[..self.end].copy_from_slice(&old[unread]);
        new
    }

    fn adapt_window(&mut self) {
        let sparse = self.end <= self.window_bytes / 4;
        self.sparse_receives = if sparse { self.sparse_receives + 1 } else { 0 };
        if self.end == self.buf.len() {
            self.window_bytes = (self.window_bytes * 2).min(self.window_max_bytes);
        } else if self.sparse_receives == SPARSE_RECEIVES_MAX {
            self.window_bytes = (self.window_bytes / 2).max(WINDOW_BYTES_MIN);
        }
        self.sparse_receives %= SPARSE_RECEIVES_MAX;
    }
}

/// The buffer, and how many bytes came, unless the receive was interrupted.
async fn receive(
    op: &mut Op,
    interrupt: Option<&Interrupt>,
) -> io::Result<(BufMut, Option<usize>)> {
    let outcome = match interrupt {
        Some(interrupt) => interrupt.complete(op).await?,
        None => op.await?,
    };
    match outcome {
        Outcome::Received { buf, bytes } => Ok((buf, Some(bytes))),
        Outcome::Cancelled(SocketRequest::Recv { buf, .. }) => Ok((buf, None)),
        _ => unreachable!("the driver answered another request"),
    }
}

fn ended_early() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")
}
