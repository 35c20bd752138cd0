//! The processes of a `cairn dev` cluster: starting them, noticing their exits and stopping them.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use cairn_process::{daemon_command, http_get};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::{
    process::{Child, Command},
    time::{Instant, timeout, timeout_at},
};

use super::{
    directory::Directory,
    layout::{ClusterLayout, Role, loopback},
};
use crate::node::http::STARTING;

const STOP_TIMEOUT: Duration = Duration::from_secs(4);

/// One running `cairn node` process.
pub struct Daemon {
    pub name: String,
    pub roles: Vec<Role>,
    metrics: String,
    log: PathBuf,
    child: Child,
}

/// The daemons that are still running.
#[derive(Default)]
pub struct Daemons(pub Vec<Daemon>);

impl Daemons {
    /// Starts every process, and returns the contents of `cluster.json`.
    pub fn start(&mut self, directory: &Directory, layout: &ClusterLayout) -> Result<Value> {
        let mut processes = Vec::new();
        for process in &layout.processes {
            let (config, log) = (directory.config_of(process), directory.log_of(process));
            let mut command = Command::from(daemon_command(&config, &log)?);
            // Ctrl-C then reaches this process alone, which stops the others in order.
            let child = command.process_group(0).spawn();
            let child = child.with_context(|| format!("cannot start {}", process.name))?;
            let program = command.as_std().get_program();
            let metrics = loopback(process.metrics_port);
            processes.push(json!({
                "name": process.name,
                "roles": process.roles,
                "pid": child.id(),
                "argv": [program.to_string_lossy(), "node", "--config", config],
                "disks": Vec::from_iter(directory.disk_of(process)),
                "metrics": format!("http://{metrics}/metrics"),
                "log": log,
            }));
            let (name, roles) = (process.name.clone(), process.roles.clone());
            self.0.push(Daemon { name, roles, metrics, log, child });
        }
        Ok(json!({ "nbd_socket": directory.socket(), "processes": processes }))
    }

    pub fn count(&self, role: Role) -> usize {
        self.0.iter().filter(|daemon| daemon.roles.contains(&role)).count()
    }

    /// Waits for a daemon to end, and says which one and how.
    pub async fn next_exit(&mut self) -> String {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let waits = self.0.iter_mut().map(|daemon| Box::pin(daemon.child.wait()));
        let (status, index, _) = futures_util::future::select_all(waits).await;
        let Daemon { name, log, .. } = self.0.remove(index);
        let failed =
            status.as_ref().is_ok_and(|status| status.code().is_some_and(|code| code != 0));
        let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let why = last_line(&log).filter(|_| failed).map(|line| format!(": {line}"));
        format!("{name} died ({how}; its log is {log:?}){}", why.unwrap_or_default())
    }

    /// Stops the gateway first and the masters last, so that no daemon reacts to another's exit.
    pub async fn stop(&mut self) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        for role in [Role::Gateway, Role::BlockServer, Role::ChunkServer, Role::Master] {
            let group: Vec<_> =
                self.0.extract_if(.., |daemon| daemon.roles.contains(&role)).collect();
            let pids = group.iter().filter_map(|d| Pid::from_raw(d.child.id()?.try_into().ok()?));
            for pid in pids {
                // SIGINT skips the hand-over. SIGCONT lets a stopped process act on it.
                kill_process(pid, Signal::INT).and_then(|()| kill_process(pid, Signal::CONT)).ok();
            }
            for mut daemon in group {
                if timeout_at(deadline, daemon.child.wait()).await.is_err() {
                    daemon.child.kill().await.ok();
                }
            }
        }
    }
}

impl Daemon {
    /// Whether all of its roles have started.
    pub async fn is_ready(&self) -> bool {
        let asked = timeout(Duration::from_secs(1), http_get(&self.metrics, "/ready", 4096)).await;
        // A master that has lost its directory is never ready, but the cluster can still start.
        matches!(asked, Ok(Ok(reply)) if reply.starts_with("HTTP/") && !reply.ends_with(STARTING))
    }
}

fn last_line(log: &Path) -> Option<String> {
    let (mut file, mut tail) = (File::open(log).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(4096))).ok()?;
    file.read_to_end(&mut tail).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    Some(tail.lines().last()?.trim_start_matches("error: ").replace(char::is_control, " "))
}
