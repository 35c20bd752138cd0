//! The backup stream: a header, then records in the order of their offsets, then an end.
//!
//! Each record repeats the checksum of what precedes it, so none can be lost, repeated or borrowed
//! from another stream unnoticed.

use std::io::{self, Read, Write};

use cairn_protocol::crc32c;
use cairn_protocol::names::{self, NAME_MAX_BYTES};
use cairn_reactor::BufMut;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::RECORD_BYTES_MAX;
use super::record::Record;

pub(super) const MAGIC: [u8; 16] = *b"CAIRN-BACKUP\r\n\x1a\n";
const VERSION: u32 = 1;

const KIND_DATA: u32 = 1;
const KIND_ZEROS: u32 = 2;
const KIND_END: u32 = 3;

/// Identifies a snapshot across clusters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SnapshotIdentity {
    pub(super) name: String,
    pub(super) fingerprint: u64,
}

/// What a stream holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) size_bytes: u64,
    pub(super) snapshot: SnapshotIdentity,
    /// When the snapshot was taken, or 0 if the stream does not say.
    pub(super) created_unix_s: u32,
    /// What the records apply to. `None` is a volume of zeros.
    pub(super) base: Option<SnapshotIdentity>,
}

/// Why a backup stream cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error("it is not a backup stream, or its beginning is damaged")]
    Magic,
    #[error(
        "the backup stream has format version {0}, and this release reads version {VERSION}; use \
         the release that wrote it"
    )]
    Version(u32),
    #[error("the backup stream is truncated; copy or export it again")]
    Truncated,
    #[error("the backup stream is damaged near byte {0}; copy or export it again")]
    Damaged(u64),
    #[error("something follows the end of the backup stream; import one stream at a time")]
    Trailing,
    #[error("cannot read the backup stream: {0}")]
    Io(io::Error),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredHeader {
    magic: [u8; 16],
    version: u32,
    /// Release 0.1.0 writes 0, and does not read it.
    created_unix_s: u32,
    size_bytes: u64,
    fingerprint: u64,
    base_fingerprint: u64,
    name: [u8; NAME_MAX_BYTES],
    /// Empty in a full stream.
    base_name: [u8; NAME_MAX_BYTES],
    padding: u32,
    crc: u32,
}

/// The magic and the version, which every version begins with.
const PREAMBLE_BYTES: usize = 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredRecord {
    kind: u32,
    data_crc: u32,
    offset_bytes: u64,
    length_bytes: u64,
    previous_crc: u32,
    crc: u32,
}

/// The CRC32C of all fields but the last, which stores it.
fn checksum(stored: &(impl IntoBytes + Immutable)) -> u32 {
    crc32c(&stored.as_bytes()[..size_of_val(stored) - size_of::<u32>()])
}

fn pack_name(name: &str) -> [u8; NAME_MAX_BYTES] {
    let mut field = [0; NAME_MAX_BYTES];
    field[..name.len()].copy_from_slice(name.as_bytes());
    field
}

fn unpack_identity(field: &[u8], fingerprint: u64) -> Result<SnapshotIdentity, StreamError> {
    let name = String::from_utf8_lossy(field).trim_end_matches('\0').to_owned();
    let is_valid = names::check("snapshot", &name).is_ok() && fingerprint != 0;
    is_valid.then_some(SnapshotIdentity { name, fingerprint }).ok_or(StreamError::Damaged(0))
}

/// Whether a file that begins with `start` was meant as a stream. A damaged or truncated magic
/// counts, or else the stream would be imported as an image.
pub(super) fn is_stream(start: &[u8]) -> bool {
    let matching = start.iter().zip(&MAGIC).filter(|(seen, expected)| seen == expected).count();
    !start.is_empty() && matching * 4 >= start.len().min(MAGIC.len()) * 3
}

/// Writes a backup stream.
pub(super) struct Encoder<W> {
    output: W,
    last_crc: u32,
}

impl<W: Write> Encoder<W> {
    pub(super) fn begin(mut output: W, header: &Header) -> io::Result<Self> {
        let mut stored = StoredHeader {
            magic: MAGIC,
            version: VERSION,
            created_unix_s: header.created_unix_s,
            size_bytes: header.size_bytes,
            fingerprint: header.snapshot.fingerprint,
            name: pack_name(&header.snapshot.name),
            ..StoredHeader::new_zeroed()
        };
        if let Some(base) = &header.base {
            (stored.base_name, stored.base_fingerprint) = (pack_name(&base.name), base.fingerprint);
        }
        stored.crc = checksum(&stored);
        output.write_all(stored.as_bytes())?;
        Ok(Self { output, last_crc: stored.crc })
    }

    pub(super) fn put(&mut self, record: &Record) -> io::Result<()> {
        match *record {
            Record::Data { offset_bytes, ref data } => {
                self.write(KIND_DATA, offset_bytes, data.len() as u64, data)
            }
            Record::Zeros { offset_bytes, length_bytes } => {
                self.write(KIND_ZEROS, offset_bytes, length_bytes, &[])
            }
        }
    }

    /// Without this, the stream reads as truncated.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.write(KIND_END, 0, 0, &[])?;
        self.output.flush()
    }

    fn write(
        &mut self,
        kind: u32,
        offset_bytes: u64,
        length_bytes: u64,
        data: &[u8],
    ) -> io::Result<()> {
        let (data_crc, previous_crc) = (crc32c(data), self.last_crc);
        let mut stored =
            StoredRecord { kind, data_crc, offset_bytes, length_bytes, previous_crc, crc: 0 };
        stored.crc = checksum(&stored);
        self.last_crc = stored.crc;
        self.output.write_all(stored.as_bytes())?;
        self.output.write_all(data)
    }
}

/// Reads a backup stream. It yields only verified records, and ends only at an intact end record.
pub(super) struct Decoder<R> {
    input: R,
    read_bytes: u64,
    size_bytes: u64,
    /// No later record may begin before this.
    reached_bytes: u64,
    last_crc: u32,
}

impl<R: Read> Decoder<R> {
    pub(super) fn begin(input: R) -> Result<(Header, Self), StreamError> {
        let mut decoder =
            Self { input, read_bytes: 0, size_bytes: 0, reached_bytes: 0, last_crc: 0 };
        let mut stored = StoredHeader::new_zeroed();
        decoder.fill(&mut stored.as_mut_bytes()[..PREAMBLE_BYTES])?;
        if stored.magic != MAGIC {
            return Err(StreamError::Magic);
        }
        if stored.version != VERSION {
            return Err(StreamError::Version(stored.version));
        }
        decoder.fill(&mut stored.as_mut_bytes()[PREAMBLE_BYTES..])?;
        if stored.crc != checksum(&stored) {
            return Err(StreamError::Damaged(0));
        }
        let snapshot = unpack_identity(&stored.name, stored.fingerprint)?;
        let base = match stored.base_name[0] {
            0 => None,
            _ => Some(unpack_identity(&stored.base_name, stored.base_fingerprint)?),
        };
        (decoder.size_bytes, decoder.last_crc) = (stored.size_bytes, stored.crc);
        let StoredHeader { size_bytes, created_unix_s, .. } = stored;
        Ok((Header { size_bytes, snapshot, created_unix_s, base }, decoder))
    }

    pub(super) fn next(&mut self) -> Result<Option<Record>, StreamError> {
        let damaged = StreamError::Damaged(self.read_bytes);
        let mut stored = StoredRecord::new_zeroed();
        self.fill(stored.as_mut_bytes())?;
        if stored.crc != checksum(&stored) || stored.previous_crc != self.last_crc {
            return Err(damaged);
        }
        self.last_crc = stored.crc;
        let StoredRecord { kind, offset_bytes, length_bytes, .. } = stored;
        if kind == KIND_END {
            return match self.fill(&mut [0]) {
                Ok(()) => Err(StreamError::Trailing),
                Err(StreamError::Truncated) => Ok(None),
                Err(error) => Err(error),
            };
        }
        match offset_bytes.checked_add(length_bytes) {
            Some(end) if offset_bytes >= self.reached_bytes && end <= self.size_bytes => {
                self.reached_bytes = end;
            }
            _ => return Err(damaged),
        }
        match (kind, usize::try_from(length_bytes)) {
            (KIND_ZEROS, _) => Ok(Some(Record::Zeros { offset_bytes, length_bytes })),
            (KIND_DATA, Ok(len @ 1..=RECORD_BYTES_MAX)) => {
                let mut data = BufMut::new(len);
                self.fill(&mut data)?;
                if crc32c(&data) != stored.data_crc {
                    return Err(damaged);
                }
                Ok(Some(Record::Data { offset_bytes, data: data.freeze() }))
            }
            _ => Err(damaged),
        }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), StreamError> {
        self.read_bytes += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => StreamError::Truncated,
            _ => StreamError::Io(error),
        })
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::Buf;

    use super::*;

    const HEADER_BYTES: usize = size_of::<StoredHeader>();

    fn header() -> Header {
        let identity =
            |name: &str, fingerprint| SnapshotIdentity { name: name.into(), fingerprint };
        let base = Some(identity(&"b".repeat(NAME_MAX_BYTES), 1));
        Header { size_bytes: 1 << 30, snapshot: identity("tuesday", 2), created_unix_s: 3, base }
    }

    fn data(offset_bytes: u64, len: usize) -> Record {
        Record::Data { offset_bytes, data: Buf::copy_from(&vec![7; len]) }
    }

    fn encode(header: &Header, records: &[Record]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut encoder = Encoder::begin(&mut bytes, header).unwrap();
        records.iter().for_each(|record| encoder.put(record).unwrap());
        encoder.finish().unwrap();
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<(Header, Vec<Record>), StreamError> {
        let (header, mut decoder) = Decoder::begin(bytes)?;
        let records = std::iter::from_fn(|| decoder.next().transpose());
        Ok((header, records.collect::<Result<_, _>>()?))
    }

    fn sample() -> Vec<u8> {
        let zeros = Record::Zeros { offset_bytes: 4096, length_bytes: 8192 };
        encode(&header(), &[data(0, 64), zeros, data((1 << 30) - 64, 64)])
    }

    #[test]
    fn what_is_encoded_is_decoded() {
        let (decoded, records) = decode(&sample()).unwrap();
        assert_eq!(decoded, header());
        assert_eq!(records.iter().map(Record::end_bytes).collect::<Vec<_>>(), [64, 12288, 1 << 30]);
        assert_eq!(encode(&decoded, &records), sample());
        let full = Header { base: None, ..header() };
        assert_eq!(decode(&encode(&full, &[])).unwrap().0, full);
    }

    #[test]
    fn the_layout_is_as_documented() {
        let bytes = sample();
        assert_eq!(bytes.len(), 312 + 4 * 32 + 2 * 64);
        assert_eq!(&bytes[..20], b"CAIRN-BACKUP\r\n\x1a\n\x01\0\0\0");
        assert_eq!(bytes[20..24], 3u32.to_le_bytes());
        assert_eq!(bytes[24..48], *[1u64 << 30, 2, 1].as_bytes());
        assert_eq!(&bytes[48..56], b"tuesday\0");
        assert_eq!(bytes[308..312], crc32c(&bytes[..308]).to_le_bytes());
        assert_eq!(bytes[312..320], *[KIND_DATA, crc32c(&[7; 64])].as_bytes());
        assert_eq!(bytes[336..340], bytes[308..312]);
    }

    #[test]
    fn every_truncation_and_every_flipped_bit_is_refused() {
        let mut bytes = sample();
        for len in 1..bytes.len() {
            assert!(is_stream(&bytes[..len]));
            assert!(matches!(decode(&bytes[..len]), Err(StreamError::Truncated)), "{len} bytes");
        }
        for bit in 0..bytes.len() * 8 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(is_stream(&bytes) && decode(&bytes).is_err(), "bit {bit}");
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        assert!(!is_stream(&[0; 512]) && !is_stream(&[]));
    }

    #[test]
    fn missing_misplaced_and_surplus_records_are_refused() {
        let mut missing = sample();
        missing.drain(HEADER_BYTES..HEADER_BYTES + 32 + 64);
        assert!(matches!(decode(&missing), Err(StreamError::Damaged(312))));
        assert!(matches!(decode(&sample().repeat(2)), Err(StreamError::Trailing)));
        for records in [
            vec![data(4096, 64), data(0, 64)],
            vec![data(1 << 30, 1)],
            vec![data(0, RECORD_BYTES_MAX + 1)],
            vec![Record::Zeros { offset_bytes: 1, length_bytes: u64::MAX }],
        ] {
            assert!(matches!(decode(&encode(&header(), &records)), Err(StreamError::Damaged(_))));
        }
    }

    #[test]
    fn a_later_version_is_refused_by_name() {
        let mut bytes = sample();
        bytes[16] = 9;
        assert!(decode(&bytes).unwrap_err().to_string().contains("format version 9"));
    }
}
