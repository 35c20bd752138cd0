//! The disks in a ring's table of files, which spares a request the look-up of its descriptor.
//!
//! The table holds a disk open and locked. So a disk leaves it as soon as its last user on this
//! thread has gone, and only then can its index name another disk.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::{Probe, Submitter, opcode};

use super::file;
use crate::driver::Descriptor;

const DISKS_MAX: u32 = 64;
/// Registering this empties an index.
const NO_FILE: i32 = -1;

struct RegisteredDisk {
    disk: Descriptor,
    is_registered: bool,
    requests: usize,
    is_in_memory: bool,
}

/// One ring's table of registered files.
#[derive(Default)]
pub(super) struct RegisteredFiles {
    /// Decided at the first disk.
    has_table: Option<bool>,
    disks: Vec<Option<RegisteredDisk>>,
}

impl RegisteredFiles {
    /// A disk that the table cannot take goes on using its descriptor.
    pub(super) fn register(&mut self, ring: &Submitter, disk: &Descriptor) {
        if let Some((_, known)) = self.find(disk) {
            known.is_registered = true;
            return;
        }
        if !*self.has_table.get_or_insert_with(|| make_table(ring)) {
            return;
        }
        let at = self.disks.iter().position(Option::is_none).unwrap_or(self.disks.len());
        let Some(index) = u32::try_from(at).ok().filter(|&it| it < DISKS_MAX) else { return };
        if let Ok(1) = ring.register_files_update(index, &[file::of(disk).as_raw_fd()]) {
            self.disks.resize_with(self.disks.len().max(at + 1), || None);
            let is_in_memory = file::is_in_memory(file::of(disk));
            self.disks[at] = Some(RegisteredDisk {
                disk: disk.clone(),
                is_registered: true,
                requests: 0,
                is_in_memory,
            });
        }
    }

    /// If the thread has registered the disk twice, its other user goes on with the descriptor.
    pub(super) fn unregister(&mut self, ring: &Submitter, disk: &Descriptor) {
        let Some((index, known)) = self.find(disk) else { return };
        known.is_registered = false;
        if known.requests == 0 {
            self.remove(ring, index);
        }
    }

    /// The index of `disk`, which names it until [`Self::release`].
    pub(super) fn acquire(&mut self, disk: &Descriptor) -> Option<u32> {
        let (index, registered) = self.find(disk)?;
        registered.requests += 1;
        Some(index)
    }

    pub(super) fn release(&mut self, ring: &Submitter, index: u32) {
        let registered = self.disks[index as usize].as_mut().expect("an index in use");
        registered.requests -= 1;
        if registered.requests == 0 && !registered.is_registered {
            self.remove(ring, index);
        }
    }

    pub(super) fn is_in_memory(&self, index: u32) -> bool {
        self.disks[index as usize].as_ref().is_some_and(|it| it.is_in_memory)
    }

    /// For a ring without requests. Closing it would release the disks only in the background.
    pub(super) fn clear(&mut self, ring: &Submitter) {
        (0..DISKS_MAX).take(self.disks.len()).for_each(|index| self.remove(ring, index));
    }

    fn find(&mut self, disk: &Descriptor) -> Option<(u32, &mut RegisteredDisk)> {
        let mut used = (0..).zip(&mut self.disks).filter_map(|(at, it)| Some((at, it.as_mut()?)));
        used.find(|(_, registered)| Arc::ptr_eq(&registered.disk, disk))
    }

    fn remove(&mut self, ring: &Submitter, index: u32) {
        if self.disks[index as usize].take().is_some()
            && let Err(error) = ring.register_files_update(index, &[NO_FILE])
        {
            tracing::warn!(%error, "io_uring keeps a closed disk open");
        }
    }
}

/// Before Linux 6.13, a removed file stays open until other files' requests have ended too. Nothing
/// reports that change, so this asks for an operation of 6.15.
fn make_table(ring: &Submitter) -> bool {
    let mut probe = Probe::new();
    ring.register_probe(&mut probe).is_ok()
        && probe.is_supported(opcode::WritevFixed::CODE)
        && ring.register_files_sparse(DISKS_MAX).is_ok()
}
