//! TCP and Unix stream sockets, with owned buffers.

mod descriptor;
mod interrupt;
mod reader;

use std::io;
use std::marker::PhantomData;
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixListener;
use std::path::Path;

pub use interrupt::Interrupt;
pub use reader::Reader;

use crate::BufList;
use crate::driver::{Address, Descriptor, Outcome, Request, SocketRequest};
pub use crate::error::{BindError, UNIX_PATH_BYTES_MAX};
use crate::executor::{Core, Op};

/// A socket may be registered with its thread's driver, so it moves only by [`Stream::detach`].
type ThreadBound = PhantomData<*const ()>;

fn unix_address(path: &Path) -> Result<Address, BindError> {
    if path.as_os_str().len() > UNIX_PATH_BYTES_MAX {
        return Err(BindError::PathTooLong(path.into()));
    }
    Ok(Address::Unix(path.into()))
}

/// Like [`Listener::bind_unix`], for a thread that runs no reactor.
pub fn bind_unix_blocking(path: &Path) -> Result<UnixListener, BindError> {
    crate::os::socket::bind(&unix_address(path)?).map(|(socket, _)| socket.into())
}

/// A listening socket.
#[derive(Debug)]
pub struct Listener {
    socket: Descriptor,
    local: Option<SocketAddr>,
    /// Another descriptor goes on listening after this is dropped.
    is_handed_over: bool,
    _thread: ThreadBound,
}

impl Listener {
    /// Listens on `address`; port 0 picks a free one.
    pub fn bind_tcp(address: SocketAddr) -> Result<Self, BindError> {
        Self::bind(&Address::Tcp(address))
    }

    /// Listens on a socket file that only its owner can use, replacing one whose server is gone.
    pub fn bind_unix(path: &Path) -> Result<Self, BindError> {
        Self::bind(&unix_address(path)?)
    }

    fn bind(address: &Address) -> Result<Self, BindError> {
        let (socket, local) = Core::current().driver.bind(address)?;
        Ok(Self { socket, local, is_handed_over: false, _thread: PhantomData })
    }

    /// The address of a TCP listener; `None` for a Unix one.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local
    }

    /// Waits for a connection. After an error, such as running out of descriptors, pause and try
    /// again. Dropping the future may close a connection that had just arrived.
    pub async fn accept(&self) -> io::Result<Stream> {
        submit(SocketRequest::Accept { listener: self.socket.clone() })
            .await
            .map(Stream::established)
    }

    /// Like [`Self::accept`], but gives `None` once `interrupt` is raised. Connections that it has
    /// not returned stay in the socket's backlog.
    pub async fn accept_unless(&self, interrupt: &Interrupt) -> io::Result<Option<Stream>> {
        if interrupt.is_raised() {
            return Ok(None);
        }
        let mut op = submit(SocketRequest::Accept { listener: self.socket.clone() });
        Ok(match interrupt.complete(&mut op).await? {
            Outcome::Cancelled(_) => None,
            outcome => Some(Stream::established(outcome)),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.is_handed_over {
            return;
        }
        // An accept that is still being cancelled would otherwise keep the address taken.
        Core::try_with(|core| core.driver.shutdown(&self.socket, Shutdown::Both));
    }
}

/// A connection. Clones share it, and it closes with the last of them. One task may receive while
/// another sends. TCP connections have `TCP_NODELAY` and keep-alive.
#[derive(Clone, Debug)]
pub struct Stream {
    socket: Descriptor,
    peer: Option<SocketAddr>,
    _thread: ThreadBound,
}

impl Stream {
    /// Connects over TCP. A silent peer makes this wait for minutes, so give it a timeout.
    pub async fn connect_tcp(address: SocketAddr) -> io::Result<Self> {
        submit(SocketRequest::Connect { to: Address::Tcp(address) }).await.map(Self::established)
    }

    /// Connects to a Unix socket.
    pub async fn connect_unix(path: &Path) -> io::Result<Self> {
        submit(SocketRequest::Connect { to: Address::Unix(path.into()) })
            .await
            .map(Self::established)
    }

    fn established(outcome: Outcome) -> Self {
        let Outcome::Connected { socket, peer } = outcome else {
            unreachable!("the driver answered another request")
        };
        Self { socket, peer, _thread: PhantomData }
    }

    /// The other end of a TCP connection; `None` for a Unix one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Sends some of `data` in one vectored call, and returns the rest. It does not wait for the
    /// peer once `interrupt` is raised, and so may return all of `data`.
    pub async fn send_unless(&self, data: BufList, interrupt: &Interrupt) -> io::Result<BufList> {
        if data.is_empty() {
            return Ok(data);
        }
        let mut op = submit(SocketRequest::Send { socket: self.socket.clone(), data });
        interrupt.complete(&mut op).await.map(unsent)
    }

    /// Sends all of `data`. Only one task may send at a time, and dropping the future leaves an
    /// unknown part sent.
    pub async fn send_all(&self, mut data: BufList) -> io::Result<()> {
        while !data.is_empty() {
            data = unsent(submit(SocketRequest::Send { socket: self.socket.clone(), data }).await?);
        }
        Ok(())
    }

    /// Ends both directions, for every clone: a waiting receive sees the end of the stream, and
    /// sends fail. What was already sent is still delivered.
    pub fn shutdown(&self) {
        Core::try_with(|core| core.driver.shutdown(&self.socket, Shutdown::Both));
    }

    /// Tells the peer that nothing more will be sent, and goes on receiving.
    pub fn shutdown_write(&self) {
        Core::try_with(|core| core.driver.shutdown(&self.socket, Shutdown::Write));
    }

    /// Readies the stream for another thread of this process. To keep bytes that were read ahead,
    /// use [`Reader::detach`].
    pub fn detach(self) -> DetachedStream {
        DetachedStream { socket: self.socket, peer: self.peer }
    }
}

fn submit(request: SocketRequest) -> Op {
    Op::submit(Request::Socket(request))
}

fn unsent(outcome: Outcome) -> BufList {
    match outcome {
        Outcome::Sent { rest } | Outcome::Cancelled(SocketRequest::Send { data: rest, .. }) => rest,
        _ => unreachable!("the driver answered another request"),
    }
}

/// A connection that can be sent to another thread.
#[derive(Clone, Debug)]
pub struct DetachedStream {
    socket: Descriptor,
    peer: Option<SocketAddr>,
}

impl DetachedStream {
    /// Whether the peer has closed its side, however much is unread.
    pub fn has_hung_up(&self) -> bool {
        Core::current().driver.has_hung_up(&self.socket)
    }

    /// Binds the connection to the calling thread.
    pub fn attach(self) -> Stream {
        Stream { socket: self.socket, peer: self.peer, _thread: PhantomData }
    }
}
