//! The ways of keeping chunks that are compared.

use std::{
    cell::Cell,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Result;
use cairn_protocol::{ChunkId, Epoch};
use cairn_reactor::{Buf, disk::Disk};
use cairn_ussfs::Ussfs;
use rustix::fs::{FallocateFlags, fallocate};

const EPOCH: Epoch = Epoch(1);

/// A way to store chunks, as the benchmark uses it.
pub trait Store {
    type Chunk;

    async fn create(&self, capacity_bytes: u32) -> Result<Self::Chunk>;
    /// Returns once the data is durable.
    async fn append(&self, chunk: &Self::Chunk, at: u32, data: &Buf) -> Result<()>;
    async fn read(&self, chunk: &Self::Chunk, at: u32, len: u32) -> Result<Buf>;
    fn delete(&self, chunk: Self::Chunk) -> Result<()>;
}

/// Chunks on USSFS.
pub struct UssfsChunks {
    pub fs: Ussfs,
    pub created: Cell<u64>,
}

impl Store for UssfsChunks {
    type Chunk = ChunkId;

    async fn create(&self, capacity_bytes: u32) -> Result<ChunkId> {
        let id = ChunkId(self.created.replace(self.created.get() + 1) + 1);
        self.fs.create(id, EPOCH, capacity_bytes, self.fs.alignment_bytes()).await?;
        Ok(id)
    }

    async fn append(&self, chunk: &ChunkId, at: u32, data: &Buf) -> Result<()> {
        Ok(self.fs.durable(self.fs.append(*chunk, EPOCH, at, data)?).await?)
    }

    async fn read(&self, chunk: &ChunkId, at: u32, len: u32) -> Result<Buf> {
        Ok(self.fs.read(*chunk, at, len).await?.into_contiguous())
    }

    fn delete(&self, chunk: ChunkId) -> Result<()> {
        Ok(self.fs.delete(chunk)?)
    }
}

/// A file for each chunk, on the same reactor: direct I/O, and one write-through request for each
/// append. Files are preallocated, so that an append does not extend them.
pub struct DirectFiles<'a> {
    pub directory: &'a Path,
    pub created: Cell<u64>,
}

impl Store for DirectFiles<'_> {
    type Chunk = (Disk, PathBuf);

    async fn create(&self, capacity_bytes: u32) -> Result<Self::Chunk> {
        let path = self.directory.join(self.created.replace(self.created.get() + 1).to_string());
        fallocate(File::create_new(&path)?, FallocateFlags::empty(), 0, capacity_bytes.into())?;
        Ok((Disk::open(&path)?, path))
    }

    async fn append(&self, (file, _): &Self::Chunk, at: u32, data: &Buf) -> Result<()> {
        Ok(file.write_durable_at(at.into(), data.clone()).await?)
    }

    async fn read(&self, (file, _): &Self::Chunk, at: u32, len: u32) -> Result<Buf> {
        Ok(file.read_at(at.into(), len as usize).await?)
    }

    fn delete(&self, (_, path): Self::Chunk) -> Result<()> {
        Ok(fs::remove_file(path)?)
    }
}

/// A file for each chunk in the usual way, on a thread of its own: `write`, then `fdatasync`.
pub struct PlainFile {
    path: PathBuf,
    file: File,
    length_bytes: usize,
}

impl PlainFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::create_new(&path)?, path, length_bytes: 0 })
    }

    /// Replaces a full file with an empty one.
    pub fn append(&mut self, data: &[u8], capacity_bytes: u32) -> Result<()> {
        if self.length_bytes + data.len() > capacity_bytes as usize {
            fs::remove_file(&self.path)?;
            *self = Self::create(self.path.clone())?;
        }
        self.file.write_all(data)?;
        self.length_bytes += data.len();
        Ok(self.file.sync_data()?)
    }
}
