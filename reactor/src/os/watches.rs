//! The ring's multishot polls on the descriptors of [`crate::FdWatch`]es.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use slab::Slab;

/// A watch's entries carry this plus its key, which no token reaches.
pub(super) const FIRST_ID: u64 = 1 << 62;

struct Watched {
    descriptor: OwnedFd,
    /// `None` once the watch was removed, while the kernel still polls the descriptor.
    signalled: Option<Rc<Cell<bool>>>,
    polled: bool,
}

/// The watched descriptors of one ring, by key.
#[derive(Default)]
pub(super) struct Watches(Slab<Watched>);

/// A poll that reports every time `descriptor` is signalled.
pub(super) fn edges_of(descriptor: &impl AsFd) -> squeue::Entry {
    let readable = u32::from(libc::POLLIN.cast_unsigned());
    opcode::PollAdd::new(Fd(descriptor.as_fd().as_raw_fd()), readable).multi(true).build()
}

impl Watches {
    pub(super) fn add(
        &mut self,
        descriptor: OwnedFd,
        signalled: Rc<Cell<bool>>,
    ) -> (usize, squeue::Entry) {
        let entry = edges_of(&descriptor);
        let key = self.0.insert(Watched { descriptor, signalled: Some(signalled), polled: true });
        (key, entry.user_data(FIRST_ID + key as u64))
    }

    /// Returns the identifier of the poll to cancel, if there still is one.
    pub(super) fn remove(&mut self, key: usize) -> Option<u64> {
        self.0[key].signalled = None;
        if self.0[key].polled {
            return Some(FIRST_ID + key as u64);
        }
        self.0.remove(key);
        None
    }

    /// Returns the entry that renews the poll, if the kernel has ended it.
    pub(super) fn complete(&mut self, completion: &cqueue::Entry) -> Option<squeue::Entry> {
        let key = usize::try_from(completion.user_data() - FIRST_ID).expect("a key");
        let watched = &mut self.0[key];
        watched.signalled.iter().for_each(|signalled| signalled.set(true));
        if cqueue::more(completion.flags()) {
            return None;
        }
        if watched.signalled.is_none() {
            self.0.remove(key);
            return None;
        }
        // A removed device would complete each new poll at once.
        let (events, gone) = (completion.result(), i32::from(libc::POLLERR | libc::POLLHUP));
        watched.polled = events >= 0 && events & gone == 0;
        watched.polled.then(|| edges_of(&watched.descriptor).user_data(completion.user_data()))
    }
}
