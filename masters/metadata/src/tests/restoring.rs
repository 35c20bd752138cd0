//! Masters that start from a backup of level 1, with disks that have newer data and no archive.

use cairn_protocol::{
    INCARNATION_SHIFT,
    control::Code,
    pb::{self, replica_task::Action},
};

use super::cluster::Cluster;
use crate::Backup;

fn at_first_level() -> Cluster {
    Cluster::bootstrapped_by(pb::Release::first(), 3, 1)
}

fn back_up(cluster: &Cluster) -> Vec<u8> {
    Backup::encode(cluster.log.state.borrow().snapshot(), 1)
}

/// Every ChunkServer mounts its disk anew.
fn restore(cluster: &mut Cluster, backup: &[u8]) {
    let state = Backup::decode(backup).unwrap().into_restored(7, 0);
    cluster.log.origin.replace(Some(state.snapshot()));
    cluster.log.state.replace(state);
    cluster.log.commands.take();
    cluster.elect();
    for server in cluster.chunkservers.values_mut() {
        let newest = server.replicas.keys().max().unwrap_or(&0) >> INCARNATION_SHIFT;
        server.disks[0].incarnation = newest.try_into().unwrap();
        server.tasks.clear();
    }
    cluster.run_ms(1000);
}

#[test]
fn nothing_is_dropped_or_served_until_the_operator_says_so() {
    let mut cluster = at_first_level();
    let mut open = cluster.open_new("v");
    let (old, tail) = (cluster.write(&mut open, 1).remove(0), cluster.begin_chunk(&mut open));
    let backup = back_up(&cluster);
    cluster.seal(&mut open, &tail, &tail.disks);
    let later = cluster.write(&mut open, 2);

    cluster.disk(3).silent = true;
    restore(&mut cluster, &backup);
    let create = pb::CreateVolume { name: "w".into(), size_bytes: 512, ..<_>::default() };
    assert!(cluster.refuses(create, Code::InUse).contains("every disk"));
    cluster.refuses(pb::AcceptRestored { name: "v".into() }, Code::InUse);
    cluster.run_ms(20_000);
    assert_eq!(cluster.call(pb::GetRestoration {}).awaited_nodes, ["c3"]);

    cluster.disk(3).silent = false;
    cluster.run_ms(1000);
    let found = cluster.call(pb::GetRestoration {});
    assert_eq!((found.unlisted_chunks, found.held[0].changed), (2, true));
    assert!(cluster.owner("b1").assignments.is_empty());
    cluster.refuses(pb::Locate { segment: open.segment, ..<_>::default() }, Code::InUse);
    cluster.refuses(
        pb::Attach { volume: open.volume(), holder: "h".into(), token: 1, ..Default::default() },
        Code::InUse,
    );
    cluster.refuses(pb::FinishRestoration {}, Code::InUse);

    cluster.call(pb::AcceptRestored { name: "v".into() });
    let mut open = cluster.open(open.volume());
    assert_eq!(open.epoch >> INCARNATION_SHIFT, 2);
    assert!(cluster.info(&open).chunks.iter().all(|chunk| chunk.sealed_bytes == Some(128 << 10)));
    let new = cluster.write(&mut open, 1).remove(0);
    cluster.call(pb::DeleteVolume { name: "v".into(), token: 2 });
    cluster.run_ms(20_000);
    assert_eq!((cluster.copies(new.id), cluster.count_tasks(Action::Drop)), (vec![], 3));
    let kept = || [&old, &tail].into_iter().chain(&later);
    assert!(kept().all(|chunk| cluster.copies(chunk.id).len() == 3));

    cluster.call(pb::FinishRestoration {});
    cluster.run_ms(1000);
    assert!(kept().all(|chunk| cluster.copies(chunk.id).is_empty()));
}

#[test]
fn a_backup_that_is_restored_again_repeats_no_identifier() {
    let mut cluster = at_first_level();
    let backup = back_up(&cluster);
    for incarnation in [2, 3] {
        restore(&mut cluster, &backup);
        let mut open = cluster.open_new("v");
        assert_eq!(cluster.write(&mut open, 1)[0].id >> INCARNATION_SHIFT, incarnation);
    }
    // A disk that no backup knows, and that was away while the incarnation was chosen.
    cluster.add_chunkserver(4);
    cluster.disk(4).disks[0].incarnation = 3;
    cluster.run_ms(500);
    assert!(cluster.has_problem("do not descend from") && cluster.status().nodes.len() == 5);
}
