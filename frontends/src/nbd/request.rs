//! Parses and validates the requests of the transmission phase.

use std::borrow::Cow;

use bytes::{Buf, BufMut};
use cairn_client::Error;

use super::wire::{Errno, PAYLOAD_MAX_BYTES, REQUEST_BYTES, REQUEST_MAGIC, command, flag};

/// The export's size and the options that a connection's handshake negotiated.
#[derive(Clone, Copy, prost::Message)]
pub struct ExportParams {
    #[prost(uint64, tag = "1")]
    pub size_bytes: u64,
    #[prost(bool, tag = "2")]
    pub read_only: bool,
    #[prost(bool, tag = "3")]
    pub structured: bool,
    /// Whether `base:allocation` was selected.
    #[prost(bool, tag = "4")]
    pub allocation: bool,
}

/// A request's header.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub flags: u16,
    pub command: u16,
    pub cookie: u64,
    pub offset_bytes: u64,
    pub length_bytes: u32,
}

/// What a valid request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    Write,
    Flush,
    Trim,
    Zero,
    Status,
}

/// An error reply.
#[derive(Debug)]
pub struct ErrorReply {
    pub errno: Errno,
    pub text: Cow<'static, str>,
}

impl From<Error> for ErrorReply {
    fn from(error: Error) -> Self {
        let errno = match error {
            Error::Detached | Error::NotAttached | Error::ReadOnly => Errno::Permission,
            Error::NoSpace => Errno::NoSpace,
            Error::OutOfRange { .. } | Error::Invalid(_) => Errno::Invalid,
            _ => Errno::Io,
        };
        Self { errno, text: error.to_string().into() }
    }
}

impl Request {
    /// `None` if the bytes are not a request.
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() >= REQUEST_BYTES && bytes.get_u32() == REQUEST_MAGIC).then(|| Self {
            flags: bytes.get_u16(),
            command: bytes.get_u16(),
            cookie: bytes.get_u64(),
            offset_bytes: bytes.get_u64(),
            length_bytes: bytes.get_u32(),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = REQUEST_MAGIC.to_be_bytes().to_vec();
        bytes.put_u16(self.flags);
        bytes.put_u16(self.command);
        bytes.put_u64(self.cookie);
        bytes.put_u64(self.offset_bytes);
        bytes.put_u32(self.length_bytes);
        bytes
    }

    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// How many bytes follow the request, whether or not it is valid.
    pub fn payload_bytes(&self) -> usize {
        if self.command == command::WRITE { self.length_bytes as usize } else { 0 }
    }

    pub fn decide(&self, params: &ExportParams) -> Result<Action, ErrorReply> {
        use Action::*;
        let refuse = |errno, text: &'static str| Err(ErrorReply { errno, text: text.into() });
        let (action, flags) = match self.command {
            command::READ => (Read, if params.structured { flag::DF } else { 0 }),
            command::WRITE => (Write, 0),
            command::FLUSH => (Flush, 0),
            command::TRIM => (Trim, 0),
            command::WRITE_ZEROES => (Zero, flag::NO_HOLE | flag::FAST_ZERO),
            command::BLOCK_STATUS if params.allocation => (Status, flag::REQ_ONE),
            _ => return refuse(Errno::Invalid, "the command is unknown or was not negotiated"),
        };
        let end_bytes = self.offset_bytes.checked_add(self.length_bytes.into());
        let beyond = end_bytes.is_none_or(|end_bytes| end_bytes > params.size_bytes);
        let oversized = self.length_bytes > PAYLOAD_MAX_BYTES;
        match action {
            // Every change is durable when it is answered, so FUA is met on any command.
            _ if self.has(!(flags | flag::FUA)) => {
                refuse(Errno::Invalid, "a flag does not apply to this command")
            }
            Write | Trim | Zero if params.read_only => Err(Error::ReadOnly.into()),
            Flush if end_bytes != Some(0) => refuse(Errno::Invalid, "a flush takes no range"),
            Write | Zero if beyond => refuse(Errno::NoSpace, "beyond the end of the export"),
            _ if beyond => refuse(Errno::Invalid, "beyond the end of the export"),
            Read if oversized && params.structured => refuse(Errno::Overflow, "over 32 MiB"),
            Read | Write if oversized => refuse(Errno::Invalid, "over 32 MiB"),
            Status if self.length_bytes == 0 => refuse(Errno::Invalid, "the range is empty"),
            // The flag promises that later writes find room, and in a log each takes new space.
            // After this error, and no other, QEMU writes the zeros itself.
            Zero if self.has(flag::NO_HOLE) => {
                refuse(Errno::NotSupported, "volumes are thin and reserve no space; omit NO_HOLE")
            }
            action => Ok(action),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{command::*, flag::*, *};

    #[test]
    fn requests_get_the_specifications_errors() {
        const SIZE: u64 = 1 << 30;
        let full =
            ExportParams { size_bytes: SIZE, read_only: false, structured: true, allocation: true };
        let plain = ExportParams { structured: false, allocation: false, ..full };
        let snapshot = ExportParams { read_only: true, ..full };
        for (params, command, flags, offset_bytes, length_bytes, expected) in [
            (full, READ, DF | FUA, SIZE - 1, 1, Ok(Action::Read)),
            (plain, READ, DF, 0, 1, Err(Errno::Invalid)),
            (full, READ, 0, SIZE, 1, Err(Errno::Invalid)),
            (full, READ, 0, u64::MAX, 2, Err(Errno::Invalid)),
            (full, READ, 0, 0, 33 << 20, Err(Errno::Overflow)),
            (plain, READ, 0, 0, 33 << 20, Err(Errno::Invalid)),
            (full, WRITE, FUA, 1, 32 << 20, Ok(Action::Write)),
            (full, WRITE, NO_HOLE, 0, 1, Err(Errno::Invalid)),
            (full, WRITE, 0, SIZE, 1, Err(Errno::NoSpace)),
            (snapshot, WRITE, 0, 0, 1, Err(Errno::Permission)),
            (snapshot, TRIM, 0, 0, 1, Err(Errno::Permission)),
            (snapshot, FLUSH, 0, 0, 0, Ok(Action::Flush)),
            (full, FLUSH, 0, 1, 0, Err(Errno::Invalid)),
            (full, TRIM, 0, 0, 1 << 30, Ok(Action::Trim)),
            (full, TRIM, 0, 1, 1 << 30, Err(Errno::Invalid)),
            (full, WRITE_ZEROES, FAST_ZERO, 0, 1 << 30, Ok(Action::Zero)),
            (full, WRITE_ZEROES, NO_HOLE, 0, 1, Err(Errno::NotSupported)),
            (full, WRITE_ZEROES, NO_HOLE | FAST_ZERO, 0, 1, Err(Errno::NotSupported)),
            (full, WRITE_ZEROES, 0, SIZE, 1, Err(Errno::NoSpace)),
            (full, BLOCK_STATUS, REQ_ONE, 0, 1, Ok(Action::Status)),
            (full, BLOCK_STATUS, 0, 0, 0, Err(Errno::Invalid)),
            (plain, BLOCK_STATUS, 0, 0, 1, Err(Errno::Invalid)),
            (full, 99, 0, 0, 1, Err(Errno::Invalid)),
        ] {
            let request = Request { flags, command, cookie: 0, offset_bytes, length_bytes };
            assert_eq!(request.decide(&params).map_err(|f| f.errno), expected, "{request:?}");
        }
    }
}
