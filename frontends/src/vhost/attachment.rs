//! Keeps the volume attached while a guest uses it, and passes the attachment on when the guest
//! migrates.
//!
//! A VMM stops the queues at a migration's source before it starts them at the destination. The
//! source then offers its attachment under a [`MigrationTicket`], which can be computed only from
//! the guest's memory. The destination attaches with that ticket, which fences the source. If the
//! guest resumes at the source instead, the source withdraws the offer. A guest that is only paused
//! or rebooting keeps its volume.

use std::{
    pin::pin,
    sync::{Arc, OnceLock, mpsc},
    time::Duration,
};

use cairn_client::{Error, Volume};
use cairn_fabric::Fabric;
use cairn_protocol::{pb::VolumeUser, users::LOCAL_HOST_PREFIX};
use cairn_reactor::{now, remote, sleep};
use futures_executor::block_on;
use futures_util::future::{Either, select};
use parking_lot::Mutex;

use crate::{ClientRuntime, process};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How long a guest that boots waits for another holder to leave.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the VMM is kept waiting for the masters. After that the call continues in the
/// background.
const VMM_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether the guest has got its volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Pending,
    Granted,
    Refused,
}

/// A digest of a queue's state, by which both ends of a migration recognize the same guest.
#[derive(Clone, Copy, Default)]
pub struct MigrationTicket {
    pub value: u64,
    /// Whether the queue has answered any request.
    pub is_used: bool,
}

/// Tells the queues whether they may serve requests. It is set once.
pub struct AccessGate {
    access: OnceLock<Access>,
    ticket: Mutex<MigrationTicket>,
}

impl AccessGate {
    pub fn access(&self) -> Access {
        self.access.get().copied().unwrap_or(Access::Pending)
    }

    /// Queues start one by one, and the ticket that the source offered may be a later queue's.
    pub fn set_ticket(&self, ticket: MigrationTicket) {
        *self.ticket.lock() = ticket;
    }
}

/// A request to the [`AttachmentTask`]. Each cancels the previous one, if that is unfinished. The
/// sender is dropped when the request is done.
enum AttachmentRequest {
    Run {
        gate: Arc<AccessGate>,
        /// Whether the guest has used the disk before, under this VMM.
        resumes: bool,
        vmm: Option<u32>,
    },
    Offer(MigrationTicket, mpsc::Sender<()>),
    Leave(MigrationTicket, mpsc::Sender<()>),
}

/// The control thread's handle on the [`AttachmentTask`].
pub struct AttachmentManager(remote::Sender<AttachmentRequest>);

/// The host under which the masters list an export's VMM.
pub fn vmm_host(runtime: &ClientRuntime) -> String {
    format!("{LOCAL_HOST_PREFIX}{}", runtime.client.holder())
}

impl AttachmentManager {
    pub fn start(runtime: &ClientRuntime, volume: Volume) -> Self {
        let (requests, mut waiting) = remote::channel(16);
        let host = vmm_host(runtime);
        drop(runtime.spawn(0, async move |fabric| {
            let (vmm, may_withdraw, unsent_offer) = Default::default();
            let mut task = AttachmentTask { volume, fabric, host, vmm, may_withdraw, unsent_offer };
            let mut request = waiting.recv().await;
            while let Some(current) = request {
                request = match select(pin!(task.handle(current)), pin!(waiting.recv())).await {
                    Either::Left(((), next)) => next.await,
                    Either::Right((newer, _)) => newer,
                };
            }
        }));
        Self(requests)
    }

    /// Blocks while the queue is full. The callers are not reactors.
    fn send(&self, request: AttachmentRequest) {
        drop(block_on(self.0.send(request)));
    }

    fn wait_for(&self, request: impl FnOnce(mpsc::Sender<()>) -> AttachmentRequest) {
        let (reply, done) = mpsc::channel();
        self.send(request(reply));
        let _ = done.recv_timeout(VMM_WAIT_TIMEOUT);
    }

    /// The guest is starting to run here. Attaches the volume in the background, and then sets the
    /// gate.
    pub fn run(&self, resumes: bool, ticket: MigrationTicket, vmm: Option<u32>) -> Arc<AccessGate> {
        let gate = Arc::new(AccessGate { access: OnceLock::new(), ticket: ticket.into() });
        self.send(AttachmentRequest::Run { gate: gate.clone(), resumes, vmm });
        gate
    }

    /// The guest has stopped for a migration, and has no request in flight.
    pub fn offer(&self, ticket: MigrationTicket) {
        self.wait_for(|reply| AttachmentRequest::Offer(ticket, reply));
    }

    /// The VMM has exited. A paused guest may have been migrated or saved without any message, so
    /// the masters get its ticket too.
    pub fn leave(&self, ticket: MigrationTicket) {
        self.wait_for(|reply| AttachmentRequest::Leave(ticket, reply));
    }
}

/// The task on reactor 0 that attaches, offers and detaches the volume.
struct AttachmentTask {
    volume: Volume,
    fabric: Fabric,
    host: String,
    vmm: Option<VolumeUser>,
    /// Whether the VMM that stopped for a migration is the one that is connected.
    may_withdraw: bool,
    /// An offer that the masters have not confirmed.
    unsent_offer: Option<MigrationTicket>,
}

async fn retry_transient(mut attempt: impl AsyncFnMut() -> Result<(), Error>) -> Result<(), Error> {
    let mut has_logged = false;
    loop {
        match attempt().await {
            Err(error) if error.is_transient() => {
                if !std::mem::replace(&mut has_logged, true) {
                    tracing::warn!(%error, "waiting for the masters");
                }
                sleep(RETRY_INTERVAL).await;
            }
            result => return result,
        }
    }
}

impl AttachmentTask {
    async fn handle(&mut self, request: AttachmentRequest) {
        let (action, result) = match request {
            AttachmentRequest::Run { gate, resumes, vmm } => {
                let result = self.acquire(&gate, resumes).await;
                let access = if result.is_ok() { Access::Granted } else { Access::Refused };
                let _ = gate.access.set(access);
                if result.is_ok() && !self.volume.is_read_only() {
                    self.record_vmm(vmm);
                    let _ = self.volume.record_users().await;
                }
                ("attach the volume, so the guest gets I/O errors", result)
            }
            AttachmentRequest::Offer(ticket, _reply)
                if self.volume.is_offered() || self.volume.is_attached() =>
            {
                (self.may_withdraw, self.unsent_offer) = (true, Some(ticket));
                tracing::info!("the guest is migrating; offering the volume to its destination");
                ("offer the volume", self.offer().await)
            }
            // The destination may not run the guest until long after the source's VMM has gone.
            AttachmentRequest::Leave(_, _reply)
                if self.volume.is_offered() || self.unsent_offer.is_some() =>
            {
                self.may_withdraw = false;
                self.record_vmm(None);
                let offered = self.offer().await;
                let _ = self.volume.record_users().await;
                ("offer the volume", offered)
            }
            // There is nothing to offer. Detach, in case an attach is still in flight.
            AttachmentRequest::Offer(ticket, _reply) | AttachmentRequest::Leave(ticket, _reply) => {
                self.record_vmm(None);
                let ticket = if ticket.is_used { ticket.value } else { 0 };
                let detach = async || self.volume.detach_with_ticket(ticket).await;
                ("detach the volume", retry_transient(detach).await)
            }
        };
        if let Err(error) = result {
            tracing::error!(%error, "cannot {action}");
        }
    }

    async fn offer(&mut self) -> Result<(), Error> {
        let Some(ticket) = self.unsent_offer else { return Ok(()) };
        let result =
            retry_transient(async || self.volume.offer_with_ticket(ticket.value).await).await;
        self.unsent_offer = None;
        result
    }

    /// Records the VMM as the volume's user, so that a restarted export can tell when it has
    /// exited.
    fn record_vmm(&mut self, pid: Option<u32>) {
        let earlier = self.volume.recorded_users().into_iter().filter(|it| it.host == self.host);
        earlier.chain(self.vmm.take()).for_each(|user| self.volume.remove_user(&user));
        self.vmm = Some(process::volume_user(self.host.clone(), pid)).filter(|user| user.pid != 0);
        self.vmm.iter().for_each(|user| self.volume.add_user(user));
    }

    async fn acquire(&mut self, gate: &AccessGate, resumes: bool) -> Result<(), Error> {
        if self.volume.is_read_only() {
            return Ok(());
        }
        self.unsent_offer = None;
        if self.may_withdraw && self.volume.is_offered() {
            // This fails if the guest has run elsewhere, since the disk has changed under this
            // copy.
            retry_transient(async || self.volume.withdraw_offer().await).await?;
        }
        // A new attachment also voids an offer that is still on its way to the masters.
        if resumes {
            return retry_transient(async || self.volume.reattach(&self.fabric).await).await;
        }
        // The VMM may be stale to the masters, but a guest that starts afresh has nothing cached.
        self.vmm.take().inspect(|user| self.volume.remove_user(user));
        let mut deadline = None;
        loop {
            let ticket = *gate.ticket.lock();
            let attach = async || self.volume.attach_with_ticket(&self.fabric, ticket.value).await;
            // A guest that has migrated here is using its disk, so it waits and gets no errors.
            let waits = |deadline| ticket.is_used || now() < deadline;
            match retry_transient(attach).await {
                Err(Error::InUse(cause)) if deadline.is_none_or(waits) => {
                    deadline.get_or_insert_with(|| {
                        tracing::warn!(cause, "waiting for the volume");
                        now() + IN_USE_TIMEOUT
                    });
                    sleep(RETRY_INTERVAL).await;
                }
                result => return result.inspect(|()| tracing::info!("attached the volume")),
            }
        }
    }
}
