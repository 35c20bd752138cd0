//! Checks the goals for fail-over time. Simulated time makes them the same on every machine.

#[test]
fn one_fault_stalls_io_only_briefly_and_a_slow_server_keeps_its_segments() {
    for case in cairn_simulator::stalls::cases() {
        let outcome = case.run(0).unwrap_or_else(|violation| panic!("{case}: {violation}"));
        assert!(outcome.meets_goal(), "{case}: {outcome}; see `cairn-sim --stalls`");
    }
}
