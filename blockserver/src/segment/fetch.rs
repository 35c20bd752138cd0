//! Reads verified units from a chunk's replicas, with hedging and retries.

use std::{ops::Range, time::Duration};

use cairn_fabric::{CallError, Units};
use cairn_protocol::{
    DiskId, crc32c,
    pb::disk_route::State,
    unit::{Stamp, UNIT_BYTES, UNIT_STRIDE},
    wire::{self, Class, Code, Priority, Replica, Request},
};
use cairn_reactor::{Buf, BufList, BufMut, Safeguard, now, sabotaged, sleep, sleep_until};
use tracing::warn;

use super::{Closed, Segment, layout::Chunk, race::Race, ways::Ways};
use crate::{disks::DiskList, index::Extent, latency, metrics};

/// How long a replica has to answer before the next is asked too, whatever the hedge budget. It is
/// also the first timeout of a retried call, which doubles with each failed round.
pub const FIRST_PATIENCE: Duration = Duration::from_millis(300);
/// The same for a background read, which the disk's scheduler delays on purpose.
const BACKGROUND_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_MAX: Duration = Duration::from_secs(10);
/// A read times out after this many times that delay.
const LIMIT_FACTOR: u32 = 16;
const LIMIT_MAX: Duration = Duration::from_secs(20);

/// Neighbouring units, and the block number that the first must have.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub offset_bytes: u32,
    pub units: u32,
    pub first_block: u32,
}

impl Wanted {
    pub fn end_bytes(&self) -> u32 {
        self.offset_bytes + self.units * UNIT_STRIDE
    }

    /// Each unit's offset and block.
    pub fn each(&self) -> impl Iterator<Item = (u32, u32)> + use<> {
        (self.offset_bytes..self.end_bytes()).step_by(UNIT_BYTES).zip(self.first_block..)
    }
}

impl From<Extent> for Wanted {
    fn from(extent: Extent) -> Self {
        let offset_bytes = extent.place.offset_bytes;
        Self { offset_bytes, units: extent.blocks, first_block: extent.block }
    }
}

/// Why a replica, or all of them, did not yield what was wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// The data is missing or damaged.
    Absent,
    /// Asking again may help.
    Unanswered,
}

/// Assembles the wanted units from the intact parts of several replicas' answers.
struct Harvest<'a> {
    stamp: Stamp,
    wanted: &'a [Wanted],
    patched: Option<BufMut>,
}

impl Harvest<'_> {
    /// Where each wanted unit lies in `bytes`, and whether it is intact there.
    fn check(&self, bytes: &[u8]) -> impl Iterator<Item = (Range<usize>, bool)> {
        let (stamp, unchecked) = (self.stamp, sabotaged(Safeguard::CrcCheck));
        self.wanted.iter().flat_map(Wanted::each).map(move |(at, block)| {
            let start = (at - self.wanted[0].offset_bytes) as usize;
            let unit = &bytes[start..start + UNIT_BYTES];
            let trailer =
                if unchecked { stamp.trailer(unit, at) } else { stamp.verify(unit, at).ok() };
            (start..start + UNIT_BYTES, trailer.is_some_and(|trailer| trailer.block == block))
        })
    }

    fn is_whole(&self, bytes: &[u8]) -> bool {
        self.check(bytes).all(|(_, intact)| intact)
    }

    /// The same for units in either layout. Trailers come last only in a read of one run.
    fn accepts(&self, units: &Units) -> bool {
        if let Units::Whole(bytes) = units {
            return self.is_whole(bytes);
        }
        units.each().zip(self.wanted[0].each()).all(|((data, trailer), (at, block))| {
            self.stamp.owns_at(&trailer, at)
                && trailer.block == block
                && trailer.data_crc == crc32c(data)
        })
    }

    /// Takes the intact units of `bytes`. Returns everything once nothing is lacking.
    fn patch(&mut self, bytes: &[u8]) -> Option<Buf> {
        let mut best = self.patched.take().unwrap_or_else(|| BufMut::copy_from(bytes));
        for (span, _) in self.check(bytes).filter(|&(_, intact)| intact) {
            best[span.clone()].copy_from_slice(&bytes[span]);
        }
        if self.is_whole(&best) {
            return Some(best.freeze());
        }
        self.patched = Some(best);
        None
    }
}

impl Segment {
    /// One call to one disk's ChunkServer.
    pub(super) fn call<R: Request>(
        &self,
        disk: DiskId,
        request: &R,
        body: BufList,
        patience: Duration,
    ) -> impl Future<Output = Result<(R::Reply, Buf), CallError>> + Unpin + use<R> {
        use futures_util::future::{Either, ready};
        match self.shard.disks.borrow().endpoint(disk) {
            Some(to) => Either::Left(self.shard.fabric.call(to, request, body, patience)),
            None => Either::Right(ready(Err(CallError::Unreachable))),
        }
    }

    /// Classifies a failed call, and penalises a disk that is unreachable.
    pub(super) fn judge(&self, disk: DiskId, error: &CallError) -> Miss {
        let mut disks = self.shard.disks.borrow_mut();
        match error {
            CallError::Refused(refusal) if refusal.code == Code::NoSuchChunk => {
                return Miss::Absent;
            }
            CallError::Unreachable => disks.penalise(disk),
            // A read error may pass. If it lasts, the replica answers with what it can read.
            CallError::Refused(_) | CallError::TimedOut => {}
        }
        if disks.state(disk) == State::Gone { Miss::Absent } else { Miss::Unanswered }
    }

    pub(super) fn read_order(&self, chunk: &Chunk) -> DiskList {
        let is_local = |endpoint| self.shard.fabric.is_local(endpoint);
        self.shard.disks.borrow().by_preference(&chunk.disks.borrow(), is_local)
    }

    /// Asks a replica's ChunkServer to check the replica and have it repaired.
    pub(super) fn report_damage(&self, replica @ Replica { disk, chunk }: Replica) {
        warn!(segment = %self.id, %chunk, %disk, "a replica failed its checks");
        metrics::DAMAGED_READS.inc();
        let check = wire::Check { replica };
        cairn_reactor::spawn(self.call(disk, &check, BufList::new(), FIRST_PATIENCE));
    }

    /// The bytes from the first of `wanted` to the end of the last, in which every wanted unit is
    /// verified. A replica gets `limit` to answer, but the next is asked long before that.
    ///
    /// With `gather`, for one run of units, the reply may have all blocks first and the trailers
    /// last.
    pub(super) async fn fetch(
        &self,
        chunk: &Chunk,
        wanted: &[Wanted],
        priority: Priority,
        gather: bool,
        limit: Duration,
    ) -> Result<Units, Miss> {
        assert!(!gather || wanted.len() == 1);
        let offset_bytes = wanted[0].offset_bytes;
        let length_bytes = wanted[wanted.len() - 1].end_bytes() - offset_bytes;
        let fetch = wire::Fetch {
            offset_bytes,
            length_bytes,
            priority,
            gather: gather.into(),
            ..Default::default()
        };
        let mut race = Race::new(self, fetch, limit);
        let mut harvest = Harvest { stamp: self.stamp(chunk.id), wanted, patched: None };
        let mut ways = Ways::new(self, chunk);
        let mut unanswered = Vec::new();

        let (hedging, units) = (&self.shard.hedging, latency::units(length_bytes));
        let (mut hedge_after, mut patience) = (None, BACKGROUND_PATIENCE);
        if priority.class() == Class::Foreground {
            patience = FIRST_PATIENCE;
            hedging.note_read(units);
            let delay = hedging.delay(latency::units(length_bytes.max(priority.bottleneck_cost)));
            hedge_after = delay.filter(|&delay| delay < FIRST_PATIENCE);
        }
        let began = now();
        let mut alarm = sleep_until(began + hedge_after.unwrap_or(patience));
        ways.start_next(&mut race);
        while !race.is_empty() {
            match race.next(&mut alarm).await {
                Some((replica, Ok(bytes))) if replica.chunk != chunk.id => {
                    let Some(rebuilt) =
                        ways.rebuild(replica.chunk, bytes.into_whole(), offset_bytes)
                    else {
                        continue;
                    };
                    let is_whole = harvest.is_whole(&rebuilt);
                    if let Some(whole) =
                        if is_whole { Some(rebuilt) } else { harvest.patch(&rebuilt) }
                    {
                        metrics::REBUILT_READS.inc();
                        return Ok(Units::Whole(whole));
                    }
                }
                Some((replica, Ok(units))) => {
                    if harvest.accepts(&units) {
                        return Ok(units);
                    }
                    self.report_damage(replica);
                    if let Some(whole) = harvest.patch(&units.into_whole()) {
                        return Ok(Units::Whole(whole));
                    }
                }
                Some((replica, Err(Miss::Unanswered))) => unanswered.push(replica),
                Some((_, Err(Miss::Absent))) => {}
                None if hedge_after.take().is_some() => {
                    alarm = sleep(patience);
                    let reads = ways.next_reads();
                    if reads == 0 || !hedging.spend(reads * units) {
                        continue;
                    }
                    metrics::HEDGED_READS.inc();
                }
                None => {
                    // Retry the replicas that failed: one may be back while another is stuck.
                    alarm = sleep(patience);
                    if began.elapsed() < limit {
                        unanswered.drain(..).for_each(|replica| race.start(replica));
                    }
                }
            }
            ways.start_next(&mut race);
        }
        Err(if ways.may_help(&unanswered) { Miss::Unanswered } else { Miss::Absent })
    }

    /// As [`Self::fetch`], waiting for as long as a replica may come back. `None` if it is lost.
    pub(super) async fn fetch_patiently(
        &self,
        chunk: &Chunk,
        wanted: &[Wanted],
        priority: Priority,
        gather: bool,
    ) -> Result<Option<Units>, Closed> {
        let limit = |patience: Duration| (patience * LIMIT_FACTOR).min(LIMIT_MAX);
        let attempt =
            async |patience| self.fetch(chunk, wanted, priority, gather, limit(patience)).await;
        self.persist(chunk, attempt).await
    }

    /// As [`Self::fetch_with_retry`], in the stored layout.
    pub(super) async fn fetch_stored(
        &self,
        chunk: &Chunk,
        wanted: &[Wanted],
        priority: Priority,
    ) -> Result<Option<Buf>, Closed> {
        Ok(self.fetch_patiently(chunk, wanted, priority, false).await?.map(Units::into_whole))
    }

    /// Repeats an attempt on a chunk's replicas until it works or the loss is certain.
    pub(super) async fn persist<T>(
        &self,
        chunk: &Chunk,
        mut attempt: impl AsyncFnMut(Duration) -> Result<T, Miss>,
    ) -> Result<Option<T>, Closed> {
        let (mut patience, mut absences) = (FIRST_PATIENCE, 0);
        loop {
            match attempt(patience).await {
                Ok(value) => return Ok(Some(value)),
                Err(Miss::Unanswered) => {
                    self.resign_if_cut_off(chunk);
                    sleep((patience / 8).min(Duration::from_millis(250))).await;
                    self.check_open()?;
                    patience = (patience * 2).min(PATIENCE_MAX);
                }
                // Repair may have moved the replicas, or a newer owner may have released the chunk.
                Err(Miss::Absent) => {
                    let asked = self.places(chunk);
                    Box::pin(self.refresh()).await?;
                    absences = if asked == self.places(chunk) { absences + 1 } else { 0 };
                    if absences == 2 {
                        return Ok(None);
                    }
                }
            }
        }
    }
}
