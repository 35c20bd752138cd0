//! Placement, diagnoses, balancing and formats.

use cairn_protocol::{ChunkId, DiskId, pb::replica_order::Action};
use fastrand::Rng;

use crate::{
    FormatError, State,
    chunk_master::{
        Fill,
        kin::Kin,
        placement::{Candidate, Demand, Domain, placeable_bytes, plan},
        verdict::{self, Content, Harm, Part, Presence, Replica, Verdict},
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
        granule_bytes: if id == 0 { 4096 } else { 512 },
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
        let demand = Demand {
            copies: 3,
            min_copies,
            wanted_bytes: 8 << 20,
            minimum_bytes: 1 << 20,
            for_collection: false,
            avoid,
            failing: &[],
            is_coded: false,
        };
        let got = plan(&disks(rooms), &demand, &mut Rng::with_seed(1)).map(|mut plan| {
            assert_eq!(plan.granule_bytes, 4096);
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
    let demand = Demand {
        copies: 3,
        min_copies: 2,
        wanted_bytes: 1,
        minimum_bytes: 0,
        for_collection: false,
        avoid: &[],
        failing: &[],
        is_coded: false,
    };
    let mut rng = Rng::with_seed(2);
    let plans = (0..1000).map(|_| plan(&disks, &demand, &mut rng).unwrap());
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
            part: Part::Listed,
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
                "away" => r.presence = Presence::Away,
                "overdue" => r.presence = Presence::Overdue,
                "gone" => r.presence = Presence::Gone,
                "target" => r.part = Part::Target,
                "stray" => r.part = Part::Stray,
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

fn steps(verdict: &Verdict) -> String {
    let orders = verdict.orders.iter().map(|&(disk, action): &(DiskId, Action)| {
        format!("{}{}", action.as_str_name().to_lowercase(), disk.0)
    });
    let join = verdict.join.iter().map(|disk| format!("join{}", disk.0));
    let retire = verdict.retire.iter().map(|disk| format!("retire{}", disk.0));
    let copy = verdict.wants_target.iter().map(|_| "copy".to_owned());
    orders.chain(join).chain(retire).chain(copy).collect::<Vec<_>>().join(" ")
}

#[test]
fn sealed_chunk_table() {
    use Harm::{Degraded, Lost, LostBlocks, None, Unreachable};
    for (text, harm, expected) in [
        ("ok ok ok", None, ""),
        ("ok open presumed", None, "seal1"),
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
        ("ok ok ok partial+target", None, "drop3"),
        ("ok ok ok stray", None, "drop3"),
        ("ok ok presumed stray", None, ""),
        ("ok ok away open+stray", Degraded, ""),
        ("ok ok ok holed", None, "retire3"),
        ("leaving ok ok", None, "copy"),
        ("leaving ok ok target", None, "join3 retire0"),
        ("leaving ok ok holed+target", None, "join3"),
        ("leaving ok target+domain0", Degraded, "join2 retire0 copy"),
        ("absent away away", Unreachable, ""),
        ("damaged away gone", Degraded, "copy"),
        ("holed away away", Unreachable, ""),
        ("holed holed holed", LostBlocks(2), ""),
        ("absent absent gone", Lost, ""),
    ] {
        let verdict = verdict::sealed(&replicas(text), 3, &Kin::default(), false);
        assert_eq!((verdict.harm, steps(&verdict).as_str()), (harm, expected), "{text}");
    }
    let verdict = verdict::sealed(&replicas("damaged holed ok"), 3, &Kin::default(), true);
    assert_eq!(
        (steps(&verdict).as_str(), verdict.sources),
        ("repair0 repair1", [2, 1, 0].map(DiskId).into())
    );
}

#[test]
fn unsealed_chunk_table() {
    for (text, could_be_whole, harm, please_seal) in [
        ("open open presumed", true, Harm::None, false),
        ("open open open open+stray", true, Harm::None, false),
        ("open open", false, Harm::Degraded, false),
        ("open open", true, Harm::Degraded, true),
        ("open open open+leaving", true, Harm::None, true),
        ("open open damaged", true, Harm::Degraded, true),
        ("open open open+away", false, Harm::Degraded, true),
        ("absent open+gone partial partial+stray", true, Harm::Lost, true),
    ] {
        let verdict = verdict::unsealed(&replicas(text), 3, could_be_whole);
        assert_eq!((verdict.harm, verdict.please_seal), (harm, please_seal), "{text}");
        assert_eq!(steps(&verdict), "");
    }
}

#[test]
fn balancing_table() {
    let fill = |bytes| Fill { bytes, capacity_bytes: 1000 };
    for (from, to, bytes, expected) in [
        (500, 400, 10, true),
        (500, 460, 10, false),
        (500, 400, 51, false),
        (20, 0, 5, true),
        (20, 12, 1, false),
    ] {
        assert_eq!(fill(from).should_shed(fill(to), bytes, 50), expected, "{from} {to} {bytes}");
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
    assert!(State::restore(&newer).unwrap_err().to_string().contains("format version 9"));
    let cut = State::restore(&snapshot[..snapshot.len() - 1]);
    assert!(matches!(cut, Err(FormatError::Damaged { .. })));
}

#[test]
fn shard_verdict_table() {
    use Action::Mend;
    // A shard of rs2+2, then its siblings; its health, its tasks, and whether it wants a disk.
    let rows: [(&str, Harm, &[Action], bool); 7] = [
        ("ok ok ok ok", Harm::None, &[], false),
        ("ok+gone ok ok ok+gone", Harm::Degraded, &[], true),
        ("ok+away ok ok ok", Harm::Degraded, &[], false),
        ("damaged ok ok ok+gone", Harm::Degraded, &[Mend], false),
        ("damaged ok ok+away ok+gone", Harm::Degraded, &[], false),
        ("ok+gone ok ok+away ok+gone", Harm::Unreachable, &[], false),
        ("ok+gone ok ok+gone ok+gone", Harm::Lost, &[], false),
    ];
    for (text, harm, actions, wants_target) in rows {
        let all = replicas(text);
        let kin = Kin { needed: 2, replicas: (1..).map(ChunkId).zip(all[1..].to_vec()).collect() };
        let verdict = verdict::sealed(&all[..1], 1, &kin, false);
        assert_eq!((verdict.harm, verdict.wants_target.is_some()), (harm, wants_target), "{text}");
        assert!(verdict.orders.iter().map(|(_, action)| action).eq(actions), "{text}");
        assert!(verdict.wants_target.is_none_or(|barred| barred.contains(&Domain(1))), "{text}");
    }
}

#[test]
fn a_shard_that_moves_leaves_a_lost_one_its_place() {
    for (text, is_barred) in [("ok+leaving ok ok+gone", true), ("ok+gone ok ok ok+gone", false)] {
        let all = replicas(text);
        let kin = Kin { needed: 2, replicas: (1..).map(ChunkId).zip(all[1..].to_vec()).collect() };
        let barred = verdict::sealed(&all[..1], 1, &kin, false).wants_target.unwrap();
        assert_eq!(barred.contains(&all[all.len() - 1].domain), is_barred, "{text}");
    }
}
