//! Part of a file that the VMM shares, mapped into this process.

use std::{fs::File, io, os::unix::fs::MetadataExt};

use vm_memory::{
    FileOffset, MmapRegion, VolatileMemory, VolatileMemoryError, VolatileMemoryResult,
    VolatileSlice,
};

/// A mapping must start at a multiple of the file's page size, which may be a huge page's. This is
/// a multiple of every page size, and the excess costs only address space.
const ALIGNMENT_BYTES: u64 = 1 << 30;

/// A mapped range of a file. It need not be aligned to pages.
pub struct Mapping {
    pages: MmapRegion,
    start: usize,
    length_bytes: usize,
}

impl Mapping {
    pub fn new(file: File, offset_bytes: u64, length_bytes: u64) -> io::Result<Self> {
        let (metadata, end_bytes) = (file.metadata()?, offset_bytes.saturating_add(length_bytes));
        // Touching a page beyond the end would kill the process.
        if metadata.is_file() && metadata.len() < end_bytes {
            return Err(io::Error::other("a shared region is longer than its file"));
        }
        let base_bytes = offset_bytes - offset_bytes % ALIGNMENT_BYTES;
        // Part of a huge page cannot be unmapped, and hugetlbfs gives their size here.
        let mapped_bytes = (end_bytes - base_bytes).checked_next_multiple_of(metadata.blksize());
        let in_memory = |bytes: u64| usize::try_from(bytes).map_err(io::Error::other);
        let pages = MmapRegion::from_file(
            FileOffset::new(file, base_bytes),
            in_memory(mapped_bytes.unwrap_or(u64::MAX))?,
        );
        Ok(Self {
            pages: pages.map_err(io::Error::other)?,
            start: in_memory(offset_bytes - base_bytes)?,
            length_bytes: in_memory(length_bytes)?,
        })
    }
}

impl VolatileMemory for Mapping {
    type B = ();

    fn len(&self) -> usize {
        self.length_bytes
    }

    fn get_slice(&self, offset: usize, count: usize) -> VolatileMemoryResult<VolatileSlice<'_>> {
        match offset.checked_add(count) {
            Some(end) if end <= self.length_bytes => {
                self.pages.get_slice(self.start + offset, count)
            }
            _ => Err(VolatileMemoryError::OutOfBounds { addr: offset }),
        }
    }
}
