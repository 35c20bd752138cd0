//! Who may use a gateway's TCP port without TLS.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpStream},
};

use cairn_reactor::net::Stream;
use rustix::net::AddressFamily;
use zerocopy::{FromBytes, Immutable, IntoBytes, network_endian::U16};

/// Which TCP clients are served without TLS. They get all of the gateway's own rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlaintextPolicy {
    Nobody,
    /// Local processes with this uid.
    User(u32),
    Anybody,
}

impl PlaintextPolicy {
    /// A Unix socket never needs TLS: its file's permissions decide who connects.
    pub(super) fn admits(self, stream: &Stream) -> io::Result<bool> {
        let Some(peer) = stream.peer_addr() else { return Ok(true) };
        match self {
            Self::Nobody => Ok(false),
            Self::Anybody => Ok(true),
            Self::User(uid) => {
                let own = TcpStream::from(stream.clone().detach().into_descriptor()?);
                Ok(socket_owner(peer, own.local_addr()?)?.is_some_and(|it| it.uid == uid))
            }
        }
    }
}

const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;

/// `inet_diag_sockid`, of `linux/inet_diag.h`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    family: u8,
    protocol: u8,
    extensions_and_padding: u16,
    states: u32,
    id: SocketId,
}

/// `inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    _family: u8,
    state: u8,
    _timer: [u8; 2],
    _id: SocketId,
    _expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address.to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The user who created a socket, and its inode as `/proc/PID/fd` shows it.
#[derive(Debug, PartialEq)]
pub(super) struct SocketOwner {
    pub uid: u32,
    pub inode: u32,
}

/// The owner of the socket of this host that is bound to `local` and connected to `remote`, if a
/// process has one open.
pub(super) fn socket_owner(
    local: SocketAddr,
    remote: SocketAddr,
) -> io::Result<Option<SocketOwner>> {
    let is_v4 = local.ip().to_canonical().is_ipv4();
    let family = if is_v4 { AddressFamily::INET } else { AddressFamily::INET6 };
    let query = Query {
        family: family.as_raw().try_into().expect("small"),
        protocol: IPPROTO_TCP,
        extensions_and_padding: 0,
        states: u32::MAX,
        id: SocketId {
            ports: [local, remote].map(|end| end.port().into()),
            addresses: [local, remote].map(|end| octets(end.ip())),
            interface: 0,
            cookie: [u32::MAX; 2],
        },
    };
    let reply = match cairn_netlink::describe_socket(query.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        reply => Reply::read_from_prefix(&reply?).map_err(|_| io::ErrorKind::InvalidData)?.0,
    };
    // If there is no such connection, the kernel describes a listener on that port. A connection
    // that its process has closed has no inode, and appears to be root's.
    let is_found = reply.state != TCP_LISTEN && reply.inode != 0;
    Ok(is_found.then_some(SocketOwner { uid: reply.uid, inode: reply.inode }))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_an_open_connection_has_an_owner() {
        let uid = rustix::process::geteuid().as_raw();
        // Not every host has IPv6.
        let others = ["[::1]:0", "[::ffff:127.0.0.1]:0"].into_iter().flat_map(TcpListener::bind);
        for listener in others.chain([TcpListener::bind("127.0.0.1:0").unwrap()]) {
            let server = listener.local_addr().unwrap();
            let stream = TcpStream::connect(server).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            assert_eq!(socket_owner(client, server).unwrap().unwrap().uid, uid, "{server}");
            assert_eq!(socket_owner(server, SocketAddr::new(server.ip(), 1)).unwrap(), None);
            drop(stream);
            assert_eq!(socket_owner(client, server).unwrap(), None, "{server}");
        }
    }
}
