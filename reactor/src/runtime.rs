//! Reactors on real threads.

use std::{panic, thread};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::executor::Core;
use crate::remote::oneshot;
use crate::{Handle, IoDriver, Spin, StartError, os};

/// How a [`Runtime`] runs.
#[derive(Clone, Debug)]
pub struct RuntimeConfig {
    /// The number of reactor threads.
    pub threads: usize,
    /// Whether idle threads poll.
    pub spin: Spin,
    /// What carries the requests.
    pub driver: IoDriver,
    /// The CPU that each thread is pinned to. Threads beyond the list run anywhere.
    pub cpus: Vec<usize>,
    /// The NUMA node that each thread is bound to, unless `cpus` pins it.
    pub nodes: Vec<NumaNode>,
}

/// A NUMA node, and those of its CPUs on which a thread may run.
#[derive(Clone, Debug)]
pub struct NumaNode {
    pub id: u32,
    pub cpus: Vec<usize>,
}

impl RuntimeConfig {
    /// Threads that sleep as soon as they are idle.
    pub fn new(threads: usize) -> Self {
        let (cpus, nodes) = Default::default();
        Self { threads, spin: Spin::NEVER, driver: IoDriver::Automatic, cpus, nodes }
    }
}

/// Reactor threads. Dropping it drops their tasks and joins them.
pub struct Runtime {
    handles: Vec<Handle>,
    stops: Vec<oneshot::Sender<()>>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Runtime {
    /// Starts `threads` reactors.
    pub fn start(threads: usize) -> Result<Self, StartError> {
        Self::start_with(&RuntimeConfig::new(threads))
    }

    /// Starts the reactors that `config` describes.
    pub fn start_with(config: &RuntimeConfig) -> Result<Self, StartError> {
        let mut runtime = Self { handles: Vec::new(), stops: Vec::new(), threads: Vec::new() };
        let driver = config.driver.resolve();
        for index in 0..config.threads {
            let (report, started) = oneshot::channel();
            let (stop, stopped) = oneshot::channel();
            let (spin, cpu) = (config.spin, config.cpus.get(index).copied());
            let node = config.nodes.get(index).cloned();
            // Bound first, so that the thread's rings and heap come from its NUMA node.
            let start = move || bind(cpu, node).and_then(|()| os::Reactor::new(spin, driver));
            let serve = move || match start() {
                Ok(reactor) => {
                    crate::buf::claim_part(index, crate::Locality::current().node);
                    let _ = report.send(Ok(reactor.handle()));
                    let _ = reactor.run(stopped);
                }
                Err(error) => drop(report.send(Err(error))),
            };
            let thread = thread::Builder::new().name(format!("reactor-{index}")).spawn(serve);
            runtime.threads.push(thread.map_err(StartError::Resources)?);
            runtime.stops.push(stop);
            runtime.handles.push(started.wait().expect("a reactor panicked as it started")?);
        }
        Ok(runtime)
    }

    /// One handle for each thread.
    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }
}

/// A thread that cannot have its node still runs, since a sandbox may forbid the call.
fn bind(cpu: Option<usize>, node: Option<NumaNode>) -> Result<(), StartError> {
    if let Some(cpu) = cpu {
        return run_only_on(&[cpu]).map_err(|_| StartError::Cpu(cpu));
    }
    if let Some(NumaNode { id, cpus }) = node
        && let Err(error) = run_only_on(&cpus)
    {
        tracing::warn!(node = id, %error, "cannot bind a thread to its NUMA node");
    }
    Ok(())
}

fn run_only_on(cpus: &[usize]) -> rustix::io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set)
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stops.clear();
        for thread in self.threads.drain(..) {
            if let Err(cause) = thread.join()
                && !thread::panicking()
            {
                panic::resume_unwind(cause);
            }
        }
    }
}

/// Runs a reactor on the calling thread until `future` is done, then drops its other tasks.
pub fn try_block_on<F: Future>(future: F) -> Result<F::Output, StartError> {
    try_block_on_with(IoDriver::Automatic, future)
}

/// [`try_block_on`] with a driver of the caller's choice.
pub fn try_block_on_with<F: Future>(driver: IoDriver, future: F) -> Result<F::Output, StartError> {
    assert!(Core::try_with(|_| ()).is_none(), "block_on would block this thread's reactor");
    Ok(os::Reactor::new(Spin::NEVER, driver)?.run(future))
}

/// [`try_block_on`] that panics if the reactor cannot start.
pub fn block_on<F: Future>(future: F) -> F::Output {
    try_block_on(future).unwrap_or_else(|error| panic!("{error}"))
}
