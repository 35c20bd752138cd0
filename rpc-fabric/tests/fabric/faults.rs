//! Peers that die, freeze or are cut off.

use std::time::Duration;

use cairn_fabric::{CallError, Config};
use cairn_protocol::wire::{Check, Unfreeze};
use cairn_reactor::sim::Sim;
use cairn_reactor::{Buf, BufList, block_on, now, sleep};

use crate::peer::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_death_fails_calls_at_once_and_a_restart_is_found() {
    let sim = Sim::new(1);
    let host = sim.host("server");
    let (server, process) = Server::simulated(&host, Config::unchecked());
    let to = server.thread(1);
    let fabric = sim.block_on(async {
        let fabric = plain_client();
        let held = fabric.call(to, &Unfreeze::default(), BufList::new(), TIMEOUT);
        ping(&fabric, to).await.unwrap();
        process.kill();
        let killed_at = now();
        assert_eq!(held.await.unwrap_err(), CallError::Unreachable);
        assert!(killed_at.elapsed() < Duration::from_millis(10));
        for _ in 0..50 {
            assert_eq!(ping(&fabric, to).await.unwrap_err(), CallError::Unreachable);
        }
        assert!((SECOND * 9 / 10..SECOND * 11 / 10).contains(&killed_at.elapsed()));
        sleep(SECOND * 100).await;
        fabric
    });
    Server::simulated(&host, Config::unchecked());
    sim.block_on(async { ping(&fabric, to).await.unwrap() });
}

#[test]
fn a_real_peer_s_death_fails_its_calls() {
    let (server, runtime) = Server::real();
    block_on(async {
        let (fabric, to) = (plain_client(), server.thread(1));
        let held = fabric.call(to, &Unfreeze::default(), BufList::new(), TIMEOUT);
        ping(&fabric, to).await.unwrap();
        drop(runtime);
        assert_eq!(held.await.unwrap_err(), CallError::Unreachable);
    });
}

#[test]
fn each_call_times_out_at_its_own_deadline() {
    let sim = Sim::new(1);
    let (server, _process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(async {
        let (fabric, start) = (plain_client(), now());
        let call = |ms| {
            let limit = Duration::from_millis(ms);
            (limit, fabric.call(server.thread(0), &Unfreeze::default(), BufList::new(), limit))
        };
        for (limit, call) in [900, 51, 50, 7].map(call).into_iter().rev() {
            assert_eq!(call.await.unwrap_err(), CallError::TimedOut);
            assert!((limit..limit + Duration::from_millis(5)).contains(&start.elapsed()));
        }
    });
}

#[test]
fn a_silent_link_is_torn_down_but_not_one_whose_handler_is_slow() {
    let sim = Sim::new(1);
    let (server, process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(async {
        let (fabric, to) = (plain_client(), server.thread(0));
        let unfreeze = |timeout| fabric.call(to, &Unfreeze::default(), BufList::new(), timeout);
        let slow = unfreeze(TIMEOUT);
        for _ in 0..10 {
            assert_eq!(unfreeze(SECOND).await.unwrap_err(), CallError::TimedOut);
        }
        fabric.call(to, &Check::default(), BufList::new(), TIMEOUT).await.unwrap();
        slow.await.unwrap();

        process.pause();
        let (start, lost) = (now(), unfreeze(TIMEOUT));
        assert_eq!(unfreeze(SECOND).await.unwrap_err(), CallError::TimedOut);
        assert_eq!(lost.await.unwrap_err(), CallError::Unreachable);
        assert!(start.elapsed() < SECOND * 5);
        assert_eq!(ping(&fabric, to).await.unwrap_err(), CallError::Unreachable);
        assert!(start.elapsed() < SECOND * 7);
    });
}

#[test]
fn a_peer_whose_packets_vanish_is_found_cut_off_whatever_the_connect_timeout() {
    for connect_timeout in [SECOND / 10, SECOND * 2, SECOND * 10] {
        let sim = Sim::new(1);
        let host = sim.host("server");
        let (server, _process) = Server::simulated(&host, Config::unchecked());
        sim.block_on(async {
            let fabric = client(CLUSTER, Config { connect_timeout, ..Config::unchecked() });
            let (to, start) = (server.thread(0), now());
            host.power_cut();
            while !fabric.is_cut_off(to) {
                assert!(start.elapsed() < connect_timeout * 2 + SECOND * 4, "{connect_timeout:?}");
                ping(&fabric, to).await.unwrap_err();
            }
            assert!(start.elapsed() >= SECOND.max(connect_timeout / 2));
            sleep(connect_timeout * 2 + SECOND * 4).await;
            assert!(!fabric.is_cut_off(to));
        });
    }
}

#[test]
fn a_frozen_peer_is_silent_and_only_a_partition_cuts_it_off() {
    let sim = Sim::new(1);
    let (host, own) = (sim.host("server"), sim.host("supervisor"));
    let (server, process) = Server::simulated(&host, Config::unchecked());
    sim.block_on(async {
        let (fabric, to) = (plain_client(), server.thread(0));
        let held = fabric.call(to, &Unfreeze::default(), BufList::new(), TIMEOUT);
        sleep(SECOND * 2).await;
        assert_eq!(fabric.silence(to), Duration::ZERO);

        process.pause();
        sleep(SECOND * 2).await;
        assert!((SECOND * 18 / 10..=SECOND * 2).contains(&fabric.silence(to)));
        assert!(!fabric.is_cut_off(to));
        process.resume();
        ping(&fabric, to).await.unwrap();
        assert_eq!(fabric.silence(to), Duration::ZERO);

        sim.partition(&own, &host);
        let start = now();
        assert_eq!(held.await.unwrap_err(), CallError::Unreachable);
        assert!((SECOND..SECOND * 17 / 10).contains(&start.elapsed()) && fabric.is_cut_off(to));
        // Calls no longer wait for a whole attempt to connect, and the healing is noticed promptly.
        let start = now();
        assert_eq!(ping(&fabric, to).await.unwrap_err(), CallError::Unreachable);
        sim.heal(&own, &host);
        ping(&fabric, to).await.unwrap();
        assert!(start.elapsed() < SECOND / 2 && !fabric.is_cut_off(to));
    });
}

#[test]
fn one_call_is_enough_to_find_that_a_peer_keeps_refusing() {
    let sim = Sim::new(1);
    let (host, own) = (sim.host("server"), sim.host("supervisor"));
    let (server, _process) = Server::simulated(&host, Config::unchecked());
    sim.block_on(async {
        let (fabric, to) = (plain_client(), server.thread(0));
        sim.reject(&own, &host);
        assert_eq!(ping(&fabric, to).await.unwrap_err(), CallError::Unreachable);
        sleep(SECOND * 8 / 10).await;
        assert!(!fabric.is_cut_off(to));
        sleep(SECOND * 4 / 10).await;
        assert!(fabric.is_cut_off(to));
    });
}

#[test]
fn a_flipped_bit_never_reaches_a_handler() {
    for seed in 0..50 {
        let sim = Sim::new(seed);
        let host = sim.host("server");
        let (server, _process) = Server::simulated(&host, Config::unchecked());
        sim.block_on(async {
            let (fabric, to) = (plain_client(), server.thread(0));
            ping(&fabric, to).await.unwrap();
            sim.flip_bit(&sim.host("supervisor"), &host);
            assert!(append(&fabric, to, 1, Buf::default(), SECOND).await.is_err());
            sleep(SECOND * 4).await;
            ping(&fabric, to).await.unwrap();
            assert_eq!(*server.seen.lock().unwrap(), [0, 0]);
        });
    }
}
