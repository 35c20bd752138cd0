//! Turning SIGINT, SIGTERM and SIGHUP into an error, so that a transfer can clean up after itself.

use std::pin::pin;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use anyhow::{Result, bail};
use cairn_reactor::remote::oneshot;
use futures_util::future::{Either, select, select_all};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::console::note;

/// Signals within this time count as one, since tools such as `timeout` signal a process and then
/// its group.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(200);

/// Whether the process was started with the signal ignored, as `nohup` does it for SIGHUP.
fn is_ignored(kind: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    // If the mask is unknown, leave the signal's handling as it is.
    mask.is_none_or(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1)
}

/// Lets a command stop its work, and clean up, when a signal arrives.
pub struct Interrupt(oneshot::Receiver<()>);

impl Interrupt {
    /// Handles the signals for the rest of the process's life. A second signal ends the process,
    /// unless it is SIGHUP, which both a terminal and its shell may send.
    pub fn catch() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
        kinds.extend(Some(SignalKind::hangup()).filter(|&kind| !is_ignored(kind)));
        let mut signals = {
            let _entered = runtime.enter();
            kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>()?
        };
        let (raise, raised) = oneshot::channel();
        thread::spawn(move || {
            let any = |signals: &mut [Signal]| {
                runtime.block_on(select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))));
            };
            any(&mut signals);
            note("Stopping. Interrupt again to skip the clean-up.");
            let _ = raise.send(());
            let raised_at = Instant::now();
            any(&mut signals[..2]);
            while raised_at.elapsed() < DUPLICATE_WINDOW {
                any(&mut signals[..2]);
            }
            process::exit(130);
        });
        Ok(Self(raised))
    }

    /// Runs `work` until it ends or a signal comes.
    pub async fn unless_raised<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match select(self.0, pin!(work)).await {
            Either::Left(_) => bail!("interrupted"),
            Either::Right((result, _)) => result,
        }
    }
}
