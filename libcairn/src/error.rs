//! Failures as C sees them: an errno value and a message.

use std::{cell::RefCell, ffi::CString, ffi::c_char, ffi::c_int, fmt::Display, io};

use cairn_protocol::control::Code;
use cairn_reactor::StartError;

pub type Result<T> = std::result::Result<T, Error>;

thread_local! {
    static LATEST: RefCell<CString> = RefCell::default();
}

pub struct Error {
    pub errno: c_int,
    pub message: CString,
}

impl Error {
    pub fn new(errno: c_int, message: impl Display) -> Self {
        Self { errno, message: to_c_string(&message.to_string()) }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(libc::EINVAL, message)
    }

    /// Makes this the thread's latest failure, and gives what the failed call returns.
    pub fn record(self) -> c_int {
        // A thread that is exiting has nowhere to keep the message.
        let _ = LATEST.try_with(|latest| latest.replace(self.message));
        -self.errno
    }
}

/// The message that this thread recorded last.
pub fn latest_message() -> *const c_char {
    LATEST.try_with(|latest| latest.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "?")).expect("no NUL is left")
}

pub fn errno_of(error: &io::Error) -> c_int {
    error.raw_os_error().unwrap_or(libc::EIO)
}

impl From<cairn_client::Error> for Error {
    fn from(error: cairn_client::Error) -> Self {
        use cairn_client::Error::*;
        let errno = match &error {
            NoSuchVolume(_) | NoSuchSnapshot(_) => libc::ENOENT,
            Deleted => libc::ENODEV,
            InUse(_) => libc::EBUSY,
            NotAttached | ReadOnly => libc::EROFS,
            Detached => libc::ESTALE,
            OutOfRange { .. } => libc::ERANGE,
            NoSpace => libc::ENOSPC,
            Lost | SnapshotAbandoned(_) => libc::EIO,
            Invalid(_) => libc::EINVAL,
            MastersUnreachable(_) => libc::EHOSTUNREACH,
            Refused(refusal) => match refusal.code() {
                // Without a code, one end does not trust the other's credential.
                None | Some(Code::Denied | Code::WrongCluster) => libc::EACCES,
                Some(Code::Unavailable | Code::NotLeader) => libc::EHOSTUNREACH,
                Some(Code::NotFound) => libc::ENOENT,
                Some(Code::Invalid) => libc::EINVAL,
                Some(Code::NoSpace) => libc::ENOSPC,
                Some(Code::Stale | Code::Obsolete | Code::Superseded) => libc::ESTALE,
                Some(_) => libc::EIO,
            },
        };
        Self::new(errno, error)
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        match &error {
            StartError::Forbidden(cause) | StartError::Resources(cause) => {
                Self::new(errno_of(cause), error)
            }
            StartError::KernelTooOld | StartError::Cpu(_) => Self::invalid(error),
        }
    }
}

impl From<cairn_sdk::Error> for Error {
    fn from(error: cairn_sdk::Error) -> Self {
        use cairn_sdk::Error::*;
        match error {
            Client(error) => error.into(),
            Reactor(error) => error.into(),
            Config(_) | NoCredential => Self::invalid(error),
            Credential(_) => Self::new(libc::EACCES, error),
            Thread(ref cause) => Self::new(errno_of(cause), error),
            _ => Self::new(libc::EIO, error),
        }
    }
}
