//! Volumes, attachments, segments' updates, snapshots and clones.

use cairn_protocol::{
    control::Code,
    pb::{self, log_entry::Step},
};

use super::cluster::{Cluster, OpenSegment, allocation, identity};

fn begin(cluster: &mut Cluster, name: &str) -> u64 {
    cluster
        .call(pb::BeginSnapshot { volume: "v".into(), name: name.into(), ..Default::default() })
        .id
}

fn finish(open: &OpenSegment, snapshot: u64) -> pb::FinishSnapshot {
    let cuts = [(0, open.epoch)].into();
    pb::FinishSnapshot { volume: open.volume(), snapshot, cuts, abandon: false }
}

#[test]
fn creation_is_checked_and_can_be_repeated() {
    let mut cluster = Cluster::new(3, 1);
    let good =
        pb::CreateVolume { name: "v".into(), size_bytes: 1 << 30, token: 7, ..Default::default() };
    for (bad, cause) in [
        (pb::CreateVolume { name: "a b".into(), ..good.clone() }, "contains ' '"),
        (pb::CreateVolume { size_bytes: 1, ..good.clone() }, "multiple of 512"),
        (pb::CreateVolume { segment_bytes: 1000, ..good.clone() }, "segment size"),
        (
            pb::CreateVolume { redundancy: "rs4+2".into(), ..good.clone() },
            "needs 6 failure domains",
        ),
        (pb::CreateVolume { redundancy: "rs1+1".into(), ..good.clone() }, "use 2x, 3x, or rsK+M"),
    ] {
        assert!(cluster.refuses(bad, Code::Invalid).contains(cause));
    }
    let good = pb::CreateVolume { redundancy: "2X".into(), ..good };
    let volume = cluster.call(good.clone());
    assert_eq!((cluster.call(good.clone()).id, volume.redundancy.as_str()), (volume.id, "2x"));
    cluster.refuses(pb::CreateVolume { token: 8, ..good }, Code::Exists);
    cluster.refuses(pb::ResizeVolume { name: "v".into(), size_bytes: 512 }, Code::Invalid);
    assert_eq!(
        cluster.call(pb::ResizeVolume { name: "v".into(), size_bytes: 2 << 30 }).size_bytes,
        2 << 30
    );
    let mut open = cluster.open(volume.id);
    assert_eq!(cluster.write(&mut open, 1)[0].disks.len(), 2);
    assert_eq!(cluster.status().chunks_degraded, 0);

    let delete = pb::DeleteVolume { name: "v".into(), token: 9 };
    cluster.call(delete.clone());
    let second = cluster.create("v");
    cluster.call(delete);
    assert_eq!(cluster.call(pb::ListVolumes {}).volumes[0].id, second);
    cluster.refuses(open.next(), Code::NotFound);
}

#[test]
fn an_attachment_is_exclusive_however_silent_its_holder() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let attach = |holder: &str, token| pb::Attach {
        volume,
        holder: holder.into(),
        token,
        ..Default::default()
    };
    let first = cluster.call(attach("g1", 1)).attachment;
    assert_eq!(cluster.call(attach("g1", 1)).attachment, first);
    assert!(cluster.call(attach("g1", 2)).attachment > first);
    cluster.refuses(attach("g1", 1), Code::Stale);
    assert_eq!(
        cluster.call(pb::Detach { volume, attachment: first, ..Default::default() }).holder,
        "g1"
    );
    cluster.run_ms(4000);
    cluster.call(pb::ClientHeartbeat {
        node: Some(identity("g1", 50)),
        gateway: true,
        ..Default::default()
    });
    cluster.run_ms(4000);
    assert!(cluster.refuses(attach("g2", 3), Code::InUse).contains("g1"));
    cluster.elect();
    cluster.run_ms(60_000);
    cluster.refuses(pb::DeleteVolume { name: "v".into(), token: 4 }, Code::InUse);
    cluster.refuses(attach("g2", 3), Code::InUse);
    assert!(cluster.has_problem("Node g1 (gateway) is down"));
}

#[test]
fn an_unanswered_attach_can_be_called_off_before_or_after_it_arrives() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let attach = |token| pb::Attach { volume, holder: "g1".into(), token, ..Default::default() };
    let call_off = |attach_token| pb::Detach { volume, attach_token, ..Default::default() };
    cluster.call(attach(1));
    assert_eq!(cluster.call(call_off(1)).holder, "");
    cluster.call(call_off(2));
    cluster.refuses(attach(2), Code::Stale);
    cluster.call(attach(3));
    assert_eq!(cluster.call(call_off(1)).holder, "g1");
}

#[test]
fn a_successor_takes_the_attachment_once() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let attach = |holder: &str, token| pb::Attach {
        volume,
        holder: holder.into(),
        token,
        ..Default::default()
    };
    let name = |attachment, to: &str| pb::HandOver {
        volume,
        attachment,
        successor: to.into(),
        ..Default::default()
    };
    let first = cluster.call(attach("g1", 1)).attachment;
    cluster.refuses(name(first, "g1"), Code::Invalid);
    cluster.call(name(first, "g2"));
    cluster.refuses(attach("g3", 2), Code::InUse);
    assert_eq!(cluster.call(attach("g1", 3)).successor, "g2");
    let second = cluster.call(attach("g2", 4)).attachment;
    cluster.refuses(attach("g1", 5), Code::InUse);
    cluster.refuses(name(first, "g1"), Code::Stale);

    cluster.call(name(second, "*"));
    let third = cluster.call(attach("g2", 6)).attachment;
    cluster.refuses(attach("g3", 7), Code::InUse);
    cluster.call(name(third, "*"));
    assert_eq!(cluster.call(attach("g3", 8)).successor, "");
}

#[test]
fn updates_are_atomic_and_can_be_repeated() {
    let mut cluster = Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    let revision = cluster.info(&open).revision;
    let update = pb::UpdateSegment { allocate: Some(allocation(1 << 20)), ..open.next() };
    let reply = cluster.call(update.clone());
    assert_eq!((cluster.call(update.clone()), reply.disks.len()), (reply.clone(), 3));
    let chunk = reply.allocated.unwrap();

    let checkpoint = Some(pb::CommitCheckpoint { covers_position: 1, ..Default::default() });
    let covering = pb::UpdateSegment { activate: vec![chunk.id], checkpoint, ..open.next() };
    assert!(cluster.refuses(covering.clone(), Code::Invalid).contains("not sealed"));
    assert_eq!(cluster.info(&open).log, []);
    let seal =
        |length_bytes| pb::Seal { chunk: chunk.id, length_bytes, complete_on: chunk.disks.clone() };
    let sealing = pb::UpdateSegment { seal: vec![seal(4096), seal(8192)], ..covering };
    assert_eq!(cluster.call(sealing).positions, [1]);
    cluster.refuses(update, Code::Invalid);
    let info = cluster.info(&open);
    assert_eq!(
        (info.log.len(), info.chunks[0].sealed_bytes, info.revision),
        (0, Some(4096), revision)
    );

    let empty = cluster.begin_chunk(&mut open);
    let seal = vec![pb::Seal { chunk: empty.id, ..Default::default() }];
    let checkpoint = Some(pb::CommitCheckpoint { release: vec![chunk.id], ..Default::default() });
    cluster.call(pb::UpdateSegment { seal, checkpoint, ..open.next() });
    assert_eq!(cluster.status().chunks, 0);
}

#[test]
fn a_clone_shares_chunks_and_outlives_its_parent() {
    let mut cluster = Cluster::new(3, 2);
    let mut open = cluster.open_new("v");
    let shared = cluster.write(&mut open, 1)[0].id;
    let unsealed = cluster.begin_chunk(&mut open).id;
    let snapshot = begin(&mut cluster, "s");
    cluster.call(finish(&open, snapshot));
    cluster.call(finish(&open, snapshot));
    let clone =
        pb::CloneVolume { volume: "v".into(), snapshot: "s".into(), name: "c".into(), token: 1 };
    let clone = cluster.call(clone);
    let child = cluster.open(clone.id);
    let before = cluster.info(&child);
    let steps: Vec<_> = before.log.iter().filter_map(|entry| entry.step.clone()).collect();
    assert_eq!(
        (steps, before.chunks[0].references),
        (vec![Step::Chunk(shared), Step::RevertTo(snapshot)], 2)
    );

    cluster.call(pb::DeleteVolume { name: "v".into(), token: 2 });
    cluster.run_ms(1000);
    let after = cluster.info(&child);
    assert!(after.chunks[0].references == 1 && after.revision != before.revision);
    assert_eq!((cluster.copies(shared).len(), cluster.copies(unsealed).len()), (3, 0));
}

#[test]
fn a_snapshot_needs_every_cut_and_a_rollback_reverts_every_segment() {
    let mut cluster = Cluster::new(3, 1);
    let open = cluster.open_new("v");
    let (kept, forgotten) = (begin(&mut cluster, "kept"), begin(&mut cluster, "forgotten"));
    cluster.call(finish(&open, kept));
    cluster.run_ms(61_000);
    cluster.refuses(finish(&open, forgotten), Code::Stale);
    let spoilt = begin(&mut cluster, "spoilt");
    let pb::SegmentRoute { node, thread, .. } = cluster.locate(open.volume(), 1, "");
    cluster.refuses(finish(&open, spoilt), Code::Stale);
    assert_eq!(cluster.info(&open).snapshots, [kept]);

    cluster.call(pb::Rollback { volume: "v".into(), name: "kept".into(), token: 1 });
    cluster.refuses(pb::GetSegment { segment: open.segment, epoch: open.epoch }, Code::Stale);
    let open = cluster.open(open.volume());
    assert_eq!(cluster.info(&open).log[0].step, Some(Step::RevertTo(kept)));
    let segment = Some(pb::SegmentKey { volume: open.volume(), index: 1 });
    assert_eq!(
        cluster.call(pb::OpenSegment { segment, node, thread }).log[0].step,
        Some(Step::RevertTo(0))
    );
    cluster.call(pb::DeleteSnapshot { volume: "v".into(), name: "kept".into(), token: 2 });
    assert_eq!(cluster.info(&open).snapshots, [0; 0]);
}

#[test]
fn a_new_leader_asks_for_usage() {
    let mut cluster = Cluster::new(3, 1);
    let OpenSegment { segment, epoch, .. } = cluster.open_new("v");
    let usage = pb::SegmentUsage {
        segment,
        epoch,
        mapped_bytes: 4096,
        has_gap: true,
        ..Default::default()
    };
    cluster.run_ms(1000);
    cluster.owner("b1").usage = vec![usage];
    cluster.elect();
    assert!(cluster.has_problem("accept-loss"));
    assert_eq!(cluster.call(pb::AcceptLoss { name: "v".into() }).used_bytes, 4096);
    assert!(!cluster.has_problem("accept-loss") && !cluster.owner("b1").last.send_usage);
}

#[test]
fn a_delayed_report_of_usage_undoes_nothing() {
    let mut cluster = Cluster::new(3, 1);
    let OpenSegment { segment, epoch, .. } = cluster.open_new("v");
    for (serial, waiting_for) in [(2, String::new()), (1, "a disk".to_owned())] {
        let usage = pb::SegmentUsage { segment, epoch, serial, waiting_for, ..Default::default() };
        let node = Some(cluster.owner("b1").node.clone());
        cluster.call(pb::BlockHeartbeat { node, usage: vec![usage], ..Default::default() });
    }
    assert!(!cluster.has_problem("cannot be served"));
}

#[test]
fn a_repeated_forced_detach_spares_the_next_holder() {
    let mut cluster = Cluster::new(3, 1);
    let volume = cluster.create("v");
    let detach = pb::Detach { volume, force: true, token: 7, ..Default::default() };
    cluster.call(detach);
    cluster.call(pb::Attach { volume, holder: "next".into(), token: 8, ..Default::default() });
    assert_eq!(cluster.call(detach).holder, "next");
}
