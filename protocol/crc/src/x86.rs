//! The CRC32 instruction and carry-less multiplication run on different ports, so a block's first
//! half is folded in vectors while four streams of the instruction take its second.
#![allow(unsafe_code)]

use std::arch::x86_64::{
    __m128i, __m256i, _mm_clmulepi64_si128, _mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64,
    _mm_extract_epi64, _mm_set_epi64x, _mm_xor_si128, _mm256_broadcastsi128_si256,
    _mm256_clmulepi64_epi128, _mm256_extracti128_si256, _mm256_loadu_si256, _mm256_set_epi64x,
    _mm256_xor_si256,
};
use std::sync::LazyLock;

const BLOCK_BYTES: usize = 4096;
/// Up to this length, a single CRC32 stream is faster than combining several.
const SHORT_MAX_BYTES: usize = 256;
const VECTOR_BYTES: usize = 32;
/// The number of vectors in a round, and of CRC32 streams.
const WAYS: usize = 4;
const HALF_BYTES: usize = BLOCK_BYTES / 2;
const STREAM_BYTES: usize = HALF_BYTES / WAYS;
const ROUNDS: usize = STREAM_BYTES / VECTOR_BYTES;
/// The polynomial with its bits reversed, as all values here are.
const POLYNOMIAL: u32 = 0x82f6_3b78;

static HAS_FOLDING: LazyLock<bool> = LazyLock::new(|| {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("pclmulqdq")
        && is_x86_feature_detected!("vpclmulqdq")
});

/// `None` if there is no kernel for this length on this processor.
pub(super) fn crc32c(bytes: &[u8]) -> Option<u32> {
    match bytes.try_into() {
        // SAFETY: the processor has the features.
        Ok(whole) if *HAS_FOLDING => Some(unsafe { block(whole) }),
        _ if bytes.len() <= SHORT_MAX_BYTES && is_x86_feature_detected!("sse4.2") => {
            // SAFETY: the processor has the feature.
            Some(unsafe { short(bytes) })
        }
        _ => None,
    }
}

/// x to this power, modulo the polynomial.
const fn power(mut exponent: usize) -> i64 {
    let mut value = 1u32 << 31;
    while exponent > 0 {
        value = (value >> 1) ^ if value & 1 == 1 { POLYNOMIAL } else { 0 };
        exponent -= 1;
    }
    value as i64
}

/// The multiplier that moves 64 bits forward by `bytes`, onto the start of 128. A bit-reversed
/// product of 64 by 32 bits lands 33 bits short.
const fn shift_constant(bytes: usize) -> i64 {
    power(8 * bytes + 31)
}

/// The multipliers that move both halves of 128 bits forward by `BYTES`.
#[inline]
#[target_feature(enable = "sse2")]
fn shift_constants<const BYTES: usize>() -> __m128i {
    _mm_set_epi64x(const { shift_constant(BYTES - 8) }, const { shift_constant(BYTES) })
}

#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold<const BYTES: usize>(earlier: __m256i, later: __m256i) -> __m256i {
    let by = _mm256_broadcastsi128_si256(shift_constants::<BYTES>());
    let first = _mm256_clmulepi64_epi128::<0x00>(earlier, by);
    let second = _mm256_clmulepi64_epi128::<0x11>(earlier, by);
    _mm256_xor_si256(_mm256_xor_si256(first, later), second)
}

/// What a remainder that has `BYTES` after it adds to the last 64 bits of the block.
#[inline]
#[target_feature(enable = "pclmulqdq,sse4.2")]
fn carried<const BYTES: usize>(remainder: u64) -> u64 {
    let by = _mm_set_epi64x(0, const { power(8 * BYTES - 33) });
    let product = _mm_clmulepi64_si128::<0>(_mm_set_epi64x(0, remainder.cast_signed()), by);
    _mm_extract_epi64::<0>(product).cast_unsigned()
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(bytes: &[u8; VECTOR_BYTES]) -> __m256i {
    // SAFETY: the array is as long as a vector, and the load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "sse4.2")]
fn stream(remainder: u64, bytes: &[u8; VECTOR_BYTES]) -> u64 {
    let words = bytes.as_chunks().0;
    let remainder = _mm_crc32_u64(remainder, u64::from_le_bytes(words[0]));
    let remainder = _mm_crc32_u64(remainder, u64::from_le_bytes(words[1]));
    let remainder = _mm_crc32_u64(remainder, u64::from_le_bytes(words[2]));
    _mm_crc32_u64(remainder, u64::from_le_bytes(words[3]))
}

#[target_feature(enable = "avx2,pclmulqdq,vpclmulqdq")]
fn block(bytes: &[u8; BLOCK_BYTES]) -> u32 {
    const ROUND_BYTES: usize = WAYS * VECTOR_BYTES;
    let (folded, streamed) = bytes.as_chunks::<VECTOR_BYTES>().0.split_at(WAYS * ROUNDS);
    let seed = _mm256_set_epi64x(0, 0, 0, u32::MAX.into());
    let mut vectors = [load(&folded[0]), load(&folded[1]), load(&folded[2]), load(&folded[3])];
    vectors[0] = _mm256_xor_si256(vectors[0], seed);
    let mut streams = [0; WAYS];
    for round in 0..ROUNDS {
        for way in 0..WAYS {
            if round > 0 {
                vectors[way] = fold::<ROUND_BYTES>(vectors[way], load(&folded[round * WAYS + way]));
            }
            streams[way] = stream(streams[way], &streamed[way * ROUNDS + round]);
        }
    }

    let [a, b, c, d] = vectors;
    let (early, late) = (fold::<VECTOR_BYTES>(a, b), fold::<VECTOR_BYTES>(c, d));
    let last = fold::<{ 2 * VECTOR_BYTES }>(early, late);
    let (low, by) = (_mm256_extracti128_si256::<0>(last), shift_constants::<16>());
    let moved =
        _mm_xor_si128(_mm_clmulepi64_si128::<0x00>(low, by), _mm_clmulepi64_si128::<0x11>(low, by));
    let rest = _mm_xor_si128(moved, _mm256_extracti128_si256::<1>(last));
    let half = _mm_crc32_u64(0, _mm_extract_epi64::<0>(rest).cast_unsigned());
    let half = _mm_crc32_u64(half, _mm_extract_epi64::<1>(rest).cast_unsigned());

    let earlier = carried::<HALF_BYTES>(half)
        ^ carried::<{ 3 * STREAM_BYTES }>(streams[0])
        ^ carried::<{ 2 * STREAM_BYTES }>(streams[1])
        ^ carried::<STREAM_BYTES>(streams[2]);
    !narrow(_mm_crc32_u64(0, earlier) ^ streams[3])
}

#[target_feature(enable = "sse4.2")]
fn short(bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let mut wide = u32::MAX.into();
    for word in words {
        wide = _mm_crc32_u64(wide, u64::from_le_bytes(*word));
    }
    let (mut remainder, (halves, rest)) = (narrow(wide), rest.as_chunks());
    for half in halves {
        remainder = _mm_crc32_u32(remainder, u32::from_le_bytes(*half));
    }
    for &byte in rest {
        remainder = _mm_crc32_u8(remainder, byte);
    }
    !remainder
}

fn narrow(remainder: u64) -> u32 {
    u32::try_from(remainder).expect("the instruction clears the upper half")
}
