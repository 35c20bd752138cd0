//! Replaces two of libc's functions in this test program, so that the masters need no hooks for it.
#![allow(unsafe_code)]

use std::{cell::OnceCell, fs, net::SocketAddrV4, os::fd::BorrowedFd, sync::Arc};

use libc::{c_int, sockaddr, socklen_t};

use crate::{disk::Disks, network::source_address};

/// The master that a thread belongs to.
#[derive(Clone)]
pub struct Host {
    pub index: usize,
    pub disks: Arc<Disks>,
}

thread_local!(static HOST: OnceCell<Host> = const { OnceCell::new() });

pub fn enter(host: Host) {
    assert!(HOST.with(|it| it.set(host)).is_ok());
}

fn host() -> Option<Host> {
    HOST.with(|it| it.get().cloned())
}

/// The real disk is never flushed: `Disks` decides what is durable.
#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    if let Some(host) = host() {
        host.disks.flush(host.index, &fs::read_link(format!("/proc/self/fd/{fd}")).unwrap());
    }
    0
}

/// Gives a master's connections a source address that names the master.
#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    if let Some(host) = host() {
        // SAFETY: the caller keeps the socket open during the call.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        rustix::net::bind(socket, &SocketAddrV4::new(source_address(host.index), 0)).unwrap();
    }
    // SAFETY: these are the caller's arguments to the same system call.
    c_int::try_from(unsafe { libc::syscall(libc::SYS_connect, fd, address, length) }).unwrap()
}
