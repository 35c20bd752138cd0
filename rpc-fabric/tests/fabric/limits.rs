//! The limits on the memory that a slow or greedy peer can make a node use.

use std::num::NonZeroU16;
use std::time::Duration;

use cairn_fabric::{CallError, Config, Sharing};
use cairn_protocol::wire::{Append, Check, Code, Read, Unfreeze};
use cairn_reactor::net::{Reader, Stream};
use cairn_reactor::sim::Sim;
use cairn_reactor::{BufList, BufMut, sleep, timeout};
use futures_util::future::join_all;

use crate::bad_peers::{greet, request};
use crate::peer::*;

const SOON: Duration = Duration::from_millis(100);

fn busy() -> CallError {
    CallError::Refused(Code::Busy.into())
}

#[test]
fn the_queue_to_a_frozen_peer_is_capped_and_emptied_of_dead_calls() {
    let sim = Sim::new(1);
    let (server, process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(async {
        let fabric = client(CLUSTER, Config { queued_bytes_max: 32 << 20, ..Config::unchecked() });
        let (to, body) = (server.thread(0), BufMut::zeroed(1 << 20).freeze());
        ping(&fabric, to).await.unwrap();
        process.pause();
        for _ in 0..3 {
            let calls = (0..40).map(|_| append(&fabric, to, 1, body.clone(), SOON));
            let errors: Vec<_> =
                join_all(calls).await.into_iter().map(Result::unwrap_err).collect();
            assert_eq!(errors, [[CallError::TimedOut; 32].as_slice(), &[busy(); 8]].concat());
        }
        (0..1000).for_each(|_| drop(append(&fabric, to, 2, body.clone(), TIMEOUT)));
        process.resume();
        ping(&fabric, to).await.unwrap();
        let seen = server.seen.lock().unwrap();
        assert!(seen.len() < 16 && !seen.contains(&2), "{seen:?}");
    });
}

#[test]
fn held_requests_are_capped_without_blocking_the_connection_for_good() {
    let sim = Sim::new(1);
    let config =
        Config { serving_requests_max: 10, serving_bytes_max: 3 << 20, ..Config::unchecked() };
    let (server, _process) = Server::simulated(&sim.host("server"), config);
    sim.block_on(async {
        let (fabric, other, to) = (plain_client(), plain_client(), server.thread(0));
        let mut unfreezes: Vec<_> = (0..15)
            .map(|_| fabric.call(to, &Unfreeze::default(), BufList::new(), TIMEOUT))
            .collect();
        for excess in unfreezes.split_off(10) {
            assert_eq!(excess.await.unwrap_err(), busy());
        }
        other.call(to, &Check::default(), BufList::new(), TIMEOUT).await.unwrap();
        assert!(join_all(unfreezes).await.iter().all(Result::is_ok));

        // A read is short, but counts as the reply that it asks for.
        let read = Read { blocks: 256, ..Default::default() };
        let reads = (0..5).map(|_| fabric.call(to, &read, BufList::new(), SOON * 5));
        let errors: Vec<_> = join_all(reads).await.into_iter().map(Result::unwrap_err).collect();
        assert_eq!(errors, [[CallError::TimedOut; 3].as_slice(), &[busy(); 2]].concat());
    });
}

#[test]
fn a_full_thread_does_not_get_a_shared_link_s_other_requests_refused() {
    let sim = Sim::new(1);
    let config = Config { serving_requests_max: 10, ..Config::unchecked() };
    let (server, _process) = Server::simulated(&sim.host("server"), config);
    sim.block_on(async {
        let sharing = Sharing::Groups(NonZeroU16::MIN);
        let fabric = client(CLUSTER, Config { sharing, ..Config::unchecked() });
        let hold = |_| fabric.call(server.thread(1), &Unfreeze::default(), BufList::new(), TIMEOUT);
        let mut held: Vec<_> = (0..11).map(hold).collect();
        assert_eq!(held.pop().unwrap().await.unwrap_err(), busy());
        ping(&fabric, server.thread(0)).await.unwrap();
    });
}

#[test]
fn a_peer_that_reads_no_replies_is_not_read_either_and_then_dropped() {
    let sim = Sim::new(1);
    let (server, _process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(async {
        let (reader, _) = greet(server.address, CLUSTER, 1).await;
        let mut append = BufList::from(request(2, &[0; size_of::<Append>()], 1 << 20));
        append.push(BufMut::zeroed(1 << 20).freeze());
        let mut sent = 0;
        while reader.stream().send_all(append.clone()).await.is_ok() {
            sent += 1;
            assert!(sent < 48);
        }
        ping(&plain_client(), server.thread(0)).await.unwrap();
    });
}

#[test]
fn silent_and_surplus_connections_are_turned_away() {
    let sim = Sim::new(1);
    let config = Config { connections_max: 2, handshakes_max: 8, ..Config::unchecked() };
    let (server, _process) = Server::simulated(&sim.host("server"), config);
    sim.block_on(async {
        let mut silent = Vec::new();
        for _ in 0..50 {
            silent.push(Reader::new(&Stream::connect_tcp(server.address).await.unwrap()));
        }
        let to = server.thread(0);
        ping(&plain_client(), to).await.unwrap();
        assert!(timeout(SOON, silent[0].at_end()).await.is_ok());
        assert!(timeout(SOON, silent[49].at_end()).await.is_err());
        assert!(timeout(SOON * 60, silent[49].at_end()).await.is_ok());

        let (second, third) = (greet(server.address, CLUSTER, 1).await, plain_client());
        assert_eq!(ping(&third, to).await.unwrap_err(), CallError::Unreachable);
        drop(second);
        sleep(SOON).await;
        ping(&third, to).await.unwrap();
    });
}
