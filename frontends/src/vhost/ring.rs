//! The device's side of a split virtqueue.
//!
//! `virtio-queue` cannot walk a chain from a given head, which a restart needs, and ends a
//! malformed chain silently where this refuses it.

use std::{
    collections::VecDeque,
    sync::atomic::{Ordering::SeqCst, fence},
};

use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes, little_endian as le};

use super::{
    inflight::InFlightRecord,
    layout::RingLayout,
    memory::{Malformed, Memory},
    request_order::RequestOrder,
};

/// Also bounds the length of a chain.
pub const SIZE_MAX: u16 = 1024;
const NO_NOTIFY: u16 = 1;
const DESCRIPTOR_BYTES: u64 = size_of::<Descriptor>() as u64;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    address: le::U64,
    length_bytes: le::U32,
    flags: le::U16,
    next: le::U16,
}

/// Scattered buffers, which are read or written from the front as one run of bytes.
#[derive(Default)]
pub struct Buffers {
    parts: VecDeque<(u64, usize)>,
    pub left_bytes: usize,
}

/// A request's buffers.
#[derive(Default)]
pub struct Chain {
    pub readable: Buffers,
    pub writable: Buffers,
}

impl Buffers {
    fn push(&mut self, address: u64, length_bytes: usize) {
        if length_bytes > 0 {
            self.parts.push_back((address, length_bytes));
            self.left_bytes += length_bytes;
        }
    }

    pub fn check(&self, memory: &Memory) -> Result<(), Malformed> {
        self.parts.iter().try_for_each(|&(address, bytes)| memory.check(address, bytes))
    }

    /// Takes the last byte off, and returns its address.
    pub fn take_last(&mut self) -> Option<u64> {
        let (address, bytes) = self.parts.pop_back()?;
        self.left_bytes -= bytes;
        self.push(address, bytes - 1);
        address.checked_add(bytes as u64 - 1)
    }

    /// Takes up to `max_bytes` that lie together off the front.
    fn take(&mut self, max_bytes: usize) -> Result<(u64, usize), Malformed> {
        let first = self.parts.front_mut().ok_or(Malformed("a request is too short"))?;
        let (address, bytes) = (first.0, first.1.min(max_bytes));
        *first = (address.wrapping_add(bytes as u64), first.1 - bytes);
        if first.1 == 0 {
            self.parts.pop_front();
        }
        self.left_bytes -= bytes;
        Ok((address, bytes))
    }

    pub fn read(&mut self, memory: &Memory, mut into: &mut [u8]) -> Result<(), Malformed> {
        while !into.is_empty() {
            let (address, bytes) = self.take(into.len())?;
            memory.read(address, into.split_off_mut(..bytes).expect("no more was taken"))?;
        }
        Ok(())
    }

    pub fn write(&mut self, memory: &Memory, mut from: &[u8]) -> Result<(), Malformed> {
        while !from.is_empty() {
            let (address, bytes) = self.take(from.len())?;
            memory.write(address, from.split_off(..bytes).expect("no more was taken"))?;
        }
        Ok(())
    }
}

/// One virtqueue: takes requests from the available ring, and answers them in the used ring.
pub struct Ring {
    layout: RingLayout,
    record: Option<InFlightRecord>,
    order: Option<RequestOrder>,
    has_begun: bool,
    /// Heads that an earlier process took, and did not answer.
    inherited: VecDeque<u16>,
    pub next_available: u16,
    next_used: u16,
    /// `next_used` when it was last decided whether to interrupt the guest.
    announced_used: u16,
    /// `next_available` when the guest was last asked for a kick, unless that was withdrawn.
    kick_wanted_at: Option<u16>,
}

impl Ring {
    /// Resumes from `base`, or from `record` if there is one.
    pub fn new(
        memory: &Memory,
        layout: RingLayout,
        base: u16,
        record: Option<InFlightRecord>,
    ) -> Result<Self, Malformed> {
        memory.check(layout.descriptors, usize::from(layout.size) * size_of::<Descriptor>())?;
        memory.check(layout.available, layout.available_bytes())?;
        memory.check(layout.used, layout.used_bytes())?;
        // An earlier process may have died between a write and marking its page dirty.
        memory.mark_dirty(layout.used, layout.used_bytes());
        let next_used = memory.load(layout.used_index())?;
        let resumes = record.as_ref().is_some_and(InFlightRecord::is_used);
        let mut ring = Self {
            layout,
            next_available: if record.is_some() { next_used } else { base },
            record,
            order: None,
            has_begun: false,
            inherited: VecDeque::new(),
            next_used,
            announced_used: next_used,
            kick_wanted_at: None,
        };
        if resumes {
            ring.begin(memory)?;
        }
        Ok(ring)
    }

    /// Call it before taking a request. Until then a new ring and its record stay untouched, so
    /// that a restarted process can still recognize a guest that has just migrated here.
    pub fn begin(&mut self, memory: &Memory) -> Result<(), Malformed> {
        // If a VMM without an in-flight region gave a base other than the used index, trust it.
        if std::mem::replace(&mut self.has_begun, true) || self.next_available != self.next_used {
            return Ok(());
        }
        let mut order = RequestOrder::read(memory, self.layout, self.next_used)?;
        let mut heads = order.displaced();
        if let Some(record) = &mut self.record {
            heads = record.find_unanswered(self.next_used, &heads);
        }
        for (address, value) in order.start(self.next_used, &heads) {
            memory.store(address, value)?;
        }
        let count = heads.len().try_into().expect("at most the ring's size");
        self.next_available = self.next_used.wrapping_add(count);
        (self.order, self.inherited, self.kick_wanted_at) = (Some(order), heads.into(), None);
        Ok(())
    }

    pub fn size(&self) -> u16 {
        self.layout.size
    }

    /// Whether requests of an earlier process have yet to be started.
    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    pub fn pop_inherited(&mut self) -> Option<u16> {
        self.inherited.pop_front()
    }

    /// The head of the next new request.
    pub fn pop(&mut self, memory: &Memory) -> Result<Option<u16>, Malformed> {
        let index = memory.load(self.layout.available_index())?;
        match index.wrapping_sub(self.next_available) {
            0 => return Ok(None),
            ahead if ahead > self.size() => return Err(Malformed("a ring's index has jumped")),
            _ => {}
        }
        let head = memory.load(self.layout.available_entry(self.next_available))?;
        if head >= self.size() {
            return Err(Malformed("a request's head is not in its table"));
        }
        if let Some(record) = &mut self.record {
            record.mark_taken(head);
        }
        if let Some(order) = &mut self.order {
            order.mark_taken(head);
        }
        self.next_available = self.next_available.wrapping_add(1);
        if !self.layout.event_index && self.kick_wanted_at.take().is_some() {
            memory.store(self.layout.used, NO_NOTIFY)?;
        }
        Ok(Some(head))
    }

    /// Asks the guest to kick for its next request, and says whether that one is here already.
    pub fn ask_for_kick(&mut self, memory: &Memory) -> Result<bool, Malformed> {
        if self.kick_wanted_at.replace(self.next_available) != Some(self.next_available) {
            match self.layout.event_index {
                true => memory.store(self.layout.available_event(), self.next_available)?,
                false => memory.store(self.layout.used, 0)?,
            }
            fence(SeqCst);
        }
        Ok(memory.load(self.layout.available_index())? != self.next_available)
    }

    /// Reads each descriptor once, so the guest gains nothing by changing them.
    pub fn chain(&self, memory: &Memory, head: u16) -> Result<Chain, Malformed> {
        let (mut table, mut entries) = (self.layout.descriptors, u64::from(self.size()));
        let (mut chain, mut next, mut indirect) = (Chain::default(), head, false);
        for _ in 0..=SIZE_MAX {
            if u64::from(next) >= entries {
                return Err(Malformed("a chain leaves its table"));
            }
            let mut descriptor = Descriptor::new_zeroed();
            memory.read(table + u64::from(next) * DESCRIPTOR_BYTES, descriptor.as_mut_bytes())?;
            let (address, length) = (descriptor.address.get(), descriptor.length_bytes.get());
            let has = |flag| u32::from(descriptor.flags.get()) & flag != 0;
            if has(VRING_DESC_F_INDIRECT) {
                if std::mem::replace(&mut indirect, true) || has(VRING_DESC_F_NEXT) {
                    return Err(Malformed("an indirect table is nested or chained"));
                }
                memory.check(address, length as usize)?;
                (table, entries, next) = (address, u64::from(length) / DESCRIPTOR_BYTES, 0);
                continue;
            }
            if has(VRING_DESC_F_WRITE) {
                chain.writable.push(address, length as usize);
            } else if chain.writable.left_bytes == 0 {
                chain.readable.push(address, length as usize);
            } else {
                return Err(Malformed("a readable buffer follows a writable one"));
            }
            if !has(VRING_DESC_F_NEXT) {
                return Ok(chain);
            }
            next = descriptor.next.get();
        }
        Err(Malformed("a chain loops, or is too long"))
    }

    /// Gives a request back to the guest.
    pub fn push(&mut self, memory: &Memory, head: u16, written: u32) -> Result<(), Malformed> {
        // Writes mark their pages dirty afterwards. Mark first too, in case the process dies
        // between.
        memory.mark_dirty(self.layout.used, self.layout.used_bytes());
        if let Some(order) = &mut self.order {
            let event = memory.load(self.layout.available_event())?;
            for (address, value) in order.begin_answer(self.next_used, head, event) {
                memory.store(address, value)?;
                self.kick_wanted_at.take_if(|_| self.layout.event_index);
            }
        }
        let entry = [head.into(), written].map(u32::to_le_bytes);
        memory.write(self.layout.used_entry(self.next_used), entry.as_flattened())?;
        self.next_used = self.next_used.wrapping_add(1);
        self.record.iter().for_each(|record| record.begin_answer(head));
        memory.store(self.layout.used_index(), self.next_used)?;
        self.record.iter().for_each(|record| record.finish_answer(head, self.next_used));
        Ok(())
    }

    /// Whether the guest wants an interrupt for what was pushed since the last call.
    pub fn wants_interrupt(&mut self, memory: &Memory) -> Result<bool, Malformed> {
        let (old, new) = (self.announced_used, self.next_used);
        self.announced_used = new;
        fence(SeqCst);
        Ok(if self.layout.event_index {
            let event = memory.load(self.layout.used_event())?;
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(memory.load(self.layout.available)?) & VRING_AVAIL_F_NO_INTERRUPT == 0
        })
    }
}
