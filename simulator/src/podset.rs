//! `--storm`: a podset of 100 nodes under a steady load, while a PFC storm pauses all RoCE to and
//! from one rack.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use cairn_fabric::{Packet, PacketEffect, Transport};
use cairn_protocol::pb;
use cairn_reactor::{BufMut, Instant, now, sim::Sim, sleep, sleep_until, spawn};
use futures_util::future::{join_all, try_join_all};

use crate::{
    cluster::{Cluster, PORT},
    operator::{Operator, retry},
    plan::Plan,
    world::{World, new_rng},
};

const NODES: usize = 100;
/// The first nodes are the rack.
const RACK_NODES: usize = 10;
/// Each writer has a volume of one segment, and waits about `THINK_TIME` between writes.
const WRITERS: usize = 100;
const THINK_TIME: Duration = Duration::from_millis(50);
const BLOCK_BYTES: usize = 4096;
/// Throughput is measured in windows of this length.
const WINDOW: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const BUSY_GOAL: Duration = Duration::from_secs(1);
const IDLE_GOAL: Duration = Duration::from_secs(10);
const THROUGHPUT_GOAL: Duration = Duration::from_secs(3);
const RETURN_GOAL: Duration = Duration::from_secs(30);

/// A caller and a callee.
type Link = (IpAddr, IpAddr);

/// The measurements of one storm. Each time is rounded up to the poll that observed it.
pub struct Outcome {
    links: usize,
    /// The number of the rack's links, and their longest fail-over. A link is busy if the storm
    /// delayed one of its requests, and idle otherwise.
    busy: (usize, Duration),
    idle: (usize, Duration),
    /// Links that left RDMA though the storm was not on their path.
    bystanders: usize,
    lowest_percent: u32,
    throughput_back: Duration,
    links_back: Duration,
}

impl Outcome {
    pub fn meets_goals(&self) -> bool {
        let Self { busy, idle, .. } = self;
        (busy.0 > 0 && busy.1 <= BUSY_GOAL)
            && (idle.0 > 0 && idle.1 <= IDLE_GOAL)
            && self.bystanders == 0
            && self.throughput_back <= THROUGHPUT_GOAL
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { links, busy, idle, bystanders, lowest_percent, throughput_back, links_back } =
            self;
        writeln!(f, "{NODES} nodes with {links} links, and a storm on {RACK_NODES} of the nodes")?;
        for (kind, (count, longest), goal) in [("busy", busy, BUSY_GOAL), ("idle", idle, IDLE_GOAL)]
        {
            writeln!(f, "{count} {kind} links moved to TCP within {longest:.1?} (goal: {goal:?})")?;
        }
        writeln!(f, "{bystanders} other links moved (goal: 0)")?;
        writeln!(
            f,
            "throughput fell to {lowest_percent}%, and was above 90% from {throughput_back:.1?} on \
             (goal: {THROUGHPUT_GOAL:?})"
        )?;
        write!(f, "every link was on RDMA again {links_back:.1?} after the storm")
    }
}

/// Runs the storm. Fails if setup fails, or a link does not fail over or return in time.
pub fn run(seed: u64) -> Result<Outcome, String> {
    let sim = Sim::new(seed);
    let world = Rc::new(World::new(sim.control(), Plan::podset(NODES)));
    sim.block_on(async { Podset::start(&world).await?.measure_storm().await })
}

/// The running cluster and its writers.
struct Podset {
    operator: Operator,
    writes: Rc<Cell<u32>>,
    is_writing: Rc<Cell<bool>>,
}

impl Podset {
    async fn start(world: &Rc<World>) -> Result<Self, String> {
        let operator = Operator::join(&Cluster::start(world)).await;
        let is_ready = |node: &&pb::NodeStatus| node.roles.len() == 2;
        while operator.status().await.nodes.iter().filter(is_ready).count() < NODES {
            sleep(WINDOW).await;
        }
        spawn(operator.client.heartbeat());
        let podset = Self { operator, writes: Rc::default(), is_writing: Rc::new(Cell::new(true)) };
        try_join_all((0..WRITERS).map(|nth| podset.start_writer(format!("v{nth}")))).await?;
        // Beside the links that the load opens, each node has some idle ones, and the first and
        // the last have one to every other.
        let nodes = &podset.operator.cluster.nodes;
        for node in nodes {
            let stride = if [0, NODES - 1].contains(&node.index) { 1 } else { 11 };
            let peers = (1..NODES).step_by(stride).map(|nth| &nodes[(node.index + nth) % NODES]);
            node.open_links(peers.map(|peer| peer.host.address(PORT)).collect());
        }
        sleep(BUSY_GOAL).await;
        Ok(podset)
    }

    async fn start_writer(&self, name: String) -> Result<(), String> {
        let Operator { client, fabric, .. } = &self.operator;
        let attach = async {
            let volume =
                pb::CreateVolume { name: name.clone(), size_bytes: 1 << 20, ..Default::default() };
            self.operator.require(volume).await?;
            let volume = retry("open", || client.open(&name)).await?;
            retry("attach", || volume.attach(fabric)).await.map(|()| volume.queue(fabric))
        };
        let queue = attach.await.map_err(|violation| violation.to_string())?;
        let (writes, is_writing, mut rng) =
            (self.writes.clone(), self.is_writing.clone(), new_rng());
        spawn(async move {
            let block = BufMut::zeroed(BLOCK_BYTES).freeze();
            while is_writing.get() {
                let offset_bytes = (rng.usize(..256) * BLOCK_BYTES) as u64;
                queue.write(offset_bytes, block.clone()).await.expect("a storm fails no write");
                writes.update(|writes| writes + 1);
                sleep(THINK_TIME.mul_f64(0.5 + rng.f64())).await;
            }
        });
        Ok(())
    }

    /// Whether each link between nodes is on RDMA, found as `cairn link list` finds it.
    async fn list_links(&self) -> BTreeMap<Link, bool> {
        let Operator { cluster, fabric, .. } = &self.operator;
        let ips: BTreeMap<_, _> =
            cluster.nodes.iter().map(|node| (&node.name, node.host.ip())).collect();
        let ask = async |&to: &IpAddr| {
            let links =
                fabric.list_links((to, PORT).into(), IDLE_GOAL).await.expect("every node is up");
            let on_rdma =
                |link: &cairn_fabric::LinkReport| link.transport == Transport::Rdma.name();
            links.iter().map(|link| ((ips[&link.from], to), on_rdma(link))).collect::<Vec<_>>()
        };
        join_all(ips.values().map(ask)).await.into_iter().flatten().collect()
    }

    /// Counts the writes in each of the next `windows` windows.
    async fn throughput(writes: Rc<Cell<u32>>, windows: u32) -> Vec<u32> {
        let mut counts = Vec::new();
        for _ in 0..windows {
            writes.set(0);
            sleep(WINDOW).await;
            counts.push(writes.get());
        }
        counts
    }

    async fn measure_storm(&self) -> Result<Outcome, String> {
        let cluster = &self.operator.cluster;
        let usual = Self::throughput(self.writes.clone(), 4).await.iter().sum::<u32>() / 4;
        let before = self.list_links().await;
        if before.values().any(|&on_rdma| !on_rdma) {
            return Err("some links are on TCP before the storm".into());
        }
        let rack: BTreeSet<_> =
            cluster.nodes[..RACK_NODES].iter().map(|node| node.host.ip()).collect();
        let is_affected = move |(from, to): Link| rack.contains(&from) || rack.contains(&to);
        let held_up = Arc::<Mutex<BTreeMap<Link, Instant>>>::default();
        let (is_paused, first_held) = (is_affected.clone(), held_up.clone());
        let storm = cluster.world.roce.inject(move |Packet { from, to, is_request, .. }| {
            if is_request && is_paused((from, to)) {
                first_held.lock().expect("no panic").entry((from, to)).or_insert_with(now);
            }
            is_paused((from, to)).then_some(PacketEffect::Paused)
        });

        let (began, is_writing) = (now(), self.is_writing.clone());
        let measuring = Self::throughput(self.writes.clone(), 14);
        let measuring = spawn(async move {
            let counts = measuring.await;
            is_writing.set(false);
            counts
        });
        let mut moved = BTreeMap::<Link, Instant>::new();
        while began.elapsed() < IDLE_GOAL {
            let pause = if self.is_writing.get() { POLL_INTERVAL } else { WINDOW * 2 };
            sleep_until((now() + pause).min(began + IDLE_GOAL)).await;
            for (link, _) in self.list_links().await.into_iter().filter(|&(_, on_rdma)| !on_rdma) {
                moved.entry(link).or_insert_with(now);
            }
        }
        let (mut busy, mut idle) = ((0, Duration::ZERO), (0, Duration::ZERO));
        for link in before.keys().filter(|&&link| is_affected(link)) {
            let moved_at =
                *moved.get(link).ok_or(format!("{link:?} is on RDMA after {IDLE_GOAL:?}"))?;
            let (kind, since) = match held_up.lock().expect("no panic").get(link) {
                Some(&first) => (&mut busy, first),
                None => (&mut idle, began),
            };
            *kind = (kind.0 + 1, kind.1.max(moved_at - since));
        }
        let counts = measuring.await;
        let low_windows = (1..).zip(&counts).filter(|&(_, &count)| count * 10 < usual * 9).last();

        drop(storm);
        let ended = now();
        while self.list_links().await.values().any(|&on_rdma| !on_rdma) {
            if ended.elapsed() > RETURN_GOAL {
                return Err(format!("some links are on TCP {RETURN_GOAL:?} after the storm"));
            }
            sleep(WINDOW * 4).await;
        }
        let is_bystander = |&&link: &&Link| before.contains_key(&link) && !is_affected(link);
        Ok(Outcome {
            links: before.len(),
            busy,
            idle,
            bystanders: moved.keys().filter(is_bystander).count(),
            lowest_percent: counts.iter().min().map_or(0, |count| count * 100 / usual.max(1)),
            throughput_back: WINDOW * low_windows.map_or(0, |(nth, _)| nth),
            links_back: ended.elapsed(),
        })
    }
}
