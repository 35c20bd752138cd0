//! The log's records that carry no block, as the data of a unit. `docs/formats.md` has the layout.

use cairn_protocol::{
    BLOCK_BYTES, CHUNK_MAX_BYTES, ChunkId, SnapshotId,
    unit::{UNIT_ALIGN, UNIT_STRIDE},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::format_error::FormatError;

const MAGIC: [u8; 8] = *b"CAIRNREC";
const VERSION: u32 = 1;
const WHAT: &str = "unit of log records";

/// The most records in one unit.
pub const RECORDS_MAX: usize = (BLOCK_BYTES - size_of::<Header>()) / size_of::<Stored>();

/// Where a unit is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub chunk: ChunkId,
    pub offset_bytes: u32,
}

/// A log record that changes the index without carrying a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// The blocks become zeros.
    Trim { block: u32, blocks: u32 },
    /// Each block that a version still has at `from` is now at `to`.
    Move { block: u32, blocks: u32, from: Address, to: Address },
    /// The contents at this point are a snapshot's.
    Cut { snapshot: SnapshotId },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    count: u32,
}

/// A [`Record`] in its stored layout.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    kind: u64,
    block: u32,
    blocks: u32,
    /// The chunks of a move, or a cut's snapshot.
    ids: [u64; 2],
    offsets_bytes: [u32; 2],
}

impl From<Record> for Stored {
    fn from(record: Record) -> Self {
        match record {
            Record::Trim { block, blocks } => Self { kind: 1, block, blocks, ..Self::default() },
            Record::Move { block, blocks, from, to } => Self {
                kind: 2,
                block,
                blocks,
                ids: [from.chunk.0, to.chunk.0],
                offsets_bytes: [from.offset_bytes, to.offset_bytes],
            },
            Record::Cut { snapshot } => Self { kind: 3, ids: [snapshot.0, 0], ..Self::default() },
        }
    }
}

impl Stored {
    fn record(&self) -> Option<Record> {
        let Self { block, blocks, .. } = *self;
        block.checked_add(blocks)?;
        let address = |nth: usize| {
            let (chunk, offset_bytes) = (ChunkId(self.ids[nth]), self.offsets_bytes[nth]);
            let end_bytes = blocks.checked_mul(UNIT_STRIDE)?.checked_add(offset_bytes)?;
            let fits = end_bytes <= CHUNK_MAX_BYTES && offset_bytes.is_multiple_of(UNIT_ALIGN);
            (fits && chunk != ChunkId::NONE).then_some(Address { chunk, offset_bytes })
        };
        match self.kind {
            1 if blocks > 0 => Some(Record::Trim { block, blocks }),
            2 if blocks > 0 => {
                Some(Record::Move { block, blocks, from: address(0)?, to: address(1)? })
            }
            3 if self.ids[0] != 0 => Some(Record::Cut { snapshot: SnapshotId(self.ids[0]) }),
            _ => None,
        }
    }
}

/// Fills `data`, a whole block.
pub fn encode(records: &[Record], data: &mut [u8]) {
    assert!(records.len() <= RECORDS_MAX);
    data.fill(0);
    let count = records.len().try_into().expect("a unit holds few records");
    let (header, rest) = data.split_at_mut(size_of::<Header>());
    header.copy_from_slice(Header { magic: MAGIC, version: VERSION, count }.as_bytes());
    for (&record, place) in records.iter().zip(rest.chunks_exact_mut(size_of::<Stored>())) {
        place.copy_from_slice(Stored::from(record).as_bytes());
    }
}

pub fn decode(data: &[u8]) -> Result<Vec<Record>, FormatError> {
    let malformed = FormatError::Malformed(WHAT);
    let (header, rest) = Header::read_from_prefix(data).map_err(|_| malformed)?;
    if header.magic != MAGIC {
        return Err(malformed);
    }
    if header.version != VERSION {
        return Err(FormatError::Version(WHAT, header.version));
    }
    let stored = rest.get(..header.count as usize * size_of::<Stored>()).ok_or(malformed)?;
    let stored = cairn_protocol::wire::items::<Stored>(stored).ok_or(malformed)?;
    stored.map(|stored| stored.record().ok_or(malformed)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Vec<Record>, [u8; BLOCK_BYTES]) {
        let at = |chunk, offset_bytes| Address { chunk: ChunkId(chunk), offset_bytes };
        let records = vec![
            Record::Trim { block: 1, blocks: 2 },
            Record::Move { block: 3, blocks: 4, from: at(5, 16), to: at(6, 32) },
            Record::Cut { snapshot: SnapshotId(7) },
        ];
        let mut data = [0xff; BLOCK_BYTES];
        encode(&records, &mut data);
        (records, data)
    }

    #[test]
    fn the_stored_layout_is_fixed() {
        let (records, mut data) = sample();
        let words: [[u32; 10]; 3] = [
            [1, 0, 1, 2, 0, 0, 0, 0, 0, 0],
            [2, 0, 3, 4, 5, 0, 6, 0, 16, 32],
            [3, 0, 0, 0, 7, 0, 0, 0, 0, 0],
        ];
        let mut expected = [b"CAIRNREC\x01\0\0\0\x03\0\0\0", words.as_bytes()].concat();
        expected.resize(BLOCK_BYTES, 0);
        assert_eq!(data[..], expected);
        assert_eq!(decode(&data), Ok(records));
        data[8] = 9;
        assert_eq!(decode(&data), Err(FormatError::Version(WHAT, 9)));
    }

    #[test]
    fn whatever_decodes_encodes_to_the_same_records() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (_, mut data) = sample();
            data[rng.usize(..140)] = rng.u8(..);
            if let Ok(records) = decode(&data) {
                encode(&records, &mut data);
                assert_eq!(decode(&data), Ok(records));
            }
        }
    }
}
