//! A real Linux guest in QEMU, as `tests/guest/make-vm` makes it, with a shell and a monitor.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    time::Duration,
};

use serde_json::{Value, json};

use super::{Cluster, Process, eventually, run, tool};

/// An emulated guest is slow, and shares the machine with other tests.
const TIMEOUT: Duration = Duration::from_secs(180);

/// A running QEMU, with connections to the guest's shell and to the QMP monitor.
pub struct Vm {
    shell: BufReader<UnixStream>,
    monitor: BufReader<UnixStream>,
    logs: [PathBuf; 2],
    _qemu: Process,
}

fn read_line(from: &mut BufReader<UnixStream>) -> String {
    let mut line = String::new();
    assert!(from.read_line(&mut line).expect("the guest is silent") > 0, "QEMU has ended");
    line
}

impl Vm {
    /// The arguments for a disk that is served on `LABEL.sock`.
    pub fn vhost_disk(id: &str, label: &str) -> String {
        let version = run(&mut tool("qemu-system-x86_64 --version")).ok();
        let major = version.split([' ', '.']).find_map(|word| word.parse::<u32>().ok()).unwrap();
        let reconnect = if major >= 10 { "reconnect-ms=100" } else { "reconnect=1" };
        format!(
            "-chardev socket,id={id},path={label}.sock,{reconnect} \
             -device vhost-user-blk-pci,chardev={id},num-queues=2"
        )
    }

    /// Starts QEMU in the cluster's directory.
    pub fn start(cluster: &Cluster, name: &str, arguments: &str) -> Self {
        let listeners = ["shell", "monitor"]
            .map(|kind| UnixListener::bind(cluster.path(&format!("{name}.{kind}"))).unwrap());
        let mut command = tool(&format!(
            "qemu-system-x86_64 -nodefaults -no-user-config -no-reboot -display none -accel tcg \
             -cpu max -smp 2 -m 256M -object memory-backend-memfd,id=ram,size=256M,share=on \
             -machine q35,memory-backend=ram -kernel vmlinuz -initrd initrd.cpio \
             -serial file:{name}.console -serial unix:{name}.shell -qmp unix:{name}.monitor \
             {arguments} -append"
        ));
        command.arg("console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests");
        let logs = ["log", "console"].map(|kind| cluster.path(&format!("{name}.{kind}")));
        let mut qemu = Process::logging_to(&logs[0], command.current_dir(cluster.path("")));
        let [shell, monitor] = listeners.map(|listener| {
            listener.set_nonblocking(true).unwrap();
            let mut accepted = None;
            eventually("QEMU connects", || {
                assert_eq!(qemu.ended(), None, "{}", fs::read_to_string(&logs[0]).unwrap());
                accepted = listener.accept().ok();
                accepted.is_some()
            });
            let (stream, _) = accepted.unwrap();
            stream.set_read_timeout(Some(TIMEOUT)).unwrap();
            BufReader::new(stream)
        });
        let mut vm = Self { shell, monitor, logs, _qemu: qemu };
        vm.qmp("qmp_capabilities", json!({}));
        vm
    }

    /// Waits for the guest's shell to be ready, and returns what it has printed, and its status.
    pub fn await_prompt(&mut self) -> (String, bool) {
        let mut output = String::new();
        loop {
            let line = read_line(&mut self.shell);
            match line.strip_prefix("#done ") {
                Some(status) => return (output.trim().to_owned(), status.trim() == "0"),
                None => output += &line,
            }
        }
    }

    /// Runs one line, which must succeed, in the guest's shell.
    #[track_caller]
    pub fn sh(&mut self, line: &str) -> String {
        writeln!(self.shell.get_mut(), "{line}").unwrap();
        let (output, succeeded) = self.await_prompt();
        assert!(succeeded, "{line}\n{output}");
        output
    }

    #[track_caller]
    pub fn qmp(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments });
        writeln!(self.monitor.get_mut(), "{request}").unwrap();
        loop {
            let mut reply: Value = serde_json::from_str(&read_line(&mut self.monitor)).unwrap();
            assert!(reply["error"].is_null(), "{request}: {reply}");
            if let Some(result) = reply.get_mut("return") {
                return result.take();
            }
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        for log in self.logs.iter().filter(|_| std::thread::panicking()) {
            eprintln!("--- {}\n{}", log.display(), fs::read_to_string(log).unwrap_or_default());
        }
    }
}
