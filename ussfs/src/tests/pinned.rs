//! The superblock and the metadata pages, as releases wrote them.

#[path = "../../../tests/fixtures/pins.rs"]
mod pins;

use cairn_protocol::DiskId;
use cairn_reactor::disk::Disk;
use zerocopy::IntoBytes;

use self::pins::{ADVICE, pinned};
use super::*;
use crate::chunk::Chunk;
use crate::extents::Run;
use crate::journal::Journal;
use crate::record::{ChunkTable, Records};
use crate::superblock::{COPIES_AT, Decoded, DiskLayout, Superblock};
use crate::write_ahead::format::{self, Entry, RecordId};
use crate::write_ahead::ring::AREA;
use crate::{ChunkInfo, ChunkState};

const LAYOUT: DiskLayout = DiskLayout {
    page_bytes: 4096,
    extent_bytes: 16 << 10,
    extents: 200,
    max_chunks: 1024,
    area_pages: 31,
    journal_pages: 16,
    data_start_bytes: 512 << 10,
};
const IDS: [ChunkId; 4] =
    [ChunkId(0x1_0000_0a01), ChunkId(0x1_0000_0a02), ChunkId(0x1_0000_0a03), ChunkId(0xa04)];

fn superblock() -> Superblock {
    let (cluster, disk) = (ClusterId(0x1112_1314_1516_1718), DiskId(0x2122_2324_2526_2728));
    let mut superblock = Superblock::new(cluster, disk, LAYOUT);
    superblock.ready = 1;
    superblock
}

fn info(state: ChunkState, exact: bool, damaged: bool, extents: u32) -> ChunkInfo {
    ChunkInfo {
        state,
        epoch: Epoch(0x3132_3334_3536_3738),
        capacity_bytes: 0x0041_0000,
        alignment_bytes: 8192,
        length_bytes: 0x6000,
        exact,
        damaged,
        packed: false,
        may_lack_appends: false,
        lost_blocks: 5,
        allocated_bytes: extents * LAYOUT.extent_bytes,
        instance: 0,
    }
}

/// Every kind of record, every state and every flag.
fn records() -> Records {
    let run = |start, count| Run { start, count };
    let mut records = Records::default();
    records.put(IDS[0], &info(ChunkState::Open, false, false, 5), 0, &[run(7, 2), run(20, 3)]);
    records.put(IDS[0], &info(ChunkState::Open, true, false, 8), 4, &[run(30, 4)]);
    records.put(IDS[1], &info(ChunkState::Partial, false, true, 0), 0, &[]);
    records.put(IDS[2], &info(ChunkState::Sealed, true, true, 6), 0, &[run(40, 6)]);
    records.delete(IDS[3]);
    records.scrub_cursor(IDS[1]);
    records
}

fn table_before_records() -> ChunkTable {
    let chunk = Chunk::new(info(ChunkState::Sealed, true, false, 0));
    ChunkTable { chunks: [(IDS[3], chunk)].into(), scrub_cursor: IDS[3], revision: 0 }
}

#[track_caller]
fn assert_records_applied(table: &ChunkTable) {
    let runs = |chunk: &Chunk| chunk.runs.iter().map(|run| (run.start, run.count)).collect();
    let found: Vec<_> = table.chunks.iter().map(|(&id, it)| (id, it.info, runs(it))).collect();
    let expected = [
        (IDS[0], info(ChunkState::Open, true, false, 8), vec![(7, 2), (20, 2), (30, 4)]),
        (IDS[1], info(ChunkState::Partial, false, true, 0), vec![]),
        (IDS[2], info(ChunkState::Sealed, true, true, 6), vec![(40, 6)]),
    ];
    assert_eq!((&found[..], table.scrub_cursor), (&expected[..], IDS[1]), "{ADVICE}");
}

#[test]
fn the_superblock() {
    let bytes = pinned("ussfs.v1.superblock", &superblock().encode());
    assert_eq!(Superblock::decode(&bytes), Decoded::Intact(superblock()), "{ADVICE}");
    pinned("ussfs.v1.superblock-offsets", COPIES_AT.map(|at| at as u64).as_bytes());
}

#[test]
fn a_revision_and_its_superblock() {
    let mut raised = superblock();
    raised.version = 2;
    let bytes = pinned("ussfs.v2.superblock", &raised.encode());
    assert_eq!(Superblock::decode(&bytes), Decoded::Intact(raised), "{ADVICE}");

    let written =
        ChunkTable { scrub_cursor: IDS[1], revision: 0x4142_4344_4546, ..ChunkTable::default() };
    let bytes = pinned("ussfs.v2.revision", &written.to_records().pack(4096).concat());
    let mut table = ChunkTable::default();
    table.replay(&bytes, LAYOUT.extents, LAYOUT.extent_bytes).expect(ADVICE);
    assert_eq!((table.revision, table.scrub_cursor), (written.revision, IDS[1]), "{ADVICE}");
}

#[test]
fn the_write_ahead_area() {
    let id =
        RecordId { nonce: 0x5152_5354_5556_5758, position: 0x9000, oldest: 0x3000, attempt: 7 };
    let entry = |offset_bytes, byte, is_copy| {
        let data = Buf::copy_from(&[byte; 512]);
        (Entry::new(IDS[0], offset_bytes, &data, is_copy), data)
    };
    let contents = [entry(0x1000, 0x61, true), entry(0x1200, 0x62, false)];
    let record = format::encode(id, &contents, 4096);
    assert!(record.len() == 8192 && record[..512] == record[8192 - 512..], "{ADVICE}");
    pinned("ussfs.v2.write-ahead-directory", &record[..512]);
    let directory = format::decode(&record, id.nonce, 4096).expect(ADVICE).expect(ADVICE);
    let expected = contents.iter().map(|(entry, data)| (*entry, &data[..]));
    assert!(directory.id == id && directory.contents(&record).eq(expected), "{ADVICE}");
    assert_eq!([record[511], record[512], record[1535], record[1536]], [0, 0x61, 0x62, 0]);

    let (open, mut records) = (info(ChunkState::Open, false, false, 0), Records::default());
    let infos =
        [ChunkInfo { may_lack_appends: true, ..open }, ChunkInfo { packed: true, ..open }, open];
    for (id, info) in [IDS[0], IDS[1], AREA].into_iter().zip(&infos) {
        records.put(id, info, 0, &[]);
    }
    let bytes = pinned("ussfs.v2.packed-records", &records.pack(4096).concat());
    let mut table = ChunkTable::default();
    table.replay(&bytes, LAYOUT.extents, LAYOUT.extent_bytes).expect(ADVICE);
    assert!(table.chunks.values().map(|chunk| chunk.info).eq(infos), "{ADVICE}");
}

#[test]
fn each_record() {
    let bytes = pinned("ussfs.v1.records", &records().pack(4096).concat());
    let mut table = table_before_records();
    table.replay(&bytes, LAYOUT.extents, LAYOUT.extent_bytes).expect(ADVICE);
    assert_records_applied(&table);
}

#[test]
fn a_table_and_its_journal() {
    let (_sim, host, disk) = world(1);
    let (table, journal) = host.block_on(async {
        let mut journal = Journal::blank(&superblock());
        let table = journal.compact(&table_before_records()).pages;
        // Two pages in one batch, so that a page's index and its batch's start differ.
        let mut padding = Records::default();
        (0..110).for_each(|_| padding.delete(ChunkId::NONE));
        let earlier = journal.append(&padding).unwrap().pages;
        (table, [earlier, journal.append(&records()).unwrap().pages].concat())
    });
    let writes = [table, journal].concat();
    let offsets: Vec<u64> = writes.iter().map(|&(at, _)| at).collect();
    pinned("ussfs.v1.page-offsets", offsets.as_bytes());

    let mut pages = Vec::new();
    for (at, bytes) in &writes {
        for (at, page) in (*at..).step_by(4096).zip(bytes.chunks(4096)) {
            pages.push((at, with_fixed_nonce(page)));
        }
    }
    // Each write is followed by its second copy.
    pinned("ussfs.v1.table-page", &pages[0].1);
    pinned("ussfs.v1.second-page-of-batch", &pages[3].1);
    pinned("ussfs.v1.journal-page", &pages[6].1);

    pages.iter().for_each(|(at, page)| disk.poke(*at, page));
    let (_, table) = host.block_on(async {
        let disk = Disk::open(PATH).unwrap();
        Journal::load(&disk, &superblock()).await.expect(ADVICE)
    });
    assert_records_applied(&table);
}

/// The nonce is random, and the checksum covers it.
fn with_fixed_nonce(page: &[u8]) -> Vec<u8> {
    let mut page = page.to_vec();
    let end = 56 + u32::from_le_bytes(page[12..16].try_into().unwrap()) as usize;
    let checksum = |page: &[u8]| cairn_protocol::crc32c(page.get(4..end).expect(ADVICE));
    assert_eq!(page[..4], checksum(&page).to_le_bytes(), "{ADVICE}");
    page[32..40].copy_from_slice(b"anynonce");
    let crc = checksum(&page);
    page[..4].copy_from_slice(&crc.to_le_bytes());
    page
}
