//! Requests that a BlockServer answers.
//!
//! A request is served only under exactly the epoch that it names. An older one is refused as
//! `StaleEpoch`, with the current one, and the client sends it again under that. A newer one, or an
//! unknown segment, makes the BlockServer ask the masters, and then it answers `StaleEpoch` or
//! `NotOwner`. A request may wait for as long as the segment cannot serve it.

use crate::{BLOCK_BYTES, Epoch, SegmentId, SnapshotId, VolumeId, fixed::fixed};

/// The most blocks that one [`Read`] or [`Write`] touches.
pub const IO_MAX_BLOCKS: u32 = 256;
/// The most runs in the reply to one [`Map`].
pub const MAP_MAX_RUNS: usize = 8192;
/// Lanes are numbered below this.
pub const LANES_MAX: u32 = 1024;

fixed! {
    /// A segment, under the epoch that the client believes current.
    pub struct Target {
        pub volume: VolumeId,
        pub epoch: Epoch,
        pub index: u32,
        /// How long the client waits before it sends the request again, or 0 for the default.
        pub timeout_s: u32,
    }

    /// Identifies a write or zeroing, so that it takes effect once however often it is sent.
    pub struct WriteId {
        pub attachment: Epoch,
        /// Never reused within an attachment, a lane and a segment; a retry keeps it.
        pub serial: u64,
        /// Every change of this lane and segment with a lower serial has had its final answer.
        pub completed_below: u64,
        /// One sender of the attachment, such as a thread.
        pub lane: u32,
        pub reserved: u32,
    }

    /// Writes any range of bytes. The body is the data, then a CRC32C for each block touched, of
    /// the part of the data that falls in that block; see [`block_parts`].
    pub struct Write {
        pub target: Target,
        pub write_id: WriteId,
        pub offset_bytes: u64,
        pub length_bytes: u64,
    }

    /// Makes any range of bytes read as zeros, and frees the whole blocks in it. On a full cluster
    /// it is refused as `NoSpace` only if it has to change part of a block that holds data.
    pub struct Zero {
        pub target: Target,
        pub write_id: WriteId,
        pub offset_bytes: u64,
        pub length_bytes: u64,
    }

    /// Reads whole blocks. The reply's body is one unit for each block that is present, in order.
    /// The client checks each trailer's block number and the checksum of its data.
    pub struct Read {
        pub target: Target,
        /// None reads the volume itself.
        pub snapshot: SnapshotId,
        /// If given, the read is refused as `Detached` once that attachment has ended.
        pub attachment: Epoch,
        pub first_block: u32,
        pub blocks: u32,
    }

    /// Which of a read's blocks hold data. The others are zeros.
    pub struct PresentBlocks {
        bits: [u64; 4],
        /// 1 if the body has the blocks back to back, and then their trailers.
        pub trailers_last: u32,
        reserved: u32,
    }

    /// Lists the blocks that differ between `snapshot` (none: the volume itself) and `base` (none:
    /// all zeros). The reply's body is an array of [`Run`], in order.
    pub struct Map {
        pub target: Target,
        pub snapshot: SnapshotId,
        pub base: SnapshotId,
        pub first_block: u32,
        pub blocks: u32,
    }

    /// The reply to a [`Map`].
    pub struct Mapped {
        /// The runs describe this many of the blocks asked about; at least one.
        pub blocks: u32,
    }

    /// Consecutive blocks that a [`Map`] found to differ.
    pub struct Run {
        pub first_block: u32,
        pub blocks: u32,
        /// 1 if the blocks hold data, 0 if they have become zeros.
        pub data: u32,
    }

    /// Tells a segment of a new attachment epoch. It is answered once no change of an earlier
    /// attachment can take effect any more.
    pub struct Announce {
        pub target: Target,
        pub attachment: Epoch,
    }

    /// Readies a segment for a [`Freeze`], so that the pause is short. The reply has a body, of one
    /// byte, if the segment is idle and may be frozen well ahead of the others.
    pub struct Prepare {
        pub target: Target,
    }

    /// Logs a snapshot's cut and holds back every later change. It is answered once the cut is
    /// durable. Changes resume at the [`Unfreeze`], or once one of them has waited for a second.
    pub struct Freeze {
        pub target: Target,
        pub snapshot: SnapshotId,
    }

    /// Resumes changes at once, and is answered when the log up to the cut is sealed. It is refused
    /// as `Aborted` if changes had already resumed.
    pub struct Unfreeze {
        pub target: Target,
        pub snapshot: SnapshotId,
    }
}

impl Target {
    pub fn new(segment: SegmentId, epoch: Epoch) -> Self {
        Self { volume: segment.volume, epoch, index: segment.index, timeout_s: 0 }
    }

    pub fn segment(&self) -> SegmentId {
        SegmentId { volume: self.volume, index: self.index }
    }
}

impl PresentBlocks {
    /// Marks the `nth` block of the read.
    pub fn set(&mut self, nth: u32) {
        self.bits[nth as usize / 64] |= 1 << (nth % 64);
    }

    pub fn has(&self, nth: u32) -> bool {
        self.bits[nth as usize / 64] >> (nth % 64) & 1 == 1
    }

    pub fn count(&self) -> u32 {
        self.bits.iter().map(|word| word.count_ones()).sum()
    }
}

/// Cuts `data`, which is to be written at `offset_bytes`, at the boundaries of blocks.
pub fn block_parts(offset_bytes: u64, data: &[u8]) -> impl Iterator<Item = &[u8]> {
    let within_bytes = usize::try_from(offset_bytes % BLOCK_BYTES as u64).expect("below a block");
    let (first, rest) = data.split_at(data.len().min(BLOCK_BYTES - within_bytes));
    first.chunks(BLOCK_BYTES).chain(rest.chunks(BLOCK_BYTES))
}
