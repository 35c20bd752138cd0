//! Virtual time and its events, the seed, and the hosts, processes and threads that events wake.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;

use super::ids::{DeviceId, HostId, ProcessId, Resource, SocketId, ThreadId, Waiter};
use crate::driver::{Descriptor, Outcome, SocketRequest, Token};
use crate::executor::{Core, Idle};
use crate::{BufList, Instant};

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
#[derive(Default)]
pub(super) struct Thread {
    pub(super) process: ProcessId,
    /// `None` once its process is dead.
    pub(super) core: Option<Rc<Core>>,
    /// Socket requests that have not completed.
    pub(super) requests: BTreeMap<Token, SocketRequest>,
    /// The socket requests that may now be able to complete.
    pub(super) to_attempt: Vec<Token>,
    pub(super) completions: Vec<(Token, io::Result<Outcome>)>,
    /// The thread has a `Run` event in the queue, or is running.
    awake: bool,
    alarm: Option<Instant>,
}

/// Something that happens at a point in virtual time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    Run(ThreadId),
    Alarm(ThreadId),
    Disk(DeviceId, u64),
    Connect(u64),
    Deliver(SocketId),
    /// The peer of a socket lost in a power cut asks whether it is still there.
    KeepAlive(SocketId),
}

/// A wake-up or a close that the world has yet to handle. Wakers and descriptors are `Send`, and
/// may act at any moment, so they queue signals instead of borrowing the world's state.
pub(super) enum Signal {
    Unparked(ThreadId),
    Closed(Resource),
}

struct SimDescriptor(mpsc::Sender<Signal>, Resource);

impl Drop for SimDescriptor {
    fn drop(&mut self) {
        self.0.send(Signal::Closed(self.1)).ok();
    }
}

pub(super) fn resource(descriptor: &Descriptor) -> Resource {
    descriptor.downcast_ref::<SimDescriptor>().expect("a descriptor of another driver").1
}

/// Orders everything that happens, and wakes threads. Disks and the network schedule their events
/// and complete their requests through it.
pub(super) struct Scheduler {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) digest: u64,
    pub(super) scheduling_delay: Duration,
    pub(super) hosts: Vec<HostState>,
    pub(super) processes: Vec<ProcessState>,
    pub(super) threads: Vec<Thread>,
    pub(super) signals: mpsc::Sender<Signal>,
    /// By time, and then by serial number.
    queue: BinaryHeap<Reverse<(Instant, u64, Event)>>,
    serial: u64,
}

impl Scheduler {
    pub(super) fn new(seed: u64, signals: mpsc::Sender<Signal>) -> Self {
        Self {
            now: Instant::ORIGIN,
            rng: Rng::with_seed(seed),
            digest: 0,
            scheduling_delay: Duration::from_micros(10),
            hosts: Vec::new(),
            processes: Vec::new(),
            threads: Vec::new(),
            signals,
            queue: BinaryHeap::new(),
            serial: 0,
        }
    }

    pub(super) fn new_descriptor(&self, resource: Resource) -> Descriptor {
        Arc::new(SimDescriptor(self.signals.clone(), resource))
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
        let entry = (at.max(self.now), self.next_serial(), event);
        self.queue.push(Reverse(entry));
    }

    /// Advances the clock to the next event.
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let Reverse((at, serial, event)) = self.queue.pop()?;
        self.now = at;
        self.record(u64::from((at - Instant::ORIGIN).subsec_nanos()) ^ serial << 32);
        Some(event)
    }

    /// The thread's executor, unless its process is paused or dead.
    pub(super) fn begin_turn(&mut self, id: ThreadId) -> Option<Rc<Core>> {
        self.record(id.0 as u64);
        let thread = &mut self.threads[id.0];
        if self.processes[thread.process.0].run_state == RunState::Running {
            return Some(thread.core.clone().expect("a live thread"));
        }
        thread.awake = false;
        None
    }

    pub(super) fn fire_alarm(&mut self, id: ThreadId) {
        if self.threads[id.0].alarm.take_if(|alarm| *alarm <= self.now).is_some() {
            self.wake(id);
        }
    }

    pub(super) fn wake(&mut self, id: ThreadId) {
        if !std::mem::replace(&mut self.threads[id.0].awake, true) {
            let at = self.now + self.latency(self.scheduling_delay);
            self.schedule(at, Event::Run(id));
        }
    }

    pub(super) fn end_turn(&mut self, id: ThreadId, idle: Idle) {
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

    /// Has a socket request tried again. Harmless if the request is gone, or its token reused.
    pub(super) fn retry(&mut self, waiter: Waiter) {
        self.threads[waiter.thread.0].to_attempt.push(waiter.token);
        self.wake(waiter.thread);
    }

    /// Retries and removes each of `waiters`, newest first.
    pub(super) fn retry_all(&mut self, waiters: &mut Vec<Waiter>) {
        waiters.drain(..).rev().for_each(|waiter| self.retry(waiter));
    }

    pub(super) fn host_of(&self, thread: ThreadId) -> HostId {
        self.processes[self.threads[thread.0].process.0].host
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
        self.threads.push(Thread { process, core: Some(core), ..Thread::default() });
        self.processes[process.0].threads.push(id);
        self.wake(id);
    }
}
