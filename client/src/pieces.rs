//! Splits a range of a volume into the pieces that one request to a segment can carry.

use std::ops::Range;

use cairn_protocol::{BLOCK_BYTES, Geometry, Piece, wire::IO_MAX_BLOCKS};

pub(crate) const BLOCK: u64 = BLOCK_BYTES as u64;
pub(crate) const IO_MAX_BYTES: u64 = IO_MAX_BLOCKS as u64 * BLOCK;
/// How many pieces of one request are in flight.
pub(crate) const PIECES_AT_ONCE: usize = 8;

/// The most of a range's start that one read or write can carry.
pub(crate) fn first_piece(geometry: &Geometry, offset_bytes: u64, length_bytes: u64) -> Piece {
    let length_bytes = length_bytes.min(IO_MAX_BYTES - offset_bytes % BLOCK);
    geometry.first_piece(offset_bytes, length_bytes)
}

/// The reads or writes that a range takes, each with its distance from the range's start.
pub(crate) fn pieces(
    geometry: &Geometry,
    offset_bytes: u64,
    length_bytes: u64,
) -> impl Iterator<Item = (u64, Piece)> {
    let mut done_bytes = 0;
    std::iter::from_fn(move || {
        let at = done_bytes;
        let left_bytes = length_bytes - at;
        let piece =
            (left_bytes > 0).then(|| first_piece(geometry, offset_bytes + at, left_bytes))?;
        done_bytes += piece.length_bytes;
        Some((at, piece))
    })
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
