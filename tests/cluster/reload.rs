//! SIGHUP: a daemon starts the program that is installed now, and its clients notice only a pause.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::{fs::symlink, net::UnixStream},
    path::Path,
};

use rustix::process::Signal;

use crate::harness::{
    BLOCK, Cluster, Load, MIB, Model, Nbd, Process, assert_same, cairn, eventually, free_address,
    nbd, noise, send_signal, to_usize, tool,
};

const SMALL: &str = "--masters 1 --blockservers 1 --chunkservers 3";
const GATEWAY: &str = "gateway-1";

/// Points the link that daemons are started by at another program.
fn install(cluster: &Cluster, program: impl AsRef<Path>) {
    symlink(program, cluster.path("program.new")).unwrap();
    fs::rename(cluster.path("program.new"), cluster.path("program")).unwrap();
}

/// Lets another process write the script. Otherwise a child of this process could inherit the open
/// file, and running the script would fail with ETXTBSY.
fn write_script(cluster: &Cluster, name: &str, text: &str) {
    fs::write(cluster.path("script"), text).unwrap();
    cluster.tool(&format!("install -m 755 script {name}"));
}

fn install_script(cluster: &Cluster, text: &str) {
    write_script(cluster, "scripted", text);
    install(cluster, "scripted");
}

fn logged(cluster: &Cluster, name: &str, text: &str) -> usize {
    cluster.log(name).matches(text).count()
}

/// Does something, and waits until the daemon has logged `text` once more.
#[track_caller]
fn until_logged(cluster: &Cluster, name: &str, text: &str, act: impl FnOnce()) {
    let before = logged(cluster, name, text);
    act();
    eventually(&format!("{name} logs {text:?}"), || logged(cluster, name, text) > before);
}

fn restart_through_link(cluster: &mut Cluster, name: &str) {
    install(cluster, cairn().get_program());
    let launcher = format!("#!/bin/sh\nshift\nexec {:?} \"$@\"\n", cluster.path("program"));
    write_script(cluster, "launch", &launcher);
    cluster.kill(name);
    cluster.wrap(name, "launch");
    let before = logged(cluster, name, ": started\n");
    cluster.restart(name);
    eventually("it has started", || logged(cluster, name, ": started\n") > before);
}

#[track_caller]
fn reload(cluster: &Cluster, name: &str) {
    until_logged(cluster, name, ": started\n", || send_signal(cluster.pid(name), Signal::HUP));
}

/// Runs a client that never reconnects, again and again until it has had three reloads.
#[track_caller]
fn reload_under(cluster: &Cluster, name: &str, volume: &str, client: &str) {
    let mut reloads = 0;
    while reloads < 3 {
        cluster.await_detached(volume);
        let log = cluster.path("client.log");
        let mut process = Process::logging_to(&log, tool(client).current_dir(cluster.path("")));
        eventually("the client connects", || {
            process.ended().is_some()
                || cluster.cli_retry(&format!("volume info {volume}"))["holder"] == name
        });
        while reloads < 3 && process.ended().is_none() {
            reload(cluster, name);
            reloads += usize::from(process.ended().is_none());
        }
        assert!(process.wait(client).success(), "{client}: {}", cluster.log("client"));
    }
}

fn fio(cluster: &Cluster) -> String {
    format!(
        "fio --name=verify --ioengine=nbd --uri={} --iodepth=32 --rw=randwrite --size=24M \
         --bssplit=512/10:4k/60:64k/25:1M/5 --rate=12M --verify=crc32c --verify_backlog=64 \
         --verify_fatal=1",
        cluster.uri("demo")
    )
}

/// The targets of a process's descriptors, except connections and the descriptors that they bring.
fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let targets = entries.flat_map(|entry| fs::read_link(entry?.path()));
    let mut kinds: Vec<_> = targets.map(|target| target.display().to_string()).collect();
    kinds.retain(|kind| {
        ["io_uring", "signalfd", "reload", "disk0"].iter().any(|it| kind.contains(it))
    });
    kinds.sort();
    kinds
}

#[test]
fn a_gateway_starts_the_installed_program_under_load() {
    let mut cluster = Cluster::dev("");
    restart_through_link(&mut cluster, GATEWAY);
    let (load, pid) = (Load::on_new_volume(&cluster), cluster.pid(GATEWAY));
    let before = descriptors(pid);
    cluster.tool(&format!("cp {} upgraded", cairn().get_program().display()));
    install(&cluster, "upgraded");
    reload_under(&cluster, GATEWAY, "demo", &fio(&cluster));
    assert!(fs::read_link(format!("/proc/{pid}/exe")).unwrap().ends_with("upgraded"));
    assert_eq!(descriptors(pid), before);
    assert!(cluster.metric(GATEWAY, "cairn_reloads_total") >= 3.0);
    assert!(cluster.log(GATEWAY).contains("connections=2"));
    load.finish(&cluster);
    cluster.await_detached("vm");

    // No connection is refused meanwhile, and a SIGHUP that comes too soon is kept.
    let before = logged(&cluster, GATEWAY, ": started\n");
    until_logged(&cluster, GATEWAY, "checking the program", || send_signal(pid, Signal::HUP));
    send_signal(pid, Signal::HUP);
    eventually("it has reloaded twice", || {
        let mut stream = UnixStream::connect(cluster.path("nbd.sock")).unwrap();
        stream.read_exact(&mut [0; 18]).unwrap();
        logged(&cluster, GATEWAY, ": started\n") == before + 2
    });

    until_logged(&cluster, GATEWAY, ": reloading\n", || send_signal(pid, Signal::HUP));
    send_signal(pid, Signal::TERM);
    cluster.await_end(GATEWAY);
    assert!(cluster.log(GATEWAY).ends_with(": stopping\n") && !cluster.path("nbd.sock").exists());
}

#[test]
fn storage_nodes_and_masters_reload_under_load() {
    let cluster = Cluster::dev("--converged --chunkservers 3");
    let load = Load::on_new_volume(&cluster);
    let before = descriptors(cluster.pid("storage-1"));
    reload_under(&cluster, "storage-1", "demo", &fio(&cluster));
    assert_eq!(descriptors(cluster.pid("storage-1")), before);
    assert!(logged(&cluster, "storage-1", "handed over what others could take") >= 3);
    reload(&cluster, "storage-2");
    reload(&cluster, &cluster.leader());
    load.finish(&cluster);
    cluster.await_health("ok");
}

/// These clients stall mid-request until the reloads are done, so their state must be carried over.
fn slow_clients_are_carried_over(cluster: &Cluster, volume: &str) {
    let mut model = Model::blank(cluster, volume, 48 * MIB, "");
    let mut idle = cluster.connect(volume);
    model.write(&mut idle, 0, 8 * MIB);
    cluster.cli(&format!("snapshot create {volume}@s"));
    let mut snapshot = cluster.connect(&format!("{volume}@s"));
    let frozen = model.bytes[..to_usize(8 * MIB)].to_vec();

    let mut not_reading = cluster.connect(volume);
    for _ in 0..3 {
        not_reading.send(nbd::READ, 0, 0, 8 * MIB, &[]).unwrap();
    }
    let data = noise(&mut model.rng, 32 * MIB);
    let (mut half_sent, mut refused) = (cluster.connect(volume), cluster.connect(volume));
    half_sent.send(nbd::WRITE, 0, 16 * MIB, 32 * MIB, &data[..5_000_001]).unwrap();
    refused.send(nbd::WRITE, 0, 48 * MIB, MIB, &data[..500_001]).unwrap();
    let mut greeted = Nbd::greet(&cluster.path("nbd.sock"));
    let mut mid_option = Nbd::greet(&cluster.path("nbd.sock"));
    mid_option.stream.write_all(b"IHAVEOPT\0\0\0\x63\0\0\0\x02x").unwrap();

    reload(cluster, GATEWAY);
    model.write(&mut idle, 8 * MIB, BLOCK);
    half_sent.stream.write_all(&data[5_000_001..6_000_000]).unwrap();
    reload(cluster, GATEWAY);

    mid_option.stream.write_all(b"y").unwrap();
    let mut reply = [0; 20];
    mid_option.stream.read_exact(&mut reply).unwrap();
    assert_eq!(reply[8..16], [0, 0, 0, 0x63, 0x80, 0, 0, 1], "that option is not supported");
    refused.stream.write_all(&data[500_001..to_usize(MIB)]).unwrap();
    assert_eq!(refused.receive().unwrap().1, Err(nbd::ENOSPC));
    model.write(&mut refused, 9 * MIB, BLOCK);
    half_sent.stream.write_all(&data[6_000_000..]).unwrap();
    assert_eq!(half_sent.receive().unwrap().1, Ok(Vec::new()));
    model.bytes[to_usize(16 * MIB)..].copy_from_slice(&data);
    for _ in 0..3 {
        assert_same("a late reply", &not_reading.receive().unwrap().1.unwrap(), &frozen);
    }
    model.write(&mut not_reading, 0, MIB);
    assert_same("the snapshot", &snapshot.read(0, 8 * MIB).unwrap(), &frozen);
    assert_eq!(snapshot.write(0, b"x"), Err(nbd::EPERM));
    greeted.go(volume).unwrap();
    model.check_on(&mut greeted);
}

#[test]
fn slow_clients_survive_on_both_drivers() {
    let cluster = Cluster::dev(SMALL);
    cluster.configure(GATEWAY, "gateway", "handshake_timeout", "150s");
    cluster.configure(GATEWAY, "gateway", "stall_timeout", "150s");
    for (driver, threads) in [("portable", 2), ("auto", 3)] {
        let mut config = cluster.config(GATEWAY);
        config.insert("io_driver".into(), driver.into());
        config.insert("threads".into(), threads.into());
        fs::write(cluster.path("gateway-1.toml"), config.to_string()).unwrap();
        reload(&cluster, GATEWAY);
        slow_clients_are_carried_over(&cluster, driver);
    }
}

#[test]
fn requests_that_wait_are_repeated_in_their_order() {
    let cluster = Cluster::dev(SMALL);
    let mut model = Model::blank(&cluster, "vm", 4 * MIB, "");
    cluster.cli("volume set vm --iops 1 --burst 10ms");
    let (mut staying, mut leaving) = (cluster.connect("vm"), cluster.connect("vm"));
    for (nbd, start) in [(&mut staying, 0), (&mut leaving, MIB)] {
        for offset in (start..).step_by(512).take(40) {
            let data = noise(&mut model.rng, 2 * BLOCK);
            nbd.send(nbd::WRITE, 0, offset, 2 * BLOCK, &data).unwrap();
            model.bytes[Model::span(offset, 2 * BLOCK)].copy_from_slice(&data);
        }
    }
    leaving.send(nbd::DISCONNECT, 0, 0, 0, &[]).unwrap();
    reload(&cluster, GATEWAY);
    reload(&cluster, GATEWAY);
    cluster.cli("volume set vm --iops 0");
    for nbd in [&mut staying, &mut leaving] {
        for _ in 0..40 {
            assert_eq!(nbd.receive().unwrap().1, Ok(Vec::new()));
        }
    }
    assert_eq!(leaving.stream.read(&mut [0]).unwrap(), 0);
    model.check_on(&mut staying);
}

#[test]
fn attachments_keep_their_state() {
    let mut cluster = Cluster::dev(SMALL);
    let other = cluster.add_gateway("other");
    let names = ["known", "unknown", "taken", "replaced"];
    let mut old = names.map(|name| {
        cluster.cli(&format!("volume create {name} --size 4M"));
        let mut nbd = cluster.connect(name);
        assert_eq!(nbd.write(0, b"old"), Ok(()));
        cluster.cli(&format!("volume detach {name} --force"));
        nbd
    });
    let mut fresh = cluster.connect("known");
    let mut taken = Nbd::connect(&other, "taken").unwrap();
    cluster.cli("volume delete replaced --yes");
    cluster.cli("volume create replaced --size 4M");
    let mut source = Nbd::connect(&other, "demo").unwrap();
    cluster.cli("volume handover demo --to gateway-1");
    let mut standing_by = cluster.connect("demo");

    for _ in 0..2 {
        reload(&cluster, GATEWAY);
        let errors = old.each_mut().map(|nbd| nbd.write(0, b"bad").unwrap_err());
        assert_eq!(errors, [nbd::EPERM, nbd::EPERM, nbd::EPERM, nbd::EIO]);
        for nbd in [&mut fresh, &mut taken] {
            assert_eq!((nbd.write(3, b"!"), nbd.read(0, 4)), (Ok(()), Ok(b"old!".to_vec())));
        }
        assert_eq!(source.write(0, b"source"), Ok(()));
        assert_eq!(standing_by.read(0, 6).unwrap(), b"source");
    }
    for name in ["unknown", "replaced"] {
        assert!(cluster.cli(&format!("volume info {name}"))["holder"].is_null());
    }
    assert_eq!((standing_by.write(0, b"x"), source.write(0, b"y")), (Ok(()), Err(nbd::EPERM)));
    // A new connection joins the restored one, and does not end its attachment.
    assert_eq!((cluster.connect("known").write(0, b"a"), fresh.write(0, b"b")), (Ok(()), Ok(())));
}

#[test]
fn tls_connections_keep_their_keys_and_their_credentials() {
    let address = free_address();
    let cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    let mut model = Model::blank(&cluster, "vm", 16 * MIB, "");
    cluster.cli("volume set vm --bandwidth 8M --burst 10ms");
    cluster.cli("credential issue writer --volume vm");
    let port = address.rsplit(':').next().unwrap();
    let qemu = format!(
        "qemu-io --object tls-creds-x509,id=t,endpoint=client,dir=credentials/writer --image-opts \
         driver=nbd,host=127.0.0.1,port={port},export=vm,tls-creds=t"
    );

    model.bytes = noise(&mut model.rng, 16 * MIB);
    fs::write(cluster.path("in"), &model.bytes).unwrap();
    let credential = cluster.path("credentials/writer");
    let uri = format!("nbds://localhost:{port}/vm?tls-certificates={}", credential.display());
    reload_under(&cluster, GATEWAY, "vm", &format!("nbdcopy in {uri}"));
    let copy = qemu.replace("qemu-io", "qemu-img convert --force-share") + " out";
    reload_under(&cluster, GATEWAY, "vm", &copy);
    assert_same("the copy", &fs::read(cluster.path("out")).unwrap(), &model.bytes);

    cluster.await_detached("vm");
    let mut plain = tool(&format!("qemu-io -f raw nbd://{address}/demo"));
    let plain = Process::logging_to(&cluster.path("plain.log"), plain.args(["-c", "sleep 600000"]));
    eventually("it has attached", || cluster.cli("volume info demo")["holder"] == GATEWAY);
    cluster.configure(GATEWAY, "gateway", "require_tls", true);
    let mut idle = tool(&qemu);
    idle.current_dir(cluster.path("")).args(["-c", "sleep 600000"]);
    let _idle = Process::logging_to(&cluster.path("idle.log"), &mut idle);
    eventually("it has attached", || cluster.cli("volume info vm")["holder"] == GATEWAY);
    reload(&cluster, GATEWAY);
    eventually("it is kept", || logged(&cluster, GATEWAY, "to reconnect volume=\"demo\"") > 0);
    assert_eq!(logged(&cluster, GATEWAY, "it has no TLS"), 1);
    assert_eq!(cluster.cli("volume info demo")["holder"], GATEWAY);
    drop(plain);
    cluster.await_detached("demo");
    until_logged(&cluster, GATEWAY, "has been revoked", || {
        cluster.cli("credential revoke writer");
    });
    cluster.await_detached("vm");
}

#[test]
fn a_reload_that_cannot_work_leaves_the_gateway_serving() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    restart_through_link(&mut cluster, GATEWAY);
    let (load, pid) = (Load::on_new_volume(&cluster), cluster.pid(GATEWAY));
    let refused = |cause: &str| {
        until_logged(&cluster, GATEWAY, "not reloading", || send_signal(pid, Signal::HUP));
        let log = cluster.log(GATEWAY);
        let line = log.lines().rfind(|line| line.contains("not reloading")).unwrap();
        assert!(line.contains(cause), "{line}");
    };
    install(&cluster, "nothing");
    refused("cannot find the program");
    install(&cluster, "/bin/true");
    refused("restart the daemon");

    install(&cluster, cairn().get_program());
    let path = cluster.path("gateway-1.toml");
    let good = fs::read_to_string(&path).unwrap();
    let taken = cluster.config("cairn")["masters"][0].as_str().unwrap().to_owned();
    for (text, cause) in [
        (format!("colour = 1\n{good}"), "colour"),
        (good.replace("name = \"gateway-1\"", "name = \"another\""), "renames"),
        (good.replace(&address, &taken), "`gateway.listen`"),
        (good.replace(&address, &address.replace("127.0.0.1", "203.0.113.7")), "`gateway.listen`"),
    ] {
        fs::write(&path, text).unwrap();
        refused(cause);
    }
    fs::write(&path, good).unwrap();

    // This passes its check, and then has no interpreter.
    let (shell, real) = (cluster.path("shell"), cairn());
    symlink("/bin/sh", &shell).unwrap();
    let script =
        format!("#!{}\nrm {shell:?}\nexec {:?} \"$@\"\n", shell.display(), real.get_program());
    install_script(&cluster, &script);
    reload(&cluster, GATEWAY);
    assert!(cluster.log(GATEWAY).contains("starting the old program again"));
    assert_eq!(cluster.metric(GATEWAY, "cairn_reload_failures_total"), 7.0);
    assert_eq!(cluster.metric(GATEWAY, "cairn_reloads_total"), 0.0);

    install(&cluster, real.get_program());
    let moved = free_address();
    cluster.configure(GATEWAY, "gateway", "listen", &*moved);
    cluster.configure(GATEWAY, "gateway", "socket", "moved.sock");
    let mut config = cluster.config(GATEWAY);
    config.insert("metrics".into(), address.into());
    fs::write(&path, config.to_string()).unwrap();
    reload(&cluster, GATEWAY);
    assert!(!cluster.path("nbd.sock").exists());
    TcpStream::connect(&moved).unwrap().read_exact(&mut [0; 18]).unwrap();
    symlink("moved.sock", cluster.path("nbd.sock")).unwrap();
    load.finish(&cluster);
}

#[test]
fn a_volume_stays_attached_for_a_client_that_fell_silent() {
    let cluster = Cluster::dev(SMALL);
    cluster.cli("volume create vm --size 64M");
    // No client sends its data. The gateway drops those that hold memory which the last one needs.
    let mut silent = ["vm", "demo", "demo"].map(|volume| cluster.connect(volume));
    let keeps = "keeping a volume for a client to reconnect volume=\"vm\"";
    until_logged(&cluster, GATEWAY, keeps, || {
        for client in &mut silent {
            client.send(nbd::WRITE, 0, 0, 32 << 20, &[]).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    });
    until_logged(&cluster, GATEWAY, keeps, || reload(&cluster, GATEWAY));
    cluster.try_cli("volume delete vm --yes").fails_naming(&["--force"]);
}
