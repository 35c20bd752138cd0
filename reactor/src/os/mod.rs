//! The driver for Linux: io_uring or the portable fallback for requests, and plain system calls for
//! setting up.

mod blocking_pool;
mod engine;
mod file;
mod in_flight;
mod portable;
mod retry;
mod ring;
mod socket;
mod spin;
mod watches;

use std::cell::{Cell, RefCell};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags};

use self::engine::Engine;
pub use self::engine::IoDriver;
pub use self::spin::Spin;
use self::spin::SpinPolicy;
use crate::disk::{Geometry, OpenError};
use crate::driver::{Address, Descriptor, Driver, IN_USE_BACKOFF_MS, Outcome, Request, Token};
use crate::executor::{Core, Idle, Inbox};
use crate::net::BindError;
use crate::{Instant, StartError};

type Completions = Vec<(Token, io::Result<Outcome>)>;

struct Linux {
    engine: RefCell<Engine>,
}

impl Driver for Linux {
    fn now(&self) -> Instant {
        Instant::real()
    }

    fn random(&self) -> u64 {
        fastrand::u64(..)
    }

    fn submit(&self, token: Token, request: Request) {
        self.engine.borrow_mut().submit(token, request);
    }

    fn cancel(&self, token: Token) {
        self.engine.borrow_mut().cancel(token);
    }

    fn bind(&self, address: &Address) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let taken =
            |error: &_| matches!(error, BindError::PortTaken(_) | BindError::SocketInUse(_));
        retry_while_in_use(|| socket::bind(address), taken)
    }

    fn shutdown(&self, socket: &Descriptor, how: Shutdown) {
        // It fails only if the connection is already gone.
        let _ = socket::of(socket).shutdown(how);
    }

    fn has_hung_up(&self, socket: &Descriptor) -> bool {
        let mut polled = [PollFd::new(socket::of(socket), PollFlags::RDHUP)];
        rustix::event::poll(&mut polled, Some(&Default::default())) == Ok(1)
    }

    fn open_disk(&self, path: &Path, blocking: bool) -> Result<(Descriptor, Geometry), OpenError> {
        let taken = |error: &_| blocking && matches!(error, OpenError::InUse(_));
        retry_while_in_use(|| file::open(path), taken)
    }

    fn disk_size(&self, disk: &Descriptor) -> io::Result<u64> {
        file::size(file::of(disk))
    }

    fn watch(&self, descriptor: OwnedFd, signalled: Rc<Cell<bool>>) -> Option<usize> {
        Some(self.engine.borrow_mut().watch(descriptor, signalled))
    }

    fn unwatch(&self, key: usize) {
        self.engine.borrow_mut().unwatch(key);
    }
}

pub(crate) fn bind_blocking(address: &Address) -> Result<OwnedFd, BindError> {
    let socket = socket::bind(address)?.0.downcast::<socket2::Socket>().expect("a socket");
    Ok(std::sync::Arc::into_inner(socket).expect("not yet shared").into())
}

fn retry_while_in_use<T, E>(
    attempt: impl Fn() -> Result<T, E>,
    taken: impl Fn(&E) -> bool,
) -> Result<T, E> {
    for pause_ms in IN_USE_BACKOFF_MS {
        match attempt() {
            Err(error) if taken(&error) => thread::sleep(Duration::from_millis(pause_ms)),
            result => return result,
        }
    }
    attempt()
}

/// An executor and its Linux driver.
pub(crate) struct Reactor {
    core: Rc<Core>,
    linux: Rc<Linux>,
    spin_policy: RefCell<SpinPolicy>,
    completions: Cell<Completions>,
}

impl Reactor {
    pub(crate) fn new(spin: Spin, driver: IoDriver) -> Result<Self, StartError> {
        let mut engine = Engine::new(driver)?;
        let inbox = Inbox::new(engine.doorbell());
        let linux = Rc::new(Linux { engine: RefCell::new(engine) });
        let core = Core::new(linux.clone(), inbox);
        let policy = RefCell::new(SpinPolicy::new(spin));
        Ok(Self { core, linux, spin_policy: policy, completions: Cell::default() })
    }

    pub(crate) fn core(&self) -> &Rc<Core> {
        &self.core
    }

    /// Submits, waits if idle, and runs what became ready, in at most one system call.
    pub(crate) fn turn(&self, main: &mut dyn FnMut()) {
        // Read before polling for I/O, so that a stall at any later point cannot expire a timer
        // until I/O has been polled again.
        let now = Instant::real();
        let mut policy = self.spin_policy.borrow_mut();
        let spinning = policy.should_poll(now);
        let max_wait = match if spinning { Idle::Busy } else { self.core.prepare_to_sleep() } {
            Idle::Busy => Some(Duration::ZERO),
            Idle::Until(deadline) => deadline.map(|deadline| deadline - now),
        };
        let mut completions = self.completions.take();
        self.linux.engine.borrow_mut().poll(max_wait, &mut completions);
        for (token, result) in completions.drain(..) {
            self.core.complete(token, result);
        }
        self.completions.set(completions);
        let adapts = policy.spin == Spin::Adaptive;
        let woke = if adapts && max_wait != Some(Duration::ZERO) { Instant::real() } else { now };
        let worked = self.core.turn(now, main);
        if worked && policy.spin != Spin::NEVER {
            policy.note_work(woke, Instant::real());
        } else if spinning && adapts {
            let offered = Instant::real();
            thread::yield_now();
            policy.note_yield(offered, Instant::real());
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.core.shut_down();
        self.linux.engine.borrow_mut().drain();
    }
}
