//! Splits work that grows with the chunks into slices, with pauses between them. Heartbeats share
//! the leader's thread, and a node whose heartbeat waits too long is taken for dead.

use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};

use super::Leader;
use crate::Consensus;

/// How many chunks one slice visits, in a few milliseconds.
pub const SLICE_CHUNKS: usize = 2048;
const PAUSE: Duration = Duration::from_millis(1);
/// Work on fewer chunks costs no more than the call that asks for it.
const FREE_CHUNKS: usize = 64;

impl<C: Consensus> Leader<C> {
    /// Sleeps to the next multiple of the tick, so that all background loops share one wake-up.
    pub(super) async fn next_tick(&self) {
        let tick = self.settings.tick;
        let past_ns = self.consensus.now().as_nanos() % tick.as_nanos();
        let past = Duration::from_nanos(past_ns.try_into().expect("less than a tick"));
        self.consensus.sleep(tick - past).await;
    }

    /// Returns whether `woken` completed before the deadline.
    pub(super) async fn wait(&self, woken: impl Future<Output = ()>, deadline: Duration) -> bool {
        let left = deadline.saturating_sub(self.consensus.now());
        !left.is_zero()
            && matches!(
                select(pin!(woken), pin!(self.consensus.sleep(left))).await,
                Either::Left(_)
            )
    }

    /// Returns at a moment when every diagnosis is up to date.
    pub(super) async fn clear_backlog(&self) {
        while self.view(|view| {
            view.catch_up(SLICE_CHUNKS);
            view.soft.monitor.has_backlog()
        }) {
            self.consensus.sleep(PAUSE).await;
        }
    }

    pub(super) async fn backlog_loop(&self) {
        loop {
            self.clear_backlog().await;
            self.next_tick().await;
        }
    }

    /// Waits for the turn of a request that is about to visit this many chunks.
    pub(super) async fn take_turn(&self, chunks: usize) {
        if chunks < FREE_CHUNKS {
            return;
        }
        let mut since_pause = self.turns.lock().await;
        if *since_pause >= SLICE_CHUNKS {
            self.consensus.sleep(PAUSE).await;
            *since_pause = 0;
        }
        *since_pause += chunks;
    }
}
