//! The run-to-completion executor, which knows nothing of the driver beneath it.

mod inbox;
mod op;
mod poller;
mod task;
mod watch;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

pub use inbox::Handle;
pub(crate) use inbox::Inbox;
pub(crate) use op::Op;
pub use poller::{Poller, PollerGuard, register_poller};
use slab::Slab;
pub(crate) use task::MainTask;
pub use task::{JoinHandle, Task, spawn, yield_now};
pub use watch::FdWatch;

use crate::Instant;
use crate::driver::Driver;
use crate::time::Timers;

/// How many tasks may run before I/O and timers get their turn.
const POLLS_PER_TURN: usize = 512;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Core>>> = const { RefCell::new(None) };
}

/// One reactor's tasks, timers and outstanding requests.
pub(crate) struct Core {
    pub(crate) driver: Rc<dyn Driver>,
    pub(crate) timers: RefCell<Timers>,
    inbox: Arc<Inbox>,
    tasks: RefCell<Slab<task::TaskSlot>>,
    tasks_spawned: Cell<u64>,
    ready: RefCell<VecDeque<task::TaskId>>,
    yielded: RefCell<Vec<Waker>>,
    deferred: RefCell<VecDeque<Box<dyn FnOnce()>>>,
    pollers: RefCell<Slab<Rc<dyn Poller>>>,
    ops: RefCell<Slab<op::State>>,
    halted: Cell<bool>,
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
        CURRENT.replace(self.0.take());
    }
}

impl Core {
    pub(crate) fn new(driver: Rc<dyn Driver>, inbox: Arc<Inbox>) -> Rc<Self> {
        let mut pollers = Slab::<Rc<dyn Poller>>::new();
        pollers.insert(Rc::new(inbox::InboxPoller::new(inbox.clone())));
        Rc::new(Self {
            driver,
            timers: RefCell::default(),
            inbox,
            tasks: RefCell::default(),
            tasks_spawned: Cell::new(0),
            ready: RefCell::default(),
            yielded: RefCell::default(),
            deferred: RefCell::default(),
            pollers: RefCell::new(pollers),
            ops: RefCell::default(),
            halted: Cell::new(false),
        })
    }

    pub(crate) fn enter(self: &Rc<Self>) -> EnterGuard {
        EnterGuard(CURRENT.replace(Some(self.clone())))
    }

    /// `f` must not enter another reactor.
    pub(crate) fn try_with<T>(f: impl FnOnce(&Rc<Self>) -> T) -> Option<T> {
        CURRENT.try_with(|current| current.borrow().as_ref().map(f)).ok().flatten()
    }

    #[track_caller]
    pub(crate) fn current() -> Rc<Self> {
        Self::try_with(Rc::clone)
            .expect("this thread has no reactor: call from block_on, a Runtime or a Sim")
    }

    pub(crate) fn handle(&self) -> Handle {
        Handle::new(self.inbox.clone())
    }

    /// Runs what is runnable. The driver has delivered all I/O that completed before `io_seen`.
    /// `main` polls the [`MainTask`], if there is one. Returns whether any task ran.
    pub(crate) fn turn(&self, io_seen: Instant, main: &mut dyn FnMut()) -> bool {
        self.each_poller(|poller| poller.poll());
        let yielded = mem::take(&mut *self.yielded.borrow_mut());
        yielded.into_iter().for_each(Waker::wake);
        let mut worked = self.run_ready(main);
        // Timers come last, so that a reply that has already arrived wins over its timeout even if
        // it passes through several tasks.
        let mut fired = false;
        while let Some(waker) = self.pop_due_timer(io_seen) {
            waker.wake();
            fired = true;
        }
        if fired {
            worked |= self.run_ready(main);
        }
        worked
    }

    fn pop_due_timer(&self, now: Instant) -> Option<Waker> {
        self.timers.borrow_mut().pop_due(now)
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

    /// Arms the pollers, unless there is work left.
    pub(crate) fn prepare_to_sleep(&self) -> Idle {
        let has_work = || {
            !(self.ready.borrow().is_empty()
                && self.yielded.borrow().is_empty()
                && self.deferred.borrow().is_empty())
        };
        let mut busy = has_work();
        self.each_poller(|poller| busy = busy || !poller.arm());
        if busy || has_work() {
            Idle::Busy
        } else {
            Idle::Until(self.timers.borrow().next_deadline())
        }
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
