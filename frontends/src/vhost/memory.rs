//! The guest's memory, and the dirty page log that a migration uses.
//!
//! The guest can change any of it at any time, so it is only ever copied in and out.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestMemoryRegionBytes,
    GuestMemoryResult, GuestRegionCollection, MemoryRegionAddress, VolatileMemory, VolatileSlice,
};

use super::mapping::Mapping;

pub const REGIONS_MAX: usize = 509;
/// What one bit of the dirty page log stands for.
const LOG_PAGE_BYTES: u64 = 4096;

/// A ring or request that no correct guest driver makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

const OUTSIDE: Malformed = Malformed("an address is outside the guest's memory");

struct Region {
    info: VhostUserMemoryRegion,
    mapping: Mapping,
}

impl GuestMemoryRegion for Region {
    type B = ();

    fn len(&self) -> u64 {
        self.info.memory_size
    }

    fn start_addr(&self) -> GuestAddress {
        GuestAddress(self.info.guest_phys_addr)
    }

    fn bitmap(&self) {}

    fn get_slice(
        &self,
        offset: MemoryRegionAddress,
        count: usize,
    ) -> GuestMemoryResult<VolatileSlice<'_>> {
        Ok(self.mapping.get_slice(offset.0.try_into().unwrap_or(usize::MAX), count)?)
    }
}

impl GuestMemoryRegionBytes for Region {}

/// One version of the guest's memory map. Clones share the mappings.
#[derive(Clone, Default)]
pub struct Memory {
    guest: GuestRegionCollection<Region>,
    /// Present while writes are to be logged.
    pub dirty_log: Option<Arc<Mapping>>,
}

impl Memory {
    pub fn add(&mut self, info: VhostUserMemoryRegion, file: File) -> io::Result<()> {
        if self.guest.num_regions() == REGIONS_MAX {
            return Err(io::Error::other("the guest's memory has too many regions"));
        }
        if info.memory_size == 0 || info.guest_phys_addr.checked_add(info.memory_size).is_none() {
            return Err(io::Error::other(OUTSIDE));
        }
        let mapping = Mapping::new(file, info.mmap_offset, info.memory_size)?;
        let region = Arc::new(Region { info, mapping });
        self.guest = self.guest.insert_region(region).map_err(io::Error::other)?;
        Ok(())
    }

    pub fn remove(&mut self, info: &VhostUserMemoryRegion) -> io::Result<()> {
        let start = GuestAddress(info.guest_phys_addr);
        self.guest = self.guest.remove_region(start, info.memory_size).map_err(io::Error::other)?.0;
        Ok(())
    }

    /// Translates an address in the VMM's address space to a guest physical address.
    pub fn translate(&self, user_address: u64) -> Result<u64, Malformed> {
        let within = |Region { info, .. }: &Region| {
            let offset = user_address.checked_sub(info.user_addr)?;
            (offset < { info.memory_size }).then(|| info.guest_phys_addr + offset)
        };
        self.guest.iter().find_map(within).ok_or(OUTSIDE)
    }

    pub fn check(&self, address: u64, length_bytes: usize) -> Result<(), Malformed> {
        let inside = address.checked_add(length_bytes as u64).is_some()
            && self.guest.check_range(GuestAddress(address), length_bytes);
        if inside { Ok(()) } else { Err(OUTSIDE) }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Malformed> {
        self.guest.read_slice(bytes, GuestAddress(address)).map_err(|_| OUTSIDE)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Malformed> {
        self.guest.write_slice(bytes, GuestAddress(address)).map_err(|_| OUTSIDE)?;
        self.mark_dirty(address, bytes.len());
        Ok(())
    }

    /// Reads a ring's index or flags, and sees all that the guest wrote before them.
    pub fn load(&self, address: u64) -> Result<u16, Malformed> {
        let value = self.guest.load(GuestAddress(address), Ordering::Acquire);
        value.map(u16::from_le).map_err(|_| OUTSIDE)
    }

    /// Writes a ring's index or flags, after all that was written before.
    pub fn store(&self, address: u64, value: u16) -> Result<(), Malformed> {
        let stored = self.guest.store(value.to_le(), GuestAddress(address), Ordering::Release);
        stored.map_err(|_| OUTSIDE)?;
        self.mark_dirty(address, size_of::<u16>());
        Ok(())
    }

    /// Marks these bytes dirty, so that a migration sends them again. Call it after the write, or
    /// the VMM could copy the page and clear its bit before the write.
    pub fn mark_dirty(&self, address: u64, length_bytes: usize) {
        let Some(log) = self.dirty_log.as_ref().filter(|_| length_bytes > 0) else { return };
        let end = address + length_bytes as u64;
        for page in address / LOG_PAGE_BYTES..end.div_ceil(LOG_PAGE_BYTES) {
            let at = usize::try_from(page / 8).unwrap_or(usize::MAX);
            if let Ok(byte) = log.get_atomic_ref::<AtomicU8>(at) {
                byte.fetch_or(1 << (page % 8), Ordering::Release);
            }
        }
    }
}
