//! Passing descriptors through `execve`.
#![allow(unsafe_code)]

use std::{
    convert::Infallible,
    env,
    ffi::{CString, OsString, c_char},
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStringExt,
    },
    path::Path,
    ptr,
};

const STANDARD_STREAMS: RawFd = 3;

/// Takes a descriptor that the previous program left open. No other thread may be opening or
/// closing descriptors.
pub fn adopt(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and fails if the descriptor is not open.
    if number < STANDARD_STREAMS || unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not passed on")));
    }
    set_close_on_exec(number, true);
    // SAFETY: it is open, and has no owner: those that this program has opened or adopted are all
    // marked close-on-exec, and it was not.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

fn set_close_on_exec(number: RawFd, close: bool) {
    // SAFETY: the call takes no pointer, and neither uses nor closes the descriptor.
    unsafe { libc::fcntl(number, libc::F_SETFD, if close { libc::FD_CLOEXEC } else { 0 }) };
}

/// Replaces this program with `program`, keeping the arguments and environment, and puts the
/// descriptor number of `record` in `variable`. Only `record`, `kept` and the standard streams stay
/// open. Returns only on failure.
pub fn replace_program(
    program: &Path,
    variable: &str,
    record: &File,
    kept: &[OwnedFd],
) -> io::Error {
    let replace = || -> io::Result<Infallible> {
        // SPDK and the RDMA providers do not mark all their descriptors close-on-exec.
        for entry in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
            if let Ok(number @ STANDARD_STREAMS..) = entry.file_name().to_string_lossy().parse() {
                set_close_on_exec(number, true);
            }
        }
        for number in kept.iter().map(AsRawFd::as_raw_fd).chain([record.as_raw_fd()]) {
            set_close_on_exec(number, false);
        }
        let own = (variable.into(), record.as_raw_fd().to_string().into());
        let variables = env::vars_os().filter(|(name, _)| name != variable).chain([own]);
        let assignment = |(name, value): (OsString, OsString)| [name, value].join("=".as_ref());
        let environment = c_strings(variables.map(assignment))?;
        let arguments = c_strings(env::args_os())?;
        let program = CString::new(program.as_os_str().as_encoded_bytes())?;
        let (argv, envp) = (pointers(&arguments), pointers(&environment));
        cairn_process::flush_output();
        // `Command::exec` would make SIGPIPE fatal after a failure, and in the next program's
        // first moments.
        // SAFETY: both lists end with a null pointer, and point to strings that outlive the call.
        unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), envp.as_ptr()) };
        Err(io::Error::last_os_error())
    };
    let Err(error) = replace();
    error
}

fn c_strings(words: impl Iterator<Item = OsString>) -> io::Result<Vec<CString>> {
    words.map(|word| Ok(CString::new(word.into_vec())?)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}
