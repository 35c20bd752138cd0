//! Requests, heartbeats and failing disks.

use cairn_protocol::wire::{self, Scan, Scanned};
use cairn_reactor::Safeguard;
use futures_util::future::join_all;

use super::*;

#[test]
fn invalid_requests_are_refused() {
    let cluster = Cluster::new(1, 1);
    cluster.fill(0, &[]);
    let flipped = |at: usize| {
        let mut bytes = BufMut::copy_from(&units(0, 2));
        bytes[at] ^= 1;
        bytes.freeze()
    };
    for (offset_bytes, body, code) in [
        (0, flipped(5000), Code::Corrupt),
        (0, flipped(4100), Code::Corrupt),
        (0, flipped(12_000), Code::Corrupt),
        (0, units(4096, 2), Code::Corrupt),
        (0, units(0, 2).slice(..8192), Code::Invalid),
        (0, Buf::default(), Code::Invalid),
        (u32::MAX, units(0, 1), Code::Invalid),
        (8192, units(8192, 1), Code::OutOfOrder),
    ] {
        assert_eq!(cluster.append(0, offset_bytes, body), Err(code));
    }
    let here = cluster.replica(0);
    for (replica, offset_bytes, length_bytes, code) in [
        (here, u32::MAX, 1, Code::Invalid),
        (here, 0, u32::MAX, Code::Invalid),
        (Replica { chunk: ChunkId(2), ..here }, 0, 1, Code::NoSuchChunk),
        (Replica { disk: DiskId(2), ..here }, 0, 1, Code::NoSuchDisk),
    ] {
        let fetch = Fetch { replica, offset_bytes, length_bytes, ..Fetch::default() };
        assert_eq!(cluster.call(0, fetch, Buf::default()), Err(code));
    }
    assert_eq!(
        cluster.fence(0, 2),
        Ok(Fenced {
            durable_bytes: 0,
            end_bytes: 0,
            exact: 1,
            from_memory: 1,
            may_lack_appends: 0
        })
    );
}

#[test]
fn a_scan_lists_the_units_that_begin_in_its_range() {
    let cluster = Cluster::new(1, 1);
    cluster.fill(0, &[3, 2]);
    cluster.corrupt(0, 9000, 1);
    let scan = Scan { replica: cluster.replica(0), offset_bytes: 1, length_bytes: 16_384 };
    let (_, body) = cluster.call(0, scan, Buf::default()).unwrap();
    let found = wire::items::<Scanned>(&body).unwrap().map(|s| (s.trailer.offset_bytes, s.intact));
    assert_eq!(found.collect::<Vec<_>>(), [(4144, 1), (8288, 0), (16_384, 1)]);
}

#[test]
fn a_fence_finds_the_end_after_a_power_cut_and_survives_another() {
    let cluster = Cluster::new(1, 1);
    let end_bytes = cluster.fill(0, &[200, 1, 3]);
    cluster.restart(0);
    assert_eq!(cluster.append(0, end_bytes, units(end_bytes, 1)), Err(Code::Closed));
    let fenced = cluster.fence(0, 5).unwrap();
    assert_eq!((fenced.end_bytes, fenced.exact), (end_bytes, 0));
    cluster.restart(0);
    assert_eq!(cluster.fence(0, 4), Err(Code::StaleEpoch));
    assert_eq!(cluster.fence(0, 5), Ok(fenced));
}

#[test]
fn an_idle_replica_s_end_is_exact_after_a_restart_but_not_from_memory() {
    let cluster = Cluster::new(1, 1);
    let end_bytes = cluster.fill(0, &[1]);
    cluster.wait_ms(1000);
    cluster.restart(0);
    let expected = Fenced {
        durable_bytes: end_bytes,
        end_bytes,
        exact: 1,
        from_memory: 0,
        may_lack_appends: 0,
    };
    assert_eq!(cluster.fence(0, 2), Ok(expected));
}

#[test]
fn a_fence_stops_appends_unless_it_is_sabotaged() {
    for (sabotage, expected) in [(false, Err(Code::StaleEpoch)), (true, Ok(()))] {
        let cluster = Cluster::new(1, 1);
        if sabotage {
            cluster.sim.sabotage(Safeguard::Fence);
        }
        let end_bytes = cluster.fill(0, &[1]);
        let fenced = cluster.fence(0, 2).unwrap();
        assert_eq!((fenced.durable_bytes, fenced.exact), (end_bytes, (!sabotage).into()));
        assert_eq!(cluster.append(0, end_bytes, units(end_bytes, 1)), expected);
    }
}

#[test]
fn seals_and_drops_are_reported_even_across_an_outage() {
    let cluster = Cluster::new(1, 1);
    cluster.view(0).is_down = true;
    cluster.fill(0, &[1, 100]);
    cluster.wait_ms(1000);
    cluster.view(0).is_down = false;
    cluster.wait_ms(300);
    assert_eq!(cluster.report(0).state(), State::Open);
    cluster.assign(0, Action::Seal, 8192, &[]);
    cluster.wait_ms(600);
    assert_eq!((cluster.report(0).state(), cluster.report(0).length_bytes), (State::Sealed, 8192));
    assert_eq!(
        cluster.fence(0, 2),
        Ok(Fenced {
            durable_bytes: 8192,
            end_bytes: 8192,
            exact: 1,
            from_memory: 1,
            may_lack_appends: 0
        })
    );
    assert_eq!(cluster.intact_units(0, 1 << 20), 1);
    cluster.assign(0, Action::Drop, 0, &[]);
    cluster.wait_ms(600);
    assert_eq!(cluster.report(0).state(), State::Absent);
    assert!(cluster.view(0).disks.iter().all(|disk| disk.used_bytes == 0));
}

#[test]
fn a_slow_disk_refuses_what_it_cannot_hold() {
    let cluster = Cluster::new(1, 1);
    cluster.fill(0, &[]);
    cluster.disk(0).set_slowdown(1000);
    let results = cluster.client.block_on(async {
        let calls = (0..8).map(|index| {
            let offset_bytes = index * append_bytes(256, 4096);
            let head = Append {
                replica: cluster.replica(0),
                epoch: EPOCH,
                offset_bytes,
                ..Append::default()
            };
            let body = units(offset_bytes, 256).into();
            cluster.fabric.call(cluster.endpoint(0), &head, body, Duration::from_secs(60))
        });
        join_all(calls).await
    });
    assert!(results[..4].iter().all(Result::is_ok));
    assert!(matches!(&results[4], Err(CallError::Refused(refusal)) if refusal.code == Code::Busy));
}

#[test]
fn appends_that_wait_for_the_disk_keep_their_order() {
    let cluster = Cluster::new(1, 1);
    let mut end_bytes = cluster.fill(0, &[1, 1, 1]);
    let queued = crate::metrics::QUEUED.get();
    cluster.disk(0).set_slowdown(20);
    let counts = [100, 100, 1, 20, 1, 100, 1];
    let results = cluster.client.block_on(async {
        let calls = counts.map(|count| {
            let (replica, offset_bytes) = (cluster.replica(0), end_bytes);
            end_bytes += append_bytes(count, 4096);
            let head = Append { replica, epoch: EPOCH, offset_bytes, ..Append::default() };
            let body = units(offset_bytes, count).into();
            cluster.fabric.call(cluster.endpoint(0), &head, body, Duration::from_secs(60))
        });
        join_all(calls).await
    });
    assert!(results.iter().all(Result::is_ok) && crate::metrics::QUEUED.get() > queued);
    assert_eq!(cluster.intact_units(0, end_bytes), 3 + counts.iter().sum::<u32>() as usize);
}

#[test]
fn a_broken_disk_is_retired_or_left_out_but_a_foreign_one_stops_a_first_start() {
    let cluster = Cluster::new(1, 1);
    let host = &cluster.nodes[0].0;
    cluster.fill(0, &[]);
    cluster.disk(0).fail_flushes(1.0);
    assert_eq!(cluster.append(0, 0, units(0, 1)), Err(Code::DiskError));
    cluster.wait_ms(300);
    assert!(cluster.view(0).disks.iter().all(|d| d.failure.is_empty() == (d.path == PATHS[0])));
    host.power_cut();
    cluster.start(0).unwrap();
    assert_eq!(cluster.view(0).disks.len(), 1);
    host.power_cut();
    host.disk(PATHS[0]).fail_reads(1.0);
    cluster.start(0).unwrap();
    cluster.wait_ms(4000);
    assert!(cluster.view(0).disks.is_empty());
    assert_eq!(cluster.view(0).unmounted.iter().filter(|disk| disk.is_lost).count(), 2);
    // These masters forget a node that has no disks.
    host.power_cut();
    host.disk(PATHS[0]).heal();
    cluster.disk(0).poke(0, b"XFSB");
    assert!(matches!(cluster.start(0), Err(Error::Mount(_))));
}
