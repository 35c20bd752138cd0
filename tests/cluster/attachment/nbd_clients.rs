//! NBD clients of different hosts, and QEMU's own client as it reconnects.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Stdio},
};

use super::SMALL;
use crate::harness::{Cluster, Nbd, eventually, free_address, nbd::DISCONNECT, run, tool};

const PROMPT: &str = "qemu-io> ";

/// A `qemu-io` that keeps its disk open, as a guest does. It reconnects at its next request.
struct Guest {
    child: Child,
    log: PathBuf,
}

impl Guest {
    fn start(cluster: &Cluster, disk: &str) -> Self {
        let log = cluster.path(&format!("guest-{}.log", fastrand::u32(..)));
        let file = File::create(&log).unwrap();
        let mut command = tool(&format!("qemu-io {disk}"));
        command.current_dir(cluster.path("")).stdin(Stdio::piped());
        let child = command.stderr(file.try_clone().unwrap()).stdout(file).spawn().unwrap();
        let mut guest = Self { child, log };
        eventually("qemu-io has opened its disk", || {
            assert_eq!(guest.child.try_wait().unwrap(), None, "qemu-io ended: {}", guest.output());
            guest.output().contains(PROMPT)
        });
        guest
    }

    fn output(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Whether the command succeeds.
    fn does(&mut self, command: &str) -> bool {
        let before = self.output().len();
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
        eventually("qemu-io answers", || self.output()[before..].contains(PROMPT));
        !self.output()[before..].contains("failed")
    }

    fn quit(mut self) {
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

const LOCAL: &str = "--image-opts driver=nbd,path=nbd.sock,export=demo,reconnect-delay=20";

fn over_tls(address: &str, host: &str, reconnect_delay_s: u32) -> String {
    let port = address.rsplit(':').next().unwrap();
    format!(
        "--object tls-creds-x509,id=t,endpoint=client,dir=credentials/{host} --image-opts \
         driver=nbd,host=127.0.0.1,port={port},export=demo,tls-creds=t,\
         reconnect-delay={reconnect_delay_s}"
    )
}

#[track_caller]
fn assert_refused(cluster: &Cluster, disk: &str, words: &[&str]) {
    run(tool(&format!("qemu-io {disk} -c flush")).current_dir(cluster.path("")))
        .fails_naming(words);
}

fn restart_gateway(cluster: &mut Cluster) {
    cluster.kill("gateway-1");
    cluster.restart("gateway-1");
    Nbd::greet(&cluster.path("nbd.sock"));
}

/// Puts the gateway in namespaces from which it cannot see which process has a socket, as if its
/// clients were on other machines.
fn hide_clients(cluster: &mut Cluster, options: &str) {
    let launcher = cluster.path("apart");
    let script = format!("#!/bin/sh\nexec unshare --map-current-user {options} \"$@\"\n");
    fs::write(&launcher, script).unwrap();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).unwrap();
    cluster.wrap("gateway-1", "apart");
    restart_gateway(cluster);
}

#[test]
fn a_second_host_needs_a_hand_over_that_names_it() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    let [a, b, c] = ["host-a", "host-b", "host-c"].map(|host| {
        cluster.cli(&format!("credential issue {host} --volume demo"));
        over_tls(&address, host, 20)
    });
    let mut first = Guest::start(&cluster, &a);
    assert!(first.does("write -P 1 0 4k"));
    assert!(Guest::start(&cluster, &a).does("read -P 1 0 4k"));
    for other in [&b, LOCAL] {
        assert_refused(&cluster, other, &["host-a"]);
    }
    restart_gateway(&mut cluster);
    assert_refused(&cluster, &b, &["host-a"]);
    assert!(first.does("write -P 2 0 4k"));

    cluster.cli("volume handover demo --client host-b");
    assert_refused(&cluster, &c, &["host-a"]);
    let mut second = Guest::start(&cluster, &b);
    assert!(first.does("write -P 3 0 4k") && second.does("read -P 3 0 4k"));
    assert!(second.does("write -P 4 0 4k") && !first.does("write -P 5 0 4k"));
    assert_eq!(cluster.cli("volume info demo")["client"], "host-b");
    first.quit();
    assert_refused(&cluster, &a, &["host-b"]);
    second.quit();
    cluster.await_detached("demo");
    assert!(Guest::start(&cluster, &a).does("read -P 4 0 4k"));
}

#[test]
fn qemu_reconnects_to_a_volume_only_as_it_left_it() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    let other = cluster.add_gateway("other");
    cluster.cli("snapshot create demo@blank");
    let mut guest = Guest::start(&cluster, LOCAL);
    assert!(guest.does("write -P 1 0 4k"));

    // Another program on the host connects and leaves before the guest has noticed the restart.
    restart_gateway(&mut cluster);
    cluster.tool(&format!("nbdinfo --map {}", cluster.uri("demo")));
    cluster.try_cli("snapshot rollback demo@blank --yes").fails_naming(&["--force"]);
    assert!(guest.does("read -P 1 0 4k"));
    restart_gateway(&mut cluster);
    cluster.cli("volume detach demo --force");
    assert!(guest.does("read -P 1 0 4k"));
    guest.quit();

    let port = address.rsplit(':').next().unwrap();
    let tcp = format!("--image-opts driver=nbd,host=127.0.0.1,port={port},export=demo");
    type Change<'a> = &'a dyn Fn(&Cluster);
    let changes: [(&str, Change); 3] = [
        (LOCAL, &|cluster| drop(cluster.cli("snapshot rollback demo@blank --yes"))),
        (&format!("{tcp},reconnect-delay=20"), &|cluster| {
            Nbd::connect(&other, "demo").unwrap().write(0, &[0; 4096]).unwrap();
            cluster.await_detached("demo");
        }),
        (LOCAL, &|cluster| {
            cluster.cli("volume delete demo --yes");
            cluster.cli("volume create demo --size 1M");
        }),
    ];
    for (disk, change) in changes {
        let mut guest = Guest::start(&cluster, disk);
        assert!(guest.does("write -P 1 0 4k"));
        restart_gateway(&mut cluster);
        cluster.cli("volume detach demo --force");
        change(&cluster);
        assert!(!guest.does("write -P 2 0 4k") && !guest.does("read 0 4k"));
        let mut fresh = Guest::start(&cluster, disk);
        assert!(fresh.does("read -P 0 0 4k") && !guest.does("write -P 2 0 4k"));
    }
}

#[test]
fn a_host_whose_processes_are_unknown_is_refused_until_it_is_readmitted() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    hide_clients(&mut cluster, "");
    cluster.cli("credential issue host-a --volume demo");
    cluster.cli("snapshot create demo@blank");
    let disk = over_tls(&address, "host-a", 2);

    let mut guest = Guest::start(&cluster, &disk);
    assert!(guest.does("write -P 1 0 4k"));
    restart_gateway(&mut cluster);
    assert!(guest.does("read -P 1 0 4k") && guest.does("write -P 1 4k 4k"));
    guest.quit();
    cluster.await_detached("demo");
    cluster.cli("snapshot rollback demo@blank --yes");

    let mut guest = Guest::start(&cluster, &disk);
    assert!(guest.does("read -P 0 0 4k") && guest.does("write -P 1 0 4k"));
    restart_gateway(&mut cluster);
    cluster.cli("volume detach demo --force");
    cluster.cli("snapshot rollback demo@blank --yes");
    assert!(!guest.does("write -P 2 0 4k"));
    drop(guest);
    assert_refused(&cluster, &disk, &["cairn volume readmit demo host-a"]);
    assert_eq!(cluster.cli("volume info demo")["stale_clients"][0], "host-a");
    cluster.try_cli("volume readmit demo host-b").fails_naming(&["host-b", "volume info"]);
    cluster.cli("volume readmit demo host-a");
    assert!(Guest::start(&cluster, &disk).does("read -P 0 0 4k"));
}

#[test]
fn a_client_like_linux_s_is_remembered_after_a_close_until_it_disconnects() {
    let mut cluster = Cluster::dev(SMALL);
    hide_clients(&mut cluster, "--pid --kill-child");
    cluster.cli("snapshot create demo@blank");
    let roll_back = || {
        cluster.await_detached("demo");
        cluster.cli("snapshot rollback demo@blank --yes");
    };

    let mut nbd = cluster.connect("demo");
    assert_eq!(nbd.write(0, b"old"), Ok(()));
    nbd.send(DISCONNECT, 0, 0, 0, &[]).unwrap();
    roll_back();
    assert_eq!(cluster.connect("demo").write(0, b"old"), Ok(()));
    cluster.await_detached("demo");
    // Another program on the same host connects and disconnects meanwhile.
    cluster.connect("demo").send(DISCONNECT, 0, 0, 0, &[]).unwrap();
    roll_back();
    let refusal = Nbd::connect(&cluster.path("nbd.sock"), "demo").err().unwrap();
    assert!(refusal.contains("cairn volume readmit demo"), "{refusal}");
}
