//! Requests about volumes, snapshots and clones.

mod upkeep;

use std::{collections::BTreeMap, ops::RangeInclusive};

use cairn_protocol::{Geometry, Level, VolumeId, code::Redundancy, pb};

use super::{Leader, View};
use crate::{
    Consensus, Settings,
    chunk_master::diagnosis::ChunkHealth,
    failure::{ApiResult, Code, check_name, failure, refuse, sanitize},
    stored::{self, Volume, command::Action},
};

const SNAPSHOTS_MAX: usize = 4096;
const BANDWIDTH_MIN_BYTES: u64 = 64 << 10;
const BURST_MS: RangeInclusive<u32> = 10..=3_600_000;

pub fn geometry(volume: &Volume) -> ApiResult<Geometry> {
    Geometry::new(volume.size_bytes, volume.segment_bytes, volume.stripe_bytes, volume.stripe_width)
        .map_err(|error| failure(Code::Invalid, error))
}

/// The stripe of a volume that specifies none: the default, or less if the segment size needs it.
fn default_stripe_bytes(segment_bytes: u64) -> u32 {
    let fitting = 1 << segment_bytes.trailing_zeros().clamp(12, 31);
    Geometry::DEFAULT_STRIPE_BYTES.min(fitting)
}

/// Refuses a geometry that wastes space or requests. Existing volumes that have one still work.
fn check_geometry(volume: &Volume, settings: &Settings) -> ApiResult<()> {
    let (segment_mib, stripe_mib) =
        (settings.segment_min_bytes >> 20, settings.stripe_min_bytes >> 20);
    let message = if volume.segment_bytes < settings.segment_min_bytes {
        format!(
            "the segment size must be at least {segment_mib}M, since each written segment takes \
             about 1M on every copy besides its data; the default, 32G, suits any volume"
        )
    } else if volume.stripe_bytes < settings.stripe_min_bytes {
        format!(
            "the segment size must be a multiple of {stripe_mib}M, and a stripe at least that, or \
             large requests are cut into many small ones"
        )
    } else {
        return geometry(volume).map(drop);
    };
    refuse(Code::Invalid, message)
}

impl View<'_> {
    /// A code needs all its failure domains, whereas replication can make do with fewer.
    fn redundancy(&self, text: &str) -> ApiResult<stored::Redundancy> {
        let redundancy: Redundancy = text.parse().map_err(|remedy| {
            failure(Code::Invalid, format!("there is no redundancy {:?}; {remedy}", sanitize(text)))
        })?;
        let domains = self.soft.monitor.nominal_domains();
        if let Some(needed) = redundancy.scheme().map(|s| s.shards()).filter(|&n| n > domains) {
            let message = format!(
                "{redundancy} needs {needed} failure domains and the cluster has {domains}; add \
                 chunkservers, or choose fewer shards or 3x"
            );
            return refuse(Code::Invalid, message);
        }
        Ok(redundancy.into())
    }

    fn volume_info(&self, volume: &Volume) -> pb::VolumeInfo {
        self.with_soft_state(volume, self.state.volume_info(volume))
    }

    fn with_soft_state(&self, volume: &Volume, stored: pb::VolumeInfo) -> pb::VolumeInfo {
        pb::VolumeInfo {
            holder_alive: self.hears_holder(volume),
            used_bytes: self.soft.usage.mapped_bytes(self.state, VolumeId(volume.id)),
            ..stored
        }
    }

    /// The segments that have lost something, with their chunks that have no replica left.
    fn losses(&self, volume: VolumeId) -> BTreeMap<u32, stored::Loss> {
        let mut losses = BTreeMap::new();
        for segment in self.state.blocks.segments_of(volume) {
            let lost = segment.listed().filter(|&chunk| {
                self.soft
                    .monitor
                    .diagnosis(chunk)
                    .is_some_and(|diagnosis| diagnosis.health == ChunkHealth::Lost)
                    && self.state.needs(segment.id(), chunk)
            });
            let chunks: Vec<_> = lost.map(|chunk| chunk.0).collect();
            let usage = self.soft.usage.current(segment);
            if !chunks.is_empty() || usage.is_some_and(|u| u.has_gap || u.awaits_replicas) {
                losses.insert(segment.index, stored::Loss { chunks });
            }
        }
        losses
    }
}

impl<C: Consensus> Leader<C> {
    /// `value`, or below level 2 the default, which leaves the field out of a command.
    fn at_level_2<T: Default>(&self, value: T) -> T {
        if self.consensus.read(|state| state.level()) > Level::FIRST { value } else { T::default() }
    }

    fn step(&self) -> u32 {
        self.at_level_2(self.settings.step_chunks)
    }

    pub(super) fn describe(&self, id: u64) -> ApiResult<pb::VolumeInfo> {
        self.view(|view| Ok(view.volume_info(view.state.blocks.volume(VolumeId(id))?)))
    }

    pub(super) async fn create_volume(
        &self,
        request: pb::CreateVolume,
    ) -> ApiResult<pb::VolumeInfo> {
        check_name("volume", &request.name)?;
        let segment_bytes = match request.segment_bytes {
            0 => Geometry::DEFAULT_SEGMENT_BYTES,
            bytes => bytes,
        };
        let redundancy = if request.redundancy.is_empty() { "3x" } else { &request.redundancy };
        let volume = Volume {
            name: request.name,
            size_bytes: request.size_bytes,
            segment_bytes,
            stripe_bytes: match request.stripe_bytes {
                0 => default_stripe_bytes(segment_bytes),
                bytes => bytes,
            },
            stripe_width: match request.stripe_width {
                0 => Geometry::DEFAULT_STRIPE_WIDTH,
                width => width,
            },
            redundancy: Some(self.view(|view| view.redundancy(redundancy))?),
            created_unix_s: self.unix_s(),
            temporary_for: self.at_level_2(sanitize(&request.temporary_for)),
            ..Volume::default()
        };
        check_geometry(&volume, &self.settings)?;
        self.describe(self.commit_once(request.token, Action::CreateVolume(volume)).await?)
    }

    pub(super) async fn delete_volume(&self, request: pb::DeleteVolume) -> ApiResult<()> {
        let (name, unix_ms) = (sanitize(&request.name), self.at_level_2(self.unix_ms()));
        let command = stored::DeleteVolume { name, dead_attachment: 0, unix_ms, step: self.step() };
        self.commit_once(request.token, Action::DeleteVolume(command)).await.map(drop)
    }

    pub(super) async fn resize_volume(
        &self,
        request: pb::ResizeVolume,
    ) -> ApiResult<pb::VolumeInfo> {
        self.confirm().await?;
        let size_bytes = request.size_bytes;
        let volume = self.view(|view| view.state.blocks.volume_named(&request.name).cloned())?;
        let command = stored::ResizeVolume { volume: volume.id, size_bytes };
        geometry(&Volume { size_bytes, ..volume })?;
        self.commit(Action::ResizeVolume(command)).await?;
        self.describe(command.volume)
    }

    pub(super) async fn get_volume(&self, request: pb::GetVolume) -> ApiResult<pb::VolumeInfo> {
        self.confirm().await?;
        self.view(|view| Ok(view.volume_info(view.state.blocks.volume_named(&request.name)?)))
    }

    pub(super) async fn list_volumes(&self) -> ApiResult<pb::VolumeList> {
        self.confirm().await?;
        let volumes = self.view(|view| {
            let summary = |volume| view.with_soft_state(volume, view.state.volume_summary(volume));
            view.state.blocks.volumes().map(summary).collect()
        });
        Ok(pb::VolumeList { volumes })
    }

    pub(super) async fn set_volume(&self, request: pb::SetVolume) -> ApiResult<pb::VolumeInfo> {
        let pb::SetVolume { name, iops, bytes_per_second, burst_ms, redundancy, token } = request;
        if let Some(bytes @ 1..BANDWIDTH_MIN_BYTES) = bytes_per_second {
            let message = format!(
                "{bytes} bytes a second is below the least bandwidth, 64K; give a unit, as in 100M"
            );
            return refuse(Code::Invalid, message);
        }
        if burst_ms.is_some_and(|ms| !BURST_MS.contains(&ms)) {
            return refuse(Code::Invalid, "a burst lasts from 10ms to 1h");
        }
        self.confirm().await?;
        let volume = self.view(|view| view.state.blocks.volume_named(&name).map(|v| v.id))?;
        let redundancy =
            redundancy.map(|text| self.view(|view| view.redundancy(&text))).transpose()?;
        let step = self.step();
        let command =
            stored::SetVolume { volume, iops, bytes_per_second, burst_ms, redundancy, step };
        self.commit_once(token, Action::SetVolume(command)).await?;
        self.describe(volume)
    }

    /// The sizes and limits that holders track while attached. A deleted volume is left out.
    pub(super) fn client_directives(&self, volumes: &[u64]) -> pb::ClientDirectives {
        let directive = |volume: &Volume| pb::client_directives::Volume {
            id: volume.id,
            size_bytes: volume.size_bytes,
            limits: Some(volume.effective_limits()),
        };
        let volumes = self.view(|view| {
            let known =
                volumes.iter().filter_map(|&id| view.state.blocks.volume(VolumeId(id)).ok());
            known.map(directive).collect()
        });
        let slow_io_us = self.settings.slow_io_after.as_micros().try_into().unwrap_or(u64::MAX);
        pb::ClientDirectives { volumes, slow_io_us, ..pb::ClientDirectives::default() }
    }

    pub(super) async fn accept_loss(&self, request: pb::AcceptLoss) -> ApiResult<pb::VolumeInfo> {
        self.await_reports().await?;
        let command = self.view(|view| {
            let volume = view.state.blocks.volume_named(&request.name)?.id;
            // The node may have the last replica of a chunk.
            if let Some(node) = view.without_inventory().next() {
                let text = format!("the masters do not know yet what {node} holds; ask again");
                return refuse(Code::Unavailable, text);
            }
            ApiResult::Ok(stored::AcceptLoss { volume, losses: view.losses(VolumeId(volume)) })
        })?;
        let volume = command.volume;
        self.commit(Action::AcceptLoss(command)).await?;
        self.describe(volume)
    }

    pub(super) async fn begin_snapshot(
        &self,
        request: pb::BeginSnapshot,
    ) -> ApiResult<pb::PendingSnapshot> {
        check_name("snapshot", &request.name)?;
        let volume = sanitize(&request.volume);
        let count = self
            .view(|view| view.state.blocks.volume_named(&volume).map_or(0, |v| v.snapshots.len()));
        if count >= SNAPSHOTS_MAX {
            return refuse(
                Code::Invalid,
                format!(
                    "volume {volume} has {SNAPSHOTS_MAX} snapshots, which is the limit; delete some"
                ),
            );
        }
        let fingerprint = match request.fingerprint {
            0 => self.consensus.random().max(1),
            given => given,
        };
        let command = stored::BeginSnapshot {
            volume: volume.clone(),
            name: request.name,
            fingerprint,
            unix_s: match request.created_unix_s {
                0 => self.unix_s(),
                given => given,
            },
            temporary_for: self.at_level_2(sanitize(&request.temporary_for)),
        };
        let id = self.commit_once(request.token, Action::BeginSnapshot(command)).await?;
        self.view(|view| {
            let volume = view.state.blocks.volume_named(&volume)?;
            if volume.snapshots.iter().all(|snapshot| snapshot.id != id) {
                return refuse(Code::Stale, "the snapshot was abandoned; take it again");
            }
            Ok(pb::PendingSnapshot { id, volume: Some(view.volume_info(volume)) })
        })
    }

    pub(super) async fn finish_snapshot(&self, request: pb::FinishSnapshot) -> ApiResult<()> {
        let pb::FinishSnapshot { volume, snapshot, cuts, abandon } = request;
        let command = stored::FinishSnapshot { volume, snapshot, cuts, abandon };
        self.commit(Action::FinishSnapshot(command)).await.map(drop)
    }

    pub(super) async fn delete_snapshot(&self, request: pb::DeleteSnapshot) -> ApiResult<()> {
        let command = stored::DeleteSnapshot {
            volume: sanitize(&request.volume),
            name: sanitize(&request.name),
        };
        self.commit_once(request.token, Action::DeleteSnapshot(command)).await.map(drop)
    }

    pub(super) async fn rollback(&self, request: pb::Rollback) -> ApiResult<pb::VolumeInfo> {
        let (volume, name) = (sanitize(&request.volume), sanitize(&request.name));
        let command = stored::Rollback { volume, name, dead_attachment: 0 };
        self.describe(self.commit_once(request.token, Action::Rollback(command)).await?)
    }

    pub(super) async fn clone_volume(&self, request: pb::CloneVolume) -> ApiResult<pb::VolumeInfo> {
        check_name("volume", &request.name)?;
        let (volume, snapshot) = (sanitize(&request.volume), sanitize(&request.snapshot));
        let prepare = stored::PrepareClone {
            volume: volume.clone(),
            snapshot: snapshot.clone(),
            name: request.name.clone(),
            step: self.step(),
        };
        while self.consensus.read(|state| state.clone_step(&prepare).is_some()) {
            self.commit(Action::PrepareClone(prepare.clone())).await?;
        }
        let owners = self.view(|view| {
            let cut =
                view.state.blocks.volume_named(&volume).and_then(|v| v.snapshot_named(&snapshot));
            let mut planner = view.failover_planner();
            let segments = cut.into_iter().flat_map(|snapshot| &snapshot.segments);
            segments.filter_map(|&index| Some((index, planner.choose(VolumeId::NONE)?))).collect()
        });
        let (name, unix_s) = (request.name, self.unix_s());
        let command = stored::CloneVolume { volume, snapshot, name, unix_s, owners };
        self.describe(self.commit_once(request.token, Action::CloneVolume(command)).await?)
    }
}
