//! The on-disk encoding of an archive record.

use cairn_protocol::{ChunkId, ClusterId, DiskId, crc32c, pb};
use cairn_reactor::{Buf, BufMut};
use prost::Message;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"CAIRNARC";
const VERSION: u32 = 2;
const HEAD_BYTES: usize = size_of::<Head>();
/// The checksum covers what follows it.
const CHECKED_FROM: usize = 12;

/// Where a record belongs. Each record stores this, so stale data in reused space is not mistaken
/// for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub cluster: ClusterId,
    pub disk: DiskId,
    pub chunk: ChunkId,
    pub offset_bytes: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    magic: [u8; 8],
    crc: u32,
    version: u32,
    address: Address,
    body_bytes: u64,
}

/// The error for an intact record of a version that this release does not know.
#[derive(Debug, PartialEq, Eq)]
pub struct Version(pub u32);

pub fn length_bytes(record: &pb::ArchiveRecord, granule_bytes: u32) -> usize {
    (HEAD_BYTES + record.encoded_len()).next_multiple_of(granule_bytes as usize)
}

pub fn encode(record: &pb::ArchiveRecord, address: Address, granule_bytes: u32) -> Buf {
    let body = record.encode_to_vec();
    let body_bytes = body.len() as u64;
    let head = Head { magic: MAGIC, crc: 0, version: VERSION, address, body_bytes };
    let (mut bytes, end) =
        (BufMut::zeroed(length_bytes(record, granule_bytes)), HEAD_BYTES + body.len());
    bytes[..HEAD_BYTES].copy_from_slice(head.as_bytes());
    bytes[HEAD_BYTES..end].copy_from_slice(&body);
    let crc = crc32c(&bytes[CHECKED_FROM..end]);
    bytes[MAGIC.len()..CHECKED_FROM].copy_from_slice(&crc.to_le_bytes());
    bytes.freeze()
}

/// The record with which `bytes` begin, if there is an intact one.
pub fn decode(bytes: &[u8], address: Address) -> Result<Option<pb::ArchiveRecord>, Version> {
    let intact = || {
        let (head, rest) = Head::read_from_prefix(bytes).ok()?;
        let body = rest.get(..head.body_bytes.try_into().ok()?)?;
        let is_intact = (head.magic, head.address) == (MAGIC, address)
            && crc32c(&bytes[CHECKED_FROM..HEAD_BYTES + body.len()]) == head.crc;
        is_intact.then_some((head.version, body))
    };
    match intact() {
        Some((VERSION, body)) => Ok(pb::ArchiveRecord::decode(body).ok()),
        Some((version, _)) => Err(Version(version)),
        None => Ok(None),
    }
}
