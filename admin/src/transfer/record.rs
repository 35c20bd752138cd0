//! Records: the ranges of data or zeros that move between a file and a volume.

use cairn_client::Extent;
use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::Buf;

/// The contents of a range.
#[derive(Debug)]
pub(super) enum Record {
    Data { offset_bytes: u64, data: Buf },
    Zeros { offset_bytes: u64, length_bytes: u64 },
}

impl Record {
    pub(super) fn end_bytes(&self) -> u64 {
        match self {
            Self::Data { offset_bytes, data } => offset_bytes + data.len() as u64,
            Self::Zeros { offset_bytes, length_bytes } => offset_bytes + length_bytes,
        }
    }
}

/// Cuts `data` into runs of blocks that are all zeros and runs of blocks that are not.
pub(super) fn find_zeros(offset_bytes: u64, data: Buf) -> impl Iterator<Item = Record> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let mut blocks = data[at..].chunks(BLOCK_BYTES);
        let first = blocks.next()?;
        let zeros = is_zeros(first);
        let alike = blocks.take_while(|block| is_zeros(block) == zeros).map(<[u8]>::len);
        let run = data.slice(at..at + first.len() + alike.sum::<usize>());
        let offset_bytes = offset_bytes + at as u64;
        at += run.len();
        Some(match zeros {
            true => Record::Zeros { offset_bytes, length_bytes: run.len() as u64 },
            false => Record::Data { offset_bytes, data: run },
        })
    })
}

/// Cuts `extent` at the multiples of `step_bytes`.
pub(super) fn pieces(extent: Extent, step_bytes: u64) -> impl Iterator<Item = Extent> {
    let mut at = extent.offset_bytes;
    std::iter::from_fn(move || {
        let length_bytes = (extent.end_bytes() - at).min(step_bytes - at % step_bytes);
        let piece = Extent { offset_bytes: at, length_bytes, ..extent };
        at += length_bytes;
        (length_bytes > 0).then_some(piece)
    })
}

pub(super) fn is_zeros(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    bytes.chunks(BLOCK_BYTES).all(|block| *block == ZEROS[..block.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_are_found_by_the_block() {
        let mut bytes = vec![0; 5 * BLOCK_BYTES + 512];
        bytes[2 * BLOCK_BYTES] = 1;
        bytes[4 * BLOCK_BYTES - 1] = 1;
        let runs: Vec<_> = find_zeros(4096, Buf::copy_from(&bytes))
            .map(|record| (matches!(record, Record::Data { .. }), record.end_bytes()))
            .collect();
        assert_eq!(runs, [(false, 3 * 4096), (true, 5 * 4096), (false, 6 * 4096 + 512)]);
    }
}
