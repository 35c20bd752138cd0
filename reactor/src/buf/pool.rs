//! Each thread's bounded pool of free memory blocks, by size class.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::arena::{ALIGNMENT_BYTES, Arena, Pinning};
use super::block::MemBlock;

const POOL_BYTES_MAX: usize = 40 << 20;
/// Common sizes lie just over a power of two, so plain doubling would waste half of each block.
const CLASSES_PER_DOUBLING: usize = 8;

static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(POOL_BYTES_MAX);

/// Lowers the limit on the free buffers that each of the process's threads keeps.
pub fn limit_pools(bytes: usize) {
    LIMIT_BYTES.fetch_min(bytes, Relaxed);
}

#[derive(Default)]
struct Pool {
    classes: Vec<Vec<Arc<MemBlock>>>,
    bytes: usize,
    next_victim: usize,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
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
    from_pool(class, bytes)
        .or_else(|| from_arena(bytes, Pinning::Preferred))
        .unwrap_or_else(|| Arc::new(MemBlock::new(bytes)))
}

/// As [`take`], from the pinned region.
pub(super) fn take_pinned(len: usize) -> Option<Arc<MemBlock>> {
    let (arena, (class, bytes)) = (Arena::get()?, class_of(len));
    let pooled = from_pool(class, bytes).filter(|block| block.is_in(arena));
    pooled.or_else(|| from_arena(bytes, Pinning::Required))
}

fn from_arena(bytes: usize, pinning: Pinning) -> Option<Arc<MemBlock>> {
    let arena = Arena::get()?;
    let block = MemBlock::pinned(arena, bytes, pinning).or_else(|| {
        // The free space may be in this thread's pool, in blocks of other sizes.
        (pinning == Pinning::Required).then(|| POOL.try_with(RefCell::take).map(drop))?.ok()?;
        MemBlock::pinned(arena, bytes, pinning)
    });
    block.map(Arc::new)
}

#[inline]
fn from_pool(class: usize, bytes: usize) -> Option<Arc<MemBlock>> {
    let pooled = POOL.try_with(|pool| {
        let mut pool = pool.borrow_mut();
        let block = pool.classes.get_mut(class)?.pop()?;
        pool.bytes -= bytes;
        Some(block)
    });
    pooled.ok().flatten()
}

/// Returns a block to this thread's pool, or frees it. `block` must be the last reference.
pub(super) fn release(block: Arc<MemBlock>) {
    let bytes_max = match Arena::get() {
        None => LIMIT_BYTES.load(Relaxed),
        // A pooled heap block would be handed out although a pinned one is available.
        Some(arena) if !block.is_in(arena) && !arena.is_low_on_space() => 0,
        Some(arena) => LIMIT_BYTES.load(Relaxed).min(arena.pool_bytes_max),
    };
    if block.bytes() > bytes_max {
        return;
    }
    // A thread that is exiting has no pool left, and frees the block.
    let _ = POOL.try_with(|pool| {
        let pool = &mut *pool.borrow_mut();
        let (class, bytes) = class_of(block.bytes());
        if pool.classes.len() <= class {
            pool.classes.resize_with(class + 1, Vec::new);
        }
        // Evicting old blocks, rather than freeing this one, lets the pool follow the workload.
        while pool.bytes + bytes > bytes_max {
            pool.next_victim = (pool.next_victim + 1) % pool.classes.len();
            pool.bytes -= pool.classes[pool.next_victim].pop().map_or(0, |victim| victim.bytes());
        }
        pool.bytes += bytes;
        pool.classes[class].push(block);
    });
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
    use super::*;
    use crate::BufMut;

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
        drop((1..40).map(|mib| BufMut::new(mib << 20)).collect::<Vec<_>>());
        let held: usize =
            POOL.with_borrow(|pool| pool.classes.iter().flatten().map(|b| b.bytes()).sum());
        assert!(held > 0 && held <= POOL_BYTES_MAX);
    }
}
