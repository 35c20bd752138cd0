//! Rolling upgrades from the previous release's own binary, which `scripts/test --full` builds.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;

use crate::crashes;
use crate::harness::{
    Cluster, Json, MIB, Model, Nbd, Process, eventually,
    export::{Export, OK, Vmm},
    noise, send_signal,
};

const OLD_RELEASE: &str = "0.1.0";
const LONGEST_IO: Duration = Duration::from_secs(1);

#[test]
fn a_default_cluster_rolls_forward_and_back_and_its_leader_dies_in_the_roll_call() {
    roll("", 1, Crash::BeforeTheCommit);
}

#[test]
fn a_default_cluster_rolls_forward_and_back_and_its_leader_dies_after_the_commit() {
    roll("", 2, Crash::AfterTheCommit);
}

#[test]
fn a_converged_cluster_rolls_forward_and_back_and_its_leader_dies_in_the_roll_call() {
    roll("--converged --chunkservers 3", 3, Crash::BeforeTheCommit);
}

#[test]
fn a_converged_cluster_rolls_forward_and_back_and_its_leader_dies_after_the_commit() {
    roll("--converged --chunkservers 3", 4, Crash::AfterTheCommit);
}

#[test]
fn dev_raises_the_level_of_a_directory_that_the_previous_release_made() {
    let Some(programs) = Programs::find() else { return };
    let mut cluster = programs.old_cluster("--masters 1");
    let mut model = Model::filled(&cluster, "vm", MIB);
    cluster.stop_dev(Signal::TERM);
    cluster.program.clone_from(&programs.new);
    cluster.start_dev("");
    assert_eq!(cluster.cli("upgrade status")["level"], 2);
    model.check(&cluster);
    cluster.stop_dev(Signal::TERM);
    cluster.program = programs.old;
    cluster.try_cli("dev --dir .").fails_naming(&["version 2", "upgrade Cairn"]);
}

#[test]
fn disks_of_the_previous_release_get_a_write_ahead_area_that_survives_a_crash() {
    let Some(programs) = Programs::find() else { return };
    let mut cluster = Cluster::empty();
    cluster.program = programs.old;
    cluster.start_dev(crashes::WITH_WRITE_AHEAD);
    let models = crashes::crowd(&cluster);
    cluster.stop_dev(Signal::TERM);
    cluster.program = programs.new;
    cluster.start_dev("");
    crashes::crash_while_packed_and_paged(&mut cluster, models);
}

/// The binaries of the previous release and of this one.
pub struct Programs {
    old: PathBuf,
    pub new: PathBuf,
}

impl Programs {
    pub fn find() -> Option<Self> {
        let Some(old) = std::env::var_os("CAIRN_PREVIOUS") else {
            let test = thread::current().name().unwrap_or("a test").to_owned();
            let why = "CAIRN_PREVIOUS does not name the binary from scripts/build-previous";
            writeln!(std::io::stderr(), "\n*** SKIPPED, because {why}: {test} ***").ok();
            return None;
        };
        Some(Self { old: old.into(), new: env!("CARGO_BIN_EXE_cairn").into() })
    }

    pub fn old_cluster(&self, flags: &str) -> Cluster {
        let mut cluster = Cluster::empty();
        cluster.program.clone_from(&self.old);
        cluster.start_dev(&format!("{flags} --disk-size 2G"));
        cluster
    }
}

/// When the leading master and the command are killed, in the middle of `upgrade finish`.
#[derive(Clone, Copy)]
enum Crash {
    BeforeTheCommit,
    AfterTheCommit,
}

/// Uses a volume as QEMU does with `reconnect-delay`: the old gateway cannot keep its connections,
/// so after losing one it connects again and repeats its writes.
struct Guest {
    stop: Arc<AtomicBool>,
    /// Yields the contents, the longest that any I/O can have taken, and the connections lost.
    thread: JoinHandle<(Model, Duration, usize)>,
}

impl Guest {
    fn start(cluster: &Cluster, mut model: Model) -> Self {
        let (mut nbd, socket) = (cluster.connect(&model.name), cluster.path("nbd.sock"));
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            let (mut longest, mut lost) = (Duration::ZERO, 0);
            while !stopped.load(Relaxed) {
                let began = Instant::now();
                while model.exercise(&mut nbd).is_err() {
                    (nbd, lost) = (Nbd::connect(&socket, &model.name).unwrap(), lost + 1);
                    model.repeat_unanswered(&mut nbd);
                }
                longest = longest.max(began.elapsed());
                thread::sleep(Duration::from_millis(10));
            }
            (model, longest, lost)
        });
        Self { stop, thread }
    }

    fn finish(self, cluster: &Cluster, gateway_restarts: usize) {
        self.stop.store(true, Relaxed);
        let (mut model, longest, lost) = self.thread.join().expect("the load has failed");
        model.check(cluster);
        println!("the longest I/O on {} took {longest:.0?}", model.name);
        assert!(longest <= LONGEST_IO, "an I/O on {} took {longest:?}", model.name);
        assert_eq!(lost, gateway_restarts, "connections that were lost");
    }
}

/// Writes and verifies through a vhost-user export for as long as `work` takes.
fn under_load(vmm: &mut Vmm, work: impl FnOnce() + Send) {
    let (mut rng, mut longest) = (Rng::with_seed(1), Duration::ZERO);
    thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            let (sector, data) = (rng.u64(8..4096), noise(&mut rng, 4096));
            let began = Instant::now();
            assert_eq!(vmm.write(sector, &data), OK);
            let written = Instant::now();
            assert!(vmm.read(sector, 4096) == data);
            longest = longest.max(written - began).max(written.elapsed());
        }
    });
    println!("the longest I/O through the export took {longest:.0?}");
    assert!(longest <= LONGEST_IO, "an I/O through the export took {longest:?}");
}

/// The state of one rolling upgrade test.
struct Upgrade {
    cluster: Cluster,
    programs: Programs,
    rng: Rng,
    gateway: String,
    gateway_restarts: usize,
    /// A volume that only commands use, and its snapshots and clones.
    quiet: Model,
    kept: Vec<Model>,
}

fn roll(flags: &str, seed: u64, crash: Crash) {
    let Some(programs) = Programs::find() else { return };
    let cluster = programs.old_cluster(flags);
    for master in cluster.names("master") {
        // So that each release also loads Raft snapshots that the other has made.
        cluster.configure(&master, "master", "snapshot_after_entries", 32);
    }
    let guests = [("vm", ""), ("coded", "--redundancy rs2+1")]
        .map(|(name, flags)| Guest::start(&cluster, Model::blank(&cluster, name, 16 * MIB, flags)));
    let export = Export::start(&cluster, "disk", "demo");
    let mut vmm = Vmm::running(&export);
    assert_eq!(vmm.write(0, &[7; 4096]), OK);
    let quiet = Model::filled(&cluster, "quiet", MIB);
    let gateway = cluster.names("gateway").pop().unwrap_or("storage-1".into());
    let (rng, kept) = (Rng::with_seed(seed), Vec::new());
    let mut upgrade = Upgrade { cluster, programs, rng, gateway, gateway_restarts: 0, quiet, kept };
    let (old, new) = (upgrade.programs.old.clone(), upgrade.programs.new.clone());

    upgrade.use_both_command_lines();
    upgrade.cluster.try_cli("upgrade finish").fails_naming(&["level 1", "master-1", OLD_RELEASE]);
    under_load(&mut vmm, || {
        [&new, &old, &new].into_iter().for_each(|program| upgrade.install_everywhere(program));
    });

    let cluster = &upgrade.cluster;
    let holder = cluster.cli("volume info demo")["holder"].text().to_owned();
    cluster.try_cli("upgrade finish").fails_naming(&[&holder, "volume demo", OLD_RELEASE]);
    export.end(Signal::KILL);
    cluster.try_cli("upgrade finish").fails_naming(&[&holder, "does not answer"]);
    let export = Export::start(cluster, "disk", "demo");
    vmm.reconnect(&export);
    assert_eq!(vmm.read(0, 4096), [7; 4096]);
    let status = cluster.cli("upgrade status");
    assert_eq!(
        [&status["level"], &status["level_max"], &status["obstacles"]],
        [&json!(1), &json!(2), &json!([])]
    );

    under_load(&mut vmm, || {
        upgrade.finish_despite(crash);
        upgrade.check_that_the_old_release_is_refused();
    });
    guests.into_iter().for_each(|guest| guest.finish(&upgrade.cluster, upgrade.gateway_restarts));

    upgrade.cluster.crash_and_restart();
    upgrade.kept.iter_mut().for_each(|model| model.check(&upgrade.cluster));
    assert_eq!(upgrade.cluster.cli("scrub --wait")["lost_blocks"], 0);
}

impl Upgrade {
    /// Restarts every daemon in a new order, and uses the cluster after each.
    fn install_everywhere(&mut self, program: &Path) {
        let mut names = self.cluster.names("");
        self.rng.shuffle(&mut names);
        println!("installing {program:?} on {names:?}");
        let (is_new, count) = (program == self.programs.new, names.len());
        for (nth, name) in (1..).zip(&names) {
            self.stop(name);
            self.start(name, program);
            self.use_both_command_lines();
            if nth == count / 2 {
                let still_old = if is_new { &names[count - 1] } else { name };
                self.check_unfinished(still_old, if is_new { name } else { &names[count - 1] });
            }
        }
    }

    /// Follows the guide, except that a gateway's clients stay.
    fn stop(&mut self, name: &str) {
        eventually(&format!("{name} is safe to stop"), || {
            let answer = self.cluster.try_cli(&format!("node safe-to-stop {name} --json")).stdout;
            serde_json::from_str(&answer).is_ok_and(|answer: serde_json::Value| {
                answer["reasons"].items().iter().all(|it| it.text().starts_with("Clients use"))
            })
        });
        send_signal(self.cluster.pid(name), Signal::TERM);
        self.cluster.await_end(name);
        self.gateway_restarts += usize::from(name == self.gateway);
    }

    fn start(&mut self, name: &str, program: &Path) {
        self.cluster.install(name, program);
        self.cluster.restart(name);
        let version =
            if program == self.programs.new { cairn_protocol::VERSION } else { OLD_RELEASE };
        eventually(&format!("{name} runs {version}"), || {
            let node = self.cluster.node(name);
            node["version"] == version && node["state"] == "up"
        });
        self.cluster.await_health("ok");
    }

    /// Each release's command line changes metadata, and reads what the other's has written.
    fn use_both_command_lines(&mut self) {
        let Self { cluster, programs, quiet, kept, .. } = self;
        let [writer, reader] = match kept.len() % 2 {
            0 => [&programs.old, &programs.new],
            _ => [&programs.new, &programs.old],
        };
        let name = format!("copy{}", kept.len());
        quiet.mutate(cluster);
        cluster.program.clone_from(writer);
        cluster.cli(&format!("snapshot create quiet@{name}"));
        cluster.cli(&format!("volume clone quiet@{name} {name}"));
        cluster.program.clone_from(reader);
        cluster.cli(&format!("volume export {name} {name}.img"));
        assert!(fs::read(cluster.path(&format!("{name}.img"))).unwrap() == quiet.bytes);
        cluster.cli(&format!("snapshot delete quiet@{name} --yes"));
        cluster.program.clone_from(&programs.new);
        kept.push(quiet.named(&name));
    }

    fn check_unfinished(&self, old: &str, new: &str) {
        let cluster = &self.cluster;
        let status = cluster.cli("upgrade status");
        assert_eq!([&status["level"], &status["level_max"]], [1, 1], "{status}");
        for (name, release, level_max) in [(old, OLD_RELEASE, 1), (new, cairn_protocol::VERSION, 2)]
        {
            let node = status["nodes"].items().iter().find(|node| node["name"] == name).unwrap();
            assert_eq!((node["release"].text(), node["level_max"].number()), (release, level_max));
        }
        cluster
            .try_cli("upgrade finish")
            .fails_naming(&[&format!("{old} runs release {OLD_RELEASE}")]);
        for line in ["status", "doctor --cluster"] {
            let report = cluster.try_cli(line).ok();
            assert!(report.contains("upgrade from level 1 to 2 is unfinished"), "{report}");
        }
    }

    fn finish_despite(&mut self, crash: Crash) {
        let (leader, old, new) =
            (self.cluster.leader(), self.programs.old.clone(), self.programs.new.clone());
        let follower = self.cluster.names("master").into_iter().find(|it| *it != leader).unwrap();
        let audit = self.cluster.path(&format!("{leader}/audit.log"));
        let calls =
            || fs::read_to_string(&audit).unwrap_or_default().matches("FinishUpgrade").count();
        let calls_before = calls();
        if let Crash::BeforeTheCommit = crash {
            // The leader's check of every node's release then waits for this follower.
            self.stop(&follower);
        }
        let mut command = self.cluster.command();
        command.args(["upgrade", "finish"]);
        let command = Process::logging_to(&self.cluster.path("finish.log"), &mut command);
        let began = Instant::now();
        while !match crash {
            Crash::BeforeTheCommit => calls() > calls_before,
            Crash::AfterTheCommit => self.cluster.log(&leader).contains("level has been raised"),
        } {
            assert!(began.elapsed() < crate::harness::TIMEOUT, "{}", self.cluster.log("finish"));
            thread::sleep(Duration::from_millis(2));
        }
        self.cluster.kill(&leader);
        drop(command);
        if let Crash::BeforeTheCommit = crash {
            // Nothing has been raised, so both may still go back.
            self.cluster.install(&follower, &old);
            self.cluster.restart(&follower);
            self.start(&leader, &old);
            self.use_both_command_lines();
            for name in [&leader, &follower] {
                self.stop(name);
                self.start(name, &new);
            }
        } else {
            self.start(&leader, &new);
            assert_eq!(self.cluster.cli("upgrade status")["level"], 2);
        }
        assert_eq!(self.cluster.cli("upgrade finish")["level"], 2);
        // The previous release named no failure domains, and the nodes do share this machine.
        let problems = self.cluster.status()["problems"].take();
        let only =
            problems.as_array().unwrap().iter().map(|it| it.to_string().contains("one machine"));
        assert!(only.eq([true]), "{problems}");
    }

    fn check_that_the_old_release_is_refused(&mut self) {
        let (old, new) = (self.programs.old.clone(), self.programs.new.clone());
        let refusal = ["release 0.1.0 supports only level 1", "upgraded to level 2"];
        let store = self.cluster.names("").into_iter().rfind(|it| self.cluster.disk(it).0.exists());
        for name in ["master-1".to_owned(), store.unwrap()] {
            self.stop(&name);
            let disk = self.cluster.disk(&name).0;
            let changed = || disk.metadata().ok().map(|disk| disk.modified().unwrap());
            let before = changed();
            self.cluster.program.clone_from(&old);
            self.cluster.try_cli(&format!("node --config {name}.toml")).fails_naming(
                match before {
                    Some(_) => &refusal,
                    None => &["its format is version \"2\"", "upgrade Cairn"],
                },
            );
            assert_eq!(changed(), before, "the old release wrote to {disk:?}");
            self.cluster.program.clone_from(&new);
            self.start(&name, &new);
        }
        self.cluster.cli("metadata backup masters.backup");
        self.cluster.program.clone_from(&old);
        for line in [
            "status",
            "volume delete quiet --yes",
            "master remove master-1",
            "export vhost-user quiet --socket old.sock",
        ] {
            self.cluster.try_cli(line).fails_naming(&refusal);
        }
        self.cluster
            .try_cli("metadata restore masters.backup --config master-1.toml")
            .fails_naming(&["format version 2"]);
        self.cluster.program = new;
        self.quiet.check(&self.cluster);
    }
}
