//! Requests about segments: from their owners, and from clients that look for the owners.

use std::time::Duration;

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId, Epoch, SegmentId, code::Scheme, pb};

use super::{Leader, Undo, View, complaints::Complaint, volumes::geometry};
use crate::{
    Consensus,
    block_master::owners::OwnerPlanner,
    chunk_master::{ReserveTier, placement::PlacementRequest, siblings::with_siblings},
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{
        self, Owner, Purpose, Role, Shortage,
        assign::Move,
        command::Action,
        update_segment::{Allocation, Checkpoint, Seal},
    },
};

/// How often a waiting request checks its condition.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A writer does not wait for GC to free less than this fraction of the usable space.
const WORTHWHILE_DIVISOR: u64 = 500;

fn key(segment: Option<pb::SegmentKey>) -> ApiResult<SegmentId> {
    segment.map(Into::into).ok_or_else(|| failure(Code::Invalid, "the request names no segment"))
}

impl<'a> View<'a> {
    /// A planner over the BlockServers that are up and pass `admit`.
    pub(super) fn owner_planner(&self, admit: impl Fn(&stored::Node) -> bool) -> OwnerPlanner<'a> {
        let nodes = self.state.nodes.values();
        let up = nodes.filter(|n| self.soft.liveness.is_up(&n.name, Role::Blockserver) && admit(n));
        let threads =
            up.filter_map(|n| Some((n.name.clone(), n.process(Role::Blockserver)?.threads)));
        let mut planner = OwnerPlanner::new(&self.state.blocks, threads)
            .with_preferred(self.soft.preferred_nodes.clone(), self.settings.near_segments);
        for (id, owner) in &self.soft.activating {
            if self.state.blocks.segment(*id).is_none() {
                planner.add(id.volume, owner);
            }
        }
        planner
    }

    /// A planner for segments without a live owner: over the BlockServers in service, or else all.
    pub(super) fn failover_planner(&self) -> OwnerPlanner<'a> {
        let serves = |node: &stored::Node| self.state.takes_segments(node);
        let is_up = |node: &stored::Node| self.soft.liveness.is_up(&node.name, Role::Blockserver);
        let any_serves = self.state.nodes.values().any(|node| serves(node) && is_up(node));
        self.owner_planner(|node| serves(node) || !any_serves)
    }

    fn segment_info(&self, id: SegmentId, epoch: Epoch) -> ApiResult<pb::SegmentInfo> {
        let segment = self.state.blocks.segment_at_epoch(id, epoch)?;
        let mut info = self.state.segment_info(segment)?;
        for chunk in segment.chunks() {
            let Some(diagnosis) = self.soft.monitor.diagnosis(chunk) else { continue };
            info.chunks_to_seal.extend(diagnosis.needs_seal.then_some(chunk.0));
            info.chunks_to_evacuate.extend(diagnosis.needs_evacuation.then_some(chunk.0));
        }
        info.revision = self.revision(segment);
        info.disks = self.routes(&info.chunks);
        Ok(info)
    }

    /// Whether a BlockServer counts as up, but has not told this leader of all its segments.
    pub(super) fn lacks_usage(&self, node: &str) -> bool {
        self.soft.liveness.is_up(node, Role::Blockserver)
            && !self.soft.block_sessions.get(node).is_some_and(|session| session.usage_known)
    }

    /// Whether space is about to be freed, or may be for all that this leader knows.
    fn expects_space(&self, minimum_bytes: u32) -> bool {
        let usable_bytes = self.soft.monitor.capacity(self.state).usable_bytes;
        let worthwhile_bytes = (usable_bytes / WORTHWHILE_DIVISOR).max(minimum_bytes.into()).max(1);
        self.soft.usage.reclaimable_bytes() >= worthwhile_bytes
            || self.soft.monitor.is_freeing_space()
            || self.state.blocks.owners().keys().any(|node| self.lacks_usage(node))
    }

    pub(super) fn copies_of(&self, id: SegmentId) -> usize {
        self.state.blocks.volume(id.volume).map_or(3, |volume| volume.redundancy_type().copies())
            as usize
    }

    fn allocate(&mut self, id: SegmentId, wanted: &pb::Allocate) -> Result<Allocation, Shortage> {
        let (purpose, reserve_tier) = match wanted.purpose() {
            pb::ChunkPurpose::Log => (Purpose::Log, ReserveTier::Trim),
            pb::ChunkPurpose::Cold => (Purpose::Cold, ReserveTier::Gc),
            pb::ChunkPurpose::Checkpoint => (Purpose::Checkpoint, ReserveTier::Essential),
        };
        let tier = if wanted.from_reserve { reserve_tier } else { ReserveTier::Ordinary };
        let (scheme, copies) = (wanted.code.and_then(Scheme::of), self.copies_of(id));
        let request = PlacementRequest {
            copies: scheme.map_or(copies, Scheme::shards),
            min_copies: scheme.map_or(self.settings.min_copies, Scheme::shards),
            wanted_bytes: wanted.wanted_bytes.min(self.settings.chunk_max_bytes),
            minimum_bytes: wanted.minimum_bytes,
            for_gc: purpose == Purpose::Cold,
            avoid: &wanted.avoid,
            failing: &wanted.failing,
            is_coded: scheme.is_some(),
        };
        self.note_failing(id, &wanted.failing);
        let plan = match self.soft.monitor.plan(self.state, tier, &request) {
            Err(Shortage::Space) if self.expects_space(wanted.minimum_bytes) => {
                Err(Shortage::SpaceForNow)
            }
            plan => plan,
        }?;
        let claim = |disk: DiskId| {
            let capacity_bytes =
                self.state.chunks.disk(disk).map_or(0, |d| d.record.capacity_bytes);
            stored::Claim {
                disk: disk.0,
                keep_bytes: tier.keep_bytes(self.settings, capacity_bytes)
                    + self.soft.monitor.archive_room_bytes(disk),
            }
        };
        Ok(Allocation {
            purpose: purpose.into(),
            alignment_bytes: plan.alignment_bytes,
            capacity_bytes: plan.capacity_bytes,
            claims: plan.disks.into_iter().map(claim).collect(),
            code: scheme.map(Into::into),
        })
    }

    /// Keeps other allocations out of this allocation's space while it is being committed.
    fn reserve(&mut self, allocation: &Allocation) -> Vec<(DiskId, u64)> {
        let disks = allocation.claims.iter().filter_map(|c| self.state.chunks.disk(DiskId(c.disk)));
        let bytes = |disk: &stored::Disk| {
            (DiskId(disk.id), disk.footprint_bytes(allocation.capacity_bytes))
        };
        let reserved: Vec<_> = disks.map(|disk| bytes(&disk.record)).collect();
        reserved.iter().for_each(|&(disk, bytes)| self.soft.monitor.reserve(disk, bytes));
        reserved
    }

    fn updated(&self, id: SegmentId, epoch: Epoch, serial: u64) -> ApiResult<pb::SegmentUpdated> {
        use pb::segment_updated::Shortage as Reported;
        let segment = self.state.blocks.segment_at_epoch(id, epoch)?;
        let Some(last) = segment.last_update.as_ref().filter(|last| last.serial == serial) else {
            return refuse(
                Code::Invalid,
                format!("a later update of segment {id} has overtaken update {serial}"),
            );
        };
        let shortage = match last.shortage() {
            Shortage::None => Reported::None,
            Shortage::Domains => Reported::Domains,
            Shortage::SpaceForNow => Reported::SpaceForNow,
            Shortage::Space => Reported::Space,
        };
        let allocated = self.state.chunk_info(ChunkId(last.allocated));
        let others = with_siblings(self.state, ChunkId(last.allocated)).skip(1);
        let other_shards: Vec<_> =
            others.filter_map(|shard| self.state.chunk_info(shard)).collect();
        let disks = self.routes(allocated.iter().chain(&other_shards));
        let (shortage, positions) = (shortage.into(), last.positions.clone());
        Ok(pb::SegmentUpdated { allocated, other_shards, disks, shortage, positions })
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn open_segment(
        &self,
        request: pb::OpenSegment,
    ) -> ApiResult<pb::SegmentInfo> {
        let id = key(request.segment)?;
        let owner = Some(Owner { node: sanitize(&request.node), thread: request.thread });
        let command = stored::OpenSegment { volume: id.volume.0, index: id.index, owner };
        let epoch = Epoch(self.commit(Action::OpenSegment(command)).await?);
        self.describe_segment(id, epoch).await
    }

    /// Takes turns: when a disk returns or a node is repaired, most segments' owners ask at once.
    async fn describe_segment(&self, id: SegmentId, epoch: Epoch) -> ApiResult<pb::SegmentInfo> {
        let count = |segment: &stored::Segment| segment.retained.len() + segment.log.len();
        self.take_turn(self.consensus.read(|state| state.blocks.segment(id).map_or(0, count)))
            .await;
        self.view(|view| view.segment_info(id, epoch))
    }

    pub(super) async fn get_segment(&self, request: pb::GetSegment) -> ApiResult<pb::SegmentInfo> {
        let id = key(request.segment)?;
        self.confirm().await?;
        self.describe_segment(id, Epoch(request.epoch)).await
    }

    pub(super) async fn update_segment(
        &self,
        request: pb::UpdateSegment,
    ) -> ApiResult<pb::SegmentUpdated> {
        let (id, epoch, serial) = (key(request.segment)?, Epoch(request.epoch), request.serial);
        let frees_space =
            !request.seal.is_empty() || !request.discard.is_empty() || request.checkpoint.is_some();
        let seal = |s: pb::Seal| Seal {
            chunk: s.chunk,
            length_bytes: s.length_bytes,
            complete_on: s.complete_on,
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
            self.check_avoided(id, &wanted.avoid).await?;
            self.view(|view| match view.allocate(id, wanted) {
                Ok(allocation) => reserved = view.reserve(command.allocation.insert(allocation)),
                Err(Shortage::Space) if frees_space => command.set_shortage(Shortage::SpaceForNow),
                Err(shortage) => command.set_shortage(shortage),
            });
        }
        let reservation = Undo(|| {
            let monitor = &mut self.soft.borrow_mut().monitor;
            reserved.iter().for_each(|&(disk, bytes)| monitor.unreserve(disk, bytes));
        });
        self.commit(Action::UpdateSegment(command)).await?;
        drop(reservation);
        self.view(|view| view.updated(id, epoch, serial))
    }

    pub(super) async fn place_copy(&self, request: pb::PlaceCopy) -> ApiResult<pb::DiskRoute> {
        let (id, chunk) = (key(request.segment)?, ChunkId(request.chunk));
        let nowhere = || {
            let message =
                format!("no disk in another failure domain can take a copy of chunk {chunk}");
            failure(Code::Unavailable, message)
        };
        self.confirm().await?;
        let disk = self.view(|view| {
            let record = view.state.unsealed_chunk(id, Epoch(request.epoch), chunk)?;
            view.soft
                .monitor
                .place_extra_replica(view.state, record, &request.existing_disks)
                .ok_or_else(nowhere)
        })?;
        let (volume, index, epoch) = (id.volume.0, id.index, request.epoch);
        let command = stored::PlaceCopy { volume, index, epoch, chunk: chunk.0, disk: disk.0 };
        self.commit(Action::PlaceCopy(command)).await?;
        self.view(|view| view.soft.monitor.route(view.state, disk)).ok_or_else(nowhere)
    }

    pub(super) async fn locate(&self, request: pb::Locate) -> ApiResult<pb::SegmentRoute> {
        let id = key(request.segment)?;
        self.confirm().await?;
        let owner = self.view(|view| {
            let volume = view.state.blocks.volume(id.volume)?;
            view.state.check_not_held(Ok(volume))?;
            if id.index >= geometry(volume)?.segment_count() {
                return refuse(
                    Code::Invalid,
                    format!("volume {} has no segment {}", volume.name, id.index),
                );
            }
            Ok(view.state.blocks.segment(id).map(|segment| segment.node.clone()))
        })?;
        match owner {
            None if request.activate => self.activate(id).await?,
            None => {}
            Some(node) => {
                if let Some(complaint) = Complaint::against(&node, &request) {
                    self.check_complaint(&node, complaint).await;
                }
                self.fail_over(&node).await?;
                if node == request.partitioned {
                    self.move_from_partition(id, &node, &request.unreached_disks).await?;
                }
            }
        }
        self.view(|view| view.state.blocks.volume(id.volume).map(|_| view.state.segment_route(id)))
    }

    async fn activate(&self, id: SegmentId) -> ApiResult<()> {
        let nobody = || failure(Code::Unavailable, "no blockserver is up; start one");
        let entry =
            (id, self.view(|view| view.failover_planner().choose(id.volume)).ok_or_else(nobody)?);
        self.soft.borrow_mut().activating.push(entry.clone());
        let _counted = Undo(|| self.soft.borrow_mut().activating.retain(|other| *other != entry));
        let first =
            Move { volume: id.volume.0, index: id.index, from: None, to: Some(entry.1.clone()) };
        self.commit(Action::Assign(stored::Assign { moves: vec![first], failover: false })).await?;
        self.view(|view| {
            view.state.blocks.volume(id.volume)?;
            view.state.blocks.segment(id).map(|_| ()).ok_or_else(nobody)
        })
    }

    /// Moves all of a node's segments to other nodes, if the node is down and another is up.
    pub(super) async fn fail_over(&self, node: &str) -> ApiResult<()> {
        let is_dead = |view: &mut View| !view.soft.liveness.is_up(node, Role::Blockserver);
        let began = self.consensus.now();
        while self.view(|view| is_dead(view) && view.soft.evacuating.contains(node)) {
            if self.consensus.now() > began + self.settings.blockserver_dead_after {
                return refuse(
                    Code::Unavailable,
                    format!("the segments of {node} are still being moved"),
                );
            }
            self.consensus.sleep(POLL_INTERVAL).await;
        }
        let moves = self.view(|view| {
            if is_dead(view) {
                view.moves_from(node, view.failover_planner(), usize::MAX)
            } else {
                Vec::new()
            }
        });
        if moves.is_empty() {
            return Ok(());
        }
        tracing::warn!(node, segments = moves.len(), "moving the segments of a silent blockserver");
        self.soft.borrow_mut().evacuating.insert(node.to_owned());
        let _marked = Undo(|| drop(self.soft.borrow_mut().evacuating.take(node)));
        self.commit(Action::Assign(stored::Assign { moves, failover: true })).await.map(drop)
    }
}
