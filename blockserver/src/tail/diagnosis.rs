//! Tells an append that a power cut tore from one that was damaged later, by a replica's bytes.
//!
//! A power cut leaves each sector either written or as it was. So a trailer's place with no sign of
//! a trailer was never written, while a trailer that is nearly right, a flipped bit or a sector
//! that cannot be read is damage.

use cairn_protocol::{
    BLOCK_BYTES, crc32c,
    unit::{Stamp, TRAILER_BYTES, Trailer, UNIT_BYTES, UNIT_STRIDE, UNREADABLE_FILL},
};
use zerocopy::IntoBytes;

/// The smallest sector that any disk has.
const SECTOR_BYTES: usize = 512;

/// What one replica has of a [`BrokenAppend`] append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Diagnosis {
    /// No trace of it, or of any later append.
    Nothing,
    /// A trailer of it was never written.
    Torn,
    /// Its trailers are there, and some data is wrong. A power cut or damage could both do that.
    Unclear,
    /// The lacking unit is wrong in a way that no power cut explains.
    Damaged,
    /// The replica recorded it as durable.
    WasDurable,
}

/// An append that is incomplete even when all replicas are merged, or the offset where the next
/// append would begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokenAppend {
    pub offset_bytes: u32,
    /// How many units it is known to have, and at least 1.
    pub units: u32,
    /// Which of them is the first that no replica has intact.
    pub lacking: u32,
}

impl BrokenAppend {
    pub fn length_bytes(&self) -> u32 {
        self.units * UNIT_STRIDE
    }

    /// The data of the lacking unit, in a replica's bytes of the append.
    pub fn lacking_data<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.lacking as usize * UNIT_BYTES..][..BLOCK_BYTES]
    }
}

/// Diagnoses a replica's `bytes` of `append`. Its last intact trailer ends an append at
/// `end_bytes`.
pub fn diagnose(stamp: Stamp, append: BrokenAppend, bytes: &[u8], end_bytes: u32) -> Diagnosis {
    let mut diagnosis = Diagnosis::Unclear;
    for (nth, unit) in (0..).zip(bytes.chunks_exact(UNIT_BYTES)) {
        match diagnose_unit(stamp, unit, append.offset_bytes + nth * UNIT_STRIDE) {
            Diagnosis::Torn if end_bytes <= append.offset_bytes => return Diagnosis::Nothing,
            Diagnosis::Torn => return Diagnosis::Torn,
            found if nth == append.lacking => diagnosis = found,
            _ => {}
        }
    }
    diagnosis
}

fn diagnose_unit(stamp: Stamp, unit: &[u8], offset_bytes: u32) -> Diagnosis {
    let (data, trailer) = (&unit[..BLOCK_BYTES], Trailer::of(unit));
    // Sectors begin at multiples of 16, as units do.
    let is_unreadable =
        |bytes: &[u8]| bytes.chunks_exact(16).any(|piece| piece == [UNREADABLE_FILL; 16]);
    if stamp.owns_at(&trailer, offset_bytes) {
        let is_damaged = is_unreadable(data) || is_one_byte_wrong(data, trailer.data_crc);
        return if is_damaged { Diagnosis::Damaged } else { Diagnosis::Unclear };
    }
    let is_stale = Stamp { chunk: trailer.chunk, ..stamp }.owns(&trailer);
    let spans_sectors = offset_bytes as usize % SECTOR_BYTES + TRAILER_BYTES > SECTOR_BYTES;
    if is_unreadable(trailer.as_bytes()) {
        Diagnosis::Damaged
    } else if is_stale || !(trailer.chunk == stamp.chunk || trailer.kind_and_magic_are_known()) {
        Diagnosis::Torn
    } else if spans_sectors {
        Diagnosis::Unclear
    } else {
        Diagnosis::Damaged
    }
}

/// Whether a change to one byte would give `data` the checksum `expected`. Of blocks that are wrong
/// in other ways, one in 4000 gives a false positive.
fn is_one_byte_wrong(data: &[u8], expected: u32) -> bool {
    const CRC32C_POLYNOMIAL: u32 = 0x82f6_3b78;
    // The difference of two checksums is that of the error alone, so undoing the register's shifts
    // leads back to the wrong byte.
    let unshift = |register: u32, _| match register >> 31 {
        0 => register << 1,
        _ => (register ^ CRC32C_POLYNOMIAL) << 1 | 1,
    };
    let mut register = crc32c(data) ^ expected;
    data.iter().any(|_| {
        register = (0..8).fold(register, unshift);
        (1..=0xff).contains(&register)
    })
}

/// Whether [`Diagnosis::Unclear`] copies of a block look as if whole sectors of them were never
/// written. Rot leaves them nearly alike, and hardly ever exactly alike.
pub fn lost_sectors(copies: &[&[u8]]) -> bool {
    let differing = |a: &[u8], b: &[u8]| a.iter().zip(b).filter(|(a, b)| a != b).count();
    let has_blank =
        |data: &[u8]| data.split(|&byte| byte != 0).any(|run| run.len() >= SECTOR_BYTES);
    let mut pairs =
        copies.iter().enumerate().flat_map(|(nth, a)| copies[..nth].iter().map(move |b| (a, b)));
    pairs.any(|(a, b)| differing(a, b) >= SECTOR_BYTES / 2 || a == b && has_blank(a))
}
