//! Work that a channel, which cannot await, has handed to another thread.

use std::cell::Cell;
use std::rc::Rc;

use cairn_reactor::{Task, spawn};

use crate::sync::Wakeup;

/// The result of a future that runs in a task of its own. Dropping this drops the future.
pub(super) struct Background<T> {
    result: Rc<Cell<Option<T>>>,
    _task: Task<()>,
}

impl<T: 'static> Background<T> {
    /// `wakeup` fires once the result can be taken.
    pub(super) fn start(work: impl Future<Output = T> + 'static, wakeup: &Rc<Wakeup>) -> Self {
        let result = Rc::new(Cell::new(None));
        let (slot, wakeup) = (result.clone(), wakeup.clone());
        let task = spawn(async move {
            slot.set(Some(work.await));
            wakeup.wake();
        });
        Self { result, _task: task.abort_on_drop() }
    }

    pub(super) fn take(&self) -> Option<T> {
        self.result.take()
    }
}
