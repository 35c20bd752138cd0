//! Tasks, their wakers and their handles.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use super::Core;
use super::inbox::{Inbox, Message};
use crate::sync::oneshot;

/// Identifies a task. The serial number tells it from later users of its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TaskId {
    key: usize,
    serial: u64,
}

const MAIN: TaskId = TaskId { key: usize::MAX, serial: 0 };

/// Puts a task on its reactor's ready queue, from any thread.
struct TaskWaker {
    id: TaskId,
    queued: AtomicBool,
    inbox: Arc<Inbox>,
}

impl TaskWaker {
    fn new(core: &Core, id: TaskId) -> Arc<Self> {
        let task_waker =
            Arc::new(Self { id, queued: AtomicBool::new(false), inbox: core.inbox.clone() });
        task_waker.wake_by_ref();
        task_waker
    }

    /// A swap, so that the task sees what was written by a waker that found it already queued.
    fn dequeue(&self) {
        self.queued.swap(false, Ordering::AcqRel);
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.queued.swap(true, Ordering::AcqRel) {
            return;
        }
        let queued_locally = Core::try_with(|core| {
            Arc::ptr_eq(&core.inbox, &self.inbox)
                .then(|| core.ready.borrow_mut().push_back(self.id))
        });
        if queued_locally.flatten().is_none() {
            self.inbox.post(Message::Wake(self.id));
        }
    }
}

struct TaskBody {
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

/// A task's entry in its reactor's table.
pub(super) struct TaskSlot {
    task_waker: Arc<TaskWaker>,
    /// Absent while the task runs.
    body: Option<TaskBody>,
    aborted: bool,
}

impl Core {
    pub(crate) fn spawn<F: Future + 'static>(self: &Rc<Self>, future: F) -> JoinHandle<F::Output> {
        let (sender, result) = oneshot::channel();
        let future = Box::pin(async move { drop(sender.send(future.await)) });
        self.tasks_spawned.set(self.tasks_spawned.get() + 1);
        let mut tasks = self.tasks.borrow_mut();
        let id = TaskId { key: tasks.vacant_key(), serial: self.tasks_spawned.get() };
        let task_waker = TaskWaker::new(self, id);
        let body = Some(TaskBody { future, waker: task_waker.clone().into() });
        tasks.insert(TaskSlot { task_waker, body, aborted: false });
        JoinHandle { core: Rc::downgrade(self), id, result }
    }

    pub(super) fn run_task(&self, id: TaskId, main: &mut dyn FnMut()) {
        if id == MAIN {
            return main();
        }
        let (mut body, aborted) = {
            let mut tasks = self.tasks.borrow_mut();
            let Some(slot) = tasks.get_mut(id.key).filter(|slot| slot.task_waker.id == id) else {
                return;
            };
            slot.task_waker.dequeue();
            (slot.body.take().expect("a task ran within itself"), slot.aborted)
        };
        if aborted || body.future.as_mut().poll(&mut Context::from_waker(&body.waker)).is_ready() {
            self.tasks.borrow_mut().remove(id.key);
        } else {
            self.tasks.borrow_mut()[id.key].body = Some(body);
        }
    }
}

/// The future of a `block_on`, which may borrow and so stays on its caller's stack.
pub(crate) struct MainTask<'a, F: Future> {
    future: Pin<&'a mut F>,
    task_waker: Arc<TaskWaker>,
    pub(crate) output: Option<F::Output>,
}

impl<'a, F: Future> MainTask<'a, F> {
    pub(crate) fn new(core: &Core, future: Pin<&'a mut F>) -> Self {
        Self { future, task_waker: TaskWaker::new(core, MAIN), output: None }
    }

    pub(crate) fn poll(&mut self) {
        if self.output.is_none() {
            self.task_waker.dequeue();
            let waker = self.task_waker.clone().into();
            if let Poll::Ready(output) = self.future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                self.output = Some(output);
            }
        }
    }
}

/// Starts a task on this thread. Tasks first run in the order of their spawning.
pub fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    Core::current().spawn(future)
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

impl<T> JoinHandle<T> {
    /// The task is not polled again. It is dropped by the loop, never within this call, so the
    /// caller may hold borrows that the task's destructors need.
    pub fn abort(&self) {
        let Some(core) = self.core.upgrade() else { return };
        let mut tasks = core.tasks.borrow_mut();
        if let Some(slot) = tasks.get_mut(self.id.key).filter(|slot| slot.task_waker.id == self.id)
        {
            slot.aborted = true;
            slot.task_waker.wake_by_ref();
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
