//! The simulator's implementation of [`Driver`].

use std::net::{Shutdown, SocketAddr};
use std::path::Path;
use std::rc::Rc;

use super::ids::{ProcessId, Resource, ThreadId, Waiter};
use super::scheduler::{RunState, Signal, resource};
use super::state::State;
use super::world::World;
use crate::Instant;
use crate::driver::{
    Address, Descriptor, Driver, Geometry, Request, Safeguard, SocketRequest, Token, os_error,
};
use crate::error::{BindError, OpenError};
use crate::executor::Core;

/// Adds an idle thread to `process`, and returns its executor.
pub(super) fn add_thread(world: &Rc<World>, process: ProcessId) -> (ThreadId, Rc<Core>) {
    let mut scheduler = world.scheduler();
    let (thread, signals) = (ThreadId(scheduler.threads.len()), scheduler.signals.clone());
    let driver = Rc::new(SimDriver { world: world.clone(), process, thread });
    let core = Core::new(driver, move || signals.send(Signal::Unparked(thread)).unwrap_or(()));
    scheduler.add_thread(process, core.clone());
    (thread, core)
}

/// The driver of one simulated thread.
struct SimDriver {
    world: Rc<World>,
    process: ProcessId,
    thread: ThreadId,
}

impl SimDriver {
    /// A dead process's destructors still run, but have no effect on the world.
    fn if_alive<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.world.state();
        let run_state = state.scheduler.processes[self.process.0].run_state;
        (run_state != RunState::Dead).then(|| act(&mut state))
    }
}

impl Driver for SimDriver {
    fn now(&self) -> Instant {
        self.world.scheduler().now
    }

    fn random(&self) -> u64 {
        self.world.scheduler().rng.u64(..)
    }

    fn tick_offset_ns(&self) -> u64 {
        self.process.0 as u64 * 618_033_989
    }

    fn sabotaged(&self, safeguard: Safeguard) -> bool {
        self.world.state().sabotaged.contains(&safeguard)
    }

    fn submit(&self, token: Token, request: Request) {
        let waiter = Waiter { thread: self.thread, token };
        self.if_alive(|State { scheduler, network, devices, .. }| match request {
            Request::Socket(SocketRequest::Connect { to }) => {
                network.start_connect(scheduler, waiter, to)
            }
            // As with io_uring, the request is first tried when its thread's turn ends.
            Request::Socket(request) => {
                scheduler.threads[self.thread.0].requests.insert(token, request);
                scheduler.retry(waiter);
            }
            Request::Disk(request) => {
                let Resource::Disk(id, opener) = resource(&request.disk) else {
                    unreachable!("a disk's request names a socket")
                };
                assert!(opener == self.process, "a disk was used by another process");
                devices[id.0].start(scheduler, id, waiter, request);
            }
        });
    }

    fn cancel(&self, token: Token) {
        let waiter = Waiter { thread: self.thread, token };
        self.if_alive(|state| state.network.cancel(&mut state.scheduler, waiter));
    }

    fn bind(&self, address: &Address) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let bound = self.if_alive(|state| {
            state.handle_signals();
            state.network.bind(&state.scheduler, self.process, address)
        });
        let cause = os_error(libc::ESRCH);
        bound.unwrap_or_else(|| Err(BindError::Io { address: format!("{address:?}"), cause }))
    }

    fn shutdown(&self, socket: &Descriptor, how: Shutdown) {
        self.if_alive(|State { scheduler, network, .. }| match resource(socket) {
            Resource::Socket(id) => network.sockets.shutdown(scheduler, id, how),
            Resource::Listener(id) => network.close_listener(scheduler, id),
            Resource::Disk(..) => unreachable!("a disk was shut down"),
        });
    }

    fn has_hung_up(&self, socket: &Descriptor) -> bool {
        matches!(resource(socket), Resource::Socket(id) if self.world.state().network.sockets.has_hung_up(id))
    }

    fn open_disk(&self, path: &Path, _: bool) -> Result<(Descriptor, Geometry), OpenError> {
        let opened = self.if_alive(|state| {
            state.handle_signals();
            state.open_disk(self.process, path)
        });
        let cause = os_error(libc::ESRCH);
        opened.unwrap_or_else(|| Err(OpenError::Io { path: path.into(), cause }))
    }

    fn disk_size(&self, disk: &Descriptor) -> std::io::Result<u64> {
        let Resource::Disk(id, _) = resource(disk) else { unreachable!("a socket has no size") };
        let size = self.if_alive(|state| state.devices[id.0].config.size_bytes);
        size.ok_or_else(|| os_error(libc::ESRCH))
    }
}
