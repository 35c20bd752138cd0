//! Nobody reads a process's output, or one of its threads hangs.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::{fs::OpenOptionsExt, net::UnixDatagram},
    path::PathBuf,
    time::Duration,
};

use rustix::process::Signal;

use crate::harness::{
    Cluster, MIB, Model, Process, TIMEOUT, eventually, free_address, send_signal,
};

const SMALL: &str = "--masters 1 --blockservers 1 --chunkservers 3";

/// A pipe that is full, and whose reader takes nothing until it is asked to.
struct StuckPipe {
    path: PathBuf,
    end: File,
}

impl StuckPipe {
    fn new(cluster: &Cluster) -> Self {
        cluster.tool("mkfifo stuck");
        let (path, mut options) = (cluster.path("stuck"), File::options());
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let mut pipe = Self { end: options.open(&path).unwrap(), path };
        pipe.fill();
        pipe
    }

    fn fill(&mut self) {
        while self.end.write(&[b'\n'; 4096]).is_ok() {}
    }

    fn read_until(&mut self, words: &str) {
        let (mut text, mut bytes) = (String::new(), vec![0; 1 << 16]);
        eventually(&format!("{words:?} is written"), || {
            while let Ok(length) = self.end.read(&mut bytes) {
                text.drain(..text.rfind('\n').unwrap_or(0));
                text += &String::from_utf8_lossy(&bytes[..length]);
                if text.contains(words) {
                    return true;
                }
            }
            false
        });
    }
}

#[test]
fn daemons_serve_on_while_nobody_reads_their_log() {
    let mut cluster = Cluster::dev(SMALL);
    let (mut pipe, names) = (StuckPipe::new(&cluster), cluster.names(""));
    cluster.kill_all(&names);
    let start = |name: &String| {
        let mut command = cluster.command();
        command.args(["node", "--config", &format!("{name}.toml")]);
        Process::logging_to(&pipe.path, command.env("CAIRN_LOG", "debug,openraft=debug"))
    };
    let mut daemons: Vec<_> = names.iter().map(start).collect();
    cluster.await_health("ok");
    Model::filled(&cluster, "vm", MIB).check(&cluster);
    eventually("lines are dropped", || {
        cluster.cli_retry("volume list");
        cluster.metric("master-1", "cairn_log_dropped_lines_total") > 0.0
    });
    pipe.read_until("lines that could not be written here");

    pipe.fill();
    daemons.iter().for_each(|daemon| send_signal(daemon.pid(), Signal::INT));
    daemons.iter_mut().for_each(|daemon| assert!(daemon.wait("a daemon").success()));
}

#[test]
fn dev_and_an_export_serve_and_stop_while_nobody_reads_their_output() {
    let mut cluster = Cluster::dev(SMALL);
    cluster.stop_dev(Signal::TERM);
    let pipe = StuckPipe::new(&cluster);
    let start = |line: &str| {
        let mut command = cluster.command();
        Process::logging_to(&pipe.path, command.env_remove("CAIRN_LOG").args(line.split(' ')))
    };
    let dev = start("dev --dir .");
    cluster.await_health("ok");
    let address = free_address();
    let export = start(&format!("export vhost-user demo --socket vm.sock --metrics {address}"));
    // The thread that answers `/ready` has printed its `ready` line by then.
    eventually("the export is ready", || {
        let Ok(mut stream) = std::net::TcpStream::connect(&address) else { return false };
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(b"GET /ready HTTP/1.0\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap().contains(" 200 ")
    });
    for mut process in [export, dev] {
        send_signal(process.pid(), Signal::TERM);
        assert!(process.wait("it").success());
    }
}

/// One thread of a child, stopped until this is dropped.
struct StoppedThread(libc::pid_t);

#[allow(unsafe_code)]
impl StoppedThread {
    fn new(pid: u32, name: &str) -> Self {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(Result::unwrap);
        let is_it = |path: &PathBuf| {
            fs::read_to_string(path.join("comm")).is_ok_and(|comm| comm.starts_with(name))
        };
        let path = threads.map(|thread| thread.path()).find(is_it).expect("a thread of that name");
        let id: i32 = path.file_name().unwrap().to_str().unwrap().parse().unwrap();
        // SAFETY: none of these calls is given memory to read or write.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, id, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, id, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(id, std::ptr::null_mut(), libc::__WALL), id);
        }
        Self(id)
    }
}

#[allow(unsafe_code)]
impl Drop for StoppedThread {
    fn drop(&mut self) {
        // SAFETY: the call is given no memory to read or write.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn the_watchdog_is_fed_only_while_every_thread_responds() {
    let cluster = Cluster::init(&[free_address()]);
    let master = cluster.config("cairn")["masters"][0].to_string();
    let roles = format!("[master]\nlisten = {master}\ndirectory = 'm'\n[blockserver]");
    cluster.write_config("node", &format!("listen = {:?}\n{roles}", free_address()));
    let systemd = UnixDatagram::bind(cluster.path("notify")).unwrap();
    let mut command = cluster.command();
    command.env("NOTIFY_SOCKET", cluster.path("notify")).env("WATCHDOG_USEC", "200000");
    let node = Process::logging_to(
        &cluster.path("node.log"),
        command.args(["node", "--config", "node.toml"]),
    );
    let is_fed_within = |limit| {
        let mut message = [0; 64];
        systemd.set_read_timeout(Some(limit)).unwrap();
        systemd.recv(&mut message).is_ok_and(|length| message[..length] == *b"WATCHDOG=1")
    };
    let check_fed = || assert!((0..20).all(|_| is_fed_within(TIMEOUT)));
    cluster.cli_retry("status");
    for thread in ["reactor", "master", "cairn"] {
        check_fed();
        let _stopped = StoppedThread::new(node.pid(), thread);
        eventually("it is no longer fed", || !is_fed_within(Duration::from_millis(300)));
    }
    send_signal(node.pid(), Signal::HUP);
    eventually("it has reloaded", || cluster.log("node").contains("reloaded"));
    check_fed();
}
