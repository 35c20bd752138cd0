//! Who may use a gateway's port and the Unix sockets, with libnbd and QEMU.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use rustix::process::Signal;

use super::SMALL;
use crate::harness::{
    Cluster, MIB, Model, Process, eventually, export::Export, free_address, have_root, noise, run,
    send_signal, tool,
};

const GATEWAY: &str = "gateway-1";

fn connects(uid: u32, gid: u32, uri: &str) -> bool {
    let user = format!("setpriv --reuid {uid} --regid {gid} --clear-groups");
    run(&mut tool(&format!("{user} nbdinfo --size {uri}"))).status.success()
}

fn rights(socket: &Path) -> (u32, u32, u32) {
    let file = fs::metadata(socket).unwrap();
    (file.uid(), file.gid(), file.mode() & 0o777)
}

fn reload(cluster: &Cluster, name: &str, outcome: &str) {
    let count = || cluster.log(name).matches(outcome).count();
    let before = count();
    send_signal(cluster.pid(name), Signal::HUP);
    eventually(outcome, || count() > before);
}

#[test]
fn a_loopback_port_needs_tls_unless_the_operator_opts_out() {
    let (mut cluster, address) = (Cluster::dev(SMALL), free_address());
    cluster.write_config("tcp", &format!("[gateway]\nlisten = '{address}'"));
    cluster.launch("tcp");
    eventually("it has started", || cluster.log("tcp").contains(": started\n"));
    let size = || run(&mut tool(&format!("nbdinfo --size nbd://{address}/demo")));
    assert!(!size().status.success());
    assert!(cluster.log("tcp").contains("needs TLS"));
    cluster.configure("tcp", "gateway", "require_tls", false);
    reload(&cluster, "tcp", ": started\n");
    size().ok();
}

#[test]
fn the_port_of_cairn_dev_is_for_its_user_only() {
    let address = free_address();
    let cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    let uri = format!("nbd://{address}/demo");
    cluster.tool(&format!("nbdinfo --size {uri}"));
    if have_root() {
        assert!(!connects(1001, 0, &uri));
        cluster.configure(GATEWAY, "gateway", "allow_user_without_tls", 1001);
        reload(&cluster, GATEWAY, ": started\n");
        assert!(connects(1001, 0, &uri) && !connects(1002, 0, &uri) && !connects(0, 0, &uri));
    }
}

#[test]
fn sockets_have_the_owner_and_the_mode_that_are_asked_for() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev(SMALL);
    fs::set_permissions(cluster.path(""), Permissions::from_mode(0o711)).unwrap();
    let (socket, uri) = (cluster.path("nbd.sock"), cluster.uri("demo"));
    assert_eq!(rights(&socket), (0, 0, 0o600));
    let original = fs::read(cluster.path("gateway-1.toml")).unwrap();
    cluster.configure(GATEWAY, "gateway", "socket_owner", "1001:2001");
    cluster.kill(GATEWAY);
    cluster.restart(GATEWAY);
    eventually("the owner connects", || connects(1001, 1001, &uri));
    reload(&cluster, GATEWAY, ": started\n");
    assert_eq!(rights(&socket), (1001, 2001, 0o660));
    assert!(connects(1002, 2001, &uri) && !connects(1002, 2002, &uri));

    cluster.configure(GATEWAY, "gateway", "socket_mode", "0600");
    reload(&cluster, GATEWAY, ": started\n");
    assert_eq!(rights(&socket), (1001, 2001, 0o600));
    cluster.configure(GATEWAY, "gateway", "socket_owner", "no-such-user");
    reload(&cluster, GATEWAY, "has no user");
    assert!(connects(1001, 1001, &uri));
    fs::write(cluster.path("gateway-1.toml"), original).unwrap();
    reload(&cluster, GATEWAY, ": started\n");
    assert_eq!(rights(&socket), (0, 0, 0o600));

    let export = Export::start(&cluster, "vm", "demo --socket-owner 1001 --socket-mode 640");
    assert_eq!(rights(&export.socket), (1001, 0, 0o640));
    let mut powerless = tool("setpriv --bounding-set -chown");
    powerless.arg(&cluster.program).current_dir(cluster.path(""));
    let words = "--config cairn.toml export vhost-user demo --socket s --socket-owner 1001";
    run(powerless.args(words.split(' '))).fails_naming(&["--socket-owner", "only root"]);
    assert!(!cluster.path("s").exists());
}

#[test]
fn a_client_over_tls_has_the_rights_of_its_certificate() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    cluster.configure("gateway-1", "gateway", "require_tls", true);
    cluster.kill("gateway-1");
    cluster.restart("gateway-1");
    let mut model = Model::blank(&cluster, "mine", 4 * MIB, "");
    model.check(&cluster);
    cluster.cli("credential issue writer --volume mine");
    cluster.cli("credential issue reader --read-only-volume mine");
    cluster.cli("init --dir other");
    fs::create_dir(cluster.path("nobody")).unwrap();
    for directory in ["nobody", "other/credentials/admin"] {
        let believed = cluster.path(&format!("{directory}/ca-cert.pem"));
        fs::copy(cluster.path("authority/ca.crt"), believed).unwrap();
    }
    let port = address.rsplit(':').next().unwrap();
    let uri = |who: &str, export: &str| {
        format!("nbds://localhost:{port}/{export}?tls-certificates={}", cluster.path(who).display())
    };
    let attempt = |line: String| run(tool(&line).current_dir(cluster.path("")));
    let (writer, reader) = ("credentials/writer", "credentials/reader");

    model.bytes = noise(&mut fastrand::Rng::with_seed(1), 4 * MIB);
    fs::write(cluster.path("in"), &model.bytes).unwrap();
    attempt(format!("nbdcopy in {}", uri(writer, "mine"))).ok();
    model.check(&cluster);
    let qemu = |program: &str, who: &str| {
        format!(
            "{program} --object tls-creds-x509,id=t,endpoint=client,dir={who} --image-opts \
             driver=nbd,host=127.0.0.1,port={port},export=mine,tls-creds=t"
        )
    };
    attempt(qemu("qemu-img convert", reader) + " out").ok();
    assert!(fs::read(cluster.path("out")).unwrap() == model.bytes);
    let list = attempt(format!("nbdinfo --list {}", uri(reader, ""))).ok();
    assert!(list.contains("is_read_only: true") && !list.contains("demo"), "{list}");

    attempt(format!("nbdcopy in {}", uri(reader, "mine"))).fails_naming(&["read-only"]);
    // That is how libnbd words "TLS required".
    attempt(format!("nbdinfo nbd://{address}/mine")).fails_naming(&["not supported"]);
    for (who, export) in [(writer, "demo"), ("nobody", "mine"), ("other/credentials/admin", "mine")]
    {
        assert!(!attempt(format!("nbdinfo --size {}", uri(who, export))).status.success(), "{who}");
    }

    cluster.await_detached("mine");
    let mut idle = tool(&qemu("qemu-io", writer));
    idle.current_dir(cluster.path("")).args(["-c", "sleep 600000"]);
    let _idle = Process::logging_to(&cluster.path("idle.log"), &mut idle);
    eventually("it has attached", || cluster.cli("volume info mine")["holder"] == "gateway-1");
    cluster.cli("credential revoke writer");
    eventually("it is cut off", || cluster.log("gateway-1").contains("has been revoked"));
    cluster.await_detached("mine");
    assert!(!attempt(format!("nbdinfo --size {}", uri(writer, "mine"))).status.success());
}
