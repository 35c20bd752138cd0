//! Large sends whose bytes the NIC takes from our buffers, without a copy in the kernel.
//!
//! Such a send has two completions: its result, and later a notification that TCP will not send
//! those bytes again. Its buffers are held until the second (safety rule 14).

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Weak};

use io_uring::cqueue;
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use super::socket;
use crate::BufList;
use crate::driver::{Descriptor, Token};

/// A send's entry carries this plus its key, which no token reaches.
pub(super) const FIRST_ID: u64 = 1 << 61;
/// `IORING_SEND_ZC_REPORT_USAGE` of Linux 6.2, and the bit of the notification that it asks for.
pub(super) const REPORT_USAGE: u16 = 1 << 3;
const WAS_COPIED: i32 = i32::MIN;

/// Below these, pinning the pages and taking the notification cost more than a copy.
const SEND_BYTES_MIN: usize = 128 << 10;
const MEAN_PIECE_BYTES_MIN: usize = 16 << 10;

/// The results with which the kernel, the socket or a limit refuses this kind of send.
const REFUSALS: [i32; 5] =
    [-libc::EINVAL, -libc::EOPNOTSUPP, -libc::ENOMEM, -libc::ENOBUFS, -libc::EMSGSIZE];

/// A socket that is not kept open by this reference.
type SocketRef = (RawFd, Weak<dyn Any + Send + Sync>);

struct HeldSend {
    token: Token,
    socket: SocketRef,
    _data: BufList,
    /// Whether one of its two completions has come. Nothing here relies on their order.
    is_half_complete: bool,
}

/// Chooses the sends of one ring that go without a copy, and holds their buffers.
pub(super) struct ZeroCopySends {
    is_allowed: bool,
    held: Slab<HeldSend>,
    /// The sockets on which the kernel has refused or copied such a send, as it does on loopback.
    copying: BTreeMap<RawFd, Weak<dyn Any + Send + Sync>>,
}

impl ZeroCopySends {
    /// Pinned pages count against the user's locked memory, as rings do. Under a limit, sends could
    /// therefore keep another process from starting.
    pub(super) fn if_memory_is_unlimited() -> Self {
        Self::new(getrlimit(Resource::Memlock).current.is_none())
    }

    pub(super) fn new(is_allowed: bool) -> Self {
        Self { is_allowed, held: Slab::new(), copying: BTreeMap::new() }
    }

    /// The identifier for the send's entry, unless it should be an ordinary one.
    pub(super) fn begin(&mut self, token: Token, to: &Descriptor, data: &BufList) -> Option<u64> {
        let least_bytes = SEND_BYTES_MIN.max(data.iter().len() * MEAN_PIECE_BYTES_MIN);
        if !self.is_allowed || data.len() < least_bytes {
            return None;
        }
        let (fd, socket) = (socket::of(to).as_raw_fd(), Arc::downgrade(to));
        if self.copying.get(&fd).is_some_and(|known| known.ptr_eq(&socket)) {
            return None;
        }
        let (socket, _data) = ((fd, socket), data.clone());
        let key = self.held.insert(HeldSend { token, socket, _data, is_half_complete: false });
        Some(FIRST_ID + key as u64)
    }

    /// Takes either completion. For a result, returns the request and its status, which for a
    /// refusal is one that has the request made again.
    pub(super) fn complete(&mut self, id: u64, status: i32, flags: u32) -> Option<(Token, i32)> {
        let key = usize::try_from(id - FIRST_ID).expect("a key");
        let is_result = !cqueue::notif(flags);
        let HeldSend { token, socket: (fd, socket), is_half_complete, .. } = &mut self.held[key];
        let copies = if is_result { REFUSALS.contains(&status) } else { status & WAS_COPIED != 0 };
        if copies && socket.strong_count() > 0 {
            self.copying.insert(*fd, socket.clone());
        }
        let result = is_result.then_some((*token, if copies { -libc::EINTR } else { status }));
        // A send that failed early has no notification.
        if std::mem::replace(is_half_complete, true) || (is_result && !cqueue::more(flags)) {
            self.held.remove(key);
        }
        result
    }

    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }
}

impl Drop for ZeroCopySends {
    fn drop(&mut self) {
        // A closed socket goes on sending, and would send whatever these buffers were reused for.
        self.held.drain().for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;
    use crate::BufMut;

    /// `IORING_CQE_F_MORE` and `IORING_CQE_F_NOTIF`.
    const MORE: u32 = 1 << 1;
    const NOTIFICATION: u32 = 1 << 3;

    #[test]
    fn a_send_is_held_until_its_last_completion_whichever_that_is() {
        let socket: Descriptor = Arc::new(Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        let (mut sends, data) = (ZeroCopySends::new(true), BufMut::new(SEND_BYTES_MIN).into());
        for completions in [
            &[(100, MORE), (0, NOTIFICATION)][..],
            &[(0, NOTIFICATION), (100, MORE)],
            &[(-libc::ECANCELED, MORE), (0, NOTIFICATION)],
            &[(-libc::EPIPE, 0)],
        ] {
            let id = sends.begin(Token(7), &socket, &data).unwrap();
            for &(status, flags) in completions {
                assert_eq!(sends.held(), 1);
                let result = sends.complete(id, status, flags).map(|(token, it)| (token.0, it));
                assert_eq!(result, (flags != NOTIFICATION).then_some((7, status)));
            }
            assert_eq!(sends.held(), 0);
        }
    }
}
