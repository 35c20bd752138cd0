//! SIGHUP: a daemon replaces itself with the program that is installed now, and keeps its pid and
//! its gateway's sockets.

mod check;
mod exec;
mod program;
mod record;

use std::{io, os::fd::OwnedFd, path::Path, sync::LazyLock};

use anyhow::{Context, Result};
use prometheus::{IntCounter, register_int_counter};

pub use self::check::{CHECK_RELOAD, check_reload};
use self::{
    program::Program,
    record::{RECORD_VARIABLE, Record},
};
use super::sockets::GatewaySockets;
use crate::config::Daemon;

/// This program, even if its file has been replaced.
const OWN_PROGRAM: &str = "/proc/self/exe";

static RELOADS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Times that this process has replaced its program after SIGHUP.";
    register_int_counter!("cairn_reloads_total", help).expect("the name is unique")
});

static FAILURES: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Reloads after which the old program went on serving.";
    register_int_counter!("cairn_reload_failures_total", help).expect("the name is unique")
});

/// The sockets that the previous program passed on, if this is a reload. Call it once, after
/// logging has started and before any thread but the log's writer.
pub fn inherit() -> Result<GatewaySockets> {
    let (reloads, failures) = (&*RELOADS, &*FAILURES);
    let Ok(number) = std::env::var(RECORD_VARIABLE) else { return Ok(GatewaySockets::default()) };
    let take = || {
        let record = Record::read(exec::adopt(number.parse()?)?.into())?;
        reloads.inc_by(record.reloads);
        failures.inc_by(record.failures);
        let from = record.release.clone();
        let sockets = record.into_sockets(exec::adopt)?;
        let connections = sockets.connections.sockets.len();
        tracing::info!(from, to = cairn_protocol::VERSION, connections, "reloaded");
        anyhow::Ok(sockets)
    };
    program::restore_name();
    take().with_context(|| format!("cannot take over from the record in {RECORD_VARIABLE}"))
}

/// Starts this program afresh under the same pid, once its roles have stopped. It returns only if
/// that fails.
pub fn restart(daemon: &Daemon) -> anyhow::Error {
    let error = execute(OWN_PROGRAM.as_ref(), &mut Record::new(daemon), &[]);
    anyhow::Error::new(error).context("cannot start again")
}

/// Replaces this program, and passes on the record with the counters. It returns only on failure.
fn execute(program: &Path, record: &mut Record, descriptors: &[OwnedFd]) -> io::Error {
    record.reloads += RELOADS.get();
    record.failures += FAILURES.get();
    match record.write() {
        Ok(file) => exec::replace_program(program, RECORD_VARIABLE, &file, descriptors),
        Err(error) => error,
    }
}

/// Whether the installed program is the one that runs.
pub fn is_program_unchanged() -> bool {
    Program::find().is_ok_and(|program| program.is_at(OWN_PROGRAM.as_ref()))
}

/// Logs and counts a reload that was not carried out.
pub fn note_failure(cause: &str) {
    FAILURES.inc();
    tracing::error!("not reloading, and serving on: {cause}");
}

/// An installed program that has passed the reload check.
pub struct NextProgram(Program);

impl NextProgram {
    /// Finds the installed program and has it check itself. Logs the cause if the check fails.
    pub async fn find(daemon: &Daemon) -> Option<Self> {
        let find = async {
            let program = Program::find()?;
            tracing::info!(program = ?program.path, "checking the program for a reload");
            check::run(&program.path, &Record::new(daemon)).await.map(|()| Self(program))
        };
        find.await.inspect_err(|error| note_failure(&format!("{error:#}"))).ok()
    }

    /// Replaces this program, whose roles have stopped. It returns only if nothing can be started.
    pub fn start(self, daemon: &Daemon, sockets: GatewaySockets) -> anyhow::Error {
        let mut record = Record::new(daemon);
        let (descriptors, _socket_file) = record.add_sockets(sockets);
        let mut start = |path: &Path, counts| {
            (record.reloads, record.failures) = counts;
            let error = execute(path, &mut record, &descriptors);
            anyhow::Error::new(error).context(format!("cannot start {path:?}"))
        };
        let error = match self.0.check_unchanged() {
            Ok(()) => start(&self.0.path, (1, 0)),
            Err(error) => error,
        };
        tracing::error!("starting the old program again: {error:#}");
        start(OWN_PROGRAM.as_ref(), (0, 1))
    }
}
