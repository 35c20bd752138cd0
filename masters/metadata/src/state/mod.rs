//! The replicated state: its tables, its snapshot, and the questions that span several tables.
//!
//! A table keeps its own indexes and limits, and imports no table that imports it. A command is a
//! method of its table, or a function over the tables that it needs; [`apply`] dispatches them all.

mod apply;
mod cluster;
mod grants;
pub mod history;
pub mod level;
pub mod membership;
pub mod nodes;
pub mod receipts;
mod recovery;
pub mod service;
pub mod tables;
mod trust;

pub use apply::Outcome;
use std::{collections::BTreeSet, sync::Arc};

use cairn_protocol::{
    ChunkId, ClusterId, DiskId, Level, SegmentId, VolumeId,
    code::Redundancy,
    pb::{self, HistoryMark, request::Body},
};
use cairn_security::{CredentialId, Principal};

use self::{
    history::{RecentCommands, generation_of},
    nodes::NodeTable,
    receipts::Receipts,
    tables::Tables,
};
use crate::{
    FormatError, Permission,
    block_master::BlockTable,
    chunk_master::{Chunk, ChunkTable},
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Cluster, IMAGE, Image, Role, Service},
};

/// A point-in-time copy of the state. It is cheap to take, and later commands do not change it.
pub struct CapturedState {
    level: Level,
    head: Image,
    chunks: Vec<Arc<Chunk>>,
    tail: Image,
}

impl CapturedState {
    /// The bytes of [`State::snapshot`].
    pub fn encode(self) -> Vec<u8> {
        // Chunks are encoded one record at a time, so that they are never in memory twice.
        let chunks = self.chunks.into_iter().map(|chunk| vec![chunk.record.clone()]);
        let chunks = chunks.map(|chunks| Image { chunks, ..Image::default() });
        IMAGE.encode(self.level, [self.head].into_iter().chain(chunks).chain([self.tail]))
    }
}

/// The cluster's metadata.
#[derive(Debug, Default)]
pub struct State {
    pub(crate) cluster: Cluster,
    pub(crate) nodes: NodeTable,
    pub(crate) blocks: BlockTable,
    pub(crate) chunks: ChunkTable,
    pub(crate) service: Service,
    receipts: Receipts,
    pub(crate) recent: RecentCommands,
    /// The pieces received so far of a state that is to replace this one.
    staged: Vec<u8>,
}

impl State {
    /// [`ClusterId::NONE`] until the first leader has drawn one.
    pub fn cluster(&self) -> ClusterId {
        ClusterId(self.cluster.id)
    }

    /// Distinguishes these masters from those before a restore or a lossy metadata recovery.
    pub fn lineage(&self) -> u64 {
        self.cluster.lineage
    }

    pub fn level(&self) -> Level {
        self.cluster.level()
    }

    /// 0 below level 2.
    pub fn position(&self) -> u64 {
        self.cluster.position
    }

    pub fn mark(&self) -> HistoryMark {
        HistoryMark { position: self.cluster.position, digest: self.cluster.digest }
    }

    /// Whether this state has never had a volume, so that another cluster's state may replace it.
    pub fn is_blank(&self) -> bool {
        self.cluster.volumes_issued == 0 && self.cluster.lineage == 0 && !self.is_restored()
    }

    /// Whether this state is from a backup, and has yet to be checked against the archive.
    pub fn is_restored(&self) -> bool {
        self.cluster.restored_unix_s != 0
    }

    /// Whether the masters were restored from a backup, and the restore is not finished.
    pub fn is_restoring(&self) -> bool {
        self.cluster.is_restoring()
    }

    /// Refuses a process that cannot take part in a cluster of this level.
    pub fn admit_release(&self, release: &pb::Release) -> ApiResult<()> {
        let (level, levels) = (self.level(), release.levels());
        if levels.contains(level) {
            return Ok(());
        }
        let name = format!("release {}", sanitize(&release.version));
        self.cluster.require(levels.min, &name)?;
        let message = format!(
            "{name} supports {levels}, and this cluster has been upgraded to level {level}; run \
             the masters' release, {}",
            cairn_protocol::VERSION
        );
        refuse(Code::Obsolete, message)
    }

    pub fn is_revoked(&self, id: CredentialId) -> bool {
        self.cluster.revoked.binary_search_by(|known| known.id[..].cmp(&id.0)).is_ok()
    }

    pub fn trust(&self, question: pb::GetTrust) -> pb::Trust {
        trust::trust(&self.cluster, question)
    }

    /// Refuses a call that `caller` may not make.
    pub fn check_permission(&self, caller: &Principal, body: &Body) -> ApiResult<()> {
        if self.is_revoked(caller.id) {
            return refuse(Code::Denied, format!("{caller} has been revoked; issue a new one"));
        }
        Permission::of(body).check(caller, &self.blocks)
    }

    /// The last known address at which a gateway serves its metrics, or an empty string.
    pub fn gateway_metrics(&self, node: &str) -> &str {
        self.nodes.process(node, Role::Gateway).map_or("", |process| &process.metrics)
    }

    /// Whether the masters' last commands may be ones that a later leader discarded. An old
    /// directory or a survivor's Raft log can have such commands, and be as long as the archive.
    pub(crate) fn may_be_forked_from(&self, head: pb::HistoryMark) -> bool {
        generation_of(head.position) == generation_of(self.position())
            && (self.recent.is_forked_from(head, self.position())
                || self.is_restored() && head != self.mark())
    }

    pub(crate) fn tables(&mut self) -> Tables<'_> {
        let Self { cluster, nodes, blocks, chunks, service, .. } = self;
        Tables { cluster, nodes, blocks, chunks, service }
    }

    pub(crate) fn disk(&self, id: DiskId) -> Option<&stored::Disk> {
        self.chunks.disk_record(id)
    }

    /// How many replicas and segments a node has.
    pub(crate) fn load_of(&self, node: &str) -> (usize, usize) {
        let replicas = self.chunks.replicas_on(node);
        (replicas, self.blocks.owners().get(node).map_or(0, |owned| owned.segments.len()))
    }

    pub(crate) fn is_held(&self, segment: SegmentId) -> bool {
        self.is_restoring() && self.blocks.volume(segment.volume).is_ok_and(|volume| volume.held)
    }

    /// Whether the chunk's deletion was committed. A chunk that is merely unknown is not deleted.
    pub(crate) fn is_deleted(&self, chunk: ChunkId) -> bool {
        // Chunks of earlier incarnations count as deleted only once the restore is finished.
        let first = match &self.cluster.restore {
            None => 1,
            Some(restore) if restore.has_incarnation => self.cluster.identifier(1),
            Some(_) => return false,
        };
        let issued = first..=self.cluster.identifier(self.cluster.chunks_issued);
        issued.contains(&chunk.0)
            && self.chunks.get(chunk).is_none()
            && !self.cluster.is_in_skipped_range(chunk)
    }

    /// The volumes that need any of these chunks.
    pub(crate) fn volumes_of(&self, chunks: impl Iterator<Item = ChunkId>) -> BTreeSet<String> {
        let ids: BTreeSet<_> = chunks
            .flat_map(|chunk| {
                let referrers = self.chunks.referrers(chunk).iter();
                // The restore's status reports what a held volume lacks, with another remedy.
                let counts = move |&&id: &&_| self.blocks.needs(id, chunk) && !self.is_held(id);
                referrers.filter(counts).map(|id| id.volume)
            })
            .collect();
        ids.into_iter().filter_map(|id| self.blocks.volume_name(id)).collect()
    }

    /// The redundancies with which volumes' data is stored now.
    pub(crate) fn redundancies_in_use(&self) -> BTreeSet<Redundancy> {
        let mut all = BTreeSet::new();
        for volume in self.blocks.volumes() {
            let space = self.chunks.space_of(VolumeId(volume.id));
            all.extend(space.stored_as.keys());
            let log = Redundancy::Copies(volume.redundancy_type().copies());
            all.extend((space.raw_bytes > 0).then_some(log));
        }
        all
    }

    /// The whole state. Equal states give equal bytes.
    pub fn snapshot(&self) -> Vec<u8> {
        self.capture().encode()
    }

    pub fn capture(&self) -> CapturedState {
        let head = Image {
            cluster: Some(self.cluster.clone()),
            service: Some(self.service.clone()),
            nodes: self.nodes.values().cloned().collect(),
            disks: self.chunks.disks().map(|(_, disk)| disk.record.clone()).collect(),
            volumes: self.blocks.volumes().cloned().collect(),
            receipts: self.receipts.records(),
            staged: self.staged.clone(),
            ..Image::default()
        };
        let chunks = self.chunks.iter().map(|(_, chunk)| chunk.clone()).collect();
        let tail = Image {
            segments: self.blocks.segments().cloned().collect(),
            deleted_segments: self.blocks.deleted().cloned().collect(),
            pending_clones: self.blocks.pending_clones.values().cloned().collect(),
            ..Image::default()
        };
        CapturedState { level: self.level(), head, chunks, tail }
    }

    /// Decodes the bytes of [`Self::snapshot`].
    pub fn from_snapshot(snapshot: &[u8]) -> Result<Self, FormatError> {
        let image: Image = IMAGE.decode(snapshot)?;
        let mut state = Self { cluster: image.cluster.unwrap_or_default(), ..Self::default() };
        state.nodes = NodeTable::new(image.nodes);
        (state.recent, state.staged) = (RecentCommands::starting_at(state.mark()), image.staged);
        state.service = image.service.unwrap_or_default();
        image.receipts.into_iter().for_each(|receipt| state.receipts.keep(receipt));
        image.disks.into_iter().for_each(|disk| state.chunks.put_disk(disk));
        image.volumes.into_iter().for_each(|volume| state.blocks.insert_volume(volume));
        for chunk in image.chunks {
            if chunk.reserved_disks().any(|disk| state.chunks.disk(disk).is_none()) {
                return Err(IMAGE.damaged(format!("chunk {:x} names an unknown disk", chunk.id)));
            }
            state.chunks.insert(chunk);
        }
        let pending = image.pending_clones.iter().flat_map(|clone| &clone.segments);
        for segment in image.segments.iter().chain(&image.deleted_segments).chain(pending) {
            let id = segment.id();
            if segment.chunks().any(|chunk| state.chunks.get(chunk).is_none()) {
                return Err(IMAGE.damaged(format!("segment {id} names an unknown chunk")));
            }
            segment.chunks().for_each(|chunk| state.chunks.add_reference(chunk, id));
        }
        for segment in image.segments {
            let id = segment.id();
            if state.blocks.volume(id.volume).is_err() {
                return Err(IMAGE.damaged(format!("segment {id} names an unknown volume")));
            }
            state.blocks.insert_segment(segment);
        }
        state.blocks.add_deleted(image.deleted_segments);
        let pending = image.pending_clones.into_iter().map(|clone| (VolumeId(clone.id), clone));
        state.blocks.pending_clones = pending.collect();
        Ok(state)
    }
}
