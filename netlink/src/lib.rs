//! Blocking requests to the kernel over netlink, for the watchdog and for NBD.
//!
//! This crate owns the sockets and the framing. It must not know what an attribute means.

#[cfg(all(test, target_endian = "little"))]
mod tests;

use std::io::{self, ErrorKind::InvalidData};
use std::os::fd::OwnedFd;
use std::time::Duration;

pub use netlink_packet_core::NLA_F_NESTED;
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkHeader, Nla, NlaBuffer,
};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const NLMSG_ERROR: u16 = 2;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const FAMILY_VERSION: u8 = 1;

/// Encodes an attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    DefaultNla::new(kind, value.into()).emit(&mut bytes).expect("a short value");
    bytes
}

/// The kinds and values of the attributes in `bytes`, up to the first that is malformed.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let next = NlaBuffer::new(bytes).ok()?;
        bytes = bytes.get(usize::from(next.length()).next_multiple_of(4)..).unwrap_or_default();
        Some((next.kind_bare(), next.value()))
    })
}

pub fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// The bytes of a number that a reply must have.
pub fn require<const N: usize>(reply: &[u8], wanted: u16) -> io::Result<[u8; N]> {
    let value = find(reply, wanted).and_then(<[u8]>::first_chunk).copied();
    value.ok_or_else(|| io::Error::other("the kernel's reply lacks an attribute"))
}

fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

/// Returns the attributes of the reply, if there is one. They follow a fixed part that is as long
/// as the request's.
fn request(
    socket: &OwnedFd,
    kind: u16,
    flags: u16,
    fixed: &[u8],
    attributes: &[u8],
) -> io::Result<Vec<u8>> {
    let length = NetlinkHeader::LEN + fixed.len() + attributes.len();
    let (length, mut header) = (length.try_into().expect("a short message"), Vec::new());
    NetlinkHeader::from_wire(length, kind, NLM_F_REQUEST | flags, 0, 0)
        .emit(&mut header)
        .map_err(io::Error::other)?;
    net::send(socket, &[&header, fixed, attributes].concat(), SendFlags::empty())?;
    let (mut reply, mut buffer) = (Vec::new(), [0; 16 << 10]);
    loop {
        let (length, _) = net::recv(socket, &mut buffer, RecvFlags::empty())?;
        let body = buffer.get(NetlinkHeader::LEN..length).ok_or(InvalidData)?;
        if u16::from_ne_bytes([buffer[4], buffer[5]]) == NLMSG_ERROR {
            return match i32::from_ne_bytes(*body.first_chunk().ok_or(InvalidData)?) {
                0 => Ok(reply),
                code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            };
        }
        reply = body.get(fixed.len()..).ok_or(InvalidData)?.into();
        if flags & NLM_F_ACK == 0 {
            return Ok(reply);
        }
    }
}

/// Asks routing netlink about the interface whose name is sent as the attribute `name_kind`.
pub fn query(kind: u16, fixed: &[u8], name_kind: u16, interface: &str) -> io::Result<Vec<u8>> {
    let (socket, name) = (open(None)?, format!("{interface:.64}\0"));
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(1)))?;
    request(&socket, kind, 0, fixed, &attribute(name_kind, name.as_bytes()))
}

/// Sends an `inet_diag_req_v2` for one socket, and returns the `inet_diag_msg`. It never blocks, and
/// fails as `NotFound` if there is no such socket.
pub fn describe_socket(query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = open(Some(net::netlink::SOCK_DIAG))?;
    // A connected netlink socket receives only from the kernel, which replies during `send`.
    net::connect(&socket, &net::netlink::SocketAddrNetlink::new(0, 0))?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    request(&socket, SOCK_DIAG_BY_FAMILY, 0, &[], query)
}

/// A socket to one family of generic netlink.
pub struct Family {
    socket: OwnedFd,
    id: u16,
}

impl Family {
    /// Fails as `NotFound` if the kernel has no such family.
    pub fn open(name: &str) -> io::Result<Self> {
        Self { socket: open(Some(net::netlink::GENERIC))?, id: CONTROLLER }.resolve(name)
    }

    fn resolve(self, name: &str) -> io::Result<Self> {
        let reply =
            self.call(GET_FAMILY, &attribute(FAMILY_NAME, format!("{name}\0").as_bytes()))?;
        Ok(Self { id: u16::from_ne_bytes(require(&reply, FAMILY_ID)?), ..self })
    }

    /// Waits for the acknowledgement, and returns the attributes of the reply if there is one.
    pub fn call(&self, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
        request(&self.socket, self.id, NLM_F_ACK, &[command, FAMILY_VERSION, 0, 0], attributes)
    }
}
