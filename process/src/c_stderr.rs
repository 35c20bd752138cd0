//! SPDK and the RDMA providers print errors with C's `stderr`, on the reactor threads. glibc lets a
//! program replace that stream, so their lines join the log's queue.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_void},
    ptr, slice,
};

use super::output::STDERR;

type Write = unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize;

/// `cookie_io_functions_t`.
#[repr(C)]
struct Functions {
    read: *const c_void,
    write: Write,
    seek: *const c_void,
    close: *const c_void,
}

unsafe extern "C" {
    static mut stderr: *mut libc::FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, with: Functions) -> *mut libc::FILE;
}

unsafe extern "C" fn write(_: *mut c_void, text: *const c_char, length: usize) -> isize {
    if length > 0 {
        // SAFETY: glibc passes that many bytes, which last for the call.
        STDERR.put(unsafe { slice::from_raw_parts(text.cast(), length) });
    }
    length.cast_signed()
}

/// Call it before any other thread runs C code.
pub fn redirect() {
    let with = Functions { read: ptr::null(), write, seek: ptr::null(), close: ptr::null() };
    // SAFETY: the mode is a C string, and the other three functions may be absent. The stream is
    // never closed, and no other thread reads the variable yet.
    unsafe {
        let stream = fopencookie(ptr::null_mut(), c"w".as_ptr(), with);
        if !stream.is_null() {
            libc::setvbuf(stream, ptr::null_mut(), libc::_IOLBF, 0);
            stderr = stream;
        }
    }
}
