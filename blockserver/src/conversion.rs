//! Chooses the chunks to rewrite because they lack their volume's redundancy. There is no I/O here.
//!
//! Only coding is changed here. The masters add and drop the copies of replicated chunks.

use std::time::Duration;

use cairn_protocol::{code::Redundancy, unit::UNIT_STRIDE};

use crate::policy::Candidate;

/// The target and the thresholds of one round of conversion.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub wanted: Redundancy,
    /// Fresh data is often overwritten soon, so a replicated chunk is left alone until it is this
    /// old.
    pub least_age: Duration,
    /// A round waits until it has this much data, or a chunk has reached `overdue_age`.
    pub ample_bytes: u64,
    pub overdue_age: Duration,
    /// Less is not worth a round's checkpoint.
    pub least_bytes: u64,
    pub budget_bytes: u64,
    /// Every chunk and shard takes a multiple of this.
    pub extent_bytes: u64,
}

impl Candidate {
    /// Whether it must be rewritten, whatever that costs.
    fn is_wrong(&self, wanted: Redundancy) -> bool {
        match (self.kept, wanted) {
            (Redundancy::Coded(_), _) => self.kept != wanted || self.is_maimed,
            (Redundancy::Copies(_), Redundancy::Coded(_)) => {
                self.kept.tolerance() < wanted.tolerance()
            }
            (Redundancy::Copies(_), Redundancy::Copies(_)) => false,
        }
    }

    /// Whether coding the chunk would save space. A shared chunk is freed only once every segment
    /// that references it has coded its own part.
    fn is_wasteful(&self, wanted: Redundancy) -> bool {
        let coded_bytes = wanted.raw_bytes(self.live_bytes()) * u64::from(self.holders.max(1));
        self.kept.scheme().is_none()
            && wanted.scheme().is_some()
            && (self.holders <= 1
                || coded_bytes < self.kept.raw_bytes(self.footprint_bytes) * 9 / 10)
    }

    /// What coding it would free, counted as replicated data is.
    pub fn coding_gain_bytes(&self, wanted: Redundancy) -> u64 {
        if self.holders > 1 || !self.is_wasteful(wanted) {
            return 0;
        }
        let (before, after) = (self.kept.raw_bytes(1 << 20), wanted.raw_bytes(1 << 20));
        self.live_bytes() * before.saturating_sub(after) / before
    }

    pub fn awaits_conversion(&self, wanted: Redundancy) -> bool {
        // Even a group with no live units is converted, so that a conversion visibly ends.
        let counts = self.live_units > 0 || self.kept.scheme().is_some();
        counts && (self.is_wrong(wanted) || self.is_wasteful(wanted))
    }
}

/// The chunks to rewrite in the next round, oldest first as `candidates` are.
pub fn choose(candidates: &[Candidate], terms: Terms) -> Vec<Candidate> {
    let Terms { wanted, extent_bytes, .. } = terms;
    let is_due = |c: &&Candidate| {
        c.awaits_conversion(wanted) && (c.is_wrong(wanted) || c.since.elapsed() >= terms.least_age)
    };
    let (mut chosen, mut units) = (Vec::new(), 0u64);
    for candidate in candidates.iter().filter(is_due) {
        chosen.push(*candidate);
        units += u64::from(candidate.live_units);
        if units * u64::from(UNIT_STRIDE) >= terms.budget_bytes {
            return chosen;
        }
    }
    // A little data takes more extents as shards than as copies.
    let width = wanted.scheme().map_or(1, |scheme| scheme.data() as u64);
    let shard_bytes =
        (units.div_ceil(width) * u64::from(UNIT_STRIDE)).next_multiple_of(extent_bytes);
    let before_bytes: u64 = chosen.iter().map(|c| c.kept.raw_bytes(c.footprint_bytes)).sum();
    let is_overdue = |c: &Candidate| c.since.elapsed() >= terms.overdue_age;
    let least_bytes =
        if chosen.iter().any(is_overdue) { terms.least_bytes } else { terms.ample_bytes };
    let pays = units * u64::from(UNIT_STRIDE) >= least_bytes
        && wanted.raw_bytes(shard_bytes * width) < before_bytes;
    // A chunk that only has too few copies can wait a while for a full round.
    let presses =
        |c: &Candidate| c.is_wrong(wanted) && (c.kept.scheme().is_some() || is_overdue(c));
    if pays || chosen.iter().any(presses) { chosen } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use cairn_protocol::ChunkId;
    use cairn_reactor::now;

    use super::*;

    #[test]
    fn conversions_by_table() {
        // Each chunk is its redundancy, its live units of 1000, and its references.
        type Chunks<'a> = &'a [(&'a str, u32, u32)];
        let cases: [(&str, Chunks, &[u64]); 10] = [
            ("3x", &[("2x", 1000, 1), ("3x", 1000, 1)], &[]),
            ("3x", &[("rs4+2", 1, 9), ("3x", 1000, 1), ("rs4+2", 0, 1)], &[0, 2]),
            ("rs4+2", &[("rs4+2", 1000, 1), ("rs6+3", 1000, 1), ("3x", 900, 1)], &[1, 2]),
            ("rs4+2", &[("3x", 1000, 1), ("3x", 1000, 1), ("3x", 1000, 1)], &[0, 1]),
            ("rs4+2", &[("3x", 0, 1)], &[]),
            ("rs4+2", &[("3x", 9, 1)], &[]),
            // Too few copies to be left, however small it is and whoever shares it.
            ("rs4+2", &[("2x", 9, 1)], &[0]),
            ("rs6+3", &[("3x", 1000, 5)], &[0]),
            ("rs4+2", &[("3x", 1000, 2)], &[]),
            ("rs4+2", &[("3x", 400, 2)], &[0]),
        ];
        let bytes = |units: u64| units * u64::from(UNIT_STRIDE);
        for (wanted, chunks, expected) in cases {
            let candidate = |(id, &(kept, live_units, holders)): (u64, &(&str, u32, u32))| {
                let (chunk, kept) = (ChunkId(id), kept.parse().unwrap());
                let (footprint_bytes, since) = (bytes(1000), now());
                Candidate {
                    chunk,
                    footprint_bytes,
                    live_units,
                    holders,
                    kept,
                    since,
                    is_maimed: false,
                    has_holes: false,
                }
            };
            let candidates: Vec<_> = (0..).zip(chunks).map(candidate).collect();
            let terms = Terms {
                wanted: wanted.parse().unwrap(),
                least_age: Duration::ZERO,
                ample_bytes: u64::MAX,
                overdue_age: Duration::ZERO,
                least_bytes: bytes(10),
                budget_bytes: bytes(2000),
                extent_bytes: 256 << 10,
            };
            let chosen = choose(&candidates, terms);
            assert!(chosen.iter().map(|c| &c.chunk.0).eq(expected), "{chunks:?} to {wanted}");
            let young = choose(&candidates, Terms { least_age: Duration::MAX, ..terms });
            let unhurried = choose(&candidates, Terms { overdue_age: Duration::MAX, ..terms });
            let is_ample = chosen.iter().map(Candidate::live_bytes).sum::<u64>() >= bytes(2000);
            let has_group = chosen.iter().any(|c| c.kept.scheme().is_some());
            assert_eq!(unhurried.len(), if is_ample || has_group { chosen.len() } else { 0 });
            assert!(young.iter().all(|c| c.is_wrong(terms.wanted)));
        }
    }
}
