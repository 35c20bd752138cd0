//! One request to the kernel's routing netlink, and the attributes of its reply.

use std::io;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const NLM_F_REQUEST: u16 = 1;
const NLMSG_ERROR: u16 = 2;
const HEADER_BYTES: usize = 16;
/// The top bits of an attribute's type are flags.
const TYPE_MASK: u16 = 0x3fff;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("a short value");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & TYPE_MASK, value))
    })
}

/// Asks about the interface whose name is sent as the attribute `name_kind`. The reply has a fixed
/// part as long as the request's, and what follows that is returned.
pub fn query(kind: u16, fixed: &[u8], name_kind: u16, interface: &str) -> io::Result<Vec<u8>> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(1)))?;
    let name = attribute(name_kind, format!("{interface:.64}\0").as_bytes());
    let length = u32::try_from(HEADER_BYTES + fixed.len() + name.len()).expect("a short name");
    let request = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        fixed,
        &name,
    ];
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 16 << 10];
    let (length, _) = net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let body = reply.get(HEADER_BYTES..length).unwrap_or_default();
    match (u16::from_ne_bytes([reply[4], reply[5]]), body.first_chunk()) {
        (NLMSG_ERROR, Some(&number)) => {
            Err(io::Error::from_raw_os_error(i32::from_ne_bytes(number).saturating_neg()))
        }
        _ => Ok(body.get(fixed.len()..).ok_or(io::ErrorKind::InvalidData)?.to_vec()),
    }
}
