//! Starting tasks, and their handles.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use futures_util::FutureExt;

use super::core::{Core, MAIN, TaskWaker};
use super::inbox::TaskId;
use crate::sync::oneshot;

/// Runs the future of a `block_on`, which may borrow and so stays on this stack, until it is done.
/// `turn` is one pass of the driver's loop, and gets the `main` to give to [`Core::turn`].
pub(crate) fn run_main<F: Future>(
    core: &Rc<Core>,
    future: F,
    mut turn: impl FnMut(&mut dyn FnMut()),
) -> F::Output {
    // Entered throughout, for the sake of the future's destructor.
    let _entered = core.enter();
    let mut future = pin!(future);
    let mut output = None;
    let task_waker = TaskWaker::new(core, MAIN);
    let waker = task_waker.clone().into();
    loop {
        turn(&mut || {
            if output.is_none() {
                task_waker.dequeue();
                if let Poll::Ready(done) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                    output = Some(done);
                }
            }
        });
        if let Some(output) = output {
            return output;
        }
    }
}

/// Starts a task on this thread. Tasks first run in the order of their spawning.
pub fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    JoinHandle::spawn(&Core::current(), future)
}

/// Lets I/O, timers and every other ready task have their turn.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        Core::current().yielded.borrow_mut().push(cx.waker().clone());
        Poll::Pending
    })
    .await;
}

/// A task's result. Dropping it lets the task run on. An aborted task's result never comes.
pub struct JoinHandle<T> {
    core: Weak<Core>,
    id: TaskId,
    result: oneshot::Receiver<T>,
}

impl<T: 'static> JoinHandle<T> {
    pub(crate) fn spawn<F: Future<Output = T> + 'static>(core: &Rc<Core>, future: F) -> Self {
        let (sender, result) = oneshot::channel();
        // An `async` block would hold the future twice, once as captured and once as awaited.
        let id = core.add_task(Box::pin(future.map(|output| drop(sender.send(output)))));
        Self { core: Rc::downgrade(core), id, result }
    }
}

impl<T> JoinHandle<T> {
    /// The task is not polled again. It is dropped by the loop, never within this call, so the
    /// caller may hold borrows that the task's destructors need.
    pub fn abort(&self) {
        if let Some(core) = self.core.upgrade() {
            core.abort_task(self.id);
        }
    }

    /// Ties the task's life to the returned value.
    pub fn abort_on_drop(self) -> Task<T> {
        Task(self)
    }

    /// Whether the task has returned or been dropped.
    pub fn is_finished(&self) -> bool {
        self.result.is_closed()
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match Pin::new(&mut self.result).poll(cx) {
            Poll::Ready(Ok(output)) => Poll::Ready(output),
            _ => Poll::Pending,
        }
    }
}

/// A task that is aborted when this is dropped.
#[must_use = "the task is aborted when this is dropped"]
pub struct Task<T>(JoinHandle<T>);

impl<T> Task<T> {
    /// Whether the task has returned or been dropped.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
