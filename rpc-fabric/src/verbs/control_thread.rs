//! The thread that runs a reactor's slow verbs.
//!
//! Making, changing or destroying a NIC's object is a command to its firmware, which takes up to
//! milliseconds. A reactor only posts and polls.

use std::ops::{Deref, DerefMut};
use std::sync::mpsc;
use std::thread;

use cairn_reactor::{Locality, remote};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::VerbsError;

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in order, and ends with its last handle. Each job is for an object that a link has or
/// is about to get, so the links bound the queue.
#[derive(Clone)]
pub(crate) struct ControlThread(mpsc::Sender<Job>);

/// A value that any one thread may use, and that is dropped on a control thread.
pub(crate) struct DropOnControl<T: Send + 'static> {
    /// `None` only while this is being consumed.
    value: Option<T>,
    thread: ControlThread,
}

fn stopped() -> VerbsError {
    VerbsError("a thread that sets up RDMA could not start, or has died".into())
}

/// A new thread inherits its parent's CPUs, where it would take time from a pinned reactor. This
/// widens them to those of the process on the same NUMA node.
fn leave_reactor_cpu(reactor: &Locality) {
    let Ok(mut cpus) = sched_getaffinity(Some(rustix::process::getpid())) else { return };
    if reactor.node.is_some() {
        let remote = (0..CpuSet::MAX_CPU).filter(|cpu| !reactor.node_cpus.contains(cpu));
        remote.for_each(|cpu| cpus.unset(cpu));
    }
    // If no CPU is left, the thread stays where it is.
    let _ = sched_setaffinity(None, &cpus);
}

impl ControlThread {
    /// Starts a thread for the calling reactor, and returns where that reactor runs.
    pub(crate) async fn start() -> Result<(Self, Locality), VerbsError> {
        let ((jobs, queue), (report, locality)) = (mpsc::channel::<Job>(), remote::oneshot());
        let serve = move || {
            let inherited = Locality::current();
            leave_reactor_cpu(&inherited);
            drop(report.send(inherited));
            queue.into_iter().for_each(|job| job());
        };
        let started = thread::Builder::new().name("rdma-control".into()).spawn(serve);
        started.map_err(|error| VerbsError(format!("cannot start a thread for RDMA: {error}")))?;
        Ok((Self(jobs), locality.await.map_err(|_| stopped())?))
    }

    /// If the thread has panicked, the job is dropped here.
    fn post(&self, job: impl FnOnce() + Send + 'static) {
        drop(self.0.send(Box::new(job)));
    }

    /// Queues `job` at once. Its result is dropped on the control thread, even if the future is
    /// dropped first.
    pub(crate) fn run<T, F>(
        &self,
        job: F,
    ) -> impl Future<Output = Result<DropOnControl<T>, VerbsError>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T, VerbsError> + Send + 'static,
    {
        let (thread, (report, outcome)) = (self.clone(), remote::oneshot());
        self.post(move || {
            drop(report.send(job().map(|value| DropOnControl { value: Some(value), thread })));
        });
        async { outcome.await.map_err(|_| stopped())? }
    }

    /// Runs `job` on a thread of its own, since it may block for so long that it would hold up the
    /// other links' jobs.
    pub(crate) fn run_apart<F>(
        &self,
        job: F,
    ) -> impl Future<Output = Result<(), VerbsError>> + use<F>
    where
        F: FnOnce() -> Result<(), VerbsError> + Send + 'static,
    {
        let (report, outcome) = remote::oneshot();
        let thread = thread::Builder::new().name("rdma-connect".into());
        self.post(move || drop(thread.spawn(move || drop(report.send(job())))));
        async { outcome.await.map_err(|_| stopped())? }
    }
}

impl<T: Send> DropOnControl<T> {
    /// The caller must put the value where it is dropped on a control thread too.
    pub(crate) fn into_inner(mut self) -> T {
        self.value.take().expect("it is whole")
    }
}

impl<T: Send> Deref for DropOnControl<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is whole")
    }
}

impl<T: Send> DerefMut for DropOnControl<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is whole")
    }
}

impl<T: Send> Drop for DropOnControl<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.thread.post(move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reports the thread that drops it.
    struct Object(mpsc::Sender<Option<String>>);

    impl Drop for Object {
        fn drop(&mut self) {
            self.0.send(thread::current().name().map(str::to_owned)).unwrap();
        }
    }

    #[test]
    fn an_object_is_dropped_on_the_control_thread_wherever_its_owner_gives_up() {
        let (report, drops) = mpsc::channel();
        cairn_reactor::block_on(async {
            let control = ControlThread::start().await.unwrap().0;
            let make = || {
                let report = report.clone();
                control.run(move || Ok(Object(report)))
            };
            let (resume, paused) = mpsc::channel::<()>();
            let busy = control.run(move || Ok(paused.recv()));
            drop(make());
            drop((resume, busy));
            let never_awaited = make();
            let awaited = make().await.unwrap();
            drop((never_awaited, awaited));
        });
        drop(report);
        assert_eq!(Vec::from_iter(drops), vec![Some("rdma-control".to_owned()); 3]);
    }
}
