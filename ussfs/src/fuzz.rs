//! The bodies of the fuzz targets for a disk's metadata and its write-ahead area.

use std::path::Path;

use cairn_protocol::{ChunkId, ClusterId, DiskId, Epoch, crc32c};
use cairn_reactor::Buf;
use cairn_reactor::sim::{DiskConfig, Sim};

use crate::chunk::Chunk;
use crate::extents::Run;
use crate::journal::Journal;
use crate::page::PAGE_HEADER_BYTES;
use crate::record::ChunkTable;
use crate::superblock::{COPIES_AT, DiskLayout, RESERVED_BYTES, Superblock};
use crate::write_ahead::format::{self, Entry, RecordId};
use crate::write_ahead::ring::AREA;
use crate::{ChunkInfo, ChunkState, Options, Ussfs};

const CLUSTER: ClusterId = ClusterId(1);
const DISK_BYTES: u64 = 4 << 20;
const PAGE_BYTES: usize = 4096;

fn sample_layout() -> DiskLayout {
    DiskLayout::plan(DISK_BYTES, 4096, 64 << 10).expect("the disk is large enough")
}

/// The input is a superblock and then the first page of a table, which are given their checksums.
/// Returns whether the disk mounts, and panics if it then does not mount again.
pub fn ussfs_metadata(input: &[u8]) -> bool {
    let (superblock, page) = input.split_at(input.len().min(size_of::<Superblock>()));
    let [mut superblock, mut page] = [superblock, page].map(<[u8]>::to_vec);
    superblock.resize(508, 0);
    superblock.extend(crc32c(&superblock).to_le_bytes());
    page.resize(PAGE_BYTES, 0);
    let records_bytes = u32::from_le_bytes(*page[12..].first_chunk().expect("it is long")) as usize;
    let crc = crc32c(&page[4..PAGE_BYTES.min(PAGE_HEADER_BYTES + records_bytes)]);
    page[..4].copy_from_slice(&crc.to_le_bytes());

    let (sim, path) = (Sim::new(1), Path::new("/disk"));
    let host = sim.host("host");
    let disk = host.add_disk(path, DiskConfig::new(DISK_BYTES));
    COPIES_AT.iter().for_each(|&at| disk.poke(at as u64, &superblock));
    // The first of these is where area 0 lies in any layout.
    for at in [RESERVED_BYTES as u64, sample_layout().page_at(1, 0)[0]] {
        disk.poke(at, &page);
    }
    let mount = || {
        let process = host.start("mount", 1);
        let mounting = async {
            Ussfs::mount(path, CLUSTER, Options::default()).await.map(|it| it.chunk_count())
        };
        let chunks = process.block_on(mounting).ok();
        process.kill();
        sim.run_for(std::time::Duration::from_millis(100));
        chunks
    };
    mount().inspect(|&chunks| assert_eq!(mount(), Some(chunks))).is_some()
}

pub fn ussfs_metadata_seeds() -> Vec<Vec<u8>> {
    let mut superblock = Superblock::new(CLUSTER, DiskId(2), sample_layout());
    superblock.ready = 1;
    let mut table = ChunkTable::default();
    for (nth, state) in (1..).zip([ChunkState::Open, ChunkState::Partial, ChunkState::Sealed]) {
        let empty = ChunkInfo::new(state, Epoch(3), 1 << 20, 4096);
        let mut chunk = Chunk::new(ChunkInfo { length_bytes: 8192, exact: true, ..empty });
        [0, 3].iter().for_each(|gap| chunk.push(Run { start: 8 * nth + gap, count: 2 }));
        table.chunks.insert(ChunkId(nth.into()), chunk);
    }
    let page = Sim::new(1).block_on(async { Journal::blank(&superblock).compact(&table).pages });
    vec![[&superblock.encode()[..size_of::<Superblock>()], &page[0].1[..280]].concat()]
}

/// The input is a directory, which is given its nonce and its checksum, and is put where the record
/// of a packed chunk's first append was. Returns whether the disk mounts.
pub fn ussfs_write_ahead(input: &[u8]) -> bool {
    let (sim, path) = (Sim::new(1), Path::new("/disk"));
    let host = sim.host("host");
    let disk = host.add_disk(path, DiskConfig::new(2 * DISK_BYTES));
    let mount = || Ussfs::mount(path, CLUSTER, Options::default());
    let (at, nonce) = host.block_on(async {
        let fs = mount().await.expect("it is blank");
        fs.add_write_ahead_area(256 << 10).await.expect("it is empty");
        fs.create_packed(ChunkId(1), Epoch(1), 1 << 20, 512).await.expect("it has an area");
        let append = fs.append(ChunkId(1), Epoch(1), 0, &Buf::copy_from(&[1; 512]));
        fs.durable(append.expect("it is valid")).await.expect("the disk works");
        let (layout, state) = (fs.shared.layout(), fs.shared.state.borrow());
        let area = &state.table.chunks[&AREA];
        (layout.data_start_bytes + layout.extents_bytes(area.runs[0].start), area.info.epoch.0)
    });
    host.power_cut();
    let mut record = input.to_vec();
    record.resize(2 * PAGE_BYTES, 0);
    record[16..24].copy_from_slice(&nonce.to_le_bytes());
    let entries = u32::from_le_bytes(*record[12..].first_chunk().expect("it is long")) as usize;
    let crc = crc32c(&record[4..record.len().min(48 + 32 * entries)]);
    record[..4].copy_from_slice(&crc.to_le_bytes());
    disk.poke(at, &record);
    host.block_on(mount()).is_ok()
}

pub fn ussfs_write_ahead_seeds() -> Vec<Vec<u8>> {
    let id = RecordId { nonce: 0, position: 0, oldest: 0, attempt: 1 };
    let data = Buf::copy_from(&[0; 512]);
    let contents = [0, 512].map(|at| (Entry::new(ChunkId(1), at, &data, at == 0), data.clone()));
    vec![format::encode(id, &contents, 4096)[..112].to_vec()]
}

#[cfg(test)]
#[path = "../../fuzz/mangle.rs"]
mod mangle;

#[test]
fn mangled_metadata_is_refused_or_mounts_for_good() {
    mangle::exercise(&ussfs_metadata_seeds(), 600, ussfs_metadata);
}

#[test]
fn a_mangled_write_ahead_record_is_refused_or_replayed() {
    mangle::exercise(&ussfs_write_ahead_seeds(), 300, ussfs_write_ahead);
}
