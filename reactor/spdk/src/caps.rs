//! A namespace's capabilities and the meaning of status codes, by the NVMe specification.

use std::io::{self, ErrorKind};

use cairn_reactor::disk::Geometry;

use crate::sys::IdentifyData;

/// A deallocation holds up other commands on many drives, and must end within the timeout.
const DEALLOCATION_BYTES_MAX: u32 = 256 << 20;

/// A namespace's geometry, limits and optional features.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NamespaceCaps {
    pub geometry: Geometry,
    pub transfer_bytes_max: u32,
    /// A command that crosses a multiple of this is slow. Zero if there is none.
    pub boundary_blocks: u32,
    pub can_deallocate: bool,
}

impl NamespaceCaps {
    /// How many of the `len` bytes at `offset` fit in one read or write. SPDK would split a longer
    /// command itself, but might then run out of requests half-way.
    pub fn transfer_bytes(&self, offset: u64, len: usize) -> usize {
        let block_bytes = self.geometry.logical_block_bytes;
        let mut blocks = self.transfer_bytes_max / block_bytes;
        if let Some(mask) = self.boundary_blocks.checked_sub(1) {
            let within = (offset / u64::from(block_bytes)) & u64::from(mask);
            blocks = blocks.min(self.boundary_blocks - u32::try_from(within).expect("masked"));
        }
        len.min((blocks * block_bytes) as usize)
    }

    pub fn deallocation_bytes(len: u64) -> usize {
        u32::try_from(len).unwrap_or(u32::MAX).min(DEALLOCATION_BYTES_MAX) as usize
    }

    /// The first block and the number of blocks.
    pub fn blocks(&self, offset: u64, len: usize) -> (u64, u32) {
        let block_bytes = self.geometry.logical_block_bytes;
        let len = u32::try_from(len).expect("a command is short");
        (offset / u64::from(block_bytes), len / block_bytes)
    }
}

/// The preferred unit of writing, as far as it is atomic in a power cut. Linux computes it in the
/// same way, so a disk keeps its write alignment when it moves between the two drivers.
pub(crate) fn physical_block_bytes(
    logical: u32,
    controller: &IdentifyData,
    ns_data: &IdentifyData,
) -> u32 {
    let word =
        |data: &IdentifyData, at: usize| u32::from(u16::from_le_bytes([data[at], data[at + 1]]));
    let (nsfeat, nawupf, nabo, npwg) =
        (ns_data[24], word(ns_data, 36), word(ns_data, 42), word(ns_data, 64));
    let awupf = word(controller, 528);
    let preferred = if nsfeat & 0x10 == 0 { 0 } else { npwg };
    let atomic = match nabo {
        0 if nsfeat & 0x02 != 0 && nawupf > 0 => nawupf,
        0 => awupf,
        _ => 0,
    };
    // The fields count from zero.
    let bytes = logical.checked_mul(preferred.min(atomic) + 1);
    bytes.filter(|bytes| bytes.is_power_of_two()).unwrap_or(logical)
}

/// Converts a completion's status field to a result.
pub(crate) fn decode_status(status: u16) -> io::Result<()> {
    let (class, code) = ((status >> 9) & 7, (status >> 1) & 0xff);
    let (kind, meaning) = match (class, code) {
        (0, 0) => return Ok(()),
        (0, 0x81) => (ErrorKind::StorageFull, "its capacity is used up"),
        (0, 0x0b | 0x82) => (ErrorKind::Other, "the namespace is gone or not ready"),
        (0, 0x20) => (ErrorKind::Other, "the namespace is write-protected"),
        (2, _) => (ErrorKind::Other, "a media error"),
        _ => (ErrorKind::Other, "an error"),
    };
    let text = format!("the controller reports {meaning} (status type {class}, code {code:#04x})");
    Err(io::Error::new(kind, text))
}

/// The fault, if any, that a controller's status register shows.
pub(crate) fn controller_fault(csts: u32) -> Option<&'static str> {
    const READY: u32 = 1;
    const FATAL: u32 = 2;
    match csts {
        u32::MAX => Some("no longer answers, as if it had been reset or removed"),
        _ if csts & FATAL != 0 => Some("reports a fatal error"),
        _ if csts & READY == 0 => Some("has been reset"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_keeps_within_the_transfer_size_and_the_boundary() {
        for (logical_block_bytes, boundary_blocks, offset, len, expected) in [
            (512, 0, 512, 4096, 4096),
            (512, 0, 512, 1 << 20, 128 << 10),
            (512, 128, 512, 1 << 20, (64 << 10) - 512),
            (4096, 64, 0, 1 << 20, 128 << 10),
            (4096, 64, 63 << 12, 8192, 4096),
        ] {
            let caps = NamespaceCaps {
                geometry: Geometry {
                    size_bytes: 1 << 30,
                    logical_block_bytes,
                    physical_block_bytes: 4096,
                    has_write_cache: true,
                },
                transfer_bytes_max: 128 << 10,
                boundary_blocks,
                can_deallocate: true,
            };
            assert_eq!(caps.transfer_bytes(offset, len), expected);
        }
    }

    #[test]
    fn a_physical_block_is_both_preferred_and_atomic() {
        for (nsfeat, npwg, nawupf, awupf, nabo, expected) in [
            (0x00, 7, 7, 7, 0, 512),
            (0x10, 7, 7, 0, 0, 512),
            (0x10, 31, 0, 7, 0, 4096),
            (0x12, 7, 255, 0, 0, 4096),
            (0x12, 7, 7, 7, 1, 512),
            (0x12, 5, 7, 7, 0, 512),
        ] {
            let (mut controller, mut ns_data) = ([0; 4096], [0; 4096]);
            (ns_data[24], ns_data[64], ns_data[36], ns_data[42]) = (nsfeat, npwg, nawupf, nabo);
            controller[528] = awupf;
            assert_eq!(physical_block_bytes(512, &controller, &ns_data), expected);
        }
    }

    #[test]
    fn only_success_is_success_and_a_full_drive_is_not_broken() {
        assert!(decode_status(0).is_ok() && decode_status(1).is_ok());
        assert!((1..0x800).all(|status| decode_status(status << 1).is_err()));
        assert_eq!(decode_status(0x8103).unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(decode_status(0x8503).unwrap_err().kind(), ErrorKind::Other);
        assert_eq!(
            [1, 0, 3, u32::MAX].map(|csts| controller_fault(csts).is_some()),
            [false, true, true, true]
        );
    }
}
