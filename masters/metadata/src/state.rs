//! The replicated state, and the dispatch of commands to the tables that they change.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use cairn_protocol::{ChunkId, ClusterId, Epoch, INCARNATION_SHIFT, Level, SnapshotId, VolumeId};

use crate::{
    FormatError,
    block_master::BlockTable,
    chunk_master::{Chunk, ChunkTable},
    failure::{ApiResult, Code, refuse},
    history::RecentCommands,
    stored::{self, COMMAND, IMAGE, Image, command::Action},
};

/// How many tokens are remembered. A retry comes within seconds, long before its token is gone.
const RECEIPTS_MAX: usize = 8192;

/// The result of applying a command. Only the [`crate::Leader`] that proposed it can read it.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome(pub(crate) ApiResult<Issued>);

/// The identifier, epoch or generation that a command issued or concerned, or else 0.
pub(crate) type Issued = u64;

impl Default for Outcome {
    fn default() -> Self {
        Self(Ok(0))
    }
}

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
    pub(crate) cluster: stored::Cluster,
    pub(crate) nodes: BTreeMap<String, stored::Node>,
    pub(crate) service: stored::Service,
    pub(crate) chunks: ChunkTable,
    pub(crate) blocks: BlockTable,
    receipts: BTreeMap<u64, Issued>,
    tokens: VecDeque<u64>,
    pub(crate) recent: RecentCommands,
    /// The pieces received so far of a state that is to replace this one.
    pub(crate) staged: Vec<u8>,
    /// Changes whenever a node's or disk's record does. It is not stored.
    pub(crate) topology_stamp: u64,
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

    /// Applies a committed command. A stale command is refused in the outcome, and a command with a
    /// known token has the outcome of its first application.
    pub fn apply(&mut self, command: &[u8]) -> Result<Outcome, FormatError> {
        let stored::Command { token, action } = COMMAND.decode(command)?;
        let action = action.ok_or(FormatError::UnknownCommand)?;
        let result = match action {
            Action::Stage(piece) => self.stage(&piece).map(|()| 0),
            Action::Install(install) => match self.install() {
                Ok(()) => return self.apply(&install.then),
                Err(refusal) => Err(refusal),
            },
            action => {
                self.staged = Vec::new();
                let result = self.apply_once(token, action);
                self.advance(command);
                result
            }
        };
        Ok(Outcome(result))
    }

    fn apply_once(&mut self, token: u64, action: Action) -> ApiResult<Issued> {
        if let Some(issued) = self.receipt(token) {
            return Ok(issued);
        }
        let result = self.check_restore_rules(&action).and_then(|()| self.apply_action(action));
        self.begin_incarnation_if_due();
        if let Ok(issued) = result {
            self.keep_receipt(stored::Receipt { token, issued });
        }
        result
    }

    fn apply_action(&mut self, action: Action) -> ApiResult<Issued> {
        match action {
            Action::Barrier(_) | Action::Stage(_) | Action::Install(_) => {}
            Action::Bootstrap(_) if self.cluster.id != 0 => {}
            Action::Bootstrap(stored::Bootstrap { cluster, level }) => {
                (self.cluster.id, self.cluster.incarnation, self.cluster.level) =
                    (cluster, 1, level);
            }
            _ if self.cluster.id == 0 => {
                return refuse(Code::Unavailable, "the masters are still starting");
            }
            Action::RaiseLevel(c) => self.raise_level(c)?,
            Action::ChangeTrust(c) => self.change_trust(c)?,
            Action::Register(c) => self.register(c)?,
            Action::BindCredential(c) => self.bind_credential(c),
            Action::ServiceChange(c) => self.change_service(c)?,
            Action::SetDown(c) => self.set_down(c),
            Action::SetNodeMode(c) => self.set_node_mode(&c)?,
            Action::EndMaintenance(c) => self.end_maintenance(c.unix_s),
            Action::RemoveNode(c) => self.remove_node(&c)?,
            Action::SetDiskMode(c) => self.set_disk_mode(c)?,
            Action::RaiseRevisions(c) => self.chunks.raise_revisions(&c),
            Action::RemoveDisk(c) => self.remove_disk(c)?,
            Action::Relocate(c) => self.relocate(c),
            Action::BeginScrub(_) => {
                self.cluster.scrubs_begun += 1;
                return Ok(self.cluster.scrubs_begun);
            }
            Action::FinishScrub(result) if result.generation <= self.scrubs_finished() => {}
            Action::FinishScrub(result) => self.cluster.last_scrub = Some(result),
            Action::Assign(c) => self.assign(c),
            Action::OpenSegment(c) => return self.open_segment(&c).map(|epoch| epoch.0),
            Action::UpdateSegment(c) => self.update_segment(c)?,
            Action::PlaceCopy(c) => self.place_copy(c)?,
            Action::CreateVolume(c) => return self.create_volume(c).map(|id| id.0),
            Action::DeleteVolume(c) => self.delete_volume(&c)?,
            Action::ResizeVolume(c) => self.resize_volume(c)?,
            Action::Attach(c) => return self.attach(c).map(|epoch| epoch.0),
            Action::Detach(c) => self.detach(c)?,
            Action::HandOver(c) => self.hand_over(c)?,
            Action::UpdateUsers(c) => self.update_users(c),
            Action::SetVolume(c) => self.set_volume(c)?,
            Action::AcceptLoss(c) => self.accept_loss(c),
            Action::BeginSnapshot(c) => return self.begin_snapshot(c).map(|id| id.0),
            Action::FinishSnapshot(c) => self.finish_snapshot(&c)?,
            Action::DeleteSnapshot(c) => self.delete_snapshot(&c)?,
            Action::Rollback(c) => return self.rollback(&c).map(|id| id.0),
            Action::CloneVolume(c) => return self.clone_volume(c).map(|id| id.0),
            Action::PrepareClone(c) => self.prepare_clone(c)?,
            Action::AbandonClone(c) => self.abandon_clone(VolumeId(c.id)),
            Action::ReleaseDeleted(c) => self.release_deleted(c),
            Action::ConvertChunks(c) => self.continue_conversion(c),
            Action::ExpireTemporary(c) => self.expire_temporary(c)?,
            Action::AcceptRestored(c) => self.accept_restored(c)?,
            Action::FinishRestoration(_) => self.finish_restore()?,
            Action::SetArchiveDisks(c) => self.set_archive_disks(c),
            Action::BeginGeneration(c) => self.begin_generation(c)?,
        }
        Ok(0)
    }

    fn receipt(&self, token: u64) -> Option<Issued> {
        self.receipts.get(&token).copied()
    }

    /// Makes a command with this token do nothing, if it has not been applied yet.
    pub(crate) fn cancel_token(&mut self, token: u64) {
        if self.receipt(token).is_none() {
            self.keep_receipt(stored::Receipt { token, issued: 0 });
        }
    }

    fn keep_receipt(&mut self, receipt: stored::Receipt) {
        if receipt.token == 0 {
            return;
        }
        self.receipts.insert(receipt.token, receipt.issued);
        self.tokens.push_back(receipt.token);
        if self.tokens.len() > RECEIPTS_MAX
            && let Some(oldest) = self.tokens.pop_front()
        {
            self.receipts.remove(&oldest);
        }
    }

    pub(crate) fn scrubs_finished(&self) -> u64 {
        self.cluster.last_scrub.as_ref().map_or(0, |scrub| scrub.generation)
    }

    pub(crate) fn scrub_under_way(&self) -> Option<u64> {
        Some(self.cluster.scrubs_begun).filter(|&begun| begun > self.scrubs_finished())
    }

    pub(crate) fn identifier(&self, count: u64) -> u64 {
        u64::from(self.cluster.incarnation) << INCARNATION_SHIFT | count
    }

    pub(crate) fn issue_chunk(&mut self) -> ChunkId {
        self.cluster.chunks_issued += 1;
        ChunkId(self.identifier(self.cluster.chunks_issued))
    }

    pub(crate) fn issue_volume(&mut self) -> VolumeId {
        self.cluster.volumes_issued += 1;
        VolumeId(self.identifier(self.cluster.volumes_issued))
    }

    pub(crate) fn issue_snapshot(&mut self) -> SnapshotId {
        self.cluster.snapshots_issued += 1;
        SnapshotId(self.identifier(self.cluster.snapshots_issued))
    }

    pub(crate) fn issue_epoch(&mut self) -> Epoch {
        self.cluster.epochs_issued += 1;
        Epoch(self.identifier(self.cluster.epochs_issued))
    }

    /// The identifier that the next snapshot gets.
    pub(crate) fn snapshot_horizon(&self) -> SnapshotId {
        SnapshotId(self.identifier(self.cluster.snapshots_issued + 1))
    }

    /// Whether the chunk's deletion was committed. A chunk that is merely unknown is not deleted.
    pub(crate) fn is_deleted(&self, chunk: ChunkId) -> bool {
        // Chunks of earlier incarnations count as deleted only once the restore is finished.
        let first = match &self.cluster.restore {
            None => 1,
            Some(restore) if restore.has_incarnation => self.identifier(1),
            Some(_) => return false,
        };
        let issued = first..=self.identifier(self.cluster.chunks_issued);
        issued.contains(&chunk.0)
            && self.chunks.get(chunk).is_none()
            && !self.is_in_skipped_range(chunk)
    }

    /// The whole state. Equal states give equal bytes.
    pub fn snapshot(&self) -> Vec<u8> {
        self.capture().encode()
    }

    pub fn capture(&self) -> CapturedState {
        let receipt = |&token| stored::Receipt { token, issued: self.receipts[&token] };
        let head = Image {
            cluster: Some(self.cluster.clone()),
            service: Some(self.service.clone()),
            nodes: self.nodes.values().cloned().collect(),
            disks: self.chunks.disks().map(|(_, disk)| disk.record.clone()).collect(),
            volumes: self.blocks.volumes().cloned().collect(),
            receipts: self.tokens.iter().map(receipt).collect(),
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
        state.nodes = image.nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        (state.recent, state.staged) = (RecentCommands::starting_at(state.mark()), image.staged);
        state.service = image.service.unwrap_or_default();
        image.receipts.into_iter().for_each(|receipt| state.keep_receipt(receipt));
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
