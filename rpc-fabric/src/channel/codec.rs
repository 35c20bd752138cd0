//! Frames as bytes: a header, the head, then the body.

use std::mem;

use cairn_protocol::crc32c;
use cairn_protocol::wire::{BODY_MAX_BYTES, HEAD_MAX_BYTES, Op};
use cairn_reactor::{Buf, BufList, BufMut};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ChannelError;
use crate::frame::{Frame, Kind, ServerTime};

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
pub(crate) const PREFIX_BYTES_MAX: usize = HEADER_BYTES + HEAD_MAX_BYTES;
/// The most that wrapping its frame adds to a body.
pub(crate) const GROWTH_BYTES_MAX: usize = PREFIX_BYTES_MAX + 1;
/// Copying a piece up to this long is cheaper than another entry in a vectored send.
const COALESCE_BYTES_MAX: usize = 1024;

const KIND_REQUEST: u8 = 1;
const KIND_REPLY: u8 = 2;
const KIND_REFUSAL: u8 = 3;
const KIND_CONTROL: u8 = 4;
const KIND_WRAPPED: u8 = 5;
const FLAG_BODY_CRC: u8 = 1;

/// The fixed first bytes of a frame on the wire.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    /// Covers the rest of the header, and the head.
    crc: u32,
    kind: u8,
    flags: u8,
    head_bytes: u16,
    id: u64,
    op: u16,
    code: u16,
    thread: u16,
    reserved: u16,
    body_bytes: u32,
    body_crc: u32,
}

/// Whether the body needs the fabric's checksum. Blocks have their own, from end to end.
fn needs_body_crc(kind: Kind, op: u16) -> bool {
    !matches!(
        (kind, Op::from_number(op)),
        (Kind::Request, Some(Op::Append | Op::Write) | None)
            | (Kind::Reply, Some(Op::Fetch | Op::Read))
            | (Kind::Wrapped, _)
    )
}

impl Header {
    fn for_frame(frame: &Frame, is_protected: bool) -> Self {
        let (kind, code) = match frame.kind {
            Kind::Request => (KIND_REQUEST, 0),
            Kind::Reply => (KIND_REPLY, frame.server_time.0),
            Kind::Refusal(code) => (KIND_REFUSAL, code),
            Kind::Control => (KIND_CONTROL, 0),
            Kind::Wrapped => (KIND_WRAPPED, 0),
        };
        let summed =
            !is_protected && !frame.body.is_empty() && needs_body_crc(frame.kind, frame.op);
        Self {
            crc: 0,
            kind,
            flags: if summed { FLAG_BODY_CRC } else { 0 },
            head_bytes: frame.head.len().try_into().expect("heads are bounded"),
            id: frame.id,
            op: frame.op,
            code,
            thread: frame.thread,
            reserved: 0,
            body_bytes: frame.body.len().try_into().expect("bodies are bounded"),
            body_crc: if summed { crc32c(&frame.body.clone().into_contiguous()) } else { 0 },
        }
    }

    /// Parses the start of `bytes`. Use only the lengths until [`Self::verify`] has passed.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, ChannelError> {
        let (header, _) = Self::read_from_prefix(bytes).map_err(|_| ChannelError::cut_short())?;
        let growth = if header.kind == KIND_WRAPPED { GROWTH_BYTES_MAX } else { 0 };
        if usize::from(header.head_bytes) > HEAD_MAX_BYTES
            || header.body_bytes() > BODY_MAX_BYTES + growth
        {
            return Err(ChannelError::bad_frame("is too long"));
        }
        Ok(header)
    }

    /// Like [`Self::parse`], but also splits `bytes` after the head.
    #[inline]
    pub(crate) fn split(bytes: &[u8]) -> Result<(Self, &[u8], &[u8]), ChannelError> {
        let header = Self::parse(bytes)?;
        let parts = bytes.split_at_checked(header.prefix_bytes());
        parts.map(|(prefix, rest)| (header, prefix, rest)).ok_or_else(ChannelError::cut_short)
    }

    /// The length of the header and the head.
    pub(crate) fn prefix_bytes(&self) -> usize {
        HEADER_BYTES + usize::from(self.head_bytes)
    }

    pub(crate) fn body_bytes(&self) -> usize {
        self.body_bytes as usize
    }

    /// Checks the header and the head, and yields the frame without its body.
    pub(crate) fn verify(&self, prefix: &[u8]) -> Result<Frame, ChannelError> {
        let frame = self.verify_protected(prefix)?;
        let has_crc = self.flags & FLAG_BODY_CRC != 0;
        if self.body_bytes > 0 && !has_crc && needs_body_crc(frame.kind, self.op) {
            return Err(ChannelError::bad_frame("lacks its body's checksum"));
        }
        Ok(frame)
    }

    /// Like [`Self::verify`], for a frame whose body has an authentication tag and no checksum.
    #[inline]
    pub(crate) fn verify_protected(&self, prefix: &[u8]) -> Result<Frame, ChannelError> {
        if crc32c(&prefix[size_of::<u32>()..]) != self.crc {
            return Err(ChannelError::bad_frame("fails its checksum"));
        }
        let kind = match self.kind {
            KIND_REQUEST => Kind::Request,
            KIND_REPLY => Kind::Reply,
            KIND_REFUSAL => Kind::Refusal(self.code),
            KIND_CONTROL => Kind::Control,
            KIND_WRAPPED => Kind::Wrapped,
            _ => return Err(ChannelError::bad_frame("is of an unknown kind")),
        };
        if self.flags & !FLAG_BODY_CRC != 0 {
            return Err(ChannelError::bad_frame("has unknown flags"));
        }
        let frame = Frame::request(self.op, self.thread, &prefix[HEADER_BYTES..], BufList::new());
        Ok(Frame { kind, id: self.id, server_time: ServerTime(self.code), ..frame })
    }

    #[inline]
    pub(crate) fn check_body(&self, body: &[u8]) -> Result<(), ChannelError> {
        if self.flags & FLAG_BODY_CRC != 0 && crc32c(body) != self.body_crc {
            return Err(ChannelError::bad_frame("has a damaged body"));
        }
        Ok(())
    }
}

/// Writes a frame's header and head, and returns their length.
pub(crate) fn write_prefix(frame: &Frame, into: &mut [u8]) -> usize {
    write(Header::for_frame(frame, false), frame, into)
}

/// Like [`write_prefix`], for [`Header::verify_protected`].
pub(crate) fn write_protected_prefix(frame: &Frame, into: &mut [u8]) -> usize {
    write(Header::for_frame(frame, true), frame, into)
}

fn write(header: Header, frame: &Frame, into: &mut [u8]) -> usize {
    let prefix = &mut into[..HEADER_BYTES + frame.head.len()];
    prefix[..HEADER_BYTES].copy_from_slice(header.as_bytes());
    prefix[HEADER_BYTES..].copy_from_slice(&frame.head);
    let (crc, summed) = prefix.split_at_mut(size_of::<u32>());
    crc.copy_from_slice(&crc32c(summed).to_le_bytes());
    prefix.len()
}

/// Empties `batch` into the buffers of one vectored send. Headers, heads and short pieces of bodies
/// share a buffer, and long pieces are not copied.
pub(crate) fn encode(batch: &mut Vec<Frame>) -> BufList {
    let prefix_bytes = |frame: &Frame| HEADER_BYTES + frame.head.len();
    encode_with(batch, prefix_bytes, |frame, prefix| _ = write_prefix(frame, prefix))
}

/// Like [`encode`], but `write` fills the `prefix_bytes` before each body.
pub(crate) fn encode_with(
    batch: &mut Vec<Frame>,
    prefix_bytes: impl Fn(&Frame) -> usize,
    mut write: impl FnMut(&Frame, &mut [u8]),
) -> BufList {
    let copied_bytes = |frame: &Frame| {
        let short = frame.body.iter().map(|piece| piece.len()).filter(|&n| n <= COALESCE_BYTES_MAX);
        prefix_bytes(frame) + short.sum::<usize>()
    };
    let mut shared = BufMut::new(batch.iter().map(copied_bytes).sum());
    // Each long piece, and how much of the shared buffer precedes it.
    let mut long = SmallVec::<[(usize, Buf); 32]>::new();
    let mut at = 0;
    for frame in batch.iter_mut() {
        let prefix = &mut shared[at..at + prefix_bytes(frame)];
        write(frame, prefix);
        at += prefix.len();
        for piece in mem::take(&mut frame.body) {
            if piece.len() <= COALESCE_BYTES_MAX {
                shared[at..at + piece.len()].copy_from_slice(&piece);
                at += piece.len();
            } else {
                long.push((at, piece));
            }
        }
    }
    batch.clear();

    let shared = shared.freeze();
    let mut pieces = BufList::new();
    let mut from = 0;
    for (to, piece) in long {
        pieces.push(shared.slice(from..to));
        pieces.push(piece);
        from = to;
    }
    pieces.push(shared.slice(from..));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: Kind, op: Op, pieces: &[usize]) -> Frame {
        let body = pieces.iter().map(|&len| Buf::copy_from(&vec![0x5a; len])).collect();
        Frame { kind, id: 7, ..Frame::request(op as u16, 3, b"a head", body) }
    }

    /// `None` if the frame is refused or would wait for more bytes.
    fn decode(bytes: &[u8]) -> Option<Frame> {
        let header = Header::parse(&bytes[..HEADER_BYTES]).ok()?;
        let (prefix, rest) = bytes.split_at_checked(header.prefix_bytes())?;
        let frame = header.verify(prefix).ok()?;
        header.check_body(rest.get(..header.body_bytes())?).ok()?;
        Some(frame)
    }

    #[test]
    fn short_pieces_share_a_buffer_and_long_ones_are_not_copied() {
        let mut batch = vec![
            frame(Kind::Reply, Op::Write, &[]),
            frame(Kind::Request, Op::Write, &[4096, 4]),
            frame(Kind::Request, Op::Write, &[512, 4]),
        ];
        let data = batch[1].body.iter().next().unwrap().as_ptr();
        let pieces = encode(&mut batch);
        let lengths: Vec<_> = pieces.iter().map(|piece| piece.len()).collect();
        assert_eq!(lengths, [2 * 38, 4096, 4 + 38 + 516]);
        assert_eq!(pieces.iter().nth(1).unwrap().as_ptr(), data);
    }

    #[test]
    fn any_flipped_bit_is_caught_where_the_body_has_no_checksums_of_its_own() {
        for (kind, op) in
            [(Kind::Reply, Op::Map), (Kind::Reply, Op::Scan), (Kind::Request, Op::Repair)]
        {
            let mut bytes =
                encode(&mut vec![frame(kind, op, &[24, 12])]).into_contiguous().to_vec();
            let intact = decode(&bytes).unwrap();
            assert_eq!((intact.kind, intact.id, intact.thread), (kind, 7, 3));
            assert_eq!(&*intact.head, b"a head");
            for bit in 0..bytes.len() * 8 {
                bytes[bit / 8] ^= 1 << (bit % 8);
                assert!(decode(&bytes).is_none(), "{op:?}, bit {bit}");
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }
}
