//! One thread's handle for I/O, and the splitting that all kinds of request share.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    ops::Range,
    rc::Rc,
    sync::{Arc, LazyLock},
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    BLOCK_BYTES, Epoch, Piece, pb,
    wire::{Announce, IO_MAX_BLOCKS},
};
use cairn_reactor::{Buf, BufList, BufMut, sync::Notify};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    Error, Volume,
    io_stats::QueueMeter,
    lane::{InFlightChanges, Lane},
    router::SegmentRouter,
};

pub(crate) const BLOCK: u64 = BLOCK_BYTES as u64;
const IO_MAX_BYTES: u64 = IO_MAX_BLOCKS as u64 * BLOCK;
/// How many pieces of one request are in flight.
pub(crate) const PIECES_AT_ONCE: usize = 8;
/// How many segments are sent a request without payload at once.
pub(crate) const SEGMENTS_AT_ONCE: usize = 64;

/// One thread's handle for I/O on a volume, at any offset and length. Clones are the same queue.
///
/// Overlapping changes of one queue take effect in the order of submission. The caller bounds how
/// many requests are in flight.
#[derive(Clone)]
pub struct Queue(pub(crate) Rc<Inner>);

/// The state that a queue's clones share.
pub(crate) struct Inner {
    volume: Volume,
    pub fabric: Fabric,
    pub meter: Arc<QueueMeter>,
    routers: RefCell<BTreeMap<u32, Rc<SegmentRouter>>>,
    /// Taken at the first change.
    pub lane: OnceCell<Lane>,
    pub in_flight: RefCell<InFlightChanges>,
    pub drained: Notify,
}

impl Queue {
    pub(crate) fn new(volume: Volume, fabric: Fabric) -> Self {
        Self(Rc::new(Inner {
            meter: volume.0.client.io_stats.meter(volume.id()),
            volume,
            fabric,
            routers: RefCell::default(),
            lane: OnceCell::new(),
            in_flight: RefCell::default(),
            drained: Notify::new(),
        }))
    }

    pub fn volume(&self) -> &Volume {
        &self.0.volume
    }

    /// The fabric of the queue's thread.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    pub(crate) fn router(&self, segment: u32) -> Rc<SegmentRouter> {
        let make = || Rc::new(SegmentRouter::new(self.volume().clone(), segment));
        self.0.routers.borrow_mut().entry(segment).or_insert_with(make).clone()
    }

    /// The most of a range's start that one read or write can carry.
    pub(crate) fn first_piece(&self, offset_bytes: u64, length_bytes: u64) -> Piece {
        let length_bytes = length_bytes.min(IO_MAX_BYTES - offset_bytes % BLOCK);
        self.volume().0.geometry.first_piece(offset_bytes, length_bytes)
    }

    /// The reads or writes that a range takes, each with its distance from the range's start.
    pub(crate) fn pieces(
        &self,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> impl Iterator<Item = (u64, Piece)> {
        let mut done_bytes = 0;
        std::iter::from_fn(move || {
            let at = done_bytes;
            let piece = (at < length_bytes)
                .then(|| self.first_piece(offset_bytes + at, length_bytes - at))?;
            done_bytes += piece.length_bytes;
            Some((at, piece))
        })
    }

    /// Returns once none of `segments` can take a change of an attachment before `attachment`.
    pub(crate) async fn announce(
        &self,
        segments: &[pb::SegmentRoute],
        attachment: Epoch,
    ) -> Result<(), Error> {
        let tell = async |route: &pb::SegmentRoute| {
            let make = |target| (Announce { target, attachment }, BufList::default());
            match self
                .call_owner(&self.router(route.index), Epoch::NONE, make, |(), _, _| Some(()))
                .await
            {
                // The segment already has a later attachment, which blocks the earlier ones as
                // well.
                Err(Error::Detached) => {
                    self.volume().0.end(attachment);
                    Ok(())
                }
                result => result,
            }
        };
        stream::iter(segments).map(tell).buffer_unordered(SEGMENTS_AT_ONCE).try_collect().await
    }
}

/// The blocks of its segment that `piece` touches.
pub(crate) fn blocks_of(piece: Piece) -> Range<u32> {
    let number = |block: u64| u32::try_from(block).expect("a segment has at most 2^26 blocks");
    let end_bytes = piece.offset_bytes + piece.length_bytes;
    number(piece.offset_bytes / BLOCK)..number(end_bytes.div_ceil(BLOCK))
}

/// A length or offset within a buffer.
pub(crate) fn to_usize(bytes: u64) -> usize {
    bytes.try_into().expect("no longer than a buffer")
}

/// Zeros, up to the length of one piece, that take no memory of their own.
pub(crate) fn zeros(length_bytes: usize) -> Buf {
    static ZEROS: LazyLock<Buf> = LazyLock::new(|| BufMut::zeroed(to_usize(IO_MAX_BYTES)).freeze());
    ZEROS.slice(0..length_bytes)
}
