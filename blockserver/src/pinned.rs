//! Log records and checkpoints, as releases wrote them.

#[path = "../../tests/fixtures/pins.rs"]
mod pins;

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, ClusterId, Epoch, SnapshotId,
    unit::{Kind, Sequence, Stamp, Trailer, UNIT_STRIDE},
};
use zerocopy::{FromBytes, IntoBytes};

use self::pins::{ADVICE, pinned};
use crate::{
    index::{
        Index, PageAddress,
        codec::{self, RootEntry},
    },
    records::{self, Address, Record},
};

const SNAPSHOT: SnapshotId = SnapshotId(0x7172_7374_7576_7778);

#[test]
fn log_records() {
    let at = |chunk, offset_bytes| Address { chunk: ChunkId(chunk), offset_bytes };
    let (from, to) = (at(0x5152_5354_5556_5758, 0x01_5960), at(0x6162_6364_6566_6768, 0x02_6970));
    let records = [
        Record::Trim { block: 0x0111_1213, blocks: 0x21_2223 },
        Record::Move { block: 0x0231_3233, blocks: 0x0141, from, to },
        Record::Cut { snapshot: SNAPSHOT },
    ];
    let mut data = [0xff; BLOCK_BYTES];
    records::encode(&records, &mut data);
    let bytes = pinned("log-records.v1", &data);
    assert_eq!(records::decode(&bytes).expect(ADVICE), records, "{ADVICE}");
}

#[test]
fn a_trailer_with_the_acknowledged_length() {
    let stamp = Stamp { cluster: ClusterId(0x0102_0304_0506_0708), chunk: ChunkId(0x1112_1314) };
    let sequence = Sequence { epoch: Epoch(0x2122_2324), counter: 0x3132 };
    let trailer = Trailer::new(Kind::Data, 0x4142, sequence, 0x5152_5354);
    let trailer = stamp.place(trailer.with_acknowledged(0x0246_8a00), 0x0247_0000, 1);
    let found = Trailer::read_from_bytes(&pinned("trailer.level2", trailer.as_bytes())).unwrap();
    assert!(stamp.owns(&found) && found.acknowledged_bytes() == 0x0246_8a00, "{ADVICE}");
}

/// It has a free slot, a page that two versions share, and pages that they do not.
fn sample_index() -> Index {
    let chunk = |nth: u64| ChunkId(0x0001_0000_0000_0a00 + nth);
    let mut index = Index::default();
    let write = |index: &mut Index, nth, first_block: u32, blocks, offset_bytes: u32| {
        let mut batch = index.batch(chunk(nth));
        (0..blocks).for_each(|n| batch.write(first_block + n, offset_bytes + n * UNIT_STRIDE));
    };
    write(&mut index, 1, 0, 1, 0);
    write(&mut index, 2, 5, 3, 0x1230);
    write(&mut index, 3, 7 * 1024 + 0x2a5, 200, 0x0345_6780);
    let changes = [Record::Trim { block: 0, blocks: 1 }, Record::Cut { snapshot: SNAPSHOT }];
    index.batch(chunk(3)).apply(&changes);
    write(&mut index, 4, 6, 9, 0x4560);
    index.release(chunk(1));
    index.sequence =
        Sequence { epoch: Epoch(0x1112_1314_1516_1718), counter: 0x0022_2324_2526_2728 };
    index
}

#[test]
fn a_checkpoint_of_version_1() {
    let written = pinned("checkpoint.v1", &codec::v1::encode(&sample_index()));
    let mut bytes = written.clone();
    bytes.resize(BLOCK_BYTES, 0);
    assert_eq!(codec::v1::encode(&codec::v1::decode(&bytes).expect(ADVICE)), written, "{ADVICE}");
}

#[test]
fn a_checkpoint_of_version_2() {
    let mut index = sample_index();
    let page = index.pages.current(0, None);
    let bytes = pinned("checkpoint.v2.page", &codec::encode_page(0x0102, &page));
    let loaded = codec::decode_page(&bytes, 0x0102, 4).expect(ADVICE);
    assert!(loaded.head() == page.head() && loaded.layers().eq(page.layers()), "{ADVICE}");

    let at =
        PageAddress { chunk: ChunkId(0x3132_3334), offset_bytes: 0x4142, length_bytes: 0x5152 };
    let entry = RootEntry {
        number: 0x0102,
        changed_after: 1,
        mapped_blocks: 0x0203,
        length_bytes: at.length_bytes,
        chunk: at.chunk,
        offset_bytes: at.offset_bytes.into(),
    };
    let encode = |index: &Index| codec::encode_root(index, &[0, 3, 200, 9], &[entry]);
    let bytes = pinned("checkpoint.v2.root", &encode(&index));
    let locate = |found: &RootEntry| Some(at).filter(|_| *found == entry).expect(ADVICE);
    let mut loaded = codec::decode_root(&bytes, locate).expect(ADVICE);
    assert_eq!(encode(&loaded), bytes, "{ADVICE}");
    assert_eq!(loaded.pages.entry(0x0102).and_then(|it| it.paged_out()), Some(at), "{ADVICE}");
    loaded.pages.begin_count();
    assert_eq!(loaded.pages.end_count(), [0, 3, 200, 9], "{ADVICE}");
}
