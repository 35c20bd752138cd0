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
    sync::{Arc, Mutex, OnceLock, mpsc},
    time::Duration,
};

use cairn_client::{Error, Volume};
use cairn_fabric::Fabric;
use cairn_protocol::{pb::VolumeUser, users::LOCAL_HOST_PREFIX};
use cairn_reactor::{now, remote, sleep};
use futures_util::future::{Either, select};

use crate::{Site, lock, process};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How long a guest that boots waits for another holder to leave.
const IN_USE_PATIENCE: Duration = Duration::from_secs(10);
/// How long the VMM is kept waiting for the masters. After that the call continues in the
/// background.
const WAIT_MAX: Duration = Duration::from_secs(2);

/// Whether the guest has got its volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Pending,
    Granted,
    Refused,
}

/// A digest of a queue's state, by which both ends of a migration recognize the same guest.
#[derive(Clone, Copy, Default)]
pub struct Ticket {
    pub value: u64,
    /// Whether the queue has answered any request.
    pub is_used: bool,
}

/// Tells the queues whether they may serve requests. It is set once.
pub struct Gate {
    access: OnceLock<Access>,
    ticket: Mutex<Ticket>,
}

impl Gate {
    pub fn access(&self) -> Access {
        self.access.get().copied().unwrap_or(Access::Pending)
    }

    /// Queues start one by one, and the ticket that the source offered may be a later queue's.
    pub fn show(&self, ticket: Ticket) {
        *lock(&self.ticket) = ticket;
    }
}

/// A request to the [`AttachmentTask`]. Each cancels the previous one, if that is unfinished. The
/// sender is dropped when the request is done.
enum Wish {
    Run {
        gate: Arc<Gate>,
        /// Whether the guest has used the disk before, under this VMM.
        resumes: bool,
        vmm: Option<u32>,
    },
    Offer(Ticket, mpsc::Sender<()>),
    Leave(Ticket, mpsc::Sender<()>),
}

/// The control thread's handle on the [`AttachmentTask`].
pub struct Tenure(mpsc::SyncSender<Wish>, remote::Sender<()>);

/// The host under which the masters list an export's VMM.
pub fn vmm_host(site: &Site) -> String {
    format!("{LOCAL_HOST_PREFIX}{}", site.client.holder())
}

impl Tenure {
    pub fn start(site: &Site, volume: Volume) -> Self {
        // The callers are not reactors, so they need a queue that can block them.
        let (wishes, waiting) = mpsc::sync_channel(16);
        let (bell, mut rung) = remote::channel(1);
        let host = vmm_host(site);
        drop(site.spawn(0, async move |fabric| {
            let (vmm, may_withdraw, unsent_offer) = Default::default();
            let mut keeper = Keeper { volume, fabric, host, vmm, may_withdraw, unsent_offer };
            let mut next = async || loop {
                if let Ok(wish) = waiting.try_recv() {
                    return Some(wish);
                }
                rung.recv().await?;
            };
            let mut wish = next().await;
            while let Some(current) = wish {
                wish = match select(pin!(keeper.meet(current)), pin!(next())).await {
                    Either::Left(((), next)) => next.await,
                    Either::Right((newer, _)) => newer,
                };
            }
        }));
        Self(wishes, bell)
    }

    fn wish(&self, wish: Wish) {
        drop(self.0.send(wish));
        let _ = self.1.try_send(());
    }

    fn wait_for(&self, wish: impl FnOnce(mpsc::Sender<()>) -> Wish) {
        let (met, done) = mpsc::channel();
        self.wish(wish(met));
        let _ = done.recv_timeout(WAIT_MAX);
    }

    /// The guest is starting to run here. Attaches the volume in the background, and then sets the
    /// gate.
    pub fn run(&self, resumes: bool, ticket: Ticket, vmm: Option<u32>) -> Arc<Gate> {
        let gate = Arc::new(Gate { access: OnceLock::new(), ticket: ticket.into() });
        self.wish(Wish::Run { gate: gate.clone(), resumes, vmm });
        gate
    }

    /// The guest has stopped for a migration, and has no request in flight.
    pub fn offer(&self, ticket: Ticket) {
        self.wait_for(|met| Wish::Offer(ticket, met));
    }

    /// The VMM has exited. A paused guest may have been migrated or saved without any message, so
    /// the masters get its ticket too.
    pub fn leave(&self, ticket: Ticket) {
        self.wait_for(|met| Wish::Leave(ticket, met));
    }
}

/// The task on reactor 0 that attaches, offers and detaches the volume.
struct Keeper {
    volume: Volume,
    fabric: Fabric,
    host: String,
    vmm: Option<VolumeUser>,
    /// Whether the VMM that stopped for a migration is the one that is connected.
    may_withdraw: bool,
    /// An offer that the masters have not confirmed.
    unsent_offer: Option<Ticket>,
}

async fn persist(mut attempt: impl AsyncFnMut() -> Result<(), Error>) -> Result<(), Error> {
    let mut told = false;
    loop {
        match attempt().await {
            Err(error) if error.is_transient() => {
                if !std::mem::replace(&mut told, true) {
                    tracing::warn!(%error, "waiting for the masters");
                }
                sleep(RETRY_INTERVAL).await;
            }
            result => return result,
        }
    }
}

impl Keeper {
    async fn meet(&mut self, wish: Wish) {
        let (action, result) = match wish {
            Wish::Run { gate, resumes, vmm } => {
                let result = self.take(&gate, resumes).await;
                let access = if result.is_ok() { Access::Granted } else { Access::Refused };
                let _ = gate.access.set(access);
                if result.is_ok() && !self.volume.is_read_only() {
                    self.name_vmm(vmm);
                    let _ = self.volume.record_users().await;
                }
                ("attach the volume, so the guest gets I/O errors", result)
            }
            Wish::Offer(ticket, _met) if self.volume.is_offered() || self.volume.is_attached() => {
                (self.may_withdraw, self.unsent_offer) = (true, Some(ticket));
                tracing::info!("the guest is migrating; offering the volume to its destination");
                ("offer the volume", self.offer().await)
            }
            // The destination may not run the guest until long after the source's VMM has gone.
            Wish::Leave(_, _met) if self.volume.is_offered() || self.unsent_offer.is_some() => {
                self.may_withdraw = false;
                self.name_vmm(None);
                let offered = self.offer().await;
                let _ = self.volume.record_users().await;
                ("offer the volume", offered)
            }
            // There is nothing to offer. Detach, in case an attach is still in flight.
            Wish::Offer(ticket, _met) | Wish::Leave(ticket, _met) => {
                self.name_vmm(None);
                let ticket = if ticket.is_used { ticket.value } else { 0 };
                let detach = async || self.volume.detach_with_ticket(ticket).await;
                ("detach the volume", persist(detach).await)
            }
        };
        if let Err(error) = result {
            tracing::error!(%error, "cannot {action}");
        }
    }

    async fn offer(&mut self) -> Result<(), Error> {
        let Some(ticket) = self.unsent_offer else { return Ok(()) };
        let result = persist(async || self.volume.offer_with_ticket(ticket.value).await).await;
        self.unsent_offer = None;
        result
    }

    /// Records the VMM as the volume's user, so that a restarted export can tell when it has
    /// exited.
    fn name_vmm(&mut self, pid: Option<u32>) {
        let earlier = self.volume.recorded_users().into_iter().filter(|it| it.host == self.host);
        earlier.chain(self.vmm.take()).for_each(|user| self.volume.remove_user(&user));
        self.vmm = Some(process::user(self.host.clone(), pid)).filter(|user| user.pid != 0);
        self.vmm.iter().for_each(|user| self.volume.add_user(user));
    }

    async fn take(&mut self, gate: &Gate, resumes: bool) -> Result<(), Error> {
        if self.volume.is_read_only() {
            return Ok(());
        }
        self.unsent_offer = None;
        if self.may_withdraw && self.volume.is_offered() {
            // This fails if the guest has run elsewhere, since the disk has changed under this
            // copy.
            persist(async || self.volume.withdraw_offer().await).await?;
        }
        // A new attachment also voids an offer that is still on its way to the masters.
        if resumes {
            return persist(async || self.volume.reattach(&self.fabric).await).await;
        }
        // The VMM may be stale to the masters, but a guest that starts afresh has nothing cached.
        self.vmm.take().inspect(|user| self.volume.remove_user(user));
        let mut deadline = None;
        loop {
            let ticket = *lock(&gate.ticket);
            let attach = async || self.volume.attach_with_ticket(&self.fabric, ticket.value).await;
            // A guest that has migrated here is using its disk, so it waits and gets no errors.
            let waits = |deadline| ticket.is_used || now() < deadline;
            match persist(attach).await {
                Err(Error::InUse(cause)) if deadline.is_none_or(waits) => {
                    deadline.get_or_insert_with(|| {
                        tracing::warn!(cause, "waiting for the volume");
                        now() + IN_USE_PATIENCE
                    });
                    sleep(RETRY_INTERVAL).await;
                }
                result => return result.inspect(|()| tracing::info!("attached the volume")),
            }
        }
    }
}
