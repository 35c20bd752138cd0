//! What a chunk needs, given what is known of its replicas. No state, no I/O.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, DiskId, pb::replica_task::Action};

use super::{
    placement::Domain,
    replica::{Content, Membership, Presence, Replica},
    siblings::SiblingShards,
};

/// Whether a chunk has all its replicas, and whether it can be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChunkHealth {
    #[default]
    Healthy,
    Degraded,
    /// Every replica lacks at least this many blocks.
    LostBlocks(u32),
    /// The best replicas are down.
    Unreachable,
    Lost,
}

/// A chunk's health, and what must be done about it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChunkDiagnosis {
    pub health: ChunkHealth,
    /// The listed replicas that can be read in full, or else as far as any can; and how many
    /// domains have a complete replica.
    pub good: Vec<DiskId>,
    pub good_copies: usize,
    /// Replicas still to be repaired or created, including replacements for those that are leaving.
    pub missing_copies: usize,
    /// Damage was found, and has yet to be repaired.
    pub damaged: bool,
    pub needs_seal: bool,
    /// Repair has done what it can and blocks are still lost, so the owner must move the rest.
    pub needs_evacuation: bool,
    pub tasks: Vec<(DiskId, Action)>,
    /// Where to fetch blocks, best first.
    pub sources: Vec<DiskId>,
    /// The same for the shard's siblings.
    pub siblings: Vec<(ChunkId, DiskId)>,
    /// The targets that are still of use.
    pub targets: Vec<DiskId>,
    /// A further target is wanted, outside these domains.
    pub wants_target: Option<BTreeSet<Domain>>,
    pub join: Vec<DiskId>,
    pub retire: Vec<DiskId>,
    /// The replicas that justify `join` and `retire`, the disks to list and to stop listing.
    pub relies_on: Vec<DiskId>,
}

fn domains(replicas: &[Replica], counts: impl Fn(&Replica) -> bool) -> BTreeSet<Domain> {
    replicas.iter().filter(|replica| counts(replica)).map(|replica| replica.domain).collect()
}

fn assess(replicas: &[Replica], copies: usize) -> ChunkDiagnosis {
    let good_copies = domains(replicas, Replica::is_good).len();
    let with_data = || replicas.iter().filter(|replica| replica.has_data());
    let health = if good_copies >= copies {
        ChunkHealth::Healthy
    } else {
        match with_data().map(|r| (r.lost_at_best(), !r.is_up())).min() {
            Some((0, false)) => ChunkHealth::Degraded,
            Some((blocks, false)) => ChunkHealth::LostBlocks(blocks),
            Some((_, true)) => ChunkHealth::Unreachable,
            None => ChunkHealth::Lost,
        }
    };
    let is_damaged = |r: &Replica| r.is_listed() && r.is_up() && r.content == Content::Damaged;
    let staying_copies = domains(replicas, |r| r.is_good() && !r.leaving).len();
    ChunkDiagnosis {
        health,
        good: replicas.iter().filter(|r| r.is_good()).map(|r| r.disk).collect(),
        good_copies,
        missing_copies: copies.saturating_sub(staying_copies),
        damaged: replicas.iter().any(is_damaged),
        ..ChunkDiagnosis::default()
    }
}

/// The shard's health, given that of its own replicas and what the siblings can rebuild.
fn health_with_siblings(health: ChunkHealth, siblings: &SiblingShards) -> ChunkHealth {
    match health {
        ChunkHealth::Lost | ChunkHealth::Unreachable if siblings.can_rebuild() => {
            ChunkHealth::Degraded
        }
        ChunkHealth::LostBlocks(_) if siblings.are_whole() => ChunkHealth::Degraded,
        ChunkHealth::Lost if siblings.could_rebuild() => ChunkHealth::Unreachable,
        health => health,
    }
}

/// Diagnoses an unsealed chunk. Only its owner can change it, and no replica is ever dropped.
/// `could_be_whole` says that a new chunk would get all its replicas.
pub fn unsealed(replicas: &[Replica], copies: usize, could_be_whole: bool) -> ChunkDiagnosis {
    // A replica that a segment recovery began to create cannot show where the chunk ends.
    let original = |r: &&Replica| r.is_listed() && r.content != Content::Partial;
    let originals: Vec<_> = replicas.iter().filter(original).copied().collect();
    let mut diagnosis = assess(&originals, copies);
    let is_unfit = |r: &Replica| r.is_listed() && !(r.is_good() && r.in_service);
    diagnosis.needs_seal =
        replicas.iter().any(is_unfit) || (diagnosis.good_copies < copies && could_be_whole);
    diagnosis
}

/// Finds finished replicas that committed state should list, and listed replicas that it can drop.
fn rearrange(diagnosis: &mut ChunkDiagnosis, replicas: &[Replica], copies: usize) {
    let mut covered = domains(replicas, Replica::is_good);
    let mut members: Vec<&Replica> = replicas.iter().filter(|r| r.is_listed()).collect();
    for replica in replicas.iter().filter(|replica| !replica.is_listed()) {
        let Some(lost) = replica.sealed_lost_blocks() else { continue };
        let helps = match lost {
            0 => covered.len() < copies && !covered.contains(&replica.domain),
            _ => members.iter().all(|it| it.sealed_lost_blocks().is_none_or(|other| other > lost)),
        };
        if helps || diagnosis.targets.contains(&replica.disk) {
            covered.extend((lost == 0).then_some(replica.domain));
            diagnosis.join.push(replica.disk);
            members.push(replica);
        }
    }

    let mut kept: Vec<_> =
        members.iter().filter(|r| r.sealed_lost_blocks().is_some() && !r.leaving).collect();
    kept.sort_by_key(|it| it.sealed_lost_blocks());
    let mut seen = BTreeSet::new();
    kept.retain(|it| seen.len() < copies && seen.insert(it.domain));
    for member in members.iter().filter(|m| m.is_listed() && kept.iter().all(|k| k.disk != m.disk))
    {
        let no_worse = |it: &&&Replica| it.lost_at_best() <= member.lost_at_best();
        let complete = kept.len() == copies && kept.iter().all(no_worse);
        let superseded = (member.leaving || member.presence == Presence::Gone)
            && kept.iter().any(|it| it.domain == member.domain && no_worse(it));
        if complete || superseded {
            diagnosis.retire.push(member.disk);
        }
    }
    diagnosis.relies_on = kept.iter().map(|it| it.disk).collect();
    diagnosis.relies_on.extend(&diagnosis.join);
}

/// Diagnoses a sealed chunk. `retry_lost` asks to search again for blocks that no source had.
pub fn sealed(
    replicas: &[Replica],
    copies: usize,
    siblings: &SiblingShards,
    retry_lost: bool,
) -> ChunkDiagnosis {
    let mut diagnosis = assess(replicas, copies);
    (diagnosis.health, diagnosis.siblings) =
        (health_with_siblings(diagnosis.health, siblings), siblings.sources());
    diagnosis.good_copies += siblings.good_copies();
    let (can_rebuild, mut barred) = (siblings.can_rebuild(), siblings.used_domains());
    if replicas.iter().any(Replica::is_good) {
        barred.extend(siblings.vacated_domains());
    }
    let mut sources: Vec<_> = replicas.iter().filter(|r| r.is_up() && r.has_data()).collect();
    sources
        .sort_by_key(|source| (!source.is_good(), source.sealed_lost_blocks().unwrap_or(u32::MAX)));
    diagnosis.sources = sources.iter().map(|source| source.disk).collect();

    let stays = |r: &Replica| r.is_listed() && !r.leaving;
    let mut taken =
        domains(replicas, |r| stays(r) && matches!(r.presence, Presence::Up | Presence::Down));
    // With nothing to copy from, a repair would only create a replica full of holes.
    if !sources.is_empty() || can_rebuild {
        for target in replicas.iter().filter(|r| r.membership == Membership::Target && r.in_service)
        {
            if taken.len() < copies
                && !barred.contains(&target.domain)
                && taken.insert(target.domain)
            {
                diagnosis.targets.push(target.disk);
            }
        }
        diagnosis.wants_target = (taken.len() < copies).then(|| &taken | &barred);
    }
    rearrange(&mut diagnosis, replicas, copies);

    let whole =
        domains(replicas, |r| r.is_listed() && r.sealed_lost_blocks() == Some(0)).len() >= copies;
    let may_return =
        replicas.iter().any(|r| r.has_data() && !r.is_up()) || siblings.could_rebuild();
    let settled = diagnosis.join.is_empty() && diagnosis.retire.is_empty();
    for replica in replicas.iter().filter(|r| r.is_up() && !diagnosis.retire.contains(&r.disk)) {
        let has_source = can_rebuild || sources.iter().any(|source| source.disk != replica.disk);
        let wanted = replica.is_listed() || diagnosis.targets.contains(&replica.disk);
        let action = match replica.content {
            Content::Absent if !wanted => None,
            _ if !wanted => (whole && settled).then_some(Action::Drop),
            Content::Presumed | Content::Sealed { lost_blocks: 0 } => None,
            Content::Open => Some(Action::Seal),
            Content::Sealed { .. } => {
                (retry_lost && has_source && settled).then_some(Action::Repair)
            }
            Content::Absent => {
                let replaced = replica.leaving && !diagnosis.targets.is_empty();
                (has_source && !replaced).then_some(Action::Repair)
            }
            // The last replica is repaired from itself, which shows how much is lost.
            Content::Partial | Content::Damaged => {
                (has_source || !may_return).then_some(Action::Repair)
            }
        };
        diagnosis.tasks.extend(action.map(|action| (replica.disk, action)));
    }
    let is_repairing = diagnosis.tasks.iter().any(|&(_, action)| action == Action::Repair);
    diagnosis.damaged &= is_repairing;
    if let (ChunkHealth::LostBlocks(lost), false) = (diagnosis.health, is_repairing) {
        let is_best = |r: &Replica| r.is_listed() && r.sealed_lost_blocks() == Some(lost);
        diagnosis.good = replicas.iter().filter(|r| is_best(r)).map(|r| r.disk).collect();
        diagnosis.missing_copies =
            copies.saturating_sub(domains(replicas, |r| is_best(r) && !r.leaving).len());
        diagnosis.needs_evacuation = !diagnosis.good.is_empty();
    }
    diagnosis
}
