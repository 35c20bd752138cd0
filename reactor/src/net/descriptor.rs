//! Converting sockets to and from file descriptors, to hand them over to another program.

use std::io;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use socket2::Socket;

use super::{DetachedStream, Listener};
use crate::driver::Descriptor;

fn duplicate(socket: &Descriptor) -> io::Result<OwnedFd> {
    let real = socket.downcast_ref::<Socket>();
    let real = real.ok_or_else(|| io::Error::other("a simulated socket has no descriptor"))?;
    real.try_clone().map(OwnedFd::from)
}

impl Listener {
    /// A descriptor that goes on listening. No accept may be in flight.
    pub fn into_descriptor(mut self) -> io::Result<OwnedFd> {
        let descriptor = duplicate(&self.socket)?;
        self.is_handed_over = true;
        Ok(descriptor)
    }

    /// The inverse of [`Self::into_descriptor`].
    pub fn from_descriptor(descriptor: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(descriptor);
        // The portable driver may have left the socket non-blocking.
        socket.set_nonblocking(false)?;
        let local = socket.local_addr()?.as_socket();
        Ok(Self { socket: Arc::new(socket), local, is_handed_over: false, _thread: PhantomData })
    }
}

impl DetachedStream {
    /// A descriptor that keeps the connection open.
    pub fn into_descriptor(self) -> io::Result<OwnedFd> {
        duplicate(&self.socket)
    }

    /// The inverse of [`Self::into_descriptor`]. It fails if the peer has reset the connection.
    pub fn from_descriptor(descriptor: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(descriptor);
        let peer = socket.peer_addr()?.as_socket();
        Ok(Self { socket: Arc::new(socket), peer })
    }
}
