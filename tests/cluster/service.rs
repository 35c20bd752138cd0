//! The operator's rules for links, the blacklist, the SLA monitor and the watchdog.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::Value;

use crate::harness::{Cluster, Json, Load, MIB, Model, Nbd, Relay, TIMEOUT, eventually};

/// The reasons of a node's events of one kind.
pub fn events(cluster: &Cluster, node: &str, kind: &str) -> Vec<String> {
    let events = cluster.cli_list("events --last 4096");
    let wanted = events.iter().filter(|event| event["node"] == node && event["kind"] == kind);
    wanted.map(|event| event["reason"].text().to_owned()).collect()
}

#[track_caller]
pub fn await_event(cluster: &Cluster, node: &str, kind: &str, words: &str) {
    eventually(&format!("{node} has an event {kind} with {words:?}"), || {
        events(cluster, node, kind).iter().any(|reason| reason.contains(words))
    });
}

/// Repeats `step` on another thread for as long as `work` takes.
fn meanwhile(mut step: impl FnMut() + Send, work: impl FnOnce()) {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                step();
            }
        });
        let _done = Done(&done);
        work();
    });
}

fn put(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path.with_extension("new"), text).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

/// The statistics that a node's watchdog reads for one interface, as mlx5 gives them.
pub struct PauseCounters<'a> {
    cluster: &'a Cluster,
    node: &'a str,
    interface: &'a str,
    seconds: u64,
}

impl<'a> PauseCounters<'a> {
    /// Gives a node a fast watchdog from its next start, with these further settings.
    pub fn configure(cluster: &Cluster, node: &str, settings: &str) {
        let path = cluster.path(&format!("{node}.toml"));
        let section = format!(
            "\n[watchdog]\nstatistics = 'statistics/{node}'\ninterval = '200ms'\n\
             storm_after = '500ms'\ncalm_after = '600ms'\n{settings}\n"
        );
        fs::write(&path, fs::read_to_string(&path).unwrap() + &section).unwrap();
    }

    pub fn new(cluster: &'a Cluster, node: &'a str, interface: &'a str) -> Self {
        Self { cluster, node, interface, seconds: 0 }
    }

    fn add(&mut self, seconds: u64) {
        self.seconds += seconds;
        let (frames, us) = (self.seconds * 1500, self.seconds * 1_000_000);
        let text = format!(
            "NIC statistics:\n     rx_packets: 81\n     rx_prio3_pause: {frames}\n     \
             rx_prio3_pause_duration: {us}\n     tx_prio3_pause: 0\n"
        );
        put(&self.cluster.path(&format!("statistics/{}/{}", self.node, self.interface)), &text);
    }

    fn await_readings(&self, count: f64) {
        let readings = || self.cluster.metric(self.node, "cairn_watchdog_readings_total");
        let goal = readings() + count;
        eventually("the watchdog reads on", || readings() >= goal);
    }

    /// Adds a short burst of pauses. The watchdog must count it, but not report a storm.
    pub fn burst(&mut self) {
        self.add(0);
        self.await_readings(2.0);
        self.add(5);
        self.await_readings(5.0);
        assert_eq!(self.cluster.metric(self.node, "cairn_watchdog_pause_seconds_total"), 5.0);
        assert!(!self.cluster.log(self.node).contains("PFC storm"));
    }

    pub fn storm_during(&mut self, work: impl FnOnce()) {
        let pause = || {
            self.add(1);
            thread::sleep(Duration::from_millis(50));
        };
        meanwhile(pause, work);
    }
}

#[test]
fn a_daemon_tells_a_storm_from_a_burst_and_reports_drift_and_retransmissions() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    let (node, root) = ("blockserver-1", cluster.path("sys/class"));
    let port = root.join("infiniband/mlx5_0/ports/1");
    put(&port.join("gids/3"), "0000:0000:0000:0000:0000:ffff:7f00:0001\n");
    put(&port.join("gid_attrs/ndevs/3"), "cairn-nic\n");
    put(&port.join("hw_counters/packet_seq_err"), "0\n");
    put(&root.join("net/cairn-nic/mtu"), "9000\n");
    PauseCounters::configure(&cluster, node, "sysfs = 'sys'\nmtu = 9000\ndrift_interval = '100ms'");
    cluster.kill(node);
    let started = cluster.log(node).matches("started").count();
    cluster.restart(node);
    eventually("it has started", || cluster.log(node).matches("started").count() > started);

    let mut pauses = PauseCounters::new(&cluster, node, "cairn-nic");
    pauses.burst();
    put(&root.join("net/cairn-nic/mtu"), "1500\n");
    put(&port.join("hw_counters/packet_seq_err"), "4000\n");
    pauses.storm_during(|| {
        await_event(&cluster, node, "storm", "cairn-nic");
        let is_shown =
            || cluster.status()["problems"].to_string().contains("cairn-nic is in a PFC storm");
        eventually("the status shows it", is_shown);
    });
    await_event(&cluster, node, "storm-over", "cairn-nic");
    await_event(&cluster, node, "drift", "the MTU of cairn-nic is 1500, and should be 9000");
    await_event(&cluster, node, "retransmissions", "4000 packets");
}

/// Waits until the BlockServers' links to `store` are on TCP by the operator's choice, or none is,
/// and all other links are on shared memory.
#[track_caller]
fn await_links(cluster: &Cluster, store: &str, is_moved: bool) {
    eventually("the links follow the rule", || {
        let links = cluster.cli_list("link list");
        let is_right = |link: &Value| match is_moved && link["to"] == store {
            true => link["transport"] == "tcp" && link["reason"].text().contains("operator"),
            false => link["transport"] == "shm",
        };
        links.iter().any(|link| link["to"] == store) && links.iter().all(is_right)
    });
}

fn owners(cluster: &Cluster, volume: &str) -> Vec<Value> {
    let info = cluster.cli(&format!("volume info {volume}"));
    info["segments"].items().iter().map(|segment| segment["blockserver"].clone()).collect()
}

#[test]
fn an_operator_s_choices_take_effect_under_load_and_outlast_restarts_and_the_leader() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let (load, store) = (Load::on_new_volume(&cluster), "chunkserver-2");
    let moved = cluster.cli("link failover --all");
    assert!(
        moved.items().len() >= 4 && moved.items().iter().all(|link| link["transport"] == "tcp")
    );
    load.await_progress();
    cluster.cli("link restore --all");
    cluster.cli(&format!("link failover --to {store}"));
    await_links(&cluster, store, true);
    await_event(&cluster, "blockserver-1", "link-to-tcp", "the operator's choice");
    await_event(&cluster, "blockserver-1", "link-restored", "shm");
    let entries = cluster.cli("blacklist add blockserver-2 --for 1h");
    assert!((3500..=3600).contains(&entries[0]["expires_in_s"].number()), "{entries}");
    eventually("its segments have left", || owners(&cluster, "vm") == ["blockserver-1"; 4]);

    cluster.try_cli("blacklist add blockserver-1").fails_naming(&["the last blockserver"]);
    cluster.try_cli("blacklist add gateway-1").fails_naming(&["neither a blockserver"]);
    cluster.try_cli("blacklist add blockserver-2 --for 0").fails_naming(&["--for"]);
    cluster.try_cli("blacklist remove blockserver-1").fails_naming(&["not on the blacklist"]);
    cluster.try_cli("link failover --from nobody").fails_naming(&["no node", "cairn node list"]);
    cluster.try_cli("link failover").fails_naming(&["--all"]);

    let leader = cluster.leader();
    cluster.kill_all(&[leader, store.to_owned()]);
    cluster.restart(store);
    eventually("it is called again", || {
        load.await_progress();
        let links = cluster.try_cli("link list").stdout;
        links.contains(store)
    });
    await_links(&cluster, store, true);
    assert_eq!(cluster.metric(store, "cairn_fabric_fallbacks_total"), 0.0);
    assert_eq!(cluster.cli("blacklist list")[0]["node"], "blockserver-2");
    assert_eq!(events(&cluster, "blockserver-2", "blacklisted"), ["the operator's choice"]);
    assert_eq!(cluster.cli("blacklist remove blockserver-2").items().len(), 0);
    cluster.cli(&format!("link restore --to {store}"));
    await_links(&cluster, store, false);

    // Each of the three ChunkServers has a replica of every chunk.
    let reads = || cluster.metric("chunkserver-3", "cairn_chunkserver_reads_total");
    cluster.cli("blacklist add chunkserver-3");
    eventually("a blacklisted ChunkServer is not read", || {
        let before = reads();
        load.await_progress();
        reads() == before
    });
    load.finish(&cluster);
}

#[test]
fn a_slow_blockserver_is_blacklisted_on_the_reports_of_three_clients_and_not_of_one() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    for (key, value) in [
        ("slow_io_after", "700ms"),
        ("blacklist_for", "3s"),
        ("blockserver_dead_after", "60s"),
        ("balance_after", "1h"),
    ] {
        cluster.configure("master-1", "master", key, value);
    }
    cluster.configure("master-1", "master", "blacklist_ios", 3);
    cluster.kill("master-1");
    cluster.restart("master-1");
    let slow = "blockserver-1";
    let relay = Relay::<Duration>::interpose(&mut cluster, slow);
    let sockets = [cluster.path("nbd.sock"), cluster.add_gateway("g2"), cluster.add_gateway("g3")];
    let mut clients = [0, 1, 2].map(|nth| {
        let mut model = Model::blank(&cluster, &format!("v{nth}"), 4 * MIB, "");
        let mut nbd = Nbd::connect(&sockets[nth], &model.name).unwrap();
        // The first segment goes to one BlockServer, and the second to the other.
        [0, 2 * MIB].into_iter().for_each(|offset| model.write(&mut nbd, offset, 4096));
        (model, nbd)
    });
    let exercise = |(model, nbd): &mut (Model, Nbd)| {
        model.exercise(nbd).unwrap();
        thread::sleep(Duration::from_millis(50));
    };
    let [first, second, third] = &mut clients;
    let slow_ios = || {
        let sla = cluster.cli("sla");
        let row = sla["volumes"].items().iter().find(|row| row["volume"] == "v0").cloned();
        row.map_or(0, |row| row["slow"].number())
    };
    let one_and_then_three = || {
        // Half of each batch of twelve requests is slow, so these span five heartbeats or so.
        eventually("one client keeps complaining", || slow_ios() >= 30);
        assert_eq!(events(&cluster, slow, "blacklisted"), [""; 0]);
        let has_left =
            || (0..3).all(|nth| owners(&cluster, &format!("v{nth}")).iter().all(|o| o != slow));
        let both =
            || meanwhile(|| exercise(third), || eventually("its segments have left", has_left));
        meanwhile(|| exercise(second), both);
    };
    *relay.lock() = Duration::from_secs(1);
    meanwhile(|| exercise(first), one_and_then_three);
    await_event(&cluster, slow, "blacklisted", "clients g2, g3, gateway-1");
    assert_eq!(cluster.status()["failovers"], 0);
    let sla = cluster.cli("sla");
    let link =
        sla["links"].items().iter().find(|row| row["from"] == "gateway-1" && row["to"] == slow);
    assert!(
        link.is_some_and(|row| row["slow"].number() > 0 && row["max_us"].number() > 700_000),
        "{sla}"
    );

    // Latency has recovered, since no I/O would end if it still depended on that server.
    *relay.lock() = TIMEOUT * 2;
    for (model, nbd) in &mut clients {
        model.exercise(nbd).unwrap();
        model.check_on(nbd);
    }
    await_event(&cluster, slow, "unblacklisted", "expired");
    assert_eq!(cluster.cli("blacklist list").items().len(), 0);
}

#[test]
fn the_leader_counts_each_volume_s_requests_and_bytes() {
    let cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    cluster.cli("volume create vm --size 64M");
    let (mut vm, mut demo) = (cluster.connect("vm"), cluster.connect("demo"));
    // A request counts once though it spans two segments, or reaches no server at all.
    vm.write(2 * MIB - 4096, &[1; 8192]).unwrap();
    vm.write(100, &[2; 12]).unwrap();
    vm.read(2 * MIB - 512, 1024).unwrap();
    vm.trim(0, 16 * MIB).unwrap();
    vm.write(64 * MIB, &[3; 512]).unwrap_err();
    demo.read(0, 4096).unwrap();
    for (volume, op, operations, bytes) in [
        ("vm", "write", 2, 8204),
        ("vm", "read", 1, 1024),
        ("vm", "trim", 1, 16 * MIB),
        ("demo", "read", 1, 4096),
        ("demo", "write", 0, 0),
    ] {
        for (name, total) in [("operations", operations), ("bytes", bytes)] {
            let labels = format!("volume=\"{volume}\",op=\"{op}\"");
            let line = format!("cairn_volume_io_{name}_total{{{labels}}} {total}\n");
            eventually(&line, || cluster.metrics("master-1").contains(&line));
        }
    }
}

#[test]
fn a_chunkserver_that_answers_slowly_is_found_and_gets_no_new_chunk() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 4");
    cluster.configure("master-1", "master", "balance_after", "0s");
    cluster.configure("master-1", "master", "balance_interval", "1h");
    cluster.configure("master-1", "master", "slow_chunkserver_for", "1h");
    cluster.kill("master-1");
    cluster.restart("master-1");
    let slow = "chunkserver-2";
    let relay = Relay::<Duration>::interpose(&mut cluster, slow);
    cluster.await_health("ok");
    *relay.lock() = Duration::from_millis(150);
    // An owner avoids a slow disk for a while by itself, but a new volume's owner tries it again.
    let mut made = 0;
    eventually("the masters find it", || {
        made += 1;
        let mut model = Model::filled(&cluster, &format!("v{made}"), MIB / 16);
        model.mutate(&cluster);
        !events(&cluster, slow, "slow-chunkserver").is_empty()
    });
    let model = Model::filled(&cluster, "later", 8 * MIB);
    assert_eq!(cluster.disk(slow).count(&model.sample(16)), 0);
}
