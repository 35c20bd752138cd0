//! Chooses the chunks to rewrite because they lack their volume's redundancy. There is no I/O here.
//!
//! Only coding is changed here. The masters add and drop the copies of replicated chunks.

use std::time::Duration;

use cairn_protocol::{code::Redundancy, unit::UNIT_STRIDE};

use crate::policy::GcCandidate;

/// The target and the thresholds of one round of conversion.
#[derive(Clone, Copy, Debug)]
pub struct ConversionLimits {
    pub wanted: Redundancy,
    /// Fresh data is often overwritten soon, so a replicated chunk is left alone until it is this
    /// old.
    pub least_age: Duration,
    /// A round waits until it has this much data, or a chunk has reached `overdue_age`.
    pub full_round_bytes: u64,
    pub overdue_age: Duration,
    /// Less is not worth a round's checkpoint.
    pub least_bytes: u64,
    pub budget_bytes: u64,
    /// Every chunk and shard takes a multiple of this.
    pub extent_bytes: u64,
}

impl GcCandidate {
    /// Whether it must be rewritten, whatever that costs.
    fn must_convert(&self, wanted: Redundancy) -> bool {
        match (self.redundancy, wanted) {
            (Redundancy::Coded(_), _) => self.redundancy != wanted || self.has_lost_shard,
            (Redundancy::Copies(_), Redundancy::Coded(_)) => {
                self.redundancy.tolerance() < wanted.tolerance()
            }
            (Redundancy::Copies(_), Redundancy::Copies(_)) => false,
        }
    }

    /// Whether coding the chunk would save space. A shared chunk is freed only once every segment
    /// that references it has coded its own part.
    fn is_wasteful(&self, wanted: Redundancy) -> bool {
        let coded_bytes = wanted.raw_bytes(self.live_bytes()) * u64::from(self.references.max(1));
        self.redundancy.scheme().is_none()
            && wanted.scheme().is_some()
            && (self.references <= 1
                || coded_bytes < self.redundancy.raw_bytes(self.footprint_bytes) * 9 / 10)
    }

    /// What coding it would free, counted as replicated data is.
    pub fn coding_gain_bytes(&self, wanted: Redundancy) -> u64 {
        if self.references > 1 || !self.is_wasteful(wanted) {
            return 0;
        }
        let (before, after) = (self.redundancy.raw_bytes(1 << 20), wanted.raw_bytes(1 << 20));
        self.live_bytes() * before.saturating_sub(after) / before
    }

    pub fn awaits_conversion(&self, wanted: Redundancy) -> bool {
        // Even a group with no live units is converted, so that a conversion visibly ends.
        let counts = self.live_units > 0 || self.redundancy.scheme().is_some();
        counts && (self.must_convert(wanted) || self.is_wasteful(wanted))
    }
}

/// The chunks to rewrite in the next round, oldest first as `candidates` are.
pub fn choose(candidates: &[GcCandidate], limits: ConversionLimits) -> Vec<GcCandidate> {
    let ConversionLimits { wanted, extent_bytes, .. } = limits;
    let is_due = |c: &&GcCandidate| {
        c.awaits_conversion(wanted)
            && (c.must_convert(wanted) || c.sealed_at.elapsed() >= limits.least_age)
    };
    let (mut chosen, mut units) = (Vec::new(), 0u64);
    for candidate in candidates.iter().filter(is_due) {
        chosen.push(*candidate);
        units += u64::from(candidate.live_units);
        if units * u64::from(UNIT_STRIDE) >= limits.budget_bytes {
            return chosen;
        }
    }
    // A little data takes more extents as shards than as copies.
    let width = wanted.scheme().map_or(1, |scheme| scheme.data() as u64);
    let shard_bytes =
        (units.div_ceil(width) * u64::from(UNIT_STRIDE)).next_multiple_of(extent_bytes);
    let before_bytes: u64 = chosen.iter().map(|c| c.redundancy.raw_bytes(c.footprint_bytes)).sum();
    let is_overdue = |c: &GcCandidate| c.sealed_at.elapsed() >= limits.overdue_age;
    let least_bytes =
        if chosen.iter().any(is_overdue) { limits.least_bytes } else { limits.full_round_bytes };
    let is_worthwhile = units * u64::from(UNIT_STRIDE) >= least_bytes
        && wanted.raw_bytes(shard_bytes * width) < before_bytes;
    // A chunk that only has too few copies can wait a while for a full round.
    let is_urgent = |c: &GcCandidate| {
        c.must_convert(wanted) && (c.redundancy.scheme().is_some() || is_overdue(c))
    };
    if is_worthwhile || chosen.iter().any(is_urgent) { chosen } else { Vec::new() }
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
            let candidate =
                |(id, &(redundancy, live_units, references)): (u64, &(&str, u32, u32))| {
                    let (chunk, redundancy) = (ChunkId(id), redundancy.parse().unwrap());
                    let (footprint_bytes, sealed_at) = (bytes(1000), now());
                    GcCandidate {
                        chunk,
                        footprint_bytes,
                        live_units,
                        references,
                        redundancy,
                        sealed_at,
                        has_lost_shard: false,
                        has_lost_blocks: false,
                    }
                };
            let candidates: Vec<_> = (0..).zip(chunks).map(candidate).collect();
            let limits = ConversionLimits {
                wanted: wanted.parse().unwrap(),
                least_age: Duration::ZERO,
                full_round_bytes: u64::MAX,
                overdue_age: Duration::ZERO,
                least_bytes: bytes(10),
                budget_bytes: bytes(2000),
                extent_bytes: 256 << 10,
            };
            let chosen = choose(&candidates, limits);
            assert!(chosen.iter().map(|c| &c.chunk.0).eq(expected), "{chunks:?} to {wanted}");
            let young =
                choose(&candidates, ConversionLimits { least_age: Duration::MAX, ..limits });
            let not_overdue =
                choose(&candidates, ConversionLimits { overdue_age: Duration::MAX, ..limits });
            let is_full_round =
                chosen.iter().map(GcCandidate::live_bytes).sum::<u64>() >= bytes(2000);
            let has_group = chosen.iter().any(|c| c.redundancy.scheme().is_some());
            assert_eq!(
                not_overdue.len(),
                if is_full_round || has_group { chosen.len() } else { 0 }
            );
            assert!(young.iter().all(|c| c.must_convert(limits.wanted)));
        }
    }
}
