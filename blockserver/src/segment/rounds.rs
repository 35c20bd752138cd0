//! Chooses what a round of GC rewrites, and into what: garbage, or what is to be converted.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    ChunkId,
    code::{Group, Redundancy},
    pb::ChunkPurpose,
    unit::{UNIT_STRIDE, append_bytes},
};
use cairn_reactor::{Instant, now};

use super::{
    Segment,
    filler::{APPEND_UNITS, Order},
    layout::Chunk,
};
use crate::{
    conversion,
    policy::{self, Candidate, Terms},
};

const PAUSE_MIN: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(32);
/// A segment is long idle after this many times `idle_after` without a write.
const SETTLED_FACTOR: u32 = 5;
/// A chunk waits for a full round of conversion for at most this many times `encode_after`.
const OVERDUE_FACTOR: u32 = 3;
/// In a long idle segment, GC rewrites coded groups that are up to this full, in thousandths.
/// People code a volume for its space, and garbage in a quarter of it would undo much of the gain.
const SETTLED_LIMIT_PERMILLE: u32 = 970;

/// One round of GC: the chunks to empty, and the kind of chunk that their live blocks go to.
pub struct Round {
    pub victims: Vec<Candidate>,
    pub order: Order,
    pub converts: bool,
}

/// Keeps a segment from coding or converting for a while, after that has failed. Meanwhile GC
/// writes to replicated chunks, which need fewer disks.
pub struct Setback {
    until: Instant,
    pause: Duration,
    /// A busy segment alternates between conversion and garbage, so that neither starves the other.
    has_just_converted: bool,
}

impl Setback {
    pub fn none() -> Self {
        Self { until: now(), pause: Duration::ZERO, has_just_converted: false }
    }

    pub fn take_turn(&mut self, round: &Round) {
        self.has_just_converted = round.converts;
    }

    pub fn note(&mut self, round: &Round, failed: bool) {
        if round.converts || round.order.scheme.is_some() {
            self.pause =
                if failed { (self.pause * 2).clamp(PAUSE_MIN, PAUSE_MAX) } else { Duration::ZERO };
            self.until = now() + self.pause;
        }
    }
}

impl Segment {
    /// By default, this is the disks' unit of allocation.
    fn extent_bytes(&self) -> u32 {
        self.config().chunk_min_bytes / 4
    }

    /// A candidate for each replicated chunk, and one for each coded group.
    pub(super) fn candidates(
        &self,
        finished: &[Rc<Chunk>],
        live: &BTreeMap<ChunkId, u32>,
    ) -> Vec<Candidate> {
        let layout = self.layout.borrow();
        let candidate = |chunk: &Rc<Chunk>| {
            let length_bytes = chunk.length_bytes.get();
            let rounded_bytes = length_bytes.next_multiple_of(self.extent_bytes()).into();
            // Writing a group anew would pad its stripes just as much.
            let stripe_bytes = append_bytes(APPEND_UNITS, chunk.granule_bytes);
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
            let given_up = |id| layout.chunks.get(&id).is_some_and(|shard| shard.given_up.get());
            Candidate {
                chunk: chunk.id,
                footprint_bytes,
                live_units: chunk.family().filter_map(|id| live.get(&id)).sum(),
                holders: chunk.holders.get(),
                kept: chunk.redundancy(),
                since: chunk.finished.get(),
                is_maimed: chunk.family().any(given_up),
                has_holes: chunk.family().any(|id| layout.holed.contains(&id)),
            }
        };
        let leads = |chunk: &&Rc<Chunk>| chunk.group.is_none_or(|group| group.first == chunk.id);
        finished.iter().filter(leads).map(candidate).collect()
    }

    fn wanted(&self) -> Redundancy {
        self.layout.borrow().redundancy
    }

    fn can_convert(&self, setback: &Setback) -> bool {
        let enough = |shards| self.shard.disks.borrow().domains_up() >= shards;
        now() >= setback.until && self.wanted().scheme().is_none_or(|s| enough(s.shards()))
    }

    /// The redundancy of the chunks that GC writes now.
    fn target(&self, setback: &Setback) -> Redundancy {
        let wanted = self.wanted();
        if self.can_convert(setback) { wanted } else { Redundancy::Copies(wanted.copies()) }
    }

    fn settled_after(&self) -> Duration {
        self.config().idle_after * SETTLED_FACTOR
    }

    fn is_settled(&self) -> bool {
        self.log.borrow().last_change.elapsed() >= self.settled_after()
    }

    fn terms(&self, target: Redundancy) -> Terms {
        let (config, checkpoint_bytes) = (self.config(), self.layout.borrow().checkpoint_bytes());
        let limit = policy::victim_limit_permille(self.shard.free_permille.get(), self.is_idle());
        let width = target.scheme().map_or(0, |scheme| scheme.data() as u64);
        let thorough = width > 0 && self.is_settled();
        Terms {
            limit_permille: if thorough { SETTLED_LIMIT_PERMILLE } else { limit },
            budget_bytes: u64::from(config.chunk_max_bytes / 2).max(8 * checkpoint_bytes),
            least_gain_bytes: u64::from(config.chunk_min_bytes)
                + checkpoint_bytes
                + width * u64::from(self.extent_bytes()),
        }
    }

    /// The candidates, with the footprints that rewriting them as `target` would really free.
    fn weigh(&self, candidates: &[Candidate], target: Redundancy) -> Vec<Candidate> {
        let weigh = |candidate: &Candidate| {
            let mut weighed = candidate.against(target);
            if let Some((freed, written)) = self.copies_freed_and_written(candidate) {
                weighed.footprint_bytes = weighed.footprint_bytes * freed / written;
            }
            weighed
        };
        candidates.iter().map(weigh).collect()
    }

    pub(super) fn reclaimable_bytes(&self, candidates: &[Candidate], setback: &Setback) -> u64 {
        let target = self.target(setback);
        let candidates = self.weigh(&self.collectable(candidates), target);
        let least_bytes = self.terms(target).least_gain_bytes;
        let by_coding: u64 = candidates.iter().map(|c| c.coding_gain_bytes(target)).sum();
        policy::reclaimable_bytes(&candidates, least_bytes)
            + if by_coding >= least_bytes { by_coding } else { 0 }
    }

    pub(super) fn next_round(&self, candidates: &[Candidate], setback: &Setback) -> Round {
        let mut round = self.choose_round(&self.collectable(candidates), setback);
        round.order.least_copies = self.copies_to_move(&round.victims);
        round
    }

    fn choose_round(&self, candidates: &[Candidate], setback: &Setback) -> Round {
        let (target, free_permille) = (self.target(setback), self.shard.free_permille.get());
        let mut terms = self.terms(target);
        let mut order = Order {
            purpose: ChunkPurpose::Cold,
            scheme: target.scheme(),
            from_reserve: true,
            least_copies: 0,
        };
        let garbage = policy::choose_victims(&self.weigh(candidates, target), terms);
        // The cluster is degraded until a chunk with lost blocks is freed. A shared one is left,
        // since each clone would copy it.
        let can_go = |c: &&Candidate| {
            c.has_holes
                && (c.live_units == 0 || c.holders <= 1 && free_permille >= policy::SHORT_PERMILLE)
        };
        if let Some(&holed) = candidates.iter().find(can_go).filter(|_| garbage.is_empty()) {
            order.from_reserve = false;
            return Round { victims: vec![holed], order, converts: false };
        }
        if !self.can_convert(setback) {
            // What is left of a group that has lost too many shards has no redundancy at all.
            let maimed = candidates.iter().find(|c| c.is_maimed && now() >= setback.until);
            let Some(&maimed) =
                maimed.filter(|_| !setback.has_just_converted || garbage.is_empty())
            else {
                return Round { victims: garbage, order, converts: false };
            };
            order.from_reserve = false;
            return Round { victims: vec![maimed], order, converts: true };
        }
        let (is_tight, idle) = (free_permille < policy::PLENTY_PERMILLE, self.is_idle());
        if !garbage.is_empty() && (is_tight || !idle && setback.has_just_converted) {
            return Round { victims: garbage, order, converts: false };
        }
        // Large rounds make few groups, and each group wastes part of an extent on every shard.
        if !is_tight {
            terms.budget_bytes =
                terms.budget_bytes.max(2 * u64::from(self.config().chunk_max_bytes));
        }
        // A conversion that takes more space than it frees must leave the last of it to users.
        let grows =
            |c: &Candidate| c.holders > 1 || c.kept.raw_bytes(1 << 20) < target.raw_bytes(1 << 20);
        let is_short = free_permille < policy::SHORT_PERMILLE;
        let affordable: Vec<_> =
            candidates.iter().filter(|c| !(is_short && grows(c))).copied().collect();
        let (config, checkpoint_bytes) = (self.config(), self.layout.borrow().checkpoint_bytes());
        let least_age = if idle || is_tight { Duration::ZERO } else { config.encode_after };
        let misfits = conversion::choose(
            &affordable,
            conversion::Terms {
                wanted: target,
                least_age,
                overdue_age: least_age * OVERDUE_FACTOR,
                ample_bytes: 8 * (u64::from(config.chunk_min_bytes) + checkpoint_bytes),
                least_bytes: checkpoint_bytes,
                budget_bytes: terms.budget_bytes,
                extent_bytes: self.extent_bytes().into(),
            },
        );
        if misfits.is_empty() {
            return Round { victims: garbage, order, converts: false };
        }
        order.from_reserve = !misfits.iter().any(grows);
        Round { victims: misfits, order, converts: true }
    }

    /// Whether the mere passing of time, or a disk that is back, may call for a round.
    pub(super) fn expects_round(&self, candidates: &[Candidate], setback: &Setback) -> bool {
        let wanted = self.wanted();
        let is_held_up =
            !self.can_convert(setback) || self.shard.free_permille.get() < policy::SHORT_PERMILLE;
        wanted.scheme().is_some() && (is_held_up || !self.is_settled())
            || is_held_up && candidates.iter().any(|c| c.awaits_conversion(wanted))
            || self.awaits_domain(candidates)
            || candidates.iter().any(|it| self.copies_freed_and_written(it).is_some())
    }
}
