//! The functions of `include/cairn.h`, which check and convert their arguments.
//!
//! Each has the same condition for safety: its pointers are NULL, or are as the header says.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    ptr, slice,
    time::Duration,
};

use cairn_client::Change;
use cairn_reactor::Spin;
use libc::iovec;

use crate::{
    buffers::{ReadBuffers, gather},
    cluster::Cluster,
    error::{self, Error, Result},
    log,
    queue::{Completion, Queue, Request},
    volume::Volume,
};

const VOLUME_WRITE: c_uint = 1;
const QUEUE_SPIN: c_uint = 1;

/// Where a new handle is stored.
type Out<'a, T> = Option<&'a mut MaybeUninit<*mut T>>;
type LogFunction = unsafe extern "C" fn(*mut c_void, c_int, *const c_char);

fn status(call: impl FnOnce() -> Result<c_int>) -> c_int {
    call().unwrap_or_else(Error::record)
}

fn required<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Error::invalid(format_args!("`{name}` is NULL")))
}

/// Stores a new handle, or NULL after a failure.
fn create<T>(name: &str, out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        let out = required(name, out)?.write(ptr::null_mut());
        *out = Box::into_raw(Box::new(make()?));
        Ok(0)
    })
}

/// Whether `flags` is `known`. It refuses the flags of a later release.
fn has_flag(flags: c_uint, known: c_uint) -> Result<bool> {
    match flags & !known {
        0 => Ok(flags == known),
        unknown => Err(Error::invalid(format_args!("the flags {unknown:#x} are unknown"))),
    }
}

/// # Safety
///
/// `text` must be NULL, or a C string that outlives the result.
unsafe fn optional_text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
///
/// `iov` must be NULL, or have `count` entries that outlive the result.
unsafe fn vectors<'a>(iov: *const iovec, count: c_int) -> Result<&'a [iovec]> {
    match usize::try_from(count) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller vouches for it.
        Ok(count) if !iov.is_null() => Ok(unsafe { slice::from_raw_parts(iov, count) }),
        _ => Err(Error::invalid("`iov` is NULL, or `count` is negative")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cairn_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn cairn_error() -> *const c_char {
    error::latest_message()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_set_log(
    level: c_int,
    function: Option<LogFunction>,
    context: *mut c_void,
) -> c_int {
    let context = context.expose_provenance();
    let sink = function.map(|function| -> log::Sink {
        // SAFETY: the header demands a function that any thread can call with this context.
        Box::new(move |level, line| unsafe {
            function(ptr::with_exposed_provenance_mut(context), level, line.as_ptr());
        })
    });
    status(|| log::set(level, sink).map(|()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_connect(
    config: *const c_char,
    holder: *const c_char,
    cluster: Out<'_, Cluster>,
) -> c_int {
    // SAFETY: both are NULL or C strings.
    let (config, holder) = unsafe { (optional_text(config), optional_text(holder)) };
    let config = config.map(|path| OsStr::from_bytes(path.to_bytes()).into());
    let holder = holder.map(|name| name.to_string_lossy().into_owned());
    create("cluster", cluster, || Cluster::connect(config, holder))
}

#[unsafe(no_mangle)]
extern "C" fn cairn_disconnect(cluster: Option<Box<Cluster>>) {
    drop(cluster);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_volume_open(
    cluster: Option<&Cluster>,
    name: *const c_char,
    flags: c_uint,
    volume: Out<'_, Volume>,
) -> c_int {
    // SAFETY: it is NULL or a C string.
    let name = unsafe { optional_text(name) };
    create("volume", volume, || {
        let name = required("name", name)?.to_string_lossy();
        Volume::open(required("cluster", cluster)?, &name, has_flag(flags, VOLUME_WRITE)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cairn_volume_size(volume: Option<&Volume>) -> u64 {
    volume.map_or(0, Volume::size_bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_volume_close(volume: *mut Volume) -> c_int {
    status(|| {
        // SAFETY: it is NULL or an open handle.
        if let Some(open) = unsafe { volume.as_ref() } {
            open.check_idle()?;
            // SAFETY: `create` boxed it, and the program gives it up.
            unsafe { Box::from_raw(volume) }.close()?;
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cairn_queue_create(
    cluster: Option<&Cluster>,
    depth: c_uint,
    flags: c_uint,
    queue: Out<'_, Queue>,
) -> c_int {
    create("queue", queue, || {
        let spin = if has_flag(flags, QUEUE_SPIN)? { Spin::Adaptive } else { Spin::NEVER };
        Queue::new(required("cluster", cluster)?, depth as usize, spin)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_queue_wait(
    queue: Option<&Queue>,
    completions: *mut MaybeUninit<Completion>,
    min: c_uint,
    max: c_uint,
    timeout_ns: i64,
) -> c_int {
    status(|| {
        let mut queue = required("queue", queue)?.state()?;
        let room = match max {
            _ if min > max => return Err(Error::invalid("`min` exceeds `max`")),
            0 => &mut [],
            _ if completions.is_null() => return Err(Error::invalid("`completions` is NULL")),
            // SAFETY: it has room for `max` entries.
            _ => unsafe { slice::from_raw_parts_mut(completions, max as usize) },
        };
        let timeout = u64::try_from(timeout_ns).ok().map(Duration::from_nanos);
        Ok(queue.wait(room, min as usize, timeout).try_into().expect("no more than a depth"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cairn_queue_fd(queue: Option<&Queue>) -> c_int {
    status(|| required("queue", queue)?.state()?.descriptor())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_queue_destroy(queue: *mut Queue) -> c_int {
    status(|| {
        // SAFETY: it is NULL or a live handle.
        if let Some(live) = unsafe { queue.as_ref() } {
            drop(live.state()?);
            // SAFETY: `create` boxed it on this thread, and the program gives it up.
            drop(unsafe { Box::from_raw(queue) });
        }
        Ok(0)
    })
}

fn submit(
    (queue, volume): (Option<&Queue>, Option<&Volume>),
    offset: u64,
    context: *mut c_void,
    make: impl FnOnce() -> Result<Request>,
) -> c_int {
    status(|| {
        let mut queue = required("queue", queue)?.state()?;
        queue.submit(required("volume", volume)?, offset, context, make).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_read(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    buffer: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> c_int {
    let part = [iovec { iov_base: buffer, iov_len: length }];
    // SAFETY: the buffer stays valid until the request has ended, or its queue has been destroyed.
    let make = || unsafe { ReadBuffers::new(&part) }.map(Request::Read);
    submit((queue, volume), offset, context, make)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_readv(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    iov: *const iovec,
    count: c_int,
    context: *mut c_void,
) -> c_int {
    // SAFETY: as in `cairn_read`, and the array has `count` entries.
    let make = || unsafe { ReadBuffers::new(vectors(iov, count)?) }.map(Request::Read);
    submit((queue, volume), offset, context, make)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_write(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    buffer: *const c_void,
    length: usize,
    context: *mut c_void,
) -> c_int {
    let part = [iovec { iov_base: buffer.cast_mut(), iov_len: length }];
    // SAFETY: the buffer is valid during this call.
    let make = || Ok(Request::Change(Change::Write(unsafe { gather(&part) }?)));
    submit((queue, volume), offset, context, make)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cairn_writev(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    iov: *const iovec,
    count: c_int,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the array and its buffers are valid during this call.
    let make = || Ok(Request::Change(Change::Write(unsafe { gather(vectors(iov, count)?) }?)));
    submit((queue, volume), offset, context, make)
}

#[unsafe(no_mangle)]
extern "C" fn cairn_write_zeroes(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    length_bytes: u64,
    context: *mut c_void,
) -> c_int {
    submit((queue, volume), offset, context, || Ok(Request::Change(Change::Zero { length_bytes })))
}

#[unsafe(no_mangle)]
extern "C" fn cairn_discard(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    offset: u64,
    length_bytes: u64,
    context: *mut c_void,
) -> c_int {
    submit((queue, volume), offset, context, || Ok(Request::Change(Change::Trim { length_bytes })))
}

#[unsafe(no_mangle)]
extern "C" fn cairn_flush(
    queue: Option<&Queue>,
    volume: Option<&Volume>,
    context: *mut c_void,
) -> c_int {
    submit((queue, volume), 0, context, || Ok(Request::Flush))
}
