//! A disk that is formatted ahead of its use, or read without being mounted.

use super::*;
use crate::superblock::COPIES_AT;
use crate::{DiskContents, OfflineDisk};

on_both!(a_formatted_disk_is_empty_and_goes_to_the_first_cluster);

async fn read() -> Option<DiskContents> {
    OfflineDisk::open(&fixture::path()).unwrap().read().await.unwrap()
}

async fn format(extent_bytes: u32) -> Result<(), MountError> {
    OfflineDisk::open(&fixture::path())?.format(extent_bytes).await
}

fn a_formatted_disk_is_empty_and_goes_to_the_first_cluster(fixture: &Fixture) {
    assert!(fixture.block_on(async { read().await.is_none() }));
    for _ in 0..2 {
        fixture.block_on(format(64 << 10)).unwrap();
        let id = fixture.block_on(async {
            let found = read().await.unwrap();
            assert_eq!((found.cluster, found.fs().list().len(), found.bad_copies), (None, 0, 0));
            found.fs().id()
        });
        fixture.block_on(async {
            let fs = mount().await.unwrap();
            assert_eq!((fs.id(), fs.extent_bytes()), (id, 64 << 10));
            create(&fs, CHUNK).await.unwrap();
            append(&fs, CHUNK, 0, 8192).await.unwrap();
            fs.seal(CHUNK, 8192).await.unwrap();
        });
        assert!(fixture.block_on(format(64 << 20)).is_err(), "it has no room for such extents");
        let path = fixture::path();
        let other =
            fixture.block_on(async { Ussfs::mount(&path, ClusterId(8), OPTIONS).await.err() });
        assert!(other.unwrap().to_string().contains("belongs to cluster"));
        fixture.block_on(async {
            let found = read().await.unwrap();
            assert_eq!(found.cluster, Some(CLUSTER));
            assert_eq!(found.fs().salvage(CHUNK, 0, 8192).await.unwrap(), contents(CHUNK, 0, 8192));
        });
    }
}

#[test]
fn a_disk_is_taken_once_either_superblock_says_so() {
    for at in COPIES_AT.map(|at| at as u64) {
        let (_sim, host, disk) = world(1);
        host.block_on(format(16 << 10)).unwrap();
        let free = disk.peek(at, 4096);
        host.block_on(async { drop(mount().await.unwrap()) });
        disk.poke(at, &free);
        host.block_on(async {
            assert!(Ussfs::mount(Path::new(PATH), ClusterId(8), OPTIONS).await.is_err());
            drop(mount().await.unwrap());
        });
        assert_ne!(disk.peek(at, 4096), free);
    }
}

#[test]
fn reading_counts_bad_copies_and_repairs_nothing() {
    let (_sim, host, disk) = world(1);
    let layout = host.block_on(async { *mount().await.unwrap().shared.layout() });
    disk.corrupt(0, 4096);
    disk.corrupt(layout.page_at(1, 0)[1], 4096);
    let before = disk.peek(0, 4 << 20);
    assert_eq!(host.block_on(async { read().await.unwrap().bad_copies }), 2);
    assert!(disk.peek(0, 4 << 20) == before);
}
