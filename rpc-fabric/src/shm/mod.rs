//! The fast path between two processes of one host, one network namespace and one user.
//!
//! The caller listens on an abstract Unix socket, and names it in its offer. A callee that can
//! reach the socket passes the memory and two eventfds over it. Nothing is left in any file system.

#[cfg(test)]
mod pinned;
mod region;
mod rings;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use region::Region;
use rings::Permit;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::channel::fast_path::FastPath;

/// The one byte that goes with the descriptors.
const LAYOUT_VERSION: [u8; 1] = [1];
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket_for(token: u64) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = SocketAddrUnix::new_abstract_name(format!("cairn-link-{token:016x}").as_bytes())?;
    Ok((net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?, name))
}

/// Anyone can reach an abstract socket.
fn require_same_user(socket: &OwnedFd) -> io::Result<()> {
    let same = net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid();
    if same { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// The socket on which the caller waits for the shared memory.
pub(crate) struct Rendezvous {
    listener: OwnedFd,
    pub(crate) token: u64,
    permit: Permit,
}

impl Rendezvous {
    pub(crate) fn open() -> io::Result<Self> {
        let (permit, token) = (Permit::take()?, cairn_reactor::random());
        let (listener, name) = socket_for(token)?;
        net::bind(&listener, &name)?;
        net::listen(&listener, 1)?;
        Ok(Self { listener, token, permit })
    }

    /// Call it once the callee has accepted the offer. The descriptors have been sent by then.
    pub(crate) fn receive(self) -> io::Result<Rc<FastPath>> {
        let socket = net::accept_with(&self.listener, FLAGS)?;
        require_same_user(&socket)?;
        let (mut version, mut space) =
            ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut version)];
        net::recvmsg(&socket, data, &mut extras, RecvFlags::CMSG_CLOEXEC)?;
        let descriptors: Vec<_> = match extras.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        match (version, <[OwnedFd; 3]>::try_from(descriptors)) {
            (LAYOUT_VERSION, Ok([file, own_eventfd, peer_eventfd])) => {
                let region = Region::map(&file, false)?;
                Ok(rings::fast_path(region, own_eventfd, peer_eventfd, self.permit))
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Creates the shared memory as the callee, and sends it. Fails if the caller is on another host.
pub(crate) fn provide(token: u64) -> io::Result<Rc<FastPath>> {
    let (permit, (socket, name)) = (Permit::take()?, socket_for(token)?);
    net::connect(&socket, &name)?;
    require_same_user(&socket)?;
    let new_eventfd = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let (file, peer_eventfd, own_eventfd) = (Region::create()?, new_eventfd()?, new_eventfd()?);
    let region = Region::map(&file, true)?;
    let descriptors = [file.as_fd(), peer_eventfd.as_fd(), own_eventfd.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    assert!(extras.push(SendAncillaryMessage::ScmRights(&descriptors)));
    net::sendmsg(&socket, &[IoSlice::new(&LAYOUT_VERSION)], &mut extras, SendFlags::NOSIGNAL)?;
    Ok(rings::fast_path(region, own_eventfd, peer_eventfd, permit))
}
