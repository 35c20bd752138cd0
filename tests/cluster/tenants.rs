//! Features for a volume's user: rate limits, and a hand-over between gateways.

use std::time::{Duration, Instant};

use crate::harness::{BLOCK, Cluster, MIB, Model, Nbd, eventually, nbd};

#[test]
fn limits_change_under_a_running_client() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let mut client = cluster.connect("demo");
    let set = cluster.cli("volume set demo --iops 20 --bandwidth 100M/s --burst 10ms");
    assert!(set["iops_limit"] == 20 && set["bandwidth_limit_bytes"] == 100 * MIB);
    // Reads of holes take microseconds, and a busy machine can only make them slower.
    eventually("reads are slowed", || {
        let began = Instant::now();
        (0..11).for_each(|_| drop(client.read(0, BLOCK).unwrap()));
        began.elapsed() >= Duration::from_millis(480)
    });
    cluster.cli("volume set demo --iops 0 --bandwidth 64K");
    // At this limit, these would take an hour.
    (0..8).for_each(|_| _ = client.send(nbd::READ, 0, 0, 32 * MIB, &[]).unwrap());
    let lifted = cluster.cli("volume set demo --bandwidth 0");
    assert!(lifted["iops_limit"].is_null() && lifted["burst_ms"] == 10);
    (0..8).for_each(|_| assert!(client.receive().unwrap().1.is_ok()));

    cluster.try_cli("volume set demo").fails_naming(&["--iops"]);
    cluster.try_cli("volume set demo --iops -1").fails_naming(&["--iops"]);
    cluster.try_cli("volume set demo --bandwidth 100").fails_naming(&["100M"]);
    cluster.try_cli("volume set demo --burst 2h").fails_naming(&["1h"]);
    cluster.try_cli("volume set nope --iops 1").fails_naming(&["nope"]);
}

#[test]
fn a_standby_gateway_reads_fresh_data_and_preempts_the_holder_at_its_first_write() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let other = cluster.add_gateway("other");
    let mut model = Model::blank(&cluster, "vm", 16 * MIB, "");
    cluster.try_cli("volume handover vm --to other").fails_naming(&["nobody"]);
    let source = cluster.connect("vm");
    cluster.try_cli("volume handover vm --to typo").fails_naming(&["typo", "node list"]);

    cluster.cli("volume handover vm --to other");
    let mut passed_over = Nbd::connect(&other, "vm").unwrap();
    cluster.cli("volume handover vm --cancel");
    assert_eq!(passed_over.write(0, b"no"), Err(nbd::EPERM));

    assert_eq!(cluster.cli("volume handover vm --to other")["handover_to"], "other");
    let mut destination = Nbd::connect(&other, "vm").unwrap();
    drop(source);
    cluster.await_detached("vm");
    let mut source = cluster.connect("vm");
    for offset in [0, 6 * MIB] {
        model.write(&mut source, offset, MIB);
        model.check_on(&mut destination);
    }
    assert_eq!(cluster.cli("volume info vm")["holder"], "gateway-1");
    model.write(&mut destination, 0, BLOCK);
    assert_eq!(source.write(6 * MIB, b"too late"), Err(nbd::EPERM));
    assert_eq!(passed_over.read(0, 1), Err(nbd::EPERM));
    drop(source);
    model.check_on(&mut destination);
    let info = cluster.cli("volume info vm");
    assert!(info["holder"] == "other" && info["handover_to"].is_null(), "{info}");
}

#[test]
fn a_reconnect_waits_for_writes_that_the_gateway_has_not_even_read() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let (mut old, servers) = (cluster.connect("demo"), cluster.names("chunkserver"));
    old.write(0, b"old").unwrap();
    servers.iter().for_each(|name| cluster.pause(name));
    // One more than a connection may have in flight.
    (0..257).for_each(|_| _ = old.send(nbd::WRITE, 0, 0, 3, b"old").unwrap());
    // A child of another test may hold the descriptor for a moment.
    old.stream.shutdown(std::net::Shutdown::Both).unwrap();
    let socket = cluster.path("nbd.sock");
    let reconnect = std::thread::spawn(move || Nbd::connect(&socket, "demo").unwrap());
    std::thread::sleep(Duration::from_millis(700));
    assert!(!reconnect.is_finished());
    servers.iter().for_each(|name| cluster.resume(name));
    let mut new = reconnect.join().unwrap();
    new.write(0, b"new").unwrap();
    assert_eq!(new.read(0, 3).unwrap(), b"new");
}
