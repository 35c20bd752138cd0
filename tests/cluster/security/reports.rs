//! A caller without the right to read the status is told so, and not that the cluster is down.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::Value;

use super::{SMALL, listen};
use crate::harness::{Cluster, Json, Process, cairn, eventually, free_address, run, tool};

/// Requires that every report fails with `cause` and shows no health, and that `doctor` fails
/// `check` and not the masters.
fn assert_refused(cluster: &Cluster, launcher: &str, config: &str, check: &str, cause: &str) {
    let report = |line: &str| {
        let mut command = tool(launcher);
        command.arg(cairn().get_program()).args(line.split(' '));
        run(command.arg("--config").arg(cluster.path(config)))
    };
    for line in ["status", "status --json", "top", "top --json"] {
        let outcome = report(line);
        assert_eq!(outcome.stdout, "", "{outcome:#?}");
        outcome.fails_naming(&[cause]);
    }
    let findings: Value = serde_json::from_str(&report("doctor --cluster --json").stdout).unwrap();
    let first = &findings[0];
    assert!(first["check"] == check && first["result"] == "failed", "{findings:#}");
    assert!(first.to_string().contains(cause), "{findings:#}");
    assert!(findings.items().iter().all(|it| it["check"] != "masters"), "{findings:#}");
}

#[test]
fn a_refused_credential_is_an_error_and_not_an_outage() {
    let cluster = Cluster::dev(SMALL);
    cluster.cli("credential issue tenant --volume demo");
    let denied = cluster.try_cli("status --json --config credentials/tenant/cairn.toml");
    assert_eq!(denied.stdout, "");
    denied.fails_naming(&["read-only credential"]);

    let master = listen(&cluster, "master-1", Some("master"));
    cluster.cli(&format!("init --dir other --cluster dev --masters {master}"));
    assert_refused(&cluster, "env", "other/cairn.toml", "credential", "another authority");

    cluster.cli("credential issue watcher --role read-only");
    let config = "credentials/watcher/cairn.toml";
    let (program, path) = (cairn().get_program().to_owned(), cluster.path(config));
    let mut terminal = tool("script /dev/null -qec");
    terminal.arg(format!("stty rows 24 cols 80; {program:?} top --config {path:?}"));
    let mut top = Process::logging_to(&cluster.path("top.log"), &mut terminal);
    eventually("top is on the screen", || cluster.log("top").contains("nodes up"));
    cluster.cli("credential revoke watcher");
    assert_eq!(top.wait("top").code(), Some(1));
    let screen = cluster.log("top");
    assert!(screen.contains("has been revoked") && !screen.contains("unavailable"), "{screen}");
    assert_refused(&cluster, "env", config, "credential", "has been revoked");
}

#[test]
fn an_unreadable_file_is_named_with_the_remedy() {
    let cluster = Cluster::init(&[free_address()]);
    // Root reads anything while it has these capabilities.
    let launcher = match rustix::process::geteuid().is_root() {
        true => "setpriv --bounding-set=-dac_override,-dac_read_search",
        false => "env",
    };
    for (file, check) in
        [("credentials/admin/tls.key", "credential"), ("cairn.toml", "configuration")]
    {
        fs::set_permissions(cluster.path(file), fs::Permissions::from_mode(0o000)).unwrap();
        assert_refused(&cluster, launcher, "cairn.toml", check, "a user who may read it");
    }
}
