//! Before a reload stops anything, the old program has the new one check that it can start.

use std::{
    env,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_protocol::control::Masters;
use cairn_reactor::{Runtime, net::bind_unix_blocking};
use tokio::process::Command;

use super::record::{RECORD_VARIABLE, Record};
use crate::{
    config::Daemon,
    node::{http, load::load, sockets::SocketFile},
};

/// The flag of `cairn node` that runs the check. The record comes on standard input.
pub const CHECK_RELOAD: &str = "check-reload";
/// What the check prints. Exit status 0 alone does not prove that the program is Cairn.
const CHECK_PASSED: &[u8] = b"ready to take over\n";
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for an election.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The old program's side.
pub async fn run(program: &Path, record: &Record) -> Result<()> {
    let mut command = Command::new(program);
    command.args(env::args_os().skip(1)).arg(format!("--{CHECK_RELOAD}"));
    command.env_remove(RECORD_VARIABLE).stdin(record.write()?).kill_on_drop(true);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.with_context(|| format!("cannot run {program:?}"))?;
    let output = tokio::time::timeout(CHECK_TIMEOUT, child.wait_with_output())
        .await
        .map_err(|_| anyhow!("{program:?} has not finished its check in {CHECK_TIMEOUT:?}"))??;
    if output.status.success() && output.stdout == CHECK_PASSED {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    if stderr.is_empty() || stderr.contains(CHECK_RELOAD) {
        bail!(
            "{program:?} is no release of Cairn that can take over ({}); to run it, restart the \
             daemon",
            output.status
        );
    }
    let words: Vec<_> = stderr.trim_start_matches("error: ").split_whitespace().collect();
    bail!("{program:?} cannot take over: {:.2000}", words.join(" "))
}

/// The new program's side. Tries each step that could fail a start, except those that need a
/// resource of the old program.
pub fn check_reload(path: &Path) -> Result<()> {
    let record = Record::read(File::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (_, daemon, masters) = load(path, control.handle())?;
    ensure!(
        daemon.name == record.node,
        "{path:?} renames {} to {}, and attachments are held by name; restart the daemon instead",
        record.node,
        daemon.name
    );
    if let Some(gateway) = &daemon.gateway {
        gateway.socket_access.check().context("`gateway.socket_owner`")?;
    }
    if daemon.has_data_role() {
        Runtime::start_with(&daemon.runtime)?;
    }
    let checked = control.block_on(async {
        check_new_addresses(&daemon, &record)?;
        check_admission(&masters).await
    });
    // A name lookup that hangs must not hold up the exit.
    control.shutdown_background();
    checked?;
    Ok(io::stdout().write_all(CHECK_PASSED)?)
}

fn check_new_addresses(daemon: &Daemon, record: &Record) -> Result<()> {
    for (key, mut address) in daemon.listeners() {
        // The old program has that port, but the host may still be wrong.
        if record.ports.contains(&address.port().into()) {
            address.set_port(0);
        }
        http::listen(address).with_context(|| format!("`{key}`"))?;
    }
    if let Some(path) = daemon.gateway.as_ref().and_then(|gateway| gateway.socket.as_ref())
        && path.as_os_str().as_encoded_bytes() != record.socket_path
    {
        bind_unix_blocking(path).context("`gateway.socket`")?;
        drop(SocketFile(path.clone()));
    }
    Ok(())
}

async fn check_admission(masters: &Masters) -> Result<()> {
    let began = Instant::now();
    loop {
        match masters.join().await {
            Err(error) if error.is_transient() && began.elapsed() < JOIN_TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            joined => return joined.map(drop).context("the masters have not admitted it"),
        }
    }
}
