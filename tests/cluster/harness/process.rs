//! Runs child processes, none of which can outlive its test or block it for ever.

use std::{
    fs::{self, File},
    io::{Read, Seek},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use super::eventually;

/// The binary under test, kept away from any cluster of the user's.
pub fn cairn() -> Command {
    cairn_at(env!("CARGO_BIN_EXE_cairn").as_ref())
}

/// The same for the binary of any release.
pub(super) fn cairn_at(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_remove("CAIRN_CONFIG").env("XDG_DATA_HOME", "/nonexistent");
    command
}

/// A program and its arguments, split at spaces.
pub fn tool(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let path = std::env::var("PATH").unwrap_or_default();
    command.args(words).env("PATH", format!("{path}:/usr/sbin:/sbin"));
    command
}

/// A child that is killed when dropped.
pub struct Process(Child);

impl Process {
    fn start(command: &mut Command, stdout: File, stderr: File) -> Self {
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
        Self(child.unwrap_or_else(|why| panic!("{command:?}: {why}; try `scripts/setup test`")))
    }

    pub fn logging_to(log: &Path, command: &mut Command) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        Self::start(command, file.try_clone().unwrap(), file)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self, name: &str) -> ExitStatus {
        eventually(&format!("{name} ends"), || self.ended().is_some());
        self.ended().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// The exit status and output of a finished command.
#[derive(Debug)]
pub struct Outcome {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [stdout, stderr] = files.each_ref().map(|file| file.try_clone().unwrap());
    let mut process = Process::start(command, stdout, stderr);
    let words: Vec<_> = command.get_args().collect();
    let command = format!("{:?} {words:?}", command.get_program());
    let status = process.wait(&command);
    let [stdout, stderr] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Outcome { command, status, stdout, stderr }
}

impl Outcome {
    /// Requires success, and returns the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        let Self { command, status, stdout, stderr } = self;
        assert!(status.success(), "{command}: {status}\n{stdout}{stderr}");
        stdout
    }

    /// Requires an orderly failure whose message, on standard error, has all of these words.
    #[track_caller]
    pub fn fails_naming(self, words: &[&str]) {
        assert!(matches!(self.status.code(), Some(1..=100)), "no orderly failure: {self:#?}");
        assert!(!self.stderr.contains('\x1b'), "an escape reached the terminal: {self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not named: {self:#?}");
        }
    }
}

/// Sends a signal, and ignores a process that has already exited.
pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).ok();
}

pub(super) fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}

/// A zombie counts as alive until its last thread has closed its files.
pub(super) fn is_alive(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| state != "Z")
        || status_field(pid, "Threads").is_some_and(|threads| threads != "1")
}
