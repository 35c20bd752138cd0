//! Continues volume commands that run in steps, and cleans up what interrupted commands left.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::VolumeId;

use crate::{
    ClusterTracker, Consensus, View,
    failure::log_failure,
    stored::{self, command::Action},
};

/// The extra time that a pending snapshot gets for each segment, besides `snapshot_timeout`.
const CUT_TIME: Duration = Duration::from_millis(20);

/// Since when this leader has seen each key without a break.
struct Ages<K>(BTreeMap<K, Duration>);

impl<K: Ord + Copy> Ages<K> {
    /// Forgets all keys but `present`, and returns their ages.
    fn update(&mut self, present: impl Iterator<Item = K>, now: Duration) -> Vec<(K, Duration)> {
        self.0 = present.map(|key| (key, self.0.get(&key).copied().unwrap_or(now))).collect();
        self.0.iter().map(|(&key, &since)| (key, now.saturating_sub(since))).collect()
    }
}

/// The next step of one deletion, and of one change of redundancy.
fn next_steps(view: &View, step: u32) -> Vec<Action> {
    let blocks = &view.state.blocks;
    let of = |volume: VolumeId| stored::VolumeStep { volume: volume.0, step };
    let release = blocks.deleted().next().map(|it| Action::ReleaseDeleted(of(it.id().volume)));
    let convert = blocks.converting().next().map(|volume| Action::ConvertChunks(of(volume)));
    release.into_iter().chain(convert).collect()
}

fn overdue_snapshots(view: &View, ages: &mut Ages<(VolumeId, u64)>) -> Vec<Action> {
    let (blocks, timeout) = (&view.state.blocks, view.settings.snapshot_timeout);
    let pending = blocks.pending_snapshots().iter().map(|(id, &volume)| (volume, id.0));
    let extra_time = |volume| blocks.segments_of(volume).map(|_| CUT_TIME).sum::<Duration>();
    let overdue = (ages.update(pending, view.now).into_iter())
        .filter(|&((volume, _), age)| age >= timeout && age >= timeout + extra_time(volume));
    let abandon = |((volume, snapshot), _): ((VolumeId, u64), _)| {
        let (volume, cuts) = (volume.0, BTreeMap::new());
        Action::FinishSnapshot(stored::FinishSnapshot { volume, snapshot, cuts, abandon: true })
    };
    overdue.map(abandon).collect()
}

/// The pending clones that have made no progress for too long. Each step resets a clone's age.
fn stalled_clones(view: &View, ages: &mut Ages<(u64, usize)>) -> Vec<Action> {
    let pending = view.state.blocks.pending_clones.values();
    let ages = ages.update(pending.map(|clone| (clone.id, clone.segments.len())), view.now);
    let stalled = ages.into_iter().filter(|&(_, age)| age >= view.settings.snapshot_timeout);
    stalled.map(|((id, _), _)| Action::AbandonClone(stored::AbandonClone { id })).collect()
}

/// The temporary volumes and snapshots whose processes have been silent for too long.
fn expired(view: &View, ages: &mut Ages<(u64, u64)>, unix_ms: u64) -> Vec<Action> {
    let is_silent = |holder: &str| !holder.is_empty() && !view.liveness.is_holder_alive(holder, 0);
    let silent = view.state.blocks.volumes().flat_map(|volume| {
        let snapshots = volume.snapshots.iter().map(|it| (it.id, &it.temporary_for));
        let all = snapshots.chain([(0, &volume.temporary_for)]);
        all.filter(|(_, holder)| is_silent(holder)).map(|(snapshot, _)| (volume.id, snapshot))
    });
    let ages = ages.update(silent, view.now);
    let expired = ages.into_iter().filter(|&(_, age)| age >= view.settings.temporary_ttl);
    let expire = |((volume, snapshot), _)| {
        tracing::info!(volume, snapshot, "deleting what a killed import or export left behind");
        Action::ExpireTemporary(stored::ExpireTemporary { volume, snapshot, unix_ms })
    };
    expired.map(expire).collect()
}

pub async fn volume_loop(cluster: &ClusterTracker<impl Consensus>) {
    let (mut snapshots, mut clones) = (Ages(BTreeMap::new()), Ages(BTreeMap::new()));
    let (mut temporaries, mut searched_at) = (Ages(BTreeMap::new()), Duration::ZERO);
    loop {
        let step = cluster.committer.step();
        let actions = cluster.view(|view| {
            let mut actions = next_steps(view, step);
            actions.extend(overdue_snapshots(view, &mut snapshots));
            actions.extend(stalled_clones(view, &mut clones));
            // This visits every volume, so it is not done at each tick.
            if view.now >= searched_at + view.settings.holder_dead_after / 2 {
                searched_at = view.now;
                actions.extend(expired(view, &mut temporaries, cluster.committer.unix_ms()));
            }
            actions
        });
        let mut goes_on = !actions.is_empty();
        for action in actions {
            let result = cluster.committer.commit(action).await;
            goes_on &= log_failure(result, "could not run a volume's next step").is_some();
        }
        if goes_on {
            cluster.clear_backlog().await;
        } else {
            cluster.committer.next_tick().await;
        }
    }
}
