//! An NBD client that can keep many requests in flight, and can break the rules. It follows the
//! specification and shares nothing with the gateway. It takes simple replies only; the tests with
//! QEMU and libnbd cover structured ones.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use super::{MIB, TIMEOUT, eventually, to_usize};

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISCONNECT: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;
pub const FLAG_FUA: u16 = 1;
pub const FLAG_NO_HOLE: u16 = 2;
pub const OPTION_GO: u32 = 7;

pub const EPERM: u32 = 1;
pub const EIO: u32 = 5;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;

/// The data of a read, nothing for another request, or the error's number.
pub type Answer = Result<Vec<u8>, u32>;

/// One NBD connection over a Unix socket.
pub struct Nbd {
    pub stream: UnixStream,
    pub size_bytes: u64,
    /// Each request in flight, with the length of the data that its answer brings.
    waiting: Vec<(u64, u64)>,
    last_cookie: u64,
}

impl Nbd {
    /// Connects, waiting for a gateway that is still starting, and stops before the options.
    pub fn greet(socket: &Path) -> Self {
        let mut greeted = None;
        // A killed gateway's socket takes connections for a moment more, and then resets them.
        eventually("the gateway greets", || {
            greeted = UnixStream::connect(socket).ok().and_then(|stream| {
                stream.set_read_timeout(Some(TIMEOUT)).unwrap();
                stream.set_write_timeout(Some(TIMEOUT)).unwrap();
                let mut nbd = Self { stream, size_bytes: 0, waiting: Vec::new(), last_cookie: 0 };
                Some((nbd.take::<18>().ok()?, nbd))
            });
            greeted.is_some()
        });
        let (greeting, mut nbd) = greeted.unwrap();
        assert_eq!(greeting[..16], *b"NBDMAGICIHAVEOPT");
        let fixed_newstyle = 1u32;
        nbd.stream.write_all(&fixed_newstyle.to_be_bytes()).unwrap();
        nbd
    }

    /// Fails with the server's message if it refuses the export.
    pub fn connect(socket: &Path, export: &str) -> Result<Self, String> {
        let mut nbd = Self::greet(socket);
        nbd.go(export).map(|()| nbd)
    }

    pub fn go(&mut self, export: &str) -> Result<(), String> {
        let length = u32::try_from(export.len()).unwrap().to_be_bytes();
        self.option(OPTION_GO, &[&length, export.as_bytes(), &[0, 0]].concat())
    }

    pub fn option(&mut self, option: u32, data: &[u8]) -> Result<(), String> {
        let length = u32::try_from(data.len()).unwrap().to_be_bytes();
        let request = [b"IHAVEOPT", &option.to_be_bytes()[..], &length, data].concat();
        self.stream.write_all(&request).unwrap();
        loop {
            let head = self.take::<20>().expect("an answer to the option");
            let mut body = vec![0; u32::from_be_bytes(field(&head, 16)) as usize];
            self.stream.read_exact(&mut body).unwrap();
            match u32::from_be_bytes(field(&head, 12)) {
                REPLY_ACK => return Ok(()),
                REPLY_INFO if body[..2] == [0, 0] => {
                    self.size_bytes = u64::from_be_bytes(field(&body, 2));
                }
                kind if kind >> 31 == 1 => return Err(String::from_utf8(body).unwrap()),
                _ => {}
            }
        }
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Returns the request's cookie.
    pub fn send(
        &mut self,
        command: u16,
        flags: u16,
        offset: u64,
        length: u64,
        data: &[u8],
    ) -> io::Result<u64> {
        self.last_cookie += 1;
        let request = [
            &REQUEST_MAGIC.to_be_bytes()[..],
            &flags.to_be_bytes(),
            &command.to_be_bytes(),
            &self.last_cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &u32::try_from(length).unwrap().to_be_bytes(),
            data,
        ];
        self.waiting.push((self.last_cookie, if command == READ { length } else { 0 }));
        self.stream.write_all(&request.concat()).map(|()| self.last_cookie)
    }

    /// The next answer, and the cookie of its request.
    pub fn receive(&mut self) -> io::Result<(u64, Answer)> {
        let head = self.take::<16>()?;
        assert_eq!(u32::from_be_bytes(field(&head, 0)), SIMPLE_REPLY_MAGIC);
        let (error, cookie) =
            (u32::from_be_bytes(field(&head, 4)), u64::from_be_bytes(field(&head, 8)));
        let position = self.waiting.iter().position(|&(sent, _)| sent == cookie);
        let (_, length) = self.waiting.swap_remove(position.expect("a cookie that is in flight"));
        if error != 0 {
            return Ok((cookie, Err(error)));
        }
        let mut data = vec![0; to_usize(length)];
        self.stream.read_exact(&mut data).map(|()| (cookie, Ok(data)))
    }

    /// Requires that no answer comes for this long.
    #[track_caller]
    pub fn expect_silence(&mut self, duration: Duration) {
        self.stream.set_read_timeout(Some(duration)).unwrap();
        let heard = self.receive().map(|(_, answer)| answer.map(|data| data.len()));
        assert_eq!(heard.map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
        self.stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    }

    #[track_caller]
    pub fn call(&mut self, command: u16, offset: u64, length: u64, data: &[u8]) -> Answer {
        self.send(command, 0, offset, length, data).expect("an open connection");
        self.receive().expect("an answer in time").1
    }

    /// Reads any length, in as many requests as it takes.
    #[track_caller]
    pub fn read(&mut self, offset: u64, length: u64) -> Answer {
        let (end, mut data) = (offset + length, Vec::new());
        for at in (offset..end).step_by(to_usize(4 * MIB)) {
            data.extend(self.call(READ, at, (end - at).min(4 * MIB), &[])?);
        }
        Ok(data)
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), u32> {
        for (piece, at) in data.chunks(to_usize(4 * MIB)).zip((offset..).step_by(to_usize(4 * MIB)))
        {
            self.call(WRITE, at, piece.len() as u64, piece)?;
        }
        Ok(())
    }

    #[track_caller]
    pub fn trim(&mut self, offset: u64, length: u64) -> Result<(), u32> {
        self.call(TRIM, offset, length, &[]).map(drop)
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().unwrap()
}

/// Requires that the peer closes the connection, whatever it sends first.
#[track_caller]
pub fn expect_closed(stream: &mut impl Read) {
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection stays open");
    }
}
