//! Reads: splits a range by segment, verifies the replies and fills in holes.

use std::ops::Range;

use cairn_fabric::Units;
use cairn_protocol::{
    BLOCK_BYTES, Epoch, Piece, SnapshotId, crc32c,
    stats::Operation,
    unit::UNIT_BYTES,
    wire::{PresentBlocks, Read},
};
use cairn_reactor::{Buf, BufList, Safeguard, sabotaged};
use futures_util::{StreamExt, stream};

use crate::{
    Error, Queue,
    queue::{BLOCK, PIECES_AT_ONCE, blocks_of, to_usize, zeros},
    router::SegmentRouter,
};

impl Queue {
    /// Reads a range. The holder sees every change that had finished when the read began. Other
    /// readers may see older data while they reach only a partitioned owner that has been replaced.
    pub async fn read(&self, offset_bytes: u64, length_bytes: u64) -> Result<BufList, Error> {
        self.volume().check_range(offset_bytes, length_bytes).await?;
        if length_bytes == 0 {
            return Ok(BufList::default());
        }
        let shared = &self.volume().0;
        shared.apply_limits(shared.attachment(), length_bytes).await?;
        let piece = self.first_piece(offset_bytes, length_bytes);
        let count = |_: &BufList| self.0.meter.count(Operation::Read, length_bytes);
        if piece.length_bytes == length_bytes {
            return self.read_piece(piece).await.inspect(count);
        }
        Box::pin(async {
            let pieces = stream::iter(self.pieces(offset_bytes, length_bytes));
            let mut parts =
                pieces.map(|(_, piece)| self.read_piece(piece)).buffered(PIECES_AT_ONCE);
            let mut whole = BufList::default();
            while let Some(part) = parts.next().await {
                part?.iter().for_each(|buf| whole.push(buf.clone()));
            }
            Ok(whole)
        })
        .await
        .inspect(count)
    }

    /// The snapshot to name when reading this volume from a segment, or `None` if the segment is
    /// all zeros.
    pub(crate) async fn snapshot_to_read(
        &self,
        router: &SegmentRouter,
        attachment: Epoch,
    ) -> Result<Option<SnapshotId>, Error> {
        Ok(match &self.volume().0.snapshot {
            Some(snapshot) => snapshot.cuts.contains(&router.segment.index).then_some(snapshot.id),
            None => router.is_written(attachment).await?.then_some(SnapshotId::NONE),
        })
    }

    async fn read_piece(&self, piece: Piece) -> Result<BufList, Error> {
        let (router, attachment) = (self.router(piece.segment), self.volume().0.attachment());
        let Some(snapshot) = self.snapshot_to_read(&router, attachment).await? else {
            return Ok(zeros(to_usize(piece.length_bytes)).into());
        };
        let range = blocks_of(piece);
        let (first_block, blocks) = (range.start, range.end - range.start);
        let make = |target| {
            (Read { target, snapshot, attachment, first_block, blocks }, BufList::default())
        };
        self.call_owner(&router, attachment, make, |present, units, _| {
            unpack(piece, &present, units)
        })
        .await
    }
}

/// The bytes of `piece`, as slices of a reply's `units`, or none if the reply fails a check.
fn unpack(piece: Piece, present: &PresentBlocks, units: Buf) -> Option<BufList> {
    let (verify, units) =
        (!sabotaged(Safeguard::CrcCheck), Units::new(units, present.trailers_last == 1));
    let bytes = units.bytes();
    let mut skip_bytes = to_usize(piece.offset_bytes % BLOCK);
    let mut left_bytes = to_usize(piece.length_bytes);
    // A run of the reply and the hole after it are added once they can grow no more.
    let (mut data, mut taken, mut run, mut hole_bytes) = (BufList::default(), 0, 0..0, 0);
    for (nth, block) in (0..).zip(blocks_of(piece)) {
        let take_bytes = left_bytes.min(BLOCK_BYTES - skip_bytes);
        if present.has(nth) {
            let (at, trailer) = units.get(taken)?;
            if verify
                && (trailer.block != block
                    || trailer.data_crc != crc32c(&bytes[at..at + BLOCK_BYTES]))
            {
                return None;
            }
            let from = at + skip_bytes;
            if hole_bytes > 0 || from != run.end {
                add(&mut data, bytes, std::mem::replace(&mut run, from..from), hole_bytes);
            }
            (run.end, hole_bytes, taken) = (from + take_bytes, 0, taken + 1);
        } else {
            hole_bytes += take_bytes;
        }
        (skip_bytes, left_bytes) = (0, left_bytes - take_bytes);
    }
    add(&mut data, bytes, run, hole_bytes);
    (taken * UNIT_BYTES == bytes.len()).then_some(data)
}

fn add(data: &mut BufList, bytes: &Buf, run: Range<usize>, hole_bytes: usize) {
    if !run.is_empty() {
        data.push(bytes.slice(run));
    }
    if hole_bytes > 0 {
        data.push(zeros(hole_bytes));
    }
}
