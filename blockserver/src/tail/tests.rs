//! Table tests of the rules that decide where an unsealed chunk ends.

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, ClusterId, crc32c,
    unit::{Kind, Sequence, Stamp, UNIT_BYTES, UNREADABLE_FILL},
};

use super::{
    FenceResult::{Gone, Missing, Replaced, Silent},
    diagnosis::Diagnosis::{Damaged, Nothing, Torn, Unclear, WasDurable},
    *,
};

const STAMP: Stamp = Stamp { cluster: ClusterId(7), chunk: ChunkId(9) };
/// An append of one unit, with its padding.
const LONE: u32 = 8192;

fn exact(end_bytes: u32) -> FenceResult {
    FenceResult::Fenced(Fenced {
        durable_bytes: end_bytes,
        end_bytes,
        exact: 1,
        from_memory: 1,
        may_lack_appends: 0,
    })
}

fn journaled(end_bytes: u32) -> FenceResult {
    FenceResult::Fenced(Fenced {
        durable_bytes: end_bytes,
        end_bytes,
        exact: 1,
        from_memory: 0,
        may_lack_appends: 0,
    })
}

fn scanned(durable_bytes: u32, end_bytes: u32) -> FenceResult {
    FenceResult::Fenced(Fenced {
        durable_bytes,
        end_bytes,
        exact: 0,
        from_memory: 0,
        may_lack_appends: 0,
    })
}

#[test]
fn bounds_by_table() {
    let between = |from_bytes, to_bytes| TailBounds::Between { from_bytes, to_bytes };
    for (results, expected) in [
        ([exact(8), exact(6), exact(7)], between(6, 6)),
        ([exact(8), Silent, Silent], between(8, 8)),
        ([exact(8), Missing, Missing], between(8, 8)),
        ([exact(8), scanned(2, 5), Silent], between(2, 8)),
        ([exact(8), scanned(2, 5), scanned(3, 6)], between(2, 8)),
        ([scanned(2, 5), scanned(2, 5), scanned(2, 8)], between(2, 8)),
        ([scanned(2, 5), scanned(2, 7), Silent], between(2, 7)),
        ([journaled(5), exact(8), exact(9)], between(5, 8)),
        ([journaled(5), journaled(5), scanned(2, 8)], between(2, 8)),
        ([journaled(8), exact(6), journaled(7)], between(6, 6)),
        ([journaled(5), journaled(5), Missing], between(5, 5)),
        ([journaled(5), Silent, Silent], TailBounds::Wait),
        ([journaled(5), Missing, Missing], TailBounds::Wait),
        ([scanned(2, 5), Gone, Silent], TailBounds::Wait),
        ([scanned(2, 5), Gone, Missing], TailBounds::Wait),
        ([scanned(2, 5), Replaced, Missing], TailBounds::Wait),
        ([scanned(2, 5), Replaced, Replaced], between(2, 5)),
        ([scanned(2, 5), Gone, Gone], between(2, 5)),
        ([Gone, Missing, Silent], TailBounds::Wait),
        ([Gone, Missing, Missing], TailBounds::Lost),
        ([Gone, Gone, Gone], TailBounds::Lost),
    ] {
        assert_eq!(bounds(&results), expected, "{results:?}");
    }
}

#[test]
fn a_silent_replica_is_awaited_unless_a_live_one_has_answered() {
    for (results, expected) in [
        ([journaled(5), scanned(2, 5), Silent], true),
        ([journaled(5), exact(5), Silent], false),
        ([journaled(5), scanned(2, 5), Gone], false),
    ] {
        assert_eq!(should_await_silent(&results), expected, "{results:?}");
    }
}

#[test]
fn what_a_replica_recorded_needs_no_reading() {
    for (result, expected) in [
        (journaled(5), Some(Nothing)),
        (journaled(6), Some(WasDurable)),
        (scanned(6, 8), Some(WasDurable)),
        (scanned(5, 5), None),
    ] {
        assert_eq!(diagnose_from_fence(result.fenced().unwrap(), 5), expected, "{result:?}");
    }
    let lacking =
        Fenced { durable_bytes: 5, end_bytes: 5, may_lack_appends: 1, ..Fenced::default() };
    assert_eq!(
        [4, 5].map(|at| diagnose_from_fence(&lacking, at)),
        [Some(WasDurable), Some(Damaged)]
    );
}

#[test]
fn decisions_by_table() {
    use TailDecision::{Keep, Truncate, Wait};
    // While another replica may return, once it is gone, and once the loss is accepted.
    let table: &[(&[_], bool, _)] = &[
        (&[Nothing, Nothing], false, [Truncate, Truncate, Truncate]),
        (&[Nothing, Torn], false, [Truncate, Truncate, Truncate]),
        (&[Torn, Torn], false, [Truncate, Truncate, Truncate]),
        (&[Torn, Unclear], false, [Truncate, Truncate, Truncate]),
        (&[Nothing, Damaged], false, [Wait, Truncate, Truncate]),
        (&[Nothing, WasDurable], false, [Wait, Keep, Keep]),
        (&[Unclear, Unclear], true, [Wait, Truncate, Truncate]),
        (&[Unclear, Unclear], false, [Wait, Keep, Keep]),
        (&[Damaged, Damaged], false, [Wait, Keep, Keep]),
        (&[Nothing], false, [Wait, Truncate, Truncate]),
        (&[Torn], false, [Wait, Keep, Truncate]),
        (&[Unclear], false, [Wait, Keep, Keep]),
        (&[Damaged, Damaged, Damaged], false, [Wait, Keep, Keep]),
        (&[Unclear, Unclear, Unclear], false, [Wait, Keep, Keep]),
        (&[Unclear, Unclear, Damaged], true, [Wait, Truncate, Truncate]),
        (&[Unclear, Unclear, WasDurable], true, [Wait, Keep, Keep]),
        (&[Nothing, Torn, WasDurable], false, [Truncate, Truncate, Truncate]),
        (&[Nothing, WasDurable, WasDurable], false, [Wait, Keep, Keep]),
    ];
    for &(diagnoses, lost_sectors, expected) in table {
        let decisions = |is_acknowledged| {
            [AbsentReplicas::MayReturn, AbsentReplicas::Gone, AbsentReplicas::LossAccepted].map(
                |absent| {
                    let diagnoses = diagnoses.to_vec();
                    decide(&Evidence { is_acknowledged, diagnoses, lost_sectors, absent })
                },
            )
        };
        assert_eq!(decisions(false), expected, "{diagnoses:?}");
        assert_eq!(decisions(true), [Wait, Keep, Keep], "{diagnoses:?}");
    }
}

#[test]
fn a_replaced_disk_is_waited_for_only_if_there_is_a_sign_of_more() {
    for (diagnoses, is_acknowledged, expected) in [
        (vec![Nothing], false, TailDecision::Truncate),
        (vec![Nothing], true, TailDecision::Wait),
        (vec![Torn], false, TailDecision::Wait),
        (vec![Damaged], false, TailDecision::Wait),
        (vec![Torn, Torn], false, TailDecision::Truncate),
        (vec![Unclear, Unclear], false, TailDecision::Wait),
    ] {
        let evidence = Evidence {
            is_acknowledged,
            diagnoses,
            lost_sectors: true,
            absent: AbsentReplicas::Replaced,
        };
        assert_eq!(decide(&evidence), expected, "{evidence:?}");
    }
}

fn unit(offset_bytes: u32, following: u16, acknowledged_bytes: u32) -> Scanned {
    let trailer = Trailer::new(Kind::Data, 0, Sequence::default(), 0);
    let trailer = trailer.with_acknowledged(acknowledged_bytes);
    Scanned { trailer: STAMP.place(trailer, offset_bytes, following), intact: 1 }
}

#[test]
fn the_complete_part_ends_with_the_last_whole_append() {
    let units = [(0, 0), (8192, 1), (12_336, 0), (20_480, 0)].map(|(at, n)| unit(at, n, 0).trailer);
    assert_eq!(complete_end_bytes(&units, 0, 4096), 28_672);
    assert_eq!(complete_end_bytes(&units[..2], 0, 4096), 8192);
    assert_eq!(complete_end_bytes([&units[0], &units[2], &units[3]], 0, 4096), 8192);
    assert_eq!(complete_end_bytes(&units, 20_480, 4096), 28_672);
}

#[test]
fn replicas_are_merged_unit_by_unit() {
    let bad = |unit| Scanned { intact: 0, ..unit };
    let [lone, first, second] = [unit(0, 0, 0), unit(LONE, 2, 0), unit(LONE + 4144, 1, 0)];
    let merged = MergedUnits::new([bad(lone), first, bad(second), lone, bad(first)], 4096);
    assert_eq!(merged.first_broken(0), BrokenAppend { offset_bytes: LONE, units: 3, lacking: 1 });
    assert_eq!(merged.next_end(LONE), Some(3 * LONE));
    assert_eq!(
        merged.first_broken(3 * LONE),
        BrokenAppend { offset_bytes: 3 * LONE, units: 1, lacking: 0 }
    );
    assert_eq!(merged.next_end(3 * LONE), None);
}

#[test]
fn later_appends_prove_that_one_was_acknowledged() {
    let after_a_hole = MergedUnits::new([unit(LONE, 0, LONE)], 4096);
    assert!(after_a_hole.proves_acknowledged(0) && !after_a_hole.proves_acknowledged(LONE));
    assert_eq!(after_a_hole.next_end(0), Some(LONE));
    // These do not say what was acknowledged, as below level 2.
    let run = |appends| MergedUnits::new((0..appends).map(|nth| unit(nth * LONE, 0, 0)), 4096);
    assert!(!run(8).proves_acknowledged(0) && run(9).proves_acknowledged(0));
}

/// An append of twelve units at the start of a chunk. The trailer of the eleventh spans two
/// sectors.
fn append(stamp: Stamp) -> Vec<u8> {
    let mut bytes: Vec<u8> =
        (0..12 * UNIT_BYTES).map(|at| crc32c(&at.to_le_bytes()).to_le_bytes()[0]).collect();
    for (nth, unit) in (0..12).zip(bytes.chunks_mut(UNIT_BYTES)) {
        let crc = crc32c(&unit[..BLOCK_BYTES]);
        let trailer = Trailer::new(Kind::Data, 0, Sequence::default(), crc);
        stamp.write(unit, trailer, u32::from(nth) * UNIT_STRIDE, 11 - nth);
    }
    bytes
}

#[test]
fn a_tear_is_told_from_damage() {
    let (whole, stale) = (append(STAMP), append(Stamp { chunk: ChunkId(8), ..STAMP }));
    let (blank, unreadable) = (vec![0; whole.len()], vec![UNREADABLE_FILL; whole.len()]);
    let flipped: Vec<_> = whole.iter().map(|byte| byte ^ 0x41).collect();
    for (source, range, lacking, expected) in [
        (&blank, 4096..4608, 0, Torn),
        (&stale, 4096..4608, 0, Torn),
        (&flipped, 4096..4608, 0, Torn),
        (&blank, 512..whole.len(), 0, Torn),
        (&blank, 45_568..46_080, 10, Unclear),
        (&blank, 0..4096, 0, Unclear),
        (&flipped, 100..116, 0, Unclear),
        (&flipped, 0..1, 0, Damaged),
        (&flipped, 8239..8240, 1, Damaged),
        (&flipped, 4096..4120, 0, Damaged),
        (&flipped, 4120..4144, 0, Damaged),
        (&unreadable, 0..4096, 0, Damaged),
        (&unreadable, 4096..8192, 0, Damaged),
    ] {
        let mut bytes = whole.clone();
        bytes[range.clone()].copy_from_slice(&source[range.clone()]);
        let broken = BrokenAppend { offset_bytes: 0, units: 12, lacking };
        assert_eq!(diagnosis::diagnose(STAMP, broken, &bytes, 53_248), expected, "{range:?}");
    }
    let place = BrokenAppend { offset_bytes: 0, units: 1, lacking: 0 };
    for bytes in [blank, stale] {
        assert_eq!(diagnosis::diagnose(STAMP, place, &bytes[..UNIT_BYTES], 0), Nothing);
    }
}

#[test]
fn copies_that_lost_sectors_are_told_from_copies_that_rotted() {
    let zeroed = |range: std::ops::Range<usize>| {
        let mut data = append(STAMP)[..BLOCK_BYTES].to_vec();
        data[range].fill(0);
        data
    };
    for (a, b, expected) in [
        (0..512, 512..1024, true),
        (0..512, 0..512, true),
        (0..16, 600..616, false),
        (0..16, 0..16, false),
    ] {
        let found = diagnosis::lost_sectors(&[&zeroed(a.clone()), &zeroed(b.clone())]);
        assert_eq!(found, expected, "{a:?} and {b:?}");
    }
}
