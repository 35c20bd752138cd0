//! Making and tuning sockets.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, fchmod};
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::driver::{Address, Descriptor, Outcome};
use crate::error::BindError;

const BACKLOG: i32 = 1024;
/// Unix sockets do not tune themselves, and the default cuts a large reply into many wake-ups.
/// The kernel caps this at `net.core.wmem_max`.
const UNIX_SEND_BUFFER_BYTES: usize = 4 << 20;
/// A peer that vanished without closing is noticed within about a minute.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

pub(super) fn of(descriptor: &Descriptor) -> &Socket {
    descriptor.downcast_ref().expect("a socket of another driver")
}

/// A new socket that can reach `address`, and that address in the kernel's form.
pub(super) fn create(address: &Address) -> io::Result<(Socket, SockAddr)> {
    let address = match address {
        Address::Tcp(address) => SockAddr::from(*address),
        Address::Unix(path) => SockAddr::unix(path)?,
    };
    Ok((Socket::new(address.domain(), Type::STREAM, None)?, address))
}

/// Tunes a socket that has just been connected or accepted.
pub(super) fn established(socket: Descriptor) -> io::Result<Outcome> {
    let raw = of(&socket);
    // A peer that has already gone has no address; the first receive reports it.
    let peer = raw.peer_addr().ok().and_then(|peer| peer.as_socket());
    if raw.domain()? == Domain::UNIX {
        raw.set_send_buffer_size(UNIX_SEND_BUFFER_BYTES)?;
    } else {
        raw.set_tcp_nodelay(true)?;
        raw.set_tcp_keepalive(&KEEPALIVE)?;
    }
    Ok(Outcome::Connected { socket, peer })
}

pub(crate) fn bind(address: &Address) -> Result<(Socket, Option<SocketAddr>), BindError> {
    if let Address::Unix(path) = address {
        remove_if_stale(path)?;
    }
    listen(address).map_err(|cause| match (address, cause.kind()) {
        (Address::Tcp(at), ErrorKind::AddrInUse) => BindError::PortTaken(*at),
        (Address::Tcp(at), ErrorKind::AddrNotAvailable) => BindError::NotLocal(*at),
        (Address::Tcp(at), _) => BindError::Io { address: at.to_string(), cause },
        (Address::Unix(path), ErrorKind::AddrInUse) => BindError::SocketInUse(path.clone()),
        (Address::Unix(path), _) => BindError::Io { address: format!("{path:?}"), cause },
    })
}

fn listen(address: &Address) -> io::Result<(Socket, Option<SocketAddr>)> {
    let (socket, address) = create(address)?;
    if address.is_unix() {
        // The file takes its mode from the socket, so it is private from its first moment.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    } else {
        socket.set_reuse_address(true)?;
    }
    socket.bind(&address)?;
    socket.listen(BACKLOG)?;
    let local = socket.local_addr()?.as_socket();
    Ok((socket, local))
}

fn remove_if_stale(path: &Path) -> Result<(), BindError> {
    // An error here also fails the bind, which reports it.
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    if !metadata.file_type().is_socket() {
        return Err(BindError::NotASocket(path.into()));
    }
    let probe = create(&Address::Unix(path.into())).and_then(|(socket, address)| {
        socket.set_nonblocking(true)?;
        socket.connect(&address)
    });
    match probe {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => return Err(BindError::SocketInUse(path.into())),
    }
    .map_err(|cause| BindError::Io { address: format!("{path:?}"), cause })
}
