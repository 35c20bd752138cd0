//! The grid on which the workload's requests begin and end, and the bytes that a write stores.

use std::{ops::Range, sync::LazyLock};

use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::{Buf, BufMut};
use fastrand::Rng;

/// A logical timestamp, which orders a run's events.
pub type Tick = u64;

/// A block is four cells of odd sizes. So requests can be as unaligned as real ones, while the
/// model keeps four histories for a block instead of 4096.
const STARTS: [usize; PER_BLOCK] = [0, 1, 512, 2051];
pub const PER_BLOCK: usize = 4;

const NOISE_BYTES: usize = 1 << 20;
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_BYTES + BLOCK_BYTES];
    Rng::with_seed(1).fill(&mut noise);
    noise
});
static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

pub fn start(cell: usize) -> usize {
    cell / PER_BLOCK * BLOCK_BYTES + STARTS[cell % PER_BLOCK]
}

/// Where the cells lie in a volume. With gaps between groups of them, which no request touches, a
/// few hundred KiB of data take many pages of an index.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub gap_blocks: usize,
}

impl Layout {
    pub const GROUP_BLOCKS: usize = 8;
    const GROUP_CELLS: usize = Self::GROUP_BLOCKS * PER_BLOCK;

    pub fn has_gaps(self) -> bool {
        self.gap_blocks > 0
    }

    /// Also the size of a volume that has this many cells.
    pub fn offset_bytes(self, cell: usize) -> u64 {
        (start(cell) + cell / Self::GROUP_CELLS * self.gap_blocks * BLOCK_BYTES) as u64
    }

    /// The cells up to the first gap.
    pub fn clip(self, cells: Range<usize>) -> Range<usize> {
        let group_end = (cells.start + 1).next_multiple_of(Self::GROUP_CELLS);
        if self.has_gaps() { cells.start..cells.end.min(group_end) } else { cells }
    }

    /// The offset and the length of cells that have no gap between them, in bytes.
    pub fn span(self, cells: &Range<usize>) -> (u64, u64) {
        assert_eq!(self.clip(cells.clone()), *cells);
        (self.offset_bytes(cells.start), (start(cells.end) - start(cells.start)) as u64)
    }
}

/// What a cell holds after the write that began at tick `write`, or zeros for `None`.
pub fn content(write: Option<Tick>, cell: usize) -> &'static [u8] {
    let length = start(cell + 1) - start(cell);
    let Some(write) = write else { return &ZEROS[..length] };
    &NOISE[Rng::with_seed(write << 32 | cell as u64).usize(..NOISE_BYTES)..][..length]
}

pub fn payload(write: Tick, cells: Range<usize>) -> Buf {
    let first = start(cells.start);
    let mut data = BufMut::new(start(cells.end) - first);
    for cell in cells {
        data[start(cell) - first..start(cell + 1) - first]
            .copy_from_slice(content(Some(write), cell));
    }
    data.freeze()
}

/// Each cell's part of the bytes that were read.
pub fn split(cells: Range<usize>, bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let first = start(cells.start);
    cells.map(move |cell| (cell, &bytes[start(cell) - first..start(cell + 1) - first]))
}
