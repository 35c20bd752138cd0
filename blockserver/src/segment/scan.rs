//! Lists the units of a chunk, without moving their data.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use cairn_protocol::{
    DiskId,
    code::Coder,
    pb::disk_route::State,
    unit::Trailer,
    wire::{self, FETCH_MAX_BYTES, Scanned},
};
use cairn_reactor::BufList;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Closed, Segment, fetch::ReadFailure, meta::Chunk};
use crate::tail::{self, MergedUnits};

const SCANS_AT_ONCE: usize = 3;

impl Segment {
    /// The units that one replica has in `range`.
    pub(super) async fn scan(
        &self,
        chunk: &Chunk,
        disk: DiskId,
        range: Range<u32>,
        timeout: Duration,
    ) -> Result<Vec<Scanned>, ReadFailure> {
        let stamp = self.stamp(chunk.id);
        let window = async |offset_bytes: u32| {
            let length_bytes = FETCH_MAX_BYTES.min(range.end - offset_bytes);
            let scan = wire::Scan { replica: chunk.replica_on(disk), offset_bytes, length_bytes };
            let reply = self.call(disk, &scan, BufList::new(), timeout).await;
            let ((), body) = reply.map_err(|error| self.classify_failure(disk, &error))?;
            let units: Vec<Scanned> = wire::items(&body).ok_or(ReadFailure::Unanswered)?.collect();
            let is_valid = units.iter().all(|unit| stamp.owns(&unit.trailer));
            if is_valid { Ok(units) } else { Err(ReadFailure::Unanswered) }
        };
        let offsets = range.clone().step_by(FETCH_MAX_BYTES as usize);
        stream::iter(offsets).map(window).buffered(SCANS_AT_ONCE).try_concat().await
    }

    /// As [`Self::scan_trailers`], but rebuilds a data shard's missing trailers from its siblings.
    pub(super) async fn scan_with_siblings(&self, chunk: &Chunk) -> Result<Vec<Trailer>, Closed> {
        let own = self.scan_trailers(chunk).await?;
        let is_complete =
            tail::complete_end_bytes(&own, 0, chunk.alignment_bytes) >= chunk.length_bytes.get();
        let Some(group) = chunk.group.filter(|g| !is_complete && !g.is_parity(chunk.id)) else {
            return Ok(own);
        };
        let mut others = Vec::new();
        for id in group.shards().filter(|&id| id != chunk.id) {
            let Some(shard) = self.meta.borrow().chunks.get(&id).cloned() else { continue };
            others.extend(self.scan_trailers(&shard).await?);
        }
        let rebuilt = Coder::new(self.worker.fabric.cluster(), group, chunk.id).trailers(others);
        let merged: BTreeMap<_, _> =
            rebuilt.into_iter().chain(own).map(|t| (t.offset_bytes, t)).collect();
        Ok(merged.into_values().collect())
    }

    /// The units of a chunk in which the operator has accepted a loss, in order. Once a replica has
    /// answered, those that are down are not waited for.
    pub(super) async fn scan_after_loss(&self, chunk: &Chunk) -> Result<Vec<Scanned>, Closed> {
        let length_bytes = chunk.length_bytes.get();
        let mut merged = MergedUnits::new([], chunk.alignment_bytes);
        self.retry_on_replicas(chunk, async |timeout| {
            let (mut has_answer, mut is_slow, mut failure) = (false, false, ReadFailure::Absent);
            for disk in self.read_order(chunk) {
                match self.scan(chunk, disk, 0..length_bytes, timeout * 2).await {
                    Ok(found) => {
                        merged.add(found);
                        has_answer = true;
                    }
                    Err(ReadFailure::Unanswered) => {
                        failure = ReadFailure::Unanswered;
                        is_slow |= self.worker.disks.borrow().state(disk) == State::Up;
                    }
                    Err(ReadFailure::Absent) => {}
                }
                if merged.first_broken(0).offset_bytes >= length_bytes {
                    return Ok(());
                }
            }
            if has_answer && !is_slow { Ok(()) } else { Err(failure) }
        })
        .await?;
        Ok(merged.into_units())
    }

    /// The trailers of a chunk, in order. If some are on no replica, they are simply missing.
    pub(super) async fn scan_trailers(&self, chunk: &Chunk) -> Result<Vec<Trailer>, Closed> {
        let length_bytes = chunk.length_bytes.get();
        let is_complete = |units: &[Trailer]| {
            tail::complete_end_bytes(units, 0, chunk.alignment_bytes) >= length_bytes
        };
        let mut units: Vec<Trailer> = Vec::new();
        self.retry_on_replicas(chunk, async |timeout| {
            let mut failure = ReadFailure::Absent;
            for disk in self.read_order(chunk) {
                if is_complete(&units) {
                    break;
                }
                match self.scan(chunk, disk, 0..length_bytes, timeout * 2).await {
                    Ok(found) => {
                        let mut trailers: Vec<_> = found.iter().map(|unit| unit.trailer).collect();
                        if !is_complete(&trailers) || found.iter().any(|unit| unit.intact != 1) {
                            self.report_damage(chunk.replica_on(disk));
                            let both = units.drain(..).chain(trailers);
                            let merged: BTreeMap<_, _> =
                                both.map(|t| (t.offset_bytes, t)).collect();
                            trailers = merged.into_values().collect();
                        }
                        units = trailers;
                    }
                    Err(failed) => failure = failure.max(failed),
                }
            }
            if is_complete(&units) { Ok(()) } else { Err(failure) }
        })
        .await?;
        Ok(units)
    }
}
