//! Reads a piece of a segment: verifies the reply, and fills in its holes.

use std::ops::Range;

use cairn_fabric::Units;
use cairn_protocol::{
    BLOCK_BYTES, Piece, crc32c,
    unit::UNIT_BYTES,
    wire::{PresentBlocks, Read},
};
use cairn_reactor::{Buf, BufList, BufMut, Safeguard, sabotaged};

use crate::{
    Result,
    pieces::{BLOCK, IO_MAX_BYTES, blocks_of, to_usize},
    segment_client::SegmentClient,
};

/// Reads no more than one request can carry.
pub(crate) async fn read_piece(client: &SegmentClient, piece: Piece) -> Result<BufList> {
    let (router, attachment) = (client.router(piece.segment), client.volume.attachment());
    let Some(snapshot) = router.snapshot_to_read(attachment).await? else {
        return Ok(zeros(to_usize(piece.length_bytes)).into());
    };
    let range = blocks_of(piece);
    let (first_block, blocks) = (range.start, range.end - range.start);
    let make =
        |target| (Read { target, snapshot, attachment, first_block, blocks }, BufList::default());
    let accept = |present, units, _| unpack(piece, &present, units);
    client.call_owner(&router, attachment, make, accept).await
}

/// Zeros, up to the length of one piece, that take no memory of their own.
fn zeros(length_bytes: usize) -> Buf {
    thread_local! {
        /// One for each thread, since every slice writes the buffer's reference count.
        static ZEROS: Buf = BufMut::zeroed(to_usize(IO_MAX_BYTES)).freeze();
    }
    let shared = ZEROS.try_with(|zeros| zeros.slice(0..length_bytes));
    // A C program may read from its exit handlers, when the thread's buffer has gone.
    shared.unwrap_or_else(|_| BufMut::zeroed(length_bytes).freeze())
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
