//! One attempt to read verified units from a chunk's replicas, with hedging.

use std::{ops::Range, time::Duration};

use cairn_fabric::Units;
use cairn_protocol::{
    crc32c,
    unit::{Stamp, UNIT_BYTES, UNIT_STRIDE},
    wire::{self, Class, Priority, Replica},
};
use cairn_reactor::{Buf, BufList, BufMut, Safeguard, now, sabotaged, sleep, sleep_until, spawn};
use tracing::warn;

use super::{in_flight_reads::InFlightReads, read_plan::ReadPlan};
use crate::{
    disks::ReadFailure,
    latency,
    meta::{Chunk, MetaClient},
    metrics,
};

/// How long a replica has to answer before the next is asked too, whatever the hedge budget. It is
/// also the first timeout of a retried call, which doubles with each failed round.
pub const FIRST_TIMEOUT: Duration = Duration::from_millis(300);
/// The same for a background read, which the disk's scheduler delays on purpose.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);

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
            let trailer = if unchecked { stamp.trailer(unit, at) } else { stamp.verify(unit, at) };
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

/// Asks a replica's ChunkServer to check the replica and have it repaired.
pub fn report_damage(meta: &MetaClient, replica @ Replica { disk, chunk }: Replica) {
    warn!(segment = %meta.id, %chunk, %disk, "a replica failed its checks");
    metrics::DAMAGED_READS.inc();
    spawn(meta.cluster.call(disk, &wire::Check { replica }, BufList::new(), FIRST_TIMEOUT));
}

/// The bytes from the first of `wanted` to the end of the last, in which every wanted unit is
/// verified. A replica gets `limit` to answer, but the next is asked long before that.
///
/// With `gather`, for one run of units, the reply may have all blocks first and the trailers last.
pub async fn fetch(
    meta: &MetaClient,
    chunk: &Chunk,
    wanted: &[UnitRange],
    priority: Priority,
    gather: bool,
    limit: Duration,
) -> Result<Units, ReadFailure> {
    assert!(!gather || wanted.len() == 1);
    let offset_bytes = wanted[0].offset_bytes;
    let length_bytes = wanted[wanted.len() - 1].end_bytes() - offset_bytes;
    let gather = gather.into();
    let fetch = wire::Fetch { offset_bytes, length_bytes, priority, gather, ..Default::default() };
    let mut in_flight = InFlightReads::new(&meta.cluster, fetch, limit);
    let mut assembler =
        ReadAssembler { stamp: meta.cluster.stamp(chunk.id), wanted, patched: None };
    let mut plan = ReadPlan::new(meta, chunk);
    let mut unanswered = Vec::new();

    let (hedging, units) = (&meta.cluster.hedging, latency::size_steps(length_bytes));
    let (mut hedge_after, mut timeout) = (None, BACKGROUND_TIMEOUT);
    if priority.class() == Class::Foreground {
        timeout = FIRST_TIMEOUT;
        hedging.note_read(units);
        let delay = hedging.delay(latency::size_steps(length_bytes.max(priority.bottleneck_cost)));
        hedge_after = delay.filter(|&delay| delay < FIRST_TIMEOUT);
    }
    let began = now();
    let mut timer = sleep_until(began + hedge_after.unwrap_or(timeout));
    plan.start_next(&mut in_flight);
    while !in_flight.is_empty() {
        match in_flight.next(&mut timer).await {
            Some((replica, Ok(bytes))) if replica.chunk != chunk.id => {
                let rebuilt = plan.rebuild(replica.chunk, bytes.into_stored(), offset_bytes);
                let Some(rebuilt) = rebuilt else { continue };
                let is_intact = assembler.is_intact(&rebuilt);
                let whole = if is_intact { Some(rebuilt) } else { assembler.patch(&rebuilt) };
                if let Some(whole) = whole {
                    metrics::REBUILT_READS.inc();
                    return Ok(Units::Stored(whole));
                }
            }
            Some((replica, Ok(units))) => {
                if assembler.accepts(&units) {
                    return Ok(units);
                }
                report_damage(meta, replica);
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
