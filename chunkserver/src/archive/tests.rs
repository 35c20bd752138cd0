//! A disk's archive through power cuts and damage, and the layout of its records.

#[path = "../../../tests/fixtures/pins.rs"]
mod pins;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::pb::{self, archive_record};
use cairn_protocol::{ChunkId, ClusterId, DiskId};
use cairn_reactor::sim::{DiskConfig, Sim};
use cairn_ussfs::{Options, Ussfs};

use self::pins::{ADVICE, pinned};
use super::frame::{self, RecordAddress};
use super::log::ArchiveLog;

const CLUSTER: ClusterId = ClusterId(7);
const PATH: &str = "/dev/a";

fn mark(position: u64) -> Option<pb::HistoryMark> {
    Some(pb::HistoryMark { position, digest: !position })
}

fn record(content: archive_record::Content) -> pb::ArchiveRecord {
    pb::ArchiveRecord { content: Some(content), ..Default::default() }
}

fn snapshot(position: u64) -> pb::ArchiveRecord {
    let (mark, data) = (mark(position), vec![1; 6000]);
    let piece = archive_record::Piece { mark, total_bytes: 6000, offset_bytes: 0, data };
    record(archive_record::Content::Piece(piece))
}

fn command(position: u64) -> pb::ArchiveRecord {
    let frame = format!("command {position};").into_bytes();
    let commands = vec![archive_record::Command { position, frame }];
    let (after, last) = (mark(position - 1), mark(position));
    record(archive_record::Content::Commands(archive_record::Commands { after, last, commands }))
}

async fn mount() -> (Ussfs, ArchiveLog) {
    let options = Options { extent_bytes: 16 << 10, ..Options::default() };
    let fs = Ussfs::mount(PATH.as_ref(), CLUSTER, options).await.unwrap();
    let log = ArchiveLog::load(&fs, CLUSTER).await.unwrap();
    (fs, log)
}

#[test]
fn what_was_stored_survives_power_cuts_within_its_reserved_space() {
    for seed in 0..40 {
        let sim = Sim::new(seed);
        let (host, stored) = (sim.host("a"), Rc::new(Cell::new(0)));
        host.add_disk(PATH, DiskConfig::new(4 << 20));
        for round in 0..6 {
            let stored = stored.clone();
            host.start("chunkserver", 1).spawn(async move {
                let (fs, mut log) = mount().await;
                let head = log.summary().head.map_or(0, |head| head.position);
                assert!(head >= stored.get() && !log.is_damaged(), "seed {seed}");
                for position in head + 1.. {
                    if position == 1 || log.wants_snapshot(&fs) {
                        log.append(&fs, snapshot(position - 1)).await.unwrap();
                    }
                    log.append(&fs, command(position)).await.unwrap();
                    stored.set(position);
                    let taken = fs.list_reserved().into_iter().map(|it| it.1.allocated_bytes);
                    assert!(
                        u64::from(taken.sum::<u32>()) <= log.reserved_bytes(&fs),
                        "seed {seed}"
                    );
                    assert_eq!((fs.status().used_bytes(), fs.chunk_count()), (0, 0));
                }
            });
            sim.run_for(Duration::from_micros(5000 + 1777 * seed + 313 * round));
            host.power_cut();
        }
        assert!(stored.get() > 0);
    }
}

#[test]
fn damage_shortens_the_head_and_is_never_taken_for_the_end() {
    for (victim, head, known, is_damaged) in [(2, 0, 3, false), (3, 2, 2, true)] {
        let sim = Sim::new(1);
        let host = sim.host("a");
        let disk = host.add_disk(PATH, DiskConfig::new(4 << 20));
        host.start("chunkserver", 1).block_on(async {
            let (fs, mut log) = mount().await;
            for record in [snapshot(0), command(1), command(2), command(3)] {
                log.append(&fs, record).await.unwrap();
            }
            // Wait until the chunk's length is in the journal.
            cairn_reactor::sleep(Duration::from_secs(1)).await;
        });
        let (bytes, text) = (disk.peek(0, 4 << 20), format!("command {victim};"));
        let at = bytes.windows(text.len()).position(|it| it == text.as_bytes()).unwrap();
        disk.corrupt(at as u64, 4);
        host.power_cut();
        host.start("chunkserver", 1).block_on(async {
            let (_fs, log) = mount().await;
            let summary = log.summary();
            assert_eq!(
                (summary.head, summary.known, log.is_damaged()),
                (mark(head), known, is_damaged)
            );
        });
    }
}

#[test]
fn replicas_cannot_take_its_reserved_space() {
    let sim = Sim::new(1);
    let host = sim.host("a");
    host.add_disk(PATH, DiskConfig::new(4 << 20));
    host.start("chunkserver", 1).block_on(async {
        let (fs, mut log) = mount().await;
        log.append(&fs, snapshot(0)).await.unwrap();
        fs.set_reserved_space(log.reserved_bytes(&fs));
        fs.create_partial(ChunkId(1), 4096).unwrap();
        let fitting =
            (1..).map(|extents| extents << 14).take_while(|&it| fs.reserve(ChunkId(1), it).is_ok());
        assert_eq!(
            u64::from(fitting.last().unwrap()),
            fs.capacity_bytes() - log.reserved_bytes(&fs)
        );
        for position in 1..100 {
            log.append(&fs, command(position)).await.unwrap();
            if log.wants_snapshot(&fs) {
                log.append(&fs, snapshot(position)).await.unwrap();
            }
        }
    });
}

#[test]
fn pinned_record() {
    let (disk, chunk) = (DiskId(0x1112_1314), ChunkId::FIRST_RESERVED);
    let address = RecordAddress { cluster: CLUSTER, disk, chunk, offset_bytes: 512 };
    let written = pb::ArchiveRecord { promised: 3, known: 4, ..command(5) };
    let bytes = pinned("archive.v2.record", &frame::encode(&written, address, 512));
    assert_eq!(frame::decode(&bytes, address), Ok(Some(written)), "{ADVICE}");
    assert_eq!(frame::decode(&bytes, RecordAddress { offset_bytes: 0, ..address }), Ok(None));
}
