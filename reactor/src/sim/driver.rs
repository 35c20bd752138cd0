//! The simulator's implementation of [`Driver`].

use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use super::device::DeviceId;
use super::network::ListenerId;
use super::socket::SocketId;
use super::state::{ProcessId, RunState, State, ThreadId, Waiter};
use super::world::World;
use crate::Instant;
use crate::disk::{Geometry, OpenError};
use crate::driver::{Address, Descriptor, Driver, Request, Safeguard, Token, Unpark, os_error};
use crate::net::BindError;

/// What a simulated descriptor refers to.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Socket(SocketId),
    Listener(ListenerId),
    Disk(DeviceId, ProcessId),
}

/// A wake-up or a close that the world has yet to handle.
pub(super) enum Signal {
    Unparked(ThreadId),
    Closed(Resource),
}

/// Wakers and descriptors are `Send`, and may act at any moment, so they queue signals for the
/// world instead of borrowing its state.
#[derive(Clone, Default)]
pub(super) struct Signals(Arc<Mutex<Vec<Signal>>>);

impl Signals {
    fn raise(&self, signal: Signal) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(signal);
    }

    fn take(&self) -> Vec<Signal> {
        mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Wakes one simulated thread.
pub(super) struct Unparker(pub(super) Signals, pub(super) ThreadId);

impl Unpark for Unparker {
    fn unpark(&self) {
        self.0.raise(Signal::Unparked(self.1));
    }
}

struct SimDescriptor(Signals, Resource);

impl Drop for SimDescriptor {
    fn drop(&mut self) {
        self.0.raise(Signal::Closed(self.1));
    }
}

pub(super) fn resource(descriptor: &Descriptor) -> Resource {
    descriptor.downcast_ref::<SimDescriptor>().expect("a descriptor of another driver").1
}

impl State {
    pub(super) fn new_descriptor(&self, resource: Resource) -> Descriptor {
        Arc::new(SimDescriptor(self.signals.clone(), resource))
    }

    pub(super) fn handle_signals(&mut self) {
        for signal in self.signals.take() {
            match signal {
                Signal::Unparked(thread) => self.wake(thread),
                Signal::Closed(Resource::Socket(id)) => self.close_socket(id, false),
                Signal::Closed(Resource::Listener(id)) => self.close_listener(id),
                Signal::Closed(Resource::Disk(id, process)) => {
                    self.devices[id.0].opened_by.take_if(|opener| *opener == process);
                }
            }
        }
    }
}

/// The driver of one simulated thread.
pub(super) struct SimDriver {
    pub(super) world: Rc<World>,
    pub(super) process: ProcessId,
    pub(super) thread: ThreadId,
}

impl SimDriver {
    /// A dead process's destructors still run, but have no effect on the world.
    fn if_alive<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.world.state();
        (state.processes[self.process.0].run_state != RunState::Dead).then(|| act(&mut state))
    }
}

impl Driver for SimDriver {
    fn now(&self) -> Instant {
        self.world.state().now
    }

    fn random(&self) -> u64 {
        self.world.state().rng.u64(..)
    }

    fn tick_offset_ns(&self) -> u64 {
        self.process.0 as u64 * 618_033_989
    }

    fn sabotaged(&self, safeguard: Safeguard) -> bool {
        self.world.state().sabotaged.contains(&safeguard)
    }

    fn submit(&self, token: Token, request: Request) {
        let waiter = Waiter { thread: self.thread, token };
        self.if_alive(|state| match &request {
            Request::Connect { to } => state.start_connect(waiter, to.clone()),
            Request::Accept { .. } | Request::Recv { .. } | Request::Send { .. } => {
                state.start_socket_request(waiter, request);
            }
            Request::Read { disk, .. }
            | Request::Write { disk, .. }
            | Request::Flush { disk }
            | Request::Discard { disk, .. } => {
                let Resource::Disk(id, opener) = resource(disk) else {
                    unreachable!("a disk's request names a socket")
                };
                assert!(opener == self.process, "a disk was used by another process");
                state.start_disk_request(id, waiter, request);
            }
        });
    }

    fn cancel(&self, token: Token) {
        self.if_alive(|state| state.cancel(Waiter { thread: self.thread, token }));
    }

    fn bind(&self, address: &Address) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let bound = self.if_alive(|state| {
            state.handle_signals();
            state.bind(self.process, address)
        });
        let cause = os_error(libc::ESRCH);
        bound.unwrap_or_else(|| Err(BindError::Io { address: format!("{address:?}"), cause }))
    }

    fn shutdown(&self, socket: &Descriptor, how: Shutdown) {
        self.if_alive(|state| match resource(socket) {
            Resource::Socket(id) => state.shutdown_socket(id, how),
            Resource::Listener(id) => state.close_listener(id),
            Resource::Disk(..) => unreachable!("a disk was shut down"),
        });
    }

    fn has_hung_up(&self, socket: &Descriptor) -> bool {
        matches!(resource(socket), Resource::Socket(id) if self.world.state().has_hung_up(id))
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
