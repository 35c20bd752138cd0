//! One reactor's tasks, and the order in which a turn runs them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use slab::Slab;

use super::inbox::{Inbox, Message, TaskId};
use super::op_table::OpTable;
use super::timers::Timers;
use crate::Instant;
use crate::driver::{Driver, Safeguard};

/// The future of a `block_on`, which has no slot in the table.
pub(super) const MAIN: TaskId = TaskId { key: usize::MAX, serial: 0 };
/// How many tasks may run before I/O and timers get their turn.
const POLLS_PER_TURN: usize = 512;

thread_local! {
    /// It has no destructor, so that a C program can use a reactor from its exit handlers. Each
    /// [`EnterGuard`] takes its reactor out again.
    static CURRENT: ManuallyDrop<RefCell<Option<Rc<Core>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// One reactor's tasks, timers and outstanding requests.
pub(crate) struct Core {
    pub(crate) driver: Rc<dyn Driver>,
    pub(crate) timers: Timers,
    pub(crate) ops: OpTable,
    pub(super) inbox: Arc<Inbox>,
    /// The messages that are being handled. It is empty between turns.
    messages: RefCell<Vec<Message>>,
    tasks: RefCell<Slab<TaskSlot>>,
    tasks_spawned: Cell<u64>,
    ready: RefCell<VecDeque<TaskId>>,
    pub(super) yielded: RefCell<Vec<Waker>>,
    deferred: RefCell<VecDeque<Box<dyn FnOnce()>>>,
    pub(super) pollers: RefCell<Slab<Rc<dyn Poller>>>,
    halted: Cell<bool>,
}

/// A source of work that is checked on every turn of the loop.
pub trait Poller {
    /// Handles what has arrived, without blocking.
    fn poll(&self);

    /// Called before the thread sleeps. Arranges that new work will wake it, through a task's
    /// waker or pending I/O, then checks once more: false means that work is waiting.
    fn arm(&self) -> bool;
}

/// Puts a task on its reactor's ready queue, from any thread.
pub(super) struct TaskWaker {
    id: TaskId,
    queued: AtomicBool,
    inbox: Arc<Inbox>,
}

impl TaskWaker {
    pub(super) fn new(core: &Core, id: TaskId) -> Arc<Self> {
        let task_waker =
            Arc::new(Self { id, queued: AtomicBool::new(false), inbox: core.inbox.clone() });
        task_waker.wake_by_ref();
        task_waker
    }

    /// A swap, so that the task sees what was written by a waker that found it already queued.
    pub(super) fn dequeue(&self) {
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
struct TaskSlot {
    task_waker: Arc<TaskWaker>,
    /// Absent while the task runs.
    body: Option<TaskBody>,
    aborted: bool,
}

/// What a driver may do between two turns.
pub(crate) enum Idle {
    /// Work is waiting: poll for I/O, but do not sleep.
    Busy,
    /// Sleep until I/O completes, the reactor is unparked, or the deadline if there is one.
    Until(Option<Instant>),
}

/// Restores the thread's previous reactor when dropped.
pub(crate) struct EnterGuard(Option<Rc<Core>>);

impl Drop for EnterGuard {
    fn drop(&mut self) {
        CURRENT.with(|current| current.replace(self.0.take()));
    }
}

impl Core {
    /// `unpark` wakes the driver from any thread, while it sleeps.
    pub(crate) fn new(
        driver: Rc<dyn Driver>,
        unpark: impl Fn() + Send + Sync + 'static,
    ) -> Rc<Self> {
        Rc::new(Self {
            driver,
            timers: Timers::default(),
            ops: OpTable::default(),
            inbox: Arc::new(Inbox::new(unpark)),
            messages: RefCell::default(),
            tasks: RefCell::default(),
            tasks_spawned: Cell::new(0),
            ready: RefCell::default(),
            yielded: RefCell::default(),
            deferred: RefCell::default(),
            pollers: RefCell::default(),
            halted: Cell::new(false),
        })
    }

    pub(crate) fn enter(self: &Rc<Self>) -> EnterGuard {
        EnterGuard(CURRENT.with(|current| current.replace(Some(self.clone()))))
    }

    /// `f` must not enter another reactor.
    pub(crate) fn try_with<T>(f: impl FnOnce(&Rc<Self>) -> T) -> Option<T> {
        CURRENT.with(|current| current.borrow().as_ref().map(f))
    }

    #[track_caller]
    pub(crate) fn current() -> Rc<Self> {
        Self::try_with(Rc::clone)
            .expect("this thread has no reactor: call from block_on, a Runtime or a Sim")
    }

    pub(super) fn add_task(&self, future: Pin<Box<dyn Future<Output = ()>>>) -> TaskId {
        self.tasks_spawned.set(self.tasks_spawned.get() + 1);
        let mut tasks = self.tasks.borrow_mut();
        let id = TaskId { key: tasks.vacant_key(), serial: self.tasks_spawned.get() };
        let task_waker = TaskWaker::new(self, id);
        let body = Some(TaskBody { future, waker: task_waker.clone().into() });
        tasks.insert(TaskSlot { task_waker, body, aborted: false });
        id
    }

    pub(super) fn abort_task(&self, id: TaskId) {
        let mut tasks = self.tasks.borrow_mut();
        if let Some(slot) = tasks.get_mut(id.key).filter(|slot| slot.task_waker.id == id) {
            slot.aborted = true;
            slot.task_waker.wake_by_ref();
        }
    }

    /// Runs what is runnable. The driver has delivered all I/O that completed before `io_seen`.
    /// `main` polls the [`MAIN`] task, if there is one. Returns whether any task ran.
    pub(crate) fn turn(&self, io_seen: Instant, main: &mut dyn FnMut()) -> bool {
        self.handle_messages();
        self.each_poller(|poller| poller.poll());
        self.yielded.take().into_iter().for_each(Waker::wake);
        let mut worked = self.run_ready(main);
        // Timers come last, so that a reply that has already arrived wins over its timeout even if
        // it passes through several tasks.
        let mut fired = false;
        while let Some(waker) = self.timers.pop_due(io_seen) {
            waker.wake();
            fired = true;
        }
        if fired {
            worked |= self.run_ready(main);
        }
        worked
    }

    fn handle_messages(&self) {
        let mut messages = self.messages.borrow_mut();
        self.inbox.receive(&mut messages);
        for message in messages.drain(..) {
            match message {
                Message::Wake(id) => self.ready.borrow_mut().push_back(id),
                Message::Run(work) => work(),
            }
        }
    }

    /// `visit` may add and remove pollers.
    fn each_poller(&self, mut visit: impl FnMut(&dyn Poller)) {
        let keys = self.pollers.borrow().capacity();
        for key in 0..keys {
            let poller = self.pollers.borrow().get(key).cloned();
            if let Some(poller) = poller {
                visit(&*poller);
            }
        }
    }

    fn run_ready(&self, main: &mut dyn FnMut()) -> bool {
        // Every task that I/O has just woken runs, however many there are.
        let allowed = POLLS_PER_TURN + self.ready.borrow().len();
        let mut spent = 0;
        while spent < allowed {
            let before = spent;
            while spent < allowed && !self.halted.get() {
                let Some(id) = self.ready.borrow_mut().pop_front() else { break };
                self.run_task(id, main);
                spent += 1;
            }
            let batch = self.deferred.borrow().len();
            for _ in 0..batch {
                let next = self.deferred.borrow_mut().pop_front();
                if let Some(work) = next.filter(|_| !self.halted.get()) {
                    work();
                    spent += 1;
                }
            }
            if spent == before {
                break;
            }
        }
        spent > 0
    }

    fn run_task(&self, id: TaskId, main: &mut dyn FnMut()) {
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

    /// Arms the inbox and the pollers, unless there is work left.
    pub(crate) fn prepare_to_sleep(&self) -> Idle {
        let has_work = || {
            !(self.ready.borrow().is_empty()
                && self.yielded.borrow().is_empty()
                && self.deferred.borrow().is_empty())
        };
        let mut busy = has_work() || !self.inbox.arm();
        self.each_poller(|poller| busy = busy || !poller.arm());
        if busy || has_work() { Idle::Busy } else { Idle::Until(self.timers.next_deadline()) }
    }

    /// Lets no further task run, even in the current turn.
    pub(crate) fn halt(&self) {
        self.halted.set(true);
    }

    /// Drops every task, and whatever their destructors start. Not to be called within a turn.
    pub(crate) fn shut_down(self: &Rc<Self>) {
        let _entered = self.enter();
        self.halt();
        self.inbox.close();
        loop {
            let tasks = self.tasks.take();
            let deferred = self.deferred.take();
            if tasks.is_empty() && deferred.is_empty() {
                break;
            }
        }
        drop(self.pollers.take());
    }
}

/// Runs `work` once the ready tasks have run, before the next poll for I/O. This is how requests
/// that arrive together are batched without a timer.
pub fn defer(work: impl FnOnce() + 'static) {
    Core::current().deferred.borrow_mut().push_back(Box::new(work));
}

/// False, except in a simulation that has disabled `safeguard`. In a release it is a constant.
#[inline]
pub fn sabotaged(safeguard: Safeguard) -> bool {
    cfg!(feature = "simulation")
        && Core::try_with(|core| core.driver.sabotaged(safeguard)).unwrap_or(false)
}

/// A random number, drawn from the seed in a simulation. It is not fit for secrets.
pub fn random() -> u64 {
    Core::try_with(|core| core.driver.random()).unwrap_or_else(|| fastrand::u64(..))
}
