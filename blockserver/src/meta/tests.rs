use super::*;
use crate::testing::run;

async fn allocate(meta: &MetaClient) -> Rc<Chunk> {
    let allocate = Some(pb::Allocate { wanted_bytes: 1 << 20, ..Default::default() });
    let reply = meta.update(pb::UpdateSegment { allocate, ..Default::default() }).await.unwrap();
    Chunk::new(&reply.allocated.unwrap()).unwrap()
}

#[test]
fn a_seal_stays_queued_until_the_masters_commit_it() {
    run(async |test| {
        let chunks = test.open();
        let meta = &chunks.meta;
        let [written, empty] = [allocate(meta).await, allocate(meta).await];
        assert!(meta.activate(&written).await.unwrap() < meta.activate(&empty).await.unwrap());
        written.length_bytes.set(8192);
        [&written, &empty].into_iter().for_each(|chunk| meta.seal(chunk, &chunk.disks()));

        test.masters().is_down = true;
        assert!(cairn_reactor::timeout(MASTERS_RETRY * 5, meta.commit_seals()).await.is_err());
        assert_eq!(written.state.get(), ChunkState::Sealing);

        test.masters().is_down = false;
        meta.commit_seals().await.unwrap();
        assert_eq!(written.state.get(), ChunkState::Sealed);
        assert_eq!(test.masters().chunk(written.id).unwrap().sealed_bytes, Some(8192));
        let listed: Vec<ChunkId> = meta.borrow().log_chunks().map(|chunk| chunk.id).collect();
        assert_eq!(listed, [written.id]);
    });
}

#[test]
fn a_refusal_ends_the_epoch_once() {
    run(async |test| {
        let (old, new) = (test.open(), test.open());
        old.meta.report(|usage| usage.mapped_bytes = 1);
        assert_eq!(test.cluster.heartbeat_state.take_usage(true).len(), 1);
        assert!(old.meta.refresh().await.is_err());
        assert!(old.meta.check_open().is_err());
        old.meta.close("again");
        old.meta.report(|usage| usage.mapped_bytes = 2);
        assert_eq!(test.cluster.heartbeat_state.take_usage(true), []);
        new.meta.refresh().await.unwrap();
        assert_eq!(*test.events.0.borrow(), ["closed", "refreshed"]);
    });
}

#[test]
fn a_refresh_learns_of_other_disks_and_references() {
    run(async |test| {
        let chunks = test.open();
        let (meta, chunk) = (&chunks.meta, allocate(&chunks.meta).await);
        meta.activate(&chunk).await.unwrap();
        test.masters().chunk(chunk.id).unwrap().disks = vec![4, 5];
        meta.refresh().await.unwrap();
        assert_eq!(chunk.disks()[..], [DiskId(4), DiskId(5)]);
        test.masters().chunk(chunk.id).unwrap().references = 2;
        meta.refresh().await.unwrap();
        assert_eq!(*test.events.0.borrow(), ["refreshed", "changed"]);
    });
}

#[test]
fn a_segment_with_a_gap_closes_when_its_metadata_changes() {
    run(async |test| {
        let chunks = test.open();
        chunks.meta.report(|usage| usage.has_gap = true);
        chunks.meta.refresh().await.unwrap();
        test.masters().info.revision += 1;
        assert!(chunks.meta.refresh().await.is_err());
    });
}
