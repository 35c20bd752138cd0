//! Tests of protected frames, without a network.

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_protocol::wire::Op;
use cairn_reactor::Buf;

use super::*;
use crate::frame::BodyLayout;
use crate::fuzz::receive;
use crate::pinned::{fields, request};
use crate::{SharedBody, Units};

pub(crate) const PROTECTIONS: [Protection; 2] = [Protection::Authenticated, Protection::Encrypted];

fn keys(protection: Protection, is_caller: bool) -> Keys {
    Keys { secret: SessionSecret::new(&[0x61; 32]), protection, is_caller, version: Level(2) }
}

/// The two ends of a caller's direction.
pub(crate) fn codecs(protection: Protection, channel: u64) -> (Encoder, Decoder) {
    let [ours, theirs] = [true, false].map(|is_caller| keys(protection, is_caller));
    (Encoder::new(Some(&ours), channel), Decoder::new(Some(&theirs), channel))
}

fn noise(seed: u64, bytes: usize) -> Buf {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    Buf::copy_from(&noise)
}

fn send(encoder: &mut Encoder, frame: &Frame) -> Vec<u8> {
    encoder.encode(&mut vec![frame.clone()]).into_contiguous().to_vec()
}

fn protect_body(encoder: &mut Encoder, frame: &mut Frame) -> BodyCheck {
    let Encoder::Protected(protector) = encoder else { panic!("the channel is not protected") };
    BodyCheck::Auth(protector.protect_body(frame))
}

fn addresses(frame: &Frame) -> Vec<*const u8> {
    frame.body.iter().map(|piece| piece.as_ptr()).collect()
}

/// An append of three blocks in two runs, and its bytes as they are stored.
fn append() -> (SharedBody, Vec<u8>) {
    let (blocks, trailers) = (noise(1, 3 * BLOCK_BYTES), noise(2, 3 * TRAILER_BYTES));
    let units = blocks.chunks(BLOCK_BYTES).zip(trailers.chunks(TRAILER_BYTES));
    let mut stored = units.flat_map(<[_; 2]>::from).collect::<Vec<_>>().concat();
    stored.resize(5 * BLOCK_BYTES, 0);
    let runs = [blocks.slice(..BLOCK_BYTES), blocks.slice(BLOCK_BYTES..)].into_iter().collect();
    (SharedBody::split_append(runs, trailers, 5 * 4096), stored)
}

#[test]
fn no_changed_bit_passes() {
    for protection in PROTECTIONS {
        let frame = request(Op::Write as u16);
        let mut sent = send(&mut codecs(protection, TCP).0, &frame);
        let decode = |bytes: &[u8]| receive(&mut codecs(protection, TCP).1, bytes);
        assert_eq!(fields(&decode(&sent).unwrap()), fields(&frame));
        let shows = |text: &[u8]| sent.windows(text.len()).any(|it| it == text);
        assert!(!shows(b"a head") && shows(b"its body") == (protection != Protection::Encrypted));
        for bit in 0..sent.len() * 8 {
            sent[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&sent).is_err(), "{protection}, bit {bit}");
            sent[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn a_frame_is_not_replayed_reordered_reflected_or_given_another_s_body() {
    for protection in PROTECTIONS {
        let (mut encoder, mut decoder) = codecs(protection, TCP);
        let frame = |seed| Frame { body: noise(seed, 100).into(), ..request(Op::Write as u16) };
        let [first, second] = [1, 2].map(|seed| send(&mut encoder, &frame(seed)));
        let fresh = || codecs(protection, TCP).1;
        assert!(receive(&mut decoder, &first).is_ok() && receive(&mut decoder, &first).is_err());
        assert!(receive(&mut fresh(), &second).is_err());
        assert!(receive(&mut Decoder::new(Some(&keys(protection, true)), TCP), &first).is_err());
        assert!(receive(&mut codecs(protection, 1).1, &first).is_err());
        let body_at = first.len() - 100;
        assert!(receive(&mut fresh(), &[&first[..body_at], &second[body_at..]].concat()).is_err());
    }
}

#[test]
fn an_append_is_encrypted_once_into_its_layout_and_decrypted_in_place() {
    let ((body, stored), mut ciphertexts) = (append(), Vec::new());
    for channel in 1..=3 {
        let (mut encoder, mut decoder) = codecs(Protection::Encrypted, channel);
        let mut frame = body.request(Op::Append as u16, 0, b"a head");
        let check = protect_body(&mut encoder, &mut frame);
        ciphertexts.push(frame.body.clone().into_contiguous());
        frame.body = Buf::copy_from(&ciphertexts[0]).into();
        let received_at = addresses(&frame);
        let verified = decoder.finish(frame, check).unwrap();
        assert!(addresses(&verified) == received_at && *verified.body.into_contiguous() == *stored);
    }
    assert!(ciphertexts.iter().all(|it| it.as_ptr() == ciphertexts[0].as_ptr()));

    // The same blocks in a new append, as after a replica's failure, get a new key.
    let (mut encoder, _) = codecs(Protection::Encrypted, 4);
    let [first, second] = [(); 2].map(|()| send(&mut encoder, &append().0.request(48, 0, &[])));
    assert!(first[first.len() - 16..] != second[second.len() - 16..]);
}

#[test]
fn replicas_with_different_protections_each_get_theirs() {
    let (body, stored) = append();
    for (channel, protection) in (0..).zip([PROTECTIONS, PROTECTIONS].concat()) {
        let (mut encoder, mut decoder) = codecs(protection, channel);
        let sent = send(&mut encoder, &body.request(Op::Append as u16, 0, &[]));
        assert_eq!(sent.ends_with(&stored), protection == Protection::Authenticated);
        assert!(*receive(&mut decoder, &sent).unwrap().body.into_contiguous() == *stored);
    }
}

#[test]
fn an_authenticated_append_stays_in_place_for_the_nic_to_scatter_and_checksum() {
    let ((body, stored), (mut encoder, mut decoder)) = (append(), codecs(PROTECTIONS[0], 1));
    let mut frame = body.request(Op::Append as u16, 0, &[]);
    let before = addresses(&frame);
    let check = protect_body(&mut encoder, &mut frame);
    assert!(addresses(&frame) == before && matches!(frame.layout, BodyLayout::Split(_)));
    (frame.body, frame.layout) =
        (Buf::copy_from(&stored).into(), BodyLayout::Checksummed([1, 2, 3].into()));
    let received_at = addresses(&frame);
    let verified = decoder.finish(frame, check).unwrap();
    assert!(
        addresses(&verified) == received_at
            && matches!(verified.layout, BodyLayout::Checksummed(_))
    );
}

#[test]
fn units_arrive_gathered_wherever_their_pieces_end() {
    let stored = noise(3, 3 * UNIT_BYTES);
    let parts = || stored.chunks(UNIT_BYTES).map(|unit| unit.split_at(BLOCK_BYTES));
    let gathered =
        parts().map(|it| it.0).chain(parts().map(|it| it.1)).collect::<Vec<_>>().concat();
    for (protection, cut) in [1, 4096, 4100, UNIT_BYTES, 9000]
        .into_iter()
        .flat_map(|cut| PROTECTIONS.map(|protection| (protection, cut)))
    {
        let (mut encoder, mut decoder) = codecs(protection, 1);
        let body = [stored.slice(..cut), stored.slice(cut..)].into_iter().collect();
        let mut frame = Frame { body, layout: BodyLayout::Units, ..request(Op::Fetch as u16) };
        let check = protect_body(&mut encoder, &mut frame);
        if protection == Protection::Authenticated {
            (frame.body, frame.layout) = (Buf::copy_from(&gathered).into(), BodyLayout::Gathered);
        }
        let verified = decoder.finish(frame, check).unwrap();
        assert!(matches!(verified.layout, BodyLayout::Gathered));
        assert!(Units::Gathered(verified.body.into_contiguous()).into_stored() == stored);
    }
}

#[test]
fn links_that_need_units_share_one_copy_and_the_others_keep_the_runs() {
    let (body, stored) = append();
    let frame = || body.request(Op::Append as u16, 0, &[]);
    let mut local = frame();
    local.lay_out();
    assert!(*local.body.clone().into_contiguous() == *stored);
    let authenticating = || codecs(Protection::Authenticated, TCP).0;
    for mut tcp in [Encoder::Plain, authenticating()] {
        let sent = tcp.encode(&mut vec![frame()]);
        assert!(sent.iter().any(|piece| piece.as_ptr() == addresses(&local)[0]));
    }
    let mut rdma = frame();
    protect_body(&mut authenticating(), &mut rdma);
    assert!(matches!(rdma.layout, BodyLayout::Split(_)) && addresses(&rdma) == addresses(&frame()));
}
