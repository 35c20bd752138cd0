//! Keys, certificates and clocks that change under load.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    time::Duration,
};

use super::{OWNER, audit};
use crate::harness::{Cluster, Json, Load, MIB, Model, Nbd, TIMEOUT, eventually, nbd};

const EXPIRING: &str = "cairn_credential_expiring";
const EXPIRY: &str = "cairn_credential_expiry_timestamp_seconds";

/// Makes `NAME.crt` and `NAME.key` as an existing authority would. They are valid from this second.
fn certify(cluster: &Cluster, name: &str, issuer: Option<&str>, rest: &str) {
    let by = issuer.map(|it| format!("-CA {it}.crt -CAkey {it}.key")).unwrap_or_default();
    cluster.tool(&format!(
        "openssl req -x509 -config /dev/null -noenc -subj /CN={name} -keyout {name}.key \
         -out {name}.crt {by} {rest}"
    ));
}

/// Replaces a credential's files all at once, as Kubernetes does those of a Secret.
fn mount(
    cluster: &Cluster,
    name: &str,
    version: &str,
    [certificate, key, authorities]: [String; 3],
) {
    let directory = cluster.path(&format!("credentials/{name}"));
    let link = |target: &str, name: &str| {
        symlink(target, directory.join("draft")).unwrap();
        fs::rename(directory.join("draft"), directory.join(name)).unwrap();
    };
    let files = [("tls.crt", certificate), ("tls.key", key), ("ca.crt", authorities)];
    fs::create_dir(directory.join(version)).unwrap();
    for (file, text) in &files {
        let path = directory.join(version).join(file);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o440)).unwrap();
    }
    link(version, "..data");
    files.iter().for_each(|(file, _)| link(&format!("..data/{file}"), file));
}

#[test]
fn io_goes_on_while_the_authority_the_keys_and_the_clocks_change() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/harness/clock.c");
    cluster.tool(&format!("cc -O2 -Wall -Werror -shared -fPIC -o clock.so {source}"));
    cluster.preload = Some(cluster.path("clock.so"));
    cluster.configure("master-1", "master", "key_lifetime", "2s");
    cluster.configure("master-1", "master", "key_overlap", "1s");
    cluster.crash_and_restart();
    let load = Load::start(&cluster, Model::filled(&cluster, "vm", 4 * MIB));
    let (daemons, home) = (cluster.names(""), cluster.path(""));
    let subjects = || daemons.iter().map(String::as_str).chain(["admin"]);
    let read = |path: &str| fs::read_to_string(home.join(path)).unwrap();
    let await_reloads = |cluster: &Cluster, count| {
        let has =
            |name: &String| cluster.log(name).matches("using a new credential").count() == count;
        eventually("every daemon has the new files", || daemons.iter().all(has));
    };

    // Every process first trusts a second authority, and then gets a certificate from it.
    let (curve, is_authority) = (
        "-newkey ec -pkeyopt ec_paramgen_curve:P-256",
        "-addext basicConstraints=critical,CA:TRUE",
    );
    certify(&cluster, "root", None, &format!("-newkey rsa:2048 -days 900 {is_authority}"));
    certify(&cluster, "branch", Some("root"), &format!("{curve} -days 800 {is_authority}"));
    let both = read("authority/ca.crt") + &read("root.crt");
    for name in subjects() {
        let own = |file| read(&format!("credentials/{name}/{file}"));
        mount(&cluster, name, "..1", [own("tls.crt"), own("tls.key"), both.clone()]);
    }
    await_reloads(&cluster, 1);
    let old_expiry = cluster.metric(OWNER, EXPIRY);
    for name in subjects() {
        let claims = match name {
            "admin" => "admin/admin".to_owned(),
            "gateway-1" => "client/gateway-1,URI:cairn://dev/volume/*".to_owned(),
            _ => format!("node/{name}"),
        };
        let rest = format!("{curve} -days 40 -addext subjectAltName=URI:cairn://dev/{claims}");
        certify(&cluster, name, Some("branch"), &rest);
        let chain = read(&format!("{name}.crt")) + &read("branch.crt");
        mount(&cluster, name, "..2", [chain, read(&format!("{name}.key")), both.clone()]);
    }
    await_reloads(&cluster, 2);
    eventually("the metric follows", || cluster.metric(OWNER, EXPIRY) < old_expiry);
    assert_eq!(cluster.metric(OWNER, EXPIRING), 0.0);
    load.await_progress();

    // Keys have been rotating all along. Now retire the current one at once.
    let checks = || cluster.metric(OWNER, "cairn_capability_checks_total");
    let before = checks();
    cluster.cli("credential rotate-key --retire");
    eventually("two more keys are in use", || checks() >= before + 2.0);
    load.await_progress();

    // New handshakes succeed although the certificates are not valid yet by half of the clocks.
    for (name, jump) in daemons.iter().zip(["-600", "600"].into_iter().cycle()) {
        fs::write(cluster.path(&format!("{name}.clock")), jump).unwrap();
    }
    load.await_progress();
    cluster.kill(OWNER);
    cluster.restart(OWNER);
    load.await_progress();
    cluster.cli("snapshot create vm@s");
    let times: Vec<_> = audit(&cluster).iter().map(|line| line["unix_ms"].number()).collect();
    assert!(times[times.len() - 1] + 300_000 < times[0], "the clock has not jumped");
    load.finish(&cluster);

    fs::write(cluster.path(&format!("{OWNER}.clock")), (35 * 24 * 3600).to_string()).unwrap();
    fs::remove_file(cluster.path("credentials/master-1/tls.key")).unwrap();
    eventually("a metric warns", || cluster.metric(OWNER, EXPIRING) == 1.0);
    eventually("the fault shows", || {
        cluster.metric("master-1", "cairn_credential_unusable") == 1.0
    });
    cluster.cli("volume list");
}

#[test]
fn an_idle_reader_renews_ahead_and_a_client_that_has_expired_is_refused() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/harness/clock.c");
    cluster.tool(&format!("cc -O2 -Wall -Werror -shared -fPIC -o clock.so {source}"));
    cluster.preload = Some(cluster.path("clock.so"));
    cluster.kill("master-1");
    cluster.restart("master-1");
    let mut snapshot = Model::filled(&cluster, "vm", MIB).named("vm@s");
    cluster.cli("snapshot create vm@s");

    cluster.cli("credential issue guest --volume vm --for 1h");
    cluster.write_config("stranger", "[gateway]\nsocket = 'stranger.sock'");
    let misnamed =
        cluster.config("stranger").to_string().replace("credentials/stranger", "credentials/guest");
    fs::write(cluster.path("stranger.toml"), misnamed).unwrap();
    cluster
        .try_cli("node --check --config stranger.toml")
        .fails_naming(&["heartbeats", "stranger"]);
    let mut nbd = Nbd::connect(&cluster.add_gateway("guest"), "vm@s").unwrap();
    snapshot.check_on(&mut nbd);

    // Each pass retires the keys, leaves the reader idle, and then reads with the master paused.
    let checks = |cluster: &Cluster| cluster.metric(OWNER, "cairn_capability_checks_total");
    let mut pause = Duration::from_millis(1500);
    eventually("it reads under a capability that it got ahead of need", || {
        let before = checks(&cluster);
        cluster.cli("credential rotate-key --retire");
        std::thread::sleep(pause);
        pause *= 2;
        cluster.pause("master-1");
        nbd.send(nbd::READ, 0, 0, 4096, &[]).unwrap();
        nbd.stream.set_read_timeout(Some(pause)).unwrap();
        let in_time = nbd.receive().is_ok();
        cluster.resume("master-1");
        nbd.stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert!(in_time || nbd.receive().is_ok());
        in_time && checks(&cluster) > before
    });

    fs::write(cluster.path("master-1.clock"), "7200").unwrap();
    let refusals = || cluster.metric("master-1", "cairn_master_denied_calls_total");
    eventually("its open connection serves it no more", || refusals() > 0.0);
}
