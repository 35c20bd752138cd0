//! One end of a connection: what it has in transit, what it has received, and how it ends.

use std::collections::VecDeque;
use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use super::network::{AttemptResult, add_waiter};
use super::state::{Event, HostId, ProcessId, State, Waiter};
use crate::driver::{Outcome, Request, os_error};
use crate::{Buf, BufList, BufMut, Instant};

/// A sender waits once this much is in transit or unread.
const WINDOW_BYTES: usize = 1 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// An index into `Network::sockets`. The two ends of a connection are adjacent.
#[derive(Clone, Copy)]
pub(super) struct SocketId(pub(super) usize);

impl SocketId {
    pub(super) fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }
}

enum Packet {
    Data(BufList),
    Fin,
    Reset,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SocketState {
    Open,
    /// The connection was reset. The process still has the socket open, and gets errors.
    Broken,
    Closed,
}

/// One end of a simulated connection.
pub(super) struct Socket {
    pub(super) process: ProcessId,
    /// `None` for a Unix socket, which no fault of the network touches.
    pub(super) peer_address: Option<SocketAddr>,
    host: HostId,
    peer_host: HostId,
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
    pub(super) fn new(
        process: ProcessId,
        host: HostId,
        peer_host: HostId,
        peer_address: Option<SocketAddr>,
    ) -> Self {
        Self {
            process,
            peer_address,
            host,
            peer_host,
            state: SocketState::Open,
            in_transit: VecDeque::new(),
            delivery_scheduled: false,
            window_used_bytes: 0,
            unread: VecDeque::new(),
            read_ended: false,
            write_ended: false,
            reset_sent: false,
            readers: Vec::new(),
            writers: Vec::new(),
        }
    }
}

impl State {
    fn socket(&mut self, id: SocketId) -> &mut Socket {
        &mut self.network.sockets[id.0]
    }

    pub(super) fn sockets_where(&self, wanted: impl Fn(&Socket) -> bool) -> Vec<SocketId> {
        let sockets = self.network.sockets.iter().enumerate();
        sockets.filter(|(_, socket)| wanted(socket)).map(|(id, _)| SocketId(id)).collect()
    }

    /// The close of a Unix socket shows at once, ahead of the bytes that are still in transit.
    pub(super) fn has_hung_up(&self, id: SocketId) -> bool {
        let [own, peer] = [id, id.peer()].map(|end| &self.network.sockets[end.0]);
        let is_peer_closed = peer.write_ended || peer.state == SocketState::Closed;
        own.read_ended
            || own.state != SocketState::Open
            || (own.peer_address.is_none() && is_peer_closed)
    }

    fn retry_readers(&mut self, id: SocketId) {
        while let Some(waiter) = self.socket(id).readers.pop() {
            self.retry(waiter);
        }
    }

    fn retry_writers(&mut self, id: SocketId) {
        while let Some(waiter) = self.socket(id).writers.pop() {
            self.retry(waiter);
        }
    }

    pub(super) fn attempt_transfer(
        &mut self,
        id: SocketId,
        waiter: Waiter,
        request: Request,
    ) -> AttemptResult {
        let socket = self.socket(id);
        let is_open = socket.state == SocketState::Open;
        AttemptResult::Complete(match request {
            Request::Recv { buf, at, .. } if !socket.unread.is_empty() || socket.read_ended => {
                Ok(self.recv(id, buf, at))
            }
            Request::Recv { .. } if !is_open => Err(os_error(libc::ECONNRESET)),
            Request::Recv { .. } => {
                add_waiter(&mut socket.readers, waiter);
                return AttemptResult::Blocked(request);
            }
            Request::Send { .. } if !is_open || socket.write_ended => Err(os_error(libc::EPIPE)),
            Request::Send { data, .. } if socket.window_used_bytes < WINDOW_BYTES => {
                Ok(self.send(id, data))
            }
            _ => {
                add_waiter(&mut socket.writers, waiter);
                return AttemptResult::Blocked(request);
            }
        })
    }

    fn recv(&mut self, id: SocketId, mut buf: BufMut, at: usize) -> Outcome {
        // Now and then a receive stops at an arbitrary byte, as a real one may.
        let first = self.socket(id).unread.front().map_or(0, |first| first.len());
        let short = first > 0 && self.rng.u8(..16) == 0;
        let end = if short { buf.len().min(at + self.rng.usize(1..=first)) } else { buf.len() };
        let unread = &mut self.socket(id).unread;
        let mut filled = at;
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
        let sender = self.socket(id.peer());
        sender.window_used_bytes -= filled - at;
        if sender.window_used_bytes <= WINDOW_BYTES / 2 {
            self.retry_writers(id.peer());
        }
        Outcome::Received { buf, bytes: filled - at }
    }

    fn send(&mut self, id: SocketId, mut rest: BufList) -> Outcome {
        let socket = self.socket(id);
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
        let (from, to, is_tcp) = (socket.host, socket.peer_host, socket.peer_address.is_some());
        if is_tcp && self.net_path(from, to).flips > 0 {
            self.net_path(from, to).flips -= 1;
            let mut damaged = BufMut::copy_from(&sent.into_contiguous());
            let at = self.rng.usize(..damaged.len());
            damaged[at] ^= 1 << self.rng.u8(..8);
            sent = damaged.into();
        }
        self.record_data(&sent);
        self.transmit(id, Packet::Data(sent));
        Outcome::Sent { rest }
    }

    fn transmit(&mut self, id: SocketId, packet: Packet) {
        let Socket { host, peer_host, .. } = *self.socket(id);
        let arrival = self.now + self.transit_time(host, peer_host);
        self.socket(id).in_transit.push_back((arrival, packet));
        self.schedule_delivery(id);
    }

    fn schedule_delivery(&mut self, id: SocketId) {
        let socket = self.socket(id);
        if let Some(&(arrival, _)) = socket.in_transit.front()
            && !mem::replace(&mut socket.delivery_scheduled, true)
        {
            self.schedule(arrival, Event::Deliver(id));
        }
    }

    pub(super) fn deliver(&mut self, id: SocketId) {
        self.socket(id).delivery_scheduled = false;
        let Socket { host, peer_host, peer_address, .. } = *self.socket(id);
        if peer_address.is_some() && !self.reaches(host, peer_host) {
            return;
        }
        while self.network.sockets[id.0].in_transit.front().is_some_and(|(at, _)| *at <= self.now) {
            let (_, packet) = self.socket(id).in_transit.pop_front().expect("a packet");
            let peer = self.socket(id.peer());
            match packet {
                Packet::Data(data) if peer.state == SocketState::Open => peer.unread.extend(data),
                Packet::Data(_) => self.answer_with_reset(id.peer()),
                Packet::Fin => peer.read_ended |= peer.state == SocketState::Open,
                Packet::Reset => self.break_socket(id.peer()),
            }
        }
        self.retry_readers(id.peer());
        self.schedule_delivery(id);
    }

    /// Resumes delivery on stalled streams, each after its own delay.
    pub(super) fn restart_stalled(&mut self) {
        for id in self.sockets_where(|it| !it.in_transit.is_empty() && !it.delivery_scheduled) {
            let Socket { host, peer_host, .. } = *self.socket(id);
            let at = self.now + self.transit_time(host, peer_host);
            self.socket(id).delivery_scheduled = true;
            self.schedule(at, Event::Deliver(id));
        }
    }

    pub(super) fn answer_with_reset(&mut self, id: SocketId) {
        let powered = self.hosts[self.network.sockets[id.0].host.0].powered;
        if powered && !mem::replace(&mut self.socket(id).reset_sent, true) {
            self.transmit(id, Packet::Reset);
        }
    }

    /// Resets one end. What it has already received can still be read.
    fn break_socket(&mut self, id: SocketId) {
        let socket = self.socket(id);
        socket.reset_sent = true;
        socket.in_transit.clear();
        if socket.state == SocketState::Open {
            socket.state = SocketState::Broken;
            self.retry_readers(id);
            self.retry_writers(id);
        }
    }

    pub(super) fn shutdown_socket(&mut self, id: SocketId, how: Shutdown) {
        let socket = self.socket(id);
        socket.read_ended |= how == Shutdown::Both;
        if socket.state == SocketState::Open && !mem::replace(&mut socket.write_ended, true) {
            self.transmit(id, Packet::Fin);
        }
        self.retry_readers(id);
        self.retry_writers(id);
    }

    pub(super) fn close_socket(&mut self, id: SocketId, abruptly: bool) {
        if self.socket(id).state == SocketState::Closed {
            return;
        }
        let unread = mem::take(&mut self.socket(id).unread);
        if abruptly || !unread.is_empty() {
            self.answer_with_reset(id);
        } else {
            self.shutdown_socket(id, Shutdown::Both);
        }
        self.socket(id).state = SocketState::Closed;
    }

    /// Drops what a host had yet to put on the wire when it lost power.
    pub(super) fn drop_unsent_on(&mut self, host: HostId) {
        for id in self.sockets_where(|socket| socket.host == host && !socket.in_transit.is_empty())
        {
            let left = self.rng.usize(..=self.network.sockets[id.0].in_transit.len());
            let socket = self.socket(id);
            socket.in_transit.truncate(left);
            socket.in_transit.retain(|(_, packet)| matches!(packet, Packet::Data(_)));
            socket.reset_sent = false;
        }
    }

    /// A peer that has nothing to send learns of the power cut only from a keep-alive.
    pub(super) fn schedule_keep_alives(&mut self, host: HostId) {
        for id in self.sockets_where(|socket| socket.host == host && !socket.reset_sent) {
            if self.socket(id.peer()).state == SocketState::Open {
                self.schedule(self.now + KEEP_ALIVE, Event::KeepAlive(id));
            }
        }
    }

    pub(super) fn break_connections(&mut self, from: HostId, to: HostId, late: Option<Duration>) {
        let between = |it: &Socket| (it.host, it.peer_host) == (from, to);
        for id in self.sockets_where(|it| between(it) && it.peer_address.is_some()) {
            let Some(delay) = late else {
                self.break_socket(id);
                self.break_socket(id.peer());
                continue;
            };
            // Within one host both ends match, and the first is taken as the sender.
            if self.socket(id).state != SocketState::Open || self.socket(id.peer()).reset_sent {
                continue;
            }
            let mut delayed = mem::take(&mut self.socket(id).in_transit);
            self.break_socket(id);
            delayed.push_back((self.now, Packet::Reset));
            delayed.iter_mut().for_each(|(arrival, _)| *arrival = self.now + delay);
            self.socket(id).in_transit = delayed;
            self.schedule_delivery(id);
        }
    }
}
