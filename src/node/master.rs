//! The master's thread, which restarts the master after a failure.
//!
//! Each run has its own tokio runtime. Dropping the runtime ends all its tasks, which unlocks the
//! master's directory. Between runs the port stays open, and tells callers what is wrong.

use std::{
    net,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use cairn_masters::{Config, Error, Master, MasterControl};
use cairn_security::Guard;
use tokio::{net::TcpListener, sync::watch, time::sleep};

use super::http::ProcessHealth;

pub const ROLE: &str = "master";
/// As much stack as a main thread has.
const STACK_BYTES: usize = 8 << 20;
/// The backoff after a failure doubles up to the maximum, and is reset by a run longer than that.
const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_MAX: Duration = Duration::from_secs(30);

/// What each run of the master needs.
pub struct Setup {
    pub config: Config,
    pub listener: net::TcpListener,
    pub guard: Guard,
    pub control: MasterControl,
    pub health: Arc<ProcessHealth>,
}

enum State {
    /// The master runs, or will once its file system has room.
    Alive,
    Failed(String),
    /// The node cannot work as it is configured.
    Fatal(String),
}

/// A handle on the master's thread. Dropping it stops the master, and waits for the thread.
pub struct MasterThread {
    state: watch::Receiver<State>,
    thread: Option<(watch::Sender<()>, JoinHandle<()>)>,
}

impl MasterThread {
    pub fn start(setup: Setup) -> Result<Self> {
        let ((report, state), (stop, stopped)) = (watch::channel(State::Alive), watch::channel(()));
        let work = move || {
            if let Err(error) = setup.supervise(&report, &stopped) {
                report.send_replace(State::Fatal(format!("{error:#}")));
            }
        };
        let thread = thread::Builder::new().name(ROLE.into()).stack_size(STACK_BYTES).spawn(work);
        Ok(Self { state, thread: Some((stop, thread.context("cannot start a thread")?)) })
    }

    pub fn has_failed(&self) -> bool {
        !matches!(*self.state.borrow(), State::Alive)
    }

    /// Returns an error that must end the process: a fatal one, or any if no other role is left.
    pub async fn until_fatal(&self, is_last_role: impl Fn() -> bool) -> anyhow::Error {
        let mut state = self.state.clone();
        loop {
            match &*state.borrow_and_update() {
                State::Fatal(cause) => return anyhow!("{cause}"),
                State::Failed(cause) if is_last_role() => return anyhow!("{cause}"),
                _ => {}
            }
            // The thread ends after a fatal error, which the next turn finds.
            state.changed().await.ok();
        }
    }
}

impl Drop for MasterThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl Setup {
    fn supervise(&self, state: &watch::Sender<State>, stopped: &watch::Receiver<()>) -> Result<()> {
        let (mut is_first, mut backoff, mut logged) = (true, BACKOFF_MIN, String::new());
        loop {
            let began = Instant::now();
            let error = match Master::open(self.config.clone()) {
                Err(error) if is_first && error.is_mismatch() => return Err(error.into()),
                Err(error) => error,
                Ok(master) => {
                    if !std::mem::take(&mut logged).is_empty() {
                        tracing::info!("the master runs again");
                    }
                    self.health.set_failed(ROLE, false);
                    state.send_replace(State::Alive);
                    let run = |port| master.run(port, self.guard.clone(), self.control.clone());
                    let Some(error) = self.on_new_runtime(stopped, run)? else { return Ok(()) };
                    error
                }
            };
            is_first = false;
            if matches!(error, Error::Restart) {
                tracing::warn!("{error}");
                continue;
            }

            let (mut reason, is_out_of_space) = (error.to_string(), error.is_out_of_space());
            if is_out_of_space {
                reason += ", and the master goes on by itself";
            }
            if logged != reason {
                tracing::error!("the master has stopped: {reason}");
                logged.clone_from(&reason);
            }
            self.health.set_failed(ROLE, true);
            let now = if is_out_of_space { State::Alive } else { State::Failed(reason.clone()) };
            state.send_replace(now);

            backoff = if began.elapsed() > BACKOFF_MAX { BACKOFF_MIN } else { backoff };
            let restart_due = async {
                sleep(backoff).await;
                while is_out_of_space && !cairn_masters::has_room(&self.config.directory) {
                    sleep(BACKOFF_MIN).await;
                }
            };
            let wait = async |port| {
                tokio::select! {
                    never = cairn_masters::refuse_calls(port, self.guard.clone(), reason) => match never {},
                    () = restart_due => {}
                }
            };
            let Some(()) = self.on_new_runtime(stopped, wait)? else { return Ok(()) };
            backoff = BACKOFF_MAX.min(2 * backoff);
        }
    }

    /// Runs `work` with the master's listener. Returns `None` if the process stops first.
    fn on_new_runtime<F: Future>(
        &self,
        stopped: &watch::Receiver<()>,
        work: impl FnOnce(TcpListener) -> F,
    ) -> Result<Option<F::Output>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let (port, mut stopped) = (self.listener.try_clone()?, stopped.clone());
            let port = TcpListener::from_std(port)?;
            tokio::select! {
                biased;
                _ = stopped.changed() => Ok(None),
                output = work(port) => Ok(Some(output)),
            }
        })
    }
}
