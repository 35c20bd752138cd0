//! The masters under test: production daemons, in a directory that is removed afterwards.

use std::{collections::BTreeMap, fs, path::Path, process::Child, time::Duration};

use anyhow::{Context, Result, bail};
use cairn_masters_client::GrpcTransport;
use cairn_process::{Ports, daemon_command, http_get};
use cairn_protocol::control::{Call, MasterError, Masters};
use cairn_security::{Authority, CredentialSpec, Guard, Principal, Role};
use tempfile::TempDir;
use tokio::{runtime::Handle, time::sleep};

use super::options::Options;

pub const RETRY_INTERVAL: Duration = Duration::from_millis(20);

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// The masters' processes, with their configuration and credentials.
pub struct MasterGroup {
    running: BTreeMap<String, Daemon>,
    addresses: Vec<String>,
    /// Each master's metrics address, by name.
    members: BTreeMap<String, String>,
    pub node: Guard,
    pub admin: Guard,
    root: TempDir,
    _ports: Ports,
}

/// A master's metrics at one moment.
pub struct Scrape(String);

impl Scrape {
    /// Returns 0 for a metric that is not there yet.
    pub fn get(&self, name: &str) -> f64 {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        self.0.lines().find_map(value).unwrap_or(0.0)
    }
}

fn issue(authority: &Authority, root: &Path, role: Role) -> Result<Guard> {
    let path = root.join(role.name());
    authority.issue(&CredentialSpec::new(Principal::new(role, "bench")), &path)?;
    Ok(Guard::load(&path)?)
}

impl MasterGroup {
    /// Configures the masters, and starts none.
    pub fn new(options: &Options) -> Result<Self> {
        let parent = options.dir.clone().unwrap_or_else(std::env::temp_dir);
        let root = TempDir::with_prefix_in("cairn-bench-", &parent)
            .with_context(|| format!("cannot write in {parent:?}; choose another --dir"))?;
        let authority = Authority::create(&root.path().join("authority"), "bench")?;
        let node = issue(&authority, root.path(), Role::Node)?;
        let admin = issue(&authority, root.path(), Role::Admin)?;
        let mut ports = Ports::default();
        let mut pick = || ports.pick().map(|port| format!("127.0.0.1:{port}"));
        let addresses = (0..options.masters).map(|_| pick()).collect::<Result<Vec<_>>>()?;
        let mut members = BTreeMap::new();
        // The default at full size, and few enough for a small run to reach.
        let entries = (options.chunks / 64).clamp(8, 4096);
        let (credential, dead_ms) = (Role::Node.name(), options.dead_after.as_millis());
        for (number, address) in (1..).zip(&addresses) {
            let (name, metrics) = (format!("master-{number}"), pick()?);
            let config = format!(
                "name = {name:?}\nmasters = {addresses:?}\ncredential = {credential:?}\n\
                 metrics = {metrics:?}\n[master]\nlisten = {address:?}\ndirectory = {name:?}\n\
                 snapshot_after_entries = {entries}\nrepair_delay = \"0s\"\n\
                 chunkserver_down_after = \"{dead_ms}ms\"\nblockserver_dead_after = \"{dead_ms}ms\"\n"
            );
            fs::write(root.path().join(format!("{name}.toml")), config)?;
            members.insert(name, metrics);
        }
        Ok(Self { running: BTreeMap::new(), addresses, members, node, admin, root, _ports: ports })
    }

    /// Opens a new connection to the masters.
    pub fn connect(&self, guard: &Guard) -> GrpcTransport {
        GrpcTransport::new(self.addresses.clone(), guard.clone(), Handle::current())
    }

    /// Starts the masters that are not running.
    pub fn start(&mut self) -> Result<()> {
        for name in self.members.keys() {
            if self.running.contains_key(name) {
                continue;
            }
            let path = self.root.path().join(name);
            let [config, log] = ["toml", "log"].map(|kind| path.with_extension(kind));
            let child = daemon_command(&config, &log)?.spawn();
            let child = child.with_context(|| format!("cannot start {name}"))?;
            self.running.insert(name.clone(), Daemon(child));
        }
        Ok(())
    }

    /// Kills the chosen masters with SIGKILL, as in a crash.
    pub fn kill(&mut self, should_kill: impl Fn(&str) -> bool) {
        self.running.retain(|name, _| !should_kill(name));
    }

    /// Kills all masters, and deletes their directories.
    pub fn wipe(&mut self) -> Result<()> {
        self.running.clear();
        let remove = |name| fs::remove_dir_all(self.root.path().join(name));
        Ok(self.members.keys().try_for_each(remove)?)
    }

    pub fn is_down(&self) -> bool {
        self.running.is_empty()
    }

    /// Fails if a master has exited by itself.
    pub fn check(&mut self) -> Result<()> {
        for (name, Daemon(child)) in &mut self.running {
            if let Some(status) = child.try_wait()? {
                let log = fs::read_to_string(self.root.path().join(format!("{name}.log")))?;
                let last_line = log.lines().last().unwrap_or("it logged nothing");
                bail!("{name} died ({status}): {last_line}");
            }
        }
        Ok(())
    }

    pub fn scrape(&self, name: &str) -> impl Future<Output = Result<Scrape>> + use<> {
        let address = self.members.get(name).cloned();
        async move {
            let address = address.context("an unknown master leads")?;
            Ok(Scrape(http_get(&address, "/metrics", u64::MAX).await?))
        }
    }
}

/// Retries a call for as long as its error is transient.
pub async fn call_with_retry<C: Call + Clone>(
    masters: &Masters,
    call: C,
) -> Result<C::Reply, MasterError> {
    loop {
        match masters.call(call.clone()).await {
            Err(error) if error.is_transient() => sleep(RETRY_INTERVAL).await,
            result => return result,
        }
    }
}
