//! Fetches a body by RDMA READs of the peer's grants, straight into its final buffer.

use std::collections::VecDeque;

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_reactor::Buf;

use crate::frame::{Shape, Split};
use crate::metrics::METRICS;
use crate::verbs::{Landing, Loan, Scatter, VerbsError, Work};

/// Bounds each READ, so that a limit on READs is also a limit on bytes.
const READ_BYTES_MAX: usize = 256 << 10;
const CRC_BYTES: usize = size_of::<u32>();

/// How a signature key stores a CRC32C. The manual leaves it open, so the self-test finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CrcForm {
    pub(super) big_endian: bool,
    pub(super) inverted: bool,
}

impl CrcForm {
    /// Reads a stored checksum unchanged.
    pub(super) const RAW: Self = Self { big_endian: false, inverted: false };

    pub(super) fn read(self, stored: u32) -> u32 {
        let value = if self.big_endian { stored.swap_bytes() } else { stored };
        if self.inverted { !value } else { value }
    }
}

/// How a NIC scatters split appends, as its self-test found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    pub(super) scatter: Scatter,
    pub(super) crc_form: CrcForm,
}

/// How the NIC changes a body's layout as it reads the body.
#[derive(Clone, Copy)]
pub(super) enum Change {
    None,
    /// Blocks that lie back to back are put in their units.
    Scatter(Split),
    /// The units' blocks are put back to back, with their trailers after them.
    Gather,
}

/// A body that is being read from the peer.
pub(super) struct Pull {
    loans: VecDeque<Loan>,
    change: Change,
    body_bytes: usize,
    landing: Option<Landing>,
    /// The offset of the next READ in the body, counted in its stored layout.
    at: usize,
}

impl Pull {
    /// `None` unless the grants add up to `granted_bytes`, and their lengths suit `change`.
    pub(super) fn new(loans: VecDeque<Loan>, lent_bytes: usize, change: Change) -> Option<Self> {
        let lengths = || loans.iter().map(|loan| loan.bytes as usize);
        let (fits, body_bytes) = match change {
            Change::None => (true, lent_bytes),
            Change::Scatter(split) => (split.fits(lengths()), split.body_bytes as usize),
            Change::Gather => (lent_bytes.is_multiple_of(UNIT_BYTES), lent_bytes),
        };
        let sound =
            fits && lengths().all(|bytes| bytes > 0) && lengths().sum::<usize>() == lent_bytes;
        sound.then_some(Self { loans, change, body_bytes, landing: None, at: 0 })
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub(super) fn has_begun(&self) -> bool {
        self.landing.is_some()
    }

    /// Trailers and checksums are read to the space after the body, in the same buffer.
    fn checksums_at(&self) -> usize {
        self.body_bytes + self.units() * TRAILER_BYTES
    }

    /// How many units are to be scattered.
    fn units(&self) -> usize {
        if let Change::Scatter(split) = self.change { split.units.into() } else { 0 }
    }

    /// Allocates the buffer. Returns false if registered memory has run out.
    pub(super) fn begin(&mut self) -> bool {
        self.landing = Landing::new(self.checksums_at() + self.units() * CRC_BYTES);
        self.has_begun()
    }

    pub(super) fn wants_read(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Adds the next READ to the send queue, which must have room for it.
    pub(super) fn read_next(&mut self, work: &mut Work) -> Result<(), VerbsError> {
        let checksums_at = self.checksums_at() + self.at / UNIT_BYTES * CRC_BYTES;
        let (landing, is_last) = (self.landing.as_ref().expect("begun"), self.loans.len() == 1);
        let loan = self.loans.front_mut().expect("a READ is wanted");
        let left = loan.bytes as usize;
        match self.change {
            Change::None => {
                let bytes = left.min(READ_BYTES_MAX);
                work.read(loan.split_off(bytes), landing, self.at);
                self.at += bytes;
            }
            Change::Scatter(_) if is_last => {
                work.read(loan.split_off(left), landing, self.body_bytes)
            }
            Change::Scatter(_) => {
                let blocks = (left / BLOCK_BYTES).min(work.scatter_blocks_max());
                work.scatter(loan.split_off(blocks * BLOCK_BYTES), landing, self.at, checksums_at)?;
                self.at += blocks * UNIT_BYTES;
            }
            Change::Gather => {
                let (nth, within) = (self.at / UNIT_BYTES, self.at % UNIT_BYTES);
                let block_at = nth * BLOCK_BYTES;
                let trailer_at = self.body_bytes / UNIT_BYTES * BLOCK_BYTES + nth * TRAILER_BYTES;
                if within == 0 && left >= UNIT_BYTES {
                    let units = (left / UNIT_BYTES).min(work.gather_units_max());
                    work.gather(loan.split_off(units * UNIT_BYTES), landing, block_at, trailer_at)?;
                } else if within < BLOCK_BYTES {
                    // A grant may end anywhere in a unit, as the extents of a disk do.
                    let part = loan.split_off(left.min(BLOCK_BYTES - within));
                    work.read(part, landing, block_at + within);
                } else {
                    let part = loan.split_off(left.min(UNIT_BYTES - within));
                    work.read(part, landing, trailer_at + within - BLOCK_BYTES);
                }
                self.at += left - loan.bytes as usize;
            }
        }
        if loan.bytes == 0 {
            self.loans.pop_front();
        }
        Ok(())
    }

    /// The body, once all of it has come.
    pub(super) fn finish(&mut self, path: Path) -> Option<(Buf, Shape)> {
        let mut buf = self.landing.as_mut().filter(|_| self.loans.is_empty())?.take()?;
        let (counter, shape) = match self.change {
            Change::None => (METRICS.pulled(None), Shape::Plain),
            Change::Scatter(_) => (METRICS.pulled(Some(path.scatter)), self.close(&mut buf, path)),
            Change::Gather => (METRICS.gathered(path.scatter), Shape::Apart),
        };
        counter.inc_by(self.body_bytes as u64);
        buf.truncate(self.body_bytes);
        let (address, bytes) = (buf.as_ptr(), buf.len());
        tracing::trace!(target: "buffers", ?address, bytes, "filled by RDMA READ");
        Some((buf.freeze(), shape))
    }

    /// Puts the trailers between the scattered blocks.
    fn close(&self, buf: &mut [u8], path: Path) -> Shape {
        let (body, side) = buf.split_at_mut(self.body_bytes);
        let (trailers, stored) = side.split_at(self.units() * TRAILER_BYTES);
        let (units, padding) = body.split_at_mut(self.units() * UNIT_BYTES);
        for (unit, trailer) in units.chunks_mut(UNIT_BYTES).zip(trailers.chunks(TRAILER_BYTES)) {
            unit[BLOCK_BYTES..].copy_from_slice(trailer);
        }
        padding.fill(0);
        let read = |crc: &[u8; CRC_BYTES]| path.crc_form.read(u32::from_le_bytes(*crc));
        match path.scatter {
            Scatter::Signed => Shape::Summed(stored.as_chunks().0.iter().map(read).collect()),
            Scatter::List | Scatter::Interleaved => Shape::Plain,
        }
    }
}
