//! The fault phase: faults that begin at random, overlap freely, and each end by themselves.

use std::{rc::Rc, time::Duration};

use cairn_fabric::PacketEffect;
use cairn_protocol::pb::{self, Mode};
use cairn_reactor::{now, sim::Host, sleep, spawn};
use futures_util::future::join_all;

use crate::{
    cluster::{Cluster, Node},
    damage,
    injection::Injection,
    master_loss,
    operator::Operator,
    plan::{CORE_NODES, millis, pick},
    stats::{Activity, Fault},
    world::new_rng,
};

/// Injects faults for the plan's fault phase, and returns once every fault has ended.
pub async fn inject(operator: Operator) {
    let (world, mut rng) = (operator.world(), new_rng());
    let (end, mut injections) = (now() + world.plan.fault_phase, Vec::new());
    while now() < end && !world.plan.faults.is_empty() {
        sleep(world.plan.fault_interval.mul_f64(2.0 * rng.f64())).await;
        world.burst.notify_all();
        sleep(Duration::from_micros(200 << rng.u8(..8)).mul_f64(rng.f64())).await;
        let fault = pick(&mut rng, &world.plan.faults);
        // From 5 ms to longer than every timeout, with each power of two equally likely.
        let span = Duration::from_millis(5 << rng.u8(..10)).mul_f64(1.0 + rng.f64());
        let mut injection = Injection { operator: operator.clone(), fault, span, rng: rng.fork() };
        injections.push(spawn(async move { injection.run().await }));
    }
    join_all(injections).await;
    for node in &operator.cluster.nodes {
        if world.plan.nodes[node.index].joins_late {
            world.count(Activity::NodeAdded);
        }
        operator.cluster.boot(node);
    }
}

impl Injection {
    /// Returns `None` if the plan leaves the fault no target.
    async fn run(&mut self) -> Option<()> {
        let cluster = &self.operator.cluster.clone();
        match self.fault {
            Fault::Crash
            | Fault::GracefulRestart
            | Fault::PowerCut
            | Fault::Blackout
            | Fault::CrashInTakeOver
            | Fault::SwappedDisks
            | Fault::GrownDisk
            | Fault::Pause => self.hit_processes(cluster).await,
            Fault::Partition | Fault::Isolation | Fault::OwnerCutOff => {
                self.partition(cluster).await
            }
            Fault::Delay | Fault::Reset | Fault::LateDuplicate | Fault::BitFlip => {
                self.hit_link(cluster).await
            }
            Fault::RoceStorm | Fault::LinkFailover | Fault::Blacklist => {
                self.hit_service(cluster).await
            }
            Fault::SlowDisk
            | Fault::Rot
            | Fault::BadSector
            | Fault::Misdirection
            | Fault::DiskErrors
            | Fault::LostDisk
            | Fault::AbsentDisk => damage::inject(self, cluster).await,
            Fault::Election
            | Fault::MasterOutage
            | Fault::StaleLeader
            | Fault::SlowQuorum
            | Fault::LateMasterCalls => self.hit_masters(cluster).await,
            Fault::MasterRestart | Fault::LostMasters | Fault::RevertedMasters => {
                master_loss::inject(self).await
            }
            Fault::Drain | Fault::DiskDrain | Fault::Maintenance | Fault::Scrub => {
                self.run_command(cluster).await
            }
        }
    }

    async fn hit_processes(&mut self, cluster: &Rc<Cluster>) -> Option<()> {
        let plan = &cluster.world.plan;
        let crashable = || cluster.nodes.iter().filter(|node| plan.may_crash(node.index));
        match self.fault {
            Fault::Crash => {
                let node = self.choose(crashable())?;
                self.restart(node).await;
            }
            Fault::GracefulRestart => {
                let node = self.choose(crashable())?;
                cluster.stop(node, plan.hand_over_limit?).await;
                sleep(self.span).await;
                cluster.boot(node);
            }
            Fault::SwappedDisks => {
                let node = self.choose(crashable().filter(|node| node.paths.len() > 1))?;
                cluster.swap_disks(node, &node.paths[0], &node.paths[1]);
            }
            Fault::GrownDisk => {
                let has_disks = |node: &&Node| !node.paths.is_empty() && !plan.overcommit;
                let node = self.choose(crashable().filter(has_disks))?;
                let disk = self.rng.choice(node.disks())?;
                disk.resize((disk.size_bytes() * self.rng.u64(11..80) / 10).min(1 << 30) & !0xfff);
                // The node notices within seconds, or at a mount that a power cut may interrupt.
                for _ in 0..self.rng.u8(..3) {
                    cluster.power_cycle(node);
                    sleep(Duration::from_micros(self.rng.u64(1000..15_000))).await;
                }
            }
            Fault::PowerCut => {
                let node = self.choose(crashable())?;
                node.host.power_cut();
                sleep(self.span).await;
                cluster.boot(node);
            }
            Fault::Blackout => {
                self.record("every node");
                crashable().for_each(|node| node.host.power_cut());
                cluster.masters.change_leader(self.span / 8, Duration::ZERO).await;
                for node in crashable() {
                    sleep(self.span.mul_f64(self.rng.f64() / 16.0)).await;
                    cluster.boot(node);
                }
            }
            // An owner that restarts at once recovers its segments within a few milliseconds.
            Fault::CrashInTakeOver => {
                let owner = self.choose(cluster.blockservers())?;
                for _ in 0..self.rng.u8(1..4) {
                    cluster.restart(owner);
                    sleep(Duration::from_micros(self.rng.u64(2000..15_000))).await;
                    cluster.power_cycle(self.rng.choice(crashable().collect::<Vec<_>>())?);
                }
            }
            _ => {
                let process = self.choose(cluster.nodes.iter())?.process()?;
                process.pause();
                sleep(self.span).await;
                process.resume();
            }
        }
        Some(())
    }

    async fn restart(&self, node: &Node) {
        node.kill();
        sleep(self.span).await;
        self.operator.cluster.boot(node);
    }

    fn hosts(&self, cluster: &Cluster) -> Vec<Host> {
        let others = cluster.gateways.iter().chain([cluster.masters.host(), &self.operator.host]);
        cluster.nodes.iter().map(|node| &node.host).chain(others).cloned().collect()
    }

    async fn partition(&mut self, cluster: &Cluster) -> Option<()> {
        let mut hosts = self.hosts(cluster);
        self.rng.shuffle(&mut hosts);
        let links: Vec<(&Host, &Host)> = match self.fault {
            // The owner keeps its clients and replicas, while another BlockServer recovers its
            // segments.
            Fault::OwnerCutOff => {
                let world = cluster.world.clone();
                self.span += world.plan.masters.blockserver_dead_after;
                spawn(async move {
                    sleep(world.plan.masters.blockserver_dead_after).await;
                    for _ in 0..3 {
                        world.burst.notify_all();
                        sleep(Duration::from_millis(80)).await;
                    }
                });
                vec![(&self.choose(cluster.blockservers())?.host, cluster.masters.host())]
            }
            Fault::Isolation => {
                let (host, others) = hosts.split_first()?;
                self.record(&host.name());
                others.iter().flat_map(|other| [(host, other), (other, host)]).collect()
            }
            _ => {
                let (senders, receivers) = hosts.split_at(self.rng.usize(1..hosts.len()));
                let all =
                    senders.iter().flat_map(|from| receivers.iter().map(move |to| (from, to)));
                let links: Vec<_> = all.filter(|_| self.rng.bool()).collect();
                let name = |(from, to): &(&Host, &Host)| format!("{}>{}", from.name(), to.name());
                self.record(&links.iter().map(name).collect::<Vec<_>>().join(" "));
                links
            }
        };
        let sim = &cluster.world.sim;
        links.iter().for_each(|(from, to)| sim.partition(from, to));
        sleep(self.span).await;
        links.iter().for_each(|(from, to)| sim.heal(from, to));
        Some(())
    }

    /// Hits the links between a BlockServer and either its clients or a ChunkServer.
    async fn hit_link(&mut self, cluster: &Cluster) -> Option<()> {
        let (world, sim) = (&cluster.world, &cluster.world.sim);
        let owner = &self.choose(cluster.blockservers())?.host;
        let store = cluster.random_store(&mut self.rng);
        let mut links: Vec<(&Host, &Host)> = match self.rng.u8(..3) {
            0 => vec![(owner, &store.host)],
            _ => cluster.gateways.iter().map(|gateway| (gateway, owner)).collect(),
        };
        if self.fault != Fault::LateDuplicate && self.rng.bool() {
            links.iter_mut().for_each(|(from, to)| std::mem::swap(from, to));
        }
        let each = |act: &dyn Fn(&Host, &Host)| links.iter().for_each(|(from, to)| act(from, to));
        match self.fault {
            Fault::Reset => each(&|from, to| sim.break_connections(from, to)),
            Fault::BitFlip => each(&|from, to| sim.flip_bit(from, to)),
            Fault::Delay => {
                let delay = millis(&mut self.rng, 2..200);
                each(&|from, to| sim.set_delay(from, to, delay));
                sleep(self.span).await;
                each(&|from, to| sim.set_delay(from, to, Duration::from_micros(100)));
            }
            // The sender retries the requests that are held back, and then both copies arrive.
            _ => {
                each(&|from, to| sim.partition(from, to));
                world.burst.notify_all();
                sleep(millis(&mut self.rng, 1..10)).await;
                let lateness = millis(&mut self.rng, 20..100) + self.span / 4;
                each(&|from, to| sim.break_connections_late(from, to, lateness));
                each(&|from, to| sim.heal(from, to));
                sleep(lateness + Duration::from_millis(1)).await;
                world.burst.notify_all();
            }
        }
        Some(())
    }

    /// Forces links to fail over to TCP, or blacklists a node so that its segments move.
    async fn hit_service(&mut self, cluster: &Cluster) -> Option<()> {
        if self.fault != Fault::Blacklist {
            cluster.world.plan.rdma.as_ref()?;
        }
        let (operator, node) = (&self.operator.clone(), self.choose(cluster.nodes.iter())?);
        match self.fault {
            Fault::Blacklist => {
                let (node, duration_s) = (node.name.clone(), self.rng.u32(1..3));
                operator.ask(pb::AddToBlacklist { node, duration_s, token: 0 }).await.ok()?;
            }
            Fault::LinkFailover => {
                for tcp in [true, false] {
                    let rule =
                        Some(pb::LinkRule { to: node.name.clone(), tcp, ..Default::default() });
                    operator.ask(pb::SetLinks { rule, token: 0 }).await.ok()?;
                    sleep(self.span).await;
                }
            }
            _ => {
                let slow = PacketEffect::Delayed(millis(&mut self.rng, 2..200));
                let effect = pick(&mut self.rng, &[PacketEffect::Lost, PacketEffect::Paused, slow]);
                let (ip, least_bytes) = (node.host.ip(), pick(&mut self.rng, &[0, 0, 4096]));
                let (inbound, outbound) =
                    pick(&mut self.rng, &[(true, true), (true, false), (false, true)]);
                let _storm = cluster.world.roce.inject(move |packet| {
                    let is_on_path =
                        (inbound && packet.to == ip) || (outbound && packet.from == ip);
                    (is_on_path && packet.bytes >= least_bytes).then_some(effect)
                });
                sleep(self.span).await;
            }
        }
        Some(())
    }

    async fn hit_masters(&mut self, cluster: &Cluster) -> Option<()> {
        let (masters, election) = (&cluster.masters, millis(&mut self.rng, 1..600));
        self.record("masters");
        match self.fault {
            Fault::Election => masters.change_leader(election, Duration::ZERO).await,
            Fault::MasterOutage => masters.change_leader(self.span * 2, Duration::ZERO).await,
            Fault::StaleLeader => {
                masters.change_leader(election, millis(&mut self.rng, 500..2500)).await;
            }
            Fault::SlowQuorum => {
                masters.stall(self.span / 2);
                sleep(self.span / 2).await;
            }
            _ => masters.disturb_calls(self.span + election).await,
        }
        Some(())
    }

    async fn run_command(&mut self, cluster: &Rc<Cluster>) -> Option<()> {
        let operator = &self.operator.clone();
        match self.fault {
            Fault::Scrub => {
                self.record("every node");
                operator.ask(pb::Scrub { generation: 0 }).await.ok().map(drop)
            }
            Fault::DiskDrain => {
                let disks = operator.status().await.nodes.into_iter().flat_map(|node| node.disks);
                let disk = self.rng.choice(disks.collect::<Vec<_>>())?.id;
                self.record(&format!("{disk:016x}"));
                operator.set_disk_mode(disk, Mode::Draining).await.ok()?;
                sleep(self.span).await;
                operator.set_disk_mode(disk, Mode::InService).await.ok()
            }
            Fault::Maintenance => {
                let node = self.rng.choice(&cluster.nodes)?;
                operator.set_mode(&node.name, Mode::Maintenance).await.ok()?;
                if cluster.world.plan.may_crash(node.index) {
                    self.record(&node.name);
                    self.restart(node).await;
                }
                operator.set_mode(&node.name, Mode::InService).await.ok()
            }
            _ => {
                let is_spare = |node: &Node| node.index >= CORE_NODES && !node.paths.is_empty();
                let only_spare = self.rng.bool() && cluster.nodes.iter().any(is_spare);
                let node =
                    self.choose(cluster.nodes.iter().filter(|it| !only_spare || is_spare(it)))?;
                operator.set_mode(&node.name, Mode::Draining).await.ok()?;
                sleep(self.span).await;
                // Without force, the masters agree only if the node's disks can then be thrown away.
                let remove = pb::RemoveNode { node: node.name.clone(), ..Default::default() };
                let spare = is_spare(node);
                if only_spare {
                    // Most faults are too short for a drain to finish.
                    sleep(Duration::from_secs(3)).await;
                }
                if spare && operator.ask(remove).await.is_ok() {
                    cluster.world.count(Activity::NodeRemoved);
                    cluster.replace_disks(node, &node.disks());
                }
                operator.set_mode(&node.name, Mode::InService).await.ok()
            }
        }
    }
}
