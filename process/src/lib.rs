//! What concerns a `cairn` process as a whole: panics, logs, signals, limits and systemd, and the
//! daemons that it starts on this machine, with their ports. It must know no role.

#[cfg(target_env = "gnu")]
mod c_stderr;
mod daemons;
mod output;
mod ports;
pub mod systemd;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    env,
    io::{self, IsTerminal},
    sync::atomic::Ordering::Relaxed,
};

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::parse_log_format;
use rustix::process::{self as os, Resource, Rlimit, Signal};
use tokio::signal::unix::{self, SignalKind};
use tracing_subscriber::EnvFilter;

use self::daemons::SUPERVISOR_VARIABLE;
pub use self::daemons::{daemon_command, http_get};
pub use self::output::print_stderr;
use self::output::{LOGS_JSON, STDERR, STDOUT, report};
pub use self::ports::Ports;

/// The free buffers that a process keeps over all its threads, if it stores nothing itself.
pub const CLIENT_POOLS_BYTES: usize = 40 << 20;

/// Makes any panic abort, since a daemon that lost a thread or task would look alive but not serve.
pub fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (std::thread::current(), Backtrace::capture());
        let trace = match trace.status() {
            BacktraceStatus::Captured => format!("\n{trace}"),
            _ => String::new(),
        };
        STDERR.make_room();
        let name = thread.name().unwrap_or("<unnamed>");
        print_stderr(format_args!("thread '{name}' {panic}{trace}"));
        flush_output();
        std::process::abort();
    }));
}

/// For a process that serves: from now on, no thread waits for the reader of standard error. Call
/// it after signals are blocked, and before other threads start.
pub fn queue_stderr() -> Result<()> {
    STDERR.start_writer().context("cannot start a thread")?;
    #[cfg(target_env = "gnu")]
    c_stderr::redirect();
    Ok(())
}

/// Like [`queue_stderr`], for what [`print_stdout`] prints.
pub fn queue_stdout() -> Result<()> {
    STDOUT.start_writer().context("cannot start a thread")
}

/// Writes out what is queued before this program ends, unless nobody reads it.
pub fn flush_output() {
    STDERR.flush();
    STDOUT.flush();
}

/// Prints `text` on standard output, as [`print_stderr`] does on standard error.
pub fn print_stdout(text: &str) {
    STDOUT.put(text.as_bytes());
}

/// Starts logging. `CAIRN_LOG` overrides `level`, and `CAIRN_LOG_FORMAT` overrides `json`.
pub fn log_to_stderr(level: &str, json: bool) -> Result<()> {
    let format = env::var("CAIRN_LOG_FORMAT").ok().filter(|format| !format.trim().is_empty());
    let json = format.map_or(Ok(json), |it| parse_log_format(&it)).context("CAIRN_LOG_FORMAT")?;
    let wanted = env::var("CAIRN_LOG").ok().filter(|filter| !filter.trim().is_empty());
    // openraft logs every failed heartbeat as an error. The masters report what matters, once.
    let filter = format!("openraft=off,h2=off,{}", wanted.as_deref().unwrap_or(level));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).context("CAIRN_LOG is not a log filter")?)
        .with_writer(|| &*STDERR)
        .with_ansi(!json && io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none())
        .log_internal_errors(false);
    match json {
        true => logs.json().flatten_event(true).init(),
        false => logs.init(),
    }
    LOGS_JSON.store(json, Relaxed);
    Ok(())
}

/// Says why the process ends.
pub fn report_failure(error: &anyhow::Error) {
    STDERR.make_room();
    report(format_args!("{error:#}"));
}

/// Installs handlers for SIGINT and SIGTERM at once. The future ends when either arrives.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = unix::signal(SignalKind::interrupt())?;
    let mut terminate = unix::signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Makes a daemon of `cairn dev` die with it, however it ends.
pub fn exit_with_supervisor() -> Result<()> {
    if let Ok(supervisor) = env::var(SUPERVISOR_VARIABLE) {
        os::set_parent_process_death_signal(Some(Signal::KILL))?;
        let parent = std::os::unix::process::parent_id();
        ensure!(parent.to_string() == supervisor, "the `cairn dev` that started this has ended");
    }
    Ok(())
}

/// Every thread of every peer takes a connection, and the usual soft limit is 1024.
pub fn raise_open_file_limit() {
    let maximum = os::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = os::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
