//! A daemon's signals, which are blocked and read from a descriptor.
//!
//! A handler would lose a signal that came just before `execve`, and leave the default action in
//! force just after it. A blocked signal stays pending until this program or the next one reads it.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Read},
    mem,
    os::fd::FromRawFd,
    ptr,
};

use rustix::process::Signal;
use tokio::io::{Interest, unix::AsyncFd};

pub const RELOAD: &[Signal] = &[Signal::HUP];
pub const STOP: &[Signal] = &[Signal::INT, Signal::TERM];

fn set_of(signals: &[Signal]) -> libc::sigset_t {
    // SAFETY: a set is an array of integers, and both calls are given a pointer to a whole one.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in signals {
            libc::sigaddset(&raw mut set, signal.as_raw());
        }
        set
    }
}

/// Call it before any thread is started, so that all threads inherit the mask.
pub fn block(signals: &[Signal]) {
    // SAFETY: the set is initialised and outlives the call, which cannot fail with these arguments.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(signals), ptr::null_mut()) };
}

/// Takes blocked signals, one at a time.
pub struct Signals(AsyncFd<File>);

impl Signals {
    pub fn new(signals: &[Signal]) -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the set is initialised and outlives the call.
        let descriptor = unsafe { libc::signalfd(-1, &set_of(signals), flags) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        // SAFETY: a file keeps its one descriptor open for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?))
    }

    /// Dropping the future loses no signal.
    pub async fn next(&self) -> Signal {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        let read = self.0.async_io(Interest::READABLE, |mut file| file.read(&mut info)).await;
        assert_eq!(read.ok(), Some(info.len()), "a signalfd gives whole records");
        let number = i32::from_ne_bytes(*info.first_chunk().expect("the number comes first"));
        Signal::from_named_raw(number).expect("one that was asked for")
    }
}
