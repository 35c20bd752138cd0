//! The rows of the mount's decision tables.

use cairn_protocol::crc32c;
use cairn_reactor::disk::OpenError;

use super::*;
use crate::superblock::{COPIES_AT, DiskLayout};

/// The message of a mount that fails and writes nothing.
fn refusal(host: &Host, disk: &SimDisk, is_fault: bool) -> String {
    let everything = || disk.peek(0, disk.size_bytes().try_into().unwrap());
    let before = everything();
    let error = host.block_on(async { mount().await.map(drop) }).unwrap_err();
    assert!(before == everything());
    assert_eq!(error.is_fault(), is_fault, "{error}");
    error.to_string()
}

/// A disk in generation 1: a table in page 0, then a creation, an append and a fence.
fn used_disk() -> (Sim, Host, SimDisk, DiskLayout) {
    let (sim, host, disk) = world(1);
    let layout = host.block_on(async {
        let fs = mount().await.unwrap();
        create(&fs, CHUNK).await.unwrap();
        append(&fs, CHUNK, 0, 8192).await.unwrap();
        fs.fence(CHUNK, Epoch(9)).await.unwrap();
        *fs.shared.layout()
    });
    (sim, host, disk, layout)
}

#[test]
fn other_peoples_data_is_named_and_left_alone() {
    for (at, bytes, name) in [
        (1080, &b"\x53\xef"[..], "ext4"),
        (0, b"LUKS\xba\xbe", "LUKS"),
        (512, b"LABELONE", "LVM"),
        (512, b"EFI PART", "GPT"),
        (900_000, b"x", "unknown data"),
        ((4 << 20) - 1, b"x", "unknown data"),
    ] {
        let (_sim, host, disk) = world(1);
        disk.poke(at, bytes);
        let message = refusal(&host, &disk, false);
        assert!(message.contains(name) && !message.contains("format"), "{message}");
    }
}

#[test]
fn a_file_system_made_over_our_disk_is_left_alone() {
    let (_sim, host, disk, _) = used_disk();
    disk.poke(0, b"XFSB");
    assert!(refusal(&host, &disk, false).contains("XFS"));
}

#[test]
fn another_cluster_or_version_is_refused() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        drop(Ussfs::mount(Path::new(PATH), ClusterId(8), OPTIONS).await.unwrap())
    });
    assert!(refusal(&host, &disk, false).contains("cluster 0000000000000008"));
    disk.poke(8, &[3]);
    disk.poke(508, &crc32c(&disk.peek(0, 508)).to_le_bytes());
    assert!(refusal(&host, &disk, false).contains("version 3"));
}

#[test]
fn a_revision_raises_the_version_and_survives_compaction() {
    let (_sim, host, disk) = world(1);
    let versions = || [8, 8 + (128 << 10)].map(|at| disk.peek(at, 1)[0]);
    let mount = async || Ussfs::mount(Path::new(PATH), ClusterId(8), OPTIONS).await.unwrap();
    host.block_on(async {
        let fs = mount().await;
        assert_eq!(versions(), [1, 1]);
        fs.set_revision(7).await.unwrap();
        fs.set_revision(6).await.unwrap();
        fs.refresh_metadata().await.unwrap();
        assert!(!fs.status().has_changed());
        fs.create(ChunkId(1), Epoch(1), 4096, 4096).await.unwrap();
        assert!(fs.status().has_changed());
    });
    let revision = host.block_on(async { mount().await.status().revision() });
    assert_eq!((revision, versions()), (7, [2, 2]));
}

#[test]
fn a_missing_small_or_busy_disk_is_refused() {
    let sim = Sim::new(1);
    let host = sim.host("a");
    let missing = host.block_on(async { mount().await.map(drop) });
    assert!(matches!(missing, Err(MountError::Open(OpenError::NotFound(_)))));
    let disk = host.add_disk(PATH, DiskConfig::new(2 << 20));
    assert!(refusal(&host, &disk, false).contains("too small"));
    let (_sim, host, _) = world(1);
    host.block_on(async {
        let _fs = mount().await.unwrap();
        assert!(matches!(mount().await, Err(MountError::Open(OpenError::InUse(_)))));
    });
}

#[test]
fn a_disk_that_has_shrunk_is_left_alone() {
    let (_sim, host, disk, _) = used_disk();
    disk.resize(3 << 20);
    assert!(refusal(&host, &disk, true).contains("has shrunk to 3145728 bytes"));
}

#[test]
fn one_superblock_is_enough_and_repairs_the_other() {
    let (_sim, host, disk, _) = used_disk();
    for at in COPIES_AT {
        disk.corrupt(at as u64, 4096);
        let info = host.block_on(async { mount().await.unwrap().info(CHUNK) });
        assert_eq!(info.unwrap().epoch, Epoch(9));
    }
    COPIES_AT.into_iter().for_each(|at| disk.corrupt(at as u64, 4096));
    assert!(refusal(&host, &disk, true).contains("neither superblock"));
}

#[test]
fn a_committed_page_that_is_lost_twice_fails_the_mount() {
    for index in 0..3 {
        let (_sim, host, disk, layout) = used_disk();
        layout.page_at(1, index).into_iter().for_each(|at| disk.corrupt(at, 512));
        assert!(refusal(&host, &disk, true).contains("damaged metadata"));
    }
}

#[test]
fn a_lost_table_does_not_bring_back_the_one_before() {
    let (_sim, host, disk, layout) = used_disk();
    host.block_on(async { mount().await.unwrap().fence(CHUNK, Epoch(10)).await.unwrap() });
    layout.page_at(0, 0).into_iter().for_each(|at| disk.corrupt(at, 512));
    assert!(refusal(&host, &disk, true).contains("no table"));
}
