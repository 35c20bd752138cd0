//! Levels: who is admitted, and when the cluster's is raised.

use cairn_protocol::{Level, Levels, control::Code, pb};

use super::cluster::Cluster;
use crate::{
    FormatError, State,
    stored::{self, COMMAND},
};

fn versions(cluster: &Cluster) -> Vec<u8> {
    let (commands, image) = (cluster.log.commands.borrow(), cluster.log.state.borrow().snapshot());
    let mut versions: Vec<_> = commands.iter().chain([&image]).map(|frame| frame[8]).collect();
    versions.dedup();
    versions
}

/// Its master runs this release, and the nodes named still run the first.
fn half_upgraded(old: &[&str]) -> Cluster {
    let mut cluster = Cluster::bootstrapped_by(pb::Release::first(), 3, 1);
    cluster.log.release.replace(pb::Release::current());
    cluster.old = old.iter().map(|name| (*name).to_owned()).collect();
    cluster.elect();
    cluster
}

#[test]
fn a_new_cluster_begins_at_the_newest_level() {
    let mut cluster = Cluster::new(3, 1);
    assert_eq!((cluster.status().level, versions(&cluster)), (2, vec![2]));
    assert!(!cluster.has_problem("upgrade"));
    assert_eq!(cluster.call(pb::FinishUpgrade {}).level, 2);
}

#[test]
fn the_level_rises_only_once_every_node_has_just_said_that_it_supports_it() {
    let mut cluster = half_upgraded(&["c2"]);
    cluster.disk(3).silent = true;
    cluster.create("v");
    assert!(cluster.has_problem("`cairn upgrade finish`"));
    let refusal = cluster.refuses(pb::FinishUpgrade {}, Code::InUse);
    for words in ["Node c2 runs release 0.1.0", "Node c3 does not answer"] {
        assert!(refusal.contains(words) && !refusal.contains("c1"), "{refusal}");
    }

    // What a node said before it went back does not count.
    (cluster.disk(3).silent, cluster.old) = (false, Default::default());
    assert_eq!(cluster.call(pb::GetUpgrade {}).level_max, 2);
    cluster.old.insert("b1".into());
    assert!(cluster.refuses(pb::FinishUpgrade {}, Code::InUse).contains("Node b1 runs"));
    assert_eq!(versions(&cluster), [1]);

    cluster.old.clear();
    assert_eq!(cluster.call(pb::FinishUpgrade {}).level, 2);
    cluster.create("w");
    cluster.elect();
    assert_eq!((cluster.status().level, versions(&cluster)), (2, vec![1, 2]));
    assert!(!cluster.has_problem("upgrade"));
}

#[test]
fn a_silent_holder_keeps_the_level_down_until_it_is_detached() {
    let mut cluster = half_upgraded(&[]);
    let volume = cluster.create("v");
    cluster.call(pb::Attach { volume, holder: "export".into(), token: 1, ..Default::default() });
    let refusal = cluster.refuses(pb::FinishUpgrade {}, Code::InUse);
    for words in ["Client export, which holds volume v,", "`cairn volume detach v --force`"] {
        assert!(refusal.contains(words), "{refusal}");
    }
    cluster.call(pb::Detach { volume, force: true, token: 2, ..Default::default() });
    assert_eq!(cluster.call(pb::FinishUpgrade {}).level, 2);
}

#[test]
fn a_conditional_attachment_needs_level_2_and_does_not_undo_a_detach() {
    let mut cluster = half_upgraded(&[]);
    let volume = cluster.create("v");
    let attach = |token, if_attachment| pb::Attach {
        volume,
        holder: "g".into(),
        token,
        if_attachment,
        ..Default::default()
    };
    let unused = cluster.call(pb::GetVolume { name: "v".into() }).attachment;
    let refusal = cluster.refuses(attach(1, Some(unused)), Code::LevelTooLow);
    assert!(refusal.contains("`cairn upgrade finish`"), "{refusal}");
    assert_eq!(versions(&cluster), [1]);

    cluster.call(pb::FinishUpgrade {});
    let first = cluster.call(attach(2, Some(unused))).attachment;
    assert_eq!(cluster.call(attach(2, Some(unused))).attachment, first);
    cluster.call(pb::Detach { volume, force: true, token: 3, ..Default::default() });
    cluster.refuses(attach(4, Some(first)), Code::Stale);
    assert_eq!(cluster.call(pb::GetVolume { name: "v".into() }).holder, "");
}

#[test]
fn a_release_is_admitted_only_to_the_levels_that_it_supports() {
    let later = pb::Release::new("0.3.0", Levels { min: Level(2), max: Level(3) });
    let mut cluster = half_upgraded(&[]);
    let admit = |cluster: &Cluster, release| cluster.log.state.borrow().admit_release(release);
    let first = pb::Release::first();
    assert_eq!(admit(&cluster, &first), Ok(()));
    let refusal = admit(&cluster, &later).unwrap_err();
    assert_eq!(refusal.code(), Code::LevelTooLow);
    assert!(refusal.message.starts_with("release 0.3.0 needs cluster level 2"), "{refusal:?}");
    assert!(refusal.message.contains("`cairn upgrade finish`"), "{refusal:?}");

    cluster.call(pb::FinishUpgrade {});
    assert_eq!(admit(&cluster, &later), Ok(()));
    assert_eq!(admit(&cluster, &first).unwrap_err().code(), Code::Obsolete);
    cluster.old.insert("c1".into());
    cluster.run_ms(3000);
    assert!(cluster.has_problem("Node c1 (chunkserver) is down"));
    assert!(cluster.has_problem("is refused: release 0.1.0 supports only level 1"));
}

#[test]
fn a_master_stops_at_a_field_that_it_does_not_know() {
    #[derive(Clone, PartialEq, prost::Message)]
    struct LaterCommand {
        #[prost(message, tag = "3")]
        bootstrap: Option<LaterBootstrap>,
    }
    #[derive(Clone, PartialEq, prost::Message)]
    struct LaterBootstrap {
        #[prost(fixed64, tag = "1")]
        cluster: u64,
        #[prost(bool, tag = "999")]
        added: bool,
    }
    let apply = |added| {
        let command = LaterCommand { bootstrap: Some(LaterBootstrap { cluster: 7, added }) };
        State::default().apply(&COMMAND.encode(Level::FIRST, [command])).map(drop)
    };
    assert_eq!(apply(false), Ok(()));
    assert_eq!(apply(true), Err(FormatError::UnknownField("command")));
    let too_new = COMMAND.encode(Level(3), [stored::Command::default()]);
    assert!(State::default().apply(&too_new).unwrap_err().to_string().contains("version 3"));
}
