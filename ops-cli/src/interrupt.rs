//! Turning SIGINT, SIGTERM and SIGHUP into a cancellation, so that a command can clean up after itself.

use std::time::{Duration, Instant};
use std::{fs, process, thread};

use anyhow::Result;
use cairn_admin::CancellationToken;
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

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

/// Handles `kinds` for the rest of the process's life. The result blocks until one of the first
/// so many arrives.
pub(crate) fn listen(kinds: Vec<SignalKind>) -> Result<impl FnMut(usize) + Send> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = {
        let _entered = runtime.enter();
        kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>()?
    };
    Ok(move |count| {
        runtime.block_on(select_all(signals.iter_mut().take(count).map(|it| Box::pin(it.recv()))));
    })
}

/// Cancels at the first signal. A second signal ends the process, unless it is SIGHUP, which both a
/// terminal and its shell may send.
pub fn cancel_on_signal(cancellation: &CancellationToken) -> Result<()> {
    let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
    let without_hangup = kinds.len();
    kinds.extend(Some(SignalKind::hangup()).filter(|&kind| !is_ignored(kind)));
    let (mut await_signal, cancellation) = (listen(kinds)?, cancellation.clone());
    thread::spawn(move || {
        await_signal(usize::MAX);
        note("Stopping. Interrupt again to skip the clean-up.");
        cancellation.cancel();
        let raised_at = Instant::now();
        await_signal(without_hangup);
        while raised_at.elapsed() < DUPLICATE_WINDOW {
            await_signal(without_hangup);
        }
        process::exit(130);
    });
    Ok(())
}
