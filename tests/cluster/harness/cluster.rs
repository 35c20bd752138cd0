//! A cluster in a temporary directory: runs commands, and starts, pauses and kills its daemons.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Disk, Json, MIB, Nbd, Process, TIMEOUT, cairn, eventually, free_address,
    process::{Outcome, cairn_at, is_alive, status_field},
    run, send_signal, tool,
};

const LOG_TAIL_LINES: usize = 25;

/// One process of the cluster, and how to restart it.
struct Daemon {
    name: String,
    argv: Vec<String>,
    metrics: String,
    /// `None` once the test has stopped the process. Any other exit fails the test.
    pid: Option<u32>,
    /// Present unless `cairn dev` is its parent.
    _child: Option<Process>,
}

/// One test's cluster. Dropping it kills its processes and removes its files. If the test has
/// failed, it first prints the status and the ends of the logs.
pub struct Cluster {
    daemons: Vec<Daemon>,
    dev: Option<Process>,
    /// The binary that commands, exports and new daemons run.
    pub program: PathBuf,
    /// The network namespace in which commands and new daemons run, if not the test's own.
    pub namespace: Option<String>,
    /// A library for the daemons that are restarted from now on; see `clock.c`.
    pub preload: Option<PathBuf>,
    directory: TempDir,
}

impl Cluster {
    /// A directory in which nothing runs yet.
    pub fn empty() -> Self {
        let directory = tempfile::Builder::new().prefix("cairn-test-").tempdir().unwrap();
        let program = cairn().get_program().into();
        Self { daemons: Vec::new(), dev: None, program, namespace: None, preload: None, directory }
    }

    /// A directory with an authority and a `cairn.toml` for these masters, and nothing running.
    pub fn init(masters: &[String]) -> Self {
        let cluster = Self::empty();
        cluster.cli(&format!("init --masters {}", masters.join(",")));
        cluster
    }

    /// A `cairn dev`, with small disks unless the flags say otherwise.
    pub fn dev(flags: &str) -> Self {
        let mut cluster = Self::empty();
        let small = if flags.contains("--disk-size") { "" } else { "--disk-size 512M" };
        cluster.start_dev(&format!("{flags} {small}"));
        cluster
    }

    pub fn start_dev(&mut self, flags: &str) {
        let log = self.path("dev.log");
        fs::write(&log, "").unwrap();
        let mut command = cairn_at(&self.program);
        command.args(["dev", "--dir"]).arg(self.directory.path()).args(flags.split_whitespace());
        let dev = self.dev.insert(Process::logging_to(&log, &mut command));
        eventually("`cairn dev` is ready", || {
            assert_eq!(dev.ended(), None, "`cairn dev` ended");
            fs::read_to_string(&log).unwrap().lines().any(|line| line.starts_with("ready"))
        });
        self.daemons = (self.description()["processes"].items().iter())
            .map(|process| Daemon {
                name: process["name"].text().to_owned(),
                argv: process["argv"].items().iter().map(|word| word.text().to_owned()).collect(),
                metrics: process["metrics"].text().to_owned(),
                pid: Some(process["pid"].number().try_into().unwrap()),
                _child: None,
            })
            .collect();
    }

    /// Sends `cairn dev` a signal, and waits until it and its daemons have gone.
    pub fn stop_dev(&mut self, signal: Signal) -> std::process::ExitStatus {
        let mut dev = self.dev.take().unwrap();
        send_signal(dev.pid(), signal);
        let status = dev.wait("`cairn dev`");
        eventually("its daemons end", || !self.daemons.iter().flat_map(|d| d.pid).any(is_alive));
        self.daemons.clear();
        status
    }

    pub fn description(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("cluster.json")).unwrap()).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(&format!("{name}.log"))).unwrap()).into_owned()
    }

    /// `cairn`, in the cluster's directory and configured for it.
    pub fn command(&self) -> Command {
        let mut command = match &self.namespace {
            Some(namespace) => {
                let mut command = tool(&format!("ip netns exec {namespace}"));
                command.arg(&self.program);
                command
            }
            None => cairn_at(&self.program),
        };
        command.current_dir(self.directory.path()).env("CAIRN_CONFIG", self.path("cairn.toml"));
        command
    }

    /// Runs `cairn` in the cluster's directory.
    #[track_caller]
    pub fn try_words(&self, words: &[&str]) -> Outcome {
        run(self.command().args(words))
    }

    #[track_caller]
    pub fn try_cli(&self, line: &str) -> Outcome {
        run(self.command().args(line.split_whitespace()))
    }

    /// Runs a command that must succeed, and returns its JSON.
    #[track_caller]
    pub fn cli(&self, line: &str) -> Value {
        let report = self.try_cli(&format!("{line} --json")).ok();
        serde_json::from_str(&report).unwrap_or_else(|why| panic!("{line}: {why} in {report:?}"))
    }

    /// Retries an idempotent command until it succeeds, and returns its JSON. The masters may be
    /// away for longer than one attempt waits.
    #[track_caller]
    pub fn cli_retry(&self, line: &str) -> Value {
        let mut report = None;
        eventually(&format!("`{line}` succeeds"), || {
            let outcome = self.try_cli(&format!("{line} --json"));
            report = outcome.status.success().then_some(outcome.stdout);
            report.is_some()
        });
        serde_json::from_str(&report.unwrap()).unwrap()
    }

    #[track_caller]
    pub fn cli_list(&self, line: &str) -> Vec<Value> {
        self.cli_retry(line).items().to_vec()
    }

    /// Runs another program, which must succeed, in the cluster's directory.
    #[track_caller]
    pub fn tool(&self, line: &str) -> String {
        run(tool(line).current_dir(self.directory.path())).ok()
    }

    /// The status, whatever the health.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.try_cli("status --json").stdout).unwrap_or_default()
    }

    /// A node's entry in the status, or null.
    pub fn node(&self, name: &str) -> Value {
        self.cli_retry("status")["nodes"]
            .items()
            .iter()
            .find(|node| node["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    pub fn replicas_on(&self, name: &str) -> u64 {
        self.node(name)["disks"].items().iter().map(|disk| disk["replicas"].number()).sum()
    }

    /// The ChunkServer with the most data.
    pub fn fullest(&self) -> String {
        let disks = self.cli("disk list");
        let fullest = disks.items().iter().max_by_key(|disk| disk["used_bytes"].number());
        fullest.unwrap()["node"].text().to_owned()
    }

    /// The BlockServer of a volume's first segment.
    pub fn owner(&self, volume: &str) -> String {
        self.cli_retry(&format!("volume info {volume}"))["segments"][0]["blockserver"]
            .text()
            .to_owned()
    }

    pub fn leader(&self) -> String {
        self.cli_retry("status")["master_leader"].text().to_owned()
    }

    #[track_caller]
    pub fn await_health(&self, health: &str) {
        eventually(&format!("the health is {health}"), || self.status()["health"] == health);
    }

    #[track_caller]
    pub fn await_state(&self, node: &str, state: &str) {
        eventually(&format!("{node} is {state}"), || self.node(node)["state"] == state);
    }

    /// Waits until every chunk has all of its copies.
    #[track_caller]
    pub fn await_replicated(&self) {
        eventually("no chunk is degraded", || {
            let status = self.status();
            status["chunks"] != 0 && status["chunks_degraded"] == 0
        });
    }

    /// The gateway gives a volume up a moment after its last connection closes.
    #[track_caller]
    pub fn await_detached(&self, volume: &str) {
        let info = format!("volume info {volume}");
        eventually(&format!("{volume} is detached"), || self.cli(&info)["holder"].is_null());
    }

    pub fn uri(&self, export: &str) -> String {
        format!("nbd+unix:///{export}?socket={}", self.path("nbd.sock").display())
    }

    #[track_caller]
    pub fn connect(&self, export: &str) -> Nbd {
        let mut outcome = Err(String::new());
        eventually("the gateway reaches the masters", || {
            outcome = Nbd::connect(&self.path("nbd.sock"), export);
            !outcome.as_ref().is_err_and(|why| why.contains("masters are unreachable"))
        });
        outcome.expect("the export is refused")
    }

    /// Writes `NAME.toml` for a node of this cluster. `rest` has its own keys and its roles.
    pub fn write_config(&self, name: &str, rest: &str) {
        let (masters, credential) =
            (&self.config("cairn")["masters"], format!("credentials/{name}"));
        if !self.path(&credential).exists() {
            self.cli(&format!("credential issue {name} --role node"));
        }
        let common = format!(
            "masters = {masters}\ncredential = {credential:?}\nname = {name:?}\nmetrics = {:?}\n",
            free_address()
        );
        // All nodes of a test share a machine, which by default is one failure domain.
        let is_unnamed = rest.contains("[chunkserver]") && !rest.contains("failure_domain");
        let domain =
            if is_unnamed { format!("failure_domain = {name:?}\n") } else { String::new() };
        fs::write(self.path(&format!("{name}.toml")), common + &domain + rest).unwrap();
    }

    pub fn config(&self, name: &str) -> toml::Table {
        fs::read_to_string(self.path(&format!("{name}.toml"))).unwrap().parse().unwrap()
    }

    /// Changes a setting, which takes effect at the daemon's next start.
    pub fn configure(&self, name: &str, section: &str, key: &str, value: impl Into<toml::Value>) {
        let mut config = self.config(name);
        config
            .entry(section)
            .or_insert(toml::Table::new().into())
            .as_table_mut()
            .unwrap()
            .insert(key.to_owned(), value.into());
        self.replace_config(name, &config);
    }

    /// A daemon that is starting reads the old file or the new one, and never an empty one.
    pub fn replace_config(&self, name: &str, config: &toml::Table) {
        let path = self.path(&format!("{name}.toml"));
        fs::write(path.with_extension("new"), config.to_string()).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    }

    /// Starts a new daemon from `NAME.toml`.
    pub fn launch(&mut self, name: &str) {
        let (config, mut command) = (self.path(&format!("{name}.toml")), self.command());
        command.args(["node", "--config"]).arg(config);
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let argv = words.map(|word| word.to_str().unwrap().to_owned()).collect();
        let (name, metrics) = (name.to_owned(), String::new());
        self.daemons.push(Daemon { name: name.clone(), argv, metrics, pid: None, _child: None });
        self.restart(&name);
    }

    /// Adds a node that listens on a free port, and waits until the masters know it.
    pub fn add_node(&mut self, name: &str, rest: &str) {
        self.write_config(name, &format!("listen = {:?}\n{rest}", free_address()));
        self.launch(name);
        self.await_state(name, "up");
    }

    /// Adds a gateway, and returns its socket.
    pub fn add_gateway(&mut self, name: &str) -> PathBuf {
        self.write_config(name, &format!("[gateway]\nsocket = '{name}.sock'"));
        self.launch(name);
        self.await_state(name, "up");
        self.path(&format!("{name}.sock"))
    }

    /// The disk of a ChunkServer that `cairn dev` made.
    pub fn disk(&self, node: &str) -> Disk {
        Disk(self.path(&format!("{node}/disk0")))
    }

    pub fn new_disk(&self, name: &str) -> Disk {
        Disk::create(self.path(name), 512 * MIB)
    }

    /// The daemons whose names begin with `prefix`.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        self.daemons
            .iter()
            .map(|d| d.name.clone())
            .filter(|name| name.starts_with(prefix))
            .collect()
    }

    fn position(&self, name: &str) -> usize {
        self.daemons.iter().position(|daemon| daemon.name == name).expect("a daemon of that name")
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.daemons[self.position(name)].pid.expect("a running daemon")
    }

    pub fn pause(&self, name: &str) {
        let pid = self.pid(name);
        send_signal(pid, Signal::STOP);
        eventually("it has stopped", || status_field(pid, "State").as_deref() == Some("T"));
    }

    pub fn resume(&self, name: &str) {
        send_signal(self.pid(name), Signal::CONT);
    }

    pub fn kill(&mut self, name: &str) {
        self.kill_all(&[name.to_owned()]);
    }

    /// Kills these daemons at the same moment.
    pub fn kill_all(&mut self, names: &[String]) {
        let pids: Vec<_> = names.iter().map(|name| self.pid(name)).collect();
        assert!(pids.iter().all(|&pid| is_alive(pid)), "one of {names:?} has died by itself");
        pids.iter().for_each(|&pid| send_signal(pid, Signal::KILL));
        eventually("killed daemons end", || !pids.iter().copied().any(is_alive));
        for name in names {
            let position = self.position(name);
            self.daemons[position].pid = None;
        }
    }

    /// Waits for a daemon that is expected to exit.
    #[track_caller]
    pub fn await_end(&mut self, name: &str) {
        let (pid, position) = (self.pid(name), self.position(name));
        eventually(&format!("{name} ends"), || !is_alive(pid));
        self.daemons[position].pid = None;
    }

    /// Makes later starts of a daemon go through the program `launcher`.
    pub fn wrap(&mut self, name: &str, launcher: &str) {
        let position = self.position(name);
        self.daemons[position]
            .argv
            .insert(0, self.directory.path().join(launcher).display().to_string());
    }

    /// Makes a daemon run another binary from its next start.
    pub fn install(&mut self, name: &str, program: &Path) {
        let position = self.position(name);
        self.daemons[position].argv[0] = program.display().to_string();
    }

    /// Runs a dead daemon's `argv` again.
    pub fn restart(&mut self, name: &str) {
        let (log, position) = (self.path(&format!("{name}.log")), self.position(name));
        let daemon = &mut self.daemons[position];
        assert_eq!(daemon.pid, None);
        let mut command = Command::new(&daemon.argv[0]);
        if let Some(library) = &self.preload {
            command.env("LD_PRELOAD", library).env("CLOCK_FILE", log.with_extension("clock"));
        }
        let child = Process::logging_to(&log, command.args(&daemon.argv[1..]));
        (daemon.pid, daemon._child) = (Some(child.pid()), Some(child));
    }

    /// Kills every daemon that runs, and starts them again.
    pub fn crash_and_restart(&mut self) {
        let running = self.daemons.iter().filter(|daemon| daemon.pid.is_some());
        let names: Vec<_> = running.map(|daemon| daemon.name.clone()).collect();
        self.kill_all(&names);
        names.iter().for_each(|name| self.restart(name));
        eventually("the masters answer", || self.try_cli("volume list").status.success());
    }

    pub fn peak_memory_bytes(&self, name: &str) -> u64 {
        status_field(self.pid(name), "VmHWM").unwrap().parse::<u64>().unwrap() << 10
    }

    /// What a daemon that `cairn dev` made serves at its `metrics` address.
    pub fn metrics(&self, name: &str) -> String {
        let url = &self.daemons[self.position(name)].metrics;
        let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "GET /{path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(" 200 "), "{head}");
        body.to_owned()
    }

    /// The sum of a metric over its labels.
    pub fn metric(&self, daemon: &str, name: &str) -> f64 {
        let text = self.metrics(daemon);
        let samples = text.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    fn print_diagnostics(&self) {
        // Nothing here may panic or hang, since the test is already unwinding.
        let mut status = self.command();
        if let Ok(output) = status.arg("status").output() {
            eprintln!("--- cairn status\n{}", String::from_utf8_lossy(&output.stdout));
        }
        for name in ["dev".to_owned()].into_iter().chain(self.names("")) {
            let log = fs::read_to_string(self.path(&format!("{name}.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_TAIL_LINES)..];
            eprintln!("--- {name}.log\n{}", tail.join("\n"));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let died = self.daemons.iter().find(|daemon| daemon.pid.is_some_and(|pid| !is_alive(pid)));
        if thread::panicking() || died.is_some() {
            self.print_diagnostics();
        }
        // Daemons that `cairn dev` started die with it, and the others with their `Process`.
        if let Some(daemon) = died.filter(|_| !thread::panicking()) {
            panic!("{} died by itself", daemon.name);
        }
    }
}
