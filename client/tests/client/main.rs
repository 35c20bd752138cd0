//! The client against mock masters and BlockServers, in simulated time.

mod cluster;
mod mock;

use std::time::Duration;

use cairn_client::{Content, Error, Extent, Queue, Volume};
use cairn_protocol::{
    pb::Limits,
    wire::{Code, Op},
};
use cairn_reactor::{Buf, now, sleep, spawn};
use cluster::{Cluster, run};
use futures_util::future::join;
use mock::{Fault, MIB};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn bytes(value: u8, length: usize) -> Buf {
    Buf::copy_from(&vec![value; length])
}

async fn attach(cluster: &Cluster, holder: &str) -> Queue {
    let volume = cluster.client(holder).open("disk").await.unwrap();
    volume.attach(&cluster.fabrics[0]).await.unwrap();
    volume.queue(&cluster.fabrics[0])
}

/// An attached queue, with a 1 written at offset 0.
async fn written(cluster: &Cluster) -> Queue {
    let queue = attach(cluster, "a").await;
    queue.write(0, bytes(1, 1)).await.unwrap();
    queue
}

async fn first_byte(queue: &Queue) -> u8 {
    queue.read(0, 1).await.unwrap().into_contiguous()[0]
}

fn reassign(cluster: &Cluster, owner: usize) {
    for segment in cluster.mock.state().segments.values_mut() {
        (segment.owner, segment.epoch) = (owner, segment.epoch + 1);
    }
}

/// Every extent of the volume.
async fn walk(queue: &Queue, base: Option<&Volume>) -> Vec<Extent> {
    let (mut all, mut at, size) = (Vec::new(), 0, queue.volume().size_bytes());
    while at < size {
        let extents = match base {
            Some(base) => queue.differences(base, at, size - at).await,
            None => queue.extents(at, size - at).await,
        };
        for extent in extents.unwrap() {
            assert!(extent.offset_bytes == at && extent.length_bytes > 0);
            at = extent.end_bytes();
            all.push(extent);
        }
    }
    assert_eq!(at, size);
    all
}

/// Submits overlapping changes in bursts, with faults, and does the same to `model`.
async fn random_changes(cluster: &Cluster, queue: &Queue, model: &mut [u8], seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..12 {
        cluster.mock.state().faults.extend([
            (Op::Write, Fault::Delay(ms(rng.u64(..900)))),
            (Op::Write, Fault::Refuse(Code::Busy)),
            (Op::Write, Fault::LoseReply),
            (Op::Zero, Fault::LoseReply),
        ]);
        let centre = rng.usize(..model.len());
        for _ in 0..20 {
            let start = centre.saturating_sub(rng.usize(..1 << 20));
            let longest = [600, 9000, 9000, 9000, 70_000, 3 << 20][rng.usize(..6)];
            let length = rng.usize(..longest).min(model.len() - start);
            let value = if rng.u8(..3) == 0 { 0 } else { rng.u8(1..) };
            model[start..start + length].fill(value);
            match value {
                0 if rng.bool() => drop(queue.zero(start as u64, length as u64)),
                0 => drop(queue.trim(start as u64, length as u64)),
                _ => drop(queue.write(start as u64, bytes(value, length))),
            }
        }
        sleep(ms(rng.u64(..3))).await;
        reassign(cluster, rng.usize(..2));
        queue.drain().await;
    }
    cluster.mock.state().faults.clear();
}

/// Brings `image` up to date from `queue`.
async fn apply(queue: &Queue, base: Option<&Volume>, image: &mut [u8]) {
    for Extent { offset_bytes, length_bytes, content } in walk(queue, base).await {
        let range = &mut image[offset_bytes.try_into().unwrap()..]
            [..usize::try_from(length_bytes).unwrap()];
        match content {
            Content::Unchanged => {}
            Content::Zeros => range.fill(0),
            Content::Data => range.copy_from_slice(
                &queue.read(offset_bytes, length_bytes).await.unwrap().into_contiguous(),
            ),
        }
    }
}

#[test]
fn dropped_overlapping_changes_match_a_model_through_faults_and_snapshots() {
    run(async |cluster| {
        let (client, fabric) = (cluster.client("b"), &cluster.fabrics[1]);
        let queue = attach(&cluster, "a").await;
        let mut model = vec![0; 64 << 20];
        client.create_snapshot(fabric, "disk", "empty", None).await.unwrap();
        random_changes(&cluster, &queue, &mut model, 1).await;
        assert!(
            queue.read(3, 64 * MIB - 5).await.unwrap().into_contiguous()[..]
                == model[3..(64 << 20) - 2]
        );

        client.create_snapshot(fabric, "disk", "one", Some(7)).await.unwrap();
        let one = client.open("disk@one").await.unwrap();
        assert_eq!(one.snapshot().unwrap().fingerprint, 7);
        let mut image = vec![9; 64 << 20];
        apply(&one.queue(fabric), None, &mut image).await;
        assert!(image == model);

        random_changes(&cluster, &queue, &mut model, 2).await;
        apply(&queue, Some(&one), &mut image).await;
        assert!(image == model);
        apply(&one.queue(fabric), None, &mut image).await;
        apply(&client.open("disk@empty").await.unwrap().queue(fabric), Some(&one), &mut image)
            .await;
        assert!(image.iter().all(|&byte| byte == 0));
        assert_eq!(one.queue(fabric).write(0, bytes(1, 1)).await, Err(Error::ReadOnly));
    });
}

#[test]
fn maps_that_are_cut_short_still_add_up() {
    run(async |cluster| {
        let queue = attach(&cluster, "a").await;
        let offsets: Vec<_> = (0..200).map(|nth| nth * 12 * 4096).collect();
        for &offset in &offsets {
            queue.write(offset + 5, bytes(1, 1)).await.unwrap();
        }
        let data = walk(&queue, None).await.into_iter().filter(|e| e.content == Content::Data);
        assert!(
            data.map(|e| (e.offset_bytes, e.length_bytes)).eq(offsets.iter().map(|&o| (o, 4096)))
        );
    });
}

#[test]
fn unwritten_segments_cost_the_holder_no_call() {
    run(async |cluster| {
        let reader = cluster.client("b").open("disk").await.unwrap().queue(&cluster.fabrics[1]);
        let queue = attach(&cluster, "a").await;
        queue.zero(0, 64 * MIB).await.unwrap();
        assert_eq!(first_byte(&queue).await, 0);
        assert!(cluster.mock.state().locates.is_empty() && cluster.mock.state().served.is_empty());
        assert_eq!(first_byte(&reader).await, 0);
        queue.write(0, bytes(1, 1)).await.unwrap();
        assert_eq!(first_byte(&reader).await, 1);
        assert_eq!(reader.write(0, bytes(1, 1)).await, Err(Error::NotAttached));
        queue.trim(0, 64 * MIB).await.unwrap();
        assert_eq!(cluster.mock.state().served, [Op::Write, Op::Read, Op::Zero]);
    });
}

#[test]
fn a_new_queue_reuses_no_serial() {
    run(async |cluster| {
        let volume = written(&cluster).await.volume().clone();
        volume.queue(&cluster.fabrics[1]).write(0, bytes(2, 1)).await.unwrap();
        assert_eq!(first_byte(&volume.queue(&cluster.fabrics[0])).await, 2);
    });
}

#[test]
fn a_damaged_reply_is_read_again_and_lost_data_is_an_error() {
    run(async |cluster| {
        let queue = written(&cluster).await;
        cluster.mock.state().faults.push((Op::Read, Fault::FlipBit));
        assert_eq!(first_byte(&queue).await, 1);
        cluster.mock.state().faults.push((Op::Read, Fault::Refuse(Code::Lost)));
        assert_eq!(queue.read(0, 1).await.err(), Some(Error::Lost));
    });
}

#[test]
fn on_a_full_cluster_a_trim_frees_whole_blocks() {
    run(async |cluster| {
        let queue = attach(&cluster, "a").await;
        queue.write(0, bytes(1, 3 * 4096)).await.unwrap();
        cluster
            .mock
            .state()
            .faults
            .extend([(); 2].map(|()| (Op::Zero, Fault::Refuse(Code::NoSpace))));
        assert_eq!(queue.zero(1, 9000).await, Err(Error::NoSpace));
        queue.trim(1, 9000).await.unwrap();
        let data = queue.read(0, 3 * 4096).await.unwrap().into_contiguous();
        assert!(data[..] == [[1; 4096], [0; 4096], [1; 4096]].concat());
    });
}

#[test]
fn a_dead_owner_is_reported_at_a_bounded_rate_and_left_promptly() {
    run(async |cluster| {
        let queue = written(&cluster).await;
        reassign(&cluster, 2);
        let other = queue.volume().queue(&cluster.fabrics[1]);
        let writes: Vec<_> =
            (0..40).map(|n| [&queue, &other][n % 2].write(n as u64, bytes(2, 1))).collect();
        sleep(ms(1000)).await;
        reassign(&cluster, 1);
        let moved = now();
        for write in writes {
            write.await.unwrap();
        }
        assert!(moved.elapsed() < ms(200));
        let locates = &cluster.mock.state().locates;
        let reports = locates.iter().filter(|locate| locate.unreachable == "server-2").count();
        assert!(reports >= 6 && locates.len() <= 14, "{locates:?}");
    });
}

#[test]
fn a_silent_owner_is_left_once_the_segment_moves() {
    run(async |cluster| {
        let queue = written(&cluster).await;
        cluster.mock.state().faults.push((Op::Write, Fault::Delay(ms(60_000))));
        let write = queue.write(0, bytes(2, 1));
        sleep(ms(2000)).await;
        reassign(&cluster, 1);
        let moved = now();
        write.await.unwrap();
        assert!(moved.elapsed() < ms(300));
        assert!(cluster.mock.state().locates.iter().all(|locate| locate.unreachable.is_empty()));
    });
}

#[test]
fn io_does_not_wait_for_the_masters() {
    run(async |cluster| {
        let queue = written(&cluster).await;
        cluster.mock.state().masters_away = true;
        reassign(&cluster, 0);
        cluster.mock.state().faults.push((Op::Write, Fault::Refuse(Code::Busy)));
        let began = now();
        queue.write(0, bytes(2, 1)).await.unwrap();
        assert!(began.elapsed() < ms(100));
        let first_in_segment = queue.write(2 * MIB, bytes(2, 1));
        sleep(ms(60_000)).await;
        cluster.mock.state().masters_away = false;
        first_in_segment.await.unwrap();
    });
}

#[test]
fn there_is_one_writer() {
    run(async |cluster| {
        let (queue, fabric) = (written(&cluster).await, &cluster.fabrics[1]);
        let client = cluster.client("b");
        let rival = client.open("disk").await.unwrap();
        assert_eq!(rival.attach(fabric).await, Err(Error::InUse("attached by a".into())));
        cluster.mock.state().faults.push((Op::Announce, Fault::Refuse(Code::Busy)));
        client.force_detach(fabric, "disk").await.unwrap();
        assert_eq!(queue.write(0, bytes(2, 1)).await, Err(Error::Detached));
        assert_eq!(queue.read(9 * MIB, 1).await.err(), Some(Error::Detached));
        rival.attach(fabric).await.unwrap();
        queue.volume().detach().await.unwrap();
        assert_eq!(cluster.mock.state().volume.holder, "b");
        rival.detach().await.unwrap();
        assert_eq!(cluster.mock.state().volume.holder, "");
    });
}

#[test]
fn growth_and_deletion_are_noticed() {
    run(async |cluster| {
        let queue = written(&cluster).await;
        spawn(cluster.client("a").heartbeat());
        for offset in [64 * MIB, u64::MAX] {
            assert!(matches!(
                queue.write(offset, bytes(1, 1)).await,
                Err(Error::OutOfRange { .. })
            ));
        }
        cluster.mock.state().volume.size_bytes *= 2;
        queue.write(100 * MIB, bytes(1, 1)).await.unwrap();
        cluster.mock.state().volume.id += 1;
        assert_eq!(queue.read(0, 1).await.err(), Some(Error::Deleted));
    });
}

#[test]
fn a_snapshot_unfreezes_only_after_every_freeze_and_is_tried_again() {
    run(async |cluster| {
        let (client, fabric) = (cluster.client("b"), &cluster.fabrics[1]);
        attach(&cluster, "a").await.write(2 * MIB - 1, bytes(1, 2)).await.unwrap();
        cluster.mock.state().served.clear();
        cluster.mock.state().faults.push((Op::Freeze, Fault::Delay(ms(50))));
        assert_eq!(client.create_snapshot(fabric, "disk", "a", None).await.unwrap().0, 1);
        let steps = [Op::Prepare, Op::Freeze, Op::Unfreeze].map(|op| [op; 2]);
        assert_eq!(cluster.mock.state().served, steps.concat());

        cluster.mock.state().faults.extend([
            (Op::Freeze, Fault::Refuse(Code::NotOwner)),
            (Op::Unfreeze, Fault::Delay(ms(1))),
            (Op::Unfreeze, Fault::Delay(ms(1))),
            (Op::Unfreeze, Fault::Refuse(Code::Aborted)),
        ]);
        assert_eq!(client.create_snapshot(fabric, "disk", "b", None).await.unwrap().0, 4);

        reassign(&cluster, 2);
        let result = client.create_snapshot(fabric, "disk", "c", None).await;
        assert!(matches!(result, Err(Error::SnapshotAbandoned(_))));
        assert_eq!(client.list().await.unwrap(), ["disk", "disk@a", "disk@b"]);
    });
}

#[test]
fn an_attachment_whose_replies_were_all_lost_is_given_up() {
    run(async |cluster| {
        cluster.mock.state().attach_replies_lost = true;
        let volume = cluster.client("a").open("disk").await.unwrap();
        assert!(volume.attach(&cluster.fabrics[0]).await.unwrap_err().is_transient());
        assert_eq!(cluster.mock.state().volume.holder, "a");
        volume.detach().await.unwrap();
        assert_eq!(cluster.mock.state().volume.holder, "");
    });
}

#[test]
fn limits_bind_all_queues_together_and_follow_the_masters() {
    run(async |cluster| {
        let client = cluster.client("a");
        let volume = client.open("disk").await.unwrap();
        volume.attach(&cluster.fabrics[0]).await.unwrap();
        spawn(client.heartbeat());
        let limit = async |iops, bytes_per_second, burst_ms| {
            cluster.mock.state().volume.limits = Some(Limits { iops, bytes_per_second, burst_ms });
            sleep(ms(1100)).await;
        };
        let queues = cluster.fabrics.each_ref().map(|fabric| volume.queue(fabric));
        let time_ms = async |count: u64, length: u64| {
            let began = now();
            let data = bytes(1, length.try_into().unwrap());
            let writes: Vec<_> =
                (0..count / 2).map(|nth| queues[0].write(nth * length, data.clone())).collect();
            for _ in 0..count / 2 {
                queues[1].read(0, length).await.unwrap();
            }
            for write in writes {
                write.await.unwrap();
            }
            began.elapsed().as_millis()
        };
        limit(100, 0, 10).await;
        assert!((1950..2050).contains(&time_ms(200, 4096).await));
        limit(100, MIB, 10).await;
        assert!((1850..2050).contains(&time_ms(32, 64 << 10).await));
        // The token bucket is full, with a second's worth of requests.
        limit(100, 0, 1000).await;
        assert!((950..1050).contains(&time_ms(200, 4096).await));

        limit(1, 0, 10).await;
        let (took_ms, ()) = join(time_ms(200, 4096), limit(0, 0, 10)).await;
        assert!(took_ms < 2000, "lifting a limit frees those who wait");
    });
}
