//! Identifies this machine and its processes, so that a holder and its users are recognized after a
//! restart.

use std::{
    fs,
    hash::Hasher,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        linux::net::SocketAddrExt,
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    path::Path,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use cairn_client::Place;
use cairn_protocol::{ClusterId, pb::VolumeUser};

/// `PF_EXITING`, among the flags in `/proc/PID/stat`. It is set before the process's sockets close.
const EXITING: u64 = 4;
/// How long a holder waits for a killed predecessor to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static PID_SPACE: LazyLock<u64> = LazyLock::new(|| boot_scoped_digest(&namespace("pid")));

/// SipHash-2-4, but never 0, which means none. Releases must agree on the value, so this uses the
/// deprecated `SipHasher`: the algorithm of `DefaultHasher` may change.
#[allow(deprecated)]
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = std::hash::SipHasher::new();
    hasher.write(bytes);
    hasher.finish().max(1)
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().filter(|text| !text.trim().is_empty())
}

fn namespace(kind: &str) -> String {
    fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default().display().to_string()
}

fn boot_scoped_digest(text: &str) -> u64 {
    let boot = read("/proc/sys/kernel/random/boot_id");
    boot.map_or(0, |boot| digest(format!("{boot}{text}").as_bytes()))
}

/// Makes this process the only holder called `name` in its network namespace, until it exits or
/// reloads. `job` identifies what it serves on this machine, and is the same after a reboot.
pub fn claim_place(cluster: ClusterId, name: &str, job: &str) -> io::Result<Place> {
    // An abstract socket needs no directory, and nobody can delete it while the process runs.
    let lock = format!("cairn-holder-{cluster}-{:016x}", digest(name.as_bytes()));
    let (address, began) = (SocketAddr::from_abstract_name(&lock)?, Instant::now());
    while let Err(error) = UnixDatagram::bind_addr(&address).map(std::mem::forget) {
        if error.kind() != io::ErrorKind::AddrInUse {
            return Err(error);
        } else if began.elapsed() > EXIT_TIMEOUT {
            return Err(io::Error::other(format!(
                "another process on this host is called {name}; stop it, or give this one another \
                 name or socket"
            )));
        }
        thread::sleep(EXIT_TIMEOUT / 100);
    }
    // Hosts that were cloned from one image may have the same machine id.
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let board = read("/sys/class/dmi/id/product_uuid").unwrap_or_default();
    let origin = |machine| digest(format!("{machine}{board}{host}\n{job}").as_bytes());
    Ok(Place {
        lock: boot_scoped_digest(&format!("{}{lock}", namespace("net"))),
        origin: read("/etc/machine-id").map_or(0, origin),
    })
}

/// When a process started, unless it is ending or is hidden from this one.
fn start_time(pid: u32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The program's name, in brackets, may have any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    field(22).filter(|_| field(9).is_some_and(|flags| flags & EXITING == 0))
}

/// A volume user on `host`, identified by the process `pid` if that is visible.
pub(crate) fn volume_user(host: String, pid: Option<u32>) -> VolumeUser {
    let seen = pid.filter(|_| *PID_SPACE != 0).and_then(|pid| Some((pid, start_time(pid)?)));
    let Some((pid, started)) = seen else { return VolumeUser { host, ..Default::default() } };
    VolumeUser { host, pid, pid_space: *PID_SPACE, started, ..Default::default() }
}

/// `None` if the user's process is not visible from this pid namespace.
pub(crate) fn is_running(user: &VolumeUser) -> Option<bool> {
    (user.pid != 0 && user.pid_space == *PID_SPACE)
        .then(|| start_time(user.pid) == Some(user.started))
}

/// The process that connected a Unix socket.
#[allow(unsafe_code)]
pub(crate) fn unix_peer(socket: impl AsFd) -> Option<u32> {
    // The pid is 0 for a process outside this namespace, which `rustix` cannot represent.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of::<libc::ucred>().try_into().expect("small");
    let (socket, into) = (socket.as_fd().as_raw_fd(), &raw mut peer);
    // SAFETY: `into` has room for `length` bytes, and any bytes are a valid `ucred`.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into.cast(), &mut length)
    };
    u32::try_from(peer.pid).ok().filter(|&pid| status == 0 && pid != 0)
}

/// A process of the user `uid` that has the socket `inode` open. This reads much of `/proc`, and
/// without privileges finds only processes of this one's user.
pub(crate) fn process_with_socket(uid: u32, inode: u32) -> Option<u32> {
    let wanted = format!("socket:[{inode}]");
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        process.metadata().ok().filter(|it| it.uid() == uid)?;
        let mut open = fs::read_dir(process.path().join("fd")).ok()?.flatten();
        open.any(|it| fs::read_link(it.path()).is_ok_and(|to| to == Path::new(&wanted)))
            .then_some(pid)
    })
}
