//! An interface's statistics, its LRO and its state, by ioctl, after `linux/ethtool.h`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_short, c_void};
use std::os::fd::AsRawFd;
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

pub const ETHTOOL_GSTRINGS: u32 = 0x1b;
pub const ETHTOOL_GSTATS: u32 = 0x1d;
pub const ETHTOOL_GFLAGS: u32 = 0x25;
pub const ETH_SS_STATS: u32 = 1;
pub const ETH_FLAG_LRO: u32 = 1 << 15;
pub const ETH_GSTRING_LEN: usize = 32;
/// Enough for 32,000 names. Only the pages that the kernel fills take memory.
const BUFFER_BYTES: usize = 1 << 20;

/// Zeroed memory followed by a guard page. The kernel writes as many statistics as the driver has,
/// whatever the buffer's size, and the guard page makes it fail instead of overrunning.
struct GuardedBuffer(*mut c_void, usize);

impl GuardedBuffer {
    fn new() -> io::Result<Self> {
        let bytes = BUFFER_BYTES + rustix::param::page_size();
        // SAFETY: a new anonymous mapping aliases nothing, and only its own pages are opened.
        unsafe {
            let start =
                mm::mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let buffer = Self(start, bytes);
            mm::mprotect(start, BUFFER_BYTES, MprotectFlags::READ | MprotectFlags::WRITE)?;
            Ok(buffer)
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are mapped, initialised and this buffer's alone.
        unsafe { slice::from_raw_parts_mut(self.0.cast(), BUFFER_BYTES) }
    }

    fn word(&mut self, nth: usize) -> u32 {
        u32::from_ne_bytes(self.bytes().as_chunks().0[nth])
    }
}

impl Drop for GuardedBuffer {
    fn drop(&mut self) {
        // SAFETY: it was mapped by `new`, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.0, self.1) };
    }
}

fn request_for(interface: &str) -> io::Result<libc::ifreq> {
    if interface.len() >= libc::IFNAMSIZ {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    // SAFETY: the structure is plain data.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *to = c_char::from_ne_bytes([byte]);
    }
    Ok(request)
}

/// # Safety
///
/// What the command reads and writes through `request` must be valid for that.
unsafe fn ioctl(command: libc::c_ulong, request: &mut libc::ifreq) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: the socket is open, and the caller vouches for the rest.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), command, ptr::from_mut(request)) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Returns the structure that begins with these words, as the kernel has filled it in.
fn ethtool(interface: &str, words: &[u32]) -> io::Result<GuardedBuffer> {
    let (mut request, mut buffer) = (request_for(interface)?, GuardedBuffer::new()?);
    for (to, word) in buffer.bytes().as_chunks_mut().0.iter_mut().zip(words) {
        *to = word.to_ne_bytes();
    }
    request.ifr_ifru.ifru_data = buffer.0.cast();
    // SAFETY: the kernel writes upwards from the start of the buffer, and cannot pass its end.
    unsafe { ioctl(libc::SIOCETHTOOL, &mut request) }.map(|()| buffer)
}

/// What `ethtool -S` prints. The names are read each time, since they follow the settings.
pub fn statistics(interface: &str) -> io::Result<Vec<(String, u64)>> {
    let mut names = ethtool(interface, &[ETHTOOL_GSTRINGS, ETH_SS_STATS])?;
    let mut values = ethtool(interface, &[ETHTOOL_GSTATS])?;
    let count = names.word(2);
    if values.word(1) != count {
        return Err(io::Error::other("the statistics changed while they were read"));
    }
    let names = names.bytes()[12..].chunks(ETH_GSTRING_LEN).map(|name| {
        let name = CStr::from_bytes_until_nul(name).map_or(name, CStr::to_bytes);
        String::from_utf8_lossy(name).into_owned()
    });
    let values = values.bytes()[8..].as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    Ok(names.zip(values).take(count as usize).collect())
}

pub fn has_lro(interface: &str) -> io::Result<bool> {
    Ok(ethtool(interface, &[ETHTOOL_GFLAGS])?.word(1) & ETH_FLAG_LRO != 0)
}

/// Brings an interface up or takes it down. It needs `CAP_NET_ADMIN`.
pub fn set_up(interface: &str, up: bool) -> io::Result<()> {
    let (mut request, flag) =
        (request_for(interface)?, c_short::try_from(libc::IFF_UP).expect("1"));
    // SAFETY: both commands touch only the structure, and the first fills in its flags.
    unsafe {
        ioctl(libc::SIOCGIFFLAGS, &mut request)?;
        let flags = request.ifr_ifru.ifru_flags;
        request.ifr_ifru.ifru_flags = if up { flags | flag } else { flags & !flag };
        ioctl(libc::SIOCSIFFLAGS, &mut request)
    }
}
