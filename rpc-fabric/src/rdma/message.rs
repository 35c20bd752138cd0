//! The format of the message in an RDMA SEND.
//!
//! On a protected channel a message is a record, and then any small body, part or filler. The
//! record holds all that the receiver acts on: the ack counts, the frame's description and the
//! grants. So a forged message cannot return a credit, revoke a grant or start a READ.

use std::collections::VecDeque;

use cairn_protocol::wire::items;
use cairn_reactor::{Buf, BufList, BufMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::credits::AckCounts;
use super::parts::Assembly;
use super::pull::{LayoutChange, Pull};
use crate::channel::ChannelError;
use crate::channel::codec::{self, Header, PREFIX_BYTES_MAX};
use crate::channel::protected::{
    self, AnnouncedFrame, BodyCheck, CONTENTS_AT, Decoder, Encoder, RECORD_BYTES_MAX, Verifier, v1,
};
use crate::frame::{BodyAuth, BodyLayout, Frame, GRANTS_MAX, Split, fill};
use crate::metrics::METRICS;
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, RemoteReadGrant, SLOT_BYTES};

const FIRST_BYTES_MAX: usize =
    size_of::<Envelope>() + RECORD_BYTES_MAX + GRANTS_MAX * size_of::<RemoteReadGrant>();

const _: () = assert!(size_of::<Envelope>() + PREFIX_BYTES_MAX <= PREFIX_BYTES);
const _: () = assert!(FIRST_BYTES_MAX <= SLOT_BYTES);

/// Only reports the [`AckCounts`]. Any bytes after the prefix are filler.
const ACK: u16 = 0;
/// A frame, whose body follows the prefix.
const WHOLE: u16 = 1;
/// A frame, and after the prefix the grants for its body.
const GRANTED: u16 = 2;
/// Like `GRANTED`, for a body of units whose blocks are to be gathered.
const GRANTED_UNITS: u16 = 3;
/// A frame, whose body follows in parts before any other frame.
const IN_PARTS: u16 = 4;
/// After the prefix, the next part of an `IN_PARTS` body.
const PART: u16 = 5;

/// A message's first bytes. A frame's header and head follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Envelope {
    acks: AckCounts,
    form: u16,
    /// These two fields describe a split append, and are otherwise zero. But `body_bytes` also
    /// holds the length of a part, or of a protected ack's filler.
    units: u16,
    body_bytes: u32,
}

impl Envelope {
    fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), ChannelError> {
        Self::read_from_prefix(bytes).map_err(|_| ChannelError::cut_short())
    }

    /// `rest` is what followed the prefix.
    fn part(self, rest: Buf) -> Result<Content, ChannelError> {
        if rest.is_empty() || rest.len() != self.body_bytes as usize {
            return Err(ChannelError::bad_frame("does not match its body"));
        }
        Ok(Content::Part(rest))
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
            Encoder::V1(cipher) => Some(Self { frame: v1::wrap(cipher, frame), auth: None }),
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
    fn new(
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

    /// Gives the frame the body that its parts have formed. Returns false if any are still to come.
    #[inline]
    pub(super) fn finish_parts(&mut self) -> bool {
        let Some(parts) = &mut self.parts else { return true };
        let Some(body) = parts.finish() else { return false };
        self.frame.body = body.into();
        true
    }
}

/// Where a body in the SEND begins, after a record that describes `frame`. Only an unusually long
/// head takes that past the prefix.
fn protected_body_at(frame: &Frame) -> usize {
    PREFIX_BYTES.max(CONTENTS_AT + size_of::<Envelope>() + protected::description_bytes(frame))
}

/// Whether the body goes in the SEND itself.
pub(super) fn is_small(encoder: &Encoder, frame: &Frame) -> bool {
    let at =
        if let Encoder::Protected(_) = encoder { protected_body_at(frame) } else { PREFIX_BYTES };
    at + frame.body.len() <= PREFIX_BYTES + MESSAGE_BYTES
        && !matches!(frame.layout, BodyLayout::Split(_))
}

/// Writes the first bytes of a channel's next message: all but a small body, a part or filler.
pub(super) struct Composer<'a> {
    encoder: &'a mut Encoder,
    envelope: Envelope,
    bytes: [u8; FIRST_BYTES_MAX],
}

impl<'a> Composer<'a> {
    #[inline]
    pub(super) fn new(encoder: &'a mut Encoder, acks: AckCounts) -> Self {
        let envelope = Envelope { acks, form: ACK, units: 0, body_bytes: 0 };
        Self { encoder, envelope, bytes: [0; FIRST_BYTES_MAX] }
    }

    pub(super) fn ack(&mut self, filler_bytes: usize) -> &[u8] {
        if let Encoder::Protected(_) = self.encoder {
            self.envelope.body_bytes = filler_bytes.try_into().expect("a filler is short");
        }
        self.write(None, &[])
    }

    /// A frame with the grants for its body. Without grants, the body follows in the same SEND.
    pub(super) fn frame(
        &mut self,
        frame: &Frame,
        auth: Option<BodyAuth>,
        grants: &[RemoteReadGrant],
    ) -> &[u8] {
        (self.envelope.form, self.envelope.units, self.envelope.body_bytes) = match frame.layout {
            _ if grants.is_empty() => (WHOLE, 0, 0),
            BodyLayout::Units => (GRANTED_UNITS, 0, 0),
            BodyLayout::Split(split) => (GRANTED, split.units, split.body_bytes),
            _ => (GRANTED, 0, 0),
        };
        self.write(Some((frame, auth)), grants)
    }

    /// Announces a frame whose body follows in parts.
    pub(super) fn frame_in_parts(&mut self, frame: &Frame, auth: Option<BodyAuth>) -> &[u8] {
        self.envelope.form = IN_PARTS;
        self.write(Some((frame, auth)), &[])
    }

    pub(super) fn part(&mut self, part_bytes: usize) -> &[u8] {
        self.envelope.form = PART;
        self.envelope.body_bytes = part_bytes.try_into().expect("a part is short");
        self.write(None, &[]);
        &self.bytes[..PREFIX_BYTES]
    }

    fn write(
        &mut self,
        frame: Option<(&Frame, Option<BodyAuth>)>,
        grants: &[RemoteReadGrant],
    ) -> &[u8] {
        let (into, envelope) = (&mut self.bytes, &self.envelope);
        let with_body = frame.map(|(frame, _)| frame).filter(|frame| !frame.body.is_empty());
        let Encoder::Protected(protector) = self.encoder else {
            let mut end = put(into, 0, envelope.as_bytes());
            end += frame.map_or(0, |(frame, _)| codec::write_prefix(frame, &mut into[end..]));
            if with_body.is_some() {
                end = put(into, PREFIX_BYTES, grants.as_bytes());
            }
            return &into[..end];
        };
        let mut end = put(into, CONTENTS_AT, envelope.as_bytes());
        end += frame.map_or(0, |(frame, auth)| protected::describe(frame, auth, &mut into[end..]));
        end = put(into, end, grants.as_bytes());
        protector.encrypt_record(&mut into[..end]);
        &into[..with_body.filter(|_| envelope.form == WHOLE).map_or(end, protected_body_at)]
    }
}

/// Copies `bytes` to the offset `at`, and returns where they end.
fn put(into: &mut [u8], at: usize, bytes: &[u8]) -> usize {
    into[at..at + bytes.len()].copy_from_slice(bytes);
    at + bytes.len()
}

/// Parses the next message, whose first [`PREFIX_BYTES`] were received into a separate buffer.
pub(super) fn parse(
    decoder: &mut Decoder,
    prefix: &[u8],
    rest: Buf,
) -> Result<(AckCounts, Content), ChannelError> {
    if let Decoder::Protected(verifier) = decoder {
        return parse_protected(verifier, prefix, rest);
    }
    let (envelope, prefix) = Envelope::parse(prefix)?;
    let content = match envelope.form {
        ACK => Content::Ack,
        PART => envelope.part(rest)?,
        _ => {
            let (header, prefix, _) = Header::split(prefix)?;
            let announced = AnnouncedFrame::plain(header, prefix)?;
            Content::Frame(PendingFrame::new(envelope, announced, rest.clone(), items(&rest))?)
        }
    };
    Ok((envelope.acks, content))
}

fn parse_protected(
    verifier: &mut Verifier,
    prefix: &[u8],
    rest: Buf,
) -> Result<(AckCounts, Content), ChannelError> {
    let message_bytes = prefix.len() + rest.len();
    let record_bytes = protected::record_bytes(prefix, message_bytes.min(FIRST_BYTES_MAX))?;
    let (mut record, in_prefix) = ([0; FIRST_BYTES_MAX], record_bytes.min(prefix.len()));
    let in_rest = record_bytes - in_prefix;
    record[..in_prefix].copy_from_slice(&prefix[..in_prefix]);
    record[in_prefix..record_bytes].copy_from_slice(&rest[..in_rest]);
    let contents = verifier.decrypt_record(&mut record[..record_bytes])?;

    let (envelope, contents) = Envelope::parse(contents)?;
    let content = match envelope.form {
        // The filler's length makes an ack a probe, so the record must confirm that length.
        ACK if message_bytes - record_bytes == envelope.body_bytes as usize => Content::Ack,
        ACK => return Err(ChannelError::forged()),
        PART => envelope.part(rest)?,
        _ => {
            let (announced, grants) = AnnouncedFrame::parse(contents)?;
            let body = rest.slice(in_rest..);
            Content::Frame(PendingFrame::new(envelope, announced, body, items(grants))?)
        }
    };
    Ok((envelope.acks, content))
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
    let copy = BufMut::pinned(pieces.iter().map(|piece| piece.len()).sum())?;
    METRICS.copied.staging.inc_by(copy.len() as u64);
    Some(fill(copy, pieces.iter().map(|piece| &**piece)).freeze())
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
        let mut encoder = Encoder::Plain;
        let intact =
            Composer::new(&mut encoder, AckCounts::default()).frame(&frame, None, &grants).to_vec();
        let bytes = intact.len();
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
            let mut damaged = intact.clone();
            (0..rng.u8(1..4)).for_each(|_| damaged[rng.usize(..bytes)] = rng.u8(..));
            let found = body_bytes(&damaged[..bytes]);
            assert!(found.is_none_or(|bytes| (3 * UNIT_BYTES..=BODY_MAX_BYTES).contains(&bytes)));
        }
    }
}
