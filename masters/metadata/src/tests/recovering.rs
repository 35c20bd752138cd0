//! Masters whose state was lost or set back, and the archive on the disks.

use cairn_protocol::{
    archive::ArchiveIndex,
    control::Code,
    pb::{self, metadata_recovery::Phase, replica_task::Action},
};

use super::cluster::Cluster;
use crate::{Backup, State, stored};

fn copy(cluster: &Cluster) -> State {
    State::from_snapshot(&cluster.log.state.borrow().snapshot()).unwrap()
}

/// Starts the masters afresh with this state.
fn restart(cluster: &mut Cluster, state: State) {
    cluster.log.origin.replace(Some(state.snapshot()));
    cluster.log.state.replace(state);
    cluster.log.commands.take();
    cluster.log.is_fresh.set(false);
    cluster.elect();
    cluster.run_ms(2000);
}

fn names(cluster: &mut Cluster) -> Vec<String> {
    cluster.call(pb::ListVolumes {}).volumes.into_iter().map(|volume| volume.name).collect()
}

fn members(cluster: &Cluster) -> Vec<u64> {
    cluster.log.state.borrow().cluster.archive_disks.clone()
}

fn silence(cluster: &mut Cluster, disks: &[u64], silent: bool) {
    disks.iter().for_each(|&id| cluster.disk(id).silent = silent);
}

#[test]
fn disks_that_were_down_cannot_confirm_an_old_state_by_themselves() {
    let mut cluster = Cluster::new(4, 1);
    let old = copy(&cluster);
    silence(&mut cluster, &[1, 2], true);
    cluster.run_ms(60_000);
    let mut open = cluster.open_new("v");
    let chunk = cluster.write(&mut open, 1).remove(0);

    silence(&mut cluster, &[1, 2], false);
    silence(&mut cluster, &[3, 4], true);
    restart(&mut cluster, old);
    cluster.run_ms(60_000);
    assert!(cluster.refuses(pb::ListVolumes {}, Code::Unavailable).contains("nodes c3, c4"));
    cluster.refuses(
        pb::RemoveNode { node: "c3".into(), force: true, ..<_>::default() },
        Code::Unavailable,
    );

    silence(&mut cluster, &[4], false);
    cluster.run_ms(2000);
    assert_eq!(names(&mut cluster), ["v"]);
    assert!(cluster.copies(chunk.id).len() >= 2 && cluster.count_tasks(Action::Drop) == 0);
}

#[test]
fn the_archive_is_found_after_it_has_left_every_disk_that_the_masters_knew() {
    let mut cluster = Cluster::new(6, 1);
    let (old, first) = (copy(&cluster), members(&cluster));
    (7..=12).for_each(|id| cluster.add_chunkserver(id));
    cluster.run_ms(1000);
    first.iter().for_each(|id| cluster.set_mode(&format!("c{id}"), pb::Mode::Draining, 0));
    cluster.run_ms(5000);
    cluster.create("v");
    let second = members(&cluster);
    assert_eq!(second, [7, 8, 9, 10, 11, 12]);
    assert!(first.iter().all(|&id| cluster.disk(id).archive.summary().head.is_none()));

    silence(&mut cluster, &second, true);
    restart(&mut cluster, old);
    assert!(cluster.refuses(pb::ListVolumes {}, Code::Unavailable).contains("behind the disks"));
    silence(&mut cluster, &second[1..], false);
    cluster.run_ms(2000);
    assert_eq!(names(&mut cluster), ["v"]);
}

#[test]
fn commands_that_only_one_disk_got_never_displace_later_ones() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    let old = copy(&cluster);
    silence(&mut cluster, &[2, 3], true);
    cluster.run_ms(3000);
    cluster.refuses(pb::DeleteVolume { name: "v".into(), token: 1 }, Code::Unavailable);
    (0..20).for_each(|_| cluster.set_mode("c1", pb::Mode::Maintenance, 60));

    silence(&mut cluster, &[1], true);
    silence(&mut cluster, &[2, 3], false);
    restart(&mut cluster, old);
    cluster.create("w");
    silence(&mut cluster, &[1], false);
    cluster.run_ms(2000);
    assert_eq!(names(&mut cluster), ["v", "w"]);
    assert_eq!(cluster.disk(1).archive.summary().head, cluster.disk(2).archive.summary().head);
}

/// A copy of the state, with fifty commands that the masters themselves never get.
fn fork(cluster: &Cluster) -> State {
    let mut survivor = copy(cluster);
    let action = Some(stored::command::Action::Barrier(stored::Barrier {}));
    let barrier = stored::COMMAND.encode(survivor.level(), [stored::Command { token: 0, action }]);
    (0..50).for_each(|_| drop(survivor.apply(&barrier).unwrap()));
    survivor
}

#[test]
fn a_survivors_longer_log_yields_to_what_was_acknowledged() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    let survivor = fork(&cluster);
    cluster.create("w");
    restart(&mut cluster, Backup::of(survivor, 1).into_restored(7, 0));
    assert_eq!(names(&mut cluster), ["v", "w"]);
}

#[test]
fn a_leader_that_already_serves_notices_an_archive_of_another_history() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    // The leader's first events and samples.
    cluster.run_ms(4000);
    let forked = fork(&cluster);
    cluster.create("w");
    cluster.log.origin.replace(Some(forked.snapshot()));
    cluster.log.commands.take();
    cluster.log.state.replace(forked);
    cluster.run_ms(3000);
    assert_eq!(names(&mut cluster), ["v", "w"]);
}

#[test]
fn a_backup_of_masters_that_were_set_back_does_not_replace_a_later_one() {
    let mut cluster = Cluster::new(3, 1);
    let old = copy(&cluster);
    cluster.create("v");
    let (later, set_back) = (Backup::of(copy(&cluster), 1), Backup::of(old, 2));
    assert!(set_back.reason_to_keep(&later).unwrap().contains("set back"));
    assert_eq!(later.reason_to_keep(&set_back), None);
}

#[test]
fn drained_nodes_are_not_awaited() {
    let mut cluster = Cluster::new(5, 1);
    cluster.create("v");
    ["c1", "c2"].iter().for_each(|node| cluster.set_mode(node, pb::Mode::Draining, 0));
    cluster.run_ms(5000);
    silence(&mut cluster, &[1, 2], true);
    let state = copy(&cluster);
    restart(&mut cluster, state);
    assert_eq!(names(&mut cluster), ["v"]);
}

#[test]
fn blank_masters_adopt_a_cluster_only_when_they_are_told_to() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    cluster.chunkservers.values_mut().for_each(|server| server.is_locked_out = true);
    restart(&mut cluster, State::default());
    cluster.run_ms(20_000);
    assert!(cluster.has_problem("cairn metadata recover"));
    assert!(cluster.refuses(pb::ListVolumes {}, Code::InUse).contains("cairn metadata recover"));
    let first = pb::CreateVolume { name: "w".into(), size_bytes: 1 << 20, ..<_>::default() };
    cluster.refuses(first, Code::InUse);
    assert_eq!(cluster.call(pb::Recover::default()).phase(), Phase::Loading);
    cluster.run_ms(1000);
    assert_eq!(names(&mut cluster), ["v"]);
}

#[test]
fn a_cluster_that_blank_masters_began_on_a_new_disk_does_not_hinder_a_later_recovery() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("v");
    cluster.chunkservers.values_mut().for_each(|server| server.is_locked_out = true);
    restart(&mut cluster, State::default());
    cluster.add_chunkserver(4);
    cluster.run_ms(2000);
    assert!(cluster.disk(4).archive.summary().head.is_some());
    cluster.disk(4).is_locked_out = true;
    restart(&mut cluster, State::default());
    cluster.call(pb::Recover::default());
    cluster.run_ms(3000);
    assert_eq!(names(&mut cluster), ["v"]);
}

#[test]
fn a_backup_that_no_archive_can_bring_up_to_date_is_held() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    let backup = Backup::of(copy(&cluster), 1);
    let later = cluster.write(&mut open, 1).remove(0);
    cluster
        .chunkservers
        .values_mut()
        .for_each(|server| server.replace_archive(ArchiveIndex::default()));
    restart(&mut cluster, backup.into_restored(7, 0));
    cluster.run_ms(20_000);
    assert_eq!(cluster.call(pb::GetRestoration {}).held[0].name, "v");
    assert_eq!(cluster.copies(later.id).len(), 3);
}

#[test]
fn a_report_that_would_use_up_the_generations_is_refused() {
    let mut cluster = Cluster::new(3, 1);
    let mut archive = ArchiveIndex::default();
    archive.push(&pb::ArchiveRecord { promised: u64::MAX, ..<_>::default() }, <_>::default());
    cluster.disk(1).replace_archive(archive);
    let state = copy(&cluster);
    restart(&mut cluster, state);
    cluster.create("v");
}
