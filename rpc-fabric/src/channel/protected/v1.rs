//! Protection on a link of version 1, which wraps each frame in another.
//!
//! The outer frame's head is the tag. Its body is the inner frame's body, header and head, and one
//! byte for the length of the last two. The body comes first so that it stays aligned.

use cairn_reactor::{BufList, BufMut};
use cairn_security::{MessageCipher, TAG_BYTES};

use crate::channel::ChannelError;
use crate::channel::codec::{self, GROWTH_BYTES_MAX, Header};
use crate::frame::{Frame, Kind, fill};
use crate::metrics::METRICS;

/// The result must be the next frame to be sent. It is a copy, so `frame` can be sent again.
pub(crate) fn wrap(cipher: &mut MessageCipher, frame: &mut Frame) -> Frame {
    frame.lay_out();
    let mut prefix = [0; GROWTH_BYTES_MAX];
    let prefix_bytes = codec::write_prefix(frame, &mut prefix);
    prefix[prefix_bytes] = prefix_bytes.try_into().expect("a prefix is short");
    let parts = frame.body.iter().map(|piece| &**piece).chain([&prefix[..=prefix_bytes]]);
    let mut whole = fill(BufMut::new(frame.body.len() + prefix_bytes + 1), parts);
    let tag = cipher.protect(&mut whole);
    METRICS.sealed_bytes.inc_by(whole.len() as u64);
    Frame { kind: Kind::Wrapped, ..Frame::request(0, 0, &tag, whole.into()) }
}

/// Verifies the next frame of a channel, and returns the frame within it.
pub(super) fn unwrap_frame(
    cipher: &mut MessageCipher,
    outer: Frame,
) -> Result<Frame, ChannelError> {
    let tag: [u8; TAG_BYTES] = *outer.head.first_chunk().ok_or_else(ChannelError::forged)?;
    let whole = outer.body.into_contiguous().try_into_mut();
    let mut whole = whole.unwrap_or_else(|shared| BufMut::copy_from(&shared));
    if !cipher.unprotect(&mut whole, tag) {
        return Err(ChannelError::forged());
    }
    let cut = ChannelError::cut_short;
    let (&prefix_bytes, rest) = whole.split_last().ok_or_else(cut)?;
    let body_bytes = rest.len().checked_sub(prefix_bytes.into()).ok_or_else(cut)?;
    let (body, prefix) = rest.split_at(body_bytes);
    let header = Header::parse(prefix)?;
    if (header.prefix_bytes(), header.body_bytes()) != (prefix.len(), body_bytes) {
        return Err(cut());
    }
    let frame = header.verify(prefix)?;
    if frame.kind == Kind::Wrapped {
        return Err(ChannelError::not_agreed());
    }
    header.check_body(body)?;
    whole.truncate(body_bytes);
    Ok(Frame { body: BufList::from(whole), ..frame })
}
