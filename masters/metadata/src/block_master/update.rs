//! An owner's changes to its segment, which take effect together or not at all.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, Epoch, SegmentId, code::Redundancy};

use super::{BlockTable, segments::release};
use crate::{
    chunk_master::ChunkTable,
    failure::{ApiResult, Code, failure, refuse},
    state::tables::Tables,
    stored::{
        self, Cluster, Purpose, Segment, Shortage,
        entry::Step,
        redundancy::Scheme,
        segment_id,
        update_segment::{Allocation, Checkpoint, Seal},
    },
};

/// A segment as it would be after the changes so far.
struct SegmentDraft<'a> {
    table: &'a ChunkTable,
    segment: Segment,
    seals: BTreeMap<u64, Seal>,
    released: BTreeSet<u64>,
}

/// Removes an item, and returns whether it was there.
fn take(list: &mut Vec<u64>, item: u64) -> bool {
    list.iter().position(|&other| other == item).map(|at| list.remove(at)).is_some()
}

impl<'a> SegmentDraft<'a> {
    /// A chunk that the segment references.
    fn chunk(&self, chunk: u64) -> Option<&'a stored::Chunk> {
        let retained = self.table.referrers(ChunkId(chunk)).contains(&self.segment.id());
        self.table.get(ChunkId(chunk)).filter(|_| retained && !self.released.contains(&chunk))
    }

    fn is_sealed(&self, chunk: u64) -> bool {
        self.seals.contains_key(&chunk)
            || self.chunk(chunk).is_some_and(|c| c.sealed_bytes.is_some())
    }

    fn activate(&mut self, chunk: u64) -> Result<u64, String> {
        let is_log = self.chunk(chunk).is_some_and(|chunk| chunk.purpose() == Purpose::Log);
        if is_log && take(&mut self.segment.allocated, chunk) {
            return Ok(self.segment.append(Step::Chunk(chunk)));
        }
        let entry = self.segment.log.iter().find(|entry| entry.chunk() == Some(chunk));
        Ok(entry.ok_or_else(|| format!("chunk {chunk:x} is no allocated log chunk"))?.position)
    }

    fn seal(&mut self, seal: Seal) -> Result<(), String> {
        let (id, length_bytes) = (seal.chunk, seal.length_bytes);
        let Some(chunk) = self.chunk(id) else {
            // A repeated seal at length 0 finds the chunk already released.
            return if length_bytes == 0 { Ok(()) } else { Err(format!("it has no chunk {id:x}")) };
        };
        if self.is_sealed(id) {
            return Ok(());
        }
        if length_bytes > chunk.capacity_bytes {
            return Err(format!("chunk {id:x} cannot hold {length_bytes} bytes"));
        }
        let was_allocated = take(&mut self.segment.allocated, id);
        if length_bytes == 0 {
            self.segment.log.retain(|entry| entry.chunk() != Some(id));
            self.released.insert(id);
            return Ok(());
        }
        if was_allocated && chunk.purpose() == Purpose::Log {
            return Err(format!("log chunk {id:x} was never activated"));
        }
        self.segment.retained.extend(was_allocated.then_some(id));
        self.seals.insert(id, seal);
        Ok(())
    }

    fn discard(&mut self, chunk: u64) -> Result<(), String> {
        if take(&mut self.segment.allocated, chunk) {
            self.released.insert(chunk);
        }
        match self.chunk(chunk) {
            Some(_) => Err(format!("chunk {chunk:x} is in use and cannot be discarded")),
            None => Ok(()),
        }
    }

    fn commit(&mut self, checkpoint: Checkpoint) -> Result<(), String> {
        if checkpoint.covers_position > self.segment.last_position {
            return Err(format!("its log has no position {}", checkpoint.covers_position));
        }
        let mut retained: BTreeSet<u64> = self.segment.retained.iter().copied().collect();
        let mut previous: BTreeSet<u64> = self.segment.checkpoint.iter().copied().collect();
        for &id in &checkpoint.chunks {
            let fits = self.chunk(id).is_some_and(|chunk| chunk.purpose() == Purpose::Checkpoint);
            if !fits || !(retained.remove(&id) || previous.remove(&id)) {
                return Err(format!("chunk {id:x} is no sealed checkpoint chunk"));
            }
        }
        self.released.extend(previous);
        let log = &self.segment.log;
        let covered = log.partition_point(|entry| entry.position <= checkpoint.covers_position);
        for id in log[..covered].iter().filter_map(stored::Entry::chunk) {
            if !self.is_sealed(id) {
                return Err(format!("the checkpoint covers chunk {id:x}, which is not sealed"));
            }
            retained.insert(id);
        }
        for id in checkpoint.release {
            if retained.remove(&id) {
                self.released.insert(id);
            } else if self.chunk(id).is_some() {
                return Err(format!("chunk {id:x} is still needed and cannot be released"));
            }
        }
        self.segment.log.drain(..covered);
        self.segment.checkpoint = checkpoint.chunks;
        self.segment.retained = retained.into_iter().collect();
        self.segment.loss_accepted.retain(|id| !self.released.contains(id));
        Ok(())
    }

    /// Returns the positions of the activated chunks.
    fn change(&mut self, command: &mut stored::UpdateSegment) -> Result<Vec<u64>, String> {
        let positions =
            command.activate.iter().map(|&c| self.activate(c)).collect::<Result<_, _>>()?;
        command.seal.drain(..).try_for_each(|seal| self.seal(seal))?;
        command.discard.iter().try_for_each(|&chunk| self.discard(chunk))?;
        command.checkpoint.take().map_or(Ok(()), |checkpoint| self.commit(checkpoint))?;
        self.check_groups().map(|()| positions)
    }

    /// Any shard may be needed to rebuild another, so a group is sealed and released as a whole.
    fn check_groups(&self) -> Result<(), String> {
        let outcome =
            |id: u64| (self.seals.get(&id).map(|s| s.length_bytes), self.released.contains(&id));
        for &id in self.seals.keys().chain(&self.released) {
            let group = self.table.get(ChunkId(id)).and_then(stored::Chunk::group);
            if group
                .is_some_and(|group| group.shards().any(|shard| outcome(shard.0) != outcome(id)))
            {
                return Err(format!("shard {id:x} must change together with its group"));
            }
        }
        Ok(())
    }
}

/// Leaves the reply in the segment's `last_update`.
pub fn update_segment(tables: Tables, mut command: stored::UpdateSegment) -> ApiResult<()> {
    let Tables { cluster, blocks, chunks, .. } = tables;
    let (id, serial) = (segment_id(command.volume, command.index), command.serial);
    let segment = blocks.segment_at_epoch(id, Epoch(command.epoch))?;
    let last = segment.last_update.as_ref().map_or(0, |last| last.serial);
    if serial == 0 || serial < last {
        let message = format!("update {serial} of segment {id} does not follow update {last}");
        return refuse(Code::Invalid, message);
    } else if serial == last {
        return Ok(());
    }
    let (segment, (seals, released)) = (segment.clone(), <_>::default());
    let mut draft = SegmentDraft { table: chunks, segment, seals, released };
    let positions = draft.change(&mut command).map_err(|cause| {
        failure(Code::Invalid, format!("segment {id} cannot be updated: {cause}"))
    })?;
    let SegmentDraft { mut segment, seals, released, .. } = draft;

    command.activate.iter().for_each(|&chunk| chunks.activate(ChunkId(chunk)));
    seals.values().for_each(|seal| chunks.seal(seal));
    release(blocks, chunks, id, released.into_iter().map(ChunkId));
    let mut reply =
        stored::LastUpdate { serial, positions, allocated: 0, shortage: command.shortage };
    match command.allocation.map(|allocation| allocate(cluster, blocks, chunks, id, &allocation)) {
        Some(Some(ids)) => {
            reply.allocated = ids[0];
            segment.allocated.extend(ids);
        }
        // Another command took the space first. The leader's next placement will see that.
        Some(None) => reply.set_shortage(Shortage::SpaceForNow),
        None => {}
    }
    segment.last_update = Some(reply);
    *blocks.segment_mut(id) = segment;
    Ok(())
}

/// Returns the chunk, or the shards of the group.
fn allocate(
    cluster: &mut Cluster,
    blocks: &BlockTable,
    chunks: &mut ChunkTable,
    referrer: SegmentId,
    allocation: &Allocation,
) -> Option<Vec<u64>> {
    let copies = blocks.volume(referrer.volume).ok()?.redundancy_type().copies();
    if !allocation.claims.iter().all(|c| chunks.has_room_for(c, allocation.capacity_bytes)) {
        return None;
    }
    let disks: Vec<_> = allocation.claims.iter().map(|claim| claim.disk).collect();
    let (redundancy, disks_each) = match allocation.code {
        Some(code) => (stored::Redundancy { scheme: Some(Scheme::Code(code)) }, 1),
        None => (Redundancy::Copies(copies).into(), disks.len().max(1)),
    };
    let mut ids = Vec::new();
    for disks in disks.chunks(disks_each) {
        let id = cluster.issue_chunk().0;
        ids.push(id);
        let record = stored::Chunk {
            id,
            purpose: allocation.purpose,
            redundancy: Some(redundancy),
            first_shard: allocation.code.map_or(0, |_| ids[0]),
            alignment_bytes: allocation.alignment_bytes,
            capacity_bytes: allocation.capacity_bytes,
            disks: disks.to_vec(),
            ..stored::Chunk::default()
        };
        chunks.allocate(record, referrer);
    }
    Some(ids).filter(|ids| !ids.is_empty())
}
