//! Controls over hosts and their processes.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::rc::Rc;

use super::SimDisk;
use super::device::{Device, DiskConfig};
use super::driver::add_thread;
use super::ids::{DeviceId, HostId, ProcessId, ThreadId};
use super::scheduler::RunState;
use super::state::State;
use super::world::World;
use crate::executor::Core;
use crate::{Handle, JoinHandle};

/// A machine, with an address and disks.
#[derive(Clone)]
pub struct Host {
    pub(super) world: Rc<World>,
    pub(super) id: HostId,
}

impl Host {
    /// The name that it was created with.
    pub fn name(&self) -> String {
        self.world.scheduler().hosts[self.id.0].name.clone()
    }

    /// Its address. Its own processes also reach it through loopback.
    pub fn ip(&self) -> IpAddr {
        self.world.scheduler().hosts[self.id.0].ip
    }

    /// Its address with a port.
    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(), port)
    }

    /// Plugs in a new disk. Panics if the path is taken.
    pub fn add_disk(&self, path: impl AsRef<Path>, config: DiskConfig) -> SimDisk {
        let State { scheduler, devices, .. } = &mut *self.world.state();
        let (id, path) = (DeviceId(devices.len()), path.as_ref());
        let previous = scheduler.hosts[self.id.0].disks.insert(path.into(), id);
        assert!(previous.is_none(), "the host already has a disk at {path:?}");
        devices.push(Device::new(self.id, config, scheduler.rng.u64(..)));
        SimDisk { world: self.world.clone(), id }
    }

    /// The disk that has this path now. Panics if there is none.
    pub fn disk(&self, path: impl AsRef<Path>) -> SimDisk {
        let id = self.world.scheduler().hosts[self.id.0].disks.get(path.as_ref()).copied();
        SimDisk { world: self.world.clone(), id: id.expect("the host has no disk at this path") }
    }

    /// Exchanges two disks' paths. Those that are open stay open.
    pub fn swap_disks(&self, a: impl AsRef<Path>, b: impl AsRef<Path>) {
        let (was_a, was_b) = (self.disk(&a).id, self.disk(&b).id);
        let disks = &mut self.world.scheduler().hosts[self.id.0].disks;
        disks.extend([(a.as_ref().into(), was_b), (b.as_ref().into(), was_a)]);
    }

    /// Starts a process of idle threads, powering the host on if it is off.
    pub fn start(&self, name: &str, threads: usize) -> Process {
        assert!(threads > 0, "a process needs a thread");
        self.power_on();
        let id = self.world.scheduler().add_process(self.id, name);
        let threads: Vec<_> = (0..threads).map(|_| add_thread(&self.world, id)).collect();
        let handles = threads.iter().map(|(_, core)| Handle::of(core)).collect();
        Process { host: self.clone(), id, threads: threads.into(), handles }
    }

    /// Runs the world until `future` is done in a new process on this host, which is then killed.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let process = self.start(&self.name(), 1);
        let output = process.block_on(future);
        process.kill();
        output
    }

    /// Every process dies, and each unflushed write is kept, lost or torn. Peers get no reset until
    /// the host is on again.
    pub fn power_cut(&self) {
        self.world.state().power_cut(self.id);
        self.world.reap_threads();
    }

    /// The host answers again, with resets and refusals until a process listens.
    pub fn power_on(&self) {
        self.world.state().power_on(self.id);
    }
}

/// One simulated process. Dropping this handle leaves it running.
#[derive(Clone)]
pub struct Process {
    host: Host,
    id: ProcessId,
    threads: Rc<[(ThreadId, Rc<Core>)]>,
    handles: Rc<[Handle]>,
}

impl Process {
    /// Where it runs.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// One handle for each thread.
    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }

    /// Starts a task on thread 0. See [`Self::spawn_on`].
    pub fn spawn<F: Future + 'static>(&self, future: F) -> JoinHandle<F::Output> {
        self.spawn_on(0, future)
    }

    /// Starts a task that need not be `Send`, so it can share a test's state. Any simulated task
    /// may await the result, which never comes if the process dies first.
    pub fn spawn_on<F: Future + 'static>(&self, thread: usize, future: F) -> JoinHandle<F::Output> {
        let (id, core) = &self.threads[thread];
        let task = JoinHandle::spawn(core, future);
        if !self.is_alive() {
            self.host.world.state().dead_threads.push((*id, core.clone()));
            self.host.world.reap_threads();
        }
        task
    }

    /// Runs the world until `future` is done on thread 0. The process lives on.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let (id, core) = &self.threads[0];
        self.host.world.run(*id, core, future)
    }

    /// As SIGKILL: its tasks are dropped, unable to do more I/O. Its connections are reset and its
    /// ports and disks freed. Unflushed writes stay in the disks' caches, and each write in flight
    /// lands or does not.
    pub fn kill(&self) {
        self.host.world.state().kill(self.id);
        self.host.world.reap_threads();
    }

    /// As SIGSTOP: no task runs, while its host goes on accepting connections and bytes for it.
    pub fn pause(&self) {
        self.change(RunState::Running, RunState::Paused);
    }

    /// As SIGCONT.
    pub fn resume(&self) {
        self.change(RunState::Paused, RunState::Running);
        self.threads.iter().for_each(|(id, _)| self.host.world.scheduler().wake(*id));
    }

    /// False once it has been killed, or its host's power cut.
    pub fn is_alive(&self) -> bool {
        self.host.world.scheduler().processes[self.id.0].run_state != RunState::Dead
    }

    fn change(&self, from: RunState, to: RunState) {
        let run_state = &mut self.host.world.scheduler().processes[self.id.0].run_state;
        if *run_state == from {
            *run_state = to;
        }
    }
}
