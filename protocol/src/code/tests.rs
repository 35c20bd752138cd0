//! Tests of the erasure code, and pins of its stored parity.

use fastrand::Rng;

use super::*;
use crate::{
    Epoch,
    unit::{Kind, Sequence, UNIT_STRIDE},
};

const CLUSTER: ClusterId = ClusterId(7);

fn group(data: u32, parity: u32) -> Group {
    Group { first: ChunkId(100), scheme: Scheme::new(data, parity).unwrap() }
}

/// The shards of one append of two rows. The last data unit is padding.
fn encode(group: Group) -> Vec<Vec<u8>> {
    let data = group.scheme.data();
    let mut shards = vec![vec![0; 2 * UNIT_BYTES]; group.scheme.shards()];
    // Spelled out, since the pinned bytes must not depend on a crate's generator.
    let mut state = 1u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state
    };
    for (nth, chunk) in group.shards().enumerate() {
        let (earlier, rest) = shards.split_at_mut(nth);
        for (row, unit) in (0..2u16).zip(rest[0].chunks_mut(UNIT_BYTES)) {
            let at = u32::from(row) * UNIT_STRIDE;
            if nth >= data {
                let row: Vec<_> = earlier[..data].iter().map(|s| &s[at as usize..]).collect();
                assert!(Coder::new(CLUSTER, group, chunk).derive(&row, unit));
                continue;
            }
            let mut trailer = Trailer::padding();
            if (nth, row) != (data - 1, 1) {
                unit[..BLOCK_BYTES].fill_with(|| next().to_be_bytes()[0]);
                let (epoch, counter) = (u64::from(next()) << 32 | 1, u64::from(next()) << 24 | 1);
                let sequence = Sequence { epoch: Epoch(epoch), counter };
                trailer = Trailer::new(Kind::Data, next(), sequence, crc32c(&unit[..BLOCK_BYTES]));
            }
            Stamp { cluster: CLUSTER, chunk }.write(unit, trailer, at, 1 - row);
        }
    }
    shards
}

fn rebuild(group: Group, shards: &[Vec<u8>], from: &[usize], target: usize) -> Vec<u8> {
    let ids: Vec<_> = group.shards().collect();
    let mut bytes = vec![0; 2 * UNIT_BYTES];
    let sources = from.iter().map(|&nth| (ids[nth], &shards[nth][..]));
    Coder::new(CLUSTER, group, ids[target]).rebuild(sources, 0, &mut bytes);
    bytes
}

#[test]
fn any_shards_enough_in_number_yield_every_other_exactly() {
    let mut rng = Rng::with_seed(1);
    for (data, parity) in [(2, 1), (2, 4), (4, 2), (6, 3), (16, 4)] {
        let group = group(data, parity);
        let (shards, count) = (encode(group), group.scheme.shards());
        let mut losses: Vec<u32> =
            (0..1 << count).filter(|m: &u32| m.count_ones() == parity).collect();
        rng.shuffle(&mut losses);
        for lost in losses.into_iter().take(84) {
            let (gone, mut left): (Vec<_>, Vec<_>) = (0..count).partition(|n| lost >> n & 1 == 1);
            rng.shuffle(&mut left);
            for target in gone {
                assert!(rebuild(group, &shards, &left, target) == shards[target], "{lost:b}");
            }
        }
    }
}

#[test]
fn damaged_repeated_and_misplaced_units_do_not_count() {
    let group = group(4, 2);
    let mut shards = encode(group);
    shards[1][5] ^= 1;
    shards[2][UNIT_BYTES + BLOCK_BYTES + 20] ^= 1;
    assert!(rebuild(group, &shards, &[1, 2, 3, 4, 5], 0) == shards[0]);
    let partly = rebuild(group, &shards, &[1, 3, 3, 4, 5], 0);
    assert!(partly[..UNIT_BYTES] == [0; UNIT_BYTES]);
    assert!(partly[UNIT_BYTES..] == shards[0][UNIT_BYTES..]);
    shards.swap(4, 5);
    assert!(rebuild(group, &shards, &[1, 2, 3, 4, 5], 0).iter().all(|&byte| byte == 0));
}

#[test]
fn parity_that_is_wrong_but_intact_yields_no_unit() {
    let group = group(2, 1);
    let mut shards = encode(group);
    shards[2][0] ^= 1;
    let mut trailer = Trailer::of(&shards[2]);
    trailer.data_crc = crc32c(&shards[2][..BLOCK_BYTES]);
    Stamp { cluster: CLUSTER, chunk: trailer.chunk }.write(&mut shards[2], trailer, 0, 1);
    let stamp = Stamp { cluster: CLUSTER, chunk: group.first };
    assert_eq!(stamp.trailer(&rebuild(group, &shards, &[1, 2], 0), 0), None);
}

#[test]
fn trailers_are_rebuilt_without_their_data() {
    let group = group(4, 2);
    let shards = encode(group);
    let of = |nth: usize| shards[nth].chunks(UNIT_BYTES).map(Trailer::of).collect::<Vec<_>>();
    let others = [0, 0, 2, 4, 5].into_iter().flat_map(of);
    assert_eq!(Coder::new(CLUSTER, group, ChunkId(103)).trailers(others), of(3));
    assert_eq!(of(3)[1].kind(), Ok(Kind::Padding));
}

/// The field as `docs/formats.md` gives it, without the crate: elements in the polynomial basis.
fn polynomial(element: u16) -> u32 {
    const BASIS: [u32; 16] = [
        0x0001, 0xacca, 0x3c0e, 0x163e, 0xc582, 0xed2e, 0x914c, 0x4012, 0x6c98, 0x10d8, 0x6a72,
        0xb900, 0xfdb8, 0xfb34, 0xff38, 0x991e,
    ];
    (0..16).filter(|bit| element >> bit & 1 == 1).fold(0, |sum, bit| sum ^ BASIS[bit])
}

fn times(a: u32, b: u32) -> u32 {
    (0..16)
        .rev()
        .fold(0, |sum: u32, bit| (sum << 1) ^ ((sum >> 15) * 0x1002d) ^ ((b >> bit & 1) * a))
}

#[test]
fn parity_is_what_the_documented_formula_gives() {
    let inverse =
        |x: u32| (0..15).fold((1, x), |(sum, x), _| (times(sum, times(x, x)), times(x, x))).0;
    let shards = encode(group(16, 4));
    for parity in 0..4u16 {
        let weights: Vec<_> =
            (16..32).map(|y| times(polynomial(y), inverse(polynomial(y ^ parity)))).collect();
        let holds = |symbol: &dyn Fn(&[u8]) -> u16| {
            let terms = weights.iter().zip(&shards).map(|(&w, s)| times(w, polynomial(symbol(s))));
            terms.fold(0, |a, b| a ^ b) == polynomial(symbol(&shards[16 + usize::from(parity)]))
        };
        for low in (0..BLOCK_BYTES).filter(|at| at % 64 < 32).step_by(7) {
            assert!(holds(&|unit| u16::from_le_bytes([unit[low], unit[low + 32]])));
        }
        let own = (16..31).chain(32..36).chain(0..4);
        for (own, coded) in own.zip((16..36).chain(38..41)) {
            let at = |unit: &[u8]| if unit[BLOCK_BYTES + 41] == 4 { coded } else { own };
            assert!(holds(&|unit| unit[BLOCK_BYTES + at(unit)].into()));
        }
    }
}

#[test]
fn stored_parity_never_changes() {
    let shards = encode(group(6, 3));
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let starts = shards[6..].iter().map(|shard| hex(&shard[..4]));
    assert!(starts.eq(["134cdf02", "2768111c", "19605f08"]));
    // Each begins with the checksum of all its unit's data.
    let trailers = shards[6..].iter().map(|shard| hex(&shard[BLOCK_BYTES..UNIT_BYTES - 4]));
    assert!(trailers.eq([
        "8b048ad6000000006a000000000000000000000016552ac7000000520aed2c9aebbf1002010045734e04ca01",
        "b9d7a23e000000006b000000000000000a000000dedd4ba00a000008004ef7ca8d70e6b20100d476fb04ca01",
        "6e88659a000000006c0000000000000009000000bdbd0074090000e98c2cac70fb47b90c01000073da04ca01"
    ]));
}

#[test]
fn redundancies_by_table() {
    for (text, shown) in [("2X", "2x"), ("3x", "3x"), ("RS4+2", "rs4+2"), ("rs16+4", "rs16+4")] {
        assert_eq!(text.parse::<Redundancy>().unwrap().to_string(), shown);
    }
    for bad in
        ["", "1x", "4x", "rs", "rs4", "rs1+1", "rs4+0", "rs17+2", "rs4+5", "rs4++2", "rs260+2"]
    {
        assert_eq!(bad.parse::<Redundancy>(), Err(BadRedundancy), "{bad}");
    }
}
