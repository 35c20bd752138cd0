//! Checks that backup streams from earlier releases still decode.

#[path = "../../../tests/fixtures/pins.rs"]
mod pins;

use cairn_reactor::Buf;

use self::pins::{ADVICE, pinned};
use super::record::Record;
use super::stream::{Decoder, Encoder, Header, SnapshotIdentity};

/// The offset, the end, and the data unless it is zeros.
fn contents(record: &Record) -> (u64, u64, Option<Vec<u8>>) {
    match record {
        Record::Data { offset_bytes, data } => {
            (*offset_bytes, record.end_bytes(), Some(data.to_vec()))
        }
        Record::Zeros { offset_bytes, .. } => (*offset_bytes, record.end_bytes(), None),
    }
}

#[test]
fn a_full_and_an_incremental_stream() {
    let identity =
        |name: &str, fingerprint| SnapshotIdentity { name: name.to_owned(), fingerprint };
    let records = [
        Record::Data { offset_bytes: 0x01_3132_3000, data: Buf::copy_from(b"some data") },
        Record::Zeros { offset_bytes: 0x02_4142_4000, length_bytes: 0x03_5152_5000 },
    ];
    for (name, base) in [
        ("stream.v1.full", None),
        ("stream.v1.incremental", Some(identity("monday", 0x2122_2324_2526_2728))),
    ] {
        let snapshot = identity("tuesday", 0x1112_1314_1516_1718);
        let header = Header { size_bytes: 0x6162_6364_6000, snapshot, created_unix_s: 0, base };
        let mut written = Vec::new();
        let mut encoder = Encoder::begin(&mut written, &header).unwrap();
        records.iter().for_each(|record| encoder.put(record).unwrap());
        encoder.finish().unwrap();

        let bytes = pinned(name, &written);
        let (found, mut decoder) = Decoder::begin(&bytes[..]).expect(ADVICE);
        assert_eq!(found, header, "{ADVICE}");
        let found: Vec<_> = std::iter::from_fn(|| decoder.next().expect(ADVICE)).collect();
        assert!(found.iter().map(contents).eq(records.iter().map(contents)), "{ADVICE}");
    }
}
