//! A disk that has become larger.

use std::time::Duration;

use cairn_reactor::timeout;

use super::*;

/// Fills a disk of 4 MiB to its last extent, with chunks of several runs. Returns them.
fn fill(host: &Host) -> Vec<(ChunkId, u32)> {
    host.block_on(async {
        let fs = mount().await.unwrap();
        let mut chunks: Vec<_> = (1..=10).map(|id| (ChunkId(id), 0)).collect();
        for &(chunk, _) in &chunks {
            create(&fs, chunk).await.unwrap();
        }
        for nth in (0..chunks.len()).cycle() {
            let (chunk, length_bytes) = &mut chunks[nth];
            if append(&fs, *chunk, *length_bytes, 16_384).await == Err(Error::NoSpace) {
                break;
            }
            *length_bytes += 16_384;
        }
        chunks
    })
}

/// Mounts the disk, checks the chunks, and returns its capacity.
fn verify(host: &Host, chunks: &[(ChunkId, u32)]) -> u64 {
    host.block_on(async {
        let fs = mount().await.unwrap();
        for &(chunk, length_bytes) in chunks {
            assert!(holds(&fs, chunk, length_bytes).await, "{chunk}");
        }
        fs.capacity_bytes()
    })
}

#[test]
fn a_full_disk_keeps_its_chunks_and_its_version_as_it_grows() {
    // At the last size, the metadata is larger than the whole disk was before.
    for sizes in [&[5 << 20, 64 << 20, 1 << 30][..], &[16 << 30]] {
        let (_sim, host, disk) = world(1);
        let mut chunks = fill(&host);
        for (&size_bytes, id) in sizes.iter().zip(100..) {
            disk.resize(size_bytes);
            assert!(verify(&host, &chunks) > size_bytes / 10 * 8);
            host.block_on(async {
                let fs = mount().await.unwrap();
                create(&fs, ChunkId(id)).await.unwrap();
                append(&fs, ChunkId(id), 0, CAPACITY_BYTES).await.unwrap();
            });
            chunks.push((ChunkId(id), CAPACITY_BYTES));
        }
        verify(&host, &chunks);
        assert_eq!(disk.peek(8, 1), [1]);
    }
}

#[test]
fn a_power_cut_at_any_moment_of_a_growth_loses_nothing() {
    for seed in 0..150 {
        let (sim, host, disk) = world(seed);
        let (chunks, mut rng) = (fill(&host), fastrand::Rng::with_seed(seed));
        let size_bytes = rng.u64(5..200) << 20;
        disk.resize(size_bytes);
        for _ in 0..3 {
            host.start("mount", 1).spawn(async { mount().await.map(drop).unwrap() });
            sim.run_for(Duration::from_micros(rng.u64(..8000)));
            host.power_cut();
        }
        assert!(verify(&host, &chunks) > size_bytes / 10 * 8, "seed {seed}");
    }
}

#[test]
fn a_bad_sector_in_a_displaced_extent_only_postpones_the_growth() {
    let (_sim, host, disk) = world(1);
    let chunks = fill(&host);
    let first = host.block_on(async { mount().await.unwrap().shared.layout().data_start_bytes });
    disk.make_unreadable(first);
    disk.resize(1 << 30);
    assert!(verify(&host, &chunks[1..]) < 4 << 20);
    host.block_on(async {
        let fs = mount().await.unwrap();
        assert!(timeout(Duration::from_secs(10), fs.until_grown()).await.is_err());
        fs.delete(chunks[0].0).unwrap();
        fs.sync().await.unwrap();
    });
    assert!(verify(&host, &chunks[1..]) > 1000 << 20);
}

#[test]
fn a_mounted_disk_notices_a_new_size() {
    for (size_bytes, grows, is_retired) in
        [((4 << 20) + 4096, false, false), (8 << 20, true, false), (3 << 20, false, true)]
    {
        let (_sim, host, disk) = world(1);
        host.block_on(async {
            let fs = mount().await.unwrap();
            disk.resize(size_bytes);
            assert_eq!(timeout(Duration::from_secs(10), fs.until_grown()).await.is_ok(), grows);
            assert_eq!(fs.status().failure().is_some_and(|it| it.contains("shrunk")), is_retired);
        });
    }
}
