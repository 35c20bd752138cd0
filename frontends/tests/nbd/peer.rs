//! An NBD client that shares no code or constant with the gateway.

use std::net::SocketAddr;

use cairn_reactor::{
    Buf,
    net::{Reader, Stream},
};

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISC: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;
pub const BLOCK_STATUS: u16 = 7;

/// One connection to the gateway.
pub struct Peer {
    pub reader: Reader,
    cookie: u64,
}

/// A simple reply, or the only chunk of a structured one.
#[derive(Debug)]
pub struct Reply {
    pub cookie: u64,
    pub errno: u64,
    pub payload: Vec<u8>,
}

pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

pub fn counted(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

impl Peer {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = Stream::connect_tcp(address).await.unwrap();
        let mut peer = Self { reader: Reader::new(&stream), cookie: 0 };
        assert_eq!(peer.take(18).await, b"NBDMAGICIHAVEOPT\0\x03");
        peer.send(&[0, 0, 0, 3]).await;
        peer
    }

    /// Connects with structured replies and `base:allocation`, and returns the export's size.
    pub async fn open(address: SocketAddr, name: &str) -> Result<(Self, u64), String> {
        let mut peer = Self::connect(address).await;
        peer.option(8, &[]).await?;
        let query = [counted(name.as_bytes()), vec![0, 0, 0, 1], counted(b"base:allocation")];
        assert_eq!(peer.option(10, &query.concat()).await?.len(), 1);
        let infos = peer.option(7, &[counted(name.as_bytes()), vec![0, 0]].concat()).await?;
        Ok((peer, number(&infos[0][2..10])))
    }

    pub async fn send(&self, bytes: &[u8]) {
        self.reader.stream().send_all(Buf::copy_from(bytes).into()).await.unwrap();
    }

    pub async fn take(&mut self, length: u64) -> Vec<u8> {
        self.reader.read_buf(length.try_into().unwrap()).await.unwrap().to_vec()
    }

    /// Reads to the end of the stream.
    pub async fn closed(mut self) {
        assert!(self.reader.skip(usize::MAX).await.is_err());
    }

    pub async fn send_option(&self, option: u32, data: &[u8]) {
        self.send(&[b"IHAVEOPT", &option.to_be_bytes()[..], &counted(data)].concat()).await;
    }

    /// The replies before the acknowledgement, or an error's number and text.
    pub async fn option(&mut self, option: u32, data: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        self.send_option(option, data).await;
        let mut replies = Vec::new();
        loop {
            let head = self.take(20).await;
            assert_eq!(
                (number(&head[..8]), number(&head[8..12])),
                (0x3e889045565a9, option.into())
            );
            let data = self.take(number(&head[16..])).await;
            match head[12..16] {
                [0, 0, 0, 1] => return Ok(replies),
                [0x80, _, _, code] => return Err(format!("{code} {}", data.escape_ascii())),
                _ => replies.push(data),
            }
        }
    }

    /// Sends a request's header, and returns its cookie.
    pub async fn request(&mut self, command: u16, flags: u16, offset: u64, length: u32) -> u64 {
        self.cookie += 1;
        let fields: [&[u8]; 6] = [
            &0x2560_9513_u32.to_be_bytes(),
            &flags.to_be_bytes(),
            &command.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &length.to_be_bytes(),
        ];
        self.send(&fields.concat()).await;
        self.cookie
    }

    pub async fn begin_write(&mut self, offset: u64, data: &[u8]) -> u64 {
        let cookie = self.request(WRITE, 0, offset, data.len().try_into().unwrap()).await;
        self.send(data).await;
        cookie
    }

    /// The next reply. A simple one's data is left unread.
    pub async fn reply(&mut self) -> Reply {
        let head = self.take(16).await;
        let cookie = number(&head[8..]);
        if number(&head[..4]) == 0x6744_6698 {
            return Reply { cookie, errno: number(&head[4..8]), payload: Vec::new() };
        }
        assert_eq!((number(&head[..4]), number(&head[4..6])), (0x668e_33ef, 1));
        let length = number(&self.take(4).await);
        let payload = self.take(length).await;
        let errno = if head[6] == 0x80 { number(&payload[..4]) } else { 0 };
        Reply { cookie, errno, payload }
    }

    pub async fn call(&mut self, command: u16, flags: u16, offset: u64, length: u32) -> Reply {
        let cookie = self.request(command, flags, offset, length).await;
        let reply = self.reply().await;
        assert_eq!(reply.cookie, cookie);
        reply
    }

    /// The error number.
    pub async fn write(&mut self, offset: u64, data: &[u8]) -> u64 {
        self.begin_write(offset, data).await;
        self.reply().await.errno
    }

    pub async fn read(&mut self, offset: u64, length: u32) -> Vec<u8> {
        let mut reply = self.call(READ, 0, offset, length).await;
        assert_eq!((reply.errno, number(&reply.payload[..8])), (0, offset));
        reply.payload.split_off(8)
    }
}
