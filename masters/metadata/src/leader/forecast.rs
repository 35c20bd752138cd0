//! Forecasts of the cluster's space: its growth, the loss of a failure domain, and a drain.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{DiskId, Level, VolumeId, code::Redundancy, pb};

use crate::{
    ClusterTracker, Consensus, State, View,
    chunk_master::{
        ReserveTier,
        disks::DiskStatus,
        headroom::{self, REPAIR_FULL_PERCENT},
        placement::{Candidate, count_domains},
        replica::Presence,
    },
    failure::ApiResult,
    stored::{Sample, service_change::Change},
};

const DAY_S: u64 = 24 * 3600;
const SAMPLE_INTERVAL_S: u64 = 3600;
/// A shorter history gives no rate.
const SPAN_MIN_S: u64 = 60;

/// The growth over the last day, or over as much of it as `samples` cover.
fn growth_bytes_per_day(samples: &[Sample], unix_s: u64, data_bytes: u64) -> Option<i64> {
    // No sample is taken while nothing changes, so an older sample was still true a day ago.
    let old = samples.iter().rfind(|sample| sample.unix_s + DAY_S <= unix_s).or(samples.first())?;
    let span_s = unix_s.checked_sub(old.unix_s).filter(|&span_s| span_s >= SPAN_MIN_S)?.min(DAY_S);
    let grown_bytes = i128::from(data_bytes) - i128::from(old.data_bytes);
    (grown_bytes * i128::from(DAY_S) / i128::from(span_s)).try_into().ok()
}

fn percent(part: u64, whole: u64) -> u128 {
    u128::from(part) * 100 / u128::from(whole.max(1))
}

/// How many failure domains a redundancy spans, and how many of them it can lose.
pub fn width_and_tolerance(redundancy: Redundancy) -> (usize, usize) {
    match redundancy {
        Redundancy::Copies(copies) => (copies as usize, copies as usize - 1),
        Redundancy::Coded(scheme) => (scheme.shards(), scheme.shards() - scheme.data()),
    }
}

/// How many failure domains each redundancy in use spans.
fn widths(state: &State) -> impl Iterator<Item = usize> {
    state.redundancies_in_use().into_iter().map(|it| width_and_tolerance(it).0)
}

/// Why no disk can take the copies that chunks need, with the remedy.
pub fn repair_obstacle(view: &View) -> &'static str {
    if widths(view.state).max() > Some(view.monitor.disks.domains_in_service) {
        "too few failure domains are in service; start, resume or add a node, or replace a dead disk"
    } else {
        "no disk in another failure domain has room beyond what overwrites need; start or add a \
         node, or free space"
    }
}

/// The usable space that chunks take once they have all their copies, less their garbage.
fn used_data_bytes(view: &View) -> u64 {
    let raw_bytes: u64 = view.state.chunks.disks().map(|(_, disk)| disk.reserved_bytes).sum();
    (raw_bytes / 3).saturating_sub(as_data_bytes(view, view.usage.reclaimable_bytes()))
}

/// What GC can free now, in thousandths of the space that writes can use.
pub fn garbage_permille(view: &View) -> u64 {
    let garbage_bytes = as_data_bytes(view, view.usage.reclaimable_bytes());
    garbage_bytes.saturating_mul(1000) / view.space().capacity().usable_bytes.max(1)
}

/// Converts bytes of volume data to the unit of [`used_data_bytes`]. The result is smaller if
/// the volumes take less space than three copies would.
fn as_data_bytes(view: &View, bytes: u64) -> u64 {
    let (mut stored_bytes, mut raw_bytes) = (0u128, 0u128);
    for volume in view.state.blocks.volumes() {
        let space = view.state.chunks.space_of(VolumeId(volume.id));
        stored_bytes += u128::from(space.stored_bytes);
        raw_bytes += u128::from(space.raw_bytes);
    }
    let scaled = (u128::from(bytes) * raw_bytes).checked_div(3 * stored_bytes);
    scaled.and_then(|it| it.try_into().ok()).unwrap_or(bytes).min(bytes)
}

/// The disks that are meant to keep data, and are up or still waited for.
fn remaining_disks(view: &View) -> Vec<Candidate> {
    view.space().candidates(ReserveTier::Ordinary, |it| {
        matches!(it.presence, Presence::Up | Presence::Down) && !it.draining
    })
}

/// The forecast, and a warning if the cluster could not absorb the loss of its largest domain.
pub fn capacity_forecast(
    view: &View,
    usable_bytes: u64,
    unix_s: u64,
) -> (pb::CapacityForecast, Option<String>) {
    let (monitor, mut disks, data_bytes) =
        (&view.monitor, remaining_disks(view), used_data_bytes(view));
    let mut sizes = BTreeMap::<_, (u64, &str)>::new();
    for disk in &disks {
        let Some(record) = view.state.disk(disk.disk) else { continue };
        sizes.entry(disk.domain).or_insert((0, &record.node)).0 += record.capacity_bytes;
    }
    let largest = sizes.iter().max_by_key(|&(_, &(bytes, node))| (bytes, std::cmp::Reverse(node)));
    disks.retain(|disk| Some(&disk.domain) != largest.map(|it| it.0));
    let name = largest.map_or("", |(_, it)| monitor.disks.domains.for_placement(view.state, it.1));
    let left = count_domains(&disks);
    let rest_bytes = view.space().capacity_of(&disks, left.clamp(2, 3)).usable_bytes;
    let rest_bytes = if left < 3 { as_data_bytes(view, rest_bytes) } else { rest_bytes };
    let absorbable_bytes = rest_bytes - headroom::wanted_bytes(rest_bytes, 0);
    // With fewer domains, the status says that instead.
    let warning = (left >= 2 && data_bytes > absorbable_bytes).then(|| {
            format!(
                "The cluster could not absorb the loss of failure domain {name}: the others would \
                 be {}% full, and repair and overwrites need them below {REPAIR_FULL_PERCENT}%; add \
                 disks, or free space.",
                percent(data_bytes, rest_bytes)
            )
        });
    let growth = growth_bytes_per_day(&view.state.service.samples, unix_s, data_bytes);
    let daily_bytes = growth.and_then(|bytes| u64::try_from(bytes).ok());
    let sizes = view.state.blocks.volumes().map(|volume| volume.size_bytes);

    let forecast = pb::CapacityForecast {
        domains_for_writes: view.settings.min_copies.try_into().unwrap_or(u32::MAX),
        domains_for_repair: widths(view.state).max().unwrap_or(3).try_into().unwrap_or(u32::MAX),
        provisioned_bytes: sizes.fold(0, u64::saturating_add),
        data_bytes,
        largest_domain: name.to_owned(),
        domains_after_loss: left.try_into().unwrap_or(u32::MAX),
        absorbable_bytes,
        growth_bytes_per_day: growth,
        days_left: daily_bytes
            .and_then(|daily| usable_bytes.saturating_sub(data_bytes).checked_div(daily)),
    };
    (forecast, warning)
}

/// Why the other disks can never take the data on `leaving`. If unsure, this returns `None`.
pub fn obstacle_to_emptying(view: &View, leaving: &BTreeSet<DiskId>) -> Option<String> {
    let state = view.state;
    if leaving.iter().filter_map(|&id| state.chunks.disk(id)).all(|it| it.chunks.is_empty()) {
        return None;
    }
    let mut rest = view.space().candidates(ReserveTier::Ordinary, DiskStatus::is_nominal);
    let domains_before = count_domains(&rest);
    rest.retain(|disk| !leaving.contains(&disk.disk));
    let domains = count_domains(&rest);
    let widest = widths(state).max()?;
    if domains < domains_before.min(widest) {
        return Some(format!(
            "its data needs {widest} failure domains, and {domains} would be left; add a node first"
        ));
    }
    let copies = widths(state).fold(domains.clamp(1, 3), usize::min);
    let raw_bytes: u64 = state.chunks.disks().map(|(_, disk)| disk.sealed_bytes).sum();
    let raw_garbage_bytes = 3 * as_data_bytes(view, view.usage.reclaimable_bytes());
    let data_bytes = raw_bytes.saturating_sub(raw_garbage_bytes) / copies as u64;
    let after = view.space().capacity_of(&rest, copies);
    let floor_bytes = headroom::wanted_bytes(after.usable_bytes, 0).min(after.free_bytes);
    (data_bytes + floor_bytes > after.usable_bytes).then(|| {
        format!(
            "the other disks would be {}% full, and it stops at {REPAIR_FULL_PERCENT}% to leave \
             room for overwrites; add disks or free space first",
            percent(data_bytes, after.usable_bytes)
        )
    })
}

fn due_sample(view: &View, unix_s: u64) -> Option<Sample> {
    let last = view.state.service.samples.last();
    let is_due = view.state.level() > Level::FIRST
        && view.state.blocks.volumes().len() > 0
        && last.is_none_or(|last| last.unix_s.abs_diff(unix_s) >= SAMPLE_INTERVAL_S)
        && !view.lacks_usage();
    let sample = is_due.then(|| Sample { unix_s, data_bytes: used_data_bytes(view) })?;
    last.is_none_or(|last| last.data_bytes != sample.data_bytes).then_some(sample)
}

/// Commits the data size at most once an hour, so that the growth rate survives an election.
pub async fn sample_growth(cluster: &ClusterTracker<impl Consensus>) -> ApiResult<()> {
    let unix_s = cluster.committer.unix_s();
    match cluster.view(|view| due_sample(view, unix_s)) {
        Some(sample) => cluster.committer.change_service(0, Change::Sample(sample)).await,
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_is_that_of_the_last_day() {
        let hour = |count: u64| count * 3600;
        let samples = [(1, 100), (2, 500), (90, 600)]
            .map(|(hours, data_bytes)| Sample { unix_s: hour(hours), data_bytes });
        for (known, unix_s, data_bytes, expected) in [
            (0, hour(1), 100, None),
            (1, hour(1) + 59, 200, None),
            (1, 0, 200, None),
            (1, hour(2), 110, Some(240)),
            (2, hour(13), 40, Some(-120)),
            (2, hour(80), 500, Some(0)),
            (3, hour(91), 700, Some(200)),
        ] {
            assert_eq!(growth_bytes_per_day(&samples[..known], unix_s, data_bytes), expected);
        }
    }
}
