//! One thread's handle for I/O, and its reads and queries. Its changes are in `change.rs`.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
};

use cairn_fabric::Fabric;
use cairn_protocol::stats::Operation;
use cairn_reactor::{BufList, sync::Notify};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    Error, Extent, Result, Volume, extents,
    lane::{InFlightChanges, Lane},
    pieces::{PIECES_AT_ONCE, first_piece, pieces},
    read::read_piece,
    segment_client::SegmentClient,
};

/// One thread's handle for I/O on a volume, at any offset and length. Clones are the same queue.
///
/// Overlapping changes of one queue take effect in the order of submission. The caller bounds how
/// many requests are in flight.
#[derive(Clone)]
pub struct Queue(pub(crate) Rc<Inner>);

/// The state that a queue's clones share.
pub(crate) struct Inner {
    volume: Volume,
    pub segments: SegmentClient,
    /// Taken at the first change.
    pub lane: OnceCell<Lane>,
    pub in_flight: RefCell<InFlightChanges>,
    pub drained: Notify,
}

impl Volume {
    /// A handle for I/O from the calling thread, whose fabric is `fabric`.
    pub fn queue(&self, fabric: &Fabric) -> Queue {
        let segments = SegmentClient::new(self.0.clone(), fabric);
        let (lane, in_flight, drained) = Default::default();
        Queue(Rc::new(Inner { volume: self.clone(), segments, lane, in_flight, drained }))
    }
}

impl Queue {
    pub fn volume(&self) -> &Volume {
        &self.0.volume
    }

    /// The fabric of the queue's thread.
    pub fn fabric(&self) -> &Fabric {
        &self.0.segments.fabric
    }

    /// Reads a range. The holder sees every change that had finished when the read began. Other
    /// readers may see older data while they reach only a partitioned owner that has been replaced.
    pub async fn read(&self, offset_bytes: u64, length_bytes: u64) -> Result<BufList> {
        let segments @ SegmentClient { volume, meter, .. } = &self.0.segments;
        volume.check_range(offset_bytes, length_bytes).await?;
        if length_bytes == 0 {
            return Ok(BufList::default());
        }
        volume.apply_limits(volume.attachment(), length_bytes).await?;
        let piece = first_piece(&volume.geometry, offset_bytes, length_bytes);
        let count = |_: &BufList| meter.count(Operation::Read, length_bytes);
        if piece.length_bytes == length_bytes {
            return read_piece(segments, piece).await.inspect(count);
        }
        // Boxed, to keep the task of a small read small.
        let parts = stream::iter(pieces(&volume.geometry, offset_bytes, length_bytes))
            .map(|(_, piece)| read_piece(segments, piece));
        Box::pin(parts.buffered(PIECES_AT_ONCE).try_concat()).await.inspect(count)
    }

    /// Tells data from holes. The extents are in order and without gaps, from `offset_bytes` on.
    /// To bound memory they may stop short of the range's end: ask again from the last one's.
    pub async fn extents(&self, offset_bytes: u64, length_bytes: u64) -> Result<Vec<Extent>> {
        extents::map(&self.0.segments, None, offset_bytes, length_bytes).await
    }

    /// Like [`Queue::extents`], but whatever is as in `base`, a snapshot of the same volume, is
    /// [`crate::Content::Unchanged`]. Beyond its end, `base` counts as zeros.
    pub async fn differences(
        &self,
        base: &Volume,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> Result<Vec<Extent>> {
        let volume = self.volume();
        match &base.0.snapshot {
            Some(cut) if base.id() == volume.id() => {
                extents::map(&self.0.segments, Some(cut), offset_bytes, length_bytes).await
            }
            _ => Err(Error::Invalid(format!(
                "{:?} is not a snapshot of the same volume as {:?}",
                base.name(),
                volume.name()
            ))),
        }
    }
}
