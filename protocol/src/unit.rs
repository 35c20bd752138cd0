//! The unit, of which every chunk is made: a block of data, then a trailer that identifies and
//! checksums it.
//!
//! An append is one or more units back to back, padded with zeros to the chunk's write alignment.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{BLOCK_BYTES, ChunkId, ClusterId, Epoch, crc32c, fixed::fixed};

pub const TRAILER_BYTES: usize = 48;
pub const UNIT_BYTES: usize = BLOCK_BYTES + TRAILER_BYTES;
/// [`UNIT_BYTES`], for arithmetic on offsets in a chunk.
pub const UNIT_STRIDE: u32 = 4144;
/// Every unit begins at a multiple of this.
pub const UNIT_ALIGN: u32 = 16;
/// The most units in one append.
pub const APPEND_MAX_UNITS: u32 = 512;
/// What a ChunkServer returns for each byte of a device block that it cannot read.
pub const UNREADABLE_FILL: u8 = 0xbd;
/// The least write alignment, and that of a packed chunk.
pub const ALIGNMENT_MIN_BYTES: u32 = 512;
/// The length of [`Trailer::summary`].
pub(crate) const SUMMARY_BYTES: usize = 23;
/// Where a summary lies in the trailer of a data shard, and in that of a parity shard.
const OWN_SUMMARY: [Range<usize>; 3] = [16..31, 32..36, 0..4];
const CODED_SUMMARY: [Range<usize>; 3] = [16..32, 32..36, 38..41];

const MAGIC: u8 = 0xca;
const VERSION: u8 = 1;

const _: () = assert!(size_of::<Trailer>() == TRAILER_BYTES && UNIT_STRIDE as usize == UNIT_BYTES);

/// What a unit's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A block of a volume.
    Data = 1,
    /// Log records that carry no block: trims, moves and cuts.
    Records = 2,
    /// Part of a checkpoint.
    Checkpoint = 3,
    /// The parity of a row of a coded group.
    Parity = 4,
    /// Zeros that fill up a data shard.
    Padding = 5,
}

fixed! {
    /// A place in a segment's log.
    #[derive(PartialOrd, Ord)]
    pub struct Sequence {
        pub epoch: Epoch,
        /// From 1 in each epoch.
        pub counter: u64,
    }
}

/// The 48 bytes after a unit's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Trailer {
    pub data_crc: u32,
    /// Where the unit begins in its chunk.
    pub offset_bytes: u32,
    pub chunk: ChunkId,
    pub sequence: Sequence,
    /// The block's number in its segment, or the unit's in its checkpoint.
    pub block: u32,
    /// How many units follow in the same append.
    pub following: u16,
    /// In a log, [`Self::acknowledged_bytes`]. In parity, part of the code. Otherwise zeros.
    extra: [u8; 3],
    kind: u8,
    magic: u8,
    version: u8,
    crc: u32,
}

impl Trailer {
    /// A trailer that has no place yet; [`Stamp::write`] gives it one.
    pub fn new(kind: Kind, block: u32, sequence: Sequence, data_crc: u32) -> Self {
        Self {
            data_crc,
            offset_bytes: 0,
            chunk: ChunkId::NONE,
            sequence,
            block,
            following: 0,
            extra: [0; 3],
            kind: kind as u8,
            magic: MAGIC,
            version: VERSION,
            crc: 0,
        }
    }

    pub fn padding() -> Self {
        Self::new(Kind::Padding, 0, Sequence::default(), crc32c(&[0; BLOCK_BYTES]))
    }

    /// Sets [`Self::acknowledged_bytes`], which must stay 0 below level 2.
    pub fn with_acknowledged(self, length_bytes: u32) -> Self {
        let [low, middle, high, _] = (length_bytes / ALIGNMENT_MIN_BYTES).to_le_bytes();
        Self { extra: [low, middle, high], ..self }
    }

    /// For a unit of a log: at least this much of its chunk was acknowledged when the unit was
    /// sent.
    pub fn acknowledged_bytes(&self) -> u32 {
        let [low, middle, high] = self.extra;
        u32::from_le_bytes([low, middle, high, 0]).saturating_mul(ALIGNMENT_MIN_BYTES)
    }

    /// The trailer's fields that parity covers: all that do not follow from the unit's place. The
    /// top byte of the counter is left out, since no epoch lasts for 2^56 units.
    pub(crate) fn summary(&self) -> [u8; SUMMARY_BYTES] {
        let fields = if self.kind == Kind::Parity as u8 { CODED_SUMMARY } else { OWN_SUMMARY };
        let (mut summary, mut at) = ([0; SUMMARY_BYTES], 0);
        for field in fields {
            summary[at..][..field.len()].copy_from_slice(&self.as_bytes()[field.clone()]);
            at += field.len();
        }
        summary
    }

    fn with_summary(mut self, fields: [Range<usize>; 3], mut summary: &[u8]) -> Self {
        for field in fields {
            let bytes = summary.split_off(..field.len()).expect("the fields add up to it");
            self.as_mut_bytes()[field].copy_from_slice(bytes);
        }
        self
    }

    /// A data shard's trailer. Only padding has no place in the log.
    pub(crate) fn from_summary(summary: [u8; SUMMARY_BYTES]) -> Self {
        let kind = if summary[..8] == [0; 8] { Kind::Padding } else { Kind::Data };
        Self::new(kind, 0, Sequence::default(), 0).with_summary(OWN_SUMMARY, &summary)
    }

    pub(crate) fn of_parity(summary: [u8; SUMMARY_BYTES], data_crc: u32) -> Self {
        Self::new(Kind::Parity, 0, Sequence::default(), data_crc)
            .with_summary(CODED_SUMMARY, &summary)
    }

    /// The trailer of `unit`, unchecked.
    pub fn of(unit: &[u8]) -> Self {
        Self::read_from_bytes(&unit[BLOCK_BYTES..UNIT_BYTES]).expect("the length is exact")
    }

    /// What the unit holds, unless a later release wrote it.
    pub fn kind(&self) -> Result<Kind, UnknownUnit> {
        match (self.version, self.kind) {
            (VERSION, 1) => Ok(Kind::Data),
            (VERSION, 2) => Ok(Kind::Records),
            (VERSION, 3) => Ok(Kind::Checkpoint),
            (VERSION, 4) => Ok(Kind::Parity),
            (VERSION, 5) => Ok(Kind::Padding),
            (version, kind) => Err(UnknownUnit { version, kind }),
        }
    }

    /// Whether these bytes look like a trailer, intact or not.
    pub fn kind_and_magic_are_known(&self) -> bool {
        self.magic == MAGIC && self.kind().is_ok()
    }

    /// Where the unit's append ends, with its padding.
    pub fn append_end_bytes(&self, alignment_bytes: u32) -> u32 {
        let rest_bytes = (u32::from(self.following) + 1) * UNIT_STRIDE;
        (self.offset_bytes + rest_bytes).next_multiple_of(alignment_bytes)
    }

    /// Where the next unit begins: right after this one, or after the append's padding.
    pub fn next_offset_bytes(&self, alignment_bytes: u32) -> u32 {
        let end_bytes = self.offset_bytes + UNIT_STRIDE;
        if self.following == 0 { end_bytes.next_multiple_of(alignment_bytes) } else { end_bytes }
    }

    /// The checksum covers the cluster's identifier, which is not stored here. So neither a
    /// disk's earlier life nor a guest's data can pass for a trailer.
    fn checksum(&self, cluster: ClusterId) -> u32 {
        let mut salted = [0; TRAILER_BYTES + 4];
        salted[..8].copy_from_slice(cluster.as_bytes());
        salted[8..].copy_from_slice(&self.as_bytes()[..TRAILER_BYTES - 4]);
        crc32c(&salted)
    }
}

/// An intact unit that this release cannot interpret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a unit has format version {version} and kind {kind}; upgrade this node to read it")]
pub struct UnknownUnit {
    version: u8,
    kind: u8,
}

/// The length of an append of `units`, with its padding.
pub fn append_bytes(units: u32, alignment_bytes: u32) -> u32 {
    (units * UNIT_STRIDE).next_multiple_of(alignment_bytes)
}

/// Writes and checks the trailers of one chunk.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub cluster: ClusterId,
    pub chunk: ChunkId,
}

impl Stamp {
    /// Puts `trailer` at the end of `unit`, naming its place in this chunk.
    pub fn write(self, unit: &mut [u8], trailer: Trailer, offset_bytes: u32, following: u16) {
        let trailer = self.place(trailer, offset_bytes, following);
        unit[BLOCK_BYTES..UNIT_BYTES].copy_from_slice(trailer.as_bytes());
    }

    /// `trailer` as [`Self::write`] would store it.
    pub fn place(self, mut trailer: Trailer, offset_bytes: u32, following: u16) -> Trailer {
        trailer.chunk = self.chunk;
        trailer.offset_bytes = offset_bytes;
        trailer.following = following;
        trailer.crc = trailer.checksum(self.cluster);
        trailer
    }

    /// Whether `trailer` is intact and belongs to this chunk.
    pub fn owns(self, trailer: &Trailer) -> bool {
        trailer.chunk == self.chunk
            && trailer.magic == MAGIC
            && trailer.crc == trailer.checksum(self.cluster)
    }

    /// The trailer of `unit`, if it is intact and belongs at `offset_bytes` of this chunk.
    pub fn trailer(self, unit: &[u8], offset_bytes: u32) -> Option<Trailer> {
        Some(Trailer::of(unit)).filter(|trailer| self.owns_at(trailer, offset_bytes))
    }

    /// Whether `trailer` is intact and belongs at `offset_bytes` of this chunk.
    pub fn owns_at(self, trailer: &Trailer, offset_bytes: u32) -> bool {
        trailer.offset_bytes == offset_bytes && self.owns(trailer)
    }

    /// As [`Self::trailer`], but only if the data of `unit` is intact too.
    pub fn verify(self, unit: &[u8], offset_bytes: u32) -> Option<Trailer> {
        let trailer = self.trailer(unit, offset_bytes)?;
        FoundUnit { trailer, unit }.is_intact().then_some(trailer)
    }

    /// Every intact trailer whose unit lies wholly in `bytes`, which begin at `offset_bytes` of the
    /// chunk. It needs no boundary to start from, and steps over padding and damage.
    pub fn find(self, bytes: &[u8], offset_bytes: u32) -> impl Iterator<Item = FoundUnit<'_>> {
        let mut at = offset_bytes.next_multiple_of(UNIT_ALIGN);
        std::iter::from_fn(move || {
            loop {
                let start = (at - offset_bytes) as usize;
                let unit = bytes.get(start..start + UNIT_BYTES)?;
                if unit[BLOCK_BYTES + 4..BLOCK_BYTES + 8] == at.to_le_bytes()
                    && let Some(trailer) = self.trailer(unit, at)
                {
                    at += UNIT_STRIDE;
                    return Some(FoundUnit { trailer, unit });
                }
                at += UNIT_ALIGN;
            }
        })
    }
}

/// A unit whose trailer is intact.
#[derive(Clone, Copy, Debug)]
pub struct FoundUnit<'a> {
    pub trailer: Trailer,
    pub unit: &'a [u8],
}

impl FoundUnit<'_> {
    /// Whether the data is intact too.
    pub fn is_intact(&self) -> bool {
        crc32c(&self.unit[..BLOCK_BYTES]) == self.trailer.data_crc
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { cluster: ClusterId(7), chunk: ChunkId(9) };

    /// A chunk of appends of these many units each.
    fn chunk(appends: &[u16]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &units in appends {
            for following in (0..units).rev() {
                let mut unit = [0x5a; UNIT_BYTES];
                let sequence = Sequence { epoch: Epoch(2), counter: 3 };
                let trailer = Trailer::new(Kind::Data, 5, sequence, crc32c(&unit[..BLOCK_BYTES]));
                STAMP.write(&mut unit, trailer, bytes.len().try_into().unwrap(), following);
                bytes.extend(unit);
            }
            bytes.resize(bytes.len().next_multiple_of(4096), 0);
        }
        bytes
    }

    #[test]
    fn the_stored_layout_is_fixed() {
        let bytes = chunk(&[2]);
        let mut expected = crc32c::crc32c(&[0x5a; BLOCK_BYTES]).to_le_bytes().to_vec();
        expected.extend(0u32.to_le_bytes());
        expected.extend([9u64, 2, 3].iter().flat_map(|field| field.to_le_bytes()));
        expected.extend([5, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0xca, 1]);
        let crc = crc32c::crc32c_append(crc32c::crc32c(&7u64.to_le_bytes()), &expected);
        expected.extend(crc.to_le_bytes());
        assert_eq!(bytes[BLOCK_BYTES..UNIT_BYTES], expected);
    }

    #[test]
    fn any_flipped_byte_or_wrong_place_is_caught() {
        let mut unit = chunk(&[1]);
        assert_eq!(STAMP.verify(&unit, 0).unwrap().kind(), Ok(Kind::Data));
        assert_eq!(STAMP.verify(&unit, 4096), None);
        assert_eq!(Stamp { chunk: ChunkId(8), ..STAMP }.verify(&unit, 0), None);
        assert_eq!(Stamp { cluster: ClusterId(8), ..STAMP }.verify(&unit, 0), None);
        for at in 0..UNIT_BYTES {
            unit[at] ^= 0x10;
            assert_eq!(STAMP.verify(&unit, 0), None);
            assert_eq!(STAMP.trailer(&unit, 0).is_some(), at < BLOCK_BYTES);
            unit[at] ^= 0x10;
        }
    }

    #[test]
    fn units_are_found_past_padding_and_damage() {
        let mut bytes = chunk(&[2, 1, 3]);
        bytes[4144 + 4100] ^= 1;
        bytes[12_288] ^= 1;
        let found: Vec<_> = STAMP
            .find(&bytes[7..], 7)
            .map(|found| {
                let trailer = found.trailer;
                (trailer.offset_bytes, trailer.next_offset_bytes(4096), found.is_intact())
            })
            .collect();
        let expected = [
            (12_288, 20_480, false),
            (20_480, 24_624, true),
            (24_624, 28_768, true),
            (28_768, 36_864, true),
        ];
        assert_eq!(found, expected);
    }
}
