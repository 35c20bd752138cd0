//! An owner's requests about its segment's chunks: listing, allocating, sealing and copying them.

use std::rc::Rc;

use cairn_protocol::{
    CHUNK_MAX_BYTES, ChunkId, DiskId, Epoch, Level, SegmentId, code::Scheme, pb,
    unit::ALIGNMENT_MIN_BYTES,
};

use super::failure_detector::FailureDetector;
use crate::{
    ClusterTracker, Committer, Consensus, View,
    block_master::describe,
    chunk_master::{ReserveTier, placement::PlacementRequest},
    committer::Undo,
    failure::{ApiResult, Code, check_segment, failure, refuse, sanitize},
    stored::{
        self, Owner, Purpose, Shortage,
        command::Action,
        update_segment::{Allocation, Checkpoint, Seal},
    },
};

/// A writer does not wait for GC to free less than this fraction of the usable space.
const WORTHWHILE_DIVISOR: u64 = 500;

fn segment_info(view: &View, id: SegmentId, epoch: Epoch) -> ApiResult<pb::SegmentInfo> {
    let segment = view.state.blocks.segment_at_epoch(id, epoch)?;
    let mut info = describe::segment_info(view.state, segment)?;
    for chunk in segment.chunks() {
        let Some(diagnosis) = view.monitor.work.diagnosis(chunk) else { continue };
        info.chunks_to_seal.extend(diagnosis.needs_seal.then_some(chunk.0));
        info.chunks_to_evacuate.extend(diagnosis.needs_evacuation.then_some(chunk.0));
    }
    info.revision = view.assignments.revision(segment);
    info.disks = view.routes(&info.chunks);
    Ok(info)
}

/// Whether space is about to be freed, or may be for all that this leader knows.
fn expects_space(view: &View, minimum_bytes: u32) -> bool {
    let usable_bytes = view.space().capacity().usable_bytes;
    let worthwhile_bytes = (usable_bytes / WORTHWHILE_DIVISOR).max(minimum_bytes.into()).max(1);
    view.usage.reclaimable_bytes() >= worthwhile_bytes
        || view.monitor.is_freeing_space()
        || view.lacks_usage()
}

/// An owner's report alone costs a chunk a replica only if the disk has failed every write for
/// seconds. The status then names the disk.
fn note_failing(view: &mut View, segment: SegmentId, disks: &[u64]) {
    let state = view.state;
    let Some(stored::Segment { node: owner, .. }) = state.blocks.segment(segment) else { return };
    for disk in disks.iter().filter_map(|&id| state.disk(DiskId(id))) {
        let (id, path, node) = (DiskId(disk.id), &disk.path, &disk.node);
        if view.is_in_use(disk) {
            view.monitor.disks.failing_seen = Some(view.now);
            view.notice(format!(
                "Every write from {owner} to disk {id} ({path} on {node}) fails, so its new \
                 data gets no copy there; check the disk, and the network between the two."
            ));
        }
    }
}

fn allocate(view: &mut View, id: SegmentId, wanted: &pb::Allocate) -> Result<Allocation, Shortage> {
    let (purpose, reserve_tier) = match wanted.purpose() {
        pb::ChunkPurpose::Log => (Purpose::Log, ReserveTier::Trim),
        pb::ChunkPurpose::Cold => (Purpose::Cold, ReserveTier::Gc),
        pb::ChunkPurpose::Checkpoint => (Purpose::Checkpoint, ReserveTier::Essential),
    };
    let tier = if wanted.from_reserve { reserve_tier } else { ReserveTier::Ordinary };
    let (scheme, copies) = (wanted.code.and_then(Scheme::of), view.state.blocks.copies_of(id));
    let request = PlacementRequest {
        copies: scheme.map_or(copies, Scheme::shards),
        min_copies: scheme.map_or(view.settings.min_copies, Scheme::shards),
        wanted_bytes: wanted.wanted_bytes.min(view.settings.chunk_max_bytes),
        minimum_bytes: wanted.minimum_bytes,
        for_gc: purpose == Purpose::Cold,
        avoid: &wanted.avoid,
        failing: &wanted.failing,
        is_coded: scheme.is_some(),
    };
    note_failing(view, id, &wanted.failing);
    let plan = view.monitor.space(view.state).plan(tier, &request, view.rng);
    let plan = plan.map_err(|shortage| match shortage {
        Shortage::Space if expects_space(view, wanted.minimum_bytes) => Shortage::SpaceForNow,
        shortage => shortage,
    })?;
    let claim = |disk: DiskId| {
        let capacity_bytes = view.state.disk(disk).map_or(0, |it| it.capacity_bytes);
        let reserve_bytes = tier.keep_bytes(view.settings, capacity_bytes);
        let keep_bytes = reserve_bytes + view.monitor.disks.set_aside_bytes(disk);
        stored::Claim { disk: disk.0, keep_bytes }
    };
    let is_packed = wanted.packed
        && purpose == Purpose::Log
        && view.state.level() >= Level(2)
        && plan.disks.iter().all(|&disk| view.monitor.disks.has_write_ahead_area(disk));
    Ok(Allocation {
        purpose: purpose.into(),
        alignment_bytes: if is_packed { ALIGNMENT_MIN_BYTES } else { plan.alignment_bytes },
        capacity_bytes: plan.capacity_bytes,
        claims: plan.disks.into_iter().map(claim).collect(),
        code: scheme.map(Into::into),
    })
}

/// Keeps other allocations out of this allocation's space while it is being committed.
fn reserve(view: &mut View, allocation: &Allocation) -> Vec<(DiskId, u64)> {
    let disks = allocation.claims.iter().filter_map(|c| view.state.disk(DiskId(c.disk)));
    let bytes = |it: &stored::Disk| (DiskId(it.id), it.footprint_bytes(allocation.capacity_bytes));
    let reserved: Vec<_> = disks.map(bytes).collect();
    reserved.iter().for_each(|&(disk, bytes)| view.monitor.disks.reserve(disk, bytes));
    reserved
}

fn updated(view: &View, id: SegmentId, epoch: Epoch, serial: u64) -> ApiResult<pb::SegmentUpdated> {
    use pb::segment_updated::Shortage as Reported;
    let segment = view.state.blocks.segment_at_epoch(id, epoch)?;
    let Some(last) = segment.last_update.as_ref().filter(|last| last.serial == serial) else {
        let message = format!("a later update of segment {id} has overtaken update {serial}");
        return refuse(Code::Invalid, message);
    };
    let shortage = match last.shortage() {
        Shortage::None => Reported::None,
        Shortage::Domains => Reported::Domains,
        Shortage::SpaceForNow => Reported::SpaceForNow,
        Shortage::Space => Reported::Space,
    };
    let describe = |chunk| describe::chunk_info(view.state, chunk);
    let allocated = describe(ChunkId(last.allocated));
    let others = view.state.chunks.with_siblings(ChunkId(last.allocated)).skip(1);
    let other_shards: Vec<_> = others.filter_map(describe).collect();
    let disks = view.routes(allocated.iter().chain(&other_shards));
    let (shortage, positions) = (shortage.into(), last.positions.clone());
    Ok(pb::SegmentUpdated { allocated, other_shards, disks, shortage, positions })
}

/// Places new chunks on disks, and commits the changes that owners make to their lists of chunks.
pub struct ChunkAllocator<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    detector: Rc<FailureDetector<C>>,
}

impl<C: Consensus> ChunkAllocator<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, detector: Rc<FailureDetector<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, detector }
    }

    pub async fn open_segment(&self, request: pb::OpenSegment) -> ApiResult<pb::SegmentInfo> {
        let id = check_segment(request.segment)?;
        let owner = Some(Owner { node: sanitize(&request.node), thread: request.thread });
        let command = stored::OpenSegment { volume: id.volume.0, index: id.index, owner };
        let epoch = Epoch(self.committer.commit(Action::OpenSegment(command)).await?);
        self.describe_segment(id, epoch).await
    }

    /// Takes turns: when a disk returns or a node is repaired, most segments' owners ask at once.
    async fn describe_segment(&self, id: SegmentId, epoch: Epoch) -> ApiResult<pb::SegmentInfo> {
        let count = |segment: &stored::Segment| segment.retained.len() + segment.log.len();
        let chunks = self.committer.read(|state| state.blocks.segment(id).map_or(0, count));
        self.cluster.take_turn(chunks).await;
        self.cluster.view(|view| segment_info(view, id, epoch))
    }

    pub async fn get_segment(&self, request: pb::GetSegment) -> ApiResult<pb::SegmentInfo> {
        let id = check_segment(request.segment)?;
        self.committer.confirm().await?;
        self.describe_segment(id, Epoch(request.epoch)).await
    }

    pub async fn update_segment(
        &self,
        request: pb::UpdateSegment,
    ) -> ApiResult<pb::SegmentUpdated> {
        let id = check_segment(request.segment)?;
        let (epoch, serial) = (Epoch(request.epoch), request.serial);
        let frees_space =
            !request.seal.is_empty() || !request.discard.is_empty() || request.checkpoint.is_some();
        let seal = |pb::Seal { chunk, length_bytes, complete_on }| Seal {
            chunk,
            length_bytes,
            complete_on,
        };
        let mut command = stored::UpdateSegment {
            volume: id.volume.0,
            index: id.index,
            epoch: epoch.0,
            serial,
            activate: request.activate,
            seal: request.seal.into_iter().map(seal).collect(),
            discard: request.discard,
            checkpoint: request.checkpoint.map(|c| Checkpoint {
                chunks: c.chunks,
                covers_position: c.covers_position,
                release: c.release,
            }),
            ..Default::default()
        };
        let mut reserved = Vec::new();
        if let Some(wanted) = &request.allocate {
            if wanted.minimum_bytes > CHUNK_MAX_BYTES
                || pb::ChunkPurpose::try_from(wanted.purpose).is_err()
            {
                let message =
                    format!("a chunk needs a known purpose and at most {CHUNK_MAX_BYTES} bytes");
                return refuse(Code::Invalid, message);
            }
            let is_cold = wanted.purpose() == pb::ChunkPurpose::Cold;
            if wanted.code.is_some_and(|code| !is_cold || Scheme::of(code).is_none()) {
                return refuse(Code::Invalid, "only cold chunks are coded, and in a known code");
            }
            self.detector.check_avoided(id, &wanted.avoid).await?;
            self.cluster.update(|view| match allocate(view, id, wanted) {
                Ok(allocation) => reserved = reserve(view, command.allocation.insert(allocation)),
                Err(Shortage::Space) if frees_space => command.set_shortage(Shortage::SpaceForNow),
                Err(shortage) => command.set_shortage(shortage),
            });
        }
        let reservation = Undo(|| {
            let monitor = &mut self.cluster.monitor();
            reserved.iter().for_each(|&(disk, bytes)| monitor.disks.unreserve(disk, bytes));
        });
        self.committer.commit(Action::UpdateSegment(command)).await?;
        drop(reservation);
        self.cluster.view(|view| updated(view, id, epoch, serial))
    }

    pub async fn place_copy(&self, request: pb::PlaceCopy) -> ApiResult<pb::DiskRoute> {
        let (id, chunk) = (check_segment(request.segment)?, ChunkId(request.chunk));
        let nowhere = || {
            let message =
                format!("no disk in another failure domain can take a copy of chunk {chunk}");
            failure(Code::Unavailable, message)
        };
        self.committer.confirm().await?;
        let disk = self.cluster.update(|view| {
            view.state.blocks.segment_at_epoch(id, Epoch(request.epoch))?;
            let record = view.state.chunks.unsealed(chunk, id)?;
            let space = view.monitor.space(view.state);
            space.place_extra_replica(record, &request.existing_disks, view.rng).ok_or_else(nowhere)
        })?;
        let (volume, index, epoch) = (id.volume.0, id.index, request.epoch);
        let command = stored::PlaceCopy { volume, index, epoch, chunk: chunk.0, disk: disk.0 };
        self.committer.commit(Action::PlaceCopy(command)).await?;
        self.cluster.view(|view| view.monitor.disks.route(view.state, disk)).ok_or_else(nowhere)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        stored::Role,
        tests::{
            cluster::allocation,
            fixture::{Fixture, at_once},
        },
    };

    #[test]
    fn a_chunk_gets_the_domains_that_are_up_and_a_failed_commit_reserves_nothing() {
        use pb::segment_updated::Shortage as Lack;
        let fixture = Fixture::new(3, 1);
        let detector = Rc::new(FailureDetector::new(fixture.cluster.clone()));
        let allocator = ChunkAllocator::new(fixture.cluster.clone(), detector);
        let (id, epoch) = fixture.create_on("v", "b1");
        let update = |serial| {
            let (segment, allocate) = (Some(id.into()), Some(allocation(1 << 20)));
            let request = pb::UpdateSegment { segment, epoch, serial, allocate, ..<_>::default() };
            let updated = at_once(allocator.update_segment(request));
            updated.map(|it| (it.shortage(), it.disks.len())).map_err(|it| it.code())
        };
        let free_bytes = || fixture.cluster.view(|it| it.space().capacity().free_bytes);
        let before_bytes = free_bytes();
        fixture.log.deposed.set(true);
        assert_eq!((update(1), free_bytes()), (Err(Code::NotLeader), before_bytes));
        fixture.log.deposed.set(false);
        assert_eq!((update(1), free_bytes()), (Ok((Lack::None, 3)), before_bytes - (1 << 20)));

        fixture.declare_down("c1", Role::Chunkserver);
        assert_eq!(update(2), Ok((Lack::None, 2)));
        fixture.declare_down("c2", Role::Chunkserver);
        assert_eq!(update(3), Ok((Lack::Domains, 0)));
    }
}
