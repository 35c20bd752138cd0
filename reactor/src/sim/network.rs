//! The simulated network: paths between hosts, listeners, and making connections.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::driver::{Resource, resource};
use super::socket::{Socket, SocketId};
use super::state::{Event, HostId, ProcessId, State, ThreadId, Waiter};
use crate::driver::{Address, Descriptor, Outcome, Request, os_error};
use crate::net::BindError;

const NETWORK_DELAY: Duration = Duration::from_micros(100);
const LOOPBACK_DELAY: Duration = Duration::from_micros(10);
const FIRST_EPHEMERAL_PORT: u16 = 32768;
/// As in Linux: after 1 s, doubling, for 127 s in all.
const SYN_RETRIES: u32 = 7;

/// The delay and faults from one host to another, in one direction.
pub(super) struct NetPath {
    pub(super) delay: Duration,
    pub(super) blocked: bool,
    /// While the path is blocked, connects are refused.
    pub(super) rejects: bool,
    pub(super) flips: u32,
}

/// An index into `Network::listeners`.
#[derive(Clone, Copy)]
pub(super) struct ListenerId(usize);

struct SimListener {
    process: ProcessId,
    /// `None` once closed.
    key: Option<(HostId, Address)>,
    backlog: VecDeque<SocketId>,
    waiters: Vec<Waiter>,
}

struct Connecting {
    waiter: Waiter,
    to: Address,
    retries: u32,
}

/// All simulated paths, sockets and listeners.
#[derive(Default)]
pub(super) struct Network {
    pub(super) paths: BTreeMap<(HostId, HostId), NetPath>,
    pub(super) sockets: Vec<Socket>,
    listeners: Vec<SimListener>,
    /// A TCP address is keyed with its host's own IP, however it was written.
    bound: BTreeMap<(HostId, Address), ListenerId>,
    connecting: BTreeMap<u64, Connecting>,
}

/// The result of trying a socket request: it has completed, or must wait.
pub(super) enum AttemptResult {
    Complete(io::Result<Outcome>),
    Blocked(Request),
}

pub(super) fn add_waiter(waiters: &mut Vec<Waiter>, waiter: Waiter) {
    if !waiters.contains(&waiter) {
        waiters.push(waiter);
    }
}

impl State {
    pub(super) fn net_path(&mut self, from: HostId, to: HostId) -> &mut NetPath {
        let delay = if from == to { LOOPBACK_DELAY } else { NETWORK_DELAY };
        let healthy = NetPath { delay, blocked: false, rejects: false, flips: 0 };
        self.network.paths.entry((from, to)).or_insert(healthy)
    }

    pub(super) fn transit_time(&mut self, from: HostId, to: HostId) -> Duration {
        let typical = self.net_path(from, to).delay;
        self.latency(typical)
    }

    pub(super) fn reaches(&mut self, from: HostId, to: HostId) -> bool {
        self.hosts[to.0].powered && !self.net_path(from, to).blocked
    }

    /// The host that `address` means on `from`, and the address in its form as a key.
    fn resolve(&self, from: HostId, address: &Address) -> Option<(HostId, Address)> {
        let Address::Tcp(address) = address else { return Some((from, address.clone())) };
        let host = if address.ip().is_loopback() || address.ip().is_unspecified() {
            from
        } else {
            HostId(self.hosts.iter().position(|host| host.ip == address.ip())?)
        };
        Some((host, Address::Tcp(SocketAddr::new(self.hosts[host.0].ip, address.port()))))
    }

    pub(super) fn bind(
        &mut self,
        process: ProcessId,
        address: &Address,
    ) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let (host, ip) = (self.processes[process.0].host, |host: HostId| self.hosts[host.0].ip);
        let is_free = |key: &Address| !self.network.bound.contains_key(&(host, key.clone()));
        let (key, local) = match address {
            Address::Unix(_) if is_free(address) => (address.clone(), None),
            Address::Unix(path) => return Err(BindError::SocketInUse(path.clone())),
            Address::Tcp(asked) => {
                if self.resolve(host, address).is_none_or(|(owner, _)| owner != host) {
                    return Err(BindError::NotLocal(*asked));
                }
                let key = |port| Address::Tcp(SocketAddr::new(ip(host), port));
                let mut ports = match asked.port() {
                    0 => FIRST_EPHEMERAL_PORT..=u16::MAX,
                    port => port..=port,
                };
                let port = ports.find(|port| is_free(&key(*port)));
                let port = port.ok_or(BindError::PortTaken(*asked))?;
                (key(port), Some(SocketAddr::new(asked.ip(), port)))
            }
        };
        let id = ListenerId(self.network.listeners.len());
        self.network.bound.insert((host, key.clone()), id);
        let (key, backlog, waiters) = (Some((host, key)), VecDeque::new(), Vec::new());
        self.network.listeners.push(SimListener { process, key, backlog, waiters });
        Ok((self.new_descriptor(Resource::Listener(id)), local))
    }

    pub(super) fn close_listener(&mut self, id: ListenerId) {
        let listener = &mut self.network.listeners[id.0];
        let Some(key) = listener.key.take() else { return };
        self.network.bound.remove(&key);
        for unaccepted in std::mem::take(&mut listener.backlog) {
            self.close_socket(unaccepted, true);
        }
    }

    pub(super) fn close_sockets_of(&mut self, process: ProcessId) {
        let threads = &self.threads;
        self.network.connecting.retain(|_, it| threads[it.waiter.thread.0].process != process);
        for id in 0..self.network.listeners.len() {
            if self.network.listeners[id].process == process {
                self.close_listener(ListenerId(id));
            }
        }
        for id in self.sockets_where(|socket| socket.process == process) {
            self.close_socket(id, true);
        }
    }

    fn host_of(&self, thread: ThreadId) -> HostId {
        self.processes[self.threads[thread.0].process.0].host
    }

    pub(super) fn start_connect(&mut self, waiter: Waiter, to: Address) {
        let from = self.host_of(waiter.thread);
        let host = self.resolve(from, &to).map_or(from, |(host, _)| host);
        // The floor lets a server that was started at the same moment begin to listen.
        let round_trip = self.transit_time(from, host) + self.transit_time(host, from);
        let at = self.now + round_trip.max(self.scheduling_delay * 12);
        let serial = self.next_serial();
        self.network.connecting.insert(serial, Connecting { waiter, to, retries: 0 });
        self.schedule(at, Event::Connect(serial));
    }

    pub(super) fn attempt_connect(&mut self, serial: u64) {
        let Some(mut connecting) = self.network.connecting.remove(&serial) else { return };
        let (waiter, from) = (connecting.waiter, self.host_of(connecting.waiter.thread));
        let key = self.resolve(from, &connecting.to);
        if key.as_ref().is_some_and(|&(to, _)| self.net_path(from, to).rejects) {
            return self.complete(waiter, Err(os_error(libc::ECONNREFUSED)));
        }
        let key = key.filter(|(to, address)| {
            matches!(address, Address::Unix(_))
                || (self.reaches(from, *to) && self.reaches(*to, from))
        });
        let Some(key) = key else {
            if connecting.retries == SYN_RETRIES {
                return self.complete(waiter, Err(os_error(libc::ETIMEDOUT)));
            }
            let at = self.now + Duration::from_secs(1 << connecting.retries);
            connecting.retries += 1;
            self.network.connecting.insert(serial, connecting);
            return self.schedule(at, Event::Connect(serial));
        };
        let Some(&listener) = self.network.bound.get(&key) else {
            return self.complete(waiter, Err(os_error(libc::ECONNREFUSED)));
        };
        let server_address = match connecting.to {
            Address::Tcp(address) => Some(address),
            Address::Unix(_) => None,
        };
        let port = self.rng.u16(FIRST_EPHEMERAL_PORT..);
        let client_address = server_address.map(|_| SocketAddr::new(self.hosts[from.0].ip, port));
        let client = SocketId(self.network.sockets.len());
        let listener = &mut self.network.listeners[listener.0];
        self.network.sockets.extend([
            Socket::new(self.threads[waiter.thread.0].process, from, key.0, server_address),
            Socket::new(listener.process, key.0, from, client_address),
        ]);
        listener.backlog.push_back(client.peer());
        for acceptor in std::mem::take(&mut listener.waiters) {
            self.retry(acceptor);
        }
        self.complete(waiter, Ok(self.connected(client)));
    }

    fn connected(&self, id: SocketId) -> Outcome {
        let peer = self.network.sockets[id.0].peer_address;
        Outcome::Connected { socket: self.new_descriptor(Resource::Socket(id)), peer }
    }

    /// As with io_uring, the request is first tried when its thread's turn ends.
    pub(super) fn start_socket_request(&mut self, waiter: Waiter, request: Request) {
        let requests = &mut self.threads[waiter.thread.0].requests;
        if requests.len() <= waiter.token.0 {
            requests.resize_with(waiter.token.0 + 1, || None);
        }
        requests[waiter.token.0] = Some(request);
        self.retry(waiter);
    }

    /// Harmless if the waiter's request is gone, or its token reused.
    pub(super) fn retry(&mut self, waiter: Waiter) {
        self.threads[waiter.thread.0].to_attempt.push(waiter.token);
        self.wake(waiter.thread);
    }

    pub(super) fn attempt_socket_requests(&mut self, thread: ThreadId) {
        // An attempt may add to the list.
        let mut next = 0;
        while let Some(&token) = self.threads[thread.0].to_attempt.get(next) {
            self.attempt(Waiter { thread, token });
            next += 1;
        }
        self.threads[thread.0].to_attempt.clear();
    }

    fn take_request(&mut self, waiter: Waiter) -> Option<Request> {
        self.threads[waiter.thread.0].requests.get_mut(waiter.token.0)?.take()
    }

    fn attempt(&mut self, waiter: Waiter) {
        let Some(request) = self.take_request(waiter) else { return };
        let (Request::Accept { listener: descriptor }
        | Request::Recv { socket: descriptor, .. }
        | Request::Send { socket: descriptor, .. }) = &request
        else {
            unreachable!("a disk's request reached a socket")
        };
        let attempt = match resource(descriptor) {
            Resource::Socket(id) => self.attempt_transfer(id, waiter, request),
            Resource::Listener(id) => match self.network.listeners[id.0].backlog.pop_front() {
                Some(socket) => AttemptResult::Complete(Ok(self.connected(socket))),
                None => {
                    add_waiter(&mut self.network.listeners[id.0].waiters, waiter);
                    AttemptResult::Blocked(request)
                }
            },
            Resource::Disk(..) => unreachable!("a socket's request names a disk"),
        };
        match attempt {
            AttemptResult::Complete(result) => self.complete(waiter, result),
            AttemptResult::Blocked(request) => {
                self.threads[waiter.thread.0].requests[waiter.token.0] = Some(request);
            }
        }
    }

    pub(super) fn cancel(&mut self, waiter: Waiter) {
        // As with io_uring, a cancellation can come too late.
        self.attempt(waiter);
        let connects = self.network.connecting.len();
        self.network.connecting.retain(|_, connecting| connecting.waiter != waiter);
        if let Some(request) = self.take_request(waiter) {
            self.complete(waiter, Ok(Outcome::Cancelled(request)));
        } else if self.network.connecting.len() < connects {
            self.complete(waiter, Err(os_error(libc::ECANCELED)));
        }
    }
}
