//! A request or a reply, whatever channel carries it.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_protocol::wire::{self, BODY_MAX_BYTES, Code, HEAD_MAX_BYTES, Refusal};
use cairn_protocol::{BLOCK_BYTES, Epoch};
use cairn_reactor::{Buf, BufList, BufMut};
use cairn_security::BodyKeyAndTag;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::metrics::count_layout_copy;

/// No release serves this operation, so any living peer answers it at once with a refusal.
pub(crate) const PROBE_OP: u16 = 0;
/// The fabric itself answers this operation, with the node's inbound links.
pub(crate) const LIST_LINKS_OP: u16 = u16::MAX;
/// The most pieces of a body that get a grant each. A body with more is copied into one piece.
pub(crate) const GRANTS_MAX: usize = 32;
/// Granting a remote read of a shorter run of blocks costs more than copying the run.
const RUN_BYTES_MIN: usize = 16 << 10;
/// The memory that a frame is charged for besides its body.
pub(crate) const OVERHEAD_BYTES: usize = 256;

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    Reply,
    /// With the number of a [`Code`]. The head is an epoch.
    Refusal(u16),
    /// Moves the connection between transports; see `crate::channel::control`.
    Control,
    /// Holds another frame; see [`crate::channel::protected::v1`]. It never leaves its channel.
    Wrapped,
}

/// How a frame's body lies in memory.
#[derive(Clone, Debug, Default)]
pub(crate) enum BodyLayout {
    #[default]
    Plain,
    Split(Split),
    /// Units, with the checksum of each block as the NIC computed it on arrival.
    Checksummed(Box<[u32]>),
    /// Whole units, which the channel may deliver as [`Self::Gathered`].
    Units,
    /// The units' blocks back to back, and then their trailers.
    Gathered,
}

/// An append whose pieces are runs of whole blocks, and then one array of their trailers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub(crate) units: u16,
    /// Its length once it is laid out and padded.
    pub(crate) body_bytes: u32,
}

impl Split {
    /// Whether pieces of these lengths form this append.
    pub(crate) fn fits(self, mut lengths: impl DoubleEndedIterator<Item = usize>) -> bool {
        let units = usize::from(self.units);
        let blocks =
            |bytes: usize| bytes.is_multiple_of(BLOCK_BYTES).then_some(bytes / BLOCK_BYTES);
        (units * UNIT_BYTES..=BODY_MAX_BYTES).contains(&(self.body_bytes as usize))
            && lengths.next_back() == Some(units * TRAILER_BYTES)
            && lengths.map(blocks).sum::<Option<usize>>() == Some(units)
    }

    /// The blocks, the trailers and the padding, in the order in which they are stored.
    pub(crate) fn parts(self, pieces: &BufList) -> impl Iterator<Item = &[u8]> {
        static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
        let (trailers, runs) = pieces.iter().as_slice().split_last().expect("it has trailers");
        let blocks = runs.iter().flat_map(|run| run.chunks(BLOCK_BYTES));
        let units = blocks.zip(trailers.chunks(TRAILER_BYTES)).flat_map(<[_; 2]>::from);
        let end = self.body_bytes as usize;
        let padding = (usize::from(self.units) * UNIT_BYTES..end).step_by(BLOCK_BYTES);
        units.chain(padding.map(move |at| &ZEROS[..BLOCK_BYTES.min(end - at)]))
    }

    pub(crate) fn lay_out(self, pieces: &BufList) -> Buf {
        fill(BufMut::new(self.body_bytes as usize), self.parts(pieces)).freeze()
    }
}

/// Copies `parts` into `buf`, back to back.
pub(crate) fn fill<'a>(mut buf: BufMut, parts: impl Iterator<Item = &'a [u8]>) -> BufMut {
    let mut at = 0;
    parts.for_each(|part| {
        buf[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    });
    buf
}

/// A body's method of protection, key and tag. The sender chooses the method, and the record that
/// holds this prevents changes in transit.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct BodyAuth {
    pub(crate) method: u8,
    pub(crate) auth: BodyKeyAndTag,
}

/// The forms of a shared body. The first channel that needs one stores it here, for the others.
#[derive(Default)]
pub(crate) struct BodyCache {
    laid_out: OnceLock<Buf>,
    pub(crate) authenticated: OnceLock<BodyAuth>,
    pub(crate) encrypted: OnceLock<(BodyAuth, Buf)>,
}

// Written out so that it prints no keys.
impl fmt::Debug for BodyCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BodyCache")
    }
}

/// The body of a request to several nodes. Each link sends the form that suits it, and no form is
/// made twice.
#[derive(Debug)]
pub struct SharedBody {
    pieces: BufList,
    layout: BodyLayout,
    body_cache: Option<Arc<BodyCache>>,
}

impl From<Buf> for SharedBody {
    fn from(body: Buf) -> Self {
        let body_cache = (!body.is_empty()).then(Arc::default);
        Self { pieces: body.into(), layout: BodyLayout::Plain, body_cache }
    }
}

impl SharedBody {
    /// An append whose `runs` of blocks are still in the buffers that they arrived in. An encrypted
    /// link lays them out in units as it encrypts, and on other RDMA links the receiver's NIC does.
    /// All other channels share one copy into units.
    ///
    /// `body_bytes` includes the padding. Panics unless there is a trailer for each block.
    pub fn split_append(mut runs: BufList, trailers: Buf, body_bytes: u32) -> Self {
        let units = u16::try_from(runs.len() / BLOCK_BYTES).expect("an append has few units");
        let split = Split { units, body_bytes };
        runs.push(trailers);
        assert!(split.fits(runs.iter().map(|piece| piece.len())), "the pieces do not fit");
        Self { pieces: runs, layout: BodyLayout::Split(split), body_cache: Some(Arc::default()) }
    }

    /// Whether these runs of blocks are few and long enough for a NIC to fetch one by one.
    pub fn is_worth_splitting(runs: &BufList) -> bool {
        let count = runs.iter().len();
        (1..GRANTS_MAX).contains(&count) && runs.len() >= count * RUN_BYTES_MIN
    }

    pub(crate) fn request(&self, op: u16, thread: u16, head: &[u8]) -> Frame {
        let request = Frame::request(op, thread, head, self.pieces.clone());
        Frame { layout: self.layout.clone(), body_cache: self.body_cache.clone(), ..request }
    }
}

/// A request, a reply, a refusal or a control message.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub(crate) kind: Kind,
    /// Chosen by the caller, and echoed in the answer, as are `op` and `thread`.
    pub(crate) id: u64,
    pub(crate) op: u16,
    /// The thread that serves the request.
    pub(crate) thread: u16,
    /// Set only in a reply.
    pub(crate) server_time: ServerTime,
    pub(crate) head: Head,
    pub(crate) body: BufList,
    pub(crate) layout: BodyLayout,
    /// Shared by the frames of one [`SharedBody`].
    pub(crate) body_cache: Option<Arc<BodyCache>>,
}

impl Frame {
    /// The link sets the request's identifier later.
    pub(crate) fn request(op: u16, thread: u16, head: &[u8], body: BufList) -> Self {
        let (kind, head, layout) = (Kind::Request, Head::new(head), BodyLayout::Plain);
        let server_time = ServerTime(0);
        Self { kind, id: 0, op, thread, server_time, head, body, layout, body_cache: None }
    }

    /// The reply to this request.
    pub(crate) fn reply(&self, head: &[u8], body: BufList) -> Self {
        Self { kind: Kind::Reply, id: self.id, ..Self::request(self.op, self.thread, head, body) }
    }

    pub(crate) fn refused(&self, refusal: Refusal) -> Self {
        let kind = Kind::Refusal(refusal.code as u16);
        Self { kind, ..self.reply(refusal.epoch.as_bytes(), BufList::new()) }
    }

    /// Puts a split body's blocks in their units.
    #[inline]
    pub(crate) fn lay_out(&mut self) {
        if let BodyLayout::Split(split) = self.layout {
            let copy = || {
                count_layout_copy(usize::from(split.units) * BLOCK_BYTES);
                split.lay_out(&self.body)
            };
            let units = match &self.body_cache {
                Some(shared) => shared.laid_out.get_or_init(copy).clone(),
                None => copy(),
            };
            (self.body, self.layout) = (units.into(), BodyLayout::Plain);
        }
    }

    /// How much the frame counts against the limits on memory.
    pub(crate) fn cost_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.body.len()
    }

    /// The refusal that the frame carries, if any.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        let Kind::Refusal(number) = self.kind else { return None };
        let code = Code::from_number(number).unwrap_or(Code::Unsupported);
        Some(Refusal { code, epoch: self.head.parse().unwrap_or(Epoch::NONE) })
    }
}

/// A message's fixed part, held inline.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    bytes: [u8; HEAD_MAX_BYTES],
    len: usize,
}

impl Head {
    /// Panics if `bytes` is longer than any head.
    #[inline]
    pub(crate) fn new(bytes: &[u8]) -> Self {
        let mut head = Self { bytes: [0; HEAD_MAX_BYTES], len: bytes.len() };
        head.bytes[..bytes.len()].copy_from_slice(bytes);
        head
    }

    #[inline]
    pub(crate) fn parse<T: wire::Head>(&self) -> Option<T> {
        T::parse(self)
    }
}

impl Deref for Head {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// How long a handler took over a request, as the reply encodes it: up to 32 ms in microseconds, or
/// with the top bit set, up to 32 s in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerTime(pub(crate) u16);

impl ServerTime {
    const COARSE: u16 = 1 << 15;

    #[inline]
    pub(crate) fn of(time: Duration) -> Self {
        let fitting = |count: u128| u16::try_from(count).ok().filter(|&count| count < Self::COARSE);
        let coarse = || fitting(time.as_millis()).map_or(u16::MAX, |ms| ms | Self::COARSE);
        Self(fitting(time.as_micros()).unwrap_or_else(coarse))
    }

    #[inline]
    pub(crate) fn time(self) -> Duration {
        match self.0.checked_sub(Self::COARSE) {
            None => Duration::from_micros(self.0.into()),
            Some(ms) => Duration::from_millis(ms.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_s_time_fits_two_bytes() {
        for (us, carried_us) in [(0, 0), (32_767, 32_767), (40_999, 40_000), (u64::MAX, 32_767_000)]
        {
            assert_eq!(ServerTime::of(Duration::from_micros(us)).time().as_micros(), carried_us);
        }
    }
}
