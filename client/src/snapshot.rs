//! Taking a snapshot: one cut across all of a volume's segments.

use std::{collections::BTreeMap, time::Duration};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Endpoint, Epoch, SnapshotId,
    control::Code,
    names, pb,
    wire::{Freeze, Prepare, Target, Unfreeze},
};
use cairn_reactor::{BufList, now, random, sleep, timeout};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

use crate::{
    Client, Error, Result,
    segment_client::{SEGMENTS_AT_ONCE, SegmentClient},
    volume_state::VolumeState,
};

const ATTEMPTS_MAX: u32 = 10;
/// No attempt begins after this long.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// This and the other timeouts are for each segment.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(15);
/// By then the busy segments that did answer have resumed by themselves.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(1);
const IDLE_FREEZE_TIMEOUT: Duration = Duration::from_secs(10);
const UNFREEZE_TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_FREEZES_AT_ONCE: usize = 256;
/// Writers wait for the unfreezes, so this is as many as a BlockServer's worker takes without
/// refusing any.
const UNFREEZES_AT_ONCE: usize = 2048;

/// A segment that is ready to be cut.
struct PreparedSegment {
    owner: Endpoint,
    target: Target,
    is_idle: bool,
}

impl Client {
    /// Takes the crash-consistent snapshot `volume@name`, whoever is writing to the volume.
    /// `fingerprint` marks it as having the contents of a snapshot in another cluster.
    pub async fn create_snapshot(
        &self,
        fabric: &Fabric,
        volume: &str,
        name: &str,
        fingerprint: Option<u64>,
    ) -> Result<SnapshotId> {
        let (volume, name) = (volume.to_owned(), name.to_owned());
        let fingerprint = fingerprint.unwrap_or(0);
        let request = pb::BeginSnapshot { volume, name, fingerprint, ..Default::default() };
        self.create_snapshot_with(fabric, request).await
    }

    /// [`Client::create_snapshot`] with all that the masters can be told. The token is ignored.
    pub async fn create_snapshot_with(
        &self,
        fabric: &Fabric,
        request: pb::BeginSnapshot,
    ) -> Result<SnapshotId> {
        let pb::BeginSnapshot { volume, name, .. } = &request;
        names::check("volume", volume)?;
        names::check("snapshot", name)?;
        let deadline = now() + RETRY_TIMEOUT;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let begin = pb::BeginSnapshot { token: random().max(1), ..request.clone() };
            match self.attempt_snapshot(fabric, begin).await {
                Err(Error::SnapshotAbandoned(cause))
                    if attempts < ATTEMPTS_MAX && now() < deadline =>
                {
                    tracing::debug!(volume, name, cause, "trying a snapshot again");
                    sleep(Duration::from_millis(20) * attempts * attempts).await;
                }
                result => return result,
            }
        }
    }

    async fn attempt_snapshot(
        &self,
        fabric: &Fabric,
        begin: pb::BeginSnapshot,
    ) -> Result<SnapshotId> {
        let pending = self.masters.call(begin).await?;
        let (info, snapshot) = (pending.volume.unwrap_or_default(), SnapshotId(pending.id));
        let client = SegmentClient::new(VolumeState::new(&self.masters, &info, None, "")?, fabric);
        let finish =
            pb::FinishSnapshot { volume: info.id, snapshot: snapshot.0, ..Default::default() };
        match cut(&client, &info.segments, snapshot).await {
            Ok(cuts) => match self.masters.call(pb::FinishSnapshot { cuts, ..finish }).await {
                Ok(_) => Ok(snapshot),
                Err(error) if error.code() == Some(Code::Stale) => {
                    Err(Error::SnapshotAbandoned("the volume's segments changed meanwhile".into()))
                }
                Err(error) => Err(error.into()),
            },
            Err(error) => {
                // If this is lost, the masters abandon it by themselves in a minute.
                let _ =
                    self.masters.once.call(pb::FinishSnapshot { abandon: true, ..finish }).await;
                Err(error)
            }
        }
    }
}

/// Cuts every segment, and returns the epochs under which that happened.
async fn cut(
    client: &SegmentClient,
    segments: &[pb::SegmentRoute],
    snapshot: SnapshotId,
) -> Result<BTreeMap<u32, u64>> {
    let mut segments = prepare(client, segments).await?;
    segments.sort_by_key(|segment| segment.is_idle);
    let (busy, idle) = segments.split_at(segments.partition_point(|it| !it.is_idle));
    let (fabric, none) = (&client.fabric, BufList::default);

    // Neither step is retried: under another epoch or after a pause, it would be another cut.
    let freeze = |it: &PreparedSegment, limit| {
        fabric.call(it.owner, &Freeze { target: it.target, snapshot }, none(), limit)
    };
    let unfreeze = |it: &PreparedSegment| {
        fabric.call(it.owner, &Unfreeze { target: it.target, snapshot }, none(), UNFREEZE_TIMEOUT)
    };
    // Busy segments are frozen last and unfrozen first, so writes do not wait for idle segments.
    let frozen = async {
        let early = stream::iter(idle).map(|it| freeze(it, IDLE_FREEZE_TIMEOUT));
        early.buffer_unordered(IDLE_FREEZES_AT_ONCE).try_for_each(async |_| Ok(())).await?;
        try_join_all(busy.iter().map(|it| freeze(it, FREEZE_TIMEOUT))).await
    };
    let frozen = frozen.await;
    let unfreezes = stream::iter(&segments).map(unfreeze).buffer_unordered(UNFREEZES_AT_ONCE);
    let outcome = match frozen {
        Ok(_) => unfreezes.try_for_each(async |_| Ok(())).await,
        Err(error) => {
            // A dropped call may never be sent, and writers wait for these.
            let _ = timeout(FREEZE_TIMEOUT, unfreezes.count()).await;
            Err(error)
        }
    };
    outcome.map_err(|e| Error::SnapshotAbandoned(format!("a segment was not cut ({e})")))?;
    Ok(segments.iter().map(|it| (it.target.index, it.target.epoch.0)).collect())
}

async fn prepare(
    client: &SegmentClient,
    segments: &[pb::SegmentRoute],
) -> Result<Vec<PreparedSegment>> {
    let prepare = async |route: &pb::SegmentRoute| {
        let router = client.router(route.index);
        let make = |target| (Prepare { target }, BufList::default());
        let prepared = client.call_owner(&router, Epoch::NONE, make, |(), body, dest| {
            let target = Target::new(router.segment, dest.epoch);
            Some(PreparedSegment { owner: dest.owner, target, is_idle: !body.is_empty() })
        });
        timeout(PREPARE_TIMEOUT, prepared).await.map_err(|_| {
            Error::SnapshotAbandoned("a segment's BlockServer does not answer".into())
        })?
    };
    stream::iter(segments).map(prepare).buffer_unordered(SEGMENTS_AT_ONCE).try_collect().await
}
