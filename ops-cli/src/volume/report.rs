//! Volumes and snapshots as JSON and as text.

use std::collections::BTreeMap;

use cairn_admin::transfer::STAGING_MARK;
use cairn_protocol::{Geometry, control::ANY_SUCCESSOR, pb};
use serde_json::{Value, json};

use crate::render::{fields, non_empty, size, table, time};

/// A list leaves out the unwritten segments of a volume with more segments than this. That is 16
/// TiB at the default segment size.
const UNWRITTEN_LISTED_MAX: u32 = 512;

fn segment_count(volume: &pb::VolumeInfo) -> u32 {
    Geometry::of(volume).map_or(0, |geometry| geometry.segment_count())
}

/// Segments' owners, by index. A segment that was never written has no owner.
fn owners(volume: &pb::VolumeInfo, unwritten_max: u32) -> BTreeMap<u32, Option<&str>> {
    let listed = Some(segment_count(volume)).filter(|&count| count <= unwritten_max);
    let mut owners: BTreeMap<_, _> = (0..listed.unwrap_or(0)).map(|index| (index, None)).collect();
    owners.extend(volume.segments.iter().map(|route| (route.index, non_empty(&route.node))));
    owners
}

/// The snapshot that a volume was cloned from. An import's staging volume is not shown.
fn parent(volume: &pb::VolumeInfo) -> Option<&str> {
    non_empty(&volume.cloned_from).filter(|parent| !parent.contains(STAGING_MARK))
}

fn origin(volume: &pb::VolumeInfo) -> String {
    let prefix = if volume.parent_deleted { "a deleted snapshot, then called " } else { "" };
    parent(volume).map(|parent| format!("{prefix}{parent}")).unwrap_or_default()
}

fn holder(volume: &pb::VolumeInfo) -> String {
    match non_empty(&volume.holder) {
        None if !volume.hold.is_empty() => "none (held)".to_owned(),
        Some(holder) if !volume.holder_alive => format!("{holder} (silent)"),
        _ => volume.holder.clone(),
    }
}

/// The hosts whose clients are all refused as stale. If the stale process is known, only that
/// process is refused, and its host is not listed.
fn stale_hosts(volume: &pb::VolumeInfo) -> Vec<&str> {
    let stale = volume.users.iter().filter(|user| user.stale && user.pid == 0);
    stale.map(|user| &*user.host).collect()
}

fn successor(volume: &pb::VolumeInfo) -> String {
    let successor = volume.successor.replace(ANY_SUCCESSOR, "the destination of its migration");
    match non_empty(&volume.successor_host) {
        Some(host) => format!("{host} on {successor}"),
        None => successor,
    }
}

/// How much data each redundancy scheme holds. Empty while no chunk is sealed.
fn kept_as(volume: &pb::VolumeInfo) -> String {
    let parts = volume.stored_as.iter().map(|(kept, bytes)| format!("{} as {kept}", size(*bytes)));
    let parts = parts.collect::<Vec<_>>().join(", ");
    if parts.is_empty() { parts } else { format!("{parts}; {} on disks", size(volume.raw_bytes)) }
}

pub(super) fn limits(volume: &pb::VolumeInfo) -> String {
    let pb::Limits { iops, bytes_per_second, burst_ms } = volume.limits.unwrap_or_default();
    let rates = match (iops, bytes_per_second) {
        (0, 0) => return "none".to_owned(),
        (iops, 0) => format!("{iops} IOPS"),
        (0, bytes) => format!("{}/s", size(bytes)),
        (iops, bytes) => format!("{iops} IOPS and {}/s", size(bytes)),
    };
    format!("{rates}, with a burst of {:?}", std::time::Duration::from_millis(burst_ms.into()))
}

pub(crate) fn to_json(volume: &pb::VolumeInfo) -> Value {
    describe(volume, u32::MAX)
}

pub(super) fn to_list_item(volume: &pb::VolumeInfo) -> Value {
    describe(volume, UNWRITTEN_LISTED_MAX)
}

fn describe(volume: &pb::VolumeInfo, unwritten_max: u32) -> Value {
    let limits = volume.limits.unwrap_or_default();
    let limit = |rate: u64| (rate > 0).then_some(rate);
    let segments = owners(volume, unwritten_max).into_iter();
    let segments = segments.map(|(index, owner)| json!({ "index": index, "blockserver": owner }));
    let snapshots = volume.snapshots.iter().map(|snapshot| snapshot_json(&volume.name, snapshot));
    json!({
        "name": volume.name,
        "size_bytes": volume.size_bytes,
        "used_bytes": volume.used_bytes,
        "stored_bytes": volume.stored_bytes,
        "raw_bytes": volume.raw_bytes,
        "stored_as": volume.stored_as,
        "segment_bytes": volume.segment_bytes,
        "segment_count": segment_count(volume),
        "stripe_width": volume.stripe_width,
        "redundancy": volume.redundancy,
        "holder": non_empty(&volume.holder),
        "holder_alive": volume.holder_alive,
        "held": !volume.hold.is_empty(),
        "handover_to": non_empty(&volume.successor),
        "handover_client": non_empty(&volume.successor_host),
        "client": non_empty(&volume.client_host),
        "stale_clients": stale_hosts(volume),
        "iops_limit": limit(limits.iops),
        "bandwidth_limit_bytes": limit(limits.bytes_per_second),
        "burst_ms": limits.burst_ms,
        "cloned_from": parent(volume).filter(|_| !volume.parent_deleted),
        "cloned_from_deleted": parent(volume).filter(|_| volume.parent_deleted),
        "created_unix_s": volume.created_unix_s,
        "snapshots": snapshots.collect::<Value>(),
        "segments": segments.collect::<Value>(),
    })
}

pub(super) fn to_table(volumes: &[pb::VolumeInfo]) -> String {
    let rows = volumes.iter().map(|volume| {
        [
            volume.name.clone(),
            size(volume.size_bytes),
            size(volume.used_bytes),
            volume.redundancy.clone(),
            volume.snapshots.len().to_string(),
            holder(volume),
        ]
    });
    table(["NAME", ">SIZE", ">USED", "REDUNDANCY", ">SNAPSHOTS", "HOLDER"], rows)
}

pub(super) fn to_text(volume: &pb::VolumeInfo) -> String {
    let mut by_owner = BTreeMap::<&str, Vec<String>>::new();
    for route in &volume.segments {
        by_owner.entry(&route.node).or_default().push(route.index.to_string());
    }
    let (all, written) = (segment_count(volume), volume.segments.len());
    let mut text = fields(&[
        ("Name", volume.name.clone()),
        ("Size", format!("{} ({} bytes)", size(volume.size_bytes), volume.size_bytes)),
        ("Used", size(volume.used_bytes)),
        ("Stored", format!("{} a copy, with snapshots and garbage", size(volume.stored_bytes))),
        ("Redundancy", volume.redundancy.clone()),
        ("Kept as", kept_as(volume)),
        ("Holder", non_empty(&holder(volume)).unwrap_or("none").to_owned()),
        ("Client", volume.client_host.clone()),
        ("Stale", stale_hosts(volume).join(", ")),
        ("Held", volume.hold.clone()),
        ("Handover", successor(volume)),
        ("Limits", limits(volume)),
        ("Cloned from", origin(volume)),
        ("Created", time(volume.created_unix_s)),
        ("Segments", format!("{all} of up to {}, {written} written", size(volume.segment_bytes))),
        ("Stripes", format!("over {} segments at a time", volume.stripe_width)),
    ]);
    if !volume.snapshots.is_empty() {
        text += &format!("\n{}", snapshot_table(volume));
    }
    if !by_owner.is_empty() {
        let rows = by_owner.into_iter().map(|(owner, held)| [owner.to_owned(), held.join(" ")]);
        text += &format!("\n{}", table(["BLOCKSERVER", "SEGMENTS"], rows));
    }
    text
}

pub(crate) fn snapshot_json(volume: &str, snapshot: &pb::SnapshotInfo) -> Value {
    json!({
        "name": snapshot.name,
        "volume": volume,
        "size_bytes": snapshot.size_bytes,
        "created_unix_s": snapshot.created_unix_s,
        "fingerprint": format!("{:016x}", snapshot.fingerprint),
    })
}

pub(crate) fn snapshot_table(volume: &pb::VolumeInfo) -> String {
    let rows = volume.snapshots.iter().map(|snapshot| {
        [
            format!("{}@{}", volume.name, snapshot.name),
            size(snapshot.size_bytes),
            time(snapshot.created_unix_s),
            format!("{:016x}", snapshot.fingerprint),
        ]
    });
    table(["SNAPSHOT", ">SIZE", "CREATED", "FINGERPRINT"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_leaves_out_unwritten_segments_and_only_of_huge_volumes() {
        let volume = pb::VolumeInfo {
            name: "vm".into(),
            size_bytes: 6 << 20,
            segment_bytes: Geometry::DEFAULT_SEGMENT_BYTES,
            stripe_bytes: Geometry::DEFAULT_STRIPE_BYTES,
            stripe_width: Geometry::DEFAULT_STRIPE_WIDTH,
            segments: vec![pb::SegmentRoute { index: 1, node: "b1".into(), ..Default::default() }],
            holder: "gateway\r".into(),
            ..Default::default()
        };
        assert_eq!(
            to_json(&volume)["segments"],
            json!([
                { "index": 0, "blockserver": null },
                { "index": 1, "blockserver": "b1" },
                { "index": 2, "blockserver": null },
            ])
        );
        let text = to_text(&volume);
        assert!(text.contains("Holder:   gateway\\r (silent)\n"), "{text}");
        assert!(text.contains("3 of up to 32 GiB, 1 written"), "{text}");
        assert!(text.contains("over 4 segments"), "{text}");

        for (size_bytes, count, listed) in [(16 << 40, 512, 512), (1 << 50, 32_768, 1)] {
            let volume = pb::VolumeInfo { size_bytes, ..volume.clone() };
            assert_eq!(to_json(&volume)["segments"].as_array().unwrap().len(), count);
            let json = to_list_item(&volume);
            assert_eq!(json["segment_count"], count);
            assert_eq!(json["segments"].as_array().unwrap().len(), listed);
        }
    }
}
