//! Guarantees that a disk back end must provide by itself when it bypasses the kernel.

use std::path::PathBuf;

use cairn_reactor::disk::{Disk, NvmeName, OpenError};
use cairn_reactor::{BufList, BufMut, sleep};

use crate::{Fixture, ms, noise};

on_both!(
    a_disk_takes_any_run_of_blocks_from_anywhere_in_memory,
    a_disk_finishes_requests_that_nobody_awaits,
);

/// A device of 16 MiB that is overwritten in place of a file. `scripts/test-spdk` sets it.
pub fn disk_from_env() -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os("CAIRN_TEST_DISK")?);
    let name = NvmeName::of(&path).unwrap();
    cairn_spdk::start(&cairn_spdk::Config::default(), name.as_slice()).unwrap();
    Some(path)
}

async fn a_disk_takes_any_run_of_blocks_from_anywhere_in_memory(fixture: Fixture) {
    const BYTES: usize = 3 << 20;
    let disk = Disk::open(&fixture.disk).unwrap();
    let (block, mut rng) = (disk.logical_block_bytes() as usize, fastrand::Rng::with_seed(1));
    let mut model = noise(1, BYTES).to_vec();
    disk.write_at(0, BufMut::copy_from(&model)).await.unwrap();
    for round in 0..12 {
        // With DMA memory used up, buffers come from the heap.
        let hog = std::iter::from_fn(|| BufMut::pinned(4096).filter(|_| round % 6 == 5));
        let hog: Vec<_> = hog.collect();
        let source = noise(round, BYTES / 2);
        let mut run_within = |bytes: usize| {
            let (start, len) = (rng.usize(..bytes / block), rng.usize(1..=BYTES / 6 / block));
            start * block..((start + len) * block).min(bytes)
        };
        let data: BufList = (0..3).map(|_| source.slice(run_within(source.len()))).collect();
        let at = run_within(BYTES / 2).start;
        model[at..][..data.len()].copy_from_slice(&data.clone().into_contiguous());
        let write = if round % 2 == 0 { Disk::write_at } else { Disk::write_durable_at };
        write(&disk, at as u64, data).await.unwrap();
        let ranges = [run_within(BYTES), run_within(BYTES), 0..BYTES];
        let reads = ranges.map(|range| (disk.read_at(range.start as u64, range.len()), range));
        for (read, range) in reads {
            assert!(read.await.unwrap()[..] == model[range], "in round {round}");
        }
        drop(hog);
    }
}

async fn a_disk_finishes_requests_that_nobody_awaits(fixture: Fixture) {
    let (disk, data) = (Disk::open(&fixture.disk).unwrap(), noise(7, 1 << 20));
    disk.write_at(0, BufMut::zeroed(data.len())).await.unwrap();
    drop(disk.write_at(0, data.clone()));
    drop(disk.read_at(4 << 20, data.len()));
    // The read's buffer must not be handed out again while the device may fill it.
    let bystander = noise(8, data.len());
    while disk.read_at(0, data.len()).await.unwrap() != data {}
    assert_eq!(bystander, noise(8, data.len()));
    let last = disk.write_durable_at(8 << 20, bystander.clone());
    drop(disk);
    last.await.unwrap();
    let disk = loop {
        match Disk::open(&fixture.disk) {
            Err(OpenError::InUse(_)) => sleep(ms(1)).await,
            opened => break opened.unwrap(),
        }
    };
    assert_eq!(disk.read_at(8 << 20, data.len()).await.unwrap(), bystander);
}
