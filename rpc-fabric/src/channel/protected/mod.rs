//! Encodes and decodes frames under the protections `authenticated` and `encrypted`.
//!
//! A *record* is a length, a tag and encrypted contents. It verifies only as the next record of its
//! channel. It holds a frame's header and head, and the key and tag of the body. The body follows
//! at its original length, so it can be received into its final buffer and verified there.

mod body;
pub(crate) mod v1;

use cairn_protocol::Level;
use cairn_reactor::BufList;
use cairn_security::{BodyCipher, MessageCipher, Protection, SessionSecret, TAG_BYTES};
use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use super::ChannelError;
use super::codec::{self, HEADER_BYTES, Header, PREFIX_BYTES_MAX};
use crate::frame::{BodyAuth, Frame, Kind};

/// The channel number of a connection's TCP channel. RDMA channels have other numbers.
pub(crate) const TCP: u64 = 0;
const LENGTH_BYTES: usize = size_of::<u16>();
/// Where a record's contents begin.
pub(crate) const CONTENTS_AT: usize = LENGTH_BYTES + TAG_BYTES;
/// The longest record that holds a frame and nothing else.
pub(crate) const RECORD_BYTES_MAX: usize = CONTENTS_AT + PREFIX_BYTES_MAX + size_of::<BodyAuth>();

/// The secret and settings from which a connection's channels derive their keys.
#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) secret: SessionSecret,
    pub(crate) protection: Protection,
    pub(crate) is_caller: bool,
    /// The connection's version, which chooses the format.
    pub(crate) version: Level,
}

/// Encodes, and if need be protects, the frames that one end of a channel sends.
pub(crate) enum Encoder {
    Plain,
    V1(Box<MessageCipher>),
    Protected(Box<Protector>),
}

/// Verifies, and if need be decrypts, the frames that one end of a channel receives.
pub(crate) enum Decoder {
    Plain,
    V1(Box<MessageCipher>),
    Protected(Box<Verifier>),
}

impl Keys {
    /// Whether each body is encrypted into a new buffer, in the layout that its receiver wants.
    pub(crate) fn lays_out_bodies(&self) -> bool {
        self.protection == Protection::Encrypted && self.version > Level::FIRST
    }
}

impl Encoder {
    /// Call it at most once for each `channel` of a connection, or nonces would repeat.
    pub(crate) fn new(keys: Option<&Keys>, channel: u64) -> Self {
        let Some(&Keys { ref secret, protection, is_caller, version }) = keys else {
            return Self::Plain;
        };
        if version == Level::FIRST {
            return Self::V1(Box::new(secret.frame_cipher(protection, is_caller, channel)));
        }
        Self::Protected(Box::new(Protector {
            records: secret.record_cipher(is_caller, channel),
            bodies: secret.body_cipher(is_caller, channel),
            encrypts: protection == Protection::Encrypted,
        }))
    }

    /// Empties `batch` into the buffers of one vectored send, which must be the channel's next.
    pub(crate) fn encode(&mut self, batch: &mut Vec<Frame>) -> BufList {
        match self {
            Self::Plain => batch.iter_mut().for_each(Frame::lay_out),
            Self::V1(cipher) => batch.iter_mut().for_each(|frame| *frame = v1::wrap(cipher, frame)),
            Self::Protected(protector) => return protector.encode(batch),
        }
        codec::encode(batch)
    }
}

impl Decoder {
    /// `channel` is the peer's number for the channel.
    pub(crate) fn new(keys: Option<&Keys>, channel: u64) -> Self {
        let Some(keys) = keys else { return Self::Plain };
        if keys.version == Level::FIRST {
            let cipher = keys.secret.frame_cipher(keys.protection, !keys.is_caller, channel);
            return Self::V1(Box::new(cipher));
        }
        Self::Protected(Box::new(Verifier(keys.secret.record_cipher(!keys.is_caller, channel))))
    }

    /// Verifies a frame whose body has arrived, and returns it decrypted and unwrapped.
    #[inline]
    pub(crate) fn finish(&mut self, frame: Frame, check: BodyCheck) -> Result<Frame, ChannelError> {
        let frame = match check {
            BodyCheck::Checksum(header) => {
                // A body arrives in one piece.
                header.check_body(frame.body.iter().next().map_or(&[], |body| body))?;
                frame
            }
            BodyCheck::Auth(Some(info)) => info.verify(frame)?,
            BodyCheck::Auth(None) => frame,
        };
        match (self, frame.kind == Kind::Wrapped) {
            (Self::V1(cipher), true) => v1::unwrap_frame(cipher, frame),
            (Self::V1(_), false) => Err(ChannelError::forged()),
            (_, true) => Err(ChannelError::not_agreed()),
            (_, false) => Ok(frame),
        }
    }
}

/// What a body is checked against.
#[derive(Clone, Copy)]
pub(crate) enum BodyCheck {
    Checksum(Header),
    /// `None` if there is no body.
    Auth(Option<BodyAuth>),
}

/// Protects the records and bodies of one direction of a channel.
pub(crate) struct Protector {
    records: MessageCipher,
    bodies: BodyCipher,
    encrypts: bool,
}

impl Protector {
    /// Authenticates the frame's body, or replaces it with ciphertext. `None` if it has no body.
    pub(crate) fn protect_body(&mut self, frame: &mut Frame) -> Option<BodyAuth> {
        (!frame.body.is_empty()).then(|| match self.encrypts {
            true => body::encrypt(&mut self.bodies, frame),
            false => body::authenticate(&mut self.bodies, frame),
        })
    }

    /// Encrypts the bytes from [`CONTENTS_AT`] on into a record, which must be the next to be sent.
    pub(crate) fn encrypt_record(&mut self, record: &mut [u8]) {
        let length = u16::try_from(record.len()).expect("a record is short");
        let (front, contents) = record.split_at_mut(CONTENTS_AT);
        front[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        front[LENGTH_BYTES..].copy_from_slice(&self.records.protect(contents));
    }

    fn encode(&mut self, batch: &mut Vec<Frame>) -> BufList {
        let protect = |frame: &mut Frame| {
            let info = self.protect_body(frame);
            frame.lay_out();
            info
        };
        let mut infos = batch.iter_mut().map(protect).collect::<SmallVec<[_; 32]>>().into_iter();
        let record_bytes = |frame: &Frame| CONTENTS_AT + description_bytes(frame);
        codec::encode_with(batch, record_bytes, |frame, record| {
            describe(frame, infos.next().flatten(), &mut record[CONTENTS_AT..]);
            self.encrypt_record(record);
        })
    }
}

pub(crate) fn description_bytes(frame: &Frame) -> usize {
    HEADER_BYTES + frame.head.len() + if frame.body.is_empty() { 0 } else { size_of::<BodyAuth>() }
}

/// Writes a frame's header, head and [`BodyAuth`] into a record, and returns their length.
pub(crate) fn describe(frame: &Frame, info: Option<BodyAuth>, into: &mut [u8]) -> usize {
    let at = codec::write_protected_prefix(frame, into);
    let info = info.as_ref().map_or(&[][..], IntoBytes::as_bytes);
    into[at..at + info.len()].copy_from_slice(info);
    assert_eq!(at + info.len(), description_bytes(frame), "only a body has a tag");
    at + info.len()
}

/// A frame whose body has yet to arrive.
pub(crate) struct AnnouncedFrame {
    pub(crate) frame: Frame,
    pub(crate) body_bytes: usize,
    pub(crate) check: BodyCheck,
}

impl AnnouncedFrame {
    /// Verifies a header and a head that no record protects.
    #[inline]
    pub(crate) fn plain(header: Header, prefix: &[u8]) -> Result<Self, ChannelError> {
        let (frame, body_bytes) = (header.verify(prefix)?, header.body_bytes());
        Ok(Self { frame, body_bytes, check: BodyCheck::Checksum(header) })
    }

    /// Parses the start of a record's contents, and also returns the remaining contents.
    pub(crate) fn parse(contents: &[u8]) -> Result<(Self, &[u8]), ChannelError> {
        let (header, prefix, rest) = Header::split(contents)?;
        let (frame, body_bytes) = (header.verify_protected(prefix)?, header.body_bytes());
        if body_bytes == 0 {
            return Ok((Self { frame, body_bytes, check: BodyCheck::Auth(None) }, rest));
        }
        let (auth, rest) =
            BodyAuth::read_from_prefix(rest).map_err(|_| ChannelError::cut_short())?;
        Ok((Self { frame, body_bytes, check: BodyCheck::Auth(Some(auth)) }, rest))
    }
}

/// Verifies and decrypts the records of one direction of a channel.
pub(crate) struct Verifier(MessageCipher);

/// The length of the record at the start of `bytes`. Fails if it exceeds `bytes_max`.
pub(crate) fn record_bytes(bytes: &[u8], bytes_max: usize) -> Result<usize, ChannelError> {
    let length = bytes.first_chunk().map(|length| usize::from(u16::from_le_bytes(*length)));
    length
        .filter(|length| (CONTENTS_AT..=bytes_max).contains(length))
        .ok_or_else(ChannelError::forged)
}

impl Verifier {
    /// Decrypts the next record in place, and returns its contents.
    pub(crate) fn decrypt_record<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<&'a [u8], ChannelError> {
        let (front, contents) = record.split_at_mut(CONTENTS_AT);
        let tag = *front.last_chunk().expect("a tag");
        if self.0.unprotect(contents, tag) { Ok(contents) } else { Err(ChannelError::forged()) }
    }
}

#[cfg(test)]
pub(crate) mod tests;
