//! Reads and damages a ChunkServer's disk directly, bypassing the daemon.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use cairn_protocol::unit::UNIT_ALIGN;
use rustix::fs::{SeekFrom, seek};

use super::{MIB, run, to_usize, tool};

/// Blocks are stored verbatim at multiples of this, and this many bytes identify a random block.
const MARK_BYTES: usize = UNIT_ALIGN as usize;

/// A file that serves as a disk.
pub struct Disk(pub PathBuf);

impl Disk {
    pub fn create(path: PathBuf, size_bytes: u64) -> Self {
        File::create(&path).unwrap().set_len(size_bytes).unwrap();
        Self(path)
    }

    /// Makes it blank, like a new disk in the same bay.
    pub fn wipe(&self) {
        Self::create(self.0.clone(), self.0.metadata().unwrap().len());
    }

    /// Copies this disk's current contents to `other`.
    pub fn copy_to(&self, other: &Self) {
        run(tool("cp --sparse=always").arg(&self.0).arg(&other.0)).ok();
    }

    /// For each of these blocks of random data, where the disk has it.
    fn find(&self, blocks: &[&[u8]]) -> Vec<Vec<u64>> {
        let mark = |bytes: &[u8]| u128::from_le_bytes(bytes[..MARK_BYTES].try_into().unwrap());
        let mut marks: Vec<_> = blocks.iter().map(|block| mark(block)).zip(0..).collect();
        marks.sort_unstable();
        let mut places = vec![Vec::new(); blocks.len()];
        let (file, mut window, mut from) =
            (File::open(&self.0).unwrap(), vec![0; to_usize(MIB)], 0);
        while let Ok(start) = seek(&file, SeekFrom::Data(from)) {
            let length = file.read_at(&mut window, start).unwrap();
            for (nth, piece) in window[..length].chunks_exact(MARK_BYTES).enumerate() {
                if let Ok(found) = marks.binary_search_by_key(&mark(piece), |(mark, _)| *mark) {
                    let block: usize = marks[found].1;
                    places[block].push(start + (nth * MARK_BYTES) as u64);
                }
            }
            from = start + length as u64;
        }
        places
    }

    /// The offset of this block of random data on the disk.
    pub fn place_of(&self, block: &[u8]) -> u64 {
        *self.find(&[block])[0].first().expect("the disk has the block")
    }

    pub fn read(&self, at: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; to_usize(length)];
        File::open(&self.0).unwrap().read_exact_at(&mut bytes, at).unwrap();
        bytes
    }

    pub fn overwrite(&self, at: u64, bytes: &[u8]) {
        let file = File::options().write(true).open(&self.0).unwrap();
        file.write_all_at(bytes, at).and_then(|()| file.sync_all()).unwrap();
    }

    /// How many of these blocks the disk has, not counting those that [`Self::corrupt`] changed.
    pub fn count(&self, blocks: &[&[u8]]) -> usize {
        self.find(blocks).iter().filter(|places| !places.is_empty()).count()
    }

    /// Flips a bit in each of these blocks that the disk has, and skips the others.
    pub fn corrupt_all(&self, blocks: &[&[u8]]) {
        let found = blocks.iter().zip(self.find(blocks));
        let file = File::options().write(true).open(&self.0).unwrap();
        for (block, places) in found {
            places.iter().for_each(|&at| file.write_all_at(&[block[0] ^ 1], at).unwrap());
        }
        file.sync_all().unwrap();
    }

    /// Flips a bit in each of these blocks. The disk must have them all.
    pub fn corrupt(&self, blocks: &[&[u8]]) {
        let file = File::options().write(true).open(&self.0).unwrap();
        for (block, places) in blocks.iter().zip(self.find(blocks)) {
            assert!(!places.is_empty(), "{:?} lacks a block that it should have", self.0);
            places.iter().for_each(|&at| file.write_all_at(&[block[0] ^ 1], at).unwrap());
        }
        file.sync_all().unwrap();
    }
}

/// A block device over a file. It is detached once this is dropped and its last user has closed it.
pub struct LoopDevice(pub String);

impl LoopDevice {
    pub fn over(file: &Path, sector_bytes: u32) -> Self {
        let mut attach = tool(&format!("losetup --find --show --sector-size {sector_bytes}"));
        Self(run(attach.arg(file)).ok().trim().to_owned())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        tool("losetup --detach").arg(&self.0).status().ok();
    }
}
