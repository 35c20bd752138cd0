//! CRC32C. Nearly all of it is of whole blocks and of short headers, which have kernels of their
//! own. Other lengths and other processors are left to `crc-fast`.
//!
//! It is a crate so that it can be optimised in builds that are not.

#[cfg(target_arch = "x86_64")]
mod x86;

/// The CRC32C (Castagnoli) of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = x86::crc32c(bytes) {
        return crc;
    }
    crc_fast::crc32_iscsi(bytes)
}

#[cfg(test)]
mod tests {
    const BLOCK_BYTES: usize = 4096;

    #[test]
    fn crc_agrees_with_another_implementation() {
        assert_eq!(super::crc32c(b"123456789"), 0xe306_9283);
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (0..300).chain([4095, 4096, 4097, 65_536]) {
            let mut bytes = vec![0; len + 1];
            rng.fill(&mut bytes);
            assert_eq!(super::crc32c(&bytes[1..]), crc32c::crc32c(&bytes[1..]), "{len} bytes");
        }
    }

    /// A CRC is linear, so this covers every block.
    #[test]
    fn every_bit_of_a_block_counts_as_it_should() {
        let mut block = [0; BLOCK_BYTES];
        assert_eq!(super::crc32c(&block), crc32c::crc32c(&block));
        for bit in 0..8 * BLOCK_BYTES {
            block[bit / 8] = 1 << (bit % 8);
            assert_eq!(super::crc32c(&block), crc32c::crc32c(&block), "bit {bit}");
            block[bit / 8] = 0;
        }
    }
}
