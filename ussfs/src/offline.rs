//! Formatting a disk ahead of its use, and reading one without changing it.

use std::path::Path;

use cairn_protocol::ClusterId;
use cairn_reactor::BufMut;
use cairn_reactor::disk::{Disk, Geometry};

use crate::journal::Journal;
use crate::probe::BLANK_BYTES;
use crate::state::Shared;
use crate::superblock::DiskLayout;
use crate::write_ahead::replay;
use crate::writes::write_and_flush;
use crate::{MountError, MountFailure, Options, Ussfs, mount};

/// A disk that is open for exclusive use, but not mounted.
pub struct OfflineDisk<'a> {
    path: &'a Path,
    disk: Disk,
}

/// A disk's contents as a mount would find them. Nothing is written to it.
pub struct DiskContents {
    /// Read-only: it has no commit task.
    fs: Ussfs,
    /// `None` until a ChunkServer has mounted it.
    pub cluster: Option<ClusterId>,
    /// Superblocks and metadata pages of which one copy is bad. The next mount rewrites them.
    pub bad_copies: u32,
}

impl<'a> OfflineDisk<'a> {
    pub fn open(path: &'a Path) -> Result<Self, MountError> {
        Ok(Self { path, disk: Disk::open(path)? })
    }

    /// As [`Disk::open_when_free`].
    pub async fn open_when_free(path: &'a Path) -> Result<Self, MountError> {
        Ok(Self { path, disk: Disk::open_when_free(path).await? })
    }

    pub fn geometry(&self) -> Geometry {
        self.disk.geometry()
    }

    fn failed(&self, failure: MountFailure) -> MountError {
        MountError::Failed { path: self.path.into(), failure }
    }

    /// `None` if the disk is blank.
    pub async fn read(&self) -> Result<Option<DiskContents>, MountError> {
        read(&self.disk).await.map_err(|failure| self.failed(failure))
    }

    /// Destroys whatever the disk holds and makes an empty USSFS, unless the disk's geometry is
    /// unsuitable. The disk will belong to the first cluster that mounts it.
    pub async fn format(&self, extent_bytes: u32) -> Result<(), MountError> {
        format(&self.disk, extent_bytes).await.map_err(|failure| self.failed(failure))
    }
}

async fn format(disk: &Disk, extent_bytes: u32) -> Result<(), MountFailure> {
    DiskLayout::plan(disk.size_bytes(), disk.physical_block_bytes(), extent_bytes)?;
    let zeros = BufMut::zeroed(BLANK_BYTES).freeze();
    let ends = [0, disk.size_bytes() - BLANK_BYTES as u64].map(|at| (at, zeros.clone()));
    write_and_flush(disk, &ends).await?;
    let options = Options { extent_bytes, sparse: true, ..Options::default() };
    mount::prepare(disk.clone(), ClusterId::NONE, options).await.map(drop)
}

async fn read(disk: &Disk) -> Result<Option<DiskContents>, MountFailure> {
    let Some(superblock) = mount::read_superblock(disk).await? else { return Ok(None) };
    mount::check_fit(disk, &superblock.layout)?;
    let (journal, mut table) = Journal::load(disk, &superblock).await?;
    let allocator = mount::free_space(&table, &superblock.layout)?;
    replay::load(disk, &superblock.layout, &mut table).await?;
    let stale = u32::try_from(superblock.stale_copies(disk).await.len()).expect("at most two");
    let shared = Shared::new(disk.clone(), superblock, Options::default(), table, allocator);
    Ok(Some(DiskContents {
        cluster: Some(superblock.cluster).filter(|&cluster| cluster != ClusterId::NONE),
        bad_copies: journal.bad_copies + stale,
        fs: Ussfs::read_only(shared),
    }))
}

impl DiskContents {
    /// Only for reading: a change would never become durable.
    pub fn fs(&self) -> &Ussfs {
        &self.fs
    }

    pub fn revision(&self) -> u64 {
        self.fs.status().revision()
    }
}
