//! Everything that a seed decides before its cluster starts.

use std::time::Duration;

use cairn_fabric::{Probing, RdmaConfig};
use cairn_metadata::Settings;
use cairn_reactor::sim::DiskConfig;
use cairn_security::Protection;
use clap::ValueEnum;
use fastrand::Rng;

use crate::{model::cells::Layout, stats::Fault};

/// How much stored data a seed's faults may destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    None,
    /// Anything on this node's disks, at any time.
    OneNode(usize),
    /// A few sectors of any disk at any time, but never one unit on two nodes.
    Scattered,
    /// Nothing until the cluster has healed, and then anything on two nodes at once.
    TwoNodes,
    /// Beyond repair: any disk may be lost whole.
    LostDisks,
    /// Beyond repair: any sector may rot.
    RottenDisks,
}

/// One node's threads, disks and roles.
#[derive(Debug)]
pub struct NodePlan {
    pub threads: u16,
    /// A node with disks is a ChunkServer, and a failure domain of its own.
    pub disks: Vec<DiskConfig>,
    pub blockserver: bool,
    pub joins_late: bool,
}

/// A run's topology, settings, workload and kinds of fault.
#[derive(Debug)]
pub struct Plan {
    pub damage: Damage,
    /// The volumes are larger than the disks.
    pub overcommit: bool,
    pub nodes: Vec<NodePlan>,
    /// A node's successive daemons have these many threads more than its plan, in turn.
    pub extra_threads: Vec<u16>,
    pub masters: Settings,
    /// Each node uses these settings, with its own name, address and disks.
    pub blockserver: cairn_blockserver::Config,
    pub chunkserver: cairn_chunkserver::Config,
    pub fabric: cairn_fabric::Config,
    /// If set, links between nodes run on simulated RoCE.
    pub rdma: Option<RdmaConfig>,
    /// Whether each `Node` keeps its fabric for `open_links`. Only for runs in which no node dies.
    pub keeps_fabrics: bool,
    /// How long a woken thread typically waits for its core.
    pub scheduling_delay: Duration,
    /// For how long new faults begin, and the mean interval between them.
    pub fault_phase: Duration,
    pub fault_interval: Duration,
    /// A seed uses only a few kinds, so that rare combinations occur.
    pub faults: Vec<Fault>,
    /// The cluster begins on the previous release, and is upgraded while the faults go on.
    pub upgrades: bool,
    /// If set, nodes are also stopped as by SIGTERM, and have this long to hand their work over.
    pub hand_over_limit: Option<Duration>,
    /// Most gateways serve their volume over NBD.
    pub uses_nbd: bool,
    pub volumes: usize,
    pub layout: Layout,
    /// The redundancies that volumes are created with and converted to. Each survives `damage`,
    /// unless that is beyond repair.
    pub redundancies: Vec<&'static str>,
}

/// The nodes that a cluster cannot do without. The others may join late or be removed.
pub const CORE_NODES: usize = 3;
/// The names of the masters.
pub const MEMBERS: [&str; 3] = ["m1", "m2", "m3"];
/// The daemon's default.
pub const HAND_OVER_LIMIT: Duration = Duration::from_secs(20);

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn millis(rng: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

impl Plan {
    pub fn from_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed).fork();
        let overcommit = rng.u8(..10) == 0;
        let stores = if overcommit { CORE_NODES } else { rng.usize(CORE_NODES..=5) };
        let damage = match rng.u8(..16) {
            _ if overcommit => Damage::None,
            0..4 => Damage::None,
            4..10 => Damage::OneNode(rng.usize(..stores)),
            10..12 => Damage::Scattered,
            12..14 => Damage::TwoNodes,
            14 => Damage::LostDisks,
            _ => Damage::RottenDisks,
        };
        let needs_three = matches!(damage, Damage::Scattered | Damage::TwoNodes);
        let min_copies = if needs_three { 3 } else { rng.usize(2..=3) };
        let chunk_max_bytes = pick(rng, &[64 << 10, 128 << 10, 256 << 10]);
        let fault_interval = Duration::from_millis(pick(rng, &[20, 100, 300, 300, 700]));
        let kinds = Fault::value_variants().iter().filter(|&&it| it != Fault::GracefulRestart);
        // These choices have a random stream of their own, and so change no seed that lacks them.
        let options = &mut Rng::with_seed(seed).fork();
        let mut plan = Self {
            damage,
            overcommit,
            nodes: Vec::new(),
            extra_threads: vec![0],
            masters: Settings {
                repair_delay: millis(rng, 200..3000),
                replica_grace: millis(rng, 600..1500),
                repair_timeout: millis(rng, 2000..6000),
                balance_after: millis(rng, 500..4000),
                balance_interval: millis(rng, 300..2000),
                balance_slack_permille: pick(rng, &[5, 50]),
                snapshot_timeout: Duration::from_secs(5),
                tasks_per_node: pick(rng, &[8, 256]),
                // As on real disks, the reserve is several extents for each segment.
                reserve_permille: if overcommit { 200 } else { 40 },
                slow_io_after: millis(rng, 20..500),
                blacklist_clients: rng.usize(1..=3),
                blacklist_for: millis(rng, 1000..4000),
                slow_chunkserver_for: millis(rng, 1000..4000),
                min_copies,
                chunk_max_bytes,
                key_lifetime: Duration::from_secs(pick(rng, &[2, 5, 3600])),
                key_overlap: Duration::from_secs(pick(rng, &[0, 3])),
                // With the small values, a few chunks take the code paths meant for a million.
                reports_per_round: pick(rng, &[4, 1 << 16]),
                dirty_max: pick(rng, &[0, 1 << 17]),
                step_chunks: 8,
                segment_min_bytes: 0,
                stripe_min_bytes: 0,
                ..Settings::default()
            },
            blockserver: blockserver(rng, chunk_max_bytes),
            chunkserver: chunkserver(rng, overcommit),
            fabric: cairn_fabric::Config { protection: protection(seed), ..fabric(rng) },
            rdma: (rng.u8(..3) == 0).then(|| rdma(rng)),
            keeps_fabrics: false,
            scheduling_delay: Duration::from_micros(pick(rng, &[10, 10, 100, 500])),
            fault_phase: fault_interval * rng.u32(6..16),
            fault_interval,
            faults: kinds.copied().filter(|_| rng.u8(..3) == 0).collect(),
            upgrades: false,
            uses_nbd: options.u8(..4) == 0,
            hand_over_limit: (options.u8(..4) == 0).then(|| millis(options, 300..4000)),
            volumes: if overcommit { 2 } else { rng.usize(1..=2) },
            layout: Layout { gap_blocks: 0 },
            redundancies: redundancies(rng, damage, stores),
        };
        // A seed has few logs, and its appends are of all sizes.
        if options.u8(..4) > 0 {
            plan.blockserver.packed_logs_min = 1;
            plan.blockserver.packed_mean_units = pick(options, &[3, 1000, 1000]);
        }
        if !overcommit && options.u8(..3) == 0 {
            // With these gaps, some groups of blocks lie across the end of a page.
            plan.layout.gap_blocks = pick(options, &[1014, 4086, 8181]);
            plan.blockserver.checkpoint_keep_permille = pick(options, &[0, 0, 5]);
        }
        plan.faults.extend(plan.rdma.iter().map(|_| Fault::RoceStorm));
        plan.faults.extend(plan.hand_over_limit.iter().flat_map(|_| [Fault::GracefulRestart; 4]));
        plan.faults.extend(match damage {
            Damage::None | Damage::TwoNodes => &[][..],
            Damage::OneNode(_) => match rng.bool() {
                true => &[Fault::Rot, Fault::BadSector, Fault::Misdirection][..],
                false => &[Fault::DiskErrors, Fault::LostDisk, Fault::AbsentDisk],
            },
            Damage::Scattered => &[Fault::Rot, Fault::BadSector, Fault::BadSector, Fault::Blackout],
            Damage::LostDisks => &[Fault::LostDisk, Fault::LostDisk, Fault::AbsentDisk],
            Damage::RottenDisks => &[Fault::Rot, Fault::Rot, Fault::Rot, Fault::BadSector],
        });
        // A disabled safeguard shows only if the cluster is serving when the matching fault comes.
        if damage == Damage::None && !overcommit && rng.u8(..4) > 0 {
            let fault = pick(rng, &[Fault::OwnerCutOff, Fault::Blackout, Fault::LateDuplicate]);
            plan.faults = vec![fault];
            plan.fault_interval = Duration::from_millis(400);
            plan.fault_phase = Duration::from_secs(5);
        }
        // Without extra weight, masters are seldom lost twice in a row or during a snapshot.
        if plan.may_lose_masters() && rng.u8(..8) == 0 {
            plan.faults.extend([Fault::LostMasters, Fault::RevertedMasters].repeat(2));
        }
        // Where ChunkServers must not crash, BlockServers still should.
        let converged = rng.bool() && (0..stores).all(|node| plan.may_crash_store(node));
        for node in 0..stores {
            let count = if overcommit || rng.u8(..4) > 0 { 1 } else { 2 };
            plan.nodes.push(NodePlan {
                threads: rng.u16(1..=2),
                disks: (0..count).map(|_| disk(rng, overcommit)).collect(),
                blockserver: converged,
                joins_late: node >= CORE_NODES && rng.u8(..4) == 0,
            });
        }
        for _ in 0..if converged { 0 } else { rng.usize(2..=3) } {
            let threads = rng.u16(1..=2);
            let disks = Vec::new();
            plan.nodes.push(NodePlan { threads, disks, blockserver: true, joins_late: false });
        }
        // `destroy_two_tails` plugs spare disks in for up to 10 s. If balancing moved a chunk's one
        // sound replica to such a disk, taking it away again would be a third failure.
        if damage == Damage::TwoNodes {
            plan.masters.balance_after += Duration::from_secs(10);
        }
        if options.u8(..3) == 0 {
            plan.extra_threads = (0..3).map(|_| options.u16(0..=3)).collect();
        }
        plan.upgrades = rng.u8(..6) == 0 && (0..stores).all(|node| plan.may_crash(node));
        if plan.upgrades {
            // Long enough for every restart, and then for the leader to check every node's release.
            plan.fault_interval = plan.fault_interval.max(Duration::from_millis(400));
            plan.fault_phase = millis(rng, 6000..12_000);
        }
        plan
    }

    /// Nodes that each have every role and a disk, with the default settings and no faults.
    pub fn podset(nodes: usize) -> Self {
        let node = |_| NodePlan {
            threads: 1,
            disks: vec![DiskConfig::new(1 << 30)],
            blockserver: true,
            joins_late: false,
        };
        let (name, address) = (String::new, NO_ADDRESS.into());
        Self {
            damage: Damage::None,
            overcommit: false,
            nodes: (0..nodes).map(node).collect(),
            extra_threads: vec![0],
            masters: Settings::default(),
            blockserver: cairn_blockserver::Config::new(name(), address, name()),
            chunkserver: cairn_chunkserver::Config::new(name(), address, name()),
            fabric: cairn_fabric::Config::unchecked(),
            rdma: Some(RdmaConfig::new(address.ip(), 1)),
            keeps_fabrics: true,
            faults: Vec::new(),
            upgrades: false,
            scheduling_delay: Duration::from_micros(10),
            ..Self::from_seed(0)
        }
    }

    /// Whether reads may fail.
    pub fn is_beyond_repair(&self) -> bool {
        matches!(self.damage, Damage::LostDisks | Damage::RottenDisks)
    }

    /// Whether the archive stays whole in all failure domains but one.
    pub fn may_lose_masters(&self) -> bool {
        matches!(self.damage, Damage::None | Damage::OneNode(_) | Damage::TwoNodes)
    }

    /// Whether undamaged disks hold three copies of everything, and writes go on without one node.
    pub fn survives_node_loss(&self) -> bool {
        let stores = self.nodes.iter().filter(|node| !node.disks.is_empty()).count();
        self.damage == Damage::None
            && !self.overcommit
            && !self.redundancies.contains(&"2x")
            && stores > self.masters.min_copies
    }

    /// Whether a node may die in the midst of its writes. If one of two copies is torn and the other
    /// destroyed, the append stays in the log and fails reads, which these seeds do not tolerate.
    pub fn may_crash(&self, node: usize) -> bool {
        self.nodes[node].disks.is_empty() || self.may_crash_store(node)
    }

    fn may_crash_store(&self, node: usize) -> bool {
        match self.damage {
            Damage::OneNode(victim) => node == victim || self.masters.min_copies == 3,
            _ => true,
        }
    }
}

fn redundancies(rng: &mut Rng, damage: Damage, stores: usize) -> Vec<&'static str> {
    let losses = if damage == Damage::TwoNodes { 2 } else { 1 };
    let codes =
        [("rs2+1", 3, 1), ("rs3+1", 4, 1), ("rs2+2", 4, 2), ("rs3+2", 5, 2), ("rs2+3", 5, 3)];
    let fitting =
        codes.into_iter().filter(|&(_, shards, parity)| shards <= stores && parity >= losses);
    let mut all = vec!["3x"];
    all.extend((damage == Damage::None && rng.u8(..4) == 0).then_some("2x"));
    if rng.u8(..5) < 3 {
        let fitting: Vec<_> = fitting.map(|(name, ..)| name).collect();
        all.extend((0..2).filter_map(|_| rng.choice(&fitting)));
    }
    all
}

fn disk(rng: &mut Rng, overcommit: bool) -> DiskConfig {
    let (sector_bytes, physical_block_bytes) =
        pick(rng, &[(512, 512), (512, 4096), (512, 4096), (4096, 4096)]);
    DiskConfig {
        sector_bytes,
        physical_block_bytes,
        latency: Duration::from_micros(rng.u64(20..400)),
        has_write_cache: rng.u8(..3) > 0,
        ..DiskConfig::new(if overcommit { 4 << 20 } else { pick(rng, &[48 << 20, 64 << 20]) })
    }
}

/// In some seeds the limits are so low that senders are throttled and refused.
fn fabric(rng: &mut Rng) -> cairn_fabric::Config {
    let mut config = cairn_fabric::Config::unchecked();
    if rng.u8(..4) == 0 {
        config.serving_requests_max = rng.usize(2..8);
        config.queued_bytes_max = pick(rng, &[64 << 10, 1 << 20]);
    }
    config
}

/// Half of the seeds have the default. Under `connection`, only checksums catch a flipped bit.
fn protection(seed: u64) -> Protection {
    match seed % 4 {
        0 => Protection::Connection,
        1 => Protection::Authenticated,
        _ => Protection::default(),
    }
}

/// Links return to RDMA quickly, so that they fail over several times in a short run.
fn rdma(rng: &mut Rng) -> RdmaConfig {
    let (timeout, hold_down_max) = (millis(rng, 5..50), millis(rng, 100..1000));
    RdmaConfig {
        credits: pick(rng, &[1, 4, 16]),
        retry_after: millis(rng, 10..100),
        probing: Probing { timeout, hold_down_max, successes: rng.u32(..4), ..Probing::default() },
        ..RdmaConfig::new(NO_ADDRESS.0.into(), 1)
    }
}

const NO_ADDRESS: ([u8; 4], u16) = ([0; 4], 0);

fn blockserver(rng: &mut Rng, chunk_max_bytes: u32) -> cairn_blockserver::Config {
    cairn_blockserver::Config {
        // With the small ones, a page is paged out as soon as another is needed.
        index_cache_bytes: pick(rng, &[1, 1, 2 << 10, 1 << 20]),
        // A segment has a few small pages, which would otherwise never be worth their old chunk.
        checkpoint_keep_permille: 0,
        slow_replica_after: millis(rng, 50..500),
        late_replica_wait: Duration::from_secs(pick(rng, &[0, 1, 30])),
        space_patience: millis(rng, 500..2000),
        idle_after: millis(rng, 150..1500),
        chunk_min_bytes: pick(rng, &[32 << 10, 64 << 10]),
        chunk_max_bytes,
        encode_after: millis(rng, 0..400),
        hedge_percent: pick(rng, &[5, 100]),
        replay_bytes: pick(rng, &[64 << 10, 256 << 10, 4 << 20]),
        ..cairn_blockserver::Config::new(String::new(), NO_ADDRESS.into(), String::new())
    }
}

fn chunkserver(rng: &mut Rng, overcommit: bool) -> cairn_chunkserver::Config {
    cairn_chunkserver::Config {
        scrub_interval: Duration::from_secs(pick(rng, &[0, 0, 20])),
        extent_bytes: if overcommit { 16 << 10 } else { pick(rng, &[16, 32, 64]) << 10 },
        sparse: Some(rng.bool()),
        device_queue_bytes: pick(rng, &[1 << 10, 16 << 10, 256 << 10]),
        ..cairn_chunkserver::Config::new(String::new(), NO_ADDRESS.into(), String::new())
    }
}
