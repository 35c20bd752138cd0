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

use super::{ChunkClient, fetch::report_damage};
use crate::{
    disks::ReadFailure,
    meta::{Chunk, Closed},
    tail::{self, MergedUnits},
};

const SCANS_AT_ONCE: usize = 3;

/// The trailers of both lists, in order. Where both have one, it is taken from `preferred`.
fn merge(others: Vec<Trailer>, preferred: Vec<Trailer>) -> Vec<Trailer> {
    let both = others.into_iter().chain(preferred).map(|trailer| (trailer.offset_bytes, trailer));
    both.collect::<BTreeMap<_, _>>().into_values().collect()
}

fn is_complete(chunk: &Chunk, units: &[Trailer]) -> bool {
    tail::complete_end_bytes(units, 0, chunk.alignment_bytes) >= chunk.length_bytes.get()
}

/// The units that one replica has in `range`.
pub async fn replica(
    client: &ChunkClient,
    chunk: &Chunk,
    disk: DiskId,
    range: Range<u32>,
    timeout: Duration,
) -> Result<Vec<Scanned>, ReadFailure> {
    let stamp = client.cluster.stamp(chunk.id);
    let classify = |error| client.cluster.disks.borrow_mut().classify_failure(disk, &error);
    let window = async |offset_bytes: u32| {
        let length_bytes = FETCH_MAX_BYTES.min(range.end - offset_bytes);
        let scan = wire::Scan { replica: chunk.replica_on(disk), offset_bytes, length_bytes };
        let reply = client.cluster.call(disk, &scan, BufList::new(), timeout).await;
        let ((), body) = reply.map_err(classify)?;
        let units: Vec<Scanned> = wire::items(&body).ok_or(ReadFailure::Unanswered)?.collect();
        let is_valid = units.iter().all(|unit| stamp.owns(&unit.trailer));
        if is_valid { Ok(units) } else { Err(ReadFailure::Unanswered) }
    };
    let offsets = range.clone().step_by(FETCH_MAX_BYTES as usize);
    stream::iter(offsets).map(window).buffered(SCANS_AT_ONCE).try_concat().await
}

/// As [`trailers`], but rebuilds a data shard's missing trailers from its siblings.
pub async fn with_siblings(client: &ChunkClient, chunk: &Chunk) -> Result<Vec<Trailer>, Closed> {
    let own = trailers(client, chunk).await?;
    let is_complete = is_complete(chunk, &own);
    let Some(group) = chunk.group.filter(|g| !is_complete && !g.is_parity(chunk.id)) else {
        return Ok(own);
    };
    let mut others = Vec::new();
    for id in group.shards().filter(|&id| id != chunk.id) {
        let Some(shard) = client.meta.chunk(id) else { continue };
        others.extend(trailers(client, &shard).await?);
    }
    let rebuilt = Coder::new(client.cluster.fabric.cluster(), group, chunk.id).trailers(others);
    Ok(merge(rebuilt, own))
}

/// The units of a chunk in which the operator has accepted a loss, in order. Once a replica has
/// answered, those that are down are not waited for.
pub async fn after_loss(client: &ChunkClient, chunk: &Chunk) -> Result<Vec<Scanned>, Closed> {
    let length_bytes = chunk.length_bytes.get();
    let mut merged = MergedUnits::new([], chunk.alignment_bytes);
    let attempt = async |timeout: Duration| {
        let (mut has_answer, mut is_slow, mut failure) = (false, false, ReadFailure::Absent);
        for disk in client.cluster.read_order(&chunk.disks()) {
            match replica(client, chunk, disk, 0..length_bytes, timeout * 2).await {
                Ok(found) => {
                    merged.add(found);
                    has_answer = true;
                }
                Err(ReadFailure::Unanswered) => {
                    failure = ReadFailure::Unanswered;
                    is_slow |= client.cluster.disks.borrow().state(disk) == State::Up;
                }
                Err(ReadFailure::Absent) => {}
            }
            if merged.first_broken(0).offset_bytes >= length_bytes {
                return Ok(());
            }
        }
        if has_answer && !is_slow { Ok(()) } else { Err(failure) }
    };
    client.retry_on_replicas(chunk, attempt).await?;
    Ok(merged.into_units())
}

/// The trailers of a chunk, in order. If some are on no replica, they are simply missing.
pub async fn trailers(client: &ChunkClient, chunk: &Chunk) -> Result<Vec<Trailer>, Closed> {
    let length_bytes = chunk.length_bytes.get();
    let mut units: Vec<Trailer> = Vec::new();
    let attempt = async |timeout: Duration| {
        let mut failure = ReadFailure::Absent;
        for disk in client.cluster.read_order(&chunk.disks()) {
            if is_complete(chunk, &units) {
                break;
            }
            match replica(client, chunk, disk, 0..length_bytes, timeout * 2).await {
                Ok(found) => {
                    let mut trailers: Vec<_> = found.iter().map(|unit| unit.trailer).collect();
                    if !is_complete(chunk, &trailers) || found.iter().any(|unit| unit.intact != 1) {
                        report_damage(&client.meta, chunk.replica_on(disk));
                        trailers = merge(std::mem::take(&mut units), trailers);
                    }
                    units = trailers;
                }
                Err(failed) => failure = failure.max(failed),
            }
        }
        if is_complete(chunk, &units) { Ok(()) } else { Err(failure) }
    };
    client.retry_on_replicas(chunk, attempt).await?;
    Ok(units)
}
