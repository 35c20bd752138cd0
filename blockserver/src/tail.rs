//! Decides where an unsealed chunk ends, from what its replicas say. There is no I/O here.
//!
//! An append was acknowledged only if every replica had made it durable. So one replica that
//! certainly never had an append proves that it was not acknowledged, and the shortest such end is
//! a safe place to cut.

use cairn_protocol::{unit::Trailer, wire::Fenced};

/// What became of the attempt to fence one of the replicas that a chunk was allocated on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Witness {
    Fenced(Fenced),
    /// It will never answer: the disk is gone, or is back without the chunk.
    Gone,
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// Every fenced replica held what lies below `from_bytes`, and nothing from `to_bytes` on was
    /// acknowledged.
    Between {
        from_bytes: u32,
        to_bytes: u32,
    },
    /// No replica is left.
    Lost,
    Wait,
}

fn fenced(witnesses: &[Witness]) -> impl Iterator<Item = &Fenced> {
    witnesses.iter().filter_map(|witness| match witness {
        Witness::Fenced(fenced) => Some(fenced),
        Witness::Gone | Witness::Silent => None,
    })
}

/// Whether a replica that has run since the chunk was created has answered.
pub fn has_live(witnesses: &[Witness]) -> bool {
    fenced(witnesses).any(|fenced| fenced.live == 1)
}

/// Whether only disks have spoken, which may all be damaged alike, and a replica has yet to.
pub fn is_hearsay(witnesses: &[Witness]) -> bool {
    !has_live(witnesses) && witnesses.contains(&Witness::Silent)
}

/// Narrows down the end before anything is read.
///
/// Only a live replica is certain of its end. One that has restarted goes by its disk, where damage
/// could hide the last appends, so of such words the furthest counts. If they come from scans, it
/// takes two of them unless none is left to ask.
pub fn bounds(witnesses: &[Witness]) -> Bounds {
    let all_heard = !witnesses.contains(&Witness::Silent);
    let ends = || fenced(witnesses).map(|fenced| fenced.end_bytes);
    let is_corroborated =
        all_heard || ends().count() >= 2 || fenced(witnesses).any(|fenced| fenced.exact == 1);
    let live = fenced(witnesses).filter(|fenced| fenced.live == 1).map(|fenced| fenced.end_bytes);
    let Some(to_bytes) = live.min().or(ends().max().filter(|_| is_corroborated)) else {
        return if all_heard { Bounds::Lost } else { Bounds::Wait };
    };
    let from_bytes = fenced(witnesses).map(|fenced| fenced.durable_bytes).fold(to_bytes, u32::min);
    Bounds::Between { from_bytes, to_bytes }
}

/// How far whole appends reach from `from_bytes`, given trailers in the order of their offsets.
pub fn reach<'a>(
    units: impl IntoIterator<Item = &'a Trailer>,
    from_bytes: u32,
    granule_bytes: u32,
) -> u32 {
    let (mut reach_bytes, mut next_bytes) = (from_bytes, from_bytes);
    for unit in units {
        if unit.offset_bytes > next_bytes {
            break;
        }
        if unit.offset_bytes == next_bytes {
            next_bytes = unit.next_offset_bytes(granule_bytes);
            if unit.following == 0 {
                reach_bytes = next_bytes;
            }
        }
    }
    reach_bytes
}

/// The chunk's length, or `None` to wait. `reach_bytes` is the [`reach`] of the fenced replicas'
/// intact units taken together, and `all_read` whether every one of them could be scanned.
pub fn length(
    witnesses: &[Witness],
    all_read: bool,
    to_bytes: u32,
    reach_bytes: u32,
) -> Option<u32> {
    if reach_bytes >= to_bytes {
        return Some(to_bytes);
    }
    let was_durable = fenced(witnesses).any(|fenced| fenced.durable_bytes > reach_bytes);
    if !was_durable && fenced(witnesses).any(|f| f.exact == 1 && f.end_bytes <= reach_bytes) {
        // A journal ends the chunk by here, and all that speaks against it is a torn append.
        return Some(reach_bytes);
    }
    if !all_read || witnesses.contains(&Witness::Silent) {
        // A damaged block is no proof of absence, and the missing replica may have it whole.
        return None;
    }
    let lacking = fenced(witnesses).filter(|fenced| fenced.durable_bytes <= reach_bytes).count();
    // An append that reached one replica alone, and rotted there, must not put the log in doubt.
    let clean_end = fenced(witnesses).any(|fenced| fenced.end_bytes <= reach_bytes);
    let unacknowledged = lacking >= 2 && (clean_end || !was_durable);
    // Otherwise it may have been acknowledged. It stays in the log, where it fails reads.
    Some(if unacknowledged { reach_bytes } else { to_bytes })
}

#[cfg(test)]
mod tests {
    use cairn_protocol::unit::{Kind, Sequence};

    use super::{
        Witness::{Gone, Silent},
        *,
    };

    fn exact(end_bytes: u32) -> Witness {
        Witness::Fenced(Fenced { durable_bytes: end_bytes, end_bytes, exact: 1, live: 1 })
    }

    fn journaled(end_bytes: u32) -> Witness {
        Witness::Fenced(Fenced { durable_bytes: end_bytes, end_bytes, exact: 1, live: 0 })
    }

    fn scanned(durable_bytes: u32, end_bytes: u32) -> Witness {
        Witness::Fenced(Fenced { durable_bytes, end_bytes, exact: 0, live: 0 })
    }

    #[test]
    fn bounds_by_table() {
        let between = |from_bytes, to_bytes| Bounds::Between { from_bytes, to_bytes };
        for (witnesses, expected) in [
            ([exact(8), exact(6), exact(7)], between(6, 6)),
            ([exact(8), Silent, Silent], between(8, 8)),
            ([exact(8), scanned(2, 5), Silent], between(2, 8)),
            ([exact(8), scanned(2, 5), scanned(3, 6)], between(2, 8)),
            ([scanned(2, 5), scanned(2, 5), scanned(2, 8)], between(2, 8)),
            ([scanned(2, 5), scanned(2, 7), Silent], between(2, 7)),
            ([journaled(5), exact(8), exact(9)], between(5, 8)),
            ([journaled(5), journaled(5), scanned(2, 8)], between(2, 8)),
            ([journaled(8), exact(6), journaled(7)], between(6, 6)),
            ([journaled(5), Silent, Silent], between(5, 5)),
            ([scanned(2, 5), Gone, Silent], Bounds::Wait),
            ([scanned(2, 5), Gone, Gone], between(2, 5)),
            ([Gone, Gone, Silent], Bounds::Wait),
            ([Gone, Gone, Gone], Bounds::Lost),
        ] {
            assert_eq!(bounds(&witnesses), expected, "{witnesses:?}");
        }
    }

    #[test]
    fn a_silent_replica_is_missed_unless_a_live_one_has_spoken() {
        for (witnesses, expected) in [
            ([journaled(5), scanned(2, 5), Silent], true),
            ([journaled(5), exact(5), Silent], false),
            ([journaled(5), scanned(2, 5), Gone], false),
        ] {
            assert_eq!(is_hearsay(&witnesses), expected, "{witnesses:?}");
        }
    }

    #[test]
    fn length_by_table() {
        for (witnesses, reach_bytes, expected) in [
            ([scanned(2, 8), scanned(2, 8), Silent], 9, Some(8)),
            ([scanned(2, 8), scanned(2, 8), Silent], 5, None),
            ([scanned(2, 8), scanned(2, 8), scanned(2, 8)], 5, Some(5)),
            ([scanned(2, 8), scanned(2, 8), Gone], 5, Some(5)),
            ([scanned(2, 8), scanned(6, 8), scanned(2, 8)], 5, Some(8)),
            ([exact(8), scanned(2, 5), scanned(2, 8)], 5, Some(5)),
            ([exact(8), scanned(2, 5), Gone], 5, Some(8)),
            ([exact(8), scanned(2, 5), exact(8)], 5, Some(8)),
            ([scanned(2, 8), Gone, Gone], 5, Some(8)),
            ([journaled(5), journaled(8), journaled(8)], 8, Some(8)),
            ([journaled(5), journaled(8), Gone], 5, Some(8)),
            ([journaled(5), scanned(5, 8), Silent], 5, Some(5)),
            ([journaled(5), scanned(5, 8), Silent], 6, Some(6)),
            ([journaled(5), journaled(8), Silent], 5, None),
            ([journaled(2), journaled(8), journaled(8)], 5, Some(8)),
        ] {
            assert_eq!(length(&witnesses, true, 8, reach_bytes), expected, "{witnesses:?}");
        }
    }

    #[test]
    fn a_replica_that_cannot_be_read_is_waited_for_and_its_word_still_counts() {
        for (witnesses, expected) in [
            ([journaled(5), journaled(5), journaled(8)], None),
            ([scanned(2, 8), scanned(2, 8), scanned(2, 8)], None),
            ([journaled(5), journaled(5), scanned(5, 8)], Some(5)),
        ] {
            assert_eq!(length(&witnesses, false, 8, 5), expected, "{witnesses:?}");
        }
    }

    #[test]
    fn reach_ends_with_the_last_whole_append() {
        let unit = |offset_bytes, following| {
            let mut trailer = Trailer::new(Kind::Data, 0, Sequence::default(), 0);
            (trailer.offset_bytes, trailer.following) = (offset_bytes, following);
            trailer
        };
        let units = [unit(0, 0), unit(8192, 1), unit(12_336, 0), unit(20_480, 0)];
        assert_eq!(reach(&units, 0, 4096), 28_672);
        assert_eq!(reach(&units[..2], 0, 4096), 8192);
        assert_eq!(reach([&units[0], &units[2], &units[3]], 0, 4096), 8192);
        assert_eq!(reach(&units, 20_480, 4096), 28_672);
    }
}
