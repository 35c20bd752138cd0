//! Link fail-over and return: on simulated RoCE in simulated time, and on shared memory.
//!
//! Each test has a process to itself, since the others require that no link has fallen back.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use cairn_fabric::{
    Config, Fabric, FabricNode, LinkReport, Packet, PacketEffect, Rdma, RdmaConfig, Sharing,
    SimRoce, Transport,
};
use cairn_protocol::{Endpoint, pb};
use cairn_reactor::sim::{Process, Sim};
use cairn_reactor::{Handle, JoinHandle, block_on, now, sleep, spawn};

use crate::media::*;
use crate::peer::*;

const MS: Duration = Duration::from_millis(1);

fn ip(port: u8, side: u8) -> IpAddr {
    [192, 0, port, 1 + side].into()
}

/// A caller with a link to each of a server's two threads.
struct Rig {
    roce: SimRoce,
    server: Server,
    process: Process,
    node: FabricNode,
    fabric: Fabric,
}

fn on_roce(ports: u8, test: impl AsyncFnOnce(&Rig)) {
    if !is_alone() {
        return;
    }
    let (sim, roce) = (Sim::new(1), SimRoce::default());
    let config = |side| {
        let second_address = (ports > 1).then(|| ip(1, side));
        let rdma = Rdma::simulated(
            &RdmaConfig { second_address, ..RdmaConfig::new(ip(0, side), 1) },
            &roce,
        );
        Config {
            name: format!("side-{side}"),
            rdma,
            guard: simulated_guard(),
            sharing: Sharing::Mesh,
            ..Config::unchecked()
        }
    };
    let (server, process) = Server::simulated(&sim.host("server"), config(1));
    sim.block_on(async {
        let node = FabricNode::new(CLUSTER, &[Handle::current()], config(0));
        let rig = Rig { roce: roce.clone(), server, process, fabric: node.fabric(0), node };
        for thread in 0..2 {
            Medium(Transport::Rdma).until_in_use(&rig.fabric, rig.server.thread(thread)).await;
        }
        test(&rig).await;
    });
}

/// Numbered calls of many sizes, some of them always in flight.
struct Load {
    stop: Rc<Cell<bool>>,
    longest: Rc<Cell<Duration>>,
    task: JoinHandle<u32>,
}

impl Load {
    fn start(fabric: &Fabric, to: Endpoint, sizes: &'static [usize]) -> Self {
        let (stop, longest) = (Rc::<Cell<bool>>::default(), Rc::<Cell<Duration>>::default());
        let (fabric, is_stopped, record) = (fabric.clone(), stop.clone(), longest.clone());
        let bodies: Vec<_> = sizes.iter().map(|&bytes| noise(1, bytes)).collect();
        let task = spawn(async move {
            let (mut calls, mut made) = (VecDeque::new(), 0);
            while !(is_stopped.get() && calls.is_empty()) {
                while calls.len() < 6 && !is_stopped.get() {
                    let body = &bodies[made as usize % bodies.len()];
                    calls.push_back((append(&fabric, to, made, body.clone(), TIMEOUT), body));
                    made += 1;
                }
                let (mut call, body) = calls.pop_front().unwrap();
                assert!((&mut call).await.unwrap().1 == *body);
                record.set(record.get().max(call.timing().total()));
                sleep(MS * u32::from(made % 2 == 0) * 4).await;
            }
            made
        });
        Self { stop, longest, task }
    }

    /// Requires that each call arrived once and in order, and returns the longest call's time.
    async fn finish(self, server: &Server) -> Duration {
        self.stop.set(true);
        let made = self.task.await;
        assert!(std::mem::take(&mut *server.seen.lock().unwrap()).into_iter().eq(0..made));
        self.longest.get()
    }
}

impl Rig {
    fn load(&self) -> Load {
        Load::start(&self.fabric, self.server.thread(0), &[0, 100, 9000])
    }

    /// Waits until the link to `thread` is on `transport`, and returns how long that took.
    async fn until_on(&self, thread: u16, transport: Transport) -> Duration {
        let began = now();
        while self.fabric.transport(self.server.thread(thread)) != Some(transport) {
            assert!(began.elapsed() < WAIT_MAX, "link {thread} is not on {transport}");
            sleep(MS).await;
        }
        began.elapsed()
    }

    async fn links(&self) -> Vec<LinkReport> {
        let mut links = client(CLUSTER, Config::new(simulated_guard()))
            .list_links(self.server.address, TIMEOUT)
            .await
            .unwrap();
        links.sort_by_key(|link| link.to_thread);
        links
    }

    async fn paths(&self) -> BTreeSet<String> {
        self.links().await.into_iter().map(|link| link.path).collect()
    }
}

#[test]
fn a_busy_link_leaves_any_kind_of_storm_at_once_and_an_idle_one_in_time() {
    on_roce(1, async |rig| {
        let slow = PacketEffect::Delayed(MS * 60);
        for (effect, least_bytes) in [
            (PacketEffect::Lost, 0),
            (PacketEffect::Paused, 0),
            (PacketEffect::Paused, 4096),
            (slow, 0),
        ] {
            let load = rig.load();
            let storm =
                rig.roce.inject(move |packet| (packet.bytes >= least_bytes).then_some(effect));
            assert!(rig.until_on(0, Transport::Tcp).await < MS * 1000, "{effect:?}");
            assert!(load.finish(&rig.server).await < MS * 500, "{effect:?}");
            assert!(rig.until_on(1, Transport::Tcp).await < MS * 9000, "{effect:?}");
            for _ in 0..200 {
                sleep(MS * 100).await;
                assert_eq!(rig.fabric.transport(rig.server.thread(0)), Some(Transport::Tcp));
            }
            assert!(rig.links().await.iter().all(|link| link.reason.contains("RoCE")));
            drop(storm);
            rig.until_on(0, Transport::Rdma).await;
            rig.until_on(1, Transport::Rdma).await;
            sleep(MS * 30_000).await;
        }
    });
}

#[test]
fn a_frozen_peer_a_short_pause_and_a_storm_elsewhere_move_nothing() {
    on_roce(1, async |rig| {
        let load = rig.load();
        let _elsewhere =
            rig.roce.inject(|packet| (packet.to == ip(9, 0)).then_some(PacketEffect::Lost));
        for _ in 0..5 {
            rig.process.pause();
            sleep(MS * 1500).await;
            rig.process.resume();
            sleep(MS * 100).await;
            let pause = rig.roce.inject(|_| Some(PacketEffect::Paused));
            sleep(MS * 120).await;
            drop(pause);
            sleep(MS * 100).await;
        }
        load.finish(&rig.server).await;
        Medium(Transport::Rdma).assert_in_use(&rig.fabric, &rig.server);
    });
}

#[test]
fn late_calls_move_a_link_whose_probes_are_answered_and_it_stays_away() {
    on_roce(1, async |rig| {
        let load = rig.load();
        let _delay = rig.roce.inject(|_| Some(PacketEffect::Delayed(MS * 15)));
        assert!(rig.until_on(0, Transport::Tcp).await < MS * 1000);
        assert!(rig.links().await[0].reason.contains("`rdma.latency_max`"));
        assert!(rig.node.reports().take_activity(0)[&rig.server.address.to_string()] > 0);
        sleep(MS * 5000).await;
        assert!(rig.links().await[0].reason.contains("more slowly than TCP"));
        load.finish(&rig.server).await;
    });
}

#[test]
fn a_link_that_moves_40_mb_a_second_leaves_a_late_path_too() {
    on_roce(1, async |rig| {
        let load = Load::start(&rig.fabric, rig.server.thread(0), &[128 << 10]);
        let _delay = rig.roce.inject(|_| Some(PacketEffect::Delayed(MS * 15)));
        assert!(rig.until_on(0, Transport::Tcp).await < MS * 1000);
        load.finish(&rig.server).await;
    });
}

#[test]
fn a_link_that_may_be_queueing_behind_its_own_data_stays() {
    on_roce(1, async |rig| {
        let load = Load::start(&rig.fabric, rig.server.thread(0), &[1 << 20]);
        let _queue = rig.roce.inject(|_| Some(PacketEffect::Delayed(MS * 15)));
        sleep(MS * 3000).await;
        assert!(load.finish(&rig.server).await > MS * 20);
        Medium(Transport::Rdma).assert_in_use(&rig.fabric, &rig.server);
    });
}

#[test]
fn a_link_on_a_congested_path_draws_another() {
    on_roce(1, async |rig| {
        let (load, old) = (rig.load(), rig.roce.last_flow());
        sleep(MS * 100).await;
        let _jam = rig
            .roce
            .inject(move |packet| (packet.flow <= old).then_some(PacketEffect::Delayed(MS * 3)));
        sleep(MS * 1000).await;
        load.finish(&rig.server).await;
        let load = rig.load();
        sleep(MS * 1000).await;
        assert!(load.finish(&rig.server).await < MS);
        assert_eq!(
            (rig.until_on(0, Transport::Rdma).await, metric("switches_total")),
            (Duration::ZERO, 1.0)
        );
    });
}

#[test]
fn a_link_that_flaps_is_held_down_for_longer_each_time() {
    on_roce(1, async |rig| {
        let (load, mut hold_downs) =
            (Load::start(&rig.fabric, rig.server.thread(0), &[0]), Vec::new());
        for _ in 0..4 {
            let storm = rig.roce.inject(|_| Some(PacketEffect::Paused));
            rig.until_on(0, Transport::Tcp).await;
            drop(storm);
            hold_downs.push(rig.until_on(0, Transport::Rdma).await.as_secs());
        }
        load.finish(&rig.server).await;
        assert!(matches!(hold_downs[..], [1, 2..=3, 4..=6, 8..=12]), "{hold_downs:?}");
    });
}

#[test]
fn links_spread_over_two_ports_use_the_other_when_one_fails_and_go_back() {
    on_roce(2, async |rig| {
        let path = |port| format!("{} > {}", ip(port, 0), ip(port, 1));
        assert_eq!(rig.paths().await, [path(0), path(1)].into());
        for port in 0..2 {
            let is_cut = move |Packet { from, to, .. }| [from, to].contains(&ip(port, 1));
            let cut = rig.roce.inject(move |packet| is_cut(packet).then_some(PacketEffect::Lost));
            sleep(MS * 9000).await;
            assert_eq!(rig.paths().await, [path(1 - port)].into());
            drop(cut);
            sleep(MS * 310_000).await;
            assert_eq!(rig.paths().await, [path(0), path(1)].into());
        }

        let load = rig.load();
        let disable = async |port, reason: Option<&str>| {
            rig.node.policy().set_port_disabled(port, reason.map(Into::into));
            sleep(MS * 500).await;
        };
        disable(0, Some("a storm")).await;
        assert!(rig.paths().await.iter().all(|path| path.starts_with(&ip(1, 0).to_string())));
        disable(1, Some("a storm")).await;
        assert!(rig.links().await.iter().all(|link| link.reason == "a storm"));
        disable(0, None).await;
        assert!(rig.paths().await.iter().all(|path| path.starts_with(&ip(0, 0).to_string())));
        assert!(load.finish(&rig.server).await < MS * 10);
        disable(1, None).await;
        sleep(MS * 310_000).await;
        assert_eq!(rig.paths().await, [path(0), path(1)].into());
    });
}

#[test]
fn a_thread_probes_once_an_interval_while_it_is_busy_and_rarely_while_it_is_idle() {
    on_roce(1, async |rig| {
        let probes_in = async |time| {
            let before = metric("probes_total");
            sleep(time).await;
            metric("probes_total") - before
        };
        sleep(MS * 100).await;
        assert_eq!(probes_in(MS * 60_000).await, 2.0 * 7.0);
        let _loads = [0, 1].map(|thread| Load::start(&rig.fabric, rig.server.thread(thread), &[0]));
        assert!((98.0..=102.0).contains(&probes_in(MS * 1000).await));
    });
}

#[test]
fn the_operator_moves_a_busy_link_off_shared_memory_and_back_with_each_call_arriving_once() {
    if !is_alone() {
        return;
    }
    let medium = Medium(Transport::SharedMemory);
    let (server, _runtime) = medium.server();
    block_on(async {
        let (fabric, to) = (medium.connect(&server, Sharing::Mesh).await, server.thread(0));
        // Some frames are longer than the ring, and so are cut in the middle.
        let load = Load::start(&fabric, to, &[0, 100, 3 << 20, 70_000, 5, 900_000]);
        let places = [(true, Transport::Tcp), (false, medium.0)].into_iter().cycle();
        for (generation, (tcp, transport)) in (1..=24).zip(places) {
            let rules = vec![pb::LinkRule { from: "side-0".into(), to: String::new(), tcp }];
            server.node.policy().set_rules(pb::LinkRules { generation, rules });
            let (began, seen) = (now(), || server.seen.lock().unwrap().len());
            let goal = seen() + 3;
            while fabric.transport(to) != Some(transport) || seen() < goal {
                assert!(began.elapsed() < WAIT_MAX, "the link is not on {transport}");
                sleep(MS).await;
            }
        }
        load.finish(&server).await;
        assert_eq!(metric("link_failures_total"), 0.0);
    });
}
