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

use super::{Closed, Segment, in_flight_reads::InFlightReads, meta::Chunk, read_plan::ReadPlan};
use crate::{disks::DiskList, index::Extent, latency, metrics};

/// How long a replica has to answer before the next is asked too, whatever the hedge budget. It is
/// also the first timeout of a retried call, which doubles with each failed round.
pub const FIRST_TIMEOUT: Duration = Duration::from_millis(300);
/// The same for a background read, which the disk's scheduler delays on purpose.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT_MAX: Duration = Duration::from_secs(10);
/// A read times out after this many times that delay.
const LIMIT_FACTOR: u32 = 16;
const LIMIT_MAX: Duration = Duration::from_secs(20);

/// Neighbouring units, and the block number that the first must have.
#[derive(Clone, Copy, Debug)]
pub struct UnitRange {
    pub offset_bytes: u32,
    pub units: u32,
    pub first_block: u32,
}

impl UnitRange {
    pub fn end_bytes(&self) -> u32 {
        self.offset_bytes + self.units * UNIT_STRIDE
    }

    /// Each unit's offset and block.
    pub fn each(&self) -> impl Iterator<Item = (u32, u32)> + use<> {
        (self.offset_bytes..self.end_bytes()).step_by(UNIT_BYTES).zip(self.first_block..)
    }
}

impl From<Extent> for UnitRange {
    fn from(extent: Extent) -> Self {
        let offset_bytes = extent.place.offset_bytes;
        Self { offset_bytes, units: extent.blocks, first_block: extent.block }
    }
}

/// Why a replica, or all of them, did not yield what was wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadFailure {
    /// The data is missing or damaged.
    Absent,
    /// Asking again may help.
    Unanswered,
}

/// Assembles the wanted units from the intact parts of several replicas' answers.
struct ReadAssembler<'a> {
    stamp: Stamp,
    wanted: &'a [UnitRange],
    patched: Option<BufMut>,
}

impl ReadAssembler<'_> {
    /// Where each wanted unit lies in `bytes`, and whether it is intact there.
    fn check(&self, bytes: &[u8]) -> impl Iterator<Item = (Range<usize>, bool)> {
        let (stamp, unchecked) = (self.stamp, sabotaged(Safeguard::CrcCheck));
        self.wanted.iter().flat_map(UnitRange::each).map(move |(at, block)| {
            let start = (at - self.wanted[0].offset_bytes) as usize;
            let unit = &bytes[start..start + UNIT_BYTES];
            let trailer =
                if unchecked { stamp.trailer(unit, at) } else { stamp.verify(unit, at).ok() };
            (start..start + UNIT_BYTES, trailer.is_some_and(|trailer| trailer.block == block))
        })
    }

    fn is_intact(&self, bytes: &[u8]) -> bool {
        self.check(bytes).all(|(_, intact)| intact)
    }

    /// The same for units in either layout. Trailers come last only in a read of one run.
    fn accepts(&self, units: &Units) -> bool {
        if let Units::Stored(bytes) = units {
            return self.is_intact(bytes);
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
        if self.is_intact(&best) {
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
        timeout: Duration,
    ) -> impl Future<Output = Result<(R::Reply, Buf), CallError>> + Unpin + use<R> {
        use futures_util::future::{Either, ready};
        match self.worker.disks.borrow().endpoint(disk) {
            Some(to) => Either::Left(self.worker.fabric.call(to, request, body, timeout)),
            None => Either::Right(ready(Err(CallError::Unreachable))),
        }
    }

    /// Classifies a failed call, and penalises a disk that is unreachable.
    pub(super) fn classify_failure(&self, disk: DiskId, error: &CallError) -> ReadFailure {
        let mut disks = self.worker.disks.borrow_mut();
        match error {
            CallError::Refused(refusal) if refusal.code == Code::NoSuchChunk => {
                return ReadFailure::Absent;
            }
            CallError::Unreachable => disks.penalise(disk),
            // A read error may pass. If it lasts, the replica answers with what it can read.
            CallError::Refused(_) | CallError::TimedOut => {}
        }
        if disks.state(disk) == State::Gone { ReadFailure::Absent } else { ReadFailure::Unanswered }
    }

    pub(super) fn read_order(&self, chunk: &Chunk) -> DiskList {
        let is_local = |endpoint| self.worker.fabric.is_local(endpoint);
        self.worker.disks.borrow().by_preference(&chunk.disks.borrow(), is_local)
    }

    /// Asks a replica's ChunkServer to check the replica and have it repaired.
    pub(super) fn report_damage(&self, replica @ Replica { disk, chunk }: Replica) {
        warn!(segment = %self.id, %chunk, %disk, "a replica failed its checks");
        metrics::DAMAGED_READS.inc();
        let check = wire::Check { replica };
        cairn_reactor::spawn(self.call(disk, &check, BufList::new(), FIRST_TIMEOUT));
    }

    /// The bytes from the first of `wanted` to the end of the last, in which every wanted unit is
    /// verified. A replica gets `limit` to answer, but the next is asked long before that.
    ///
    /// With `gather`, for one run of units, the reply may have all blocks first and the trailers
    /// last.
    pub(super) async fn fetch(
        &self,
        chunk: &Chunk,
        wanted: &[UnitRange],
        priority: Priority,
        gather: bool,
        limit: Duration,
    ) -> Result<Units, ReadFailure> {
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
        let mut in_flight = InFlightReads::new(self, fetch, limit);
        let mut assembler = ReadAssembler { stamp: self.stamp(chunk.id), wanted, patched: None };
        let mut plan = ReadPlan::new(self, chunk);
        let mut unanswered = Vec::new();

        let (hedging, units) = (&self.worker.hedging, latency::size_steps(length_bytes));
        let (mut hedge_after, mut timeout) = (None, BACKGROUND_TIMEOUT);
        if priority.class() == Class::Foreground {
            timeout = FIRST_TIMEOUT;
            hedging.note_read(units);
            let delay =
                hedging.delay(latency::size_steps(length_bytes.max(priority.bottleneck_cost)));
            hedge_after = delay.filter(|&delay| delay < FIRST_TIMEOUT);
        }
        let began = now();
        let mut timer = sleep_until(began + hedge_after.unwrap_or(timeout));
        plan.start_next(&mut in_flight);
        while !in_flight.is_empty() {
            match in_flight.next(&mut timer).await {
                Some((replica, Ok(bytes))) if replica.chunk != chunk.id => {
                    let Some(rebuilt) =
                        plan.rebuild(replica.chunk, bytes.into_stored(), offset_bytes)
                    else {
                        continue;
                    };
                    let is_intact = assembler.is_intact(&rebuilt);
                    if let Some(whole) =
                        if is_intact { Some(rebuilt) } else { assembler.patch(&rebuilt) }
                    {
                        metrics::REBUILT_READS.inc();
                        return Ok(Units::Stored(whole));
                    }
                }
                Some((replica, Ok(units))) => {
                    if assembler.accepts(&units) {
                        return Ok(units);
                    }
                    self.report_damage(replica);
                    if let Some(whole) = assembler.patch(&units.into_stored()) {
                        return Ok(Units::Stored(whole));
                    }
                }
                Some((replica, Err(ReadFailure::Unanswered))) => unanswered.push(replica),
                Some((_, Err(ReadFailure::Absent))) => {}
                None if hedge_after.take().is_some() => {
                    timer = sleep(timeout);
                    let reads = plan.next_reads();
                    if reads == 0 || !hedging.spend(reads * units) {
                        continue;
                    }
                    metrics::HEDGED_READS.inc();
                }
                None => {
                    // Retry the replicas that failed: one may be back while another is stuck.
                    timer = sleep(timeout);
                    if began.elapsed() < limit {
                        unanswered.drain(..).for_each(|replica| in_flight.start(replica));
                    }
                }
            }
            plan.start_next(&mut in_flight);
        }
        Err(if plan.may_help(&unanswered) { ReadFailure::Unanswered } else { ReadFailure::Absent })
    }

    /// As [`Self::fetch`], waiting for as long as a replica may come back. `None` if it is lost.
    pub(super) async fn fetch_with_retry(
        &self,
        chunk: &Chunk,
        wanted: &[UnitRange],
        priority: Priority,
        gather: bool,
    ) -> Result<Option<Units>, Closed> {
        let limit = |timeout: Duration| (timeout * LIMIT_FACTOR).min(LIMIT_MAX);
        let attempt =
            async |timeout| self.fetch(chunk, wanted, priority, gather, limit(timeout)).await;
        self.retry_on_replicas(chunk, attempt).await
    }

    /// As [`Self::fetch_with_retry`], in the stored layout.
    pub(super) async fn fetch_stored(
        &self,
        chunk: &Chunk,
        wanted: &[UnitRange],
        priority: Priority,
    ) -> Result<Option<Buf>, Closed> {
        Ok(self.fetch_with_retry(chunk, wanted, priority, false).await?.map(Units::into_stored))
    }

    /// Repeats an attempt on a chunk's replicas until it works or the loss is certain.
    pub(super) async fn retry_on_replicas<T>(
        &self,
        chunk: &Chunk,
        mut attempt: impl AsyncFnMut(Duration) -> Result<T, ReadFailure>,
    ) -> Result<Option<T>, Closed> {
        let (mut timeout, mut absences) = (FIRST_TIMEOUT, 0);
        loop {
            match attempt(timeout).await {
                Ok(value) => return Ok(Some(value)),
                Err(ReadFailure::Unanswered) => {
                    self.fail_over_if_partitioned(chunk);
                    sleep((timeout / 8).min(Duration::from_millis(250))).await;
                    self.check_open()?;
                    timeout = (timeout * 2).min(TIMEOUT_MAX);
                }
                // Repair may have moved the replicas, or a newer owner may have released the chunk.
                Err(ReadFailure::Absent) => {
                    let asked = self.group_replicas(chunk);
                    Box::pin(self.refresh()).await?;
                    absences = if asked == self.group_replicas(chunk) { absences + 1 } else { 0 };
                    if absences == 2 {
                        return Ok(None);
                    }
                }
            }
        }
    }
}
