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
    index::{Index, codec},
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
#[test]
fn a_checkpoint() {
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

    let mut bytes = pinned("checkpoint.v1", &codec::encode(&index));
    bytes.resize(BLOCK_BYTES, 0);
    assert_eq!(codec::decode(&bytes).expect(ADVICE), index, "{ADVICE}");
}
