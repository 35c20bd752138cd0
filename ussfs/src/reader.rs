//! Reading a mounted disk from other threads than its own, without a lock.
//!
//! A reader keeps copies of the chunks' extent maps. The disk's thread never waits for a reader: it
//! revokes a chunk's maps before it frees an extent, and a reader checks its map again after the
//! device has answered. So a read that may have met reused space is dropped.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cairn_protocol::ChunkId;
use cairn_reactor::BufList;
use cairn_reactor::disk::{Disk, OpenError, SharedDisk};

use crate::chunk::pieces;
use crate::extents::Run;
use crate::superblock::DiskLayout;
use crate::{ChunkState, DiskStatus, Ussfs};

/// How many maps are checked for revocation with each one that is added. At more than one, those
/// of deleted chunks cannot pile up.
const SWEEP_STEPS: usize = 4;

/// Where the durable part of a chunk lay when the map was made.
pub struct ChunkMap {
    chunk: ChunkId,
    runs: Box<[Run]>,
    readable_bytes: u32,
    is_revoked: Arc<AtomicBool>,
}

impl ChunkMap {
    /// A map for this mount's readers. A chunk that is partial or has bad blocks gets none.
    pub fn of(fs: &Ussfs, id: ChunkId) -> Option<Self> {
        let mut state = fs.shared.state.borrow_mut();
        let chunk = state.chunk(id).ok()?;
        let info = chunk.info;
        let is_sound = info.state != ChunkState::Partial && !info.damaged && info.lost_blocks == 0;
        is_sound.then(|| Self {
            chunk: id,
            runs: chunk.runs.as_slice().into(),
            readable_bytes: chunk.readable_in_place_bytes().min(info.allocated_bytes),
            is_revoked: chunk.maps.get_or_insert_default().is_revoked.clone(),
        })
    }

    fn is_revoked(&self) -> bool {
        self.is_revoked.load(SeqCst)
    }
}

/// What another thread needs to make a [`DiskReader`].
pub struct ReaderHandle {
    disk: SharedDisk,
    layout: DiskLayout,
    status: Arc<DiskStatus>,
    has_succeeded: Arc<AtomicBool>,
}

/// One thread's read access to a disk that another has mounted. The disk cannot be mounted again
/// until this is dropped.
pub struct DiskReader {
    disk: Disk,
    layout: DiskLayout,
    status: Arc<DiskStatus>,
    has_succeeded: Arc<AtomicBool>,
    maps: RefCell<BTreeMap<ChunkId, Rc<ChunkMap>>>,
    last_swept: Cell<ChunkId>,
}

impl ReaderHandle {
    pub fn of(Ussfs { shared, .. }: &Ussfs) -> Self {
        Self {
            disk: shared.disk.share(),
            layout: *shared.layout(),
            status: shared.status.clone(),
            has_succeeded: shared.state.borrow().read_errors.succeeded_elsewhere.clone(),
        }
    }

    /// Call it on the thread that will read.
    pub fn open(self) -> Result<DiskReader, OpenError> {
        let Self { disk, layout, status, has_succeeded } = self;
        let (maps, last_swept) = Default::default();
        Ok(DiskReader { disk: disk.open()?, layout, status, has_succeeded, maps, last_swept })
    }
}

impl DiskReader {
    /// Keeps a map from the same mount, in place of the chunk's earlier one.
    pub fn insert(&self, map: ChunkMap) {
        let mut maps = self.maps.borrow_mut();
        maps.insert(map.chunk, Rc::new(map));
        for _ in 0..SWEEP_STEPS {
            let next = maps.range((Excluded(self.last_swept.get()), Unbounded)).next();
            let Some((&chunk, map)) = next.or(maps.first_key_value()) else { return };
            if map.is_revoked() {
                maps.remove(&chunk);
            }
            self.last_swept.set(chunk);
        }
    }

    /// What [`Ussfs::read`] would return, if a valid map covers the range and the device reads it.
    /// Otherwise only the disk's own thread can tell, and it alone counts errors.
    pub async fn read(&self, id: ChunkId, offset_bytes: u32, length_bytes: u32) -> Option<BufList> {
        let map = self.maps.borrow().get(&id)?.clone();
        let is_valid = || !map.is_revoked() && self.status.failure().is_none();
        let end_bytes = offset_bytes.checked_add(length_bytes)?;
        if end_bytes > map.readable_bytes || !is_valid() {
            return None;
        }
        let sector_bytes = self.disk.logical_block_bytes() as usize;
        let ops: Vec<_> = pieces(&map.runs, self.layout.extent_bytes, offset_bytes, end_bytes)
            .map(|(at, length)| {
                let skip = usize::try_from(at % sector_bytes as u64).expect("below a sector");
                let at = self.layout.data_start_bytes + at - skip as u64;
                let op = self.disk.read_at(at, (skip + length).next_multiple_of(sector_bytes));
                (op, skip..skip + length)
            })
            .collect();
        let mut bytes = BufList::new();
        for (op, range) in ops {
            let Ok(piece) = op.await else {
                self.maps.borrow_mut().remove(&id);
                return None;
            };
            bytes.push(piece.slice(range));
        }
        if !bytes.is_empty() && !self.has_succeeded.load(Relaxed) {
            self.has_succeeded.store(true, Relaxed);
        }
        is_valid().then_some(bytes)
    }

    #[cfg(test)]
    pub(crate) fn map_count(&self) -> usize {
        self.maps.borrow().len()
    }
}
