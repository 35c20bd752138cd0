//! Typed calls to the masters, over whatever carries them: gRPC, or the simulator's network.

use std::{
    fmt::Display,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use crate::pb::failure::Code;
use crate::{ClusterId, KnownLevel, Level, Levels, VERSION, pb};

/// How often a ChunkServer and a BlockServer report.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How often they report while little space is free and it changes hands quickly. Space that GC has
/// freed is of no use until two reports of the ChunkServer and one of the BlockServer have passed.
pub const EARLY_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
/// How often a gateway, or another holder of attachments, reports.
pub const CLIENT_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The successor in a [`pb::HandOver`] that stands for whoever attaches next.
pub const ANY_SUCCESSOR: &str = "*";

/// A future for the masters' reply.
pub type PendingReply = Pin<Box<dyn Future<Output = Result<pb::Reply, MasterError>>>>;

/// Carries a request to the leading master.
pub trait Transport: Send + Sync + 'static {
    /// Finds the leader, following redirections and leaving a silent master for another. It gives
    /// up within a few seconds as [`MasterError::Unreachable`], and never yields `NOT_LEADER`.
    /// The future can be polled on any executor.
    fn send(&self, request: pb::Request) -> PendingReply;
}

/// A call that did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MasterError {
    /// The request may or may not have taken effect.
    #[error("{0}")]
    Unreachable(String),
    /// The only masters that answered refuse this process's credential, or it refuses theirs. A
    /// daemon retries, since either credential may be renewed.
    #[error("{0}")]
    Distrusted(String),
    #[error("{message}")]
    Refused { code: Code, message: String },
}

impl MasterError {
    /// The masters' reason, if they answered.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Unreachable(_) | Self::Distrusted(_) => None,
            Self::Refused { code, .. } => Some(*code),
        }
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), None | Some(Code::Unavailable | Code::NotLeader))
    }

    /// Whether the masters are away or cannot serve, as opposed to refusing this caller.
    pub fn is_outage(&self) -> bool {
        self.is_transient() && !matches!(self, Self::Distrusted(_))
    }
}

impl From<pb::reply::Body> for pb::Reply {
    fn from(body: pb::reply::Body) -> Self {
        Self { body: Some(body), ..Self::default() }
    }
}

/// A request, which also fixes the type of its reply.
pub trait Call {
    type Reply;
    fn into_body(self) -> pb::request::Body;
    fn reply_from(body: pb::reply::Body) -> Option<Self::Reply>;
}

macro_rules! calls {
    ($($request:ident -> $reply:ident,)*) => {$(
        impl Call for pb::$request {
            type Reply = pb::$reply;

            fn into_body(self) -> pb::request::Body {
                pb::request::Body::$request(self)
            }

            fn reply_from(body: pb::reply::Body) -> Option<pb::$reply> {
                if let pb::reply::Body::$reply(reply) = body { Some(reply) } else { None }
            }
        }
    )*};
}

calls! {
    Hello -> HelloReply,
    GetTrust -> Trust,
    Revoke -> Done,
    RotateKey -> Done,
    Authorize -> Authorization,
    ChunkHeartbeat -> ChunkDirectives,
    BlockHeartbeat -> BlockDirectives,
    ClientHeartbeat -> ClientDirectives,
    Report -> LinkRules,
    SetLinks -> LinkRules,
    AddToBlacklist -> Blacklist,
    RemoveFromBlacklist -> Blacklist,
    GetBlacklist -> Blacklist,
    GetEvents -> Events,
    GetSla -> Sla,
    GetTotals -> Sla,
    OpenSegment -> SegmentInfo,
    GetSegment -> SegmentInfo,
    UpdateSegment -> SegmentUpdated,
    PlaceCopy -> DiskRoute,
    Locate -> SegmentRoute,
    CreateVolume -> VolumeInfo,
    DeleteVolume -> Done,
    ResizeVolume -> VolumeInfo,
    GetVolume -> VolumeInfo,
    ListVolumes -> VolumeList,
    Attach -> VolumeInfo,
    Detach -> VolumeInfo,
    AcceptLoss -> VolumeInfo,
    SetVolume -> VolumeInfo,
    HandOver -> VolumeInfo,
    UpdateUsers -> Done,
    BeginSnapshot -> PendingSnapshot,
    FinishSnapshot -> Done,
    DeleteSnapshot -> Done,
    Rollback -> VolumeInfo,
    CloneVolume -> VolumeInfo,
    GetStatus -> Status,
    SetNodeMode -> Done,
    RemoveNode -> Done,
    SetDiskMode -> Done,
    RemoveDisk -> Done,
    CheckRemoval -> RemovalImpact,
    AcceptStaleDisk -> Done,
    CheckStop -> StopSafety,
    Scrub -> ScrubProgress,
    AddMaster -> Done,
    RemoveMaster -> Done,
    GetBackup -> BackupPiece,
    GetRestoration -> RestoreStatus,
    AcceptRestored -> Done,
    FinishRestoration -> Done,
    SyncArchive -> ArchiveDirectives,
    GetRecovery -> MetadataRecovery,
    Recover -> MetadataRecovery,
    GetUpgrade -> Upgrade,
    FinishUpgrade -> Upgrade,
}

/// A handle on the masters, for any thread.
#[derive(Clone)]
pub struct Masters {
    transport: Arc<dyn Transport>,
    cluster: ClusterId,
    lineage: u64,
    level: KnownLevel,
    /// According to the last reply, the cluster has never had a volume.
    is_blank: Arc<AtomicBool>,
}

impl Masters {
    /// A handle that talks to whichever cluster answers.
    pub fn new(transport: impl Transport) -> Self {
        let (transport, level) = (Arc::new(transport), KnownLevel::default());
        Self { transport, cluster: ClusterId::NONE, lineage: 0, level, is_blank: Arc::default() }
    }

    /// Learns the cluster's identifier, and returns a handle that talks to that cluster only.
    pub async fn join(&self) -> Result<Self, MasterError> {
        // This handle's level may date from before the masters were restored to a lower one.
        let fresh = Self { level: KnownLevel::default(), is_blank: Arc::default(), ..self.clone() };
        let pb::HelloReply { cluster, lineage, .. } = fresh.call(pb::Hello {}).await?;
        fresh.require(Levels::SUPPORTED.min, format!("release {VERSION}")).await?;
        Ok(Self { cluster: ClusterId(cluster), lineage, ..fresh })
    }

    /// The cluster's level, which every reply brings up to date.
    pub fn level(&self) -> &KnownLevel {
        &self.level
    }

    /// Fails, with the command to run, unless the cluster's level allows `feature`.
    ///
    /// Call it before a request that has a field of that level. Older masters cannot refuse such a
    /// request: they drop the field, and carry out the rest.
    pub async fn require(&self, needed: Level, feature: impl Display) -> Result<(), MasterError> {
        if self.level.get() < needed {
            self.call(pb::Hello {}).await?;
        }
        let refusal = |error: crate::LevelTooLow| MasterError::Refused {
            code: Code::LevelTooLow,
            message: error.to_string(),
        };
        self.level.get().require(needed, feature).map_err(refusal)
    }

    /// The same handle, with its transport wrapped by `wrap`.
    pub fn wrap_transport<T: Transport>(self, wrap: impl FnOnce(Arc<dyn Transport>) -> T) -> Self {
        Self { transport: Arc::new(wrap(self.transport)), ..self }
    }

    /// A handle that talks to whichever cluster answers, and does not share this one's level.
    pub fn unjoined(&self) -> Self {
        let (level, is_blank) = (KnownLevel::default(), Arc::default());
        Self { cluster: ClusterId::NONE, lineage: 0, level, is_blank, ..self.clone() }
    }

    /// The cluster that was joined, if any.
    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    pub async fn call<C: Call>(&self, call: C) -> Result<C::Reply, MasterError> {
        let (cluster, lineage) = (self.cluster.0, self.lineage);
        let (release, body) = (Some(pb::Release::current()), Some(call.into_body()));
        let blank = self.is_blank.load(Relaxed);
        let reply =
            self.transport.send(pb::Request { cluster, lineage, release, blank, body }).await?;
        self.level.raise(Level::from_field(reply.level));
        if !matches!(reply.body, Some(pb::reply::Body::Failure(_))) {
            self.is_blank.store(reply.blank, Relaxed);
        }
        match reply.body {
            Some(pb::reply::Body::Failure(failure)) => {
                Err(MasterError::Refused { code: failure.code(), message: failure.message })
            }
            body => body.and_then(C::reply_from).ok_or_else(|| MasterError::Refused {
                code: Code::Unknown,
                message: "the masters sent a reply that this release does not know".to_owned(),
            }),
        }
    }
}
