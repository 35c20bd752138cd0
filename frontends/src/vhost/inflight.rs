//! The record of requests in flight. The VMM keeps it while the back end restarts.
//!
//! Requests end in any order, so the rings alone do not say which are unanswered. The layout and
//! the order of the steps are those of the vhost-user specification for split virtqueues, so that
//! a guest can move between releases. The process may die between any two stores.

use std::{
    fs::File,
    io,
    sync::{Arc, atomic::Ordering},
};

use rustix::fs::{MemfdFlags, SealFlags};
use vhost::vhost_user::message::VhostUserInflight;
use vm_memory::{AtomicAccess, Bytes, VolatileMemory};

use super::mapping::Mapping;

const FORMAT_VERSION: u16 = 1;
const QUEUE_ALIGNMENT_BYTES: usize = 64;

// A queue's header.
const VERSION_AT: usize = 8;
const ENTRIES_AT: usize = 10;
const LAST_BATCH_HEAD_AT: usize = 12;
const USED_INDEX_AT: usize = 14;
const HEADER_BYTES: usize = 16;

// The entry for a chain's head.
const IN_FLIGHT_AT: usize = 0;
const NEXT_AT: usize = 6;
const COUNTER_AT: usize = 8;
const ENTRY_BYTES: usize = 16;

fn queue_bytes(queue_size: u16) -> usize {
    (HEADER_BYTES + usize::from(queue_size) * ENTRY_BYTES).next_multiple_of(QUEUE_ALIGNMENT_BYTES)
}

fn entry(head: u16) -> usize {
    HEADER_BYTES + usize::from(head) * ENTRY_BYTES
}

/// The records of all of a device's queues.
pub struct InFlightRegion {
    mapping: Arc<Mapping>,
    queues: u16,
    queue_size: u16,
}

impl InFlightRegion {
    /// Creates a blank region, for the VMM to keep.
    pub fn create(requested: &VhostUserInflight) -> io::Result<(VhostUserInflight, File)> {
        let bytes = (usize::from(requested.num_queues) * queue_bytes(requested.queue_size)) as u64;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("cairn-inflight", flags)?);
        file.set_len(bytes)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((VhostUserInflight::new(bytes, 0, requested.num_queues, requested.queue_size), file))
    }

    pub fn open(shape: &VhostUserInflight, file: File) -> io::Result<Self> {
        let VhostUserInflight { mmap_size, mmap_offset, num_queues: queues, queue_size } = *shape;
        if !mmap_offset.is_multiple_of(size_of::<u64>() as u64) {
            return Err(io::Error::other("the in-flight region is not aligned to 8 bytes"));
        }
        let mapping = Arc::new(Mapping::new(file, mmap_offset, mmap_size)?);
        if mapping.len() < usize::from(queues) * queue_bytes(queue_size) {
            return Err(io::Error::other("the in-flight region is too small for its queues"));
        }
        Ok(Self { mapping, queues, queue_size })
    }

    /// The record of a ring of `size` entries.
    pub fn record(&self, queue: usize, size: u16) -> io::Result<InFlightRecord> {
        if queue >= self.queues.into() || size > self.queue_size {
            return Err(io::Error::other("a queue does not fit the in-flight region"));
        }
        let (mapping, start) = (self.mapping.clone(), queue * queue_bytes(self.queue_size));
        let record = InFlightRecord { mapping, start, size, counter: 0 };
        match record.get(VERSION_AT) {
            0 | FORMAT_VERSION => Ok(record),
            version => Err(io::Error::other(format!(
                "the in-flight region has version {version}; start the release that made it"
            ))),
        }
    }
}

/// One queue's record. Every head that it is given is below the ring's size.
pub struct InFlightRecord {
    mapping: Arc<Mapping>,
    start: usize,
    size: u16,
    counter: u64,
}

impl InFlightRecord {
    fn get<T: AtomicAccess>(&self, at: usize) -> T {
        let slice = self.mapping.as_volatile_slice();
        slice.load(self.start + at, Ordering::Acquire).expect("within the region, and aligned")
    }

    fn set<T: AtomicAccess>(&self, at: usize, value: T) {
        let slice = self.mapping.as_volatile_slice();
        slice.store(value, self.start + at, Ordering::Release).expect("within the region");
    }

    /// Whether the queue has run since the guest last reset it, under this VMM.
    pub fn is_used(&self) -> bool {
        self.get::<u16>(VERSION_AT) != 0
    }

    /// The heads that were taken and never answered, oldest first. A blank record begins with
    /// `migrated`.
    pub fn find_unanswered(&mut self, used_index: u16, migrated: &[u16]) -> Vec<u16> {
        if !self.is_used() {
            migrated.iter().for_each(|&head| self.mark_taken(head));
            self.set(ENTRIES_AT, self.size);
            self.set(USED_INDEX_AT, used_index);
            self.set(VERSION_AT, FORMAT_VERSION);
        }
        // These answers reached the guest, but the process died before it recorded them here.
        let mut head: u16 = self.get(LAST_BATCH_HEAD_AT);
        for _ in 0..used_index.wrapping_sub(self.get(USED_INDEX_AT)).min(self.size) {
            if head < self.size {
                self.set(entry(head) + IN_FLIGHT_AT, 0u8);
                head = self.get(entry(head) + NEXT_AT);
            }
        }
        self.set(USED_INDEX_AT, used_index);

        let in_flight =
            (0..self.size).filter(|&head| self.get::<u8>(entry(head) + IN_FLIGHT_AT) != 0);
        let mut heads: Vec<(u64, u16)> =
            in_flight.map(|head| (self.get(entry(head) + COUNTER_AT), head)).collect();
        heads.sort_unstable();
        self.counter = heads.last().map_or(0, |&(counter, _)| counter);
        heads.into_iter().map(|(_, head)| head).collect()
    }

    pub fn mark_taken(&mut self, head: u16) {
        self.counter = self.counter.wrapping_add(1);
        self.set(entry(head) + COUNTER_AT, self.counter);
        self.set(entry(head) + IN_FLIGHT_AT, 1u8);
    }

    /// Call it before the used ring's index moves.
    pub fn begin_answer(&self, head: u16) {
        self.set(entry(head) + NEXT_AT, self.get::<u16>(LAST_BATCH_HEAD_AT));
        self.set(LAST_BATCH_HEAD_AT, head);
    }

    /// Call it after the used ring's index has moved to `used_index`.
    pub fn finish_answer(&self, head: u16, used_index: u16) {
        self.set(entry(head) + IN_FLIGHT_AT, 0u8);
        self.set(USED_INDEX_AT, used_index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whenever_the_process_dies_the_unanswered_requests_are_found_in_order() {
        for steps in 0..=4 {
            let (shape, file) =
                InFlightRegion::create(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
            let region = InFlightRegion::open(&shape, file).unwrap();
            let mut record = region.record(1, 8).unwrap();
            assert!(record.find_unanswered(u16::MAX, &[]).is_empty());
            [7, 2, 5].into_iter().for_each(|head| record.mark_taken(head));
            if steps >= 1 {
                record.begin_answer(2);
            }
            let used_index = if steps >= 2 { 0 } else { u16::MAX };
            match steps {
                3 => record.set(entry(2) + IN_FLIGHT_AT, 0u8),
                4 => record.finish_answer(2, 0),
                _ => {}
            }
            let mut next = region.record(1, 8).unwrap();
            let expected = if steps >= 2 { vec![7, 5] } else { vec![7, 2, 5] };
            assert_eq!(next.find_unanswered(used_index, &[]), expected);
            next.mark_taken(0);
            assert_eq!(next.find_unanswered(used_index, &[]), [expected, vec![0]].concat());
            assert!(region.record(0, 8).unwrap().find_unanswered(0, &[]).is_empty());
        }
    }
}
