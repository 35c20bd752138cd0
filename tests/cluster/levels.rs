//! Raising the level of a cluster that release 0.1.0 made. `upgrading` has the tests that need that
//! release's binary.

use cairn_masters_client::GrpcTransport;
use cairn_protocol::{
    Level,
    control::{Code, Masters, Transport},
    pb::{self, reply, request},
};
use cairn_security::Guard;

use crate::{
    harness::{Cluster, Json},
    released::{Fixture, releases},
};

/// Runs `program` with a transport to the masters that has the admin's credential.
fn as_program<T>(cluster: &Cluster, program: impl AsyncFnOnce(GrpcTransport) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let guard = Guard::load(&cluster.path("credentials/admin")).unwrap();
    let addresses = cluster.config("cairn")["masters"].clone().try_into().unwrap();
    runtime.block_on(program(GrpcTransport::new(addresses, guard, runtime.handle().clone())))
}

/// Why the masters refuse a caller that reports no release, as 0.1.0 does.
fn refusal_of_the_first_release(cluster: &Cluster) -> Option<pb::Failure> {
    let hello = pb::Request { body: Some(request::Body::Hello(pb::Hello {})), ..<_>::default() };
    match as_program(cluster, async |transport| transport.send(hello).await).unwrap().body {
        Some(reply::Body::Failure(failure)) => Some(failure),
        _ => None,
    }
}

fn refusal_of_a_new_feature(cluster: &Cluster) -> Option<String> {
    let ask = async |transport| Masters::new(transport).require(Level(2), "a new feature").await;
    as_program(cluster, ask).err().map(|refusal| refusal.to_string())
}

#[test]
fn the_level_rises_when_every_process_answers_and_the_operator_says_so() {
    let mut fixture = Fixture::configured(&releases()[0]);
    fixture.launch();
    let absent = [&fixture.nodes("chunkserver")[0], &fixture.nodes("master")[0]].map(String::clone);
    let cluster = &mut fixture.cluster;
    cluster.await_health("ok");
    for line in ["status", "doctor --cluster"] {
        let report = cluster.try_cli(line).ok();
        assert!(report.contains("upgrade from level 1 to 2 is unfinished"), "{report}");
    }
    assert_eq!(refusal_of_the_first_release(cluster), None);
    let refusal = refusal_of_a_new_feature(cluster).unwrap();
    for words in ["a new feature needs cluster level 2", "`cairn upgrade finish`"] {
        assert!(refusal.contains(words), "{refusal}");
    }

    cluster.kill_all(&absent);
    let status = cluster.cli_retry("upgrade status");
    assert_eq!([&status["level"], &status["level_max"]], [1, 1], "{status}");
    cluster.try_cli("upgrade finish").fails_naming(&[&absent[0], &absent[1], "does not answer"]);
    absent.iter().for_each(|name| cluster.restart(name));
    cluster.await_health("ok");
    let status = cluster.cli("upgrade status");
    assert_eq!([&status["level"], &status["level_max"]], [1, 2], "{status}");
    assert_eq!(status["nodes"].items().len(), cluster.names("").len());
    for node in status["nodes"].items() {
        assert!(node["release"] == cairn_protocol::VERSION && node["level_max"] == 2, "{node}");
    }
    let as_node = format!("upgrade finish --config {}.toml", absent[0]);
    cluster.try_cli(&as_node).fails_naming(&["admin credential"]);

    for _ in 0..2 {
        assert_eq!(cluster.cli("upgrade finish")["level"], 2);
    }
    let events = cluster.cli_list("events");
    assert_eq!(events.iter().filter(|event| event["kind"] == "upgraded").count(), 1);
    cluster.crash_and_restart();
    assert!(!cluster.try_cli("status").ok().contains("unfinished"));
    assert_eq!(refusal_of_a_new_feature(cluster), None);
    let refusal = refusal_of_the_first_release(cluster).unwrap();
    assert!(refusal.code() == Code::Obsolete && refusal.message.contains("0.1.0"), "{refusal:?}");
}
