//! A mounted disk, and the operations on it other than reads.

use std::cell::RefMut;
use std::ops::RangeBounds;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, atomic::Ordering::Relaxed};

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, ClusterId, DiskId, Epoch};
use cairn_reactor::{Buf, Task, disk::Disk, spawn};

use crate::chunk::{Chunk, Tail};
use crate::error::Result;
use crate::state::{Shared, State};
use crate::write_ahead::{packed, ring::AREA};
use crate::{
    ALIGNMENT_MAX_BYTES, ChunkInfo, ChunkState, DiskStatus, Error, MountError, Options, background,
    commit, growth, mount, prealloc,
};

/// A mounted disk. Dropping it is no different from a crash.
///
/// An `async` change is durable when it returns. Other changes are durable after the next
/// [`Self::sync`], and soon in any case.
pub struct Ussfs {
    pub(crate) shared: Rc<Shared>,
    _tasks: Vec<Task<()>>,
}

/// An append in flight, for [`Ussfs::durable`]. A disk's appends end in the order they began.
#[derive(Clone, Copy, Debug)]
#[must_use = "an append is not known to be durable until `Ussfs::durable` returns"]
pub struct AppendHandle {
    serial: u64,
    chunk: ChunkId,
    instance: u64,
    end_bytes: u32,
}

impl Ussfs {
    /// Mounts one of the cluster's disks, adopts one that belongs to no cluster, or formats a blank
    /// one. Any other is left untouched. A disk that has grown gets its new space.
    pub async fn mount(
        path: &Path,
        cluster: ClusterId,
        options: Options,
    ) -> Result<Self, MountError> {
        let disk = Disk::open_when_free(path).await?;
        let prepared = mount::prepare(disk, cluster, options).await;
        let (shared, journal) =
            prepared.map_err(|failure| MountError::Failed { path: path.into(), failure })?;
        let shared = Rc::new(shared);
        let mut tasks = vec![
            spawn(commit::run(shared.clone(), journal)).abort_on_drop(),
            spawn(background::record_lengths(shared.clone())).abort_on_drop(),
            spawn(background::discard_free_space(shared.clone())).abort_on_drop(),
        ];
        if shared.options.sparse && !shared.disk.bypasses_kernel() {
            tasks.push(spawn(prealloc::run(shared.clone())).abort_on_drop());
        }
        if let Some(lost) = shared.disk.lost() {
            let shared = shared.clone();
            tasks.push(spawn(async move { shared.retire(lost.await) }).abort_on_drop());
        }
        Ok(Self { shared, _tasks: tasks })
    }

    /// A read-only instance, without background tasks.
    pub(crate) fn read_only(shared: Shared) -> Self {
        Self { shared: Rc::new(shared), _tasks: Vec::new() }
    }

    pub fn id(&self) -> DiskId {
        self.shared.superblock.disk
    }

    /// The space for chunks.
    pub fn capacity_bytes(&self) -> u64 {
        self.shared.layout().extents_bytes(self.shared.layout().extents)
    }

    pub fn extent_bytes(&self) -> u32 {
        self.shared.layout().extent_bytes
    }

    /// The disk's write alignment: its physical block, of which every write is a multiple.
    pub fn alignment_bytes(&self) -> u32 {
        self.shared.disk.physical_block_bytes()
    }

    pub fn status(&self) -> &Arc<DiskStatus> {
        &self.shared.status
    }

    /// Returns once the disk has grown so that mounting it again would add space, with the most
    /// bytes that the mount would copy. A disk that shrinks below its layout's end is retired.
    pub async fn until_grown(&self) -> u64 {
        growth::until_grown(&self.shared).await
    }

    pub fn info(&self, id: ChunkId) -> Result<ChunkInfo> {
        Ok(self.state()?.chunk(id)?.info)
    }

    /// Whether a chunk was created since the mount, so that its length is known without the
    /// journal.
    pub fn created_since_mount(&self, id: ChunkId) -> bool {
        self.shared.state.borrow().table.chunks.get(&id).is_some_and(|chunk| chunk.tail.is_some())
    }

    /// Lists the chunks. Like the next two methods, this leaves out reserved chunks.
    pub fn list(&self) -> Vec<(ChunkId, ChunkInfo)> {
        self.list_range(..ChunkId::FIRST_RESERVED)
    }

    pub fn chunk_count(&self) -> usize {
        let chunks = &self.shared.state.borrow().table.chunks;
        chunks.len() - chunks.range(ChunkId::FIRST_RESERVED..).count()
    }

    /// The greatest chunk below `id`, or of all if that is [`ChunkId::NONE`].
    pub fn chunk_before(&self, id: ChunkId) -> Option<ChunkId> {
        let end = if id == ChunkId::NONE { ChunkId::FIRST_RESERVED } else { id };
        self.shared.state.borrow().table.chunks.range(..end).next_back().map(|(&id, _)| id)
    }

    pub fn list_reserved(&self) -> Vec<(ChunkId, ChunkInfo)> {
        self.list_range(ChunkId::FIRST_RESERVED..AREA)
    }

    /// Sets `bytes` of the disk aside for reserved chunks. The setting is not stored.
    pub fn set_reserved_space(&self, bytes: u64) {
        let reserved_bytes = &mut self.shared.state.borrow_mut().reserved_bytes;
        if std::mem::replace(reserved_bytes, bytes) != bytes {
            self.shared.reserved_changed.notify_one();
        }
    }

    /// Gives the disk a write-ahead area of up to `wanted_bytes`, which it keeps. This does nothing
    /// if it has one, if it is a sparse file, or if so small an area would be of no use. Release
    /// 0.1.0 refuses a disk that has one.
    pub async fn add_write_ahead_area(&self, wanted_bytes: u64) -> Result<()> {
        packed::add_area(&self.shared, wanted_bytes).await
    }

    fn list_range(&self, range: impl RangeBounds<ChunkId>) -> Vec<(ChunkId, ChunkInfo)> {
        let state = self.shared.state.borrow();
        state.table.chunks.range(range).map(|(&id, chunk)| (id, chunk.info)).collect()
    }

    /// Creates an empty chunk that takes appends under `epoch`. An identical repeat succeeds.
    pub async fn create(
        &self,
        id: ChunkId,
        epoch: Epoch,
        capacity_bytes: u32,
        alignment_bytes: u32,
    ) -> Result<()> {
        self.create_as(id, ChunkInfo::new(ChunkState::Open, epoch, capacity_bytes, alignment_bytes))
            .await
    }

    /// As [`Self::create`], but the appends go through the write-ahead area if the disk has one.
    /// The write alignment may then be less than the disk's.
    pub async fn create_packed(
        &self,
        id: ChunkId,
        epoch: Epoch,
        capacity_bytes: u32,
        alignment_bytes: u32,
    ) -> Result<()> {
        let packed = match &self.state()?.ring {
            Some(ring) if ring.has_deleted(id) => return Err(Error::Closed),
            ring => ring.is_some(),
        };
        let new = ChunkInfo::new(ChunkState::Open, epoch, capacity_bytes, alignment_bytes);
        self.create_as(id, ChunkInfo { packed, ..new }).await
    }

    async fn create_as(&self, id: ChunkId, new: ChunkInfo) -> Result<()> {
        let ChunkInfo { epoch, capacity_bytes, alignment_bytes, .. } = new;
        if alignment_bytes < self.alignment_bytes() && !new.packed
            || !(1..=CHUNK_MAX_BYTES).contains(&capacity_bytes)
        {
            return Err(Error::Invalid);
        }
        if id.is_reserved() {
            self.shared.raise_version().await?;
        }
        match self.info(id) {
            Err(_) => self.insert(id, new)?,
            Ok(info) if epoch < info.epoch => return Err(Error::StaleEpoch(info.epoch)),
            Ok(info) if info.state != ChunkState::Open => return Err(Error::Closed),
            Ok(info) => {
                let made = (info.epoch, info.capacity_bytes, info.alignment_bytes);
                if made != (epoch, capacity_bytes, alignment_bytes) {
                    return Err(Error::Invalid);
                }
            }
        }
        self.sync().await
    }

    /// Makes a chunk to be filled by [`Self::patch`].
    pub fn create_partial(&self, id: ChunkId, alignment_bytes: u32) -> Result<()> {
        let new =
            ChunkInfo::new(ChunkState::Partial, Epoch::NONE, CHUNK_MAX_BYTES, alignment_bytes);
        self.insert(id, new)
    }

    fn insert(&self, id: ChunkId, info: ChunkInfo) -> Result<()> {
        let mut state = self.state()?;
        if [ChunkId::NONE, AREA].contains(&id)
            || state.table.chunks.contains_key(&id)
            || !info.alignment_bytes.is_power_of_two()
            || !(512..=ALIGNMENT_MAX_BYTES).contains(&info.alignment_bytes)
        {
            return Err(Error::Invalid);
        }
        if state.table.chunks.len() >= self.shared.layout().max_chunks as usize {
            return Err(Error::NoSpace);
        }
        let mut chunk = Chunk::new(ChunkInfo { instance: state.serial + 1, ..info });
        chunk.tail = (info.state == ChunkState::Open).then(Tail::default);
        state.table.chunks.insert(id, chunk);
        self.shared.journal(&mut state, id);
        Ok(())
    }

    /// Begins writing `data` at the chunk's end. An append that lies wholly within what the chunk
    /// already has is taken as a retry, and not written again.
    pub fn append(
        &self,
        id: ChunkId,
        epoch: Epoch,
        offset_bytes: u32,
        data: &Buf,
    ) -> Result<AppendHandle> {
        let state = &mut *self.state()?;
        let chunk = state.chunk(id)?;
        let info = chunk.info;
        if epoch < info.epoch {
            return Err(Error::StaleEpoch(info.epoch));
        }
        let tail = chunk.tail.as_ref().filter(|tail| !tail.closed && epoch == info.epoch);
        let tail_bytes = tail.ok_or(Error::Closed)?.end_bytes;
        let end_bytes = checked_end(offset_bytes, data, info.alignment_bytes, info.capacity_bytes)?;
        if end_bytes > tail_bytes {
            if offset_bytes != tail_bytes {
                return Err(Error::OutOfOrder);
            }
            if info.exact {
                chunk.info.exact = false;
                self.shared.journal(state, id);
            }
            if (info.exact || info.packed) && state.active.insert(id) {
                self.shared.activated.notify_one();
            }
            if end_bytes > info.allocated_bytes {
                self.shared.grow(state, id, end_bytes, true)?;
            }
            if info.packed {
                packed::append(&self.shared, state, id, offset_bytes, data);
            } else {
                self.shared.write(state, id, offset_bytes, &self.shared.aligned(data), true);
            }
            let tail = Tail { end_bytes, serial: state.serial, ..Tail::default() };
            state.chunk(id)?.tail = Some(tail);
        }
        Ok(AppendHandle { serial: state.serial, chunk: id, instance: info.instance, end_bytes })
    }

    /// Waits until an append, and every one before it in its chunk, is durable.
    pub async fn durable(&self, handle: AppendHandle) -> Result<()> {
        self.shared.wait_durable(handle.serial).await?;
        let mut state = self.state()?;
        let chunk = state.same_chunk(handle.chunk, handle.instance)?;
        match (chunk.info.length_bytes >= handle.end_bytes, chunk.refused_writes) {
            (true, _) => Ok(()),
            (false, 0) => Err(Error::Closed),
            (false, _) => Err(Error::NoSpace),
        }
    }

    /// Closes the chunk to appends, waits for those in flight, and records `epoch` unless stale.
    pub async fn fence(&self, id: ChunkId, epoch: Epoch) -> Result<ChunkInfo> {
        let (instance, last_append) = self.update(id, |chunk| {
            if epoch < chunk.info.epoch {
                return Err(Error::StaleEpoch(chunk.info.epoch));
            }
            chunk.close();
            chunk.info.epoch = epoch;
            Ok((chunk.info.instance, chunk.tail.as_ref().map_or(0, |tail| tail.serial)))
        })?;
        self.shared.wait_durable(last_append).await?;
        packed::unpack(&self.shared, id, instance).await?;
        let info = self.update(id, |chunk| {
            chunk.info.exact |= chunk.tail.is_some();
            Ok(chunk.info)
        })?;
        self.sync().await.map(|()| info)
    }

    /// Gives a chunk space up to `length_bytes`, in as few runs as it can. A chunk that was
    /// sealed shorter becomes partial.
    pub fn reserve(&self, id: ChunkId, length_bytes: u32) -> Result<()> {
        let mut state = self.state()?;
        let info = &mut state.chunk(id)?.info;
        if length_bytes > info.capacity_bytes {
            return Err(Error::Invalid);
        }
        if info.state == ChunkState::Sealed && length_bytes > info.length_bytes {
            info.state = ChunkState::Partial;
            self.shared.journal(&mut state, id);
        }
        self.shared.grow(&mut state, id, length_bytes, false)
    }

    /// Writes whole device blocks anywhere in the space of a chunk that takes no appends.
    pub async fn patch(&self, id: ChunkId, offset_bytes: u32, data: &Buf) -> Result<()> {
        let (instance, refused_writes) = {
            let mut state = self.state()?;
            let chunk = state.chunk(id)?;
            let (block_bytes, limit_bytes) = (self.alignment_bytes(), chunk.info.allocated_bytes);
            let end_bytes = checked_end(offset_bytes, data, block_bytes, limit_bytes)?;
            if chunk.info.packed || chunk.tail.as_ref().is_some_and(|tail| !tail.closed) {
                return Err(Error::Invalid);
            }
            let before = (chunk.info.instance, chunk.refused_writes);
            state.read_errors.rewritten(id, &(offset_bytes..end_bytes));
            self.shared.write(&mut state, id, offset_bytes, &self.shared.aligned(data), false);
            before
        };
        self.sync().await?;
        let refused = self.state()?.same_chunk(id, instance)?.refused_writes > refused_writes;
        if refused { Err(Error::NoSpace) } else { Ok(()) }
    }

    /// Records that a fenced, unsealed chunk is durable and intact up to `length_bytes` at least.
    pub async fn extend(&self, id: ChunkId, length_bytes: u32) -> Result<()> {
        self.update(id, |Chunk { info, .. }| {
            if info.state == ChunkState::Sealed || length_bytes > info.allocated_bytes {
                return Err(Error::Invalid);
            }
            info.length_bytes = info.length_bytes.max(length_bytes);
            Ok(())
        })?;
        self.sync().await
    }

    /// Cuts a chunk to `length_bytes`, which the caller knows it to hold, and frees the rest.
    pub async fn seal(&self, id: ChunkId, length_bytes: u32) -> Result<()> {
        let instance = self.update(id, |chunk| {
            chunk.close();
            Ok(chunk.info.instance)
        })?;
        // The record must not reach the disk before the data that it declares durable.
        self.sync().await?;
        packed::unpack(&self.shared, id, instance).await?;
        {
            let mut state = self.state()?;
            let chunk = state.same_chunk(id, instance)?;
            if length_bytes > chunk.info.allocated_bytes {
                return Err(Error::Invalid);
            }
            let kept = length_bytes.div_ceil(self.extent_bytes());
            let freed = chunk.cut(kept);
            chunk.info = ChunkInfo {
                state: ChunkState::Sealed,
                length_bytes,
                exact: true,
                may_lack_appends: false,
                allocated_bytes: kept * self.extent_bytes(),
                ..chunk.info
            };
            self.shared.journal(&mut state, id);
            state.free(id, freed);
        }
        self.sync().await
    }

    /// Records what a check or a repair found.
    pub fn set_health(&self, id: ChunkId, damaged: bool, lost_blocks: u32) -> Result<()> {
        self.update(id, |Chunk { info, .. }| {
            (info.damaged, info.lost_blocks) = (damaged, lost_blocks);
            Ok(())
        })
    }

    /// Deletes a chunk if it exists.
    pub fn delete(&self, id: ChunkId) -> Result<()> {
        let mut state = self.state()?;
        if let Some(chunk) = state.table.chunks.remove(&id) {
            if let Some(ring) = &mut state.ring {
                ring.note_deleted(id, chunk.pending.last_position);
            }
            state.records.delete(id);
            self.shared.enqueue(&mut state);
            state.free(id, chunk.runs);
        }
        Ok(())
    }

    /// The position of the background scrub, kept across restarts.
    pub fn scrub_cursor(&self) -> ChunkId {
        self.shared.state.borrow().table.scrub_cursor
    }

    pub fn set_scrub_cursor(&self, id: ChunkId) -> Result<()> {
        let mut state = self.state()?;
        state.table.scrub_cursor = id;
        state.records.scrub_cursor(id);
        self.shared.enqueue(&mut state);
        Ok(())
    }

    /// Makes release 0.1.0 refuse the disk. Call it before storing what that release cannot read.
    pub async fn raise_version(&self) -> Result<()> {
        self.shared.raise_version().await
    }

    /// Records `revision` after every change so far, unless the disk has a later one. From the
    /// first call on, release 0.1.0 refuses the disk.
    pub async fn set_revision(&self, revision: u64) -> Result<()> {
        self.shared.raise_version().await?;
        {
            let state = &mut *self.state()?;
            if revision <= state.table.revision {
                return Ok(());
            }
            state.table.revision = revision;
            state.records.revision(revision, state.table.scrub_cursor);
            self.shared.enqueue(state);
            self.shared.status.changed.store(false, Relaxed);
        }
        self.sync().await?;
        self.shared.status.revision.fetch_max(revision, Relaxed);
        Ok(())
    }

    /// Rewrites both copies of the metadata from memory, so that latent damage to one copy is gone
    /// before the other is damaged too. For the same reason, it starts to write back every packed
    /// chunk.
    pub async fn refresh_metadata(&self) -> Result<()> {
        {
            let mut state = self.state()?;
            state.compaction_due = true;
            self.shared.enqueue(&mut state);
            if let Some(ring) = &mut state.ring {
                ring.due.extend(ring.needed.iter().map(|&(_, id)| id));
            }
        }
        self.shared.write_superblocks(*self.shared.version.lock().await).await;
        self.sync().await
    }

    /// Waits until every change so far is durable.
    pub async fn sync(&self) -> Result<()> {
        let serial = self.shared.state.borrow().serial;
        self.shared.wait_durable(serial).await
    }

    /// Changes a chunk, and journals its attributes if they differ afterwards.
    fn update<T>(&self, id: ChunkId, change: impl FnOnce(&mut Chunk) -> Result<T>) -> Result<T> {
        let state = &mut *self.state()?;
        let chunk = state.chunk(id)?;
        let (before, result) = (chunk.info, change(chunk));
        if chunk.info != before {
            self.shared.journal(state, id);
        }
        result
    }

    fn state(&self) -> Result<RefMut<'_, State>> {
        self.shared.require_working().map(|()| self.shared.state.borrow_mut())
    }
}

/// Where a write ends, if it is of whole blocks and within the limit.
fn checked_end(offset_bytes: u32, data: &[u8], block_bytes: u32, limit_bytes: u32) -> Result<u32> {
    let end_bytes = u32::try_from(data.len()).ok().and_then(|len| offset_bytes.checked_add(len));
    end_bytes
        .filter(|&end| end > offset_bytes && end <= limit_bytes && end.is_multiple_of(block_bytes))
        .filter(|_| offset_bytes.is_multiple_of(block_bytes))
        .ok_or(Error::Invalid)
}
