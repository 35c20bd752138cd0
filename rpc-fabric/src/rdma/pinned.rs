//! RDMA messages, as releases sent them.

use cairn_protocol::unit::UNIT_BYTES;
use cairn_protocol::wire::Op;
use cairn_reactor::{Buf, BufMut};

use super::message::{Composer, Content, PendingFrame, parse};
use super::tests::{ACKS, messages, messages_in_parts};
use crate::channel::protected::tests::{PROTECTIONS, codecs};
use crate::channel::protected::{Decoder, Encoder};
use crate::frame::{BodyLayout, Frame, Split};
use crate::pinned::pins::{ADVICE, pinned};
use crate::pinned::{fields, request};
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, RemoteReadGrant};

/// Pins the message, and returns what its receiver decodes.
fn exchange(name: &str, frame: Option<&Frame>, grants: &[RemoteReadGrant]) -> Option<PendingFrame> {
    let mut encoder = Encoder::Plain;
    let mut composer = Composer::new(&mut encoder, ACKS);
    let mut written = match frame {
        Some(frame) => composer.frame(frame, None, grants).to_vec(),
        None => composer.ack(0).to_vec(),
    };
    if let Some(frame) = frame.filter(|_| grants.is_empty()) {
        written.extend_from_slice(&frame.body.clone().into_contiguous());
    }
    let bytes = pinned(&format!("rdma.v1.{name}"), &written);
    let (prefix, rest) = bytes.split_at(bytes.len().min(PREFIX_BYTES));
    let (acks, content) = parse(&mut Decoder::Plain, prefix, Buf::copy_from(rest)).expect(ADVICE);
    assert_eq!((acks.messages, acks.frames), (ACKS.messages, ACKS.frames), "{ADVICE}");
    if let Content::Frame(pending) = content { Some(pending) } else { None }
}

#[test]
fn an_ack_and_a_whole_frame() {
    assert!(exchange("note", None, &[]).is_none(), "{ADVICE}");
    let frame = request(Op::Repair as u16);
    let Some(PendingFrame { frame: found, pull: None, .. }) = exchange("whole", Some(&frame), &[])
    else {
        panic!("{ADVICE}")
    };
    assert_eq!(fields(&found), fields(&frame), "{ADVICE}");
    // A sender fills the receiver's buffers up to these lengths, without asking.
    let lengths = [PREFIX_BYTES, MESSAGE_BYTES].map(|bytes| (bytes as u64).to_le_bytes());
    pinned("rdma.v1.receive-lengths", lengths.as_flattened());
}

#[test]
fn each_form_of_a_granted_body() {
    let split = BodyLayout::Split(Split { units: 3, body_bytes: 16_384 });
    for (name, layout, lengths, body_bytes) in [
        ("lent", BodyLayout::Plain, &[9000, 500][..], 9500),
        ("lent-split", split, &[8192, 4096, 3 * 48], 16_384),
        ("lent-units", BodyLayout::Units, &[3 * UNIT_BYTES], 3 * UNIT_BYTES),
    ] {
        let body = lengths.iter().map(|&bytes| BufMut::zeroed(bytes).freeze()).collect();
        let frame = Frame { body, layout, ..request(Op::Append as u16) };
        let grant = |(nth, &bytes): (u32, &usize)| RemoteReadGrant {
            address: 0x5152_5354_5556_5700 + u64::from(nth),
            key: 0x6162_6300 + nth,
            bytes: bytes.try_into().unwrap(),
        };
        let grants: Vec<_> = (1..).zip(lengths).map(grant).collect();
        let Some(PendingFrame { frame: found, pull: Some(pull), .. }) =
            exchange(name, Some(&frame), &grants)
        else {
            panic!("{name}: {ADVICE}")
        };
        assert_eq!(pull.body_bytes(), body_bytes, "{ADVICE}");
        let found = Frame { body: frame.body.clone(), ..found };
        assert_eq!(fields(&found), fields(&frame), "{ADVICE}");
    }
}

#[test]
fn a_body_in_parts() {
    let encoders = PROTECTIONS.map(|it| (it.to_string(), codecs(it, 0x5152).0));
    for (protection, mut encoder) in encoders.into_iter().chain([("plain".into(), Encoder::Plain)])
    {
        let frame = Frame { body: Buf::copy_from(b"a body").into(), ..request(Op::Repair as u16) };
        let sent = messages_in_parts(&mut encoder, frame, 1);
        for (name, message) in ["in-parts", "part"].into_iter().zip(sent) {
            pinned(&format!("rdma.v2.{protection}.{name}"), &message);
        }
    }
}

#[test]
fn each_protected_message() {
    for protection in PROTECTIONS {
        let (mut encoder, mut decoder) = codecs(protection, 0x5152);
        for (name, message) in messages(&mut encoder) {
            let bytes = pinned(&format!("rdma.v2.{protection}.{name}"), &message);
            let (prefix, rest) = bytes.split_at(bytes.len().min(PREFIX_BYTES));
            let (acks, _) = parse(&mut decoder, prefix, Buf::copy_from(rest)).expect(ADVICE);
            assert_eq!((acks.messages, acks.frames), (ACKS.messages, ACKS.frames), "{ADVICE}");
        }
    }
}
