//! `cairn bench masters`: what a large cluster costs its masters, which are real while the nodes
//! are simulated.

mod group;
mod load;
mod options;
mod report;
mod sim_nodes;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use cairn_ops_cli::Console;
use cairn_process as process;
use cairn_protocol::{
    control::Masters,
    pb::{self, metadata_recovery::Phase, status::Health},
};
use tokio::{
    task::LocalSet,
    time::{Instant, sleep, timeout},
};

pub use self::options::Options;
use self::{
    group::{MasterGroup, Scrape, call_with_retry},
    load::Load,
    report::Report,
    sim_nodes::{DISKS_PER_NODE, SimNodes},
};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const LEADER_SEARCH_TIME: Duration = Duration::from_millis(3500);
/// The timeout of a step, for each 100,000 chunks. A healthy run is far quicker.
const STEP_TIMEOUT: Duration = Duration::from_secs(180);

/// One run: the masters, the simulated nodes, and the steps that are measured.
struct Bench<'a> {
    options: &'a Options,
    group: RefCell<MasterGroup>,
    sim: Rc<SimNodes>,
    admin: Masters,
}

pub fn run(options: &Options, console: Console) -> Result<()> {
    ensure!(options.dead_after.as_millis() >= 500, "--dead-after must be 500ms or more");
    process::log_to_stderr("error", false)?;
    process::raise_open_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = LocalSet::new().block_on(&runtime, async {
        let stop = process::stop_signal()?;
        let mut group = MasterGroup::new(options)?;
        group.start()?;
        let (sim, admin) =
            (SimNodes::start(options, &group), Masters::new(group.connect(&group.admin)));
        let bench = Bench { options, group: RefCell::new(group), sim, admin };
        tokio::select! {
            report = bench.measure() => report,
            () = stop => bail!("interrupted"),
        }
    })?;
    report.print(console)
}

impl Bench<'_> {
    async fn measure(&self) -> Result<Report> {
        let mut report = Report::default();
        self.step("starting", self.until_healthy()).await?;
        self.step("filling", self.fill(&mut report)).await?;
        self.step("restarting", self.kill_masters(&mut report, "restart", |_| true)).await?;
        self.step("idling", self.idle(&mut report)).await?;
        self.step("taking a snapshot", self.raft_snapshot(&mut report)).await?;
        if self.options.masters >= 3 {
            let change = async {
                let leader = self.until_healthy().await?.master_leader;
                self.kill_masters(&mut report, "change_of_leader", |name| name == leader).await
            };
            self.step("changing the leader", change).await?;
        }
        self.step("recovering", self.recover(&mut report)).await?;
        self.step("losing a node", self.lose_node(&mut report)).await?;
        Ok(report)
    }

    /// Gives up if a master dies, or the step hangs.
    async fn step<T>(&self, name: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
        if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
            process::print_stderr(format_args!("{name}..."));
        }
        let limit = STEP_TIMEOUT * u32::try_from(self.options.chunks.div_ceil(100_000))?;
        let watched = async {
            let mut step = std::pin::pin!(step);
            loop {
                if let Ok(result) = timeout(10 * POLL_INTERVAL, &mut step).await {
                    return result;
                }
                self.group.borrow_mut().check()?;
            }
        };
        let result =
            timeout(limit, watched).await.with_context(|| format!("not done after {limit:?}"));
        result.flatten().with_context(|| format!("while {name}"))
    }

    async fn until(&self, holds: impl Fn(&pb::Status) -> bool) -> Result<pb::Status> {
        loop {
            let status = call_with_retry(&self.admin, pb::GetStatus {}).await?;
            if holds(&status) {
                return Ok(status);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits until the leader has every node's inventory, and has found every chunk whole.
    async fn until_healthy(&self) -> Result<pb::Status> {
        let nodes = usize::from(self.options.nodes);
        let storage =
            |it: &pb::Status| it.nodes.iter().filter(|node| node.roles.len() == 2).count();
        self.until(|status| storage(status) == nodes && status.health() == Health::Ok).await
    }

    async fn scrape(&self, status: &pb::Status) -> Result<Scrape> {
        let scrape = self.group.borrow().scrape(&status.master_leader);
        scrape.await.context("cannot read the leader's metrics")
    }

    /// Calls and bytes so far.
    fn traffic(&self) -> [f64; 2] {
        [&self.sim.traffic.calls, &self.sim.traffic.bytes].map(|sum| sum.load(Relaxed) as f64)
    }

    fn load(&self) -> Load<'_> {
        let group = self.group.borrow();
        let owners = Masters::new(group.connect(&group.node));
        Load { sim: &self.sim, admin: &self.admin, owners }
    }

    /// Ends a section with its side effects: slow heartbeats, fail-overs and elections.
    async fn end_section(&self, report: &mut Report, before: &pb::Status, term: f64) -> Result<()> {
        report.time("longest_heartbeat", self.sim.take_longest_heartbeat());
        let after = self.until(|_| true).await?;
        report.count("segments_failed_over", (after.failovers - before.failovers) as f64);
        report.count("further_elections", self.scrape(&after).await?.get("cairn_raft_term") - term);
        Ok(())
    }

    /// The status and the leader's metrics, as a section begins.
    async fn begin_section(
        &self,
        report: &mut Report,
        section: &str,
    ) -> Result<(pb::Status, Scrape)> {
        let status = self.until_healthy().await?;
        let scrape = self.scrape(&status).await?;
        report.section = section.into();
        self.sim.take_longest_heartbeat();
        Ok((status, scrape))
    }

    async fn fill(&self, report: &mut Report) -> Result<()> {
        let (before, first) = self.begin_section(report, "fill").await?;
        let began = Instant::now();
        self.load().fill(self.options.chunks).await?;
        let (took, status) = (began.elapsed(), self.until_healthy().await?);
        report.count("nodes", self.options.nodes.into());
        report.count("disks", (u64::from(self.options.nodes) * DISKS_PER_NODE) as f64);
        report.count("chunks", status.chunks as f64);
        report.count("chunks_per_s", status.chunks as f64 / took.as_secs_f64());
        report.bytes("memory", self.scrape(&status).await?.get("process_resident_memory_bytes"));
        self.end_section(report, &before, first.get("cairn_raft_term")).await
    }

    /// Kills masters. If that is all of them they restart at once, and otherwise after the
    /// measurement.
    async fn kill_masters(
        &self,
        report: &mut Report,
        section: &str,
        should_kill: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let (before, _) = self.begin_section(report, section).await?;
        self.group.borrow_mut().kill(should_kill);
        let (began, [_, bytes]) = (Instant::now(), self.traffic());
        if self.group.borrow().is_down() {
            self.group.borrow_mut().start()?;
        }
        call_with_retry(&self.admin, pb::Hello {}).await?;
        report.time("serving_after", began.elapsed());
        self.sim.take_longest_heartbeat();
        // A master that is still down keeps the cluster from being healthy.
        let is_known = |status: &pb::Status| {
            status.chunks_degraded == 0
                && status.problems.iter().all(|it| it.starts_with("Master "))
        };
        let status = call_with_retry(&self.admin, pb::GetStatus {}).await?;
        let term = self.scrape(&status).await?.get("cairn_raft_term");
        self.until(is_known).await?;
        report.time("all_replicas_known_after", began.elapsed());
        report.bytes("reports", self.traffic()[1] - bytes);
        self.end_section(report, &before, term).await?;
        self.group.borrow_mut().start()
    }

    /// Deletes every master's directory, and does as `cairn metadata recover` does.
    async fn recover(&self, report: &mut Report) -> Result<()> {
        let (before, _) = self.begin_section(report, "recovery").await?;
        self.sim.heartbeats_paused.set(true);
        self.group.borrow_mut().kill(|_| true);
        // Until then a heartbeat may still be looking for a leader.
        sleep(LEADER_SEARCH_TIME).await;
        self.group.borrow_mut().wipe()?;
        let began = Instant::now();
        self.group.borrow_mut().start()?;
        let is_back = |it: &pb::MetadataRecovery| {
            it.phase() == Phase::Serving && it.cluster == before.cluster
        };
        while !is_back(&call_with_retry(&self.admin, pb::Recover::default()).await?) {
            sleep(4 * POLL_INTERVAL).await;
        }
        self.sim.heartbeats_paused.set(false);
        call_with_retry(&self.admin, pb::ListVolumes {}).await?;
        report.time("serving_after", began.elapsed());
        let after = self.until_healthy().await?;
        let (found, expected) = (after.chunks, before.chunks);
        ensure!(found == expected, "{found} of {expected} chunks are back");
        report.time("all_replicas_known_after", began.elapsed());
        report.count("chunks", after.chunks as f64);
        Ok(())
    }

    async fn idle(&self, report: &mut Report) -> Result<()> {
        let (status, first) = self.begin_section(report, "idle").await?;
        let (began, [calls, bytes]) = (Instant::now(), self.traffic());
        sleep(self.options.time).await;
        let (seconds, after) = (began.elapsed().as_secs_f64(), self.traffic());
        let last = self.scrape(&status).await?;
        let cpu_s = last.get("process_cpu_seconds_total") - first.get("process_cpu_seconds_total");
        report.bytes("memory", last.get("process_resident_memory_bytes"));
        report.count("calls_per_s", (after[0] - calls) / seconds);
        report.bytes("traffic_per_s", (after[1] - bytes) / seconds);
        report.time("cpu_per_s", Duration::from_secs_f64(cpu_s / seconds));
        let began = Instant::now();
        call_with_retry(&self.admin, pb::GetStatus {}).await?;
        report.time("status", began.elapsed());
        let began = Instant::now();
        call_with_retry(&self.admin, pb::ListVolumes {}).await?;
        report.time("volume_list", began.elapsed());
        self.end_section(report, &status, first.get("cairn_raft_term")).await
    }

    /// Commits until the leader has taken a Raft snapshot, and has had time to truncate the Raft
    /// log.
    async fn raft_snapshot(&self, report: &mut Report) -> Result<()> {
        let (before, first) = self.begin_section(report, "snapshot").await?;
        let growth = |now: &Scrape, name| now.get(name) - first.get(name);
        let (load, keep_going) = (self.load(), Cell::new(true));
        let watch = async {
            while growth(&self.scrape(&before).await?, "cairn_raft_snapshot_seconds_count") < 1.0 {
                sleep(2 * POLL_INTERVAL).await;
            }
            sleep(self.options.time / 10).await;
            keep_going.set(false);
            self.scrape(&before).await
        };
        let (longest, last) = tokio::try_join!(load.churn(&keep_going), watch)?;
        let seconds = growth(&last, "cairn_raft_snapshot_seconds_sum");
        let count = growth(&last, "cairn_raft_snapshot_seconds_count");
        report.bytes("size", last.get("cairn_raft_snapshot_bytes"));
        report.time("duration", Duration::from_secs_f64(seconds / count));
        report.time("longest_commit", longest);
        self.end_section(report, &before, first.get("cairn_raft_term")).await
    }

    /// Repair begins without the usual delay, and copying takes no time.
    async fn lose_node(&self, report: &mut Report) -> Result<()> {
        let (before, first) = self.begin_section(report, "lost_node").await?;
        self.sim.first_repair.set(None);
        let [_, bytes] = self.traffic();
        let (began, (name, replicas)) = (Instant::now(), self.sim.stop_fullest());
        report.count("replicas", replicas as f64);
        let lost =
            |status: &pb::Status| status.nodes.iter().find(|node| node.name == name).cloned();
        let is_down = |node: pb::NodeStatus| node.disks.iter().all(|disk| disk.state == "down");
        self.until(|status| lost(status).is_some_and(is_down)).await?;
        report.time("noticed_after", began.elapsed());
        let requested = loop {
            match self.sim.first_repair.get() {
                Some(at) => break at,
                None => sleep(POLL_INTERVAL).await,
            }
        };
        report.time("first_copy_ordered_after", requested - began);
        let left = |status: &pb::Status| -> u64 {
            lost(status).iter().flat_map(|node| &node.disks).map(|disk| disk.replicas).sum()
        };
        let watched = self.options.time;
        let status =
            self.until(|status| left(status) == 0 || requested.elapsed() > watched).await?;
        let replaced = left(&before).saturating_sub(left(&status)) as f64;
        report.count("copies_per_s", replaced / requested.elapsed().as_secs_f64());
        report.bytes("traffic_per_s", (self.traffic()[1] - bytes) / began.elapsed().as_secs_f64());
        self.end_section(report, &before, first.get("cairn_raft_term")).await
    }
}
