//! Starting `cairn node` as a child process, and asking it how it is.

use std::{
    fs::File,
    io,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Holds the pid of the `cairn dev` that started this daemon.
pub const SUPERVISOR_VARIABLE: &str = "CAIRN_DEV_PID";

/// A command that runs this program as a daemon, which appends to `log` and dies with this process.
pub fn daemon_command(config: &Path, log: &Path) -> Result<Command> {
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let output = File::options().create(true).append(true).open(log);
    let output = output.with_context(|| format!("cannot write {log:?}"))?;
    let mut command = Command::new(program);
    command.args(["node", "--config"]).arg(config);
    command.env(SUPERVISOR_VARIABLE, std::process::id().to_string());
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    Ok(command)
}

/// The reply of a daemon's `metrics` address, with its status line and headers.
pub async fn http_get(address: &str, path: &str, reply_bytes_max: u64) -> io::Result<String> {
    let (mut stream, mut reply) = (tokio::net::TcpStream::connect(address).await?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    stream.take(reply_bytes_max).read_to_string(&mut reply).await?;
    Ok(reply)
}
