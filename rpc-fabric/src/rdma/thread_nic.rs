//! One thread's completion queues, which its reactor polls, and its share of the NIC's READs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use cairn_reactor::{FdWatch, Poller, PollerGuard, register_poller};

use super::credits::Credits;
use super::nic::{Nic, Rdma};
use crate::channel::control::Decline;
use crate::sync::Wakeup;
use crate::verbs::{Completion, CompletionQueue, Notifier, QueuePair, SEND_DEPTH, VerbsError};

/// A completion queue serves as many queue pairs as cannot overflow it together.
const QUEUE_ENTRIES: usize = 8191;

/// One thread's access to one port. The thread polls nothing while it has no queue pair there.
pub(crate) struct ThreadPort {
    pub(crate) rdma: Rdma,
    threads: usize,
    thread_nic: RefCell<Weak<ThreadNic>>,
}

/// Holds a queue pair's completions until its fast path handles them.
pub(super) struct Mailbox {
    pub(super) completions: RefCell<VecDeque<Completion>>,
    pub(super) wakeup: Rc<Wakeup>,
}

/// One thread's use of a NIC: its completion queues, and its share of the outstanding READs.
pub(super) struct ThreadNic {
    pub(super) nic: Arc<Nic>,
    cqs: Rc<CqPoller>,
    reads_max: usize,
    reads: Cell<usize>,
    /// The fast paths that wait to READ, first come, first served.
    readers: RefCell<VecDeque<Rc<Wakeup>>>,
    _poller: PollerGuard,
}

/// Polls a thread's completion queues, and sorts the completions into mailboxes.
struct CqPoller {
    notifier: Rc<Notifier>,
    watch: FdWatch,
    queues: RefCell<Vec<Rc<CompletionQueue>>>,
    mailboxes: RefCell<BTreeMap<u64, Rc<Mailbox>>>,
}

impl ThreadPort {
    pub(crate) fn new(rdma: Rdma, threads: usize) -> Self {
        Self { rdma, threads, thread_nic: RefCell::default() }
    }

    pub(super) fn thread_nic(&self) -> Result<Rc<ThreadNic>, Decline> {
        let nic = self.rdma.nic()?;
        if let Some(thread_nic) = self.thread_nic.borrow().upgrade() {
            return Ok(thread_nic);
        }
        let (notifier, descriptor) = Notifier::new(&nic.device)?;
        let cqs = Rc::new(CqPoller {
            notifier,
            watch: FdWatch::new(descriptor),
            queues: RefCell::default(),
            mailboxes: RefCell::default(),
        });
        let thread_nic = Rc::new(ThreadNic {
            // Shares need no lock, and a busy thread cannot starve the others.
            reads_max: (nic.config.reads_max / self.threads).max(1),
            nic,
            _poller: register_poller(cqs.clone()),
            cqs,
            reads: Cell::new(0),
            readers: RefCell::default(),
        });
        self.thread_nic.replace(Rc::downgrade(&thread_nic));
        Ok(thread_nic)
    }
}

impl ThreadNic {
    pub(super) fn create_pair(&self) -> Result<QueuePair, VerbsError> {
        let receives = Credits::receives(self.nic.config.credits);
        let queue = self.cqs.queue_with_room(SEND_DEPTH + receives)?;
        QueuePair::new(&queue, receives, self.nic.mode.scatter)
    }

    pub(super) fn open_mailbox(&self, tag: u64) -> Rc<Mailbox> {
        let mailbox = Rc::new(Mailbox { completions: RefCell::default(), wakeup: Rc::default() });
        self.cqs.mailboxes.borrow_mut().insert(tag, mailbox.clone());
        mailbox
    }

    /// `reads` is how many READs the queue pair still had in flight.
    pub(super) fn close_mailbox(&self, tag: u64, reads: usize) {
        if let Some(mailbox) = self.cqs.mailboxes.borrow_mut().remove(&tag) {
            self.readers.borrow_mut().retain(|wakeup| !Rc::ptr_eq(wakeup, &mailbox.wakeup));
        }
        self.end_reads(reads);
    }

    /// Whether a fast path with `held` READs in flight may begin another. If it must wait for its
    /// turn, `wakeup` fires when the turn comes.
    pub(super) fn begin_read(&self, wakeup: &Rc<Wakeup>, held: usize) -> bool {
        // A stalled peer holds its READs until they time out, and must leave some for the others.
        if held >= self.reads_max.div_ceil(2) {
            return false;
        }
        let mut readers = self.readers.borrow_mut();
        let place = readers.iter().position(|waiting| Rc::ptr_eq(waiting, wakeup));
        if self.reads.get() >= self.reads_max || place.unwrap_or(readers.len()) > 0 {
            readers.extend(place.is_none().then(|| wakeup.clone()));
            return false;
        }
        readers.pop_front();
        drop(readers);
        self.reads.update(|reads| reads + 1);
        self.end_reads(0);
        true
    }

    /// Gives up the turn of a fast path that cannot READ now.
    pub(super) fn skip_turn(&self, wakeup: &Rc<Wakeup>) {
        if self.readers.borrow().front().is_some_and(|first| Rc::ptr_eq(first, wakeup)) {
            self.readers.borrow_mut().pop_front();
            self.end_reads(0);
        }
    }

    pub(super) fn end_reads(&self, count: usize) {
        self.reads.update(|reads| reads - count);
        if self.reads.get() < self.reads_max {
            self.readers.borrow().front().inspect(|next| next.wake());
        }
    }
}

impl CqPoller {
    fn queue_with_room(&self, entries: usize) -> Result<Rc<CompletionQueue>, VerbsError> {
        // Drain the completions of destroyed queue pairs, whose room is about to be reused.
        self.drain();
        let mut queues = self.queues.borrow_mut();
        // Each queue pair holds a reference to its queue. This list's stands for the new pair.
        if let Some(queue) = queues.iter().find(|q| Rc::strong_count(q) * entries <= QUEUE_ENTRIES)
        {
            return Ok(queue.clone());
        }
        let queue = CompletionQueue::new(&self.notifier, QUEUE_ENTRIES)?;
        queues.push(queue.clone());
        Ok(queue)
    }

    fn drain(&self) -> bool {
        let mailboxes = self.mailboxes.borrow();
        let deliver = |completion: Completion| {
            if let Some(mailbox) = mailboxes.get(&completion.tag()) {
                mailbox.completions.borrow_mut().push_back(completion);
                mailbox.wakeup.wake();
            }
        };
        self.queues.borrow().iter().fold(false, |any, queue| queue.poll(deliver) | any)
    }
}

impl Poller for CqPoller {
    fn poll(&self) {
        self.drain();
    }

    fn arm(&self) -> bool {
        // Events are taken only now, so that this system call never delays a request.
        if self.watch.take_signal() {
            self.notifier.take_events();
        }
        for queue in self.queues.borrow().iter() {
            // Only a removed device fails here, and its fast paths fail when they next post.
            let _ = queue.arm();
        }
        !self.drain()
    }
}
