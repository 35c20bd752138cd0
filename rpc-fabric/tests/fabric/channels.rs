//! What every channel between processes must withstand.

use std::io::{self, BufRead, BufReader};
use std::num::NonZeroU16;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use cairn_fabric::{CallError, Config, FabricNode, Sharing, Transport};
use cairn_protocol::Endpoint;
use cairn_protocol::wire::{BODY_MAX_BYTES, Fenced, Service};
use cairn_reactor::net::Listener;
use cairn_reactor::{BufList, Handle, Runtime, block_on, pinned_bytes_in_use, sleep, timeout};

use crate::media::*;
use crate::peer::*;

const SHARED: Sharing = Sharing::Groups(NonZeroU16::MIN);

/// Keeps a thread from running until the result is dropped.
async fn freeze(thread: &Handle) -> mpsc::Sender<()> {
    let ((unfreeze, unfrozen), (frozen, is_frozen)) =
        (mpsc::channel(), cairn_reactor::remote::oneshot());
    drop(thread.spawn(async move || {
        frozen.send(()).unwrap();
        unfrozen.recv().unwrap_err();
    }));
    is_frozen.await.unwrap();
    unfreeze
}

/// Starts the calling test again in a child process, which serves on `medium`. In that child it
/// does the serving, and never returns.
fn server_process(medium: Medium) -> (Child, Endpoint) {
    const SERVE: &str = "CAIRN_TEST_SERVE";
    if let Ok(name) = std::env::var(SERVE) {
        let medium = Medium::all().into_iter().find(|medium| medium.0.name() == name).unwrap();
        let (server, _runtime) = medium.server();
        println!("\nserving at {}", server.address);
        // It ends with its parent at the latest.
        io::stdin().read_line(&mut String::new()).ok();
        std::process::exit(0);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
    command.env(SERVE, medium.0.name()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.strip_prefix("serving at ")?.parse().ok());
    (child, Endpoint { address: address.expect("the child serves"), thread: 1 })
}

#[test]
fn a_peer_s_death_in_mid_transfer_fails_the_calls_and_its_successor_is_found() {
    for medium in Medium::all() {
        let (mut child, to) = server_process(medium);
        block_on(async {
            let fabric = client(CLUSTER, Config { sharing: SHARED, ..medium.config(0) });
            medium.until_in_use(&fabric, to).await;
            // More than the channel holds, so that the peer cannot finish while this thread kills it.
            let (body, count) = (noise(1, BODY_MAX_BYTES), if in_guest() { 6 } else { 16 });
            let mut calls = (0..count).map(|nth| append(&fabric, to, nth, body.clone(), TIMEOUT));
            let (first, rest) = (calls.next().unwrap(), calls.collect::<Vec<_>>());
            assert_eq!(first.await.unwrap().1, body);
            assert_eq!(fabric.transport(to), Some(medium.0));
            child.kill().unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
            let mut failed = 0;
            for call in rest {
                match call.await {
                    Ok(((), echo)) => assert!(echo == body && failed == 0),
                    Err(error) => {
                        assert_eq!(error, CallError::Unreachable);
                        failed += 1;
                    }
                }
            }
            assert!(failed > 0, "{medium:?}");

            let (successor, _runtime) = medium.server_at(to.address);
            medium.until_in_use(&fabric, to).await;
            let body = body.slice(..100_000);
            assert_eq!(append(&fabric, to, 99, body.clone(), TIMEOUT).await.unwrap().1, body);
            assert_eq!(*successor.seen.lock().unwrap(), [99]);
        });
    }
}

#[test]
fn a_sender_that_runs_out_of_credits_or_room_waits_and_loses_nothing() {
    for medium in Medium::all() {
        let (server, runtime) = medium.server();
        block_on(async {
            let (fabric, to) = (medium.connect(&server, SHARED).await, server.thread(1));
            // First the thread that holds the link stops, and then the one that it hands over to.
            for thread in runtime.handles() {
                server.seen.lock().unwrap().clear();
                let (waits, frozen) = (metric("rdma_credit_waits_total"), freeze(thread).await);
                let size = |nth| if nth % 50 == 49 { 1 << 20 } else { 100 + nth as usize * 20 };
                let bodies: Vec<_> = (0..400).map(|nth| noise(nth, size(nth))).collect();
                let call = |(nth, body)| append(&fabric, to, nth, Clone::clone(body), TIMEOUT);
                let mut calls: Vec<_> =
                    (0..).zip::<&[cairn_reactor::Buf]>(&bodies).map(call).collect();
                assert!(timeout(Duration::from_millis(300), &mut calls[0]).await.is_err());
                assert!(medium.0 != Transport::Rdma || metric("rdma_credit_waits_total") > waits);
                drop(frozen);
                for (call, body) in calls.into_iter().zip(bodies) {
                    assert_eq!(call.await.unwrap().1, body);
                }
                assert_eq!(*server.seen.lock().unwrap(), (0..400).collect::<Vec<_>>());
            }
            medium.assert_in_use(&fabric, &server);
        });
    }
}

/// Descriptors, shared mappings, and the kernel's RDMA objects and locked memory.
fn resources() -> (usize, usize, Option<([usize; 4], String)>) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let locked = status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned();
    (
        fs::read_dir("/proc/self/fd").unwrap().count(),
        fs::read_to_string("/proc/self/maps").unwrap().matches("cairn-link").count(),
        in_guest().then(|| (["qp", "cq", "mr", "pd"].map(rdma_objects), locked)),
    )
}

#[test]
fn two_hundred_reconnections_leak_nothing() {
    if !is_alone() {
        return;
    }
    for medium in Medium::all() {
        let calling = medium.config(0);
        medium.config(1);
        // A thread's buffer cache is freed when it ends, so all threads here are short-lived.
        let (before, pinned_before) = (resources(), pinned_bytes_in_use());
        let churn = || {
            let (server, _runtime) = medium.server();
            let listening = resources();
            for round in 0..200 {
                block_on(async {
                    let (fabric, to) = (client(CLUSTER, calling.clone()), server.thread(1));
                    medium.until_in_use(&fabric, to).await;
                    let body = noise(round, 20_000);
                    assert_eq!(
                        append(&fabric, to, 0, body.clone(), TIMEOUT).await.unwrap().1,
                        body
                    );
                    // This call's body is granted, or in transit, when the connection ends.
                    let _cut = append(&fabric, to, 1, body, TIMEOUT);
                    sleep(Duration::ZERO).await;
                });
            }
            let began = Instant::now();
            while resources() != listening {
                assert!(began.elapsed() < WAIT_MAX, "{:?} against {listening:?}", resources());
                thread::sleep(Duration::from_millis(20));
            }
        };
        thread::scope(|scope| scope.spawn(churn).join().unwrap());
        // A control thread frees a queue pair's buffers last.
        let began = Instant::now();
        while resources() != before || pinned_bytes_in_use() > pinned_before {
            assert!(began.elapsed() < WAIT_MAX, "{:?} against {before:?}", resources());
            thread::sleep(Duration::from_millis(20));
        }
        assert_eq!((metric("rdma_queue_pairs"), metric("links")), (0.0, 0.0));
    }
}

#[test]
fn the_links_of_a_mesh_of_groups_and_of_all_shared_are_as_many_as_the_formula_says() {
    // A process has only so many channels of shared memory.
    let node_count = if in_guest() { 3 } else { 2 };
    const THREADS: u16 = 4;
    let groups = |count| Sharing::Groups(NonZeroU16::new(count).unwrap());
    for medium in Medium::all() {
        for (sharing, links_per_peer) in [(Sharing::Mesh, THREADS), (groups(2), 2), (groups(1), 1)]
        {
            let runtime = Runtime::start(THREADS.into()).unwrap();
            let nodes: Vec<_> = (0..node_count)
                .map(|nth| Config { sharing, ..medium.config(nth % 2) })
                .map(|config| FabricNode::new(CLUSTER, runtime.handles(), config))
                .collect();
            let listeners = nodes.clone();
            let listen = async move || {
                let listen = |node: &FabricNode| {
                    let listener = Listener::bind_tcp(loopback()).unwrap();
                    let address = listener.local_addr().unwrap();
                    node.listen(listener, address);
                    address
                };
                listeners.iter().map(listen).collect::<Vec<_>>()
            };
            let addresses = runtime.handles()[0].spawn(listen).wait().unwrap();
            let call_all = |(thread, handle): (u16, &Handle)| {
                let (nodes, addresses) = (nodes.clone(), addresses.clone());
                handle.spawn(async move || {
                    let fabrics: Vec<_> = nodes.iter().map(|node| node.fabric(thread)).collect();
                    let own = Fenced { end_bytes: thread.into(), ..Default::default() };
                    for fabric in &fabrics {
                        fabric.serve(Service::Chunk, move |call| call.reply(&own, BufList::new()));
                    }
                    for fabric in &fabrics {
                        let at =
                            |&address| (0..THREADS).map(move |thread| Endpoint { address, thread });
                        for to in addresses.iter().flat_map(at).filter(|&to| !fabric.is_local(to)) {
                            medium.until_in_use(fabric, to).await;
                            let served_by = fence(fabric, to).await.unwrap().0.end_bytes;
                            assert_eq!(served_by, u32::from(to.thread));
                        }
                    }
                })
            };
            let threads: Vec<_> = (0..).zip(runtime.handles()).map(call_all).collect();
            threads.into_iter().for_each(|thread| thread.wait().unwrap());

            // As many links leave a node as end at it, and each has a queue pair at both ends.
            let ending_at_one = usize::from(THREADS * links_per_peer) * (node_count - 1);
            if medium.0 == Transport::Rdma {
                await_queue_pairs(node_count * 2 * ending_at_one);
                assert_eq!(rdma_objects("qp"), node_count * 2 * ending_at_one, "{sharing:?}");
            }
            let links =
                block_on(async { plain_client().list_links(addresses[0], TIMEOUT).await.unwrap() });
            assert_eq!(links.len(), ending_at_one, "{sharing:?}");
            assert!(links.iter().all(|link| link.transport == medium.0.name()), "{links:?}");
            for thread in 0..THREADS.into() {
                let held = links.iter().filter(|link| link.to_thread == thread).count();
                assert_eq!(held * usize::from(THREADS), links.len(), "{sharing:?}");
            }
        }
    }
}
