//! The volumes that the gateway has attached, each shared by the connections of one host.

mod export;
mod release;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_client::{Client, Error, SavedVolume, Volume};
use cairn_fabric::Fabric;
use cairn_protocol::pb::VolumeUser;
use cairn_reactor::{Instant, now, sleep, spawn, timeout, timeout_at};

pub use self::export::{Export, Membership};
use self::{
    export::{NameSlot, REFRESH_TIMEOUT},
    release::Detaching,
};
use super::peer::{CloseReason, Peer};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a new connection waits for closing ones. After that they count as still connected.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSING_INTERVAL: Duration = Duration::from_millis(1);

/// The result of opening or attaching an export.
pub type ExportResult<T> = Result<T, ExportError>;

/// Why a client cannot have an export.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Client(#[from] Error),
    #[error("there is no default export; name a volume, as in nbd+unix:///NAME?socket=PATH")]
    Unnamed,
    #[error("the cluster did not answer for the volume in time; see `cairn status`")]
    TimedOut,
    #[error("the gateway has reached its limit of {0} connections; close some")]
    TooManyConnections(usize),
    #[error("{0} has half of the gateway's connections already; close some")]
    CredentialLimit(String),
    #[error("{0} does not give access to that volume")]
    Denied(String),
    #[error("{0}")]
    OutdatedGrant(String),
}

/// All of a gateway's exports, by name.
pub struct Exports {
    pub client: Client,
    fabric: Fabric,
    slots: RefCell<BTreeMap<String, Weak<NameSlot>>>,
    pub detaching: Detaching,
}

impl Exports {
    pub fn new(client: Client, fabric: Fabric) -> Self {
        Self { client, fabric, slots: RefCell::default(), detaching: Detaching::default() }
    }

    /// Opens an export's volume for its size and flags, without attaching it.
    pub async fn inspect(&self, name: &str) -> ExportResult<Volume> {
        let slot = self.slot(name)?;
        let Some(export) = slot.current(&self.fabric, |_| true).await else {
            return Ok(self.client.open(name).await?);
        };
        let volume = export.volume.clone();
        export.release().await;
        Ok(volume)
    }

    /// Joins the other connections of the peer's host, or attaches the volume. This must not be
    /// cancelled.
    pub async fn acquire(&self, name: &str, peer: Peer) -> ExportResult<Membership> {
        let (slot, deadline) = (self.slot(name)?, now() + ATTACH_TIMEOUT);
        let is_own = |host: &str| host == peer.user.host;
        let member = match slot.current(&self.fabric, is_own).await {
            Some(export) => self.share(export, peer).await?,
            None => {
                let attach_guard = timeout_at(deadline, slot.attaching.lock()).await;
                let attach_guard = attach_guard.map_err(|_| ExportError::TimedOut)?;
                match slot.usable(is_own) {
                    Some(export) => {
                        drop(attach_guard);
                        self.share(export, peer).await?
                    }
                    None => self.attach(name, &slot, peer, deadline).await?,
                }
            }
        };
        // This client may have lost a connection, and be about to repeat its writes and send newer
        // ones. The original writes must not take effect after those.
        while member.export.is_draining() {
            if timeout_at(deadline, member.export.drained.notified()).await.is_err() {
                member.leave(CloseReason::Unused).await;
                return Err(ExportError::TimedOut);
            }
        }
        Ok(member)
    }

    async fn share(&self, export: Rc<Export>, peer: Peer) -> ExportResult<Membership> {
        if let Some(stale) = export.slot.find_stale_user(&export.volume, &peer.user) {
            let name = export.volume.name().to_owned();
            export.release().await;
            return self.reject_stale(self.client.open(&name).await?, peer, stale);
        }
        let member = export.join(peer);
        // While the masters are unreachable the client is served anyway, and recorded later.
        let _ = timeout(REFRESH_TIMEOUT, member.export.volume.record_users()).await;
        Ok(member)
    }

    async fn attach(
        &self,
        name: &str,
        slot: &Rc<NameSlot>,
        peer: Peer,
        deadline: Instant,
    ) -> ExportResult<Membership> {
        let (host, closing_deadline) = (peer.user.host.clone(), now() + CLOSING_TIMEOUT);
        let is_closing = || self.detaching.is_on_first_try(name) || slot.has_closed_member();
        while is_closing() && now() < closing_deadline {
            sleep(CLOSING_INTERVAL).await;
        }
        let volume = self.client.open_for(&host, name).await?;
        if volume.is_read_only() {
            return Ok(self.export(volume, slot.clone()).into());
        }
        if let Some(stale) = slot.find_stale_user(&volume, &peer.user) {
            return self.reject_stale(volume, peer, stale);
        }
        // The masters refuse this too, but not below level 2.
        if !volume.awaits_handover()
            && let Some(other) = slot.current(&self.fabric, |other| other != host).await
        {
            let (holds, other_host) = (other.volume.is_attached(), other.volume.client_host());
            let message = format!(
                "volume {name} is attached to {} for {other_host}; disconnect it there, or run \
                 `cairn volume handover {name} --client {host}`",
                self.client.holder()
            );
            other.release().await;
            if holds {
                return Err(Error::InUse(message).into());
            }
        }
        let attach = async {
            volume.record_users().await?;
            volume.attach_or_stand_by(&self.fabric).await
        };
        let export = self.export(volume.clone(), slot.clone());
        export.note_host_away(&host);
        let member = export.join(peer);
        let attached = timeout_at(deadline, attach).await.map_err(|_| ExportError::TimedOut);
        if let Err(cause) = attached.and_then(|attached| Ok(attached?)) {
            member.leave(CloseReason::Unused).await;
            return Err(cause);
        }
        slot.exports.borrow_mut().insert(host, Rc::downgrade(&member.export));
        Ok(member)
    }

    /// If the client is known to be the `stale` user, it gets a connection on which every request
    /// fails, since after a refusal it would keep its guest waiting. If it only may be, it is
    /// refused with the remedy.
    fn reject_stale(
        &self,
        volume: Volume,
        peer: Peer,
        stale: VolumeUser,
    ) -> ExportResult<Membership> {
        if stale.pid == 0 || peer.user.pid == 0 {
            return Err(Error::InUse(stale.refusal(volume.name())).into());
        }
        tracing::warn!(
            volume = volume.name(),
            pid = stale.pid,
            "a client has reconnected to a volume that changed while it was away; its requests \
             fail until it is restarted"
        );
        volume.block_io();
        let slot = self.slot(volume.name())?;
        Ok(self.export(volume, slot).join(Peer { user: stale, ..peer }))
    }

    /// Opens an export for one client that may only read it, and attaches nothing.
    pub async fn open(&self, name: &str) -> ExportResult<Membership> {
        let slot = self.slot(name)?;
        Ok(self.export(self.client.open(name).await?, slot).into())
    }

    /// Restores an export that was saved before a reload.
    pub fn restore(&self, saved: &SavedVolume) -> ExportResult<Rc<Export>> {
        let volume = self.client.restore(saved)?;
        let slot = self.slot(volume.name())?;
        let export = self.export(volume.clone(), slot.clone());
        if volume.is_standing_by() || volume.is_attached() {
            slot.exports.borrow_mut().insert(volume.client_host().into(), Rc::downgrade(&export));
        }
        let fabric = self.fabric.clone();
        let resuming = spawn(async move { volume.resume(&fabric).await });
        export.resuming.set(Some(resuming.abort_on_drop()));
        Ok(export)
    }

    fn export(&self, volume: Volume, slot: Rc<NameSlot>) -> Rc<Export> {
        Export::new(volume, slot, self.detaching.clone())
    }

    fn slot(&self, name: &str) -> ExportResult<Rc<NameSlot>> {
        if name.is_empty() {
            return Err(ExportError::Unnamed);
        }
        let mut slots = self.slots.borrow_mut();
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(name).and_then(Weak::upgrade).unwrap_or_default();
        slots.insert(name.to_owned(), Rc::downgrade(&slot));
        Ok(slot)
    }
}
