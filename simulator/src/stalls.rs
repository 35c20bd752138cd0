//! `--stalls`: measures the longest I/O during one fault, with the default settings and in
//! simulated time.

use std::{cell::Cell, fmt, rc::Rc, time::Duration};

use cairn_client::{Place, Queue};
use cairn_protocol::pb;
use cairn_reactor::{
    BufMut, now,
    sim::{Host, Process, Sim},
    sleep, timeout,
};
use futures_util::future::join_all;

use crate::{
    cluster::{Cluster, Node},
    operator::{Operator, retry},
    plan::{HAND_OVER_LIMIT, Plan, millis},
    world::{Violation, World, new_rng},
};

const VOLUME: &str = "v";
const BLOCK_BYTES: usize = 4096;
/// The volume has one stripe in each of four segments, and an I/O task for each stripe.
const STRIPE_BYTES: u64 = 2 << 20;
const STRIPES: u64 = 4;
/// The number of blocks that are used in each stripe.
const BLOCKS: u64 = 16;
const THINK_TIME: Duration = Duration::from_millis(40);
/// A network delay, so that pauses catch requests in flight. A probe in flight when a pause begins
/// seems to have waited that much longer, and one packet in 64 takes up to ten times this.
const PAUSE_DELAY: Duration = Duration::from_millis(6);
/// Twice the longest goal, so that a second stall would show.
const FAULT_SPAN: Duration = Duration::from_secs(6);

const STOP_GOAL: Duration = Duration::from_millis(100);
const KILL_GOAL: Duration = Duration::from_millis(300);
const RESTART_DELAY: Duration = Duration::from_millis(100);
const FREEZE_GOAL: Duration = Duration::from_secs(1);
const PARTITION_GOAL: Duration = Duration::from_secs(3);

/// Which hosts run which roles.
#[derive(Clone, Copy, Debug)]
enum Topology {
    /// The numbers of BlockServers and of ChunkServers, each on a host of its own.
    Apart(usize, usize),
    /// Three nodes with both roles.
    Converged,
    /// The same, with the gateway on the first.
    ConvergedWithGateway,
}

/// The processes that a fault applies to.
#[derive(Clone, Copy, Debug)]
enum Party {
    Gateway,
    /// The owner of the first segment.
    Owner,
    /// A ChunkServer on another host than the owner's.
    ChunkServer,
    AllChunkServers,
    Masters,
}

/// The one fault of a case.
#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The party gets SIGTERM.
    Stop(Party),
    Kill(Party),
    Freeze(Party),
    /// A ChunkServer is killed, and starts again before the masters count it as silent.
    QuickRestart,
    /// The party is descheduled repeatedly, for this many milliseconds each time.
    Pause(Party, u64),
    /// The whole cluster is descheduled, as on a machine that is short of memory.
    PauseAll(u64),
    /// Packets take about this many milliseconds in each direction.
    Delay(Party, Party, u64),
    Drop(Party, Party),
    /// Only what the first sends to the second is lost.
    DropOneWay(Party, Party),
    Reject(Party, Party),
}

/// A cluster, a load and a fault.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    topology: Topology,
    writes: bool,
    fault: Fault,
}

/// The measurements of one case.
pub struct Outcome {
    longest: Duration,
    failovers: u64,
    /// The limit on `longest`, if there is one.
    goal: Option<Duration>,
    may_fail_over: bool,
}

impl Outcome {
    pub fn meets_goal(&self) -> bool {
        self.goal.is_none_or(|goal| self.longest < goal)
            && (self.may_fail_over || self.failovers == 0)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:4} ms, {} segments moved", self.longest.as_millis(), self.failovers)?;
        match self.goal {
            Some(goal) if self.may_fail_over => write!(f, " (goal: under {goal:?})"),
            Some(goal) => write!(f, " (goal: under {goal:?}, and none fails over)"),
            None => write!(f, " (goal: none moves)"),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topology, writes, fault } = self;
        f.pad(&format!("{topology:?} {} {fault:?}", if *writes { "writes" } else { "reads" }))
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    use {Fault::*, Party::*, Topology::*};
    let mut cases = Vec::new();
    let mut add = |topology, writes, faults: &[Fault]| {
        cases.extend(faults.iter().map(|&fault| Case { topology, writes, fault }));
    };
    let cuts = |a, b| [Drop(a, b), DropOneWay(b, a), Reject(a, b)];
    for topology in [Apart(2, 4), Converged] {
        add(topology, true, &[Kill(Owner), Freeze(Owner), Pause(Owner, 600)]);
        add(topology, true, &[Stop(Owner), Stop(ChunkServer)]);
        add(topology, false, &[Stop(Owner), Kill(Owner), Freeze(Owner)]);
        add(topology, true, &cuts(Gateway, Owner));
        add(topology, true, &cuts(Owner, ChunkServer));
        add(topology, true, &[Drop(Owner, Masters), Drop(ChunkServer, Masters)]);
    }
    add(Apart(2, 4), true, &[Drop(Gateway, Masters), Drop(Gateway, ChunkServer)]);
    add(Apart(2, 4), true, &[Pause(Gateway, 2000), Pause(Masters, 2000), PauseAll(2000)]);
    add(Apart(2, 3), true, &[Delay(Gateway, Owner, 300), Pause(ChunkServer, 1500)]);
    for topology in [Apart(2, 3), Converged] {
        add(topology, true, &[QuickRestart]);
    }
    for writes in [true, false] {
        add(Apart(2, 4), writes, &cuts(Owner, AllChunkServers));
    }
    // Every chunk needs every ChunkServer, and with one BlockServer no segment can move.
    for topology in [Apart(2, 3), Apart(1, 3), ConvergedWithGateway] {
        add(topology, true, &cuts(Owner, ChunkServer));
    }
    cases
}

impl Case {
    /// Runs the case. Fails if a request fails or is never answered.
    pub fn run(self, seed: u64) -> Result<Outcome, Violation> {
        let (blockservers, chunkservers) = match self.topology {
            Topology::Apart(blockservers, chunkservers) => (blockservers, chunkservers),
            Topology::Converged | Topology::ConvergedWithGateway => (0, 3),
        };
        let mut plan = Plan::podset(blockservers + chunkservers);
        (plan.rdma, plan.keeps_fabrics) = (None, false);
        plan.nodes[..blockservers].iter_mut().for_each(|node| node.disks.clear());
        plan.nodes[blockservers..].iter_mut().for_each(|node| node.blockserver = blockservers == 0);
        let sim = Sim::new(seed);
        let world = Rc::new(World::new(sim.control(), plan));
        sim.block_on(async { Testbed::start(&world, self.topology).await?.measure(self).await })
    }
}

/// A running cluster with one volume attached.
struct Testbed {
    operator: Operator,
    gateway: Process,
    queue: Queue,
    /// The index of the node that owns the first segment.
    owner: usize,
}

impl Testbed {
    async fn start(world: &Rc<World>, topology: Topology) -> Result<Self, Violation> {
        let operator = Operator::join(&Cluster::start(world)).await;
        // Wait until every role has registered, and the archive has its disks.
        sleep(Duration::from_secs(2)).await;
        let (name, size_bytes) = (VOLUME.to_owned(), STRIPES * STRIPE_BYTES);
        operator.require(pb::CreateVolume { name, size_bytes, ..Default::default() }).await?;
        let cluster = &operator.cluster;
        let host = match topology {
            Topology::ConvergedWithGateway => &cluster.nodes[0].host,
            _ => &cluster.gateways[0],
        };
        let gateway = host.start("gateway", 1);
        let (_, start) = cluster.start_client(&gateway, host.name(), VOLUME, Place::default());
        let attach = async move {
            let (client, fabrics) = start.await;
            let fabric = fabrics.fabric(0);
            let volume = retry("open", || client.open(VOLUME)).await?;
            retry("attach", || volume.attach(&fabric)).await?;
            let (queue, data) = (volume.queue(&fabric), BufMut::zeroed(BLOCK_BYTES).freeze());
            for (stripe, block) in (0..STRIPES).flat_map(|s| (0..BLOCKS).map(move |b| (s, b))) {
                retry("write", || queue.write(offset_bytes(stripe, block), data.clone())).await?;
            }
            Ok(queue)
        };
        let queue = gateway.spawn(attach).await?;
        let info = operator.volume(VOLUME).await?;
        let owner = cluster.nodes.iter().position(|node| node.name == info.segments[0].node);
        Ok(Self { owner: owner.expect("a segment's owner is a node"), operator, gateway, queue })
    }

    fn nodes(&self, party: Party) -> Vec<&Node> {
        let cluster = &self.operator.cluster;
        let stores = cluster.stores().filter(|node| node.index != self.owner);
        match party {
            Party::Owner => vec![&cluster.nodes[self.owner]],
            Party::ChunkServer => stores.take(1).collect(),
            Party::AllChunkServers => stores.collect(),
            Party::Gateway | Party::Masters => Vec::new(),
        }
    }

    fn processes(&self, party: Party) -> Vec<Process> {
        match party {
            Party::Gateway => vec![self.gateway.clone()],
            Party::Masters => vec![self.operator.cluster.masters.process().clone()],
            _ => self.nodes(party).into_iter().filter_map(Node::process).collect(),
        }
    }

    fn between(&self, a: Party, b: Party, change: impl Fn(&Host, &Host)) {
        for (a, others) in self.processes(a).iter().map(|a| (a, self.processes(b))) {
            others.iter().for_each(|b| change(a.host(), b.host()));
        }
    }

    async fn inject(&self, fault: Fault) -> Result<(), Violation> {
        let (cluster, sim, began) = (&self.operator.cluster, &self.operator.world().sim, now());
        let pause = async |processes: Vec<Process>, span_ms| {
            self.between(Party::Gateway, Party::Owner, |a, b| sim.set_delay(a, b, PAUSE_DELAY));
            while began.elapsed() < FAULT_SPAN {
                processes.iter().for_each(Process::pause);
                sleep(Duration::from_millis(span_ms)).await;
                processes.iter().for_each(Process::resume);
                sleep(millis(&mut new_rng(), 50..500)).await;
            }
        };
        match fault {
            Fault::Stop(party) => {
                if cluster.stop(self.nodes(party)[0], HAND_OVER_LIMIT).await != Some(true) {
                    return Err(Violation::Stuck("the hand-over does not finish".to_owned()));
                }
            }
            Fault::Kill(party) => self.processes(party).iter().for_each(Process::kill),
            Fault::Freeze(party) => self.processes(party).iter().for_each(Process::pause),
            Fault::QuickRestart => {
                let node = self.nodes(Party::ChunkServer)[0];
                node.kill();
                sleep(RESTART_DELAY).await;
                cluster.boot(node);
            }
            Fault::Pause(party, span_ms) => pause(self.processes(party), span_ms).await,
            Fault::PauseAll(span_ms) => {
                let nodes = cluster.nodes.iter().filter_map(Node::process);
                let others = [Party::Gateway, Party::Masters].map(|party| self.processes(party));
                pause(nodes.chain(others.concat()).collect(), span_ms).await;
            }
            Fault::Delay(a, b, delay_ms) => self.between(a, b, |a, b| {
                sim.set_delay(a, b, Duration::from_millis(delay_ms));
                sim.set_delay(b, a, Duration::from_millis(delay_ms));
            }),
            Fault::Drop(a, b) => self.between(a, b, |a, b| {
                sim.partition(a, b);
                sim.partition(b, a);
            }),
            Fault::DropOneWay(a, b) => self.between(a, b, |a, b| sim.partition(a, b)),
            Fault::Reject(a, b) => self.between(a, b, |a, b| sim.reject(a, b)),
        }
        sleep(FAULT_SPAN.saturating_sub(began.elapsed())).await;
        Ok(())
    }

    async fn measure(&self, Case { writes, fault, .. }: Case) -> Result<Outcome, Violation> {
        let is_over = Rc::new(Cell::new(false));
        let work = |stripe| work(self.queue.clone(), stripe, writes, is_over.clone());
        let tasks: Vec<_> = (0..STRIPES).map(|stripe| self.gateway.spawn(work(stripe))).collect();
        // The fault comes at any point between two heartbeats.
        sleep(millis(&mut new_rng(), 1000..1250)).await;
        tracing::info!(?fault, "the fault begins");
        self.inject(fault).await?;
        is_over.set(true);
        let stuck = |_| Violation::Stuck("a request is never answered".to_owned());
        let mut longest = Duration::ZERO;
        for result in timeout(FAULT_SPAN, join_all(tasks)).await.map_err(stuck)? {
            longest = longest.max(result.map_err(|error| Violation::Refusal(error.to_string()))?);
        }
        let goal = match fault {
            Fault::Stop(_) => Some(STOP_GOAL),
            Fault::Kill(_) | Fault::QuickRestart => Some(KILL_GOAL),
            Fault::Freeze(_) => Some(FREEZE_GOAL),
            Fault::Drop(..) | Fault::DropOneWay(..) | Fault::Reject(..) => Some(PARTITION_GOAL),
            Fault::Pause(..) | Fault::PauseAll(_) | Fault::Delay(..) => None,
        };
        let may_fail_over = goal.is_some() && !matches!(fault, Fault::Stop(_));
        let failovers = self.operator.status().await.failovers;
        Ok(Outcome { longest, failovers, goal, may_fail_over })
    }
}

fn offset_bytes(stripe: u64, block: u64) -> u64 {
    stripe * STRIPE_BYTES + block * BLOCK_BYTES as u64
}

/// Reads or writes one stripe until `is_over`, and returns the longest latency.
async fn work(
    queue: Queue,
    stripe: u64,
    writes: bool,
    is_over: Rc<Cell<bool>>,
) -> Result<Duration, cairn_client::Error> {
    let (mut rng, data) = (new_rng(), BufMut::zeroed(BLOCK_BYTES).freeze());
    let mut longest = Duration::ZERO;
    while !is_over.get() {
        let (began, offset_bytes) = (now(), offset_bytes(stripe, rng.u64(..BLOCKS)));
        match writes {
            true => queue.write(offset_bytes, data.clone()).await?,
            false => drop(queue.read(offset_bytes, BLOCK_BYTES as u64).await?),
        }
        longest = longest.max(began.elapsed());
        sleep(THINK_TIME.mul_f64(0.5 + rng.f64())).await;
    }
    Ok(longest)
}
