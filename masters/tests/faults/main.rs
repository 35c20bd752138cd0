//! Real masters, with openraft, redb, gRPC and TLS, under seeded partitions, crashes and power cuts.
//! What their clients see must be linearizable.
//!
//! A seed fixes the faults and their order. It does not fix the threads' timing, since openraft
//! takes its own clock and randomness. `CAIRN_SEEDS=FIRST..END` chooses the seeds.

mod disk;
mod group;
mod history;
mod network;
mod syscalls;

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use cairn_protocol::{
    control::{Code, MasterError, Masters},
    pb,
};
use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use crate::{
    group::Group,
    history::{Create, History, List, Reply},
};

const FAULTS: usize = 8;
const WRITERS: usize = 3;
const READERS: usize = 2;
/// Short enough that writers find a new leader while the old one still believes that it leads.
const CALL_TIMEOUT: Duration = Duration::from_millis(600);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const SEEDS_AT_ONCE: usize = 4;

/// The clients of one group, and what they have seen.
#[derive(Default)]
struct Workload {
    history: RefCell<History>,
    creates: Cell<u64>,
    acknowledged: Cell<u64>,
    stopped: Cell<bool>,
}

impl Workload {
    /// Returns whether the masters answered. Two creates compete for each name, and the volume's
    /// size tells which one won.
    async fn create(&self, masters: &Masters, limit: Duration) -> bool {
        let number = self.creates.replace(self.creates.get() + 1);
        let (name, size_bytes) = (format!("v{}", number / 2), (1 + number % 2) << 20);
        let request = pb::CreateVolume {
            name: name.clone(),
            size_bytes,
            token: number + 1,
            ..Default::default()
        };
        let began = Instant::now();
        let reply = match timeout(limit, masters.call(request)).await {
            Ok(Ok(_)) => Reply::Created(Instant::now()),
            Ok(Err(error)) if error.code() == Some(Code::Exists) => Reply::Exists(Instant::now()),
            Ok(Err(error)) => expect_transient(&error, Reply::Unknown),
            Err(_) => Reply::Unknown,
        };
        if let Reply::Created(_) = reply {
            self.acknowledged.set(self.acknowledged.get() + 1);
        }
        self.history.borrow_mut().creates.push(Create { name, size_bytes, began, reply });
        reply != Reply::Unknown
    }

    /// Returns whether the masters answered.
    async fn list(&self, masters: &Masters, limit: Duration) -> bool {
        let began = Instant::now();
        let volumes = match timeout(limit, masters.call(pb::ListVolumes {})).await {
            Ok(Ok(list)) => list.volumes.into_iter().map(|it| (it.name, it.size_bytes)).collect(),
            Ok(Err(error)) => return expect_transient(&error, false),
            Err(_) => return false,
        };
        self.history.borrow_mut().lists.push(List { volumes, began, ended: Instant::now() });
        true
    }

    /// A client stays with its master until a call fails. Each failure lengthens its next timeout,
    /// so that the test makes progress on a busy machine, but the first writer's stays short.
    async fn run_client(&self, group: &Group, client: usize, mut rng: Rng) {
        let writes = client < WRITERS;
        let (mut masters, mut limit) = (group.client(&mut rng), CALL_TIMEOUT);
        while !self.stopped.get() {
            let answered = if writes {
                self.create(&masters, limit).await
            } else {
                self.list(&masters, limit).await
            };
            limit = match (client, answered) {
                (0, _) => CALL_TIMEOUT / 4,
                (_, true) => CALL_TIMEOUT,
                (_, false) => limit + CALL_TIMEOUT,
            };
            if !answered {
                masters = group.client(&mut rng);
            }
            sleep(Duration::from_millis(rng.u64(20..200))).await;
        }
    }

    async fn await_progress(&self) {
        let (before, began) = (self.acknowledged.get(), Instant::now());
        while self.acknowledged.get() < before + 3 {
            assert!(began.elapsed() < RECOVERY_TIMEOUT, "the masters do not recover");
            sleep(Duration::from_millis(20)).await;
        }
    }
}

fn expect_transient<T>(error: &MasterError, result: T) -> T {
    assert!(error.is_outage(), "{error}");
    result
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The leader is cut off from the other masters, but not from the clients.
    IsolateLeader,
    /// Each master cannot call about half of the others.
    CutLinks,
    CrashLeader,
    /// The leader and about half of the others lose power.
    PowerCut,
    /// All masters lose power at one instant.
    Blackout,
}

/// Injects one fault, and undoes it after 0.2 to 3.5 s.
async fn inject(group: &Group, fault: Fault, mut rng: Rng) {
    let leader = group.leader(&mut rng).await;
    let all = || 0..group.size();
    let pairs = all().flat_map(|from| all().map(move |to| (from, to)));
    match fault {
        Fault::IsolateLeader => {
            group.network.cut(pairs.filter(|&(a, b)| a == leader || b == leader))
        }
        Fault::CutLinks => group.network.cut(pairs.filter(|_| rng.bool())),
        Fault::CrashLeader => group.crash(leader),
        Fault::PowerCut => {
            let victims: Vec<_> = all().filter(|&index| rng.bool() || index == leader).collect();
            group.cut_power(&victims, &mut rng).await;
        }
        Fault::Blackout => group.cut_power(&all().collect::<Vec<_>>(), &mut rng).await,
    }
    // An isolated leader must last until another has committed, or it has no stale read to give.
    let least_ms = if matches!(fault, Fault::IsolateLeader) { 2500 } else { 200 };
    sleep(Duration::from_millis(rng.u64(least_ms..3500))).await;
    group.network.heal();
    group.start_stopped();
}

async fn run_seed(seed: u64) {
    use Fault::*;
    let mut rng = Rng::with_seed(seed);
    let (group, workload) = (Group::start(3 + 2 * usize::from(seed % 4 == 3)), Workload::default());
    let clients =
        (0..WRITERS + READERS).map(|client| workload.run_client(&group, client, rng.fork()));
    let clients = join_all(clients);
    let faults = async {
        let kinds = [IsolateLeader, CutLinks, CrashLeader, PowerCut, Blackout];
        let mut faults: Vec<_> = kinds.into_iter().cycle().take(FAULTS).collect();
        rng.shuffle(&mut faults);
        workload.await_progress().await;
        for fault in faults {
            eprintln!("seed {seed}: {fault:?}");
            inject(&group, fault, rng.fork()).await;
            // Otherwise the next fault hits masters that are still catching up.
            if rng.bool() {
                workload.await_progress().await;
            }
        }
        workload.await_progress().await;
        workload.stopped.set(true);
    };
    join(clients, faults).await;

    let began = Instant::now();
    while !workload.list(&group.client(&mut rng), RECOVERY_TIMEOUT).await {
        assert!(began.elapsed() < RECOVERY_TIMEOUT, "the masters do not answer");
    }
    let history = workload.history.take();
    eprintln!("seed {seed}: {} creates, {} lists", history.creates.len(), history.lists.len());
    history.check().unwrap();
}

#[test]
fn masters_stay_linearizable_through_partitions_crashes_and_torn_writes() {
    let seeds = std::env::var("CAIRN_SEEDS").unwrap_or_else(|_| "0..4".to_owned());
    let (first, end) = seeds.split_once("..").expect("CAIRN_SEEDS is FIRST..END");
    let seeds: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap()).collect();
    let mut failed = Vec::new();
    for batch in seeds.chunks(SEEDS_AT_ONCE) {
        let spawn = |&seed| {
            let thread = std::thread::Builder::new().name(format!("seed {seed}"));
            (seed, thread.spawn(move || group::runtime().build().unwrap().block_on(run_seed(seed))))
        };
        let threads: Vec<_> = batch.iter().map(spawn).collect();
        for (seed, thread) in threads {
            if thread.unwrap().join().is_err() {
                failed.push(format!("CAIRN_SEEDS={seed}..{}", seed + 1));
            }
        }
    }
    assert!(failed.is_empty(), "run again with {}", failed.join(", or "));
}
