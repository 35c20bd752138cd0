//! RDMA messages on a protected channel: a record, and then any small body, part or filler.
//!
//! The record holds all that the receiver acts on: the ack counts, the frame's description and the
//! grants. So a forged message cannot return a credit, revoke a grant or start a READ.

use cairn_protocol::wire::items;
use cairn_reactor::Buf;
use zerocopy::{FromBytes, IntoBytes};

use super::credits::AckCounts;
use super::message::{ACK, Content, Envelope, FIRST_BYTES_MAX, PART, PendingFrame, WHOLE};
use crate::channel::ChannelError;
use crate::channel::protected::{self, AnnouncedFrame, BodyAuth, CONTENTS_AT, Protector, Verifier};
use crate::frame::Frame;
use crate::verbs::{PREFIX_BYTES, RemoteReadGrant};

/// Where a body in the SEND begins, after a record that describes `frame`. Only an unusually long
/// head takes that past the prefix.
pub(super) fn body_at(frame: &Frame) -> usize {
    PREFIX_BYTES.max(CONTENTS_AT + size_of::<Envelope>() + protected::description_bytes(frame))
}

/// Writes all of the next message but a small body or the filler, and returns its length.
pub(super) fn compose(
    into: &mut [u8; FIRST_BYTES_MAX],
    protector: &mut Protector,
    envelope: Envelope,
    frame: Option<(&Frame, Option<BodyAuth>)>,
    grants: &[RemoteReadGrant],
) -> usize {
    let mut at = CONTENTS_AT + size_of::<Envelope>();
    into[CONTENTS_AT..at].copy_from_slice(envelope.as_bytes());
    at += frame.map_or(0, |(frame, info)| protected::describe(frame, info, &mut into[at..]));
    let end = at + size_of_val(grants);
    into[at..end].copy_from_slice(grants.as_bytes());
    protector.encrypt_record(&mut into[..end]);
    match frame {
        Some((frame, _)) if envelope.form == WHOLE && !frame.body.is_empty() => body_at(frame),
        _ => end,
    }
}

pub(super) fn parse(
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

    let cut = || ChannelError::bad_frame("is cut short");
    let (envelope, contents) = Envelope::read_from_prefix(contents).map_err(|_| cut())?;
    if envelope.form == ACK {
        // The filler's length makes an ack a probe, so the record must confirm that length.
        let is_whole = message_bytes - record_bytes == envelope.body_bytes as usize;
        return if is_whole { Ok((envelope.acks, Content::Ack)) } else { Err(protected::forged()) };
    } else if envelope.form == PART {
        return Ok((envelope.acks, Content::part(envelope, rest)?));
    }
    let (announced, grants) = AnnouncedFrame::parse(contents)?;
    let body = rest.slice(in_rest..);
    let pending = PendingFrame::new(envelope, announced, body, items::<RemoteReadGrant>(grants))?;
    Ok((envelope.acks, Content::Frame(pending)))
}
