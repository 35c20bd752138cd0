//! Chooses GC's victims and speed, and how many spare chunks a log keeps. There is no I/O here.

use std::time::Duration;

use cairn_protocol::{ChunkId, code::Redundancy, unit::UNIT_STRIDE};
use cairn_reactor::Instant;

/// With this much of the cluster's space free, in thousandths, nothing is urgent.
pub const AMPLE_SPACE_PERMILLE: u32 = 250;
/// GC keeps about this much free, which is what writes live on while a failure domain is down.
/// Below it, idle segments soon release their large open and spare chunks.
pub const LOW_SPACE_PERMILLE: u32 = 100;
/// Below this, writes slow down. Overwrites alone leave more free, unless the data is over 80%.
pub const SHORT_SPACE_PERMILLE: u32 = 60;
/// Below this, GC frees whatever it can. The masters' repair leaves this much free.
pub const CRITICAL_SPACE_PERMILLE: u32 = 40;
/// A round of GC, and each chunk that it writes, is about this fraction of the segment at most.
pub const ROUND_DIVISOR: u64 = 48;
/// A chunk fuller than this, in thousandths, is never worth moving.
const FULLEST_VICTIM_PERMILLE: u32 = 920;

/// A sealed chunk, or a coded group by its first shard, as of the last liveness scan.
#[derive(Clone, Copy, Debug)]
pub struct GcCandidate {
    pub chunk: ChunkId,
    /// Its length in whole extents, so that tiny ones get merged.
    pub footprint_bytes: u64,
    pub live_units: u32,
    pub references: u32,
    pub redundancy: Redundancy,
    /// When it was sealed, or first seen sealed.
    pub sealed_at: Instant,
    /// A shard of it is lost for good.
    pub has_lost_shard: bool,
    /// Some of its blocks are damaged on every replica.
    pub has_lost_blocks: bool,
}

impl GcCandidate {
    pub fn live_bytes(&self) -> u64 {
        u64::from(self.live_units) * u64::from(UNIT_STRIDE)
    }

    /// The candidate with its footprint scaled to `target`'s redundancy, if that shrinks it:
    /// rewriting a coded group as copies gains space only if little of it is live.
    pub fn relative_to(self, target: Redundancy) -> Self {
        const SCALE: u64 = 1 << 20;
        let bytes =
            self.footprint_bytes * self.redundancy.raw_bytes(SCALE) / target.raw_bytes(SCALE);
        let is_less = self.redundancy.scheme().is_some() && bytes < self.footprint_bytes;
        Self { footprint_bytes: if is_less { bytes } else { self.footprint_bytes }, ..self }
    }

    /// A shared chunk is freed only when every segment that references it has copied its live
    /// blocks.
    fn cost_bytes(&self) -> u64 {
        self.live_bytes() * u64::from(self.references.max(1))
    }

    fn gain_bytes(&self) -> u64 {
        self.footprint_bytes.saturating_sub(self.cost_bytes())
    }

    fn is_below(&self, permille: u32) -> bool {
        self.cost_bytes() * 1000 <= self.footprint_bytes * u64::from(permille)
    }
}

/// How full a chunk may be, in thousandths, and still be a GC victim.
///
/// Waiting lets more of a chunk become garbage, so a busy segment waits for as long as there is
/// room. Every segment gets the same limit, so together they empty the cluster's emptiest chunks.
/// Owners of release 0.1.0 have it too, and would do all the copying beside a lower one.
pub fn victim_limit_permille(free_permille: u32, idle: bool) -> u32 {
    let busy = match free_permille {
        AMPLE_SPACE_PERMILLE.. => 100,
        LOW_SPACE_PERMILLE.. => 600 - (free_permille - LOW_SPACE_PERMILLE) * 10 / 3,
        CRITICAL_SPACE_PERMILLE.. => {
            FULLEST_VICTIM_PERMILLE - (free_permille - CRITICAL_SPACE_PERMILLE) * 16 / 3
        }
        _ => FULLEST_VICTIM_PERMILLE,
    };
    if idle { busy.max(750) } else { busy }
}

/// How many times its checkpoint's size a round must free. A larger round writes less for its
/// checkpoint, but leaves garbage in place for longer. Where repair stops, it is 1: repair waits
/// for all the garbage that is reported as reclaimable.
pub fn gain_per_checkpoint(free_permille: u32, idle: bool) -> u64 {
    let above_critical = free_permille.saturating_sub(CRITICAL_SPACE_PERMILLE);
    if idle { 1 } else { u64::from(above_critical / 2).clamp(1, 12) }
}

/// What a round of GC may cost, and must yield.
#[derive(Clone, Copy, Debug)]
pub struct GcLimits {
    pub limit_permille: u32,
    /// The limit is for the oldest chunks, and younger ones must be emptier.
    pub defers_young: bool,
    /// No further victim is added once this much has to be moved.
    pub budget_bytes: u64,
    /// A round makes chunks and a checkpoint of its own, so a smaller gain would be a loss.
    pub least_gain_bytes: u64,
}

/// The chunks to empty in the next round, best first. `candidates` come oldest first.
///
/// A chunk's score is its gain over its cost, times a weight that falls with youth from the
/// segment's oldest third on. Young chunks hold the blocks that are overwritten most, so waiting
/// empties them fastest.
pub fn choose_victims(candidates: &[GcCandidate], limits: GcLimits) -> Vec<GcCandidate> {
    const AGE_MIN_PERMILLE: u64 = 125;
    let total_bytes: u64 = candidates.iter().map(|it| it.footprint_bytes).sum();
    let (limit, mut no_older_bytes) = (u64::from(limits.limit_permille), total_bytes);
    let mut ranked = Vec::new();
    for candidate in candidates {
        let age = (no_older_bytes * 1500 / total_bytes.max(1)).clamp(AGE_MIN_PERMILLE, 1000);
        no_older_bytes -= candidate.footprint_bytes;
        let (benefit, cost_bytes) = (candidate.gain_bytes() * age, candidate.cost_bytes());
        let is_deferred =
            limits.defers_young && benefit * limit / 1000 < cost_bytes * (1000 - limit);
        if candidate.is_below(limits.limit_permille) && !is_deferred {
            ranked.push((benefit / (cost_bytes + 1), *candidate));
        }
    }
    ranked.sort_by_key(|&(score, _)| std::cmp::Reverse(score));
    let (mut victims, mut moved_bytes, mut gain_bytes) = (Vec::new(), 0, 0);
    for (_, candidate) in ranked {
        if moved_bytes >= limits.budget_bytes && gain_bytes >= limits.least_gain_bytes {
            break;
        }
        moved_bytes += candidate.live_bytes();
        gain_bytes += candidate.gain_bytes();
        victims.push(candidate);
    }
    if gain_bytes >= limits.least_gain_bytes { victims } else { Vec::new() }
}

/// What GC would give back if the cluster were full.
pub fn reclaimable_bytes(candidates: &[GcCandidate], least_gain_bytes: u64) -> u64 {
    let worthwhile = candidates.iter().filter(|c| c.is_below(FULLEST_VICTIM_PERMILLE));
    let gain_bytes = worthwhile.map(|c| c.gain_bytes() / u64::from(c.references.max(1))).sum();
    if gain_bytes >= least_gain_bytes { gain_bytes } else { 0 }
}

/// How long a segment whose GC is behind waits after appending `bytes`. The allowed rate halves
/// with each percent of free space lost, so writers slow down instead of stopping dead.
pub fn write_delay(free_permille: u32, bytes: u32) -> Duration {
    if free_permille >= SHORT_SPACE_PERMILLE {
        return Duration::ZERO;
    }
    let doubled: u64 = (8 << 20) << (free_permille / 10);
    let bytes_per_s = doubled + doubled * u64::from(free_permille % 10) / 10;
    Duration::from_nanos(u64::from(bytes) * 1_000_000_000 / bytes_per_s)
}

/// While users do I/O, GC pauses after each step for this many times the step's duration.
pub fn gc_pause_factor(free_permille: u32) -> u32 {
    match free_permille {
        AMPLE_SPACE_PERMILLE.. => 3,
        150.. => 1,
        _ => 0,
    }
}

/// The most spare chunks that a segment keeps, since they hold space that others may need. It has
/// `spare_bytes` in them now, and `data_bytes` of data.
pub fn spares_max(free_permille: u32, spare_bytes: u64, data_bytes: u64) -> usize {
    match free_permille {
        AMPLE_SPACE_PERMILLE.. => 8,
        LOW_SPACE_PERMILLE.. => 3,
        SHORT_SPACE_PERMILLE.. if spare_bytes * 128 < data_bytes => 3,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Chunks of 100 units, oldest first, with these many live units and references.
    fn candidates(chunks: &[(u32, u32)]) -> Vec<GcCandidate> {
        let footprint_bytes = 100 * u64::from(UNIT_STRIDE);
        let candidate = |(id, &(live_units, references))| GcCandidate {
            chunk: ChunkId(id),
            footprint_bytes,
            live_units,
            references,
            redundancy: Redundancy::Copies(3),
            sealed_at: cairn_reactor::now(),
            has_lost_shard: false,
            has_lost_blocks: false,
        };
        (0..).zip(chunks).map(candidate).collect()
    }

    #[test]
    fn victims_by_table() {
        let units = |count: u64| count * u64::from(UNIT_STRIDE);
        let limits = GcLimits {
            limit_permille: 600,
            defers_young: false,
            budget_bytes: units(70),
            least_gain_bytes: units(50),
        };
        let cases: [(&[_], &[u64]); 6] = [
            (&[(60, 1), (0, 1), (90, 1), (20, 1)], &[1, 3, 0]),
            // Of two that are alike, the older goes first, and the budget stops the round.
            (&[(40, 1), (40, 1), (40, 1)], &[0, 1]),
            (&[(60, 1)], &[]),
            (&[(61, 1), (100, 1)], &[]),
            // Clones would each copy the live part.
            (&[(40, 2), (20, 2)], &[1]),
            (&[(0, 50)], &[0]),
        ];
        for (chunks, expected) in cases {
            let victims = choose_victims(&candidates(chunks), limits);
            assert!(victims.iter().map(|victim| &victim.chunk.0).eq(expected), "{chunks:?}");
        }
    }

    #[test]
    fn a_young_chunk_waits_until_it_is_emptier() {
        let (budget_bytes, least_gain_bytes) = (u64::MAX, 0);
        let limits =
            GcLimits { limit_permille: 600, defers_young: true, budget_bytes, least_gain_bytes };
        let victims = choose_victims(&candidates(&[(60, 1), (61, 1), (55, 1), (30, 1)]), limits);
        assert!(victims.iter().map(|victim| victim.chunk.0).eq([3, 0]));
    }

    #[test]
    fn only_what_gc_would_free_is_reclaimable() {
        let chunks = candidates(&[(95, 1), (70, 1)]);
        assert_eq!(reclaimable_bytes(&chunks, 1), 30 * u64::from(UNIT_STRIDE));
        assert_eq!(reclaimable_bytes(&chunks, 1 << 20), 0);
    }

    #[test]
    fn overwrites_of_a_cluster_that_is_70_percent_full_leave_a_margin() {
        // Under uniform overwrites, victims that are `live` full mean this much data in used space.
        let occupancy = |live: f64| (live - 1.0) / live.ln();
        let keeps_up = |&free: &u32| {
            let live = f64::from(victim_limit_permille(free, false)) / 1000.0;
            occupancy(live) * f64::from(1000 - free) >= 700.0
        };
        let settled = (0..1000).rfind(keeps_up).unwrap();
        assert!(settled >= LOW_SPACE_PERMILLE, "{settled}");
    }

    #[test]
    fn any_gain_is_worth_a_round_where_repair_stops() {
        assert_eq!(gain_per_checkpoint(CRITICAL_SPACE_PERMILLE, false), 1);
    }

    #[test]
    fn pressure_rises_without_jumps_as_space_runs_out() {
        for free in 1..=1000 {
            let step = victim_limit_permille(free - 1, false) - victim_limit_permille(free, false);
            assert!(step <= 6, "at {free}");
            let (slower, faster) = (write_delay(free - 1, 1 << 20), write_delay(free, 1 << 20));
            assert!(slower >= faster && slower <= faster * 9 / 8 + Duration::from_millis(3));
        }
    }
}
