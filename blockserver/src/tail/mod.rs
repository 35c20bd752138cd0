//! Decides where an unsealed chunk ends, from what its replicas say and hold. There is no I/O here.
//!
//! An append was acknowledged only if every replica had made it durable. So a replica that never
//! had an append shows that it was not acknowledged. A *live* replica, which has run since the
//! chunk was created, knows that for certain. One that has restarted has only its disk to go by,
//! and a disk may lose writes, so a second replica must agree for as long as another is expected
//! back.

pub mod diagnosis;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{
    unit::{Trailer, UNIT_STRIDE},
    wire::{Fenced, Scanned},
};

use self::diagnosis::{BrokenAppend, Diagnosis};

/// The most appends that a log of any release has in flight.
pub const APPENDS_IN_FLIGHT_MAX: usize = 8;

/// The result of fencing one of the replicas that a chunk was allocated on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceResult {
    Fenced(Fenced),
    /// It will never answer: the operator removed it, or its disk is back without the chunk.
    Gone,
    /// Its disk is retired, or missing from its node. It takes no appends, but may return.
    Missing,
    /// The same, and the operator has put another disk in its place.
    Replaced,
    Silent,
}

impl FenceResult {
    pub fn fenced(&self) -> Option<&Fenced> {
        match self {
            Self::Fenced(fenced) => Some(fenced),
            Self::Gone | Self::Missing | Self::Replaced | Self::Silent => None,
        }
    }

    pub fn may_return(&self) -> bool {
        self.is_expected() || *self == Self::Replaced
    }

    /// Whether it has not answered, and nothing says that it never will.
    pub fn is_expected(&self) -> bool {
        matches!(self, Self::Missing | Self::Silent)
    }
}

/// Where a chunk can end, judging by the fence results alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TailBounds {
    /// Every fenced replica held what lies below `from_bytes`, and none has an intact trailer from
    /// `to_bytes` on. If one is live, nothing from there on was acknowledged.
    Between {
        from_bytes: u32,
        to_bytes: u32,
    },
    /// No replica is left for now. The chunk stays unsealed, as a gap in the log.
    Lost,
    Wait,
}

fn fenced(results: &[FenceResult]) -> impl Iterator<Item = &Fenced> {
    results.iter().filter_map(FenceResult::fenced)
}

/// Whether a replica that has run since the chunk was created has answered.
pub fn has_live(results: &[FenceResult]) -> bool {
    fenced(results).any(|fenced| fenced.from_memory == 1)
}

/// Whether a replica is silent while only restarted ones have answered. Their disks may all have
/// lost the same writes.
pub fn should_await_silent(results: &[FenceResult]) -> bool {
    !has_live(results) && results.contains(&FenceResult::Silent)
}

/// Narrows down the end before anything is read.
pub fn bounds(results: &[FenceResult]) -> TailBounds {
    let ends = || fenced(results).map(|fenced| fenced.end_bytes);
    let is_corroborated = ends().count() >= 2 || !results.iter().any(FenceResult::is_expected);
    let live =
        fenced(results).filter(|fenced| fenced.from_memory == 1).map(|fenced| fenced.end_bytes);
    let Some(to_bytes) = live.min().or(ends().max().filter(|_| is_corroborated)) else {
        let is_lost = ends().next().is_none() && !results.contains(&FenceResult::Silent);
        return if is_lost { TailBounds::Lost } else { TailBounds::Wait };
    };
    let from_bytes = fenced(results).map(|fenced| fenced.durable_bytes).fold(to_bytes, u32::min);
    TailBounds::Between { from_bytes, to_bytes }
}

/// The end of the unbroken run of whole appends from `from_bytes`, given trailers in offset order.
pub fn complete_end_bytes<'a>(
    units: impl IntoIterator<Item = &'a Trailer>,
    from_bytes: u32,
    alignment_bytes: u32,
) -> u32 {
    let (mut end_bytes, mut next_bytes) = (from_bytes, from_bytes);
    for unit in units {
        if unit.offset_bytes > next_bytes {
            break;
        }
        if unit.offset_bytes == next_bytes {
            next_bytes = unit.next_offset_bytes(alignment_bytes);
            if unit.following == 0 {
                end_bytes = next_bytes;
            }
        }
    }
    end_bytes
}

/// The best copy of each unit that the scans of a chunk's replicas found.
pub struct MergedUnits {
    units: BTreeMap<u32, Scanned>,
    alignment_bytes: u32,
}

impl MergedUnits {
    pub fn new(found: impl IntoIterator<Item = Scanned>, alignment_bytes: u32) -> Self {
        let mut merged = Self { units: BTreeMap::new(), alignment_bytes };
        merged.add(found);
        merged
    }

    pub fn add(&mut self, found: impl IntoIterator<Item = Scanned>) {
        for unit in found {
            self.units.entry(unit.trailer.offset_bytes).or_insert(unit).intact |= unit.intact;
        }
    }

    pub fn into_units(self) -> Vec<Scanned> {
        self.units.into_values().collect()
    }

    fn trailers(&self, from_bytes: u32) -> impl Iterator<Item = &Trailer> {
        self.units.range(from_bytes..).map(|(_, unit)| &unit.trailer)
    }

    fn append_ends(&self, from_bytes: u32) -> impl Iterator<Item = u32> {
        self.trailers(from_bytes).map(|trailer| trailer.append_end_bytes(self.alignment_bytes))
    }

    /// The first append from `from_bytes` on that is not whole.
    pub fn first_broken(&self, from_bytes: u32) -> BrokenAppend {
        let whole = self.units.values().filter(|unit| unit.intact == 1).map(|unit| &unit.trailer);
        let offset_bytes = complete_end_bytes(whole, from_bytes, self.alignment_bytes);
        let unit = |nth: u32| self.units.get(&(offset_bytes + nth * UNIT_STRIDE));
        let units = unit(0).map_or(1, |first| u32::from(first.trailer.following) + 1);
        let lacking = (0..units).find(|&nth| unit(nth).is_none_or(|unit| unit.intact != 1));
        BrokenAppend { offset_bytes, units, lacking: lacking.unwrap_or(0) }
    }

    /// Whether later appends prove that the one at `offset_bytes` was acknowledged.
    pub fn proves_acknowledged(&self, offset_bytes: u32) -> bool {
        self.trailers(offset_bytes).any(|trailer| trailer.acknowledged_bytes() > offset_bytes)
            || self.append_ends(offset_bytes).collect::<BTreeSet<_>>().len() > APPENDS_IN_FLIGHT_MAX
    }

    /// The first place after `offset_bytes` at which an append is known to end.
    pub fn next_end(&self, offset_bytes: u32) -> Option<u32> {
        let acknowledged = self.trailers(offset_bytes).map(Trailer::acknowledged_bytes);
        self.append_ends(offset_bytes).chain(acknowledged).filter(|&end| end > offset_bytes).min()
    }
}

/// What a replica's answer to the fence shows about the append at `offset_bytes`, without a read.
pub fn diagnose_from_fence(fenced: &Fenced, offset_bytes: u32) -> Option<Diagnosis> {
    if fenced.durable_bytes > offset_bytes {
        Some(Diagnosis::WasDurable)
    } else if fenced.may_lack_appends == 1 {
        Some(Diagnosis::Damaged)
    } else {
        (fenced.exact == 1).then_some(Diagnosis::Nothing)
    }
}

/// What is known of the replicas that did not answer, or could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AbsentReplicas {
    MayReturn,
    /// They may return, but all are [`FenceResult::Replaced`].
    Replaced,
    /// There are none, or they are gone.
    Gone,
    /// The operator has accepted the loss of whatever only they hold.
    LossAccepted,
}

/// All that is known of a [`BrokenAppend`].
#[derive(Debug)]
pub struct Evidence {
    pub is_acknowledged: bool,
    /// One for each replica that could tell.
    pub diagnoses: Vec<Diagnosis>,
    /// See [`diagnosis::lost_sectors`].
    pub lost_sectors: bool,
    pub absent: AbsentReplicas,
}

/// What segment recovery does with a [`BrokenAppend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TailDecision {
    /// It was not acknowledged, so neither was anything after it.
    Truncate,
    /// It may have been acknowledged. It stays in the log, where what is damaged fails reads.
    Keep,
    /// It may have been acknowledged, and another replica may have it whole.
    Wait,
}

/// Decides whether a broken append is cut off, kept or waited for (safety rule 7).
pub fn decide(evidence: &Evidence) -> TailDecision {
    use Diagnosis::{Damaged, Nothing, Torn, Unclear, WasDurable};
    let count =
        |kinds: &[Diagnosis]| evidence.diagnoses.iter().filter(|it| kinds.contains(it)).count();
    let never_had = count(&[Nothing, Torn]);
    let is_unacknowledged = match (evidence.absent, &evidence.diagnoses[..]) {
        _ if evidence.is_acknowledged => false,
        (AbsentReplicas::Replaced, [Nothing]) => true,
        (AbsentReplicas::MayReturn | AbsentReplicas::Replaced, _) => {
            never_had >= 1 && never_had + count(&[Unclear]) >= 2
        }
        // No other replica can confirm the last one, so only a lack of any trace counts.
        (AbsentReplicas::Gone, [only]) => *only == Nothing,
        (AbsentReplicas::LossAccepted, [_]) => never_had == 1,
        // An append that reached one replica alone, and rotted there, must not leave a gap in the
        // log.
        _ if never_had >= 1 => never_had + count(&[Unclear, Damaged]) >= 2,
        _ => evidence.lost_sectors && count(&[WasDurable]) == 0,
    };
    match evidence.absent {
        _ if is_unacknowledged => TailDecision::Truncate,
        AbsentReplicas::MayReturn | AbsentReplicas::Replaced => TailDecision::Wait,
        AbsentReplicas::Gone | AbsentReplicas::LossAccepted => TailDecision::Keep,
    }
}
