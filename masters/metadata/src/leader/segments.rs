//! Requests about segments: from their owners, and from clients that look for the owners.

use std::time::Duration;

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId, Epoch, SegmentId, code::Scheme, pb};

use super::{Leader, Undo, View, suspects::Complaint, volumes::geometry};
use crate::{
    Consensus,
    block_master::owners::Spread,
    chunk_master::{Tier, kin::family, placement::Demand},
    failure::{Answer, Code, failure, refuse, tame},
    stored::{
        self, Owner, Purpose, Role, Shortage,
        assign::Move,
        command::Action,
        update_segment::{Allocation, Checkpoint, Seal},
    },
};

/// How often a waiting request checks its condition.
pub(super) const POLL: Duration = Duration::from_millis(10);
/// A writer does not wait for GC to free less than this fraction of the usable space.
const WORTHWHILE_DIVISOR: u64 = 500;

fn key(segment: Option<pb::SegmentKey>) -> Answer<SegmentId> {
    segment.map(Into::into).ok_or_else(|| failure(Code::Invalid, "the request names no segment"))
}

impl<'a> View<'a> {
    /// A planner over the BlockServers that are up and pass `admit`.
    pub(super) fn spread(&self, admit: impl Fn(&stored::Node) -> bool) -> Spread<'a> {
        let nodes = self.state.nodes.values();
        let up = nodes.filter(|n| self.soft.liveness.is_up(&n.name, Role::Blockserver) && admit(n));
        let threads =
            up.filter_map(|n| Some((n.name.clone(), n.process(Role::Blockserver)?.threads)));
        let mut spread = Spread::new(&self.state.blocks, threads)
            .with_homes(self.soft.homes.clone(), self.settings.near_segments);
        for (id, owner) in &self.soft.activating {
            if self.state.blocks.segment(*id).is_none() {
                spread.add(id.volume, owner);
            }
        }
        spread
    }

    /// A planner for segments without a live owner: over the BlockServers in service, or else all.
    pub(super) fn rescuers(&self) -> Spread<'a> {
        let serves = |node: &stored::Node| self.state.takes_segments(node);
        let is_up = |node: &stored::Node| self.soft.liveness.is_up(&node.name, Role::Blockserver);
        let any_serves = self.state.nodes.values().any(|node| serves(node) && is_up(node));
        self.spread(|node| serves(node) || !any_serves)
    }

    fn segment_info(&self, id: SegmentId, epoch: Epoch) -> Answer<pb::SegmentInfo> {
        let segment = self.state.blocks.segment_under(id, epoch)?;
        let mut info = self.state.segment_info(segment)?;
        for chunk in segment.chunks() {
            let Some(verdict) = self.soft.monitor.verdict(chunk) else { continue };
            info.please_seal.extend(verdict.please_seal.then_some(chunk.0));
            info.please_empty.extend(verdict.please_empty.then_some(chunk.0));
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
            || self.soft.monitor.is_sweeping()
            || self.state.blocks.owners().keys().any(|node| self.lacks_usage(node))
    }

    pub(super) fn copies_of(&self, id: SegmentId) -> usize {
        self.state.blocks.volume(id.volume).map_or(3, |volume| volume.kept().copies()) as usize
    }

    fn allocate(&mut self, id: SegmentId, wish: &pb::Allocate) -> Result<Allocation, Shortage> {
        let (purpose, reserve_tier) = match wish.purpose() {
            pb::ChunkPurpose::Log => (Purpose::Log, Tier::Trim),
            pb::ChunkPurpose::Cold => (Purpose::Cold, Tier::Collection),
            pb::ChunkPurpose::Checkpoint => (Purpose::Checkpoint, Tier::Essential),
        };
        let tier = if wish.from_reserve { reserve_tier } else { Tier::Ordinary };
        let (scheme, copies) = (wish.code.and_then(Scheme::of), self.copies_of(id));
        let demand = Demand {
            copies: scheme.map_or(copies, Scheme::shards),
            min_copies: scheme.map_or(self.settings.min_copies, Scheme::shards),
            wanted_bytes: wish.wanted_bytes.min(self.settings.chunk_max_bytes),
            minimum_bytes: wish.minimum_bytes,
            for_collection: purpose == Purpose::Cold,
            avoid: &wish.avoid,
            failing: &wish.failing,
            is_coded: scheme.is_some(),
        };
        self.note_failing(id, &wish.failing);
        let plan = match self.soft.monitor.plan(self.state, tier, &demand) {
            Err(Shortage::Space) if self.expects_space(wish.minimum_bytes) => {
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
            granule_bytes: plan.granule_bytes,
            capacity_bytes: plan.capacity_bytes,
            claims: plan.disks.into_iter().map(claim).collect(),
            code: scheme.map(Into::into),
        })
    }

    /// Keeps other allocations out of this allocation's space while it is being committed.
    fn promise(&mut self, allocation: &Allocation) -> Vec<(DiskId, u64)> {
        let disks = allocation.claims.iter().filter_map(|c| self.state.chunks.disk(DiskId(c.disk)));
        let bytes = |disk: &stored::Disk| {
            (DiskId(disk.id), disk.footprint_bytes(allocation.capacity_bytes))
        };
        let promised: Vec<_> = disks.map(|disk| bytes(&disk.record)).collect();
        promised.iter().for_each(|&(disk, bytes)| self.soft.monitor.promise(disk, bytes));
        promised
    }

    fn updated(&self, id: SegmentId, epoch: Epoch, serial: u64) -> Answer<pb::SegmentUpdated> {
        use pb::segment_updated::Shortage as Reported;
        let segment = self.state.blocks.segment_under(id, epoch)?;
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
        let others = family(self.state, ChunkId(last.allocated)).skip(1);
        let other_shards: Vec<_> =
            others.filter_map(|shard| self.state.chunk_info(shard)).collect();
        let disks = self.routes(allocated.iter().chain(&other_shards));
        let (shortage, positions) = (shortage.into(), last.positions.clone());
        Ok(pb::SegmentUpdated { allocated, other_shards, disks, shortage, positions })
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn open_segment(&self, request: pb::OpenSegment) -> Answer<pb::SegmentInfo> {
        let id = key(request.segment)?;
        let owner = Some(Owner { node: tame(&request.node), thread: request.thread });
        let command = stored::OpenSegment { volume: id.volume.0, index: id.index, owner };
        let epoch = Epoch(self.commit(Action::OpenSegment(command)).await?);
        self.describe_segment(id, epoch).await
    }

    /// Takes turns: when a disk returns or a node is repaired, most segments' owners ask at once.
    async fn describe_segment(&self, id: SegmentId, epoch: Epoch) -> Answer<pb::SegmentInfo> {
        let count = |segment: &stored::Segment| segment.held.len() + segment.log.len();
        self.take_turn(self.consensus.read(|state| state.blocks.segment(id).map_or(0, count)))
            .await;
        self.view(|view| view.segment_info(id, epoch))
    }

    pub(super) async fn get_segment(&self, request: pb::GetSegment) -> Answer<pb::SegmentInfo> {
        let id = key(request.segment)?;
        self.confirm().await?;
        self.describe_segment(id, Epoch(request.epoch)).await
    }

    pub(super) async fn update_segment(
        &self,
        request: pb::UpdateSegment,
    ) -> Answer<pb::SegmentUpdated> {
        let (id, epoch, serial) = (key(request.segment)?, Epoch(request.epoch), request.serial);
        let frees_space =
            !request.seal.is_empty() || !request.discard.is_empty() || request.checkpoint.is_some();
        let seal = |s: pb::Seal| Seal {
            chunk: s.chunk,
            length_bytes: s.length_bytes,
            whole_on: s.whole_on,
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
        let mut promised = Vec::new();
        if let Some(wish) = &request.allocate {
            if wish.minimum_bytes > CHUNK_MAX_BYTES
                || pb::ChunkPurpose::try_from(wish.purpose).is_err()
            {
                let message =
                    format!("a chunk needs a known purpose and at most {CHUNK_MAX_BYTES} bytes");
                return refuse(Code::Invalid, message);
            }
            let is_cold = wish.purpose() == pb::ChunkPurpose::Cold;
            if wish.code.is_some_and(|code| !is_cold || Scheme::of(code).is_none()) {
                return refuse(Code::Invalid, "only cold chunks are coded, and in a known code");
            }
            self.check_avoided(id, &wish.avoid).await?;
            self.view(|view| match view.allocate(id, wish) {
                Ok(allocation) => promised = view.promise(command.allocation.insert(allocation)),
                Err(Shortage::Space) if frees_space => command.set_shortage(Shortage::SpaceForNow),
                Err(shortage) => command.set_shortage(shortage),
            });
        }
        let promise = Undo(|| {
            let monitor = &mut self.soft.borrow_mut().monitor;
            promised.iter().for_each(|&(disk, bytes)| monitor.redeem(disk, bytes));
        });
        self.commit(Action::UpdateSegment(command)).await?;
        drop(promise);
        self.view(|view| view.updated(id, epoch, serial))
    }

    pub(super) async fn place_copy(&self, request: pb::PlaceCopy) -> Answer<pb::DiskRoute> {
        let (id, chunk) = (key(request.segment)?, ChunkId(request.chunk));
        let nowhere = || {
            let message =
                format!("no disk in another failure domain can take a copy of chunk {chunk}");
            failure(Code::Unavailable, message)
        };
        self.confirm().await?;
        let disk = self.view(|view| {
            let record = view.state.unsealed_chunk(id, Epoch(request.epoch), chunk)?;
            view.soft.monitor.place_beside(view.state, record, &request.beside).ok_or_else(nowhere)
        })?;
        let (volume, index, epoch) = (id.volume.0, id.index, request.epoch);
        let command = stored::PlaceCopy { volume, index, epoch, chunk: chunk.0, disk: disk.0 };
        self.commit(Action::PlaceCopy(command)).await?;
        self.view(|view| view.soft.monitor.route(view.state, disk)).ok_or_else(nowhere)
    }

    pub(super) async fn locate(&self, request: pb::Locate) -> Answer<pb::SegmentRoute> {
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
                    self.examine(&node, complaint).await;
                }
                self.fail_over(&node).await?;
                if node == request.cut_off {
                    self.escape(id, &node, &request.unreached_disks).await?;
                }
            }
        }
        self.view(|view| view.state.blocks.volume(id.volume).map(|_| view.state.segment_route(id)))
    }

    async fn activate(&self, id: SegmentId) -> Answer<()> {
        let nobody = || failure(Code::Unavailable, "no blockserver is up; start one");
        let entry = (id, self.view(|view| view.rescuers().choose(id.volume)).ok_or_else(nobody)?);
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
    pub(super) async fn fail_over(&self, node: &str) -> Answer<()> {
        let is_dead = |view: &mut View| !view.soft.liveness.is_up(node, Role::Blockserver);
        let began = self.consensus.now();
        while self.view(|view| is_dead(view) && view.soft.evacuating.contains(node)) {
            if self.consensus.now() > began + self.settings.blockserver_dead_after {
                return refuse(
                    Code::Unavailable,
                    format!("the segments of {node} are still being moved"),
                );
            }
            self.consensus.sleep(POLL).await;
        }
        let moves = self.view(|view| {
            if is_dead(view) {
                view.moves_from(node, view.rescuers(), usize::MAX)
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
