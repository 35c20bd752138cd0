//! RDMA messages on a protected channel: a record, and then any small body, part or filler.
//!
//! The record holds all that the receiver acts on: the ack counts, the frame's description and the
//! grants. So a forged message cannot return a credit, revoke a grant or start a READ.

use cairn_protocol::wire::items;
use cairn_reactor::Buf;
use zerocopy::{FromBytes, IntoBytes};

use super::credits::Tally;
use super::message::{Arrival, Content, Envelope, FIRST_BYTES_MAX, NOTE, PART, WHOLE};
use crate::channel::ChannelError;
use crate::channel::sealed::{self, Announced, CONTENTS_AT, Opener, SealInfo, Sealer};
use crate::frame::Frame;
use crate::verbs::{Loan, PREFIX_BYTES};

/// Where a body in the SEND begins, after a record that describes `frame`. Only an unusually long
/// head takes that past the prefix.
pub(super) fn body_at(frame: &Frame) -> usize {
    PREFIX_BYTES.max(CONTENTS_AT + size_of::<Envelope>() + sealed::description_bytes(frame))
}

/// Writes all of the next message but a small body or the filler, and returns its length.
pub(super) fn compose(
    into: &mut [u8; FIRST_BYTES_MAX],
    sealer: &mut Sealer,
    envelope: Envelope,
    frame: Option<(&Frame, Option<SealInfo>)>,
    loans: &[Loan],
) -> usize {
    let mut at = CONTENTS_AT + size_of::<Envelope>();
    into[CONTENTS_AT..at].copy_from_slice(envelope.as_bytes());
    at += frame.map_or(0, |(frame, info)| sealed::describe(frame, info, &mut into[at..]));
    let end = at + size_of_val(loans);
    into[at..end].copy_from_slice(loans.as_bytes());
    sealer.close(&mut into[..end]);
    match frame {
        Some((frame, _)) if envelope.form == WHOLE && !frame.body.is_empty() => body_at(frame),
        _ => end,
    }
}

pub(super) fn parse(
    opener: &mut Opener,
    prefix: &[u8],
    rest: Buf,
) -> Result<(Tally, Content), ChannelError> {
    let message_bytes = prefix.len() + rest.len();
    let record_bytes = sealed::record_bytes(prefix, message_bytes.min(FIRST_BYTES_MAX))?;
    let (mut record, in_prefix) = ([0; FIRST_BYTES_MAX], record_bytes.min(prefix.len()));
    let in_rest = record_bytes - in_prefix;
    record[..in_prefix].copy_from_slice(&prefix[..in_prefix]);
    record[in_prefix..record_bytes].copy_from_slice(&rest[..in_rest]);
    let contents = opener.open(&mut record[..record_bytes])?;

    let cut = || ChannelError::bad_frame("is cut short");
    let (envelope, contents) = Envelope::read_from_prefix(contents).map_err(|_| cut())?;
    if envelope.form == NOTE {
        // The filler's length makes an ack a probe, so the record must confirm that length.
        let is_whole = message_bytes - record_bytes == envelope.body_bytes as usize;
        return if is_whole { Ok((envelope.tally, Content::Note)) } else { Err(sealed::forged()) };
    } else if envelope.form == PART {
        return Ok((envelope.tally, Content::part(envelope, rest)?));
    }
    let (announced, loans) = Announced::parse(contents)?;
    let body = rest.slice(in_rest..);
    let arrival = Arrival::new(envelope, announced, body, items::<Loan>(loans))?;
    Ok((envelope.tally, Content::Frame(arrival)))
}
