//! Protected messages and bodies in parts, without a NIC.

use cairn_protocol::wire::{HEAD_MAX_BYTES, Op};
use cairn_reactor::{Buf, BufList, BufMut};

use super::credits::AckCounts;
use super::message::{self, Composer, Content, PreparedFrame};
use super::parts::next_part;
use crate::SharedBody;
use crate::channel::ChannelError;
use crate::channel::protected::tests::{PROTECTIONS, codecs};
use crate::channel::protected::{Decoder, Encoder};
use crate::frame::{Frame, GRANTS_MAX, Head};
use crate::pinned::{fields, request};
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, RemoteReadGrant};

pub(super) const ACKS: AckCounts =
    AckCounts { messages: 0x3132_3334_3536_3738, frames: 0x4142_4344_4546_4748 };

fn ack(encoder: &mut Encoder, filler_bytes: usize) -> Vec<u8> {
    [Composer::new(encoder, ACKS).ack(filler_bytes), &vec![0; filler_bytes]].concat()
}

/// What the channel would send.
fn announce(encoder: &mut Encoder, mut frame: Frame) -> Vec<u8> {
    let PreparedFrame { frame, auth } = PreparedFrame::new(encoder, &mut frame).unwrap();
    let grant = |(nth, piece): (u32, &Buf)| RemoteReadGrant {
        address: 0x5152_5354_5556_5700 + u64::from(nth),
        key: 0x6162_6300 + nth,
        bytes: piece.len().try_into().unwrap(),
    };
    let (grants, body) = match message::is_small(encoder, &frame) {
        true => (Vec::new(), frame.body.clone().into_contiguous()),
        false => ((1..).zip(&frame.body).map(grant).collect(), Buf::default()),
    };
    [Composer::new(encoder, ACKS).frame(&frame, auth, &grants), &body].concat()
}

/// What a channel without memory windows would send.
pub(super) fn messages_in_parts(
    encoder: &mut Encoder,
    mut frame: Frame,
    pieces_max: usize,
) -> Vec<Vec<u8>> {
    let PreparedFrame { mut frame, auth } =
        PreparedFrame::new(encoder, &mut frame).unwrap_or(PreparedFrame { frame, auth: None });
    frame.lay_out();
    let mut messages = vec![Composer::new(encoder, ACKS).frame_in_parts(&frame, auth).to_vec()];
    while !frame.body.is_empty() {
        let part = next_part(&mut frame.body, pieces_max);
        assert!(part.iter().len() <= pieces_max && part.len() <= MESSAGE_BYTES);
        let mut composer = Composer::new(encoder, ACKS);
        messages.push([composer.part(part.len()), &part.into_contiguous()].concat());
    }
    messages
}

/// The frame that these messages make up, if they pass every check.
fn assemble(decoder: &mut Decoder, messages: &[Vec<u8>]) -> Option<Frame> {
    let Ok(Content::Frame(pending)) = parse(decoder, &messages[0]) else { return None };
    let mut parts = pending.parts?;
    for message in &messages[1..] {
        let Ok(Content::Part(part)) = parse(decoder, message) else { return None };
        parts.add(&part).then_some(())?;
    }
    decoder.finish(Frame { body: parts.finish()?.into(), ..pending.frame }, pending.check).ok()
}

fn noise(bytes: usize) -> Buf {
    let mut buf = BufMut::new(bytes);
    fastrand::Rng::with_seed(bytes as u64).fill(&mut buf);
    buf.freeze()
}

#[test]
fn a_body_in_parts_arrives_whole_whatever_its_pieces_and_layout() {
    let pieces = [1, 8191, 8192, 3, 3, 3, 20_000].map(noise).into_iter().collect();
    let split = SharedBody::split_append(
        [8192, 4096].map(noise).into_iter().collect(),
        noise(3 * 48),
        16_384,
    );
    let frames = [
        Frame { body: pieces, ..request(Op::Repair as u16) },
        split.request(Op::Append as u16, 1, &[7; HEAD_MAX_BYTES]),
    ];
    let all_codecs = PROTECTIONS.map(|protection| codecs(protection, 1));
    for (mut encoder, mut decoder) in
        all_codecs.into_iter().chain([(Encoder::Plain, Decoder::Plain)])
    {
        for (frame, pieces_max) in frames.iter().flat_map(|frame| [(frame, 1), (frame, 5)]) {
            let sent = messages_in_parts(&mut encoder, frame.clone(), pieces_max);
            let mut expected = frame.clone();
            expected.lay_out();
            assert_eq!(fields(&assemble(&mut decoder, &sent).unwrap()), fields(&expected));
        }
    }
}

#[test]
fn parts_are_not_changed_dropped_repeated_or_reordered() {
    let changes: [fn(&mut Vec<Vec<u8>>); 6] = [
        |sent| sent[2][PREFIX_BYTES + 9] ^= 1,
        |sent| sent[3].push(0),
        |sent| drop(sent.remove(1)),
        |sent| drop(sent.pop()),
        |sent| sent.push(sent[3].clone()),
        |sent| sent.swap(1, 2),
    ];
    for protection in PROTECTIONS {
        let frame = Frame { body: noise(20_000).into(), ..request(Op::Repair as u16) };
        let sent = messages_in_parts(&mut codecs(protection, 1).0, frame, 5);
        assert!(assemble(&mut codecs(protection, 1).1, &sent).is_some());
        for (nth, change) in changes.iter().enumerate() {
            let mut changed = sent.clone();
            change(&mut changed);
            assert!(assemble(&mut codecs(protection, 1).1, &changed).is_none(), "change {nth}");
        }
    }
}

fn zeros(bytes: usize) -> Buf {
    BufMut::zeroed(bytes).freeze()
}

/// A channel's first messages, one of each form.
pub(super) fn messages(encoder: &mut Encoder) -> [(&'static str, Vec<u8>); 5] {
    let runs = [zeros(8192), zeros(4096)].into_iter().collect();
    let split = SharedBody::split_append(runs, zeros(3 * 48), 16_384);
    [
        ("note", ack(encoder, 0)),
        ("probe", ack(encoder, PREFIX_BYTES)),
        (
            "lent",
            announce(encoder, Frame { body: zeros(9000).into(), ..request(Op::Repair as u16) }),
        ),
        ("lent-split", announce(encoder, split.request(Op::Append as u16, 1, b"a head"))),
        ("whole", announce(encoder, request(Op::Repair as u16))),
    ]
}

fn parse(decoder: &mut Decoder, bytes: &[u8]) -> Result<Content, ChannelError> {
    let (prefix, rest) = bytes.split_at(bytes.len().min(PREFIX_BYTES));
    Ok(message::parse(decoder, prefix, Buf::copy_from(rest))?.1)
}

#[test]
fn credits_and_grants_are_not_changed_replayed_or_skipped() {
    for protection in PROTECTIONS {
        let sent = messages(&mut codecs(protection, 1).0);
        for (nth, (name, message)) in sent.iter().enumerate() {
            let is_next = |bytes: &[u8]| {
                let mut decoder = codecs(protection, 1).1;
                sent[..nth].iter().for_each(|(_, it)| drop(parse(&mut decoder, it).unwrap()));
                parse(&mut decoder, bytes).is_ok()
            };
            assert!(sent.iter().all(|(other, bytes)| is_next(bytes) == (other == name)), "{name}");
            assert!(!is_next(&message[..message.len() - 1]), "{name}");
            // Only filler and bodies lie outside the record.
            for at in 0..usize::from(u16::from_le_bytes([message[0], message[1]])) {
                let mut changed = message.clone();
                changed[at] ^= 1;
                assert!(!is_next(&changed), "{name}, byte {at}");
            }
            let lengthened = [&message[..], &[0; PREFIX_BYTES]].concat();
            assert!(name.starts_with("lent") || !is_next(&lengthened), "{name}");
        }
    }
}

#[test]
fn every_head_fits_with_every_body_and_the_most_grants() {
    for protection in PROTECTIONS {
        let (mut encoder, mut decoder) = codecs(protection, 1);
        for head in (0..=HEAD_MAX_BYTES).map(|bytes| Head::new(&vec![7; bytes])) {
            let many: BufList = (0..GRANTS_MAX).map(|_| zeros(300)).collect();
            let sizes = [0, 1, MESSAGE_BYTES - 20, MESSAGE_BYTES].map(|it| zeros(it).into());
            for body in sizes.into_iter().chain([many]) {
                let frame = Frame { head, body, ..request(Op::Append as u16) };
                let sent = announce(&mut encoder, frame.clone());
                assert!(sent.len() <= PREFIX_BYTES + MESSAGE_BYTES);
                let Ok(Content::Frame(found)) = parse(&mut decoder, &sent) else {
                    panic!("no frame")
                };
                if let Some(pull) = found.pull {
                    // A lone block's append must not need a READ.
                    assert!(head.len() > 64 || frame.body.len() > MESSAGE_BYTES);
                    assert_eq!(pull.body_bytes(), frame.body.len());
                } else {
                    let verified = decoder.finish(found.frame, found.check).unwrap();
                    assert_eq!(fields(&verified), fields(&frame));
                }
            }
        }
    }
}
