//! Units' trailers, and the heads and body items of the fabric's messages.

use std::fmt::Debug;

use cairn_protocol::{
    ChunkId, ClusterId, DiskId, Endpoint, Epoch, SnapshotId, VolumeId,
    unit::{Kind, Sequence, Stamp, Trailer},
    wire::*,
};
use cairn_security::{CapabilitySigner, Principal, Role};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::pins::{ADVICE, pinned};

// No two fields of a message have the same value, so that a swap shows.
const CLUSTER: ClusterId = ClusterId(0x0102_0304_0506_0708);
const DISK: DiskId = DiskId(0x1112_1314_1516_1718);
const CHUNK: ChunkId = ChunkId(0x2122_2324_2526_2728);
const EPOCH: Epoch = Epoch(0x3132_3334_3536_3738);
const VOLUME: VolumeId = VolumeId(0x4142_4344_4546_4748);
const ATTACHMENT: Epoch = Epoch(0x5152_5354_5556_5758);
const SNAPSHOT: SnapshotId = SnapshotId(0x6162_6364_6566_6768);
const A: u32 = 0xa1a2_a3a4;
const B: u32 = 0xb1b2_b3b4;
const C: u32 = 0xc1c2_c3c4;
const D: u32 = 0xd1d2_d3d4;

#[track_caller]
fn item<T: FromBytes + IntoBytes + Immutable + PartialEq + Debug>(name: &str, value: T) {
    let bytes = pinned(name, value.as_bytes());
    assert_eq!(T::read_from_bytes(&bytes).ok(), Some(value), "{ADVICE}");
}

/// Pins the operation's number, its head and its reply's.
#[track_caller]
fn call<R>(name: &str, service: Service, number: u16, request: R, reply: R::Reply)
where
    R: Request + PartialEq + Debug,
    R::Reply: PartialEq + Debug,
{
    assert_eq!((R::OP as u16, R::OP.service()), (number, service), "{name}: {ADVICE}");
    assert_eq!(Op::from_number(number), Some(R::OP), "{ADVICE}");
    // The fields that a head has gained since are zero here, and have pins of their own.
    let bytes = pinned(&format!("wire.v1.{name}"), &request.as_bytes()[..R::MIN_BYTES]);
    assert_eq!(R::parse(&bytes), Some(request), "{ADVICE}");
    let bytes = pinned(&format!("wire.v1.{name}.reply"), &reply.as_bytes()[..R::Reply::MIN_BYTES]);
    assert_eq!(R::Reply::parse(&bytes), Some(reply), "{ADVICE}");
}

fn trailer(kind: Kind) -> Trailer {
    let sequence = Sequence { epoch: EPOCH, counter: 0x0072_7374_7576_7778 };
    Stamp { cluster: CLUSTER, chunk: CHUNK }.place(Trailer::new(kind, A, sequence, B), C, 0x0181)
}

#[test]
fn the_trailer_of_each_kind_of_unit() {
    for (name, kind) in [
        ("data", Kind::Data),
        ("records", Kind::Records),
        ("checkpoint", Kind::Checkpoint),
        ("parity", Kind::Parity),
        ("padding", Kind::Padding),
    ] {
        let bytes = pinned(&format!("unit.v1.{name}"), trailer(kind).as_bytes());
        let unit = [&[0; 4096], &bytes[..]].concat();
        let found = Stamp { cluster: CLUSTER, chunk: CHUNK }.trailer(&unit, C).expect(ADVICE);
        assert_eq!((found, found.kind()), (trailer(kind), Ok(kind)), "{ADVICE}");
    }
}

#[test]
fn requests_to_a_chunkserver() {
    use Service::Chunk;

    let (replica, epoch) = (Replica { disk: DISK, chunk: CHUNK }, EPOCH);
    let (offset_bytes, length_bytes, reserved) = (A, B, 0);
    let priority = Priority::of_part(C, D);
    let fetch = Fetch { replica, offset_bytes, length_bytes, priority, gather: 1, reserved };
    let create =
        Create { replica, epoch, capacity_bytes: A, alignment_bytes: B, level: 0, packed: 0 };
    call("create", Chunk, 1, create, ());
    item("wire.v2.create", Create { level: C, packed: 1, ..create });
    call("append", Chunk, 2, Append { replica, epoch, offset_bytes, reserved, priority }, ());
    call("fetch", Chunk, 3, fetch, Fetched { waiting: A, ..Fetched::default() });
    item("wire.v2.fetch.reply", Fetched { waiting: A, readers: Readers::new([0x71, 0x72, 0x73]) });
    call("scan", Chunk, 4, Scan { replica, offset_bytes, length_bytes }, ());
    let fenced =
        Fenced { durable_bytes: A, end_bytes: B, exact: C, from_memory: D, may_lack_appends: 0 };
    item("wire.v2.fence.reply", Fenced { may_lack_appends: 1, ..fenced });
    call("fence", Chunk, 5, Fence { replica, epoch }, fenced);
    let repair =
        Repair { replica, epoch, offset_bytes, length_bytes, alignment_bytes: C, reserved };
    call("mend", Chunk, 6, repair, Repaired { lost_blocks: A });
    call("check", Chunk, 7, Check { replica }, ());
    call("pull", Chunk, 8, RepairFetch { fetch }, RepairFetched { rate_steps: 1 });

    item("wire.v1.scanned", Scanned { trailer: trailer(Kind::Data), intact: 1 });
    for (name, address) in [("ipv4", "192.0.2.1:7701"), ("ipv6", "[2001:db8::1]:7701")] {
        let endpoint = Endpoint::parse(address, 0x0121).unwrap();
        let source = Source::new(DISK, endpoint);
        item(&format!("wire.v1.source.{name}"), source);
        assert_eq!(source.endpoint(), endpoint, "{ADVICE}");
    }
    for (name, class) in [
        ("foreground", Class::Foreground),
        ("collection", Class::Gc),
        ("repair", Class::Repair),
        ("scrub", Class::Scrub),
        ("last-copy", Class::LastCopy),
    ] {
        item(&format!("wire.v1.priority.{name}"), Priority::from(class));
        assert_eq!(Priority::from(class).class(), class, "{ADVICE}");
    }
}

#[test]
fn requests_to_a_blockserver() {
    use Service::Block;

    let target = Target { volume: VOLUME, epoch: EPOCH, index: A, timeout_s: B };
    let (attachment, snapshot, base) = (ATTACHMENT, SNAPSHOT, SnapshotId(0x7172_7374_7576_7778));
    let (serial, settled_below) = (0x8182_8384_8586_8788, 0x9192_9394_9596_9798);
    let write_id =
        WriteId { attachment, serial, completed_below: settled_below, lane: C, reserved: 0 };
    let (offset_bytes, length_bytes) = (0xe1e2_e3e4_e5e6_e7e8, 0xf1f2_f3f4_f5f6_f7f8);
    let (first_block, blocks) = (C, D);
    let mut present = PresentBlocks::default();
    [0, 9, 66, 131, 255].into_iter().for_each(|nth| present.set(nth));
    present.trailers_last = 1;
    call("write", Block, 32, Write { target, write_id, offset_bytes, length_bytes }, ());
    call("zero", Block, 33, Zero { target, write_id, offset_bytes, length_bytes }, ());
    call("read", Block, 34, Read { target, snapshot, attachment, first_block, blocks }, present);
    call("map", Block, 35, Map { target, snapshot, base, first_block, blocks }, Mapped { blocks });
    call("announce", Block, 36, Announce { target, attachment }, ());
    call("prepare", Block, 37, Prepare { target }, ());
    call("freeze", Block, 38, Freeze { target, snapshot }, ());
    call("thaw", Block, 39, Unfreeze { target, snapshot }, ());
    call("show", Block, 50, ShowCapabilities { reserved: 0 }, ());
    item("wire.v1.run", Run { first_block, blocks, data: 1 });
}

/// Ed25519 signs without randomness, so this also pins what is signed.
#[test]
fn a_capability() {
    assert_eq!([right::READ, right::WRITE, right::SNAPSHOT], [1, 2, 4], "{ADVICE}");
    let claims = Claims {
        cluster: CLUSTER,
        key: 0x7172_7374_7576_7778,
        volume: VOLUME,
        rights: right::READ | right::SNAPSHOT,
        attachment: ATTACHMENT,
        subject: Principal::new(Role::Client, "host-7").subject(),
    };
    item("wire.v1.capability", CapabilitySigner::new(&[1; 32]).sign(claims));
}

#[test]
fn the_codes_of_refusals() {
    for (number, code) in [
        (1, Code::Invalid),
        (2, Code::Unsupported),
        (3, Code::Busy),
        (4, Code::StaleEpoch),
        (5, Code::Corrupt),
        (6, Code::NoSpace),
        (16, Code::NoSuchDisk),
        (17, Code::NoSuchChunk),
        (18, Code::Closed),
        (19, Code::OutOfOrder),
        (20, Code::DiskError),
        (32, Code::NotOwner),
        (33, Code::Detached),
        (34, Code::Lost),
        (35, Code::NoSuchSnapshot),
        (36, Code::Aborted),
        (50, Code::Unauthorized),
        (51, Code::Forbidden),
    ] {
        assert_eq!((code as u16, Code::from_number(number)), (number, Some(code)), "{ADVICE}");
    }
}
