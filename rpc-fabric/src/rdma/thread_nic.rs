//! One thread's completion queues, which its reactor polls, and its share of the NIC's READs.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use cairn_reactor::sync::Mutex;
use cairn_reactor::{FdWatch, Poller, PollerGuard, register_poller};

use super::credits::Credits;
use super::nic::{Nic, Rdma};
use super::read_budget::ThreadReads;
use crate::channel::control::Decline;
use crate::sync::Wakeup;
use crate::verbs::{
    Completion, CompletionQueue, ControlThread, DropOnControl, Notifier, PairBuffers, QueuePair,
    SEND_DEPTH, ThreadDomain, VerbsError,
};

/// A completion queue serves as many queue pairs as cannot overflow it together.
const QUEUE_ENTRIES: usize = 8191;

/// One thread's access to one port. The thread polls nothing while it has no queue pair there.
pub(crate) struct ThreadPort {
    pub(crate) rdma: Rdma,
    /// Locked while a queue pair is being made, so that two do not both make what they share.
    thread_nic: Mutex<Weak<ThreadNic>>,
}

/// Holds a queue pair's completions until its fast path handles them.
pub(super) struct Mailbox {
    pub(super) completions: RefCell<VecDeque<Completion>>,
    pub(super) wakeup: Rc<Wakeup>,
}

/// One thread's use of a NIC: its completion queues, and its share of the outstanding READs.
pub(super) struct ThreadNic {
    pub(super) nic: Arc<Nic>,
    pub(super) control: ControlThread,
    pub(super) reads: Rc<ThreadReads>,
    domain: DropOnControl<Arc<ThreadDomain>>,
    cqs: Rc<CqPoller>,
    _poller: PollerGuard,
}

/// Polls a thread's completion queues, and sorts the completions into mailboxes.
struct CqPoller {
    notifier: DropOnControl<Arc<Notifier>>,
    watch: FdWatch,
    queues: RefCell<Vec<DropOnControl<Arc<CompletionQueue>>>>,
    mailboxes: RefCell<BTreeMap<u64, Rc<Mailbox>>>,
}

impl ThreadPort {
    pub(crate) fn new(rdma: Rdma) -> Self {
        Self { rdma, thread_nic: Mutex::default() }
    }

    pub(super) async fn create_pair(
        &self,
    ) -> Result<(Rc<ThreadNic>, DropOnControl<QueuePair>), Decline> {
        let nic = self.rdma.nic()?;
        let mut current = self.thread_nic.lock().await;
        let thread_nic = match current.upgrade() {
            Some(thread_nic) => thread_nic,
            None => Rc::new(ThreadNic::new(nic).await?),
        };
        *current = Rc::downgrade(&thread_nic);
        let pair = thread_nic.create_pair().await?;
        Ok((thread_nic, pair))
    }
}

impl ThreadNic {
    async fn new(nic: Arc<Nic>) -> Result<Self, VerbsError> {
        let (control, locality) = ControlThread::start().await?;
        let (device, same_device) = (nic.device.clone(), nic.device.clone());
        let notifier = control.run(move || Notifier::new(&device, &locality)).await?;
        let domain = control.run(move || Ok(ThreadDomain::new(&same_device))).await?;
        let (vector, thread_domain) = (notifier.vector(), domain.is_exclusive());
        tracing::debug!(device = nic.device.name, vector, thread_domain, "a thread uses RDMA");
        let cqs = Rc::new(CqPoller {
            watch: FdWatch::new(notifier.descriptor()?),
            notifier,
            queues: RefCell::default(),
            mailboxes: RefCell::default(),
        });
        let (reads, _poller) = (ThreadReads::new(nic.reads.clone()), register_poller(cqs.clone()));
        Ok(Self { nic, control, reads, domain, cqs, _poller })
    }

    async fn create_pair(&self) -> Result<DropOnControl<QueuePair>, VerbsError> {
        let receives = Credits::receives(self.nic.config.credits);
        let queue = self.cqs.queue_with_room(&self.control, SEND_DEPTH + receives).await?;
        let (domain, buffers) = (self.domain.clone(), PairBuffers::new(receives)?);
        let scatter = self.nic.mode.scatter;
        self.control.run(move || QueuePair::new(&queue, &domain, buffers, scatter)).await
    }

    pub(super) fn open_mailbox(&self, tag: u64) -> Rc<Mailbox> {
        let mailbox = Rc::new(Mailbox { completions: RefCell::default(), wakeup: Rc::default() });
        self.cqs.mailboxes.borrow_mut().insert(tag, mailbox.clone());
        mailbox
    }

    pub(super) fn close_mailbox(&self, tag: u64) {
        self.cqs.mailboxes.borrow_mut().remove(&tag);
    }
}

impl CqPoller {
    async fn queue_with_room(
        &self,
        control: &ControlThread,
        entries: usize,
    ) -> Result<Arc<CompletionQueue>, VerbsError> {
        // Each queue pair holds a reference to its queue until it has been destroyed. This list's
        // stands for the new pair.
        let has_room = |queue: &&Arc<_>| Arc::strong_count(queue) * entries <= QUEUE_ENTRIES;
        let found = self.queues.borrow().iter().map(|queue| &**queue).find(has_room).cloned();
        if let Some(queue) = found {
            // Drain the completions of destroyed queue pairs, whose room is about to be reused.
            self.drain();
            return Ok(queue);
        }
        let notifier = self.notifier.clone();
        let made = control.run(move || CompletionQueue::new(&notifier, QUEUE_ENTRIES)).await?;
        let queue = made.clone();
        self.queues.borrow_mut().push(made);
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
