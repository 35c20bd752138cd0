//! Link fail-over, tested in the guest: RoCE fails in several ways under fio, while TCP works.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use super::{OWNER, SCRIPTS, STORES, await_link, sample};
use crate::{
    harness::{Cluster, Json, Process, eventually, run, send_signal, tool},
    service::{PauseCounters, await_event, events},
};

const CYCLES: usize = 20;

fn roce(words: &str) {
    run(std::process::Command::new(format!("{SCRIPTS}/soft-roce")).args(words.split(' '))).ok();
}

/// A fio that writes and verifies until stopped, at a rate that leaves the emulated CPUs to others.
struct Fio(Process);

impl Fio {
    fn start(cluster: &Cluster, offset: &str) -> Self {
        let mut command = tool(&format!(
            "fio --thread --name=storm --ioengine=nbd --uri={} --rw=randwrite --offset={offset} \
             --size=256M --bssplit=4k/60:20k/30:64k/10 --iodepth=4 --rate_iops=40 --verify=crc32c \
             --verify_backlog=4 --verify_fatal=1 --output-format=json --output=storm.json",
            cluster.uri("demo")
        ));
        let written = || cluster.metric(OWNER, "cairn_blockserver_written_bytes_total");
        let before = written();
        let fio =
            Process::logging_to(&cluster.path("fio.log"), command.current_dir(cluster.path("")));
        eventually("fio writes", || written() > before);
        Self(fio)
    }

    fn finish(mut self, cluster: &Cluster) {
        assert_eq!(self.0.ended(), None, "{}", cluster.log("fio"));
        send_signal(self.0.pid(), Signal::INT);
        self.0.wait("fio");
        let report = fs::read_to_string(cluster.path("storm.json")).unwrap();
        let report: Value = serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
        let job = &report["jobs"][0];
        let (verified, longest_ms) =
            (job["read"]["total_ios"].number(), job["write"]["lat_ns"]["max"].number() / 1_000_000);
        println!("fio verified {verified} writes, of which the longest took {longest_ms} ms");
        assert!(job["error"] == 0 && verified > 0, "{job}");
    }
}

/// Waits until this many of the BlockServer's links are on RDMA. Metrics cost less than commands.
#[track_caller]
fn await_on_rdma(cluster: &Cluster, links: usize) {
    eventually(&format!("{links} links are on RDMA"), || {
        let on = |transport| sample(cluster, OWNER, &format!("links{{transport=\"{transport}\"}}"));
        on("rdma") == links as u64
    });
}

fn restart(cluster: &mut Cluster, nodes: &[&str]) {
    cluster.kill_all(&nodes.iter().map(|&node| node.to_owned()).collect::<Vec<_>>());
    nodes.iter().for_each(|node| cluster.restart(node));
}

fn configure(cluster: &Cluster, settings: &[(&str, &str)]) {
    settings.iter().for_each(|&(key, value)| cluster.configure(OWNER, "rdma", key, value));
}

/// The kernel's count of each kind of RDMA object, and the daemons' descriptors and threads.
fn count_resources(cluster: &Cluster) -> (Vec<u64>, f64) {
    let devices: Value = serde_json::from_str(&cluster.tool("rdma -j resource show")).unwrap();
    let count = |kind: &str| devices.items().iter().map(|device| device[kind].number()).sum();
    let held = |node: &&str| {
        cluster.metric(node, "process_open_fds") + cluster.metric(node, "process_threads")
    };
    (["qp", "cq", "mr", "pd"].map(count).into(), STORES.iter().chain(&[OWNER]).map(held).sum())
}

/// The NIC's own timeout stays long, so the probes must find each fault.
pub fn links_fail_over_in_every_storm_and_return(cluster: &mut Cluster, done: impl Fn(&str)) {
    configure(
        cluster,
        &[
            ("probe_timeout", "100ms"),
            ("probe_interval", "40ms"),
            ("idle_probe_interval", "200ms"),
            ("probe_successes", "1"),
            ("latency_max", "400ms"),
            ("retry_after", "50ms"),
            ("hold_down_max", "100ms"),
        ],
    );
    PauseCounters::configure(cluster, OWNER, "");
    roce("storm");
    restart(cluster, &[OWNER]);
    await_link(cluster, STORES[0], "tcp", &["RoCE packets do not get through"]);
    roce("calm");
    await_on_rdma(cluster, STORES.len());
    let before = count_resources(cluster);
    done("a storm at connection time");

    let fio = Fio::start(cluster, "256M");
    for cycle in 0..CYCLES {
        roce(match cycle {
            1 | 10 => "trickle",
            2 => "large",
            _ => "storm",
        });
        await_on_rdma(cluster, 0);
        roce("calm");
        await_on_rdma(cluster, STORES.len());
    }
    done("cycles");

    let mut pauses = PauseCounters::new(cluster, OWNER, "v0");
    pauses.burst();
    pauses.storm_during(|| {
        eventually("the watchdog has moved the links", || {
            let links = cluster.cli_list("link list");
            let moved = links.iter().filter(|link| link["reason"] == "v0 is in a PFC storm");
            moved.count() == STORES.len()
        });
    });
    await_on_rdma(cluster, STORES.len());
    fio.finish(cluster);
    assert!(
        events(cluster, OWNER, "link-to-tcp")
            .iter()
            .any(|reason| reason.contains("probes go unanswered"))
    );
    assert_eq!(cluster.metric(OWNER, "cairn_fabric_bad_frames_total"), 0.0);
    // A queue pair keeps the keys that it has used, so the count is taken on fresh ones.
    for (position, links) in [("storm", 0), ("calm", STORES.len())] {
        roce(position);
        await_on_rdma(cluster, links);
    }
    eventually(&format!("no more is held than {before:?}"), || {
        // A link between ChunkServers, for a repair, has a queue pair at each end.
        let links = cluster.cli_list("link list");
        let repairs = links.iter().filter(|link| STORES.contains(&link["from"].text())).count();
        let (objects, handles) = count_resources(cluster);
        println!("{objects:?} and {handles} against {before:?}, with {repairs} links for repairs");
        objects[0] <= before.0[0] + 2 * repairs as u64
            && (objects[1..].iter().zip(&before.0[1..])).all(|(now, then)| now <= then)
            && handles <= before.1 + 2.0 * repairs as f64 + 4.0
    });
}

/// Waits until all of the BlockServer's links are on RDMA, over just these paths.
#[track_caller]
fn await_paths(cluster: &Cluster, paths: &[u8]) {
    let paths: Vec<_> = paths.iter().map(|n| format!("10.77.{n}.1 > 10.77.{n}.2")).collect();
    eventually(&format!("the links take {paths:?}"), || {
        let links = cluster.cli_list("link list");
        let own = links.iter().filter(|link| link["from"] == OWNER);
        let mut taken: Vec<_> = own.map(|link| link["path"].text().to_owned()).collect();
        let count = taken.len();
        taken.sort();
        taken.dedup();
        count == STORES.len() && taken == paths
    });
}

/// `configs` are the ChunkServers' original configurations, from before any misconfiguration.
pub fn links_use_the_other_port_when_one_fails(
    cluster: &mut Cluster,
    configs: &[toml::Table],
    done: impl Fn(&str),
) {
    roce("second");
    for (store, config) in STORES.iter().zip(configs) {
        cluster.replace_config(store, config);
        cluster.configure(store, "rdma", "address", vec!["10.77.0.2", "10.77.1.2"]);
    }
    cluster.configure(OWNER, "rdma", "address", vec!["10.77.0.1", "10.77.1.1"]);
    // A link that left its port by mistake would stay away, so the probes get a long timeout.
    configure(
        cluster,
        &[("probe_timeout", "600ms"), ("latency_max", "240ms"), ("hold_down_max", "2s")],
    );
    PauseCounters::configure(cluster, STORES[0], "response = 'shutdown'\nshutdown_for = '2s'");
    restart(cluster, &[&STORES[..], &[OWNER]].concat());
    await_link(cluster, STORES[0], "rdma", &[]);
    let fio = Fio::start(cluster, "512M");
    await_paths(cluster, &[0, 1]);
    done("two ports");

    roce("storm 0");
    await_paths(cluster, &[1]);
    let received = || {
        let counter = "/sys/class/infiniband/rxe3/ports/1/hw_counters/rcvd_pkts";
        fs::read_to_string(counter).unwrap().trim().parse::<u64>().unwrap()
    };
    let pulled = || STORES.map(|store| cluster.metric(store, "cairn_fabric_rdma_read_bytes_total"));
    let before = (received(), pulled());
    eventually("data goes on crossing the other path", || {
        received() > before.0 + 50 && pulled().iter().zip(before.1).all(|(&now, then)| now > then)
    });
    roce("calm");
    done("one path down");

    PauseCounters::new(cluster, STORES[0], "v3").storm_during(|| {
        await_event(cluster, STORES[0], "port-down", "v3");
        await_paths(cluster, &[0]);
    });
    eventually("v3 is up again", || {
        fs::read_to_string("/sys/class/net/v3/operstate").unwrap() == "up\n"
    });
    done("shutdown");

    // Probes return within their timeout, so the calls' latency is what moves the links.
    roce("delay 150");
    await_on_rdma(cluster, 0);
    roce("calm");
    await_on_rdma(cluster, STORES.len());
    fio.finish(cluster);
    println!("{}", cluster.try_cli("events --last 14").ok());
}
