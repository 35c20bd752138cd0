//! The format of the message in an RDMA SEND.

use std::collections::VecDeque;

use cairn_protocol::wire::items;
use cairn_reactor::{Buf, BufList, BufMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::credits::AckCounts;
use super::parts::Assembly;
use super::protected;
use super::pull::{LayoutChange, Pull};
use crate::channel::ChannelError;
use crate::channel::codec::{self, HEADER_BYTES, Header, PREFIX_BYTES_MAX};
use crate::channel::protected::{
    AnnouncedFrame, BodyAuth, BodyCheck, Decoder, Encoder, RECORD_BYTES_MAX,
};
use crate::frame::{BodyLayout, Frame, Split};
use crate::metrics::METRICS;
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, RemoteReadGrant, SLOT_BYTES};

/// The most pieces of a body that get a grant each. A body with more is copied into one piece.
pub(crate) const GRANTS_MAX: usize = 32;
pub(super) const FIRST_BYTES_MAX: usize =
    size_of::<Envelope>() + RECORD_BYTES_MAX + GRANTS_MAX * size_of::<RemoteReadGrant>();

const _: () = assert!(size_of::<Envelope>() + PREFIX_BYTES_MAX <= PREFIX_BYTES);
const _: () = assert!(FIRST_BYTES_MAX <= SLOT_BYTES);

/// Only reports the [`AckCounts`]. Any bytes after the prefix are filler.
pub(super) const ACK: u16 = 0;
/// A frame, whose body follows the prefix.
pub(super) const WHOLE: u16 = 1;
/// A frame, and after the prefix the grants for its body.
pub(super) const GRANTED: u16 = 2;
/// Like `GRANTED`, for a body of units whose blocks are to be gathered.
const GRANTED_UNITS: u16 = 3;
/// A frame, whose body follows in parts before any other frame.
const IN_PARTS: u16 = 4;
/// After the prefix, the next part of an `IN_PARTS` body.
pub(super) const PART: u16 = 5;

/// A message's first bytes. A frame's header and head follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Envelope {
    pub(super) acks: AckCounts,
    pub(super) form: u16,
    /// These two fields describe a split append, and are otherwise zero. But `body_bytes` also
    /// holds the length of a part, or of a protected ack's filler.
    units: u16,
    pub(super) body_bytes: u32,
}

impl Envelope {
    fn of(acks: AckCounts, frame: &Frame, grants: &[RemoteReadGrant]) -> Self {
        let (form, units, body_bytes) = match frame.layout {
            _ if grants.is_empty() => (WHOLE, 0, 0),
            BodyLayout::Units => (GRANTED_UNITS, 0, 0),
            BodyLayout::Split(split) => (GRANTED, split.units, split.body_bytes),
            _ => (GRANTED, 0, 0),
        };
        Self { acks, form, units, body_bytes }
    }
}

/// A protected copy of a frame. The original is kept, since it may have to be sent again over TCP.
pub(super) struct PreparedFrame {
    pub(super) frame: Frame,
    pub(super) auth: Option<BodyAuth>,
}

impl PreparedFrame {
    /// `frame` must be the next to be sent.
    pub(super) fn new(encoder: &mut Encoder, frame: &mut Frame) -> Option<Self> {
        match encoder {
            Encoder::Plain => None,
            Encoder::V1(protector) => Some(Self { frame: protector.wrap(frame), auth: None }),
            Encoder::Protected(protector) => {
                let mut frame = frame.clone();
                Some(Self { auth: protector.protect_body(&mut frame), frame })
            }
        }
    }
}

/// What a message carries besides its [`AckCounts`].
// It lives for one call, and a box would cost each frame an allocation.
#[allow(clippy::large_enum_variant)]
pub(super) enum Content {
    Ack,
    Frame(PendingFrame),
    Part(Buf),
}

impl Content {
    /// `rest` is what followed the prefix.
    pub(super) fn part(envelope: Envelope, rest: Buf) -> Result<Self, ChannelError> {
        match !rest.is_empty() && rest.len() == envelope.body_bytes as usize {
            true => Ok(Self::Part(rest)),
            false => Err(ChannelError::bad_frame("does not match its body")),
        }
    }
}

/// A received frame that is not delivered yet. Its body may still be in transit.
pub(super) struct PendingFrame {
    pub(super) frame: Frame,
    pub(super) check: BodyCheck,
    /// Both are `None` if the frame has its body.
    pub(super) pull: Option<Pull>,
    pub(super) parts: Option<Assembly>,
}

impl PendingFrame {
    /// The envelope's form says whether `body` or `grants` applies.
    pub(super) fn new(
        Envelope { form, units, body_bytes: laid_out_bytes, .. }: Envelope,
        AnnouncedFrame { frame, body_bytes, check }: AnnouncedFrame,
        body: Buf,
        grants: Option<impl ExactSizeIterator<Item = RemoteReadGrant>>,
    ) -> Result<Self, ChannelError> {
        let mismatch = || ChannelError::bad_frame("does not match its body");
        let change = match (form, units) {
            (WHOLE, _) if body.len() == body_bytes => {
                let frame = Frame { body: body.into(), ..frame };
                return Ok(Self { frame, check, pull: None, parts: None });
            }
            (IN_PARTS, _) if body.is_empty() && body_bytes > 0 => {
                let parts = Some(Assembly::new(body_bytes));
                return Ok(Self { frame, check, pull: None, parts });
            }
            (GRANTED, 0) => LayoutChange::None,
            (GRANTED, _) => LayoutChange::Scatter(Split { units, body_bytes: laid_out_bytes }),
            (GRANTED_UNITS, _) => LayoutChange::Gather,
            _ => return Err(mismatch()),
        };
        let grants = grants.filter(|grants| (1..=GRANTS_MAX).contains(&grants.len()));
        let pull = Pull::new(VecDeque::from_iter(grants.ok_or_else(mismatch)?), body_bytes, change);
        Ok(Self { frame, check, pull: Some(pull.ok_or_else(mismatch)?), parts: None })
    }
}

/// Whether the body goes in the SEND itself.
pub(super) fn is_small(encoder: &Encoder, frame: &Frame) -> bool {
    let at =
        if let Encoder::Protected(_) = encoder { protected::body_at(frame) } else { PREFIX_BYTES };
    at + frame.body.len() <= PREFIX_BYTES + MESSAGE_BYTES
        && !matches!(frame.layout, BodyLayout::Split(_))
}

/// Writes all of the next message but its filler, and returns its length.
pub(super) fn compose_ack(
    into: &mut [u8; FIRST_BYTES_MAX],
    encoder: &mut Encoder,
    acks: AckCounts,
    filler_bytes: usize,
) -> usize {
    let envelope = Envelope { acks, form: ACK, units: 0, body_bytes: 0 };
    if let Encoder::Protected(protector) = encoder {
        let body_bytes = filler_bytes.try_into().expect("a filler is short");
        return protected::compose(into, protector, Envelope { body_bytes, ..envelope }, None, &[]);
    }
    into[..size_of::<Envelope>()].copy_from_slice(envelope.as_bytes());
    size_of::<Envelope>()
}

/// Writes all of the next message but a small body, and returns its length.
pub(super) fn compose(
    into: &mut [u8; FIRST_BYTES_MAX],
    encoder: &mut Encoder,
    acks: AckCounts,
    (frame, auth): (&Frame, Option<BodyAuth>),
    grants: &[RemoteReadGrant],
) -> usize {
    compose_frame(into, encoder, Envelope::of(acks, frame, grants), (frame, auth), grants)
}

/// Writes the message that announces a frame whose body follows in parts, and returns its length.
pub(super) fn compose_in_parts(
    into: &mut [u8; FIRST_BYTES_MAX],
    encoder: &mut Encoder,
    acks: AckCounts,
    frame: (&Frame, Option<BodyAuth>),
) -> usize {
    let envelope = Envelope { acks, form: IN_PARTS, units: 0, body_bytes: 0 };
    compose_frame(into, encoder, envelope, frame, &[])
}

/// Writes what goes before a part, and returns its length.
pub(super) fn compose_part(
    into: &mut [u8; FIRST_BYTES_MAX],
    encoder: &mut Encoder,
    acks: AckCounts,
    part_bytes: usize,
) -> usize {
    let body_bytes = part_bytes.try_into().expect("a part is short");
    let envelope = Envelope { acks, form: PART, units: 0, body_bytes };
    if let Encoder::Protected(protector) = encoder {
        protected::compose(into, protector, envelope, None, &[]);
    } else {
        into[..size_of::<Envelope>()].copy_from_slice(envelope.as_bytes());
    }
    PREFIX_BYTES
}

fn compose_frame(
    into: &mut [u8; FIRST_BYTES_MAX],
    encoder: &mut Encoder,
    envelope: Envelope,
    (frame, auth): (&Frame, Option<BodyAuth>),
    grants: &[RemoteReadGrant],
) -> usize {
    if let Encoder::Protected(protector) = encoder {
        return protected::compose(into, protector, envelope, Some((frame, auth)), grants);
    }
    let (first, rest) = into.split_at_mut(size_of::<Envelope>());
    first.copy_from_slice(envelope.as_bytes());
    let bytes = size_of::<Envelope>() + codec::write_prefix(frame, rest);
    if frame.body.is_empty() {
        return bytes;
    }
    let end = PREFIX_BYTES + size_of_val(grants);
    into[PREFIX_BYTES..end].copy_from_slice(grants.as_bytes());
    end
}

/// Parses the next message, whose first [`PREFIX_BYTES`] were received into a separate buffer.
pub(super) fn parse(
    decoder: &mut Decoder,
    prefix: &[u8],
    rest: Buf,
) -> Result<(AckCounts, Content), ChannelError> {
    if let Decoder::Protected(verifier) = decoder {
        return protected::parse(verifier, prefix, rest);
    }
    let cut = || ChannelError::bad_frame("is cut short");
    let (envelope, prefix) = Envelope::read_from_prefix(prefix).map_err(|_| cut())?;
    match envelope.form {
        ACK => return Ok((envelope.acks, Content::Ack)),
        PART => return Ok((envelope.acks, Content::part(envelope, rest)?)),
        _ => {}
    }
    let header = Header::parse(prefix.get(..HEADER_BYTES).ok_or_else(cut)?)?;
    let frame = header.verify(prefix.get(..header.prefix_bytes()).ok_or_else(cut)?)?;
    let (body_bytes, check) = (header.body_bytes(), BodyCheck::Checksum(header));
    let announced = AnnouncedFrame { frame, body_bytes, check };
    let pending = PendingFrame::new(envelope, announced, rest.clone(), items(&rest))?;
    Ok((envelope.acks, Content::Frame(pending)))
}

/// Gets a body into at most `pieces_max` pieces of registered memory, copying only what it must.
/// Returns false if registered memory has run out.
pub(super) fn stage(frame: &mut Frame, pieces_max: usize) -> bool {
    if frame.body.iter().len() > pieces_max {
        frame.lay_out();
    }
    let pieces = frame.body.iter().as_slice();
    let staged: Option<BufList> = if pieces.len() > pieces_max {
        pinned_copy(pieces).map(BufList::from)
    } else if pieces.iter().all(Buf::is_pinned) {
        return true;
    } else {
        let reachable = |piece: &Buf| match piece.is_pinned() {
            true => Some(piece.clone()),
            false => pinned_copy(std::slice::from_ref(piece)),
        };
        pieces.iter().map(reachable).collect()
    };
    staged.map(|staged| frame.body = staged).is_some()
}

fn pinned_copy(pieces: &[Buf]) -> Option<Buf> {
    let mut copy = BufMut::pinned(pieces.iter().map(|piece| piece.len()).sum())?;
    let mut at = 0;
    for piece in pieces {
        copy[at..at + piece.len()].copy_from_slice(piece);
        at += piece.len();
    }
    METRICS.copied.staging.inc_by(at as u64);
    Some(copy.freeze())
}

/// Tries the input as a message, and as the contents of a protected message's record.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz_message(input: &[u8]) {
    let mut message = input.to_vec();
    message.get_mut(size_of::<Envelope>()..).and_then(crate::fuzz::fix_checksums);
    let (record, verifier) = crate::fuzz::record_of(&message[..message.len().min(600)]);
    for (mut decoder, message) in [(Decoder::Plain, message), (verifier, record)] {
        let (prefix, rest) = message.split_at(message.len().min(PREFIX_BYTES));
        if let Ok((_, Content::Frame(PendingFrame { pull: Some(pull), .. }))) =
            parse(&mut decoder, prefix, Buf::copy_from(rest))
        {
            assert!(pull.body_bytes() <= cairn_protocol::wire::BODY_MAX_BYTES + PREFIX_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use cairn_protocol::unit::UNIT_BYTES;
    use cairn_protocol::wire::{BODY_MAX_BYTES, Op};

    use super::*;

    #[test]
    fn no_damaged_message_leads_a_read_outside_its_buffer() {
        let lengths = [8192, 4096, 3 * 48];
        let body = lengths.iter().map(|&bytes| BufMut::zeroed(bytes as usize).freeze()).collect();
        let layout = BodyLayout::Split(Split { units: 3, body_bytes: 16_384 });
        let frame = Frame { layout, ..Frame::request(Op::Append as u16, 0, b"head", body) };
        let grants = lengths.map(|bytes| RemoteReadGrant { address: 0, key: 0, bytes });
        let mut intact = [0; FIRST_BYTES_MAX];
        let bytes = compose(
            &mut intact,
            &mut Encoder::Plain,
            AckCounts::default(),
            (&frame, None),
            &grants,
        );
        let body_bytes = |message: &[u8]| {
            let (prefix, rest) = message.split_at(message.len().min(PREFIX_BYTES));
            match parse(&mut Decoder::Plain, prefix, Buf::copy_from(rest)) {
                Ok((_, Content::Frame(PendingFrame { pull: Some(pull), .. }))) => {
                    Some(pull.body_bytes())
                }
                _ => None,
            }
        };
        assert_eq!(body_bytes(&intact[..bytes]), Some(16_384));
        (0..bytes).for_each(|cut| assert_eq!(body_bytes(&intact[..cut]), None));
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let mut damaged = intact;
            (0..rng.u8(1..4)).for_each(|_| damaged[rng.usize(..bytes)] = rng.u8(..));
            let found = body_bytes(&damaged[..bytes]);
            assert!(found.is_none_or(|bytes| (3 * UNIT_BYTES..=BODY_MAX_BYTES).contains(&bytes)));
        }
    }
}
