//! An open volume or snapshot.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use cairn_fabric::Fabric;
use cairn_protocol::{Epoch, Geometry, SnapshotId, VolumeId, pb};

use crate::{
    Client, Error, Queue,
    attachment::Attachments,
    capabilities::Capabilities,
    handover::is_successor,
    lane::Lanes,
    route::{Route, lock},
    throttle::Throttle,
    users::Users,
};

/// An open volume or snapshot. Its clones, on any thread, share routes and the attachment.
#[derive(Clone)]
pub struct Volume(pub(crate) Arc<Shared>);

/// The state that a volume's clones share across threads.
pub(crate) struct Shared {
    pub client: Client,
    pub id: VolumeId,
    /// With `@SNAPSHOT`, for a snapshot.
    name: String,
    pub snapshot: Option<Snapshot>,
    /// What [`Volume::new`] needs to make it again, without the masters.
    pub definition: pb::VolumeInfo,
    /// For mapping addresses only, which does not depend on the size.
    pub geometry: Geometry,
    /// The most that one query for extents looks at.
    pub map_window_bytes: u64,
    size_bytes: AtomicU64,
    routes: Mutex<BTreeMap<u32, Arc<Route>>>,
    pub lanes: Arc<Lanes>,
    pub attachments: Attachments,
    pub capabilities: Capabilities,
    pub users: Users,
    /// Whether, when it was opened, the credential allowed no changes.
    read_only: bool,
    /// Whether, when the volume was opened, a hand-over named this holder as the successor.
    pub awaits_handover: bool,
    pub throttle: Throttle,
    pub deleted: AtomicBool,
}

/// The snapshot that a [`Volume`] reads.
pub(crate) struct Snapshot {
    pub id: SnapshotId,
    info: pb::SnapshotInfo,
    /// The segments that have a cut. In the others the snapshot is zeros.
    pub cuts: BTreeSet<u32>,
}

impl Volume {
    pub(crate) fn new(
        client: Client,
        info: &pb::VolumeInfo,
        snapshot: Option<&str>,
        host: &str,
    ) -> Result<Self, Error> {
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
        let shared = Shared {
            definition,
            awaits_handover: is_successor(info, client.holder(), host) && !info.holder.is_empty(),
            client,
            id: VolumeId(info.id),
            name,
            geometry: Geometry::of(info).map_err(|error| Error::Invalid(error.to_string()))?,
            map_window_bytes: (u64::from(info.stripe_bytes) << 14).min(info.segment_bytes << 6),
            size_bytes: snapshot.as_ref().map_or(info.size_bytes, |s| s.info.size_bytes).into(),
            snapshot,
            routes: Mutex::default(),
            lanes: Arc::default(),
            attachments: Attachments::default(),
            capabilities: Capabilities::default(),
            users: Users::default(),
            read_only: info.read_only,
            throttle: Throttle::default(),
            deleted: false.into(),
        };
        shared.learn(info);
        Ok(Self(Arc::new(shared)))
    }

    pub fn id(&self) -> VolumeId {
        self.0.id
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// When an earlier volume of its name was deleted, or 0.
    pub fn name_freed_unix_ms(&self) -> u64 {
        self.0.definition.name_freed_unix_ms
    }

    /// The size, as last heard from the masters.
    pub fn size_bytes(&self) -> u64 {
        self.0.size_bytes.load(SeqCst)
    }

    /// What the masters said of the snapshot, if this is one.
    pub fn snapshot(&self) -> Option<&pb::SnapshotInfo> {
        self.0.snapshot.as_ref().map(|snapshot| &snapshot.info)
    }

    /// Whether it is a snapshot, or the credential lets it only be read.
    pub fn is_read_only(&self) -> bool {
        self.0.snapshot.is_some() || self.0.read_only
    }

    /// Whether it has a limit on requests or on bytes.
    pub fn is_limited(&self) -> bool {
        self.0.throttle.is_limited()
    }

    /// A handle for I/O from the calling thread, whose fabric is `fabric`.
    pub fn queue(&self, fabric: &Fabric) -> Queue {
        Queue::new(self.clone(), fabric.clone())
    }

    /// Asks the masters for the size and the routes, and whether the attachment still stands.
    pub async fn refresh(&self) -> Result<(), Error> {
        self.describe().await.map(drop)
    }

    pub(crate) async fn describe(&self) -> Result<pb::VolumeInfo, Error> {
        let shared = &self.0;
        let name = shared.name.split_once('@').map_or(&*shared.name, |(volume, _)| volume);
        match shared.client.describe(name).await {
            Ok(info) if info.id == shared.id.0 => {
                shared.learn(&info);
                Ok(info)
            }
            Ok(_) | Err(Error::NoSuchVolume(_)) => Err(shared.mark_deleted()),
            Err(error) => Err(error),
        }
    }

    /// Refuses a range that lies beyond the end, unless the volume turns out to have grown.
    pub(crate) async fn check_range(
        &self,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> Result<(), Error> {
        let fits =
            || offset_bytes.checked_add(length_bytes).is_some_and(|e| e <= self.size_bytes());
        if !fits() && Box::pin(self.refresh()).await == Err(Error::Deleted) {
            return Err(Error::Deleted);
        }
        if fits() {
            return Ok(());
        }
        Err(Error::OutOfRange { offset_bytes, length_bytes, size_bytes: self.size_bytes() })
    }
}

impl Shared {
    pub fn route(&self, segment: u32) -> Arc<Route> {
        lock(&self.routes).entry(segment).or_default().clone()
    }

    pub fn attachment(&self) -> Epoch {
        Epoch(self.attachments.current.load(SeqCst))
    }

    /// Whether a request under `attachment`, which may be none, can still succeed.
    pub fn check(&self, attachment: Epoch) -> Result<(), Error> {
        if self.deleted.load(SeqCst) {
            Err(Error::Deleted)
        } else if attachment != Epoch::NONE && attachment.0 <= self.attachments.ended.load(SeqCst) {
            Err(Error::Detached)
        } else {
            Ok(())
        }
    }

    pub fn end(&self, attachment: Epoch) {
        self.attachments.ended.fetch_max(attachment.0, SeqCst);
    }

    pub fn mark_deleted(&self) -> Error {
        self.deleted.store(true, SeqCst);
        Error::Deleted
    }

    /// Throttles a request that moves `bytes`. The volume's limits bind only its holder.
    pub async fn apply_limits(&self, attachment: Epoch, bytes: u64) -> Result<(), Error> {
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
}
