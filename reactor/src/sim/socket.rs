//! Established connections, and the paths between hosts that carry them.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;
use std::{io, mem};

use super::ids::{HostId, ProcessId, SocketId, Waiter};
use super::scheduler::{Event, Scheduler};
use crate::driver::SocketRequest::{self, Recv, Send};
use crate::driver::{Outcome, os_error};
use crate::{Buf, BufList, BufMut, Instant};

const NETWORK_DELAY: Duration = Duration::from_micros(100);
const LOOPBACK_DELAY: Duration = Duration::from_micros(10);
/// A sender waits once this much is in transit or unread.
const WINDOW_BYTES: usize = 1 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The delay and faults from one host to another, in one direction.
pub(super) struct NetPath {
    pub(super) delay: Duration,
    pub(super) blocked: bool,
    /// While the path is blocked, connects are refused.
    pub(super) rejects: bool,
    pub(super) flips: u32,
}

pub(super) fn add_waiter(waiters: &mut Vec<Waiter>, waiter: Waiter) {
    if !waiters.contains(&waiter) {
        waiters.push(waiter);
    }
}

enum Packet {
    Data(BufList),
    Fin,
    Reset,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SocketState {
    #[default]
    Open,
    /// The connection was reset. The process still has the socket open, and gets errors.
    Broken,
    Closed,
}

/// One end of a connection: what it has in transit, what it has received, and how it ends.
#[derive(Default)]
pub(super) struct Socket {
    pub(super) process: ProcessId,
    /// `None` for a Unix socket, which no fault of the network touches.
    pub(super) peer_address: Option<SocketAddr>,
    host: HostId,
    state: SocketState,
    /// Sent and not yet delivered, in order, each with its earliest arrival.
    in_transit: VecDeque<(Instant, Packet)>,
    delivery_scheduled: bool,
    window_used_bytes: usize,
    unread: VecDeque<Buf>,
    read_ended: bool,
    write_ended: bool,
    /// This end has sent or received a reset, and sends no other.
    reset_sent: bool,
    readers: Vec<Waiter>,
    writers: Vec<Waiter>,
}

impl Socket {
    pub(super) fn new(process: ProcessId, host: HostId, peer_address: Option<SocketAddr>) -> Self {
        Self { process, peer_address, host, ..Self::default() }
    }
}

/// Both ends of every connection that was ever made, and the paths between their hosts.
#[derive(Default)]
pub(super) struct Sockets {
    sockets: Vec<Socket>,
    paths: BTreeMap<(HostId, HostId), NetPath>,
}

impl Sockets {
    pub(super) fn path(&mut self, from: HostId, to: HostId) -> &mut NetPath {
        let delay = if from == to { LOOPBACK_DELAY } else { NETWORK_DELAY };
        let healthy = NetPath { delay, blocked: false, rejects: false, flips: 0 };
        self.paths.entry((from, to)).or_insert(healthy)
    }

    pub(super) fn reaches(&mut self, scheduler: &Scheduler, from: HostId, to: HostId) -> bool {
        scheduler.hosts[to.0].powered && !self.path(from, to).blocked
    }

    /// Adds the two ends of a connection, and returns the first.
    pub(super) fn add_pair(&mut self, ends: [Socket; 2]) -> SocketId {
        self.sockets.extend(ends);
        SocketId(self.sockets.len() - 2)
    }

    pub(super) fn get(&mut self, id: SocketId) -> &mut Socket {
        &mut self.sockets[id.0]
    }

    /// The hosts that `id` sends from and to.
    fn hosts(&self, id: SocketId) -> (HostId, HostId) {
        (self.sockets[id.0].host, self.sockets[id.peer().0].host)
    }

    /// When a packet that `id` sends now would arrive.
    fn arrival(&mut self, scheduler: &mut Scheduler, id: SocketId) -> Instant {
        let (from, to) = self.hosts(id);
        scheduler.now + scheduler.latency(self.path(from, to).delay)
    }

    pub(super) fn matching(&self, wanted: impl Fn(&Socket) -> bool) -> Vec<SocketId> {
        let sockets = self.sockets.iter().enumerate();
        sockets.filter(|(_, socket)| wanted(socket)).map(|(id, _)| SocketId(id)).collect()
    }

    /// The close of a Unix socket shows at once, ahead of the bytes that are still in transit.
    pub(super) fn has_hung_up(&self, id: SocketId) -> bool {
        let [own, peer] = [id, id.peer()].map(|end| &self.sockets[end.0]);
        let is_peer_closed = peer.write_ended || peer.state == SocketState::Closed;
        own.read_ended
            || own.state != SocketState::Open
            || (own.peer_address.is_none() && is_peer_closed)
    }

    /// `None` if the request must wait. Otherwise this takes its buffers.
    pub(super) fn attempt_transfer(
        &mut self,
        scheduler: &mut Scheduler,
        id: SocketId,
        waiter: Waiter,
        request: &mut SocketRequest,
    ) -> Option<io::Result<Outcome>> {
        let socket = self.get(id);
        let is_open = socket.state == SocketState::Open;
        match request {
            Recv { buf, at, .. } if !socket.unread.is_empty() || socket.read_ended => {
                let bytes = self.recv(scheduler, id, &mut buf[*at..]);
                return Some(Ok(Outcome::Received { buf: mem::take(buf), bytes }));
            }
            Recv { .. } if !is_open => return Some(Err(os_error(libc::ECONNRESET))),
            Recv { .. } => add_waiter(&mut socket.readers, waiter),
            Send { .. } if !is_open || socket.write_ended => {
                return Some(Err(os_error(libc::EPIPE)));
            }
            Send { data, .. } if socket.window_used_bytes < WINDOW_BYTES => {
                return Some(Ok(self.send(scheduler, id, mem::take(data))));
            }
            _ => add_waiter(&mut socket.writers, waiter),
        }
        None
    }

    /// Returns how much of `buf` it has filled.
    fn recv(&mut self, scheduler: &mut Scheduler, id: SocketId, buf: &mut [u8]) -> usize {
        // Now and then a receive stops at an arbitrary byte, as a real one may.
        let first = self.get(id).unread.front().map_or(0, |first| first.len());
        let short = first > 0 && scheduler.rng.u8(..16) == 0;
        let end = if short { buf.len().min(scheduler.rng.usize(1..=first)) } else { buf.len() };
        let unread = &mut self.get(id).unread;
        let mut filled = 0;
        while filled < end
            && let Some(part) = unread.pop_front()
        {
            let len = part.len().min(end - filled);
            buf[filled..filled + len].copy_from_slice(&part[..len]);
            filled += len;
            if len < part.len() {
                unread.push_front(part.slice(len..));
            }
        }
        let sender = self.get(id.peer());
        sender.window_used_bytes -= filled;
        if sender.window_used_bytes <= WINDOW_BYTES / 2 {
            scheduler.retry_all(&mut sender.writers);
        }
        filled
    }

    fn send(&mut self, scheduler: &mut Scheduler, id: SocketId, mut rest: BufList) -> Outcome {
        let socket = self.get(id);
        let room = WINDOW_BYTES - socket.window_used_bytes;
        let mut sent = BufList::new();
        if rest.len() <= room {
            sent = mem::take(&mut rest);
        } else {
            for part in &rest {
                sent.push(part.slice(..part.len().min(room - sent.len())));
            }
            rest.advance(room);
        }
        socket.window_used_bytes += sent.len();
        let (is_tcp, (from, to)) = (socket.peer_address.is_some(), self.hosts(id));
        if is_tcp && self.path(from, to).flips > 0 {
            self.path(from, to).flips -= 1;
            let mut damaged = BufMut::copy_from(&sent.into_contiguous());
            let at = scheduler.rng.usize(..damaged.len());
            damaged[at] ^= 1 << scheduler.rng.u8(..8);
            sent = damaged.into();
        }
        scheduler.record_data(&sent);
        self.transmit(scheduler, id, Packet::Data(sent));
        Outcome::Sent { rest }
    }

    fn transmit(&mut self, scheduler: &mut Scheduler, id: SocketId, packet: Packet) {
        let arrival = self.arrival(scheduler, id);
        self.get(id).in_transit.push_back((arrival, packet));
        self.schedule_delivery(scheduler, id);
    }

    fn schedule_delivery(&mut self, scheduler: &mut Scheduler, id: SocketId) {
        let socket = self.get(id);
        if let Some(&(arrival, _)) = socket.in_transit.front()
            && !mem::replace(&mut socket.delivery_scheduled, true)
        {
            scheduler.schedule(arrival, Event::Deliver(id));
        }
    }

    pub(super) fn deliver(&mut self, scheduler: &mut Scheduler, id: SocketId) {
        self.get(id).delivery_scheduled = false;
        let (from, to) = self.hosts(id);
        if self.get(id).peer_address.is_some() && !self.reaches(scheduler, from, to) {
            return;
        }
        while self.sockets[id.0].in_transit.front().is_some_and(|(at, _)| *at <= scheduler.now) {
            let (_, packet) = self.get(id).in_transit.pop_front().expect("a packet");
            let peer = self.get(id.peer());
            match packet {
                Packet::Data(data) if peer.state == SocketState::Open => peer.unread.extend(data),
                Packet::Data(_) => self.answer_with_reset(scheduler, id.peer()),
                Packet::Fin => peer.read_ended |= peer.state == SocketState::Open,
                Packet::Reset => self.reset(scheduler, id.peer()),
            }
        }
        scheduler.retry_all(&mut self.get(id.peer()).readers);
        self.schedule_delivery(scheduler, id);
    }

    /// Resumes delivery on stalled streams, each after its own delay.
    pub(super) fn restart_stalled(&mut self, scheduler: &mut Scheduler) {
        for id in self.matching(|it| !it.in_transit.is_empty() && !it.delivery_scheduled) {
            let at = self.arrival(scheduler, id);
            self.get(id).delivery_scheduled = true;
            scheduler.schedule(at, Event::Deliver(id));
        }
    }

    pub(super) fn answer_with_reset(&mut self, scheduler: &mut Scheduler, id: SocketId) {
        let powered = scheduler.hosts[self.sockets[id.0].host.0].powered;
        if powered && !mem::replace(&mut self.get(id).reset_sent, true) {
            self.transmit(scheduler, id, Packet::Reset);
        }
    }

    /// Resets one end. What it has already received can still be read.
    fn reset(&mut self, scheduler: &mut Scheduler, id: SocketId) {
        let socket = self.get(id);
        socket.reset_sent = true;
        socket.in_transit.clear();
        if socket.state == SocketState::Open {
            socket.state = SocketState::Broken;
            scheduler.retry_all(&mut socket.readers);
            scheduler.retry_all(&mut socket.writers);
        }
    }

    pub(super) fn shutdown(&mut self, scheduler: &mut Scheduler, id: SocketId, how: Shutdown) {
        let socket = self.get(id);
        socket.read_ended |= how == Shutdown::Both;
        if socket.state == SocketState::Open && !mem::replace(&mut socket.write_ended, true) {
            self.transmit(scheduler, id, Packet::Fin);
        }
        scheduler.retry_all(&mut self.get(id).readers);
        scheduler.retry_all(&mut self.get(id).writers);
    }

    pub(super) fn close(&mut self, scheduler: &mut Scheduler, id: SocketId, abruptly: bool) {
        if self.get(id).state == SocketState::Closed {
            return;
        }
        let unread = mem::take(&mut self.get(id).unread);
        if abruptly || !unread.is_empty() {
            self.answer_with_reset(scheduler, id);
        } else {
            self.shutdown(scheduler, id, Shutdown::Both);
        }
        self.get(id).state = SocketState::Closed;
    }

    /// Drops what a host had yet to put on the wire when it lost power.
    pub(super) fn drop_unsent_on(&mut self, scheduler: &mut Scheduler, host: HostId) {
        for id in self.matching(|socket| socket.host == host && !socket.in_transit.is_empty()) {
            let left = scheduler.rng.usize(..=self.sockets[id.0].in_transit.len());
            let socket = self.get(id);
            socket.in_transit.truncate(left);
            socket.in_transit.retain(|(_, packet)| matches!(packet, Packet::Data(_)));
            socket.reset_sent = false;
        }
    }

    /// A peer that has nothing to send learns of the power cut only from a keep-alive.
    pub(super) fn schedule_keep_alives(&mut self, scheduler: &mut Scheduler, host: HostId) {
        for id in self.matching(|socket| socket.host == host && !socket.reset_sent) {
            if self.get(id.peer()).state == SocketState::Open {
                scheduler.schedule(scheduler.now + KEEP_ALIVE, Event::KeepAlive(id));
            }
        }
    }

    pub(super) fn break_connections(
        &mut self,
        scheduler: &mut Scheduler,
        from: HostId,
        to: HostId,
        late: Option<Duration>,
    ) {
        let mut broken = self.matching(|it| it.peer_address.is_some());
        broken.retain(|&id| self.hosts(id) == (from, to));
        for id in broken {
            let Some(delay) = late else {
                self.reset(scheduler, id);
                self.reset(scheduler, id.peer());
                continue;
            };
            // Within one host both ends match, and the first is taken as the sender.
            if self.get(id).state != SocketState::Open || self.get(id.peer()).reset_sent {
                continue;
            }
            let mut delayed = mem::take(&mut self.get(id).in_transit);
            self.reset(scheduler, id);
            delayed.push_back((scheduler.now, Packet::Reset));
            delayed.iter_mut().for_each(|(arrival, _)| *arrival = scheduler.now + delay);
            self.get(id).in_transit = delayed;
            self.schedule_delivery(scheduler, id);
        }
    }
}
