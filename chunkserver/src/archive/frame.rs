//! The on-disk encoding of an archive record.

use cairn_protocol::{ChunkId, ClusterId, DiskId, crc32c, pb};
use cairn_reactor::{Buf, BufMut};
use prost::Message;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"CAIRNARC";
const VERSION: u32 = 2;
const HEADER_BYTES: usize = size_of::<Header>();
/// The checksum covers what follows it.
const CHECKED_FROM: usize = 12;

/// Where a record belongs. Each record stores this, so stale data in reused space is not mistaken
/// for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RecordAddress {
    pub cluster: ClusterId,
    pub disk: DiskId,
    pub chunk: ChunkId,
    pub offset_bytes: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    crc: u32,
    version: u32,
    address: RecordAddress,
    body_bytes: u64,
}

/// The error for an intact record of a version that this release does not know.
#[derive(Debug, PartialEq, Eq)]
pub struct UnknownVersion(pub u32);

pub fn length_bytes(record: &pb::ArchiveRecord, alignment_bytes: u32) -> usize {
    (HEADER_BYTES + record.encoded_len()).next_multiple_of(alignment_bytes as usize)
}

pub fn encode(record: &pb::ArchiveRecord, address: RecordAddress, alignment_bytes: u32) -> Buf {
    let body = record.encode_to_vec();
    let body_bytes = body.len() as u64;
    let header = Header { magic: MAGIC, crc: 0, version: VERSION, address, body_bytes };
    let (mut bytes, end) =
        (BufMut::zeroed(length_bytes(record, alignment_bytes)), HEADER_BYTES + body.len());
    bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
    bytes[HEADER_BYTES..end].copy_from_slice(&body);
    let crc = crc32c(&bytes[CHECKED_FROM..end]);
    bytes[MAGIC.len()..CHECKED_FROM].copy_from_slice(&crc.to_le_bytes());
    bytes.freeze()
}

/// The record with which `bytes` begin, if there is an intact one.
pub fn decode(
    bytes: &[u8],
    address: RecordAddress,
) -> Result<Option<pb::ArchiveRecord>, UnknownVersion> {
    let intact = || {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let body = rest.get(..header.body_bytes.try_into().ok()?)?;
        let is_intact = (header.magic, header.address) == (MAGIC, address)
            && crc32c(&bytes[CHECKED_FROM..HEADER_BYTES + body.len()]) == header.crc;
        is_intact.then_some((header.version, body))
    };
    match intact() {
        Some((VERSION, body)) => Ok(pb::ArchiveRecord::decode(body).ok()),
        Some((version, _)) => Err(UnknownVersion(version)),
        None => Ok(None),
    }
}
