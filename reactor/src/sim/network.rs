//! The simulated network: listeners, making connections, and the requests that wait for sockets.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::ids::{HostId, ListenerId, ProcessId, Resource, SocketId, ThreadId, Waiter};
use super::scheduler::{Event, HostState, Scheduler, resource};
use super::socket::{Socket, Sockets, add_waiter};
use crate::driver::{Address, Descriptor, Outcome, SocketRequest, os_error};
use crate::error::BindError;

const FIRST_EPHEMERAL_PORT: u16 = 32768;
/// As in Linux: after 1 s, doubling, for 127 s in all.
const SYN_RETRIES: u32 = 7;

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

/// All simulated listeners and connections.
#[derive(Default)]
pub(super) struct Network {
    pub(super) sockets: Sockets,
    listeners: Vec<SimListener>,
    /// A TCP address is keyed with its host's own IP, however it was written.
    bound: BTreeMap<(HostId, Address), ListenerId>,
    connecting: BTreeMap<u64, Connecting>,
}

/// The host that `address` means on `from`, and the address in its form as a key.
fn resolve(hosts: &[HostState], from: HostId, address: &Address) -> Option<(HostId, Address)> {
    let Address::Tcp(address) = address else { return Some((from, address.clone())) };
    let host = if address.ip().is_loopback() || address.ip().is_unspecified() {
        from
    } else {
        HostId(hosts.iter().position(|host| host.ip == address.ip())?)
    };
    Some((host, Address::Tcp(SocketAddr::new(hosts[host.0].ip, address.port()))))
}

impl Network {
    pub(super) fn bind(
        &mut self,
        scheduler: &Scheduler,
        process: ProcessId,
        address: &Address,
    ) -> Result<(Descriptor, Option<SocketAddr>), BindError> {
        let host = scheduler.processes[process.0].host;
        let is_free = |key: &Address| !self.bound.contains_key(&(host, key.clone()));
        let (key, local) = match address {
            Address::Unix(_) if is_free(address) => (address.clone(), None),
            Address::Unix(path) => return Err(BindError::SocketInUse(path.clone())),
            Address::Tcp(asked) => {
                if resolve(&scheduler.hosts, host, address).is_none_or(|(owner, _)| owner != host) {
                    return Err(BindError::NotLocal(*asked));
                }
                let key = |port| Address::Tcp(SocketAddr::new(scheduler.hosts[host.0].ip, port));
                let mut ports = match asked.port() {
                    0 => FIRST_EPHEMERAL_PORT..=u16::MAX,
                    port => port..=port,
                };
                let port = ports.find(|port| is_free(&key(*port)));
                let port = port.ok_or(BindError::PortTaken(*asked))?;
                (key(port), Some(SocketAddr::new(asked.ip(), port)))
            }
        };
        let id = ListenerId(self.listeners.len());
        self.bound.insert((host, key.clone()), id);
        let (key, backlog, waiters) = (Some((host, key)), VecDeque::new(), Vec::new());
        self.listeners.push(SimListener { process, key, backlog, waiters });
        Ok((scheduler.new_descriptor(Resource::Listener(id)), local))
    }

    pub(super) fn close_listener(&mut self, scheduler: &mut Scheduler, id: ListenerId) {
        let listener = &mut self.listeners[id.0];
        let Some(key) = listener.key.take() else { return };
        self.bound.remove(&key);
        for unaccepted in std::mem::take(&mut listener.backlog) {
            self.sockets.close(scheduler, unaccepted, true);
        }
    }

    pub(super) fn close_sockets_of(&mut self, scheduler: &mut Scheduler, process: ProcessId) {
        let threads = &scheduler.threads;
        self.connecting.retain(|_, it| threads[it.waiter.thread.0].process != process);
        for id in 0..self.listeners.len() {
            if self.listeners[id].process == process {
                self.close_listener(scheduler, ListenerId(id));
            }
        }
        for id in self.sockets.matching(|socket| socket.process == process) {
            self.sockets.close(scheduler, id, true);
        }
    }

    pub(super) fn start_connect(&mut self, scheduler: &mut Scheduler, waiter: Waiter, to: Address) {
        let from = scheduler.host_of(waiter.thread);
        let host = resolve(&scheduler.hosts, from, &to).map_or(from, |(host, _)| host);
        // The floor lets a server that was started at the same moment begin to listen.
        let outward = scheduler.latency(self.sockets.path(from, host).delay);
        let round_trip = outward + scheduler.latency(self.sockets.path(host, from).delay);
        let at = scheduler.now + round_trip.max(scheduler.scheduling_delay * 12);
        let serial = scheduler.next_serial();
        self.connecting.insert(serial, Connecting { waiter, to, retries: 0 });
        scheduler.schedule(at, Event::Connect(serial));
    }

    pub(super) fn attempt_connect(&mut self, scheduler: &mut Scheduler, serial: u64) {
        let Some(mut connecting) = self.connecting.remove(&serial) else { return };
        let (waiter, from) = (connecting.waiter, scheduler.host_of(connecting.waiter.thread));
        let key = resolve(&scheduler.hosts, from, &connecting.to);
        if key.as_ref().is_some_and(|&(to, _)| self.sockets.path(from, to).rejects) {
            return scheduler.complete(waiter, Err(os_error(libc::ECONNREFUSED)));
        }
        let key = key.filter(|(to, address)| {
            matches!(address, Address::Unix(_))
                || (self.sockets.reaches(scheduler, from, *to)
                    && self.sockets.reaches(scheduler, *to, from))
        });
        let Some(key) = key else {
            if connecting.retries == SYN_RETRIES {
                return scheduler.complete(waiter, Err(os_error(libc::ETIMEDOUT)));
            }
            let at = scheduler.now + Duration::from_secs(1 << connecting.retries);
            connecting.retries += 1;
            self.connecting.insert(serial, connecting);
            return scheduler.schedule(at, Event::Connect(serial));
        };
        let Some(&listener) = self.bound.get(&key) else {
            return scheduler.complete(waiter, Err(os_error(libc::ECONNREFUSED)));
        };
        let server_address = match connecting.to {
            Address::Tcp(address) => Some(address),
            Address::Unix(_) => None,
        };
        let port = scheduler.rng.u16(FIRST_EPHEMERAL_PORT..);
        let client_address =
            server_address.map(|_| SocketAddr::new(scheduler.hosts[from.0].ip, port));
        let listener = &mut self.listeners[listener.0];
        let client = self.sockets.add_pair([
            Socket::new(scheduler.threads[waiter.thread.0].process, from, server_address),
            Socket::new(listener.process, key.0, client_address),
        ]);
        listener.backlog.push_back(client.peer());
        listener.waiters.drain(..).for_each(|acceptor| scheduler.retry(acceptor));
        scheduler.complete(waiter, Ok(self.connected(scheduler, client)));
    }

    fn connected(&mut self, scheduler: &Scheduler, id: SocketId) -> Outcome {
        let peer = self.sockets.get(id).peer_address;
        Outcome::Connected { socket: scheduler.new_descriptor(Resource::Socket(id)), peer }
    }

    pub(super) fn attempt_requests(&mut self, scheduler: &mut Scheduler, thread: ThreadId) {
        // An attempt may add to the list.
        let mut next = 0;
        while let Some(&token) = scheduler.threads[thread.0].to_attempt.get(next) {
            self.attempt(scheduler, Waiter { thread, token });
            next += 1;
        }
        scheduler.threads[thread.0].to_attempt.clear();
    }

    fn attempt(&mut self, scheduler: &mut Scheduler, waiter: Waiter) {
        let requests = &mut scheduler.threads[waiter.thread.0].requests;
        let Some(mut request) = requests.remove(&waiter.token) else { return };
        let (SocketRequest::Accept { listener: descriptor }
        | SocketRequest::Recv { socket: descriptor, .. }
        | SocketRequest::Send { socket: descriptor, .. }) = &request
        else {
            unreachable!("a connect waits for no socket")
        };
        let result = match resource(descriptor) {
            Resource::Socket(id) => {
                self.sockets.attempt_transfer(scheduler, id, waiter, &mut request)
            }
            Resource::Listener(id) => {
                let listener = &mut self.listeners[id.0];
                if listener.backlog.is_empty() {
                    add_waiter(&mut listener.waiters, waiter);
                }
                listener.backlog.pop_front().map(|socket| Ok(self.connected(scheduler, socket)))
            }
            Resource::Disk(..) => unreachable!("a socket's request names a disk"),
        };
        match result {
            Some(result) => scheduler.complete(waiter, result),
            None => drop(scheduler.threads[waiter.thread.0].requests.insert(waiter.token, request)),
        }
    }

    pub(super) fn cancel(&mut self, scheduler: &mut Scheduler, waiter: Waiter) {
        // As with io_uring, a cancellation can come too late.
        self.attempt(scheduler, waiter);
        let connects = self.connecting.len();
        self.connecting.retain(|_, connecting| connecting.waiter != waiter);
        if let Some(request) = scheduler.threads[waiter.thread.0].requests.remove(&waiter.token) {
            scheduler.complete(waiter, Ok(Outcome::Cancelled(request)));
        } else if self.connecting.len() < connects {
            scheduler.complete(waiter, Err(os_error(libc::ECANCELED)));
        }
    }
}
