//! The state of the simulated world, and its event queue. No task runs while it is borrowed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use slab::Slab;

use super::device::{Device, DeviceId};
use super::driver::Signals;
use super::network::Network;
use super::socket::SocketId;
use crate::driver::{Outcome, Request, Token};
use crate::executor::{Core, Idle};
use crate::{BufList, Instant, Safeguard};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HostId(pub(super) usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ProcessId(pub(super) usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ThreadId(pub(super) usize);

/// The thread and token to which a request's completion goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Waiter {
    pub(super) thread: ThreadId,
    pub(super) token: Token,
}

pub(super) struct HostState {
    pub(super) name: String,
    pub(super) ip: IpAddr,
    pub(super) powered: bool,
    pub(super) disks: BTreeMap<PathBuf, DeviceId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RunState {
    Running,
    Paused,
    Dead,
}

pub(super) struct ProcessState {
    pub(super) name: Rc<str>,
    pub(super) host: HostId,
    pub(super) run_state: RunState,
    pub(super) threads: Vec<ThreadId>,
}

/// The state of one simulated thread.
pub(super) struct Thread {
    pub(super) process: ProcessId,
    /// `None` once its process is dead.
    pub(super) core: Option<Rc<Core>>,
    /// Socket requests that have not completed, by token.
    pub(super) requests: Vec<Option<Request>>,
    /// The socket requests that may now be able to complete.
    pub(super) to_attempt: Vec<Token>,
    pub(super) completions: Vec<(Token, io::Result<Outcome>)>,
    /// The thread has a `Run` event in the queue, or is running.
    awake: bool,
    alarm: Option<Instant>,
}

/// Something that happens at a point in virtual time.
pub(super) enum Event {
    Run(ThreadId),
    Alarm(ThreadId),
    Disk(DeviceId, u64),
    Connect(u64),
    Deliver(SocketId),
    /// The peer of a socket lost in a power cut asks whether it is still there.
    KeepAlive(SocketId),
}

pub(super) struct State {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) digest: u64,
    pub(super) time_limit: Duration,
    pub(super) scheduling_delay: Duration,
    pub(super) sabotaged: Vec<Safeguard>,
    pub(super) hosts: Vec<HostState>,
    pub(super) processes: Vec<ProcessState>,
    pub(super) threads: Vec<Thread>,
    pub(super) devices: Vec<Device>,
    pub(super) network: Network,
    pub(super) signals: Signals,
    /// Dead threads whose tasks have yet to be dropped.
    pub(super) dead_threads: Vec<(ThreadId, Rc<Core>)>,
    /// Time, serial number, and key in `events`.
    queue: BinaryHeap<Reverse<(Instant, u64, usize)>>,
    events: Slab<Event>,
    serial: u64,
}

impl State {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            now: Instant::ORIGIN,
            rng: Rng::with_seed(seed),
            digest: 0,
            time_limit: Duration::from_secs(24 * 3600),
            scheduling_delay: Duration::from_micros(10),
            sabotaged: Vec::new(),
            hosts: Vec::new(),
            processes: Vec::new(),
            threads: Vec::new(),
            devices: Vec::new(),
            network: Network::default(),
            signals: Signals::default(),
            dead_threads: Vec::new(),
            queue: BinaryHeap::new(),
            events: Slab::new(),
            serial: 0,
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn record(&mut self, value: u64) {
        self.digest = (self.digest.rotate_left(23) ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    /// Hashing every byte would cost as much as the rest of a run.
    pub(super) fn record_data(&mut self, data: &BufList) {
        self.record(data.len() as u64);
        let Some(first) = data.iter().next() else { return };
        for word in first[..first.len().min(64)].chunks(8) {
            self.record(word.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    /// Usually within half of `typical`, and now and then ten times as long. Never zero, so that
    /// time passes even for a task that spins.
    pub(super) fn latency(&mut self, typical: Duration) -> Duration {
        let typical = u64::try_from(typical.as_nanos()).unwrap_or(u64::MAX).max(2);
        let spread = if self.rng.u8(..64) == 0 { typical.saturating_mul(10) } else { typical };
        Duration::from_nanos((typical / 2).saturating_add(self.rng.u64(..spread)))
    }

    pub(super) fn schedule(&mut self, at: Instant, event: Event) {
        let entry = (at.max(self.now), self.next_serial(), self.events.insert(event));
        self.queue.push(Reverse(entry));
    }

    /// Handles events until a thread is due to run. `None` if none ever will be.
    pub(super) fn next_thread(&mut self) -> Option<(ThreadId, Rc<Core>)> {
        loop {
            self.handle_signals();
            let Reverse((at, serial, key)) = self.queue.pop()?;
            self.now = at;
            self.record(u64::from((at - Instant::ORIGIN).subsec_nanos()) ^ serial << 32);
            match self.events.remove(key) {
                Event::Run(id) => {
                    self.record(id.0 as u64);
                    let thread = &mut self.threads[id.0];
                    if self.processes[thread.process.0].run_state == RunState::Running {
                        return Some((id, thread.core.clone().expect("a live thread")));
                    }
                    thread.awake = false;
                }
                Event::Alarm(id) => {
                    if self.threads[id.0].alarm.take_if(|alarm| *alarm <= at).is_some() {
                        self.wake(id);
                    }
                }
                Event::Disk(id, serial) => self.finish_disk_request(id, serial),
                Event::Connect(serial) => self.attempt_connect(serial),
                Event::Deliver(id) => self.deliver(id),
                Event::KeepAlive(id) => self.answer_with_reset(id),
            }
        }
    }

    pub(super) fn wake(&mut self, id: ThreadId) {
        if !std::mem::replace(&mut self.threads[id.0].awake, true) {
            let at = self.now + self.latency(self.scheduling_delay);
            self.schedule(at, Event::Run(id));
        }
    }

    pub(super) fn end_turn(&mut self, id: ThreadId, idle: Idle) {
        self.attempt_socket_requests(id);
        let thread = &mut self.threads[id.0];
        thread.awake = false;
        match idle {
            Idle::Until(deadline) if thread.completions.is_empty() => {
                // An alarm that is too early is left in the queue, since most timers are cancelled.
                if let Some(at) = deadline.filter(|at| thread.alarm.is_none_or(|set| *at < set)) {
                    thread.alarm = Some(at);
                    self.schedule(at, Event::Alarm(id));
                }
            }
            _ => self.wake(id),
        }
    }

    pub(super) fn complete(&mut self, waiter: Waiter, result: io::Result<Outcome>) {
        self.threads[waiter.thread.0].completions.push((waiter.token, result));
        self.wake(waiter.thread);
    }

    pub(super) fn host_named(&mut self, name: &str) -> HostId {
        HostId(self.hosts.iter().position(|host| host.name == name).unwrap_or_else(|| {
            let number = u16::try_from(self.hosts.len() + 1).expect("fewer than 65,536 hosts");
            let [high, low] = number.to_be_bytes();
            let ip = Ipv4Addr::new(10, 0, high, low).into();
            self.hosts.push(HostState { name: name.into(), ip, powered: true, disks: [].into() });
            self.hosts.len() - 1
        }))
    }

    pub(super) fn add_process(&mut self, host: HostId, name: &str) -> ProcessId {
        let (name, run_state) = (name.into(), RunState::Running);
        self.processes.push(ProcessState { name, host, run_state, threads: Vec::new() });
        ProcessId(self.processes.len() - 1)
    }

    pub(super) fn add_thread(&mut self, process: ProcessId, core: Rc<Core>) {
        let id = ThreadId(self.threads.len());
        self.threads.push(Thread {
            process,
            core: Some(core),
            requests: Vec::new(),
            to_attempt: Vec::new(),
            completions: Vec::new(),
            awake: false,
            alarm: None,
        });
        self.processes[process.0].threads.push(id);
        self.wake(id);
    }

    pub(super) fn kill(&mut self, id: ProcessId) {
        self.handle_signals();
        let process = &mut self.processes[id.0];
        process.run_state = RunState::Dead;
        for &thread_id in &process.threads {
            let thread = &mut self.threads[thread_id.0];
            let Some(core) = thread.core.take() else { return };
            core.halt();
            self.dead_threads.push((thread_id, core));
            thread.requests = Vec::new();
            thread.completions = Vec::new();
        }
        self.close_sockets_of(id);
        let held = self.devices.iter_mut().filter(|device| device.opened_by == Some(id));
        held.for_each(Device::abandon);
    }

    pub(super) fn power_cut(&mut self, host: HostId) {
        self.hosts[host.0].powered = false;
        for id in 0..self.processes.len() {
            if self.processes[id].host == host {
                self.kill(ProcessId(id));
            }
        }
        self.drop_unsent_on(host);
        self.devices.iter_mut().filter(|device| device.host == host).for_each(Device::lose_power);
    }

    pub(super) fn power_on(&mut self, host: HostId) {
        if !std::mem::replace(&mut self.hosts[host.0].powered, true) {
            self.schedule_keep_alives(host);
            self.restart_stalled();
        }
    }
}
