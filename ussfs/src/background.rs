//! Background tasks: journaling idle chunks' lengths, and discarding free space.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cairn_reactor::{now, sleep};

use crate::state::Shared;

/// A chunk is idle after 300 to 400 ms without an append.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_CHECKS: u8 = 4;
/// Space that is reused within this time is not worth discarding.
const DISCARD_GRACE: Duration = Duration::from_secs(5);
/// Many devices serve nothing else during a discard. So each is short, and is followed by a pause
/// that is this many times as long.
const DISCARD_MAX_BYTES: u32 = 128 << 20;
const DISCARD_PAUSE_FACTOR: u32 = 19;

/// Journals the length of each chunk that has become idle. That of a packed chunk is not marked as
/// exact, since undoing the mark would cost its next append two more device writes.
pub(crate) async fn record_lengths(shared: Rc<Shared>) {
    while shared.require_working().is_ok() {
        if shared.state.borrow().active.is_empty() {
            shared.activated.notified().await;
        }
        sleep(IDLE_CHECK_INTERVAL).await;
        let state = &mut *shared.state.borrow_mut();
        let durable_serial = state.durable_serial;
        let mut active = std::mem::take(&mut state.active);
        active.retain(|&id| {
            let Ok(chunk) = state.chunk(id) else { return false };
            let Some(tail) = chunk.tail.as_mut().filter(|_| !chunk.info.exact) else {
                return false;
            };
            tail.idle_checks = tail.idle_checks.saturating_add(1);
            let is_idle = tail.idle_checks >= IDLE_CHECKS && tail.serial <= durable_serial;
            if is_idle {
                chunk.info.exact = !chunk.info.packed;
                shared.journal(state, id);
            }
            !is_idle
        });
        state.active = active;
    }
}

/// Discards extents that have been free for a while, and clears the disk's out-of-space flag.
pub(crate) async fn discard_free_space(shared: Rc<Shared>) {
    let layout = *shared.layout();
    // Extents cannot be allocated while they are discarded, so only a few go at once, and none
    // when the disk is about to need them.
    let step = (layout.extents / 256).clamp(1, DISCARD_MAX_BYTES / layout.extent_bytes);
    let next_run = || {
        let allocator = &mut shared.state.borrow_mut().allocator;
        (allocator.free.count() > 8 * step).then(|| allocator.take_discardable(step)).flatten()
    };
    while shared.require_working().is_ok() {
        if !shared.state.borrow().allocator.has_pending_discards() && !shared.status.out_of_space()
        {
            shared.space_changed.notified().await;
        }
        shared.state.borrow_mut().allocator.end_grace_period();
        sleep(DISCARD_GRACE).await;
        // Discarding a whole device takes minutes, and the flag must not stay set for so long.
        let end = now() + 4 * DISCARD_GRACE;
        while now() < end
            && shared.require_working().is_ok()
            && let Some(run) = next_run()
        {
            let (at, began) = (layout.data_start_bytes + layout.extents_bytes(run.start), now());
            if let Err(error) = shared.disk.discard(at, layout.extents_bytes(run.count)).await {
                tracing::debug!(disk = %shared.superblock.disk, %error, "cannot discard space");
            }
            shared.state.borrow_mut().allocator.free.insert(run);
            if !shared.options.sparse {
                sleep(began.elapsed() * DISCARD_PAUSE_FACTOR).await;
            }
        }
        shared.status.out_of_space.store(false, Relaxed);
    }
}
