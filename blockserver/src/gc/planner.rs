//! Chooses what a round of GC rewrites, and into what: garbage, or what is to be converted. Also
//! decides when a checkpoint is due. There is no I/O here.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    ChunkId,
    code::{Group, Redundancy},
    pb::{ChunkPurpose, log_entry::Step},
    unit::{UNIT_STRIDE, append_bytes},
};
use cairn_reactor::{Instant, now};

use super::{conversion, copies::Copies};
use crate::{
    Config,
    chunks::{APPEND_UNITS, ChunkSpec},
    meta::Chunk,
    policy::{self, GcCandidate, GcLimits},
};

const PAUSE_MIN: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(32);
/// A segment is long idle after this many times `idle_after` without a write.
const LONG_IDLE_FACTOR: u32 = 5;
/// A chunk waits for a full round of conversion for at most this many times `encode_after`.
const OVERDUE_FACTOR: u32 = 3;
/// In a long idle segment, GC rewrites coded groups that are up to this full, in thousandths.
/// People code a volume for its space, and garbage in a quarter of it would undo much of the gain.
const LONG_IDLE_LIMIT_PERMILLE: u32 = 970;
/// Defragmentation needs this much of the cluster's space free, in thousandths.
const DEFRAGMENT_FREE_PERMILLE: u32 = 125;

/// One round of GC: the chunks to empty, and the kind of chunk that their live blocks go to.
pub struct GcRound {
    pub victims: Vec<GcCandidate>,
    pub spec: ChunkSpec,
    pub converts: bool,
}

/// Keeps a segment from coding or converting for a while, after that has failed. Meanwhile GC
/// writes to replicated chunks, which need fewer disks.
pub struct ConversionBackoff {
    until: Instant,
    pause: Duration,
    /// A busy segment alternates between conversion and garbage, so that neither starves the other.
    has_just_converted: bool,
}

impl ConversionBackoff {
    pub fn none() -> Self {
        Self { until: now(), pause: Duration::ZERO, has_just_converted: false }
    }

    pub fn note_round(&mut self, round: &GcRound, failed: bool) {
        self.has_just_converted = round.converts;
        let had_blocks = round.victims.iter().any(|victim| victim.live_units > 0);
        if had_blocks && (round.converts || round.spec.scheme.is_some()) {
            self.pause =
                if failed { (self.pause * 2).clamp(PAUSE_MIN, PAUSE_MAX) } else { Duration::ZERO };
            self.until = now() + self.pause;
        }
    }
}

/// What the choices depend on, at one instant. Never keep it over an await.
pub struct Planner<'a> {
    pub copies: Copies<'a>,
    pub config: &'a Config,
    pub backoff: &'a ConversionBackoff,
    /// How long ago a client or defragmentation last made garbage.
    pub idle_for: Duration,
}

impl Planner<'_> {
    fn is_idle(&self) -> bool {
        self.idle_for >= self.config.idle_after
    }

    /// Whether a checkpoint should replace the log: it is long, has a rollback or an accepted loss,
    /// or has lost a chunk.
    pub fn checkpoint_is_due(&self) -> bool {
        const STEPS_MAX: usize = 48;
        // Losing a log chunk makes all earlier blocks suspect, so an idle log is kept short.
        const IDLE_STEPS_MAX: usize = 6;
        let meta = &self.copies.meta;
        let finished = meta.log_chunks().filter(|chunk| chunk.is_finished());
        let log_bytes: u64 = finished.map(|chunk| u64::from(chunk.length_bytes.get())).sum();
        let is_due = log_bytes >= self.config.replay_bytes.max(8 * meta.checkpoint_bytes())
            || meta.log.len() >= STEPS_MAX
            || meta.log.len() >= IDLE_STEPS_MAX
                && log_bytes > meta.checkpoint_bytes()
                && self.is_idle()
            || meta.log.values().any(|step| !matches!(step, Step::Chunk(_)))
            || meta.index_is_too_dirty.get()
            || meta.history_lost;
        is_due && self.copies.can_checkpoint(false)
    }

    /// Whether a round can wait for more garbage. Each costs a checkpoint and several commands of
    /// the masters, so with ample space a busy segment leaves time between them.
    pub fn defers(&self, round: &GcRound, last_round: Option<Instant>) -> bool {
        self.copies.free_permille >= policy::AMPLE_SPACE_PERMILLE
            && !self.is_idle()
            && !round.converts
            && round.victims.iter().all(|it| !it.has_lost_blocks && !it.has_lost_shard)
            && last_round.is_some_and(|ended| ended.elapsed() < self.config.idle_after)
    }

    /// By default, this is the disks' unit of allocation.
    fn extent_bytes(&self) -> u32 {
        self.config.chunk_min_bytes / 4
    }

    /// A candidate for each replicated chunk, and one for each coded group.
    pub fn candidates(
        &self,
        finished: &[Rc<Chunk>],
        live: &BTreeMap<ChunkId, u32>,
    ) -> Vec<GcCandidate> {
        let meta = &self.copies.meta;
        let candidate = |chunk: &Rc<Chunk>| {
            let length_bytes = chunk.length_bytes.get();
            let rounded_bytes = length_bytes.next_multiple_of(self.extent_bytes()).into();
            // Writing a group anew would pad its stripes just as much.
            let stripe_bytes = append_bytes(APPEND_UNITS, chunk.alignment_bytes);
            let padding_bytes =
                length_bytes / stripe_bytes * (stripe_bytes - APPEND_UNITS * UNIT_STRIDE);
            let footprint_bytes = match chunk.group {
                None => rounded_bytes,
                // A group that is full would come out no smaller, so its slack does not count.
                Some(Group { scheme, .. }) if chunk.room_units(length_bytes) == 0 => {
                    let rows = (length_bytes - padding_bytes) / UNIT_STRIDE;
                    u64::from(rows * UNIT_STRIDE) * scheme.data() as u64
                }
                Some(Group { scheme, .. }) => {
                    (rounded_bytes - u64::from(padding_bytes)) * scheme.data() as u64
                }
            };
            let loss_accepted =
                |id| meta.chunks.get(&id).is_some_and(|shard| shard.loss_accepted.get());
            GcCandidate {
                chunk: chunk.id,
                footprint_bytes,
                live_units: chunk.group_members().filter_map(|id| live.get(&id)).sum(),
                references: chunk.references.get(),
                redundancy: chunk.redundancy(),
                sealed_at: chunk.finished_at.get(),
                has_lost_shard: chunk.group_members().any(loss_accepted),
                has_lost_blocks: chunk.group_members().any(|id| meta.to_evacuate.contains(&id)),
            }
        };
        let leads = |chunk: &&Rc<Chunk>| chunk.group.is_none_or(|group| group.first == chunk.id);
        finished.iter().filter(leads).map(candidate).collect()
    }

    fn can_convert(&self) -> bool {
        let enough = |shards| self.copies.disks.domains_up() >= shards;
        now() >= self.backoff.until
            && self.copies.meta.redundancy.scheme().is_none_or(|s| enough(s.shards()))
    }

    /// The redundancy of the chunks that GC writes now.
    fn target_redundancy(&self) -> Redundancy {
        let wanted = self.copies.meta.redundancy;
        if self.can_convert() { wanted } else { Redundancy::Copies(wanted.copies()) }
    }

    fn is_long_idle(&self) -> bool {
        self.idle_for >= self.config.idle_after * LONG_IDLE_FACTOR
    }

    /// The least that a round must free to make up for the chunks that it writes.
    fn least_gain_bytes(&self, target: Redundancy, checkpoints: u64) -> u64 {
        let width = target.scheme().map_or(0, |scheme| scheme.data() as u64);
        u64::from(self.config.chunk_min_bytes)
            + checkpoints * self.copies.meta.checkpoint_bytes()
            + width * u64::from(self.extent_bytes())
    }

    fn gc_limits(&self, candidates: &[GcCandidate], target: Redundancy) -> GcLimits {
        let (free_permille, idle) = (self.copies.free_permille, self.is_idle());
        let (limit, is_coded) =
            (policy::victim_limit_permille(free_permille, idle), target.scheme().is_some());
        let mut budget_bytes = u64::from(self.config.chunk_max_bytes / 2);
        // What a round moves takes space twice until the round ends. Small coded groups waste more.
        if !is_coded && (!idle || free_permille < policy::AMPLE_SPACE_PERMILLE) {
            let stored_bytes: u64 = candidates.iter().map(|it| it.footprint_bytes).sum();
            budget_bytes = budget_bytes.min(stored_bytes / policy::ROUND_DIVISOR);
        }
        let thorough = is_coded && self.is_long_idle();
        let checkpoints = policy::gain_per_checkpoint(free_permille, idle);
        GcLimits {
            limit_permille: if thorough { LONG_IDLE_LIMIT_PERMILLE } else { limit },
            defers_young: !idle && free_permille > policy::CRITICAL_SPACE_PERMILLE,
            budget_bytes: budget_bytes.max(8 * self.copies.meta.checkpoint_bytes()),
            least_gain_bytes: self.least_gain_bytes(target, checkpoints),
        }
    }

    /// The chunks that defragmentation may write now, if any. It is optional work, so it takes no
    /// space that repair or writes may need, and never stores data with less than full redundancy.
    pub fn defragmentation_spec(&self) -> Option<ChunkSpec> {
        let Self { copies, config, .. } = self;
        let is_allowed = config.defragment_bytes_per_s > 0
            && copies.free_permille >= DEFRAGMENT_FREE_PERMILLE
            && !copies.lacks_domains()
            && self.can_convert();
        is_allowed.then(|| ChunkSpec {
            packed: false,
            purpose: ChunkPurpose::Cold,
            scheme: copies.meta.redundancy.scheme(),
            from_reserve: false,
            least_copies: copies.wanted_copies(),
        })
    }

    /// The candidates, with the footprints that rewriting them as `target` would really free.
    fn weigh(&self, candidates: &[GcCandidate], target: Redundancy) -> Vec<GcCandidate> {
        let weigh = |candidate: &GcCandidate| {
            let mut weighed = candidate.relative_to(target);
            if let Some((freed, written)) = self.copies.freed_and_written(candidate) {
                weighed.footprint_bytes = weighed.footprint_bytes * freed / written;
            }
            weighed
        };
        candidates.iter().map(weigh).collect()
    }

    pub fn reclaimable_bytes(&self, candidates: &[GcCandidate]) -> u64 {
        let target = self.target_redundancy();
        let candidates = self.weigh(&self.copies.gc_eligible(candidates), target);
        let least_bytes = self.least_gain_bytes(target, 1);
        let by_coding: u64 = candidates.iter().map(|c| c.coding_gain_bytes(target)).sum();
        policy::reclaimable_bytes(&candidates, least_bytes)
            + if by_coding >= least_bytes { by_coding } else { 0 }
    }

    pub fn next_round(&self, candidates: &[GcCandidate]) -> GcRound {
        let mut round = self.choose_round(&self.copies.gc_eligible(candidates));
        round.spec.least_copies = self.copies.to_move(&round.victims);
        round
    }

    fn choose_round(&self, candidates: &[GcCandidate]) -> GcRound {
        let (target, free_permille) = (self.target_redundancy(), self.copies.free_permille);
        let limits = self.gc_limits(candidates, target);
        let (purpose, scheme) = (ChunkPurpose::Cold, target.scheme());
        let mut spec =
            ChunkSpec { purpose, scheme, from_reserve: true, least_copies: 0, packed: false };
        let garbage = policy::choose_victims(&self.weigh(candidates, target), limits);
        // The cluster is degraded until a chunk with lost blocks is freed. A shared one is left,
        // since each clone would copy it.
        let can_go = |c: &&GcCandidate| {
            c.has_lost_blocks
                && (c.live_units == 0
                    || c.references <= 1 && free_permille >= policy::SHORT_SPACE_PERMILLE)
        };
        if let Some(&damaged) = candidates.iter().find(can_go).filter(|_| garbage.is_empty()) {
            spec.from_reserve = false;
            return GcRound { victims: vec![damaged], spec, converts: false };
        }
        if !self.can_convert() {
            // What is left of a group that has lost too many shards has no redundancy at all.
            let degraded =
                candidates.iter().find(|c| c.has_lost_shard && now() >= self.backoff.until);
            let Some(&degraded) =
                degraded.filter(|_| !self.backoff.has_just_converted || garbage.is_empty())
            else {
                return GcRound { victims: garbage, spec, converts: false };
            };
            spec.from_reserve = false;
            return GcRound { victims: vec![degraded], spec, converts: true };
        }
        let (is_tight, idle) = (free_permille < policy::AMPLE_SPACE_PERMILLE, self.is_idle());
        if !garbage.is_empty() && (is_tight || !idle && self.backoff.has_just_converted) {
            return GcRound { victims: garbage, spec, converts: false };
        }
        // Large rounds make few groups, and each group wastes part of an extent on every shard.
        let chunk_bytes = u64::from(self.config.chunk_max_bytes);
        let budget_bytes = if is_tight { chunk_bytes / 2 } else { 2 * chunk_bytes };
        // A conversion that takes more space than it frees must leave the last of it to users.
        let grows = |c: &GcCandidate| {
            c.references > 1 || c.redundancy.raw_bytes(1 << 20) < target.raw_bytes(1 << 20)
        };
        let is_short = free_permille < policy::LOW_SPACE_PERMILLE;
        let affordable: Vec<_> =
            candidates.iter().filter(|c| !(is_short && grows(c))).copied().collect();
        let (config, checkpoint_bytes) = (self.config, self.copies.meta.checkpoint_bytes());
        let least_age = if idle || is_tight { Duration::ZERO } else { config.encode_after };
        let to_convert = conversion::choose(
            &affordable,
            conversion::ConversionLimits {
                wanted: target,
                least_age,
                overdue_age: least_age * OVERDUE_FACTOR,
                full_round_bytes: 8 * (u64::from(config.chunk_min_bytes) + checkpoint_bytes),
                least_bytes: checkpoint_bytes,
                budget_bytes: budget_bytes.max(limits.budget_bytes),
                extent_bytes: self.extent_bytes().into(),
            },
        );
        if to_convert.is_empty() {
            return GcRound { victims: garbage, spec, converts: false };
        }
        spec.from_reserve = !to_convert.iter().any(grows);
        GcRound { victims: to_convert, spec, converts: true }
    }

    /// Whether the mere passing of time, or a disk that is back, may call for a round.
    pub fn expects_round(&self, candidates: &[GcCandidate]) -> bool {
        let wanted = self.copies.meta.redundancy;
        let is_held_up =
            !self.can_convert() || self.copies.free_permille < policy::LOW_SPACE_PERMILLE;
        wanted.scheme().is_some() && (is_held_up || !self.is_long_idle())
            || is_held_up && candidates.iter().any(|c| c.awaits_conversion(wanted))
            || self.copies.awaits_domain(candidates)
            || candidates.iter().any(|it| self.copies.freed_and_written(it).is_some())
    }
}
