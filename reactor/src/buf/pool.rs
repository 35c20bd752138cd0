//! Each thread's bounded pool of free memory blocks, by size class.
//!
//! A block that another thread releases goes back to the thread that allocated it. Otherwise a
//! thread that hands buffers on would always allocate, and the one that gets them would always free.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::arena::{ALIGNMENT_BYTES, Arena, Pinning};
use super::block::{MemBlock, ReturnList};

const POOL_BYTES_MAX: usize = 40 << 20;
/// Common sizes lie just over a power of two, so plain doubling would waste half of each block.
const CLASSES_PER_DOUBLING: usize = 8;

static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(POOL_BYTES_MAX);

/// Lowers the limit on the free buffers that each of the process's threads keeps.
pub fn limit_pools(bytes: usize) {
    LIMIT_BYTES.fetch_min(bytes, Relaxed);
}

struct Pool {
    classes: Vec<Vec<Arc<MemBlock>>>,
    bytes: usize,
    next_victim: usize,
    returned: &'static ReturnList,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::new(Pool::new());
    static POISON: Cell<Option<u8>> = const { Cell::new(None) };
}

/// The class that serves `len` bytes, and the size of its blocks.
fn class_of(len: usize) -> (usize, usize) {
    let last_page = (len - 1) / ALIGNMENT_BYTES;
    let shift = (last_page / CLASSES_PER_DOUBLING).checked_ilog2().unwrap_or(0) as usize;
    let step = last_page >> shift;
    (shift * CLASSES_PER_DOUBLING + step, ((step + 1) << shift) * ALIGNMENT_BYTES)
}

/// A block of at least `len` bytes that nobody else refers to.
pub(super) fn take(len: usize) -> Arc<MemBlock> {
    let (class, bytes) = class_of(len);
    from_pool(class)
        .or_else(|| from_arena(bytes, Pinning::Preferred))
        .unwrap_or_else(|| Arc::new(MemBlock::new(bytes, home())))
}

/// As [`take`], from the pinned region.
pub(super) fn take_pinned(len: usize) -> Option<Arc<MemBlock>> {
    let (arena, (class, bytes)) = (Arena::get()?, class_of(len));
    let pooled = from_pool(class).filter(|block| block.is_in(arena));
    pooled.or_else(|| from_arena(bytes, Pinning::Required)).or_else(|| {
        // The free space may be in blocks of other sizes, or wait for a thread that is idle.
        POOL.try_with(|pool| pool.borrow_mut().clear()).ok()?;
        ReturnList::free_all();
        from_arena(bytes, Pinning::Required)
    })
}

fn home() -> Option<&'static ReturnList> {
    POOL.try_with(|pool| pool.borrow().returned).ok()
}

fn from_arena(bytes: usize, pinning: Pinning) -> Option<Arc<MemBlock>> {
    MemBlock::pinned(Arena::get()?, bytes, pinning, home()).map(Arc::new)
}

#[inline]
fn from_pool(class: usize) -> Option<Arc<MemBlock>> {
    let pooled = POOL.try_with(|pool| {
        let pool = &mut *pool.borrow_mut();
        pool.pop(class).or_else(|| {
            pool.returned.take_each(|block| pool.keep(block));
            pool.pop(class)
        })
    });
    pooled.ok().flatten()
}

/// Returns a block to its thread's pool, or frees it. `block` must be the last reference.
pub(super) fn release(block: Arc<MemBlock>) {
    let Some(home) = block.home else { return };
    // A thread that is exiting has no pool left, and frees the block.
    let _ = POOL.try_with(|pool| {
        let pool = &mut *pool.borrow_mut();
        if std::ptr::eq(home, pool.returned) {
            pool.keep(block);
        } else {
            let bytes_max = bytes_max_with(&block);
            home.push(block, bytes_max);
        }
    });
}

/// The most that a pool, or a list of returned blocks, may hold once it has `block`.
fn bytes_max_with(block: &MemBlock) -> usize {
    match Arena::get() {
        None => LIMIT_BYTES.load(Relaxed),
        // A pooled heap block would be handed out although a pinned one is available.
        Some(arena) if !block.is_in(arena) && !arena.is_low_on_space() => 0,
        Some(arena) => LIMIT_BYTES.load(Relaxed).min(arena.pool_bytes_max),
    }
}

impl Pool {
    fn new() -> Self {
        Self { classes: Vec::new(), bytes: 0, next_victim: 0, returned: ReturnList::open() }
    }

    #[inline]
    fn pop(&mut self, class: usize) -> Option<Arc<MemBlock>> {
        let block = self.classes.get_mut(class)?.pop()?;
        self.bytes -= block.bytes();
        Some(block)
    }

    fn keep(&mut self, block: Arc<MemBlock>) {
        let ((class, bytes), bytes_max) = (class_of(block.bytes()), bytes_max_with(&block));
        if bytes > bytes_max {
            return;
        }
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        // Evicting old blocks, rather than freeing this one, lets the pool follow the workload.
        while self.bytes + bytes > bytes_max {
            self.next_victim = (self.next_victim + 1) % self.classes.len();
            self.pop(self.next_victim);
        }
        self.bytes += bytes;
        self.classes[class].push(block);
    }

    fn clear(&mut self) {
        self.classes.clear();
        self.bytes = 0;
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.returned.close();
    }
}

pub(super) fn poison() -> Option<u8> {
    POISON.get()
}

/// Makes this thread's new buffers hold `byte`, so that what an earlier simulation left in the pool
/// cannot affect the current one.
#[cfg(feature = "simulation")]
pub(crate) fn set_poison(byte: Option<u8>) {
    POISON.set(byte);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::BufMut;

    /// The tests share a process, so each makes the region before it allocates.
    fn arena() -> &'static Arena {
        crate::pin_buffers(128 << 20, 4, |_| Ok(())).unwrap();
        Arena::get().unwrap()
    }

    #[test]
    fn relayed_buffers_go_home_while_every_lock_of_the_region_is_held() {
        const DEPTH: usize = 8;
        let arena = arena();
        let (done, outcome) = mpsc::channel();
        let (locked, await_locked) = mpsc::channel();
        let relaying = thread::spawn(move || {
            let batch = || Vec::from_iter((0..DEPTH).map(|_| BufMut::new(64 << 10)));
            let (relay, relayed) = mpsc::sync_channel::<Vec<BufMut>>(0);
            let far = thread::spawn(move || relayed.into_iter().for_each(drop));
            // One batch is being filled while the far thread frees another.
            drop([batch(), batch()]);
            done.send(0).unwrap();
            await_locked.recv().unwrap();
            let mut starts = BTreeSet::new();
            for _ in 0..1000 {
                let bufs = batch();
                starts.extend(bufs.iter().map(|buf| buf.as_ptr().addr()));
                relay.send(bufs).unwrap();
            }
            done.send(starts.len()).unwrap();
            drop(relay);
            far.join().unwrap();
        });
        outcome.recv().unwrap();
        let locks = arena.lock_all();
        locked.send(()).unwrap();
        let blocks_used = outcome.recv_timeout(Duration::from_secs(60));
        drop(locks);
        assert!(matches!(blocks_used, Ok(DEPTH..=16)), "{blocks_used:?}");
        relaying.join().unwrap();
    }

    #[test]
    fn a_list_is_bounded_and_loses_no_block_among_threads() {
        let list = ReturnList::open();
        let block = || Arc::new(MemBlock::new(ALIGNMENT_BYTES, Some(list)));
        let push = |bytes_max| {
            let block = block();
            let watched = Arc::downgrade(&block);
            list.push(block, bytes_max);
            watched
        };
        let mut taken = 0;
        thread::scope(|scope| {
            let pushing = || (0..2000).for_each(|_| drop(push(usize::MAX)));
            let threads = [(); 3].map(|()| scope.spawn(pushing));
            while !threads.iter().all(|thread| thread.is_finished()) {
                list.take_each(|_| taken += 1);
            }
        });
        list.take_each(|_| taken += 1);
        assert_eq!(taken, 6000);
        let kept = [(); 3].map(|()| push(2 * ALIGNMENT_BYTES));
        assert_eq!(kept.each_ref().map(|block| block.strong_count()), [1, 1, 0]);
        list.close();
        assert!(kept.iter().all(|block| block.strong_count() == 0));
    }

    #[test]
    fn classes_fit_closely_and_have_one_size() {
        let mut previous = class_of(1);
        for pages in 1..20_000 {
            let len = pages * ALIGNMENT_BYTES;
            let (class, bytes) = class_of(len);
            assert!(bytes >= len && bytes <= len + len / 8);
            assert_eq!(class_of(bytes), (class, bytes));
            assert_eq!(class == previous.0, bytes == previous.1);
            previous = (class, bytes);
        }
    }

    #[test]
    fn a_block_is_reused_only_after_its_last_view() {
        arena();
        let buf = BufMut::new(5000).freeze();
        let (start, view) = (buf.as_ptr(), buf.slice(10..20));
        let view = view.try_into_mut().unwrap_err();
        drop(buf);
        assert_ne!(BufMut::new(5000).as_ptr(), start);
        drop(view);
        assert_eq!(BufMut::new(8192).as_ptr(), start);
    }

    #[test]
    fn the_pool_is_bounded() {
        let bytes_max = arena().pool_bytes_max;
        drop((1..20).map(|steps| BufMut::new(steps << 17)).collect::<Vec<_>>());
        let held: usize =
            POOL.with_borrow(|pool| pool.classes.iter().flatten().map(|b| b.bytes()).sum());
        assert!(held > 0 && held <= bytes_max);
    }
}
