//! A credential covers only the volumes and nodes it was issued for, not others of the same name.

use std::fs;

use super::SMALL;
use crate::harness::{Cluster, Json, MIB, Model, Nbd, eventually, free_address, run, tool};

#[test]
fn a_clients_rights_end_with_its_volume() {
    let address = free_address();
    let mut cluster = Cluster::dev(&format!("{SMALL} --nbd {address}"));
    let port = address.rsplit(':').next().unwrap();
    let by = |cluster: &Cluster, who: &str, line: &str| {
        cluster.try_cli(&format!("{line} --config credentials/{who}/cairn.toml"))
    };
    let nbdinfo = |cluster: &Cluster, who: &str, flags: &str, export: &str| {
        let directory = cluster.path(&format!("credentials/{who}"));
        let uri =
            format!("nbds://localhost:{port}/{export}?tls-certificates={}", directory.display());
        run(&mut tool(&format!("nbdinfo {flags} {uri}")))
    };

    // Both are issued ahead of the volume, one of them without the masters, and one is never used.
    cluster.kill("master-1");
    cluster.cli("credential issue used --volume vm");
    cluster.restart("master-1");
    cluster.await_health("ok");
    cluster.cli("credential issue unused --read-only-volume vm");
    cluster.cli("volume create vm --size 1M");
    by(&cluster, "used", "volume info vm").ok();
    nbdinfo(&cluster, "used", "--size", "vm").ok();
    cluster.await_detached("vm");
    cluster.cli("volume delete vm --yes");
    cluster.cli("credential issue next --volume vm");
    let mut model = Model::filled(&cluster, "vm", MIB);
    cluster.cli("snapshot create vm@s");

    // Renewing does not grant anew.
    cluster.cli("credential issue used --renew");
    cluster.cli("credential renew unused");
    for who in ["used", "unused"] {
        by(&cluster, who, "volume export vm@s copy").fails_naming(&["earlier volume", "--renew"]);
        assert!(!by(&cluster, who, "volume list --json").ok().contains("vm"));
        assert!(!nbdinfo(&cluster, who, "--list", "").ok().contains("vm"));
        for export in ["vm", "vm@s"] {
            assert!(!nbdinfo(&cluster, who, "--size", export).status.success(), "{who} {export}");
        }
    }
    cluster.cli("credential issue used --renew --volume vm");
    for who in ["next", "used"] {
        by(&cluster, who, "volume export vm@s copy --force").ok();
        nbdinfo(&cluster, who, "--size", "vm").ok();
    }
    model.check(&cluster);
}

fn launch_as(cluster: &mut Cluster, name: &str, credential: &str, rest: &str) {
    cluster.write_config(name, rest);
    let mut config = cluster.config(name);
    config["credential"] = format!("credentials/{credential}").into();
    cluster.replace_config(name, &config);
    cluster.launch(name);
}

#[test]
fn a_credential_speaks_only_for_its_own_nodes() {
    let mut cluster = Cluster::dev(SMALL);
    let blockserver = || format!("listen = {:?}\n[blockserver]", free_address());
    let await_refusal = |cluster: &Cluster, name: &str, credential: &str| {
        let refusal = format!("credential {credential} is not for the node");
        eventually("it is refused", || cluster.log(name).contains(&refusal));
    };

    // A credential that is named after no node may be shared, and keeps its nodes over a restart.
    cluster.cli("credential issue pods --role node");
    for name in ["pod-0", "pod-1"] {
        launch_as(&mut cluster, name, "pods", &blockserver());
        cluster.await_state(name, "up");
    }
    cluster.crash_and_restart();
    cluster.await_state("pod-1", "up");

    // A node's, a master's or a gateway's credential cannot register nodes under other names.
    for (name, credential) in [("x", "chunkserver-1"), ("y", "master-1")] {
        launch_as(&mut cluster, name, credential, &blockserver());
        await_refusal(&cluster, name, credential);
    }
    launch_as(&mut cluster, "z", "gateway-1", "[gateway]\nsocket = 'z.sock'");
    await_refusal(&cluster, "z", "gateway-1");
    let nodes = cluster.cli("node list");
    assert!(nodes.items().iter().all(|node| node["name"].text().len() > 1), "{nodes}");
    assert!(cluster.status().to_string().contains("chunkserver-1 is not for the node"));

    // Nor can a credential take the name of another node that is down.
    for (name, credential) in [("pod-0", "chunkserver-1"), ("blockserver-1", "pods")] {
        cluster.kill(name);
        cluster.await_state(name, "down");
        let mut config = cluster.config(name);
        config["credential"] = format!("credentials/{credential}").into();
        fs::write(cluster.path(&format!("as-{name}.toml")), config.to_string()).unwrap();
        cluster.launch(&format!("as-{name}"));
        await_refusal(&cluster, &format!("as-{name}"), credential);
        assert_eq!(cluster.node(name)["state"], "down");
        cluster.kill(&format!("as-{name}"));
    }

    // Once a shared credential is revoked, another can take its nodes.
    cluster.cli("credential revoke pods");
    cluster.cli("credential issue new-pods --role node");
    let config = cluster.config("pod-0").to_string().replace("/pods", "/new-pods");
    fs::write(cluster.path("pod-0.toml"), config).unwrap();
    cluster.restart("pod-0");
    cluster.await_state("pod-0", "up");
    Nbd::connect(&cluster.path("nbd.sock"), "demo").unwrap().write(0, &[1; 512]).unwrap();
}
