//! The log stream: appends units to a list of replicated chunks, acknowledges them in order, seals
//! the chunks, and recovers the tail that an earlier owner left.
//!
//! It must not know whose units it carries. It sees no volume, attachment, request or index: a
//! unit's origin is opaque, and a [`Producer`] decides what being durable means for it.

mod allocator;
mod body;
mod queue;
mod recovery;
mod recovery_wait;
mod state;
mod tail_agreement;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    cell::{Ref, RefCell},
    rc::Rc,
};

use cairn_protocol::{ChunkId, unit::Sequence};
use cairn_reactor::sync::Notify;

use self::state::State;
pub use self::{
    allocator::run_allocator,
    queue::{Block, Content, Entry, Queue},
    recovery::recover,
    writer::run_writer,
};
use crate::{chunks::ChunkClient, meta::Closed, records::Address};

/// What should become of the queued units while no chunk can be allocated for data.
#[derive(Clone, Copy)]
pub enum NoSpaceAction {
    Wait,
    FailData,
    /// Fails trims as well as writes, since even the reserve is used up.
    FailChanges,
}

/// What a stream's tasks need from whoever fills its queue. It must not call the stream from here.
pub trait Producer {
    /// Says whose a unit is, and who waits for it.
    type Origin;
    /// Counts an append as in flight until it is dropped.
    type Charge;

    /// How much of the backlog may be appended now. An idle stream must get more than nothing.
    fn room_bytes(&self, backlog_bytes: usize, is_idle: bool) -> usize;

    fn charge(&self, bytes: usize) -> Self::Charge;

    /// Takes the units of an append that is durable on every replica, as all before it are. They
    /// lie side by side from `first` on. Returns how many earlier bytes their records have freed.
    fn acknowledge(
        &self,
        first: Address,
        last: Sequence,
        entries: impl Iterator<Item = Entry<Self::Origin>>,
    ) -> u64;

    /// Takes the units that wait for space, which no recovery can find on a disk. It puts those
    /// that are to wait on back into `queue`, in any order.
    fn handle_no_space(
        &self,
        action: NoSpaceAction,
        unsent: Vec<Entry<Self::Origin>>,
        queue: &mut Queue<Self::Origin>,
    );
}

/// One log under one epoch, whose units have origins of type `T`. It takes units once [`recover`]
/// has returned, and works while [`run_writer`] and [`run_allocator`] run.
pub struct LogStream<T> {
    chunks: ChunkClient,
    state: RefCell<State<T>>,
    /// A task holds a clone to keep new appends from starting.
    pauses: Rc<()>,
    writer: Notify,
    /// Tells all who wait that the log has advanced or has closed.
    progress: Notify,
}

impl<T> LogStream<T> {
    /// `gc` is notified when there may be new garbage, and when space has run out.
    pub fn new(chunks: ChunkClient, gc: Rc<Notify>) -> Self {
        let (pauses, writer, progress) = Default::default();
        let state = RefCell::new(State::new(chunks.clone(), gc));
        Self { chunks, state, pauses, writer, progress }
    }

    pub fn state(&self) -> Ref<'_, State<T>> {
        self.state.borrow()
    }

    /// Lets `change` add or release units, and has the writer send them.
    pub fn submit(&self, change: impl FnOnce(&mut Queue<T>)) {
        change(&mut self.state.borrow_mut().queue);
        self.writer.notify_one();
    }

    /// Has a chunk kept ready from now on. `Some` says whether to get a spare too, for a roll.
    pub fn expect_writes(&self, wants_spare: Option<bool>) {
        let mut state = self.state.borrow_mut();
        state.queue.expects_writes = true;
        state.wants_spare = wants_spare.unwrap_or(state.wants_spare);
        state.allocator.notify_one();
    }

    /// Waits for the log to advance until `reached` holds.
    pub async fn wait_until(&self, reached: impl Fn(&State<T>) -> bool) -> Result<(), Closed> {
        loop {
            self.chunks.meta.check_open()?;
            if reached(&self.state()) {
                return Ok(());
            }
            self.progress.notified().await;
        }
    }

    /// Lets the appends in flight end, and ends the open chunk. Returns a position in the masters'
    /// list: until the caller next waits, exactly the units up to there have been acknowledged.
    pub async fn roll(&self) -> Result<u64, Closed> {
        let pause = self.pauses.clone();
        self.wait_until(|state| state.queue.sent() == 0).await?;
        drop(pause);
        self.state.borrow_mut().end_open_chunk();
        self.writer.notify_one();
        Ok(self.state().used_position)
    }

    /// Has the open and spare chunks among these sealed, as the masters ask.
    pub fn request_seals(&self, chunks: Vec<ChunkId>) {
        self.state.borrow_mut().to_seal = chunks;
        self.writer.notify_one();
    }

    /// Whether the log has had no use for its large chunks for a while.
    pub fn should_shrink(&self) -> bool {
        self.state.borrow_mut().should_shrink()
    }

    /// Trades large chunks that are still unneeded for one small one, which also lets GC reclaim
    /// their garbage.
    pub fn shrink(&self) {
        self.state.borrow_mut().shrink();
    }

    /// Until its next append, the log gives other logs no reason to ask for packed chunks.
    pub fn note_idle(&self) {
        self.state.borrow_mut().counted = None;
    }

    pub fn reset_churn(&self) {
        self.state.borrow_mut().churn_bytes = 0;
    }

    /// Once the epoch is over, hands back the units that were not acknowledged, and ends all waits.
    pub fn close(&self, abandon: impl FnMut(Entry<T>)) {
        self.state.borrow_mut().queue.take_all().for_each(abandon);
        self.progress.notify_all();
    }
}
