//! A seed replays exactly. As a unit test, this would compile the whole simulator a second time.

use std::collections::BTreeSet;

#[test]
fn a_seed_replays_exactly_on_any_thread_and_after_any_other() {
    let outcome = |seed| {
        let report = cairn_simulator::run(seed, None);
        (report.digest, report.elapsed, report.violation, report.stats)
    };
    let first: Vec<_> = (0..8).map(outcome).collect();
    let replay = std::thread::spawn(move || (0..8).rev().map(outcome).collect::<Vec<_>>());
    assert!(replay.join().unwrap().iter().rev().eq(&first));
    assert_eq!(first.iter().map(|outcome| outcome.0).collect::<BTreeSet<_>>().len(), 8);
}
