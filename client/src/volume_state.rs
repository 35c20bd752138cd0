//! What all threads know of an open volume, and the calls to the masters that keep it up to date.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use cairn_protocol::{
    Epoch, Geometry, SnapshotId, VolumeId,
    control::{Code, MasterError},
    pb,
    wire::right,
};
use cairn_reactor::{sleep, spawn};
use futures_util::lock::Mutex as AsyncMutex;
use parking_lot::Mutex;

use crate::{
    Error, Result, capabilities::Capabilities, lane::Lanes, master_client::MasterClient,
    route::Route, single_flight::SingleFlight, throttle::Throttle, users::Users,
};

/// How often a task tries to take an [`AsyncMutex`] that another task holds.
pub(crate) const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The state that a volume's clones share across threads.
pub(crate) struct VolumeState {
    pub masters: MasterClient,
    pub id: VolumeId,
    /// With `@SNAPSHOT`, for a snapshot.
    pub name: String,
    pub snapshot: Option<Snapshot>,
    /// What [`VolumeState::new`] needs to make it again, without the masters.
    pub definition: pb::VolumeInfo,
    /// For mapping addresses only, which does not depend on the size.
    pub geometry: Geometry,
    pub size_bytes: AtomicU64,
    routes: Mutex<BTreeMap<u32, Arc<Route>>>,
    pub lanes: Arc<Lanes>,
    pub attachments: Attachments,
    pub capabilities: Capabilities,
    /// Lets one task at a time ask the masters for a new capability.
    renewing: SingleFlight,
    pub users: Users,
    /// Lets one task at a time send an update of the users.
    recording: AsyncMutex<()>,
    /// Whether, when the volume was opened, a hand-over named this holder as the successor.
    pub awaits_handover: bool,
    pub throttle: Throttle,
    pub deleted: AtomicBool,
}

/// The snapshot that a [`crate::Volume`] reads.
pub(crate) struct Snapshot {
    pub id: SnapshotId,
    pub info: pb::SnapshotInfo,
    /// The segments that have a cut. In the others the snapshot is zeros.
    pub cuts: BTreeSet<u32>,
}

/// What a volume's threads know of its attachments.
#[derive(Default)]
pub(crate) struct Attachments {
    /// The token of an unanswered `Attach` that the masters may have granted, or may yet grant. Or
    /// 0.
    pub unanswered: AtomicU64,
    /// The latest attachment that the masters granted, announced or not.
    pub granted: AtomicU64,
    /// The attachment that I/O goes under, or 0.
    pub current: AtomicU64,
    /// Attachments up to this one are over.
    pub ended: AtomicU64,
    /// The volume's attachment epoch after this holder detached. It changes if anyone else attaches
    /// the volume or rolls it back.
    pub released: AtomicU64,
    /// The attachment for which an offer may have reached the masters, or 0.
    pub offered: AtomicU64,
    /// This holder waits for the current one to hand the volume over.
    pub standing_by: AtomicBool,
    /// The awaited hand-over will not happen.
    pub handover_cancelled: AtomicBool,
    /// Lets one thread at a time attach, since a second attachment would end the first.
    pub attaching: AsyncMutex<()>,
    /// The volume came from [`crate::Client::restore`], and has yet to be resumed.
    pub resuming: AtomicBool,
}

/// Whether a hand-over names `holder`, for its clients on `host`.
pub(crate) fn is_successor(info: &pb::VolumeInfo, holder: &str, host: &str) -> bool {
    info.successor == holder && (info.successor_host.is_empty() || info.successor_host == host)
}

impl VolumeState {
    pub fn new(
        masters: &MasterClient,
        info: &pb::VolumeInfo,
        snapshot: Option<&str>,
        host: &str,
    ) -> Result<Arc<Self>> {
        if !info.hold.is_empty() {
            return Err(Error::InUse(info.hold.clone()));
        }
        let name = snapshot.map_or_else(|| info.name.clone(), |s| format!("{}@{s}", info.name));
        let find = |wanted| {
            let found = info.snapshots.iter().find(|snapshot| snapshot.name == wanted);
            let info = found.ok_or_else(|| Error::NoSuchSnapshot(name.clone()))?.clone();
            let cuts = info.segments.iter().copied().collect();
            Ok::<_, Error>(Snapshot { id: SnapshotId(info.id), cuts, info })
        };
        let snapshot = snapshot.map(find).transpose()?;
        let definition = pb::VolumeInfo {
            id: info.id,
            name: info.name.clone(),
            size_bytes: info.size_bytes,
            segment_bytes: info.segment_bytes,
            stripe_bytes: info.stripe_bytes,
            stripe_width: info.stripe_width,
            read_only: info.read_only,
            name_freed_unix_ms: info.name_freed_unix_ms,
            client_host: host.to_owned(),
            snapshots: snapshot.iter().map(|snapshot| snapshot.info.clone()).collect(),
            ..Default::default()
        };
        let volume = Self {
            definition,
            awaits_handover: is_successor(info, &masters.config.holder, host)
                && !info.holder.is_empty(),
            masters: masters.clone(),
            id: VolumeId(info.id),
            name,
            geometry: Geometry::of(info).map_err(|error| Error::Invalid(error.to_string()))?,
            size_bytes: snapshot.as_ref().map_or(info.size_bytes, |s| s.info.size_bytes).into(),
            snapshot,
            routes: Mutex::default(),
            lanes: Arc::default(),
            attachments: Attachments::default(),
            capabilities: Capabilities::default(),
            renewing: SingleFlight::default(),
            users: Users::default(),
            recording: AsyncMutex::default(),
            throttle: Throttle::default(),
            deleted: false.into(),
        };
        volume.learn(info);
        Ok(Arc::new(volume))
    }

    /// Asks the masters for the volume, and learns from their answer.
    pub async fn describe(&self) -> Result<pb::VolumeInfo> {
        match self.masters.describe(&self.definition.name).await {
            Ok(info) if info.id == self.id.0 => {
                self.learn(&info);
                Ok(info)
            }
            Ok(_) | Err(Error::NoSuchVolume(_)) => Err(self.mark_deleted()),
            Err(error) => Err(error),
        }
    }

    /// Refuses a range that lies beyond the end, unless the volume turns out to have grown.
    pub async fn check_range(&self, offset_bytes: u64, length_bytes: u64) -> Result<()> {
        let size_bytes = || self.size_bytes.load(SeqCst);
        let fits = || offset_bytes.checked_add(length_bytes).is_some_and(|end| end <= size_bytes());
        if !fits() && matches!(Box::pin(self.describe()).await, Err(Error::Deleted)) {
            return Err(Error::Deleted);
        }
        if fits() {
            return Ok(());
        }
        Err(Error::OutOfRange { offset_bytes, length_bytes, size_bytes: size_bytes() })
    }

    pub fn route(&self, segment: u32) -> Arc<Route> {
        self.routes.lock().entry(segment).or_default().clone()
    }

    pub fn attachment(&self) -> Epoch {
        Epoch(self.attachments.current.load(SeqCst))
    }

    /// Whether a request under `attachment`, which may be none, can still succeed.
    pub fn check(&self, attachment: Epoch) -> Result<()> {
        if self.deleted.load(SeqCst) {
            Err(Error::Deleted)
        } else if attachment != Epoch::NONE && attachment.0 <= self.attachments.ended.load(SeqCst) {
            Err(Error::Detached)
        } else {
            Ok(())
        }
    }

    /// Records that the attachments up to this one are over.
    pub fn end(&self, attachment: Epoch) {
        self.attachments.ended.fetch_max(attachment.0, SeqCst);
    }

    pub fn mark_deleted(&self) -> Error {
        self.deleted.store(true, SeqCst);
        Error::Deleted
    }

    /// Throttles a request that moves `bytes`. The volume's limits bind only its holder.
    pub async fn apply_limits(&self, attachment: Epoch, bytes: u64) -> Result<()> {
        if attachment == Epoch::NONE || !self.throttle.is_limited() {
            return Ok(());
        }
        Box::pin(self.throttle.acquire(bytes, || self.check(attachment))).await
    }

    pub fn learn_size_and_limits(&self, size_bytes: u64, limits: Option<pb::Limits>) {
        if self.snapshot.is_none() {
            self.size_bytes.fetch_max(size_bytes, SeqCst);
            self.throttle.set(limits.unwrap_or_default());
        }
    }

    pub fn learn(&self, info: &pb::VolumeInfo) {
        self.capabilities.learn(&info.capability);
        self.users.learn(info);
        for route in &info.segments {
            self.route(route.index).learn(route);
        }
        self.learn_size_and_limits(info.size_bytes, info.limits);
        self.end(Epoch(info.attachment.saturating_sub(1)));
    }

    /// Converts the error of a call that names the volume by its id.
    pub fn convert_error(&self, error: MasterError) -> Error {
        match error.code() {
            Some(Code::NotFound) => self.mark_deleted(),
            _ => error.into(),
        }
    }

    /// Does nothing while another task is renewing.
    pub async fn renew_capability(&self) -> Result<(), MasterError> {
        let own = &self.capabilities;
        let Some(_renewing) = self.renewing.try_begin() else { return Ok(()) };
        let attachment = own.for_writing().map_or(0, |claims| claims.attachment.0);
        let call = pb::Authorize { volume: self.id.0, attachment, id: self.masters.id() };
        let claims = own.learn(&self.masters.once.call(call).await?.capability);
        if attachment != 0 && claims.is_some_and(|claims| claims.rights & right::WRITE == 0) {
            // The attachment has ended, or the credential was replaced by a read-only one.
            self.end(Epoch(attachment));
        }
        Ok(())
    }

    /// Renews ahead of need, so that no I/O waits for the masters when a key is retired.
    pub fn renew_if_outdated(self: &Arc<Self>, signing_key: u64) {
        if self.capabilities.newest_key().is_some_and(|key| key < signing_key) {
            let volume = self.clone();
            spawn(async move { volume.renew_capability().await.ok() });
        }
    }

    /// The update of its users that the masters have yet to confirm, if any.
    fn user_update(&self) -> Option<pb::UpdateUsers> {
        Some(pb::UpdateUsers {
            id: Some(self.masters.id()?),
            volume: self.id.0,
            holder: self.masters.config.holder.clone(),
            client_host: self.definition.client_host.clone(),
            ..self.users.unconfirmed(self.attachments.granted.load(SeqCst))?
        })
    }

    /// See [`crate::Volume::record_users`].
    pub async fn record_users(&self) -> Result<()> {
        let _recording = loop {
            match self.recording.try_lock() {
                Some(guard) => break guard,
                None => sleep(LOCK_POLL_INTERVAL).await,
            }
        };
        let Some(update) = self.user_update() else { return Ok(()) };
        self.masters.call(update.clone()).await?;
        self.users.confirm(&update);
        Ok(())
    }

    /// Sends an update that failed earlier, or that the cluster's level did not allow then.
    pub fn keep_users_recorded(self: &Arc<Self>) {
        if self.recording.try_lock().is_some() && self.user_update().is_some() {
            let volume = self.clone();
            spawn(async move { volume.record_users().await.ok() });
        }
    }
}
