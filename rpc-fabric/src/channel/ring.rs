//! A ring with one producer and one consumer, in which each slot has its own "full" marker.
//!
//! Moving a cache line between cores is nearly all that a hand-off costs. A ring with a shared
//! index, such as `rtrb`, moves the index and only then the slot. Here the consumer watches the
//! slot, and all of its lines travel together.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

pub(super) const SLOTS: usize = 128;

#[repr(C, align(64))]
struct Slot<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    /// How many values had been pushed once this one was.
    pushed: AtomicUsize,
}

/// Fills the pair of cache lines that a processor fetches together, to avoid false sharing.
#[repr(align(128))]
struct Popped(AtomicUsize);

struct Ring<T> {
    slots: Box<[Slot<T>]>,
    popped: Popped,
}

// SAFETY: a slot's value is the producer's until `pushed` is stored, and then the consumer's until
// `popped` passes it. Values only move between the two threads.
unsafe impl<T: Send> Sync for Ring<T> {}

/// The pushing end of a ring.
pub(super) struct Producer<T> {
    ring: Arc<Ring<T>>,
    pushed: usize,
    /// Reloaded only when the ring seems full, so that the cache line stays with the consumer.
    popped_seen: Cell<usize>,
}

/// The popping end of a ring.
pub(super) struct Consumer<T> {
    ring: Arc<Ring<T>>,
    popped: usize,
}

pub(super) fn ring<T>() -> (Producer<T>, Consumer<T>) {
    let empty = |_| Slot { value: MaybeUninit::uninit().into(), pushed: 0.into() };
    let ring = Arc::new(Ring { slots: (0..SLOTS).map(empty).collect(), popped: Popped(0.into()) });
    let producer = Producer { ring: ring.clone(), pushed: 0, popped_seen: Cell::new(0) };
    (producer, Consumer { ring, popped: 0 })
}

impl<T> Ring<T> {
    /// The slot of value number `count`, counted from 0, if that value has been pushed.
    fn full_slot(&self, count: usize) -> Option<&Slot<T>> {
        let slot = &self.slots[count % SLOTS];
        (slot.pushed.load(Acquire) == count.wrapping_add(1)).then_some(slot)
    }
}

impl<T> Producer<T> {
    pub(super) fn is_full(&self) -> bool {
        let seems_full = || self.pushed.wrapping_sub(self.popped_seen.get()) == SLOTS;
        if seems_full() {
            self.popped_seen.set(self.ring.popped.0.load(Acquire));
        }
        seems_full()
    }

    /// Gives the value back if there is no room.
    pub(super) fn push(&mut self, value: T) -> Result<(), T> {
        if self.is_full() {
            return Err(value);
        }
        let slot = &self.ring.slots[self.pushed % SLOTS];
        // SAFETY: the slot's last value has been popped, and the consumer leaves it alone until
        // the store below.
        unsafe { (*slot.value.get()).write(value) };
        self.pushed = self.pushed.wrapping_add(1);
        slot.pushed.store(self.pushed, Release);
        Ok(())
    }
}

impl<T> Consumer<T> {
    pub(super) fn is_empty(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..size_of::<T>()).step_by(align_of::<Slot<T>>()) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let start = self.ring.slots[self.popped % SLOTS].value.get().cast::<i8>();
            // SAFETY: a prefetch reads nothing that the program sees.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset)) };
        }
        self.ring.full_slot(self.popped).is_none()
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let slot = self.ring.full_slot(self.popped)?;
        // SAFETY: the value was written before `pushed`, is taken only this once, and the producer
        // leaves it alone until the store below.
        let value = unsafe { (*slot.value.get()).assume_init_read() };
        self.popped = self.popped.wrapping_add(1);
        self.ring.popped.0.store(self.popped, Release);
        Some(value)
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        let mut count = *self.popped.0.get_mut();
        while let Some(slot) = self.full_slot(count) {
            // SAFETY: the value was pushed and never popped, and both ends are gone.
            unsafe { (*slot.value.get()).assume_init_drop() };
            count = count.wrapping_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn values_cross_threads_whole_and_in_order() {
        let (mut producer, mut consumer) = ring();
        let sender = thread::spawn(move || {
            for count in 0..20_000 {
                while producer.push([count; 30]).is_err() {
                    thread::yield_now();
                }
            }
        });
        for count in 0..20_000 {
            while consumer.is_empty() {
                thread::yield_now();
            }
            assert_eq!(consumer.pop(), Some([count; 30]));
        }
        sender.join().unwrap();
        assert_eq!(consumer.pop(), None);
    }

    #[test]
    fn a_full_ring_refuses_and_what_is_left_in_it_is_dropped_once() {
        let ((mut producer, mut consumer), value) = (ring(), Arc::new(()));
        (0..SLOTS).for_each(|_| producer.push(value.clone()).unwrap());
        assert!(producer.push(value.clone()).is_err());
        consumer.pop().unwrap();
        producer.push(value.clone()).unwrap();
        assert!(producer.is_full());
        assert_eq!(Arc::strong_count(&value), 1 + SLOTS);
        drop((producer, consumer));
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
