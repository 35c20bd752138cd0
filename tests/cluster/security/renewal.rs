//! Renewing credentials, one at a time and all at once.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
};

use serde_json::Value;

use super::{OWNER, SMALL};
use crate::harness::{Cluster, Json, MIB, Model, eventually, have_root};

#[test]
fn a_renewal_keeps_the_role_the_volumes_the_life_and_the_directory() {
    let cluster = Cluster::init(&["127.0.0.1:1".to_owned()]);
    let kept = |report: &Value| {
        ["role", "volumes", "read_only_volumes", "directory"].map(|key| report[key].clone())
    };
    for (name, flags) in [
        ("host", "--volume a,b --read-only-volume c --out elsewhere --for 1w"),
        ("watcher", "--role read-only"),
    ] {
        let first = cluster.cli(&format!("credential issue {name} {flags}"));
        let second = cluster.cli(&format!("credential issue {name} --renew"));
        assert_eq!(kept(&first), kept(&second));
        assert_ne!(first["id"], second["id"]);
        assert!(second["expires_unix_s"].number() - first["expires_unix_s"].number() < 3600);
    }
    assert!(!cluster.path("credentials/host").exists());

    // The renewed key keeps its owner and mode, so that its daemon can still read it.
    let key = cluster.path("elsewhere/tls.key");
    fs::set_permissions(&key, fs::Permissions::from_mode(0o640)).unwrap();
    if have_root() {
        chown(&key, Some(12345), Some(12346)).unwrap();
    }
    let rights = || key.metadata().map(|it| (it.uid(), it.gid(), it.mode())).unwrap();
    let before = rights();
    let fewer = cluster.cli("credential issue host --renew --volume a");
    assert_eq!(rights(), before);
    assert_eq!((fewer["volumes"].items().len(), fewer["read_only_volumes"].items().len()), (1, 0));

    cluster.cli("credential issue host --volume d --out another");
    cluster.try_cli("credential issue host --renew").fails_naming(&["elsewhere", "--out"]);
    cluster.try_cli("credential renew nobody").fails_naming(&["credential list"]);
}

#[test]
fn one_command_renews_all_even_after_they_have_expired() {
    let mut cluster = Cluster::dev(SMALL);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/harness/clock.c");
    cluster.tool(&format!("cc -O2 -Wall -Werror -shared -fPIC -o clock.so {source}"));
    let mut model = Model::filled(&cluster, "vm", MIB);
    cluster.cli("credential issue visitor --volume vm --for 1h");
    cluster.cli("credential issue thief --volume vm");
    cluster.cli("credential revoke thief");
    cluster.cli("credential issue remote --volume vm --out sent");
    fs::rename(cluster.path("sent"), cluster.path("far")).unwrap();

    // Running daemons take the new certificates.
    let expiry =
        |cluster: &Cluster| cluster.metric(OWNER, "cairn_credential_expiry_timestamp_seconds");
    let before = expiry(&cluster);
    cluster.cli(&format!("credential renew {OWNER} --for 5y1w"));
    eventually("the metric follows", || expiry(&cluster) > before);

    // Six years on.
    let daemons = cluster.names("");
    cluster.kill_all(&daemons);
    cluster.preload = Some(cluster.path("clock.so"));
    for name in daemons.iter().map(String::as_str).chain(["cairn"]) {
        fs::write(cluster.path(&format!("{name}.clock")), (6 * 365 * 86_400).to_string()).unwrap();
    }
    let later = |cluster: &Cluster, line: &str| {
        let mut command = cluster.command();
        command.env("LD_PRELOAD", cluster.path("clock.so"));
        command.env("CLOCK_FILE", cluster.path("cairn.clock"));
        crate::harness::run(command.args(line.split(' ')))
    };
    later(&cluster, "status").fails_naming(&["expired", "credential renew"]);
    let report: Value =
        serde_json::from_str(&later(&cluster, "credential renew --all --json").ok()).unwrap();
    assert_eq!(report["left_out"][0]["name"], "visitor");
    let remote = report["renewed"].items().iter().find(|it| it["name"] == "remote").unwrap();
    fs::copy(remote["certificate"].text(), cluster.path("far/tls.crt")).unwrap();
    daemons.iter().for_each(|name| cluster.restart(name));
    let list = |who: &str| later(&cluster, &format!("volume list --config {who}/cairn.toml"));
    eventually("the masters serve", || list("far").status.success());
    list("credentials/thief").fails_naming(&["revoked"]);
    list("credentials/visitor").fails_naming(&["expired"]);
    model.check(&cluster);
}
