//! Why a reactor, a listener or a disk cannot be set up. Each message names the remedy.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

/// The longest path that a Unix socket can have.
pub const UNIX_PATH_BYTES_MAX: usize = 107;

/// Why a reactor could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// A policy forbids io_uring, or the kernel was built without it.
    #[error(
        "io_uring is not available ({0}); set the sysctl kernel.io_uring_disabled to 0, and in a \
         container use a seccomp profile that allows the io_uring system calls"
    )]
    Forbidden(io::Error),
    /// The kernel's io_uring lacks what is needed.
    #[error("this kernel's io_uring is too old; Linux 5.13 or later is needed")]
    KernelTooOld,
    /// A limit was reached.
    #[error(
        "cannot start a reactor ({0}); check the limits on locked memory, open files and threads \
         (ulimit -l, -n and -u)"
    )]
    Resources(io::Error),
    /// A thread cannot be pinned as asked.
    #[error("cannot run on CPU {0}; it does not exist, or is outside this process's cpuset")]
    Cpu(usize),
}

/// Why a socket could not listen.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    /// Another socket listens on this port.
    #[error("cannot listen on {0}: the port is already in use; stop its user or choose another")]
    PortTaken(SocketAddr),
    /// No interface has this address.
    #[error("cannot listen on {0}: this machine has no such address; choose one that it has")]
    NotLocal(SocketAddr),
    /// The path does not fit in a socket address.
    #[error(
        "the socket path {0:?} is too long: it has {len} bytes and the limit is \
         {UNIX_PATH_BYTES_MAX}; choose a shorter one",
        len = .0.as_os_str().len()
    )]
    PathTooLong(PathBuf),
    /// A live process listens on this path.
    #[error("the socket {0:?} is already in use; stop its server or choose another path")]
    SocketInUse(PathBuf),
    /// The path names something other than a socket, which is left alone.
    #[error("{0:?} exists and is not a socket; move it or choose another path")]
    NotASocket(PathBuf),
    /// Any other error.
    #[error("cannot listen on {address}: {cause}")]
    Io {
        /// The address or quoted path.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
}

/// Why a disk could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Nothing has this path.
    #[error("the disk {0:?} does not exist; check the path")]
    NotFound(PathBuf),
    /// It is mounted, or open for exclusive use.
    #[error(
        "the disk {0:?} is in use: it is mounted, or another process or device holds it; check the path"
    )]
    InUse(PathBuf),
    /// It is a directory, a character device or the like.
    #[error("{0:?} is neither a block device nor a regular file; check the path")]
    NotADisk(PathBuf),
    /// The path begins like an [`crate::disk::NvmeName`], but is malformed.
    #[error(
        "{0:?} names no NVMe namespace; give the PCI address and the namespace's number, as in \
         spdk://0000:5e:00.0/1"
    )]
    BadName(PathBuf),
    /// The path is an [`crate::disk::NvmeName`], and no back end for namespaces is installed.
    #[error(
        "the disk {0:?} needs SPDK, which this build lacks; build Cairn with `--features spdk`, or \
         give the disk to the kernel's driver and name its block device"
    )]
    NoSpdk(PathBuf),
    /// An NVMe controller, or the host, is not ready for a driver in user space.
    #[error("cannot open the disk {path:?}: {cause}")]
    Nvme {
        /// The disk's name.
        path: PathBuf,
        /// What is wrong, and the remedy.
        cause: String,
        /// Whether the controller is at fault, rather than the host's setup.
        broken: bool,
    },
    /// Any other error.
    #[error("cannot open the disk {path:?}: {cause}")]
    Io {
        /// The disk's path.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}
