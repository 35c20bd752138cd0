//! The body of the fuzz target for what a peer can send.

use cairn_protocol::wire::{self, BODY_MAX_BYTES, Capability, Claims, Op, right};
use cairn_protocol::{ClusterId, Level, crc32c};
use cairn_reactor::{Buf, BufList};
use cairn_security::{Authorizer, Guard, Principal, Protection, Role, SessionSecret};
use prost::Message;
use zerocopy::IntoBytes;

use crate::channel::codec::{self, HEADER_BYTES, Header};
use crate::channel::control::{Control, Offer};
use crate::channel::protected::{self, BodyCheck, CONTENTS_AT, Decoder, Encoder, Keys};
use crate::channel::{ChannelError, tcp};
use crate::frame::{Frame, Kind};
use crate::handshake::GreetingExtension;
use crate::session::access;

/// Gives the frame at the start of `bytes` the checksums that get it past the first checks.
pub(crate) fn fix_checksums(bytes: &mut [u8]) -> Option<()> {
    let header = Header::parse(bytes.get(..HEADER_BYTES)?).ok()?;
    let (prefix, rest) = bytes.split_at_mut_checked(header.prefix_bytes())?;
    prefix[28..32]
        .copy_from_slice(&crc32c(rest.get(..header.body_bytes()).unwrap_or(&[])).to_le_bytes());
    let crc = crc32c(&prefix[4..]);
    prefix[..4].copy_from_slice(&crc.to_le_bytes());
    Some(())
}

fn decode(bytes: &[u8]) -> Option<Frame> {
    let header = Header::parse(bytes.get(..HEADER_BYTES)?).ok()?;
    let (prefix, rest) = bytes.split_at_checked(header.prefix_bytes())?;
    let body = rest.get(..header.body_bytes())?;
    header.check_body(body).ok()?;
    Some(Frame { body: Buf::copy_from(body).into(), ..header.verify(prefix).ok()? })
}

fn encode(frame: Frame) -> Vec<u8> {
    codec::encode(&mut vec![frame]).into_contiguous().to_vec()
}

fn codecs(protection: Protection, version: u16) -> (Encoder, Decoder) {
    let (secret, version) = (SessionSecret::new(&[1; 32]), Level(version));
    let keys = |is_caller| Keys { secret: secret.clone(), protection, is_caller, version };
    (
        Encoder::new(Some(&keys(true)), protected::TCP),
        Decoder::new(Some(&keys(false)), protected::TCP),
    )
}

/// Returns a channel's first record, and the decoder that accepts it.
pub(crate) fn record_of(contents: &[u8]) -> (Vec<u8>, Decoder) {
    let (Encoder::Protected(mut protector), decoder) = codecs(Protection::Encrypted, 2) else {
        unreachable!("version 2 has records")
    };
    let mut record = [&[0; CONTENTS_AT], contents].concat();
    protector.encrypt_record(&mut record);
    (record, decoder)
}

/// Decodes the first frame of a TCP byte stream.
pub(crate) fn receive(decoder: &mut Decoder, bytes: &[u8]) -> Result<Frame, ChannelError> {
    let Decoder::Protected(verifier) = decoder else {
        let frame = decode(bytes).ok_or(ChannelError::Closed)?;
        return decoder.finish(frame, BodyCheck::Checksum(Header::parse(&bytes[..HEADER_BYTES])?));
    };
    let record_bytes = protected::record_bytes(bytes, protected::RECORD_BYTES_MAX)?;
    let (record, rest) = bytes.split_at_checked(record_bytes).ok_or(ChannelError::Closed)?;
    let found = tcp::decode_record(verifier, record)?;
    let body = Buf::copy_from(rest.get(..found.body_bytes).ok_or(ChannelError::Closed)?).into();
    decoder.finish(Frame { body, ..found.frame }, found.check)
}

fn client() -> Principal {
    Principal::new(Role::Client, "client")
}

/// Tries the input as a frame, as the contents of a wrapped frame and of a record, as an RDMA
/// message and as a greeting's extension. Returns whether it is a valid frame.
pub fn fabric_frames(input: &[u8]) -> bool {
    if let Ok(caller) = GreetingExtension::decode(input) {
        assert!(caller.counterpart(1, 3) < 3);
    }
    crate::rdma::fuzz_message(input);
    let mut inner = input.to_vec();
    let prefix_at = inner.len().saturating_sub(1 + usize::from(*input.last().unwrap_or(&0)));
    fix_checksums(&mut inner[prefix_at..]);
    let tag = SessionSecret::new(&[1; 32])
        .frame_cipher(Protection::Encrypted, true, protected::TCP)
        .protect(&mut inner);
    let outer = Frame::request(0, 0, &tag, Buf::copy_from(&inner).into());
    let outer = encode(Frame { kind: Kind::Wrapped, ..outer });
    drop(receive(&mut codecs(Protection::Encrypted, 1).1, &outer));

    let mut bytes = input.to_vec();
    let is_fixed = fix_checksums(&mut bytes);
    let (record, mut decoder) =
        record_of(&bytes[..bytes.len().min(protected::RECORD_BYTES_MAX - CONTENTS_AT)]);
    drop(receive(&mut decoder, &[&record, input].concat()));
    for version in [1, 2] {
        let forgery = receive(&mut codecs(Protection::Encrypted, version).1, &bytes);
        assert!(forgery.is_err(), "a forgery has passed");
    }
    let frame = is_fixed.and_then(|()| decode(&bytes));
    let Some(frame) = frame.filter(|frame| frame.kind != Kind::Wrapped) else { return false };
    assert!(frame.body.len() <= BODY_MAX_BYTES);
    let authorizer = Authorizer::new(Guard::simulated(client()), ClusterId(1), &client());
    let answer = access::intercept(Some(&authorizer), &frame);
    if Op::from_number(frame.op).is_some() {
        assert!(answer.and_then(|it| it.refusal()).is_some(), "served without a capability");
    }
    let again = encode(frame.clone());
    for (protection, version) in
        [(Protection::Encrypted, 1), (Protection::Encrypted, 2), (Protection::Authenticated, 2)]
    {
        let (mut encoder, mut decoder) = codecs(protection, version);
        let sent = encoder.encode(&mut vec![frame.clone()]).into_contiguous();
        assert_eq!(encode(receive(&mut decoder, &sent).expect("it was just encoded")), again);
    }
    drop(Control::parse(decode(&again).expect("it was just encoded")));
    true
}

pub fn fabric_frames_seeds() -> Vec<Vec<u8>> {
    let claims = Claims {
        cluster: ClusterId(1),
        rights: right::WRITE,
        subject: client().subject(),
        ..<_>::default()
    };
    let capability = Buf::copy_from(Capability { claims, ..<_>::default() }.as_bytes());
    let write = || {
        Frame::request(
            Op::Write as u16,
            1,
            wire::Write::default().as_bytes(),
            Buf::copy_from(b"data").into(),
        )
    };
    let offer =
        Offer { rdma: Some(<_>::default()), no_rdma_reason: "none".into(), ..<_>::default() };
    [
        write().refused(wire::Code::Busy.into()),
        write(),
        Frame::request(Op::ShowCapabilities as u16, 0, &[0; 8], capability.into()),
        Frame::request(Op::Fetch as u16, 0, wire::Fetch::default().as_bytes(), BufList::new()),
        Control::Offer(offer).into_frame(),
    ]
    .map(encode)
    .into()
}

#[cfg(test)]
#[path = "../../fuzz/mangle.rs"]
mod mangle;

#[test]
fn mangled_frames_are_refused_or_survive_protection() {
    mangle::exercise(&fabric_frames_seeds(), 10_000, fabric_frames);
}
