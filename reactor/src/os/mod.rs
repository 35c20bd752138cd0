//! The driver for Linux: io_uring or the portable fallback for requests, and plain system calls for
//! setting up.

mod blocking_pool;
mod embedded;
mod engine;
mod file;
mod in_flight;
mod multishot;
mod portable;
mod provided_buffers;
mod registered_buffers;
mod registered_files;
mod retry;
mod ring;
pub(crate) mod socket;
mod spin;
mod watches;
mod zero_copy;

use std::cell::{Cell, RefCell};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags};

pub use self::embedded::EmbeddedReactor;
use self::engine::{Completions, Doorbell, Engine};
use self::portable::Portable;
use self::ring::Ring;
pub use self::spin::Spin;
use self::spin::SpinPolicy;
use crate::driver::{Address, Descriptor, Driver, Geometry, IN_USE_BACKOFF_MS, Request, Token};
use crate::error::{BindError, OpenError, StartError};
use crate::executor::{Core, Idle, run_main};
use crate::{Handle, Instant};

/// What carries a reactor's requests to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoDriver {
    /// io_uring, unless it is forbidden or too old.
    #[default]
    Automatic,
    /// io_uring, or an error.
    IoUring,
    /// epoll for sockets and threads for disks, which is slower.
    Portable,
}

impl IoDriver {
    /// Checks whether this process can use io_uring.
    pub fn try_io_uring() -> Result<(), StartError> {
        Ring::new(Doorbell::new()?).map(drop)
    }

    /// Resolves `Automatic` to a driver, and warns if that is the portable one.
    pub fn resolve(self) -> Self {
        if self != Self::Automatic {
            return self;
        }
        match Self::try_io_uring() {
            Err(why @ (StartError::Forbidden(_) | StartError::KernelTooOld)) => {
                tracing::warn!("running on the slower portable driver, since {why}");
                Self::Portable
            }
            // If a resource limit was reached, report it rather than hide it by falling back.
            _ => Self::IoUring,
        }
    }
}

/// The [`Driver`] on either engine. It is generic so that a request costs no second dynamic call.
struct Linux<E: ?Sized> {
    /// Requests that failed before they reached the kernel. They complete in the next turn.
    failed_early: RefCell<Completions>,
    engine: RefCell<E>,
}

impl<E: Engine> Driver for Linux<E> {
    fn now(&self) -> Instant {
        Instant::real()
    }

    fn random(&self) -> u64 {
        fastrand::u64(..)
    }

    fn submit(&self, token: Token, request: Request) {
        if let Err(error) = self.engine.borrow_mut().submit(token, request) {
            self.failed_early.borrow_mut().push((token, Err(error)));
        }
    }

    fn cancel(&self, token: Token) {
        self.engine.borrow_mut().cancel(token);
    }

    fn bind(&self, address: &Address) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let taken =
            |error: &_| matches!(error, BindError::PortTaken(_) | BindError::SocketInUse(_));
        let (socket, local) = retry_while_in_use(|| socket::bind(address), taken)?;
        Ok((Arc::new(socket), local))
    }

    fn shutdown(&self, socket: &Descriptor, how: Shutdown) {
        // It fails only if the connection is already gone.
        let _ = socket::of(socket).shutdown(how);
        self.engine.borrow_mut().note_shutdown(socket);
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

    fn register(&self, descriptor: &Descriptor) {
        self.engine.borrow_mut().register(descriptor);
    }

    fn unregister(&self, descriptor: &Descriptor) {
        self.engine.borrow_mut().unregister(descriptor);
    }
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
    linux: Rc<Linux<dyn Engine>>,
    spin_policy: SpinPolicy,
    completions: Completions,
}

impl Reactor {
    pub(crate) fn new(spin: Spin, driver: IoDriver) -> Result<Self, StartError> {
        let (driver, doorbell) = (driver.resolve(), Doorbell::new()?);
        if driver == IoDriver::Portable {
            let engine = Portable::new(doorbell.clone()).map_err(StartError::Resources)?;
            return Ok(Self::on(engine, doorbell, spin));
        }
        Ok(Self::on(Ring::new(doorbell.clone())?, doorbell, spin))
    }

    fn on(engine: impl Engine + 'static, doorbell: Doorbell, spin: Spin) -> Self {
        let linux =
            Rc::new(Linux { failed_early: RefCell::default(), engine: RefCell::new(engine) });
        let core = Core::new(linux.clone(), move || doorbell.ring());
        Self { core, linux, spin_policy: SpinPolicy::new(spin), completions: Vec::new() }
    }

    pub(crate) fn handle(&self) -> Handle {
        Handle::of(&self.core)
    }

    /// Runs until `future` is done, then drops the other tasks.
    pub(crate) fn run<F: Future>(mut self, future: F) -> F::Output {
        run_main(&self.core.clone(), future, |main| self.turn(main))
    }

    /// Submits, waits if idle, and runs what became ready, in at most one system call.
    fn turn(&mut self, main: &mut dyn FnMut()) {
        // Read before polling for I/O, so that a stall at any later point cannot expire a timer
        // until I/O has been polled again.
        let now = Instant::real();
        let spinning = self.spin_policy.should_poll(now);
        let max_wait = match if spinning { Idle::Busy } else { self.core.prepare_to_sleep() } {
            Idle::Busy => Some(Duration::ZERO),
            Idle::Until(deadline) => deadline.map(|deadline| deadline - now),
        };
        self.poll_io(max_wait);
        let policy = &mut self.spin_policy;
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

    /// Submits the new requests, and hands the completions to their tasks.
    fn poll_io(&mut self, max_wait: Option<Duration>) {
        self.completions.append(&mut self.linux.failed_early.borrow_mut());
        self.linux.engine.borrow_mut().poll(max_wait, &mut self.completions);
        for (token, result) in self.completions.drain(..) {
            self.core.ops.complete(token, result);
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.core.shut_down();
        self.linux.engine.borrow_mut().drain();
    }
}
