//! The command that ends a metadata recovery, by beginning a generation of the history.

use cairn_protocol::{INCARNATION_SHIFT, archive::GENERATION_SHIFT};

use super::{
    history::{GENERATION_END, generation_of},
    level::ARCHIVE_LEVEL,
    tables::Tables,
    trust::change_trust,
};
use crate::{
    block_master::restore::begin_restore,
    failure::{ApiResult, Code, refuse},
    stored::{self, ChunkRange, Cluster, Event, Lineage},
};

/// Each generation skips this many epochs and trust serials, which may have been issued and never
/// archived. The leader reveals nothing else unarchived, and these only while the disks are down.
const UNARCHIVED_MAX: u64 = 1 << 20;
const SUPERSEDED_MAX: usize = 64;

pub fn begin_generation(tables: Tables, command: stored::BeginGeneration) -> ApiResult<()> {
    let Tables { cluster, nodes, blocks, chunks, service } = tables;
    let steps = command.generation.saturating_sub(generation_of(cluster.position));
    if steps == 0 {
        return refuse(Code::Stale, "the masters have gone on since the recovery began");
    }
    // The last incarnation's identifiers are reserved.
    let incarnation = cluster.incarnation.saturating_add(command.incarnations);
    if command.generation >= GENERATION_END || incarnation >= u16::MAX.into() {
        return refuse(Code::Invalid, "the masters have used up their generations or incarnations");
    }
    for disks in [&mut cluster.archive_disks, &mut cluster.previous_archive_disks] {
        disks.retain(|disk| !command.without_disks.contains(disk));
    }
    let own = Lineage { cluster: cluster.id, lineage: cluster.lineage };
    let restored_unix_s = std::mem::take(&mut cluster.restored_unix_s);
    cluster.level = cluster.level.max(ARCHIVE_LEVEL.into());
    cluster.position = command.generation << GENERATION_SHIFT;
    cluster.epochs_issued += steps * UNARCHIVED_MAX;
    cluster.trust_changes += steps * UNARCHIVED_MAX;
    if let Some(lineage) = command.lineage {
        cluster.lineage = lineage;
    }
    if command.hold {
        let unix_s = if restored_unix_s != 0 { restored_unix_s } else { command.unix_ms / 1000 };
        let lineage = cluster.lineage;
        begin_restore(Tables { cluster, nodes, blocks, chunks, service }, unix_s, lineage);
        cluster.free_all_names(command.unix_ms);
    } else if command.incarnations > 0 && !cluster.lacks_incarnation() {
        skip_incarnations(cluster, command.incarnations);
    }
    let now = Lineage { lineage: cluster.lineage, ..own };
    let superseded = &mut cluster.superseded;
    superseded.extend(command.replaced.into_iter().chain([own]));
    superseded.retain(|&it| it != now);
    superseded.dedup();
    superseded.drain(..superseded.len().saturating_sub(SUPERSEDED_MAX));
    if !command.revoke.is_empty() {
        let revoke = command.revoke;
        change_trust(cluster, nodes, stored::ChangeTrust { revoke, ..<_>::default() }).ok();
    }
    if !command.event.is_empty() {
        let event = Event::new(command.unix_ms, "recovered", "", command.event);
        service.record(vec![event], cluster.level(), nodes);
    }
    Ok(())
}

fn skip_incarnations(cluster: &mut Cluster, count: u32) {
    let first = cluster.identifier(cluster.chunks_issued + 1);
    cluster.incarnation += count;
    let end = u64::from(cluster.incarnation) << INCARNATION_SHIFT;
    cluster.unknown_chunks.push(ChunkRange { first, end });
}
