//! A thread beside Raft's, for work that must not delay its heartbeats.

use std::{future::pending, sync::OnceLock};

use tokio::{
    sync::{mpsc, oneshot},
    task::{LocalSet, spawn_blocking, spawn_local},
};

/// A closure that spawns a task. Each job has a caller that waits for it, which bounds their
/// number.
type Job = Box<dyn FnOnce() + Send>;

/// A thread with its own tokio runtime. It starts on first use, and ends when it is dropped or when
/// the runtime that first used it shuts down. That runtime waits for the thread, and so for the
/// store to close.
#[derive(Default)]
pub struct SideThread(OnceLock<mpsc::UnboundedSender<Job>>);

impl SideThread {
    /// Runs `work` on the side thread, until it ends or this future is dropped.
    pub async fn run<F>(&self, work: impl FnOnce() -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        let (mut sender, output) = oneshot::channel();
        let task = move || async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                output = work() => drop(sender.send(output)),
            }
        };
        self.0.get_or_init(start).send(Box::new(move || drop(spawn_local(task())))).ok();
        output.await.expect("a thread of the master has failed")
    }
}

fn start() -> mpsc::UnboundedSender<Job> {
    let (sender, mut jobs) = mpsc::unbounded_channel::<Job>();
    let (alive, ended) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let _alive = alive;
        pending::<()>().await;
    });
    let serve = async move {
        while let Some(job) = jobs.recv().await {
            job();
        }
    };
    spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        LocalSet::new().block_on(&runtime.expect("a runtime for a thread of the master"), async {
            tokio::select! {
                biased;
                _ = ended => {}
                () = serve => {}
            }
        });
    });
    sender
}
