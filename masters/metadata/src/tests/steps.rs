//! Commands on volumes of many chunks, and the cleanup after interrupted commands.

use std::collections::BTreeMap;

use cairn_protocol::{Level, control::Code, pb};

use super::cluster::{Cluster, OpenSegment, identity};
use crate::{
    State,
    stored::{self, COMMAND, command::Action},
};

const SEGMENTS: u32 = 12;
const CHUNKS_EACH: usize = 3;
const CHUNKS: u64 = SEGMENTS as u64 * CHUNKS_EACH as u64;
/// Two segments.
const STEP: usize = 2 * (1 + CHUNKS_EACH);

/// The volume `v` with its snapshot `s`.
fn written(release: pb::Release) -> Cluster {
    let mut cluster = Cluster::bootstrapped_by(release, 3, 2);
    cluster.settings.step_chunks = STEP.try_into().unwrap();
    cluster.elect();
    cluster.run_ms(600);
    let volume = cluster.create("v");
    for index in 0..SEGMENTS {
        let pb::SegmentRoute { node, thread, .. } = cluster.locate(volume, index, "");
        let segment = Some(pb::SegmentKey { volume, index });
        let epoch = cluster.call(pb::OpenSegment { segment, node, thread }).epoch;
        let mut open = OpenSegment { segment, epoch, serial: 0 };
        for _ in 0..CHUNKS_EACH {
            let chunk = cluster.begin_chunk(&mut open);
            cluster.seal(&mut open, &chunk, &chunk.disks);
        }
    }
    snapshot(&mut cluster, "s", "");
    cluster
}

fn snapshot(cluster: &mut Cluster, name: &str, temporary_for: &str) {
    let (volume, name, temporary_for) = ("v".into(), name.into(), temporary_for.into());
    let begun = cluster.call(pb::BeginSnapshot { volume, name, temporary_for, ..<_>::default() });
    let info = begun.volume.unwrap();
    let cuts = info.segments.iter().map(|route| (route.index, route.epoch)).collect();
    cluster.call(pb::FinishSnapshot { volume: info.id, snapshot: begun.id, cuts, abandon: false });
}

fn clone() -> pb::CloneVolume {
    pb::CloneVolume { volume: "v".into(), snapshot: "s".into(), name: "c".into(), token: 0 }
}

fn convert(name: &str, redundancy: &str) -> pb::SetVolume {
    pb::SetVolume { name: name.into(), redundancy: Some(redundancy.into()), ..<_>::default() }
}

fn delete(name: &str) -> pb::DeleteVolume {
    pb::DeleteVolume { name: name.into(), token: 0 }
}

fn info(cluster: &mut Cluster, name: &str) -> pb::VolumeInfo {
    cluster.call(pb::GetVolume { name: name.into() })
}

/// The first step of [`clone`], as of a leader that then dies.
fn begin_clone(cluster: &mut Cluster) {
    let pb::CloneVolume { volume, snapshot, name, .. } = clone();
    let step = cluster.settings.step_chunks;
    let action = Action::PrepareClone(stored::PrepareClone { volume, snapshot, name, step });
    let command = COMMAND.encode(Level(2), [stored::Command { token: 0, action: Some(action) }]);
    cluster.log.state.borrow_mut().apply(&command).unwrap();
    cluster.log.commands.borrow_mut().push(command);
    cluster.elect();
    cluster.run_ms(600);
}

/// Each chunk's number of copies and of references.
fn chunks(state: &State) -> BTreeMap<u64, (usize, usize)> {
    state.chunks.iter().map(|(id, it)| (id.0, (it.record.copies(), it.referrers.len()))).collect()
}

fn count(cluster: &Cluster, copies: usize, references: usize) -> u64 {
    let chunks = chunks(&cluster.log.state.borrow());
    chunks.into_values().filter(|&it| it == (copies, references)).count() as u64
}

/// The most chunks that one command of the log has changed or deleted.
fn most_changed(cluster: &Cluster) -> usize {
    let mut state = State::default();
    let changed = |command: &Vec<u8>| {
        let before = chunks(&state);
        state.apply(command).unwrap();
        let after = chunks(&state);
        before.iter().filter(|&(id, chunk)| after.get(id) != Some(chunk)).count()
    };
    cluster.log.commands.borrow().iter().map(changed).max().unwrap()
}

#[test]
fn no_command_visits_all_chunks_of_a_volume_but_at_level_1() {
    let levels = [(pb::Release::current(), 2 * CHUNKS_EACH as u64), (pb::Release::first(), CHUNKS)];
    for (release, most) in levels {
        let mut cluster = written(release);
        cluster.call(convert("v", "2x"));
        cluster.elect();
        cluster.run_ms(1000);
        assert_eq!(count(&cluster, 2, 1), CHUNKS);

        let made = cluster.call(clone());
        assert_eq!((made.segments.len(), count(&cluster, 2, 2)), (SEGMENTS as usize, CHUNKS));
        assert_eq!(made.stored_bytes, info(&mut cluster, "v").stored_bytes);
        cluster.refuses(clone(), Code::Exists);

        cluster.call(delete("v"));
        cluster.run_ms(1000);
        assert_eq!(count(&cluster, 2, 1), CHUNKS);
        cluster.call(delete("c"));
        cluster.elect();
        cluster.run_ms(2000);
        assert!(cluster.chunkservers.values().all(|server| server.replicas.is_empty()));
        assert_eq!((cluster.status().chunks, most_changed(&cluster) as u64), (0, most));
    }
}

#[test]
fn an_interrupted_clone_is_no_volume_and_is_resumed_or_abandoned() {
    let mut cluster = written(pb::Release::current());
    begin_clone(&mut cluster);
    assert_eq!(count(&cluster, 3, 2), 2 * CHUNKS_EACH as u64);
    assert_eq!(cluster.call(pb::ListVolumes {}).volumes.len(), 1);
    cluster.call(convert("v", "2x"));
    assert_eq!(cluster.call(clone()).redundancy, "2x");
    cluster.run_ms(1000);
    assert_eq!(count(&cluster, 2, 2), CHUNKS);

    // What was shared of one snapshot is of no use for the next of its name.
    cluster.call(delete("c"));
    cluster.run_ms(1000);
    begin_clone(&mut cluster);
    cluster.call(pb::DeleteSnapshot { volume: "v".into(), name: "s".into(), token: 0 });
    snapshot(&mut cluster, "s", "");
    cluster.call(clone());
    assert_eq!(count(&cluster, 2, 3), 2 * CHUNKS_EACH as u64);
    cluster.call(delete("v"));
    cluster.run_ms(61_000);
    assert_eq!(count(&cluster, 2, 1), CHUNKS);
}

#[test]
fn a_clone_is_not_taken_for_that_of_a_later_snapshot_of_the_same_name() {
    for (release, pause_ms) in [(pb::Release::current(), 0), (pb::Release::first(), 1000)] {
        let mut cluster = written(release);
        assert!(!cluster.call(clone()).parent_deleted);
        cluster.run_ms(pause_ms);
        cluster.call(pb::DeleteSnapshot { volume: "v".into(), name: "s".into(), token: 0 });
        assert!(info(&mut cluster, "c").parent_deleted);
        snapshot(&mut cluster, "s", "");
        assert!(info(&mut cluster, "c").parent_deleted);
    }
}

#[test]
fn what_is_temporary_lasts_while_its_process_is_heard_and_ten_minutes_more() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    for (name, holder) in [("kept", ""), ("running", "alive"), ("killed", "dead")] {
        snapshot(&mut cluster, name, holder);
    }
    for (name, holder) in [("staged", "dead"), ("rescued", "gateway")] {
        let (name, temporary_for) = (name.into(), "dead".into());
        let create = pb::CreateVolume { name, size_bytes: 512, temporary_for, ..<_>::default() };
        let volume = cluster.call(create).id;
        cluster.call(pb::Attach { volume, holder: holder.into(), ..<_>::default() });
    }
    let mut names_after = |seconds| {
        for _ in 0..seconds {
            cluster.run_ms(1000);
            cluster
                .call(pb::ClientHeartbeat { node: Some(identity("alive", 9)), ..<_>::default() });
        }
        let volumes = cluster.call(pb::ListVolumes {}).volumes.into_iter();
        let names = volumes.flat_map(|v| v.snapshots.into_iter().map(|s| s.name).chain([v.name]));
        names.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(names_after(595), "rescued staged kept running killed v");
    assert_eq!(names_after(20), "rescued kept running v");
}

#[test]
fn a_list_has_no_routes_and_no_cuts() {
    let mut cluster = written(pb::Release::current());
    let listed = cluster.call(pb::ListVolumes {}).volumes.remove(0);
    assert!(listed.segments.iter().all(|it| !it.node.is_empty() && it.address.is_empty()));
    assert_eq!((listed.segments.len(), listed.snapshots[0].segments.len()), (SEGMENTS as usize, 0));
    assert_eq!(info(&mut cluster, "v").snapshots[0].segments.len(), SEGMENTS as usize);
}

#[test]
fn a_volume_that_has_small_segments_already_is_still_grown_and_cloned() {
    let mut cluster = Cluster::new(3, 1);
    let small = |name: &str| pb::CreateVolume {
        name: name.into(),
        size_bytes: 1 << 20,
        segment_bytes: 32 << 10,
        ..<_>::default()
    };
    let usual = cluster.settings.clone();
    (cluster.settings.segment_min_bytes, cluster.settings.stripe_min_bytes) = (0, 0);
    cluster.elect();
    cluster.call(small("v"));
    cluster.settings = usual;
    cluster.elect();
    assert!(cluster.refuses(small("w"), Code::Invalid).contains("at least 16M"));
    let ragged = pb::CreateVolume { segment_bytes: (16 << 20) + 4096, ..small("w") };
    assert!(cluster.refuses(ragged, Code::Invalid).contains("multiple of 1M"));

    cluster.call(pb::ResizeVolume { name: "v".into(), size_bytes: 2 << 20 });
    snapshot(&mut cluster, "s", "");
    assert_eq!(cluster.call(clone()).segment_bytes, 32 << 10);
}
