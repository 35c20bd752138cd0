//! The behaviour of calls, which is the same on every channel.

use std::sync::Arc;
use std::time::Duration;

use cairn_fabric::{CallError, Config, Fabric, SharedBody, Transport};
use cairn_protocol::unit::TRAILER_BYTES;
use cairn_protocol::wire::{Append, BODY_MAX_BYTES, Check, Code, Fence, Refusal, Scan, Unfreeze};
use cairn_protocol::{BLOCK_BYTES, Endpoint, Epoch, Level, Levels};
use cairn_reactor::sim::Sim;
use cairn_reactor::{Buf, BufList, BufMut, block_on};
use cairn_security::Protection;

use crate::media::{Medium, metric, simulated_guard};
use crate::peer::*;

#[test]
fn pipelined_calls_arrive_in_order_and_intact() {
    let mut noise = BufMut::new(BODY_MAX_BYTES);
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let noise = noise.freeze();
    on_every_channel(async |server, fabric, to| {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut calls = Vec::new();
        for number in 0..500 {
            let piece = |_| {
                let (at, len) = (rng.usize(..1 << 20), 1 << rng.u32(..17));
                noise.slice(at..at + rng.usize(..len))
            };
            let body = match number % 200 {
                99 => noise.clone().into(),
                _ => (0..number % 4).map(piece).collect::<BufList>(),
            };
            calls.push((append(fabric, to, number, body.clone(), TIMEOUT), body));
        }
        // The last is polled first: the order is that of calling.
        for (call, body) in calls.into_iter().rev() {
            assert!(*call.await.unwrap().1 == *body.into_contiguous());
        }
        assert_eq!(*server.seen.lock().unwrap(), (0..500).collect::<Vec<_>>());
    });
}

#[test]
fn replies_and_refusals_reach_their_callers() {
    on_every_channel(async |_, fabric, to| {
        let fence = |epoch| Fence { epoch, ..Default::default() };
        let held = fabric.call(to, &Unfreeze::default(), BufList::new(), TIMEOUT);
        let (fenced, _) =
            fabric.call(to, &fence(Epoch::NONE), BufList::new(), TIMEOUT).await.unwrap();
        assert_eq!(fenced.end_bytes, u32::from(to.thread));
        let stale = fabric.call(to, &fence(Epoch(4)), BufList::new(), TIMEOUT).await;
        assert_eq!(stale.unwrap_err(), CallError::Refused(Refusal::stale(Epoch(5))));
        let dropped = fabric.call(to, &Scan::default(), BufList::new(), TIMEOUT).await;
        assert_eq!(dropped.unwrap_err(), CallError::Refused(Code::Busy.into()));
        let oversized = append(fabric, to, 0, BufMut::zeroed(BODY_MAX_BYTES + 1), TIMEOUT).await;
        assert_eq!(oversized.unwrap_err(), CallError::Refused(Code::Invalid.into()));
        fabric.call(to, &Check::default(), BufList::new(), TIMEOUT).await.unwrap();
        held.await.unwrap();
    });
}

#[test]
fn a_late_reply_is_not_taken_for_that_of_the_next_call() {
    on_every_channel(async |_, fabric, to| {
        ping(fabric, to).await.unwrap();
        let late = fabric.call(to, &Unfreeze::default(), BufList::new(), Duration::from_millis(5));
        assert_eq!(late.await.unwrap_err(), CallError::TimedOut);
        // This takes the slot of the first, whose reply then arrives before its own.
        fabric.call(to, &Check::default(), BufList::new(), TIMEOUT).await.unwrap();
    });
}

#[test]
fn a_thread_that_does_not_exist_is_unreachable() {
    on_every_channel(async |server, fabric, _| {
        let error = ping(fabric, server.thread(2)).await.unwrap_err();
        // A shared link exists all the same, and its far end refuses the call.
        let is_shared = fabric.transport(server.thread(2)).is_some();
        let refused = CallError::Refused(Code::Unsupported.into());
        let expected = if is_shared { refused } else { CallError::Unreachable };
        assert_eq!(error, expected);
    });
}

async fn echo_split_appends(fabric: &Fabric, to: Endpoint) {
    let mut rng = fastrand::Rng::with_seed(3);
    for runs in [&[1][..], &[4, 70, 1], &[2; 31], &[1; 40], &[512]] {
        let mut noise = |bytes| {
            let mut buf = BufMut::new(bytes);
            rng.fill(&mut buf);
            buf.freeze()
        };
        let runs: BufList = runs.iter().map(|blocks| noise(blocks * BLOCK_BYTES)).collect();
        let trailers = noise(runs.len() / BLOCK_BYTES * TRAILER_BYTES);
        let blocks = runs.iter().flat_map(|run| run.chunks(BLOCK_BYTES));
        let units = blocks.zip(trailers.chunks(TRAILER_BYTES));
        let mut expected = units.flat_map(<[_; 2]>::from).collect::<Vec<_>>().concat();
        expected.resize(expected.len().next_multiple_of(4096), 0);
        let body = SharedBody::split_append(runs, trailers, expected.len().try_into().unwrap());
        let ((), echo) = fabric.call_shared(to, &Append::default(), &body, TIMEOUT).await.unwrap();
        assert!(*echo == *expected);
    }
}

#[test]
fn a_split_append_arrives_laid_out_in_units() {
    on_every_channel(async |_, fabric, to| echo_split_appends(fabric, to).await);
}

#[test]
fn protected_links_of_each_version_carry_bodies_of_every_size_and_layout() {
    let first = Levels { min: Level::FIRST, max: Level::FIRST };
    for medium in Medium::all().into_iter().filter(|it| it.0 != Transport::SharedMemory) {
        for (protection, levels) in [
            (Protection::Encrypted, Levels::SUPPORTED),
            (Protection::Authenticated, Levels::SUPPORTED),
            (Protection::Encrypted, first),
        ] {
            let config =
                |side| Config { guard: simulated_guard(), protection, ..medium.config(side) };
            let (server, _runtime) = Server::real_at(loopback(), Config { levels, ..config(1) });
            block_on(async {
                let (fabric, to) = (client(CLUSTER, config(0)), server.thread(1));
                medium.until_in_use(&fabric, to).await;
                let before = metric("sealed_bytes_total");
                let bodies = [0, 1, 4096, 8192, 8193, BODY_MAX_BYTES].map(|bytes| noise(1, bytes));
                let calls = bodies.clone().map(|body| append(&fabric, to, 0, body, TIMEOUT));
                for (call, body) in calls.into_iter().zip(bodies) {
                    assert_eq!(call.await.unwrap().1, body);
                }
                echo_split_appends(&fabric, to).await;
                assert!(metric("sealed_bytes_total") - before > (2 * BODY_MAX_BYTES) as f64);
                assert_eq!(fabric.transport(to), Some(medium.0));
                assert_eq!(metric("fallbacks_total"), 0.0);
            });
        }
    }
}

#[test]
fn a_local_call_neither_copies_its_body_nor_reenters() {
    within_a_process(async |server, fabric| {
        for thread in [0, 0, 1] {
            server.seen.lock().unwrap().clear();
            let body = Buf::copy_from(&[1; 8192]);
            let call = append(fabric, server.thread(thread), 0, body.clone(), TIMEOUT);
            assert!(server.seen.lock().unwrap().is_empty());
            assert_eq!(call.await.unwrap().1.as_ptr(), body.as_ptr());
        }
    });
}

#[test]
fn a_killed_process_drops_its_handlers() {
    let sim = Sim::new(1);
    let (server, process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(async {
        let fabric = plain_client();
        let _held = fabric.call(server.thread(0), &Unfreeze::default(), BufList::new(), TIMEOUT);
        ping(&fabric, server.thread(0)).await.unwrap();
    });
    process.kill();
    assert_eq!(Arc::strong_count(&server.seen), 1);
}
