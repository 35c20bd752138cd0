//! The indices by which the parts of a simulation refer to each other.

use crate::driver::Token;

/// An index into `Scheduler::hosts`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HostId(pub(super) usize);

/// An index into `Scheduler::processes`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProcessId(pub(super) usize);

/// An index into `Scheduler::threads`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ThreadId(pub(super) usize);

/// An index into `State::devices`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DeviceId(pub(super) usize);

/// An index into `Network::listeners`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ListenerId(pub(super) usize);

/// An index into `Sockets::sockets`. The two ends of a connection are adjacent.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SocketId(pub(super) usize);

impl SocketId {
    pub(super) fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// What a simulated descriptor refers to.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Socket(SocketId),
    Listener(ListenerId),
    Disk(DeviceId, ProcessId),
}

/// The thread and token to which a request's completion goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Waiter {
    pub(super) thread: ThreadId,
    pub(super) token: Token,
}
