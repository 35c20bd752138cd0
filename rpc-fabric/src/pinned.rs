//! Greetings, frames and control messages, as releases sent them.

#[path = "../../tests/fixtures/pins.rs"]
pub(crate) mod pins;

use std::time::Duration;

use cairn_protocol::unit::UNIT_BYTES;
use cairn_protocol::wire::{Code, Op, Refusal};
use cairn_protocol::{ClusterId, Epoch, Level, Levels};
use cairn_reactor::net::{Listener, Reader, Stream};
use cairn_reactor::sim::Sim;
use cairn_reactor::{Buf, BufList};
use cairn_security::{Protection, SessionSecret};
use prost::Message;

use self::pins::{ADVICE, pinned};
use crate::channel::HandshakeError;
use crate::channel::codec::{self, HEADER_BYTES, Header};
use crate::channel::control::{Abandon, Accept, Control, Decline, Offer, Ping, QpInfo};
use crate::channel::protected::tests::{PROTECTIONS, codecs};
use crate::channel::protected::{self, Decoder, Encoder, Keys};
use crate::frame::{BodyLayout, Frame, Kind, LIST_LINKS_OP, PROBE_OP, ServerTime};
use crate::fuzz::receive;
use crate::handshake::{Greeting, GreetingExtension, HandshakeStream};
use crate::link_list::LinkList;
use crate::{Config, LinkReport};

const CLUSTER: ClusterId = ClusterId(0x1112_1314_1516_1718);
const V1: Levels = Levels { min: Level::FIRST, max: Level::FIRST };

/// Pins the bytes of `greeting`, and returns what the other end decodes from them.
fn exchange(
    name: &str,
    greeting: Greeting,
    extension: GreetingExtension,
) -> (Greeting, GreetingExtension) {
    let sim = Sim::new(1);
    let host = sim.host("host");
    let config = Config { protection: Protection::Encrypted, ..Config::unchecked() };
    host.block_on(async {
        let listener = Listener::bind_tcp(host.address(9000)).unwrap();
        let near = Stream::connect_tcp(host.address(9000)).await.unwrap();
        let far = listener.accept().await.unwrap();
        let mut handshake = HandshakeStream::open(Reader::new(&near), &config, true).await.unwrap();
        handshake.send_greeting(greeting, extension).await.unwrap();
        near.shutdown_write();
        let (mut reader, mut written) = (Reader::new(&far), Vec::new());
        while !reader.at_end().await.unwrap() {
            written.extend(reader.read_array::<1>().await.unwrap());
        }
        far.send_all(Buf::copy_from(&pinned(name, &written)).into()).await.unwrap();
        handshake.receive_greeting().await.expect(ADVICE)
    })
}

#[test]
fn a_greeting_and_each_answer() {
    let extension = GreetingExtension {
        node: "node-1".to_owned(),
        thread: 3,
        groups: 4,
        alt_address: "192.0.2.1:7701".to_owned(),
        protection: Protection::Encrypted as u32,
        ..GreetingExtension::default()
    };
    let (offer, found) =
        exchange("fabric.v1.greeting", Greeting::new(CLUSTER, 0x0121, V1), extension.clone());
    assert_eq!((offer.thread, found), (0x0121, extension), "{ADVICE}");

    let (other, threads) = (ClusterId(0x3132_3334_3536_3738), 0x0122);
    let foreign = HandshakeError::Cluster { ours: CLUSTER, theirs: other };
    for (name, answer, expected) in [
        ("accepted", offer.answer(CLUSTER, V1, threads, true).0, Ok(Level::FIRST)),
        ("other-cluster", offer.answer(other, V1, threads, true).0, Err(foreign)),
        (
            "no-such-thread",
            offer.answer(CLUSTER, V1, 1, true).0,
            Err(HandshakeError::Thread(0x0121)),
        ),
        ("full", offer.answer(CLUSTER, V1, threads, false).0, Err(HandshakeError::Full)),
        ("revoked", Greeting::revoked(CLUSTER, V1), Err(HandshakeError::Revoked)),
    ] {
        let name = format!("fabric.v1.answer.{name}");
        let (answer, _) = exchange(&name, answer, GreetingExtension::default());
        assert_eq!(offer.check_answer(&answer), expected, "{ADVICE}");
    }
}

/// In the test above the lowest and highest versions are equal, so it would miss a swap of the two.
#[test]
fn a_greeting_of_later_versions_is_refused() {
    use zerocopy::{FromBytes, IntoBytes};

    let mut bytes = Greeting::new(CLUSTER, 0, V1).as_bytes().to_vec();
    bytes[8..12].copy_from_slice(&[0x41, 0, 0x42, 0]);
    let (answer, reason) = Greeting::read_from_bytes(&bytes).unwrap().answer(CLUSTER, V1, 1, true);
    let theirs = Levels { min: Level(0x41), max: Level(0x42) };
    assert_eq!(reason, Err(HandshakeError::Version { ours: V1, theirs }), "{ADVICE}");
    exchange("fabric.v1.answer.other-version", answer, GreetingExtension::default());
}

pub(crate) fn request(op: u16) -> Frame {
    let frame = Frame::request(op, 0x2122, b"a head", Buf::copy_from(b"and its body").into());
    Frame { id: 0x1112_1314_1516_1718, ..frame }
}

fn encode(frame: Frame) -> Vec<u8> {
    codec::encode(&mut vec![frame]).into_contiguous().to_vec()
}

fn decode(bytes: &[u8]) -> Frame {
    let header = Header::parse(&bytes[..HEADER_BYTES]).expect(ADVICE);
    let (prefix, body) = bytes.split_at(header.prefix_bytes());
    assert_eq!(header.body_bytes(), body.len(), "{ADVICE}");
    header.check_body(body).expect(ADVICE);
    Frame { body: Buf::copy_from(body).into(), ..header.verify(prefix).expect(ADVICE) }
}

/// The fields of a frame that are sent.
pub(crate) fn fields(frame: &Frame) -> impl PartialEq + std::fmt::Debug + use<> {
    let server_time = (frame.kind == Kind::Reply).then_some(frame.server_time.0);
    let body = frame.body.clone().into_contiguous().to_vec();
    (frame.kind, frame.id, frame.op, frame.thread, server_time, frame.head.to_vec(), body)
}

#[test]
fn each_kind_of_frame() {
    let reply = |op: Op, server_time| {
        let body = Buf::copy_from(b"a reply's body").into();
        let frame = request(op as u16).reply(b"its head", body);
        Frame { server_time: ServerTime::of(server_time), ..frame }
    };
    let refusal = Refusal { code: Code::StaleEpoch, epoch: Epoch(0x3132_3334_3536_3738) };
    for (name, frame) in [
        ("request", request(Op::Repair as u16)),
        ("reply", reply(Op::Map, Duration::from_micros(0x4142))),
        ("slow-reply", reply(Op::Map, Duration::from_millis(0x4142))),
        ("refusal", request(Op::Fence as u16).refused(refusal)),
        ("probe", Frame::request(PROBE_OP, 0, &[], BufList::new())),
        ("survey", Frame::request(LIST_LINKS_OP, 0, &[], BufList::new())),
        // The header has no checksum for the bodies of these.
        ("append", request(Op::Append as u16)),
        ("write", request(Op::Write as u16)),
        ("fetch-reply", reply(Op::Fetch, Duration::ZERO)),
        ("read-reply", reply(Op::Read, Duration::ZERO)),
        ("pull-reply", reply(Op::RepairFetch, Duration::ZERO)),
    ] {
        let expected = fields(&frame);
        let found = decode(&pinned(&format!("fabric.v1.frame.{name}"), &encode(frame)));
        assert_eq!(fields(&found), expected, "{ADVICE}");
        assert_eq!(found.refusal(), (name == "refusal").then_some(refusal), "{ADVICE}");
    }
}

#[test]
fn protected_frames_of_version_1() {
    for (protection, is_caller, channel) in
        [(Protection::Authenticated, true, protected::TCP), (Protection::Encrypted, false, 0x5152)]
    {
        let (secret, version) = (SessionSecret::new(&[0x61; 32]), Level::FIRST);
        let keys = |is_caller| Keys { secret: secret.clone(), protection, is_caller, version };
        let mut encoder = Encoder::new(Some(&keys(is_caller)), channel);
        let mut decoder = Decoder::new(Some(&keys(!is_caller)), channel);
        // The second frame pins how the nonce advances.
        for nth in 1..=2 {
            let frame = request(Op::Repair as u16);
            let name = format!("fabric.v1.sealed.{protection}.{nth}");
            let bytes = pinned(&name, &encoder.encode(&mut vec![frame.clone()]).into_contiguous());
            let found = receive(&mut decoder, &bytes).expect(ADVICE);
            assert_eq!(fields(&found), fields(&frame), "{ADVICE}");
        }
    }
}

#[test]
fn protected_frames_of_version_2() {
    for protection in PROTECTIONS {
        let (mut encoder, mut decoder) = codecs(protection, protected::TCP);
        let repair = request(Op::Repair as u16);
        let probe = Frame::request(PROBE_OP, 0, &[], BufList::new());
        for (name, frame) in [("first", repair.clone()), ("probe", probe), ("again", repair)] {
            let name = format!("fabric.v2.sealed.{protection}.{name}");
            let bytes = pinned(&name, &encoder.encode(&mut vec![frame.clone()]).into_contiguous());
            let found = receive(&mut decoder, &bytes).expect(ADVICE);
            assert_eq!(fields(&found), fields(&frame), "{ADVICE}");
        }
        // Only the record is pinned. It holds the body's tag, which also fixes the body's layout.
        let units: Vec<_> = (0..=250).cycle().take(2 * UNIT_BYTES).collect();
        let (body, layout) = (Buf::copy_from(&units).into(), BodyLayout::Units);
        let frame = Frame { kind: Kind::Reply, body, layout, ..request(Op::Fetch as u16) };
        let bytes = encoder.encode(&mut vec![frame]).into_contiguous();
        pinned(
            &format!("fabric.v2.sealed.{protection}.units"),
            &bytes[..bytes.len() - units.len()],
        );
    }
}

/// Where a message has two flags, each case sets only one, so that a swap would show.
#[test]
fn each_control_message() {
    let rdma = || {
        Some(QpInfo {
            podset: "podset".to_owned(),
            gid: (0x10..0x20).collect(),
            mtu_bytes: 4096,
            queue_pair: 0x21_2223,
            first_packet: 0x31_3233,
            reads_max: 0x41,
            credits: 0x51,
            channel: 0x6162_6364_6566_6768,
            ..QpInfo::default()
        })
    };
    let (reason, rendezvous) = (|| "a reason".to_owned(), Some(0x7172_7374_7576_7778));
    let accept = |qp_info| Control::Accept(Accept { rdma: Some(qp_info), ..Accept::default() });
    let offer = Offer { rdma: rdma(), rendezvous, no_rdma_reason: reason(), second_port: true };
    for (name, control) in [
        ("offer", Control::Offer(offer)),
        ("accept-knows-parts", accept(QpInfo { knows_parts: true, ..QpInfo::default() })),
        ("accept-needs-parts", accept(QpInfo { needs_parts: true, ..QpInfo::default() })),
        ("accept", Control::Accept(Accept { rdma: rdma(), two_ports: true, second_port: false })),
        (
            "accept-second-port",
            Control::Accept(Accept { rdma: None, two_ports: false, second_port: true }),
        ),
        ("decline", Control::Decline(Decline { reason: reason(), transient: true })),
        ("switch", Control::Switch(())),
        ("abandon", Control::Abandon(Abandon { taken: 0x1112, reason: reason(), orderly: true })),
        ("hold", Control::Hold(reason())),
        ("invite", Control::Invite(())),
        ("ping-in-use", Control::Ping(Ping { in_use: true, was_late: false })),
        ("ping-after-failure", Control::Ping(Ping { in_use: false, was_late: true })),
        ("pong", Control::Pong(())),
    ] {
        let name = format!("fabric.v1.control.{name}");
        let bytes = pinned(&name, &encode(control.clone().into_frame()));
        assert!(Control::parse(decode(&bytes)).expect(ADVICE) == Some(control), "{name}: {ADVICE}");
    }
}

#[test]
fn the_list_of_links() {
    let link = LinkReport {
        from: "node-1".to_owned(),
        from_thread: 2,
        to_thread: 3,
        transport: "rdma".to_owned(),
        reason: "a reason".to_owned(),
        path: "a path".to_owned(),
        version: 0,
    };
    let list = LinkList { links: vec![link] };
    let bytes = pinned("fabric.v1.links", &list.encode_to_vec());
    assert_eq!(LinkList::decode(&bytes[..]).expect(ADVICE), list, "{ADVICE}");
}
