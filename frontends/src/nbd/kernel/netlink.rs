//! The generic netlink commands of the kernel's NBD client, after `linux/nbd-netlink.h`.

use std::{io, os::fd::OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

pub const CONNECT: u8 = 1;
pub const DISCONNECT: u8 = 2;
pub const RECONFIGURE: u8 = 3;

pub const INDEX: u16 = 1;
pub const SIZE_BYTES: u16 = 2;
pub const BLOCK_SIZE_BYTES: u16 = 3;
pub const TIMEOUT: u16 = 4;
pub const SERVER_FLAGS: u16 = 5;
pub const SOCKETS: u16 = NESTED | 7;
pub const DEAD_CONNECTION_TIMEOUT: u16 = 8;
pub const BACKEND_IDENTIFIER: u16 = 10;
pub const SOCKET_ITEM: u16 = NESTED | 1;
pub const SOCKET_DESCRIPTOR: u16 = 1;

const NESTED: u16 = 1 << 15;
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const REQUEST_WITH_ACK: u16 = 1 | 4;
const ACKNOWLEDGEMENT: u16 = 2;
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 16;
const COMMAND_BYTES: usize = 4;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("a short value");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn find<const N: usize>(mut attributes: &[u8], wanted: u16) -> io::Result<[u8; N]> {
    while let [a, b, c, d, rest @ ..] = attributes {
        if let (true, Some(value)) = (u16::from_ne_bytes([*c, *d]) == wanted, rest.first_chunk()) {
            return Ok(*value);
        }
        let length = usize::from(u16::from_ne_bytes([*a, *b])).max(4).next_multiple_of(4);
        attributes = attributes.get(length..).unwrap_or_default();
    }
    Err(io::Error::other("the kernel's reply lacks an attribute"))
}

/// A generic netlink socket to the kernel's `nbd` family.
pub struct Netlink {
    socket: OwnedFd,
    family: u16,
}

impl Netlink {
    /// Fails as `NotFound` if the kernel has no NBD client.
    pub fn open() -> io::Result<Self> {
        let (domain, protocol) = (AddressFamily::NETLINK, Some(netlink::GENERIC));
        let socket = net::socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        let controller = Self { socket, family: CONTROLLER };
        let reply = controller.call(GET_FAMILY, &attribute(FAMILY_NAME, b"nbd\0"))?;
        Ok(Self { family: u16::from_ne_bytes(find(&reply, FAMILY_ID)?), ..controller })
    }

    /// Returns the attributes of the reply, if there is one.
    pub fn call(&self, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
        let length = HEADER_BYTES + COMMAND_BYTES + attributes.len();
        let message = [
            &u32::try_from(length).expect("a short message").to_ne_bytes()[..],
            &self.family.to_ne_bytes(),
            &REQUEST_WITH_ACK.to_ne_bytes(),
            &[0; 8],
            &[command, VERSION, 0, 0],
            attributes,
        ];
        net::send(&self.socket, &message.concat(), SendFlags::empty())?;
        let (mut reply, mut buffer) = (Vec::new(), [0; 8192]);
        loop {
            let (length, _) = net::recv(&self.socket, &mut buffer, RecvFlags::empty())?;
            let body = buffer.get(HEADER_BYTES..length).and_then(<[u8]>::split_first_chunk);
            let (first, rest) = body.ok_or(io::ErrorKind::InvalidData)?;
            if u16::from_ne_bytes([buffer[4], buffer[5]]) != ACKNOWLEDGEMENT {
                reply = rest.to_vec();
                continue;
            }
            return match i32::from_ne_bytes(*first) {
                0 => Ok(reply),
                code => Err(io::Error::from_raw_os_error(-code)),
            };
        }
    }
}
