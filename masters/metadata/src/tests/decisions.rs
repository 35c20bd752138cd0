//! Placement, diagnoses, balancing and formats.

use cairn_protocol::{ChunkId, DiskId, pb::replica_task::Action};
use fastrand::Rng;

use crate::{
    FormatError, State,
    chunk_master::{
        DiskFill,
        diagnosis::{self, ChunkDiagnosis, ChunkHealth},
        placement::{Candidate, Domain, PlacementRequest, placeable_bytes, plan},
        replica::{Content, Membership, Presence, Replica},
        siblings::SiblingShards,
    },
    stored::{self, COMMAND, Shortage},
};

const MIB: u64 = 1 << 20;

/// Disks numbered from 0, each with its domain and its room in MiB.
fn disks(rooms: &[(usize, u64)]) -> Vec<Candidate> {
    let disk = |(id, &(domain, room)): (u64, &(usize, u64))| Candidate {
        disk: DiskId(id),
        domain: Domain(domain),
        actual_domain: Domain(domain),
        room_bytes: room * MIB,
        alignment_bytes: if id == 0 { 4096 } else { 512 },
        extent_bytes: 1 << 20,
    };
    (0..).zip(rooms).map(disk).collect()
}

#[test]
fn placement_table() {
    type Row<'a> = (&'a [(usize, u64)], usize, &'a [u64], Result<(&'a [u64], u64), Shortage>);
    let three = &[(0, 999), (1, 999), (2, 999)];
    let rows: [Row; 11] = [
        (three, 2, &[], Ok((&[0, 1, 2], 8))),
        (three, 2, &[1], Ok((&[0, 1, 2], 8))),
        (three, 3, &[1], Ok((&[0, 1, 2], 8))),
        (&[(0, 999), (1, 999)], 2, &[1], Ok((&[0, 1], 8))),
        (&[(0, 999), (1, 999)], 3, &[], Err(Shortage::Domains)),
        (&[(0, 999), (0, 999), (0, 999)], 2, &[], Err(Shortage::Domains)),
        (&[(0, 999), (1, 999), (2, 0)], 2, &[], Err(Shortage::Space)),
        (&[(0, 999), (1, 999), (2, 0), (3, 999)], 2, &[], Ok((&[0, 1, 3], 8))),
        (&[(0, 999), (1, 999), (2, 32)], 2, &[], Ok((&[0, 1, 2], 2))),
        (&[(0, 999), (1, 999), (2, 40)], 2, &[], Ok((&[0, 1, 2], 3))),
        (&[(0, 999), (1, 999), (2, 1)], 2, &[], Ok((&[0, 1, 2], 1))),
    ];
    for (rooms, min_copies, avoid, expected) in rows {
        let request = PlacementRequest {
            copies: 3,
            min_copies,
            wanted_bytes: 8 << 20,
            minimum_bytes: 1 << 20,
            for_gc: false,
            avoid,
            failing: &[],
            is_coded: false,
        };
        let got = plan(&disks(rooms), &request, &mut Rng::with_seed(1)).map(|mut plan| {
            assert_eq!(plan.alignment_bytes, 4096);
            plan.disks.sort();
            (plan.disks.iter().map(|disk| disk.0).collect(), u64::from(plan.capacity_bytes))
        });
        assert_eq!(
            got,
            expected.map(|(ids, mib)| (ids.to_vec(), mib * MIB)),
            "{rooms:?} {avoid:?}"
        );
    }
}

#[test]
fn placement_follows_free_space() {
    let disks = disks(&[(0, 900), (0, 100), (1, 500), (2, 500)]);
    let request = PlacementRequest {
        copies: 3,
        min_copies: 2,
        wanted_bytes: 1,
        minimum_bytes: 0,
        for_gc: false,
        avoid: &[],
        failing: &[],
        is_coded: false,
    };
    let mut rng = Rng::with_seed(2);
    let plans = (0..1000).map(|_| plan(&disks, &request, &mut rng).unwrap());
    let on_fuller = plans.filter(|plan| plan.disks.contains(&DiskId(1))).count();
    assert!((60..140).contains(&on_fuller), "{on_fuller}");
}

#[test]
fn placeable_space_table() {
    let rows: [(&[u64], u64); 5] = [
        (&[9, 9], 0),
        (&[9, 9, 9], 9),
        (&[99, 99, 1], 1),
        (&[9, 9, 9, 9], 12),
        (&[99, 4, 4, 4], 6),
    ];
    for (rooms, expected) in rows {
        assert_eq!(placeable_bytes((0..).map(Domain).zip(rooms.iter().copied()), 3), expected);
    }
}

/// Parses words such as `open+target`, for disks numbered from 0, each in a domain of its own.
fn replicas(text: &str) -> Vec<Replica> {
    let replica = |(id, words): (usize, &str)| {
        let mut r = Replica {
            disk: DiskId(id as u64),
            domain: Domain(id),
            membership: Membership::Listed,
            presence: Presence::Up,
            content: Content::Sealed { lost_blocks: 0 },
            leaving: false,
            in_service: true,
        };
        for word in words.split('+') {
            match word {
                "ok" => {}
                "presumed" => r.content = Content::Presumed,
                "open" => r.content = Content::Open,
                "partial" => r.content = Content::Partial,
                "damaged" => r.content = Content::Damaged,
                "absent" => r.content = Content::Absent,
                "holed" => r.content = Content::Sealed { lost_blocks: 2 },
                "away" => r.presence = Presence::Down,
                "overdue" => r.presence = Presence::Overdue,
                "gone" => r.presence = Presence::Gone,
                "target" => r.membership = Membership::Target,
                "stray" => r.membership = Membership::Stray,
                "leaving" => r.leaving = true,
                "domain0" => r.domain = Domain(0),
                _ => panic!("{word}"),
            }
        }
        r.in_service = r.presence == Presence::Up && !r.leaving;
        r
    };
    text.split(' ').enumerate().map(replica).collect()
}

fn steps(diagnosis: &ChunkDiagnosis) -> String {
    let tasks = diagnosis.tasks.iter().map(|&(disk, action): &(DiskId, Action)| {
        format!("{}{}", action.as_str_name().to_lowercase(), disk.0)
    });
    let join = diagnosis.join.iter().map(|disk| format!("join{}", disk.0));
    let retire = diagnosis.retire.iter().map(|disk| format!("retire{}", disk.0));
    let copy = diagnosis.wants_target.iter().map(|_| "copy".to_owned());
    tasks.chain(join).chain(retire).chain(copy).collect::<Vec<_>>().join(" ")
}

#[test]
fn sealed_chunk_table() {
    use ChunkHealth::{Degraded, Healthy, Lost, LostBlocks, Unreachable};
    for (text, health, expected) in [
        ("ok ok ok", Healthy, ""),
        ("ok open presumed", Healthy, "seal1"),
        ("ok ok", Degraded, "copy"),
        ("ok ok domain0", Degraded, "copy"),
        ("ok absent partial", Degraded, "repair1 repair2"),
        ("damaged damaged damaged", Degraded, "repair0 repair1 repair2"),
        ("ok ok away", Degraded, ""),
        ("ok ok overdue", Degraded, "copy"),
        ("ok ok gone", Degraded, "copy"),
        ("ok ok overdue absent+target", Degraded, "repair3"),
        ("ok ok overdue target", Degraded, "join3 retire2"),
        ("ok overdue overdue target", Degraded, "join3 copy"),
        ("ok ok overdue holed+target", Degraded, "join3"),
        ("ok ok gone stray", Degraded, "join3 retire2 copy"),
        ("ok ok ok partial+target", Healthy, "drop3"),
        ("ok ok ok stray", Healthy, "drop3"),
        ("ok ok presumed stray", Healthy, ""),
        ("ok ok away open+stray", Degraded, ""),
        ("ok ok ok holed", Healthy, "retire3"),
        ("leaving ok ok", Healthy, "copy"),
        ("leaving ok ok target", Healthy, "join3 retire0"),
        ("leaving ok ok holed+target", Healthy, "join3"),
        ("leaving ok target+domain0", Degraded, "join2 retire0 copy"),
        ("absent away away", Unreachable, ""),
        ("damaged away gone", Degraded, "copy"),
        ("holed away away", Unreachable, ""),
        ("holed holed holed", LostBlocks(2), ""),
        ("absent absent gone", Lost, ""),
    ] {
        let diagnosis = diagnosis::sealed(&replicas(text), 3, &SiblingShards::default(), false);
        assert_eq!((diagnosis.health, steps(&diagnosis).as_str()), (health, expected), "{text}");
    }
    let diagnosis =
        diagnosis::sealed(&replicas("damaged holed ok"), 3, &SiblingShards::default(), true);
    assert_eq!(
        (steps(&diagnosis).as_str(), diagnosis.sources),
        ("repair0 repair1", [2, 1, 0].map(DiskId).into())
    );
}

#[test]
fn unsealed_chunk_table() {
    for (text, could_be_whole, health, needs_seal) in [
        ("open open presumed", true, ChunkHealth::Healthy, false),
        ("open open open open+stray", true, ChunkHealth::Healthy, false),
        ("open open", false, ChunkHealth::Degraded, false),
        ("open open", true, ChunkHealth::Degraded, true),
        ("open open open+leaving", true, ChunkHealth::Healthy, true),
        ("open open damaged", true, ChunkHealth::Degraded, true),
        ("open open open+away", false, ChunkHealth::Degraded, true),
        ("absent open+gone partial partial+stray", true, ChunkHealth::Lost, true),
    ] {
        let diagnosis = diagnosis::unsealed(&replicas(text), 3, could_be_whole);
        assert_eq!((diagnosis.health, diagnosis.needs_seal), (health, needs_seal), "{text}");
        assert_eq!(steps(&diagnosis), "");
    }
}

#[test]
fn balancing_table() {
    let fill = |bytes| DiskFill { bytes, capacity_bytes: 1000 };
    for (from, to, bytes, expected) in [
        (500, 400, 10, true),
        (500, 460, 10, false),
        (500, 400, 51, false),
        (20, 0, 5, true),
        (20, 12, 1, false),
    ] {
        assert_eq!(fill(from).should_move_to(fill(to), bytes, 50), expected, "{from} {to} {bytes}");
    }
}

#[test]
fn unknown_formats_are_refused_by_name() {
    let mut state = State::default();
    let snapshot = state.snapshot();
    assert_eq!(state.apply(&snapshot), Err(FormatError::Magic("command")));
    assert_eq!(state.apply(b""), Err(FormatError::Magic("command")));
    let unknown =
        COMMAND.encode(cairn_protocol::Level::FIRST, [stored::Command { token: 1, action: None }]);
    assert_eq!(state.apply(&unknown), Err(FormatError::UnknownCommand));
    let mut newer = snapshot.clone();
    newer[8] = 9;
    assert!(State::from_snapshot(&newer).unwrap_err().to_string().contains("format version 9"));
    let cut = State::from_snapshot(&snapshot[..snapshot.len() - 1]);
    assert!(matches!(cut, Err(FormatError::Damaged { .. })));
}

#[test]
fn shard_diagnosis_table() {
    use Action::Repair;
    // A shard of rs2+2, then its siblings; its health, its tasks, and whether it wants a disk.
    let rows: [(&str, ChunkHealth, &[Action], bool); 7] = [
        ("ok ok ok ok", ChunkHealth::Healthy, &[], false),
        ("ok+gone ok ok ok+gone", ChunkHealth::Degraded, &[], true),
        ("ok+away ok ok ok", ChunkHealth::Degraded, &[], false),
        ("damaged ok ok ok+gone", ChunkHealth::Degraded, &[Repair], false),
        ("damaged ok ok+away ok+gone", ChunkHealth::Degraded, &[], false),
        ("ok+gone ok ok+away ok+gone", ChunkHealth::Unreachable, &[], false),
        ("ok+gone ok ok+gone ok+gone", ChunkHealth::Lost, &[], false),
    ];
    for (text, health, actions, wants_target) in rows {
        let all = replicas(text);
        let siblings = SiblingShards {
            needed: 2,
            replicas: (1..).map(ChunkId).zip(all[1..].to_vec()).collect(),
        };
        let diagnosis = diagnosis::sealed(&all[..1], 1, &siblings, false);
        assert_eq!(
            (diagnosis.health, diagnosis.wants_target.is_some()),
            (health, wants_target),
            "{text}"
        );
        assert!(diagnosis.tasks.iter().map(|(_, action)| action).eq(actions), "{text}");
        assert!(diagnosis.wants_target.is_none_or(|barred| barred.contains(&Domain(1))), "{text}");
    }
}

#[test]
fn a_shard_that_moves_leaves_a_lost_one_its_place() {
    for (text, is_barred) in [("ok+leaving ok ok+gone", true), ("ok+gone ok ok ok+gone", false)] {
        let all = replicas(text);
        let siblings = SiblingShards {
            needed: 2,
            replicas: (1..).map(ChunkId).zip(all[1..].to_vec()).collect(),
        };
        let barred = diagnosis::sealed(&all[..1], 1, &siblings, false).wants_target.unwrap();
        assert_eq!(barred.contains(&all[all.len() - 1].domain), is_barred, "{text}");
    }
}
