//! The state of the simulated world. It passes events and faults on to the threads, the network and
//! the disks. No task runs while it is borrowed.

use std::mem;
use std::path::Path;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use super::device::Device;
use super::ids::{HostId, ProcessId, Resource, ThreadId};
use super::network::Network;
use super::scheduler::{Event, RunState, Scheduler, Signal};
use crate::driver::{Descriptor, Geometry, Safeguard};
use crate::error::OpenError;
use crate::executor::Core;

/// Everything in one simulation but its tasks.
pub(super) struct State {
    pub(super) scheduler: Scheduler,
    pub(super) network: Network,
    pub(super) devices: Vec<Device>,
    pub(super) time_limit: Duration,
    pub(super) sabotaged: Vec<Safeguard>,
    /// Dead threads whose tasks have yet to be dropped.
    pub(super) dead_threads: Vec<(ThreadId, Rc<Core>)>,
    signals: mpsc::Receiver<Signal>,
}

impl State {
    pub(super) fn new(seed: u64) -> Self {
        let (sender, signals) = mpsc::channel();
        Self {
            scheduler: Scheduler::new(seed, sender),
            network: Network::default(),
            devices: Vec::new(),
            time_limit: Duration::from_secs(24 * 3600),
            sabotaged: Vec::new(),
            dead_threads: Vec::new(),
            signals,
        }
    }

    pub(super) fn handle_signals(&mut self) {
        let Self { scheduler, network, devices, signals, .. } = self;
        for signal in signals.try_iter() {
            match signal {
                Signal::Unparked(thread) => scheduler.wake(thread),
                Signal::Closed(Resource::Socket(id)) => network.sockets.close(scheduler, id, false),
                Signal::Closed(Resource::Listener(id)) => network.close_listener(scheduler, id),
                Signal::Closed(Resource::Disk(id, process)) => {
                    devices[id.0].opened_by.take_if(|opener| *opener == process);
                }
            }
        }
    }

    /// Handles events until a thread is due to run. `None` if none ever will be.
    pub(super) fn next_thread(&mut self) -> Option<(ThreadId, Rc<Core>)> {
        loop {
            self.handle_signals();
            let Self { scheduler, network, devices, .. } = self;
            match scheduler.next_event()? {
                Event::Run(id) => {
                    if let Some(core) = scheduler.begin_turn(id) {
                        return Some((id, core));
                    }
                }
                Event::Alarm(id) => scheduler.fire_alarm(id),
                Event::Disk(id, serial) => devices[id.0].finish(scheduler, serial),
                Event::Connect(serial) => network.attempt_connect(scheduler, serial),
                Event::Deliver(id) => network.sockets.deliver(scheduler, id),
                Event::KeepAlive(id) => network.sockets.answer_with_reset(scheduler, id),
            }
        }
    }

    pub(super) fn open_disk(
        &mut self,
        process: ProcessId,
        path: &Path,
    ) -> Result<(Descriptor, Geometry), OpenError> {
        let disks = &self.scheduler.hosts[self.scheduler.processes[process.0].host.0].disks;
        let id = *disks.get(path).ok_or_else(|| OpenError::NotFound(path.into()))?;
        let device = &mut self.devices[id.0];
        if device.opened_by.is_some() {
            return Err(OpenError::InUse(path.into()));
        }
        device.opened_by = Some(process);
        Ok((self.scheduler.new_descriptor(Resource::Disk(id, process)), device.geometry()))
    }

    pub(super) fn kill(&mut self, id: ProcessId) {
        self.handle_signals();
        let process = &mut self.scheduler.processes[id.0];
        process.run_state = RunState::Dead;
        for &thread_id in &process.threads {
            let thread = &mut self.scheduler.threads[thread_id.0];
            let Some(core) = thread.core.take() else { return };
            core.halt();
            self.dead_threads.push((thread_id, core));
            thread.requests.clear();
            thread.completions = Vec::new();
        }
        self.network.close_sockets_of(&mut self.scheduler, id);
        let held = self.devices.iter_mut().filter(|device| device.opened_by == Some(id));
        held.for_each(Device::abandon);
    }

    pub(super) fn power_cut(&mut self, host: HostId) {
        self.scheduler.hosts[host.0].powered = false;
        for id in 0..self.scheduler.processes.len() {
            if self.scheduler.processes[id].host == host {
                self.kill(ProcessId(id));
            }
        }
        self.network.sockets.drop_unsent_on(&mut self.scheduler, host);
        self.devices.iter_mut().filter(|device| device.host == host).for_each(Device::lose_power);
    }

    pub(super) fn power_on(&mut self, host: HostId) {
        if !mem::replace(&mut self.scheduler.hosts[host.0].powered, true) {
            self.network.sockets.schedule_keep_alives(&mut self.scheduler, host);
            self.network.sockets.restart_stalled(&mut self.scheduler);
        }
    }
}
