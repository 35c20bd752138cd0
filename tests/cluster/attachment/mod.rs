//! A volume has one writer.

mod nbd_clients;

use std::fs;

use crate::harness::{BLOCK, Cluster, Load, MIB, Model, Nbd, eventually, free_address, nbd};

const SMALL: &str = "--masters 1 --blockservers 1 --chunkservers 3";

/// Requires that no change gets through to any segment of the first 16 MiB, written or not.
#[track_caller]
fn assert_fenced(nbd: &mut Nbd) {
    for offset in (0..8).map(|stripe| stripe * 2 * MIB) {
        assert_eq!(nbd.write(offset, b"too late"), Err(nbd::EPERM));
        assert_eq!(nbd.trim(offset, BLOCK), Err(nbd::EPERM));
    }
}

#[test]
fn a_restarted_gateway_takes_its_volumes_back() {
    let mut cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    cluster.kill("gateway-1");
    let mut model = load.into_model();
    cluster.restart("gateway-1");
    model.check(&cluster);
    Load::start(&cluster, model).finish(&cluster);
}

#[test]
fn a_second_writer_is_refused_until_the_first_leaves() {
    let mut cluster = Cluster::dev("");
    let other = cluster.add_gateway("other");
    let load = Load::on_new_volume(&cluster);
    assert_eq!(cluster.cli("volume info vm")["holder"], "gateway-1");
    let refusal = Nbd::connect(&other, "vm").err().expect("a refusal");
    assert!(refusal.contains("gateway-1"), "{refusal}");
    cluster.try_cli("volume delete vm --yes").fails_naming(&["gateway-1"]);

    let mut model = load.finish(&cluster);
    cluster.await_detached("vm");
    let mut nbd = Nbd::connect(&other, "vm").unwrap();
    model.write(&mut nbd, 0, MIB);
    model.check_on(&mut nbd);
    assert_eq!(cluster.cli("volume info vm")["holder"], "other");
}

#[test]
fn after_a_forced_detach_the_old_holder_cannot_write() {
    let mut cluster = Cluster::dev("");
    let other = cluster.add_gateway("other");
    let mut model = Model::blank(&cluster, "vm", 16 * MIB, "");
    let mut old = cluster.connect("vm");
    model.write(&mut old, 0, 4 * MIB);
    cluster.try_cli("volume detach vm").fails_naming(&["--force"]);
    cluster.cli("volume detach vm --force");
    assert_fenced(&mut old);

    let mut new = Nbd::connect(&other, "vm").unwrap();
    model.write(&mut new, MIB, 4 * MIB);
    assert_fenced(&mut old);
    model.check_on(&mut new);
}

#[test]
fn a_frozen_holder_is_replaced_only_by_force_and_its_queued_writes_never_land() {
    let mut cluster = Cluster::dev("");
    let other = cluster.add_gateway("other");
    let mut model = Model::filled(&cluster, "vm", 16 * MIB);
    cluster.cli("snapshot create vm@s");
    let mut old = cluster.connect("vm");
    cluster.pause("gateway-1");
    eventually("the holder is silent", || cluster.cli("volume info vm")["holder_alive"] == false);
    old.send(nbd::WRITE, 0, 0, 5, b"stale").unwrap();
    for line in ["snapshot rollback vm@s --yes", "volume delete vm --yes"] {
        cluster.try_cli(line).fails_naming(&["gateway-1", "--force"]);
    }
    assert!(Nbd::connect(&other, "vm").is_err_and(|refusal| refusal.contains("gateway-1")));

    cluster.cli("volume detach vm --force");
    let mut new = Nbd::connect(&other, "vm").unwrap();
    model.write(&mut new, 0, BLOCK);
    cluster.resume("gateway-1");
    assert_eq!(old.receive().unwrap().1, Err(nbd::EPERM));
    assert_fenced(&mut old);
    model.check_on(&mut new);
}

#[test]
fn a_second_gateway_of_one_name_does_not_start_on_the_same_host() {
    let cluster = Cluster::dev(SMALL);
    let mut model = Model::filled(&cluster, "vm", MIB);
    let mut nbd = cluster.connect("vm");
    let mut duplicate = cluster.config("gateway-1");
    duplicate.insert("metrics".into(), free_address().into());
    fs::write(cluster.path("twin.toml"), duplicate.to_string()).unwrap();
    cluster.configure("twin", "gateway", "socket", "twin.sock");
    cluster.try_cli("node --config twin.toml").fails_naming(&["another process", "gateway-1"]);
    model.write(&mut nbd, 0, BLOCK);
    model.check_on(&mut nbd);
}
