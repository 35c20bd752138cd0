//! Keeps the program's signals away from the library's threads.
#![allow(unsafe_code)]

use std::{mem, ptr};

/// Threads inherit the mask, so those that `start` creates take none of the program's signals.
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: a set of zeros is valid, and both calls get pointers to whole sets.
    let previous = unsafe {
        let (mut all, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut previous);
        previous
    };
    let started = start();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const previous, ptr::null_mut()) };
    started
}
