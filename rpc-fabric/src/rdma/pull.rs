//! Fetches a body by RDMA READs of the peer's grants, straight into its final buffer.

use std::collections::VecDeque;

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_reactor::Buf;

use crate::frame::{BodyLayout, Split};
use crate::metrics::METRICS;
use crate::verbs::{ReadBuffer, RemoteReadGrant, Scatter, SendQueue, VerbsError};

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
pub(super) struct ScatterMode {
    pub(super) scatter: Scatter,
    pub(super) crc_form: CrcForm,
}

/// How the NIC changes a body's layout as it reads the body.
#[derive(Clone, Copy)]
pub(super) enum LayoutChange {
    None,
    /// Blocks that lie back to back are put in their units.
    Scatter(Split),
    /// The units' blocks are put back to back, with their trailers after them.
    Gather,
}

/// A body that is being read from the peer.
pub(super) struct Pull {
    grants: VecDeque<RemoteReadGrant>,
    change: LayoutChange,
    body_bytes: usize,
    buffer: Option<ReadBuffer>,
    /// The offset of the next READ in the body, counted in its stored layout.
    at: usize,
}

impl Pull {
    /// `None` unless the grants add up to `granted_bytes`, and their lengths suit `change`.
    pub(super) fn new(
        grants: VecDeque<RemoteReadGrant>,
        granted_bytes: usize,
        change: LayoutChange,
    ) -> Option<Self> {
        let lengths = || grants.iter().map(|grant| grant.bytes as usize);
        let (fits, body_bytes) = match change {
            LayoutChange::None => (true, granted_bytes),
            LayoutChange::Scatter(split) => (split.fits(lengths()), split.body_bytes as usize),
            LayoutChange::Gather => (granted_bytes.is_multiple_of(UNIT_BYTES), granted_bytes),
        };
        let is_valid =
            fits && lengths().all(|bytes| bytes > 0) && lengths().sum::<usize>() == granted_bytes;
        is_valid.then_some(Self { grants, change, body_bytes, buffer: None, at: 0 })
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub(super) fn has_begun(&self) -> bool {
        self.buffer.is_some()
    }

    /// Trailers and checksums are read to the space after the body, in the same buffer.
    fn checksums_at(&self) -> usize {
        self.body_bytes + self.units() * TRAILER_BYTES
    }

    /// How many units are to be scattered.
    fn units(&self) -> usize {
        if let LayoutChange::Scatter(split) = self.change { split.units.into() } else { 0 }
    }

    /// Allocates the buffer. Returns false if registered memory has run out.
    pub(super) fn begin(&mut self) -> bool {
        self.buffer = ReadBuffer::new(self.checksums_at() + self.units() * CRC_BYTES);
        self.has_begun()
    }

    /// The most that the next READ could fetch. `None` once all READs have begun.
    pub(super) fn wanted_bytes(&self) -> Option<usize> {
        self.grants.front().map(|grant| grant.bytes as usize)
    }

    /// Whether the send queue has room for the next READ, and any key that it needs.
    pub(super) fn can_read(&self, sq: &mut SendQueue) -> bool {
        sq.can_post()
            && match self.change {
                LayoutChange::None => true,
                LayoutChange::Scatter(_) => self.grants.len() == 1 || sq.has_scatter_key(),
                LayoutChange::Gather => sq.has_gather_key(),
            }
    }

    /// Adds a READ of at most `bytes_max` to the send queue, if [`Self::can_read`]. `bytes_max` must
    /// cover a unit, or all that is wanted.
    pub(super) fn read_next(
        &mut self,
        sq: &mut SendQueue,
        bytes_max: usize,
    ) -> Result<(), VerbsError> {
        let trailers_end = self.checksums_at();
        let checksums_at = trailers_end + self.at / UNIT_BYTES * CRC_BYTES;
        let (buffer, is_last) = (self.buffer.as_ref().expect("begun"), self.grants.len() == 1);
        let grant = self.grants.front_mut().expect("a READ is wanted");
        let left = grant.bytes as usize;
        let bytes = left.min(bytes_max);
        match self.change {
            LayoutChange::None => {
                sq.read(grant.split_off(bytes), buffer, self.at);
                self.at += bytes;
            }
            LayoutChange::Scatter(_) if is_last => {
                sq.read(grant.split_off(bytes), buffer, trailers_end - left)
            }
            LayoutChange::Scatter(_) => {
                let blocks = (bytes / BLOCK_BYTES).min(sq.scatter_blocks_max());
                sq.scatter(grant.split_off(blocks * BLOCK_BYTES), buffer, self.at, checksums_at)?;
                self.at += blocks * UNIT_BYTES;
            }
            LayoutChange::Gather => {
                let (nth, within) = (self.at / UNIT_BYTES, self.at % UNIT_BYTES);
                let block_at = nth * BLOCK_BYTES;
                let trailer_at = self.body_bytes / UNIT_BYTES * BLOCK_BYTES + nth * TRAILER_BYTES;
                if within == 0 && left >= UNIT_BYTES {
                    let units = (bytes / UNIT_BYTES).min(sq.gather_units_max());
                    sq.gather(grant.split_off(units * UNIT_BYTES), buffer, block_at, trailer_at)?;
                } else if within < BLOCK_BYTES {
                    // A grant may end anywhere in a unit, as the extents of a disk do.
                    let part = grant.split_off(left.min(BLOCK_BYTES - within));
                    sq.read(part, buffer, block_at + within);
                } else {
                    let part = grant.split_off(left.min(UNIT_BYTES - within));
                    sq.read(part, buffer, trailer_at + within - BLOCK_BYTES);
                }
                self.at += left - grant.bytes as usize;
            }
        }
        if grant.bytes == 0 {
            self.grants.pop_front();
        }
        Ok(())
    }

    /// The body, once all of it has come.
    pub(super) fn finish(&mut self, mode: ScatterMode) -> Option<(Buf, BodyLayout)> {
        let mut buf = self.buffer.as_mut().filter(|_| self.grants.is_empty())?.take()?;
        let is_keyed = mode.scatter != Scatter::List;
        let (counter, layout) = match self.change {
            LayoutChange::None => (&METRICS.pulled, BodyLayout::Plain),
            LayoutChange::Scatter(_) => {
                (&METRICS.scattered[mode.scatter as usize], self.insert_trailers(&mut buf, mode))
            }
            LayoutChange::Gather => {
                (&METRICS.gathered[usize::from(is_keyed)], BodyLayout::Gathered)
            }
        };
        counter.inc_by(self.body_bytes as u64);
        buf.truncate(self.body_bytes);
        let (address, bytes) = (buf.as_ptr(), buf.len());
        tracing::trace!(target: "buffers", ?address, bytes, "filled by RDMA READ");
        Some((buf.freeze(), layout))
    }

    /// Puts the trailers between the scattered blocks.
    fn insert_trailers(&self, buf: &mut [u8], mode: ScatterMode) -> BodyLayout {
        let (body, side) = buf.split_at_mut(self.body_bytes);
        let (trailers, stored) = side.split_at(self.units() * TRAILER_BYTES);
        let (units, padding) = body.split_at_mut(self.units() * UNIT_BYTES);
        for (unit, trailer) in units.chunks_mut(UNIT_BYTES).zip(trailers.chunks(TRAILER_BYTES)) {
            unit[BLOCK_BYTES..].copy_from_slice(trailer);
        }
        padding.fill(0);
        let read = |crc: &[u8; CRC_BYTES]| mode.crc_form.read(u32::from_le_bytes(*crc));
        match mode.scatter {
            Scatter::Signed => {
                BodyLayout::Checksummed(stored.as_chunks().0.iter().map(read).collect())
            }
            Scatter::List | Scatter::Interleaved => BodyLayout::Plain,
        }
    }
}
