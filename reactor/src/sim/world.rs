//! The loop that gives simulated threads their turns.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use super::ids::{ProcessId, ThreadId};
use super::scheduler::Scheduler;
use super::state::State;
use crate::Instant;
use crate::buf::set_poison;
use crate::executor::{Core, run_main};

thread_local! {
    static RUNNING: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
}

/// Where and when a simulated task is running.
#[derive(Clone, Debug)]
pub struct LogContext {
    /// The virtual time since the world began.
    pub elapsed: Duration,
    /// The process's name.
    pub process: Rc<str>,
    /// The thread's number within its process.
    pub thread: usize,
}

/// What a log line should say of its origin, or `None` outside a simulated task.
pub fn log_context() -> Option<LogContext> {
    let world = RUNNING.with_borrow(Clone::clone)?;
    let id = world.current_thread.get()?;
    let scheduler = world.scheduler();
    let process = &scheduler.processes[scheduler.threads[id.0].process.0];
    Some(LogContext {
        elapsed: scheduler.now - Instant::ORIGIN,
        process: process.name.clone(),
        thread: process.threads.iter().position(|thread| *thread == id)?,
    })
}

/// One simulation: its state, and which simulated thread is running.
pub(super) struct World {
    pub(super) seed: u64,
    state: RefCell<State>,
    current_thread: Cell<Option<ThreadId>>,
}

/// Marks a world as this real thread's running one, until dropped.
struct Running;

impl Running {
    fn begin(world: &Rc<World>) -> Self {
        assert!(Core::try_with(|_| ()).is_none(), "a task cannot run a simulation: await instead");
        RUNNING.set(Some(world.clone()));
        set_poison(Some(0xA5));
        Self
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        set_poison(None);
        if let Some(world) = RUNNING.take() {
            world.current_thread.set(None);
        }
    }
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, state: RefCell::new(State::new(seed)), current_thread: Cell::new(None) }
    }

    pub(super) fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    pub(super) fn scheduler(&self) -> RefMut<'_, Scheduler> {
        RefMut::map(self.state(), |state| &mut state.scheduler)
    }

    /// Runs every thread until `future` is done on `home`.
    pub(super) fn run<F: Future>(
        self: &Rc<Self>,
        home: ThreadId,
        home_core: &Rc<Core>,
        future: F,
    ) -> F::Output {
        let _running = Running::begin(self);
        self.scheduler().wake(home);
        run_main(home_core, future, |main| {
            let is_alive = self.scheduler().threads[home.0].core.is_some();
            assert!(is_alive, "block_on's process was killed");
            let next = self.state().next_thread();
            let (id, core) = next.expect("deadlock: every task waits, and no event is pending");
            self.turn(id, &core, &mut || {
                if id == home {
                    main();
                }
            });
        })
    }

    fn turn(&self, id: ThreadId, core: &Rc<Core>, main: &mut dyn FnMut()) {
        let _entered = core.enter();
        let now = self.scheduler().now;
        let limit = self.state().time_limit;
        assert!(now - Instant::ORIGIN <= limit, "the simulation passed its limit of {limit:?}");
        self.attempt_socket_requests(id);
        for (token, result) in self.scheduler().threads[id.0].completions.drain(..) {
            core.ops.complete(token, result);
        }
        self.current_thread.set(Some(id));
        core.turn(now, main);
        let idle = core.prepare_to_sleep();
        self.current_thread.set(None);
        self.attempt_socket_requests(id);
        self.scheduler().end_turn(id, idle);
        self.reap_threads();
    }

    fn attempt_socket_requests(&self, id: ThreadId) {
        let state = &mut *self.state();
        state.network.attempt_requests(&mut state.scheduler, id);
    }

    /// Drops the tasks of dead threads. A thread that killed itself is left until its turn is over.
    pub(super) fn reap_threads(&self) {
        loop {
            let mut state = self.state();
            let running = self.current_thread.get();
            let index = state.dead_threads.iter().position(|(id, _)| Some(*id) != running);
            let Some(index) = index else { return };
            let (_, core) = state.dead_threads.remove(index);
            drop(state);
            core.shut_down();
        }
    }

    /// Kills everything, which breaks the cycles between the world, its threads and their tasks.
    pub(super) fn end(&self) {
        let processes = self.scheduler().processes.len();
        (0..processes).for_each(|id| self.state().kill(ProcessId(id)));
        self.reap_threads();
    }
}
