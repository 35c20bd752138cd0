//! `cairn dev --rdma` on Soft-RoCE. One test boots a guest, and runs again inside it.

mod link_failover;
mod spdk;

use std::{fs, path::Path, process::Command, time::Instant};

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, remove_capability_from_bounding_set},
};
use serde_json::Value;

use crate::harness::{Cluster, Json, MIB, cairn, eventually, noise, run, tool};

/// Set only in the guest: the directory of the stub libraries that replace libmlx5.
const STUBS: &str = "CAIRN_TEST_STAND_INS";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest");
const STORES: [&str; 3] = ["chunkserver-1", "chunkserver-2", "chunkserver-3"];
const OWNER: &str = "blockserver-1";

#[test]
fn a_cluster_runs_on_soft_roce() {
    if let Some(stubs) = std::env::var_os(STUBS) {
        return in_the_guest(Path::new(&stubs));
    }
    let directory = tempfile::tempdir().unwrap();
    for build in ["SOUND", "WRONG_CRC", "WRONG_LAYOUT"] {
        let mut compiler = tool(&format!("cc -O2 -Wall -Werror -shared -fPIC -D{build} -o"));
        compiler.arg(directory.path().join(build)).arg(format!("{SCRIPTS}/mlx5-stand-in.c"));
        run(compiler.arg("-libverbs")).ok();
    }
    // fio takes long to load its libraries from the host, so that begins at once.
    let script =
        r#"fio --version & "$0"/soft-roce up && exec "$1" --nocapture rdma::a_cluster_runs"#;
    let mut guest = Command::new(format!("{SCRIPTS}/guest-run"));
    guest.current_dir(directory.path()).args(["-t", "900", "-m", "3072"]);
    guest.arg("-e").arg(format!("{STUBS}={}", directory.path().display()));
    guest.args(["-e", "CAIRN_LOG=info,buffers=trace", "--", "sh", "-c", script, SCRIPTS]);
    let output = guest.arg(std::env::current_exe().unwrap()).output().unwrap();
    let [report, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && report.contains("1 passed"), "{report}{errors}");
    println!("{report}");
}

#[test]
fn without_a_device_links_say_why_they_are_on_tcp() {
    let cluster =
        Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3 --rdma 127.0.0.1,127.0.0.2");
    assert!(cluster.cli_list("link list").iter().all(|link| link["transport"] != "rdma"));
    for store in STORES {
        await_link(&cluster, store, "tcp", &[]);
        let reason = link(&cluster, store)["reason"].text().to_owned();
        assert!(reason.contains("RDMA device") || reason.contains("libibverbs"), "{reason}");
        assert!(cluster.log(store).contains("serving over TCP"));
    }
    cluster.try_cli("nic qualify 127.0.0.1").fails_naming(&["does not qualify"]);
    run(cairn().args(["dev", "--rdma", "10.0.0.1:7701"])).fails_naming(&["no IP address"]);
}

#[test]
fn the_fabric_s_benchmark_reports_on_each_transport() {
    let report = run(cairn().args("bench fabric --sleep --time 20ms --json".split(' '))).ok();
    let report: Value = serde_json::from_str(&report).unwrap();
    let measured =
        report["transports"].items().iter().filter(|it| it["bytes_per_s"].as_f64() > Some(0.0));
    assert!(measured.map(|it| it["transport"].text()).eq(["memory", "shm", "tcp"]), "{report}");
    let line = "bench fabric --sleep --time 10ms --protection authenticated,encrypted";
    let protected = run(cairn().args(line.split(' '))).ok();
    assert!(
        protected.contains("tcp, authenticated") && protected.contains("tcp, encrypted"),
        "{protected}"
    );
    assert!(report["transports"][2]["cpu_us_per_1m"].as_f64() > Some(0.0));
    assert_eq!(report["transports"][2]["protection"], "encrypted");
    assert!(report["hand_off_us"].is_number() && report["crc32c_gb_per_s"].as_f64() > Some(0.0));
}

fn in_the_guest(stubs: &Path) {
    let began = Instant::now();
    let mut cluster = Cluster::dev(
        "--masters 1 --blockservers 1 --chunkservers 3 --disk-size 256M --rdma 10.77.0.1,10.77.0.2",
    );
    let done = |step: &str| println!("{step} after {:.0?}", began.elapsed());
    // An emulated CPU that shares its core is slow enough to pass for any fault.
    for node in STORES.into_iter().chain([OWNER]) {
        for (key, value) in [("timeout", "2s"), ("probe_timeout", "60s"), ("latency_max", "60s")] {
            cluster.configure(node, "rdma", key, value);
        }
    }
    cluster.configure(OWNER, "blockserver", "slow_replica_after", "20s");
    for key in ["blockserver_dead_after", "chunkserver_down_after"] {
        cluster.configure("master-1", "master", key, "30s");
    }
    done("first start");
    let configs = STORES.map(|store| cluster.config(store));
    cluster.crash_and_restart();
    cluster.await_health("ok");
    done("ready");
    fio_verifies_what_crossed_the_devices(&cluster);
    done("fio");
    // Encrypting has put the blocks in their units already.
    a_large_write_reaches_the_disk_uncopied(&cluster, "plain");
    done("encrypted");
    // Each link then has its ChunkServer's protection.
    cluster.configure(OWNER, "fabric", "protection", "connection");
    for store in STORES {
        cluster.configure(store, "fabric", "protection", "authenticated");
    }
    cluster.crash_and_restart();
    a_large_write_reaches_the_disk_uncopied(&cluster, "list");
    // Only its answers to commands are encrypted, since those keep the default.
    assert!(sample(&cluster, STORES[0], "copied_bytes_total{site=\"encrypting\"}") < MIB / 16);
    reads_are_gathered(&mut cluster, stubs);
    done("authenticated");
    for store in &STORES[1..] {
        cluster.configure(store, "fabric", "protection", "connection");
    }
    mlx5_keys_are_used_only_where_they_work(&mut cluster, stubs);
    done("mlx5");
    link_failover::links_fail_over_in_every_storm_and_return(&mut cluster, done);
    done("watchdog");
    each_misconfiguration_yields_tcp_and_its_cause(&mut cluster);
    done("causes");
    link_failover::links_use_the_other_port_when_one_fails(&mut cluster, &configs, done);
    done("delay");
    drop(cluster);
    let bench = "bench fabric --json --sleep --time 50ms --rdma 10.77.0.1,10.77.0.2";
    let report: Value = serde_json::from_str(&run(cairn().args(bench.split(' '))).ok()).unwrap();
    assert_eq!(report["transports"][3]["transport"], "rdma");
    done("bench");
}

/// The BlockServer's link to a ChunkServer, or null.
fn link(cluster: &Cluster, to: &str) -> Value {
    let links = cluster.cli_list("link list");
    let found = links.iter().find(|link| link["from"] == OWNER && link["to"] == to);
    found.cloned().unwrap_or_default()
}

/// Waits until a link is on `transport`. It keeps writing, since only a request opens a link.
#[track_caller]
fn await_link(cluster: &Cluster, to: &str, transport: &str, words: &[&str]) {
    let mut last = Value::Null;
    eventually(&format!("the link to {to} is on {transport}, for {words:?}"), || {
        cluster.connect("demo").write(0, &[1; 4096]).unwrap();
        let link = link(cluster, to);
        if link != last {
            println!("{link}");
            last = link.clone();
        }
        link["transport"] == transport
            && words.iter().all(|word| link["reason"].text().contains(word))
    });
}

/// One series of a metric of the fabric.
pub fn sample(cluster: &Cluster, daemon: &str, series: &str) -> u64 {
    let text = cluster.metrics(daemon);
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("cairn_fabric_{series} ")));
    value.unwrap_or_else(|| panic!("{daemon} has no {series}: {text}")).parse().unwrap()
}

fn pulled(cluster: &Cluster, daemon: &str, path: &str) -> u64 {
    sample(cluster, daemon, &format!("rdma_read_bytes_total{{path=\"{path}\"}}"))
}

/// Writes and verifies, and returns how many bytes.
fn fio(cluster: &Cluster, shape: &str) -> u64 {
    cluster.tool(&format!(
        "fio --name=verify --ioengine=nbd --uri={} --randseed=1 --verify=crc32c --verify_fatal=1 \
         --output-format=json --output=fio.json {shape}",
        cluster.uri("demo")
    ));
    let report: Value =
        serde_json::from_slice(&fs::read(cluster.path("fio.json")).unwrap()).unwrap();
    let job = &report["jobs"][0];
    let (read, written) = (job["read"]["io_bytes"].number(), job["write"]["io_bytes"].number());
    assert!(job["error"] == 0 && written > 0 && read >= written, "{read} of {written}");
    written
}

fn fio_verifies_what_crossed_the_devices(cluster: &Cluster) {
    STORES.iter().for_each(|store| await_link(cluster, store, "rdma", &[]));
    let packets = || {
        ["rxe0", "rxe1"].map(|device| {
            let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts");
            fs::read_to_string(path).unwrap().trim().parse::<u64>().unwrap()
        })
    };
    let before = packets();
    let bytes = fio(cluster, "--rw=write --bs=4M --size=8M --iodepth=2")
        + fio(
            cluster,
            "--rw=randwrite --size=6M --iodepth=8 --bssplit=512/25:1536/10:4k/25:20k/20:128k/15:1M/5 --blockalign=512",
        );
    // A packet holds 4 KiB at most. Three replicas are written, and one is read.
    let [at_owner, at_stores] = [0, 1].map(|side| (packets()[side] - before[side]) * 4096);
    assert!(at_stores >= 3 * bytes && at_owner >= bytes, "{at_stores} and {at_owner} for {bytes}");
    let links = cluster.cli_list("link list");
    assert!(links.iter().any(|link| link["from"] == "gateway-1" && link["transport"] != "rdma"));
    let status = cluster.node(STORES[0]);
    assert_eq!(status["rdma"], "rxe1, scatter by list, CRC by cpu");
}

/// The buffers in a daemon's log: whether RDMA filled each (or a disk wrote it), and its addresses.
fn buffers(log: &str) -> impl Iterator<Item = (bool, std::ops::Range<u64>)> {
    log.lines().filter(|line| line.contains(" buffers: ")).map(|line| {
        let after = |text| line.split_once(text).unwrap().1.split([' ', ')']).next().unwrap();
        let start = u64::from_str_radix(after("0x"), 16).unwrap();
        (line.contains("RDMA READ"), start..start + after("bytes=").parse::<u64>().unwrap())
    })
}

fn a_large_write_reaches_the_disk_uncopied(cluster: &Cluster, path: &str) {
    STORES.iter().for_each(|store| await_link(cluster, store, "rdma", &[]));
    let copied = |daemon| {
        let at = |site| sample(cluster, daemon, &format!("copied_bytes_total{{site=\"{site}\"}}"));
        ["staging", "joining", "layout"].map(at).iter().sum::<u64>()
    };
    cluster.await_health("ok");
    let before = (
        cluster.log(STORES[0]).len(),
        copied(OWNER),
        copied(STORES[0]),
        pulled(cluster, STORES[0], path),
        sample(cluster, OWNER, "sealed_bytes_total"),
    );
    let mut nbd = cluster.connect("demo");
    let data = noise(&mut fastrand::Rng::with_seed(1), MIB);
    nbd.write(64 * MIB, &data).unwrap();
    assert!(nbd.read(64 * MIB, MIB).unwrap() == data);

    let (mut filled, mut written_from_there) = (Vec::new(), 0);
    for (is_filled, range) in buffers(&cluster.log(STORES[0])[before.0..]) {
        if is_filled {
            filled.push(range);
        } else if let Some(source) = filled.iter().rfind(|it| it.contains(&range.start)) {
            // A write may gather several appends. The log has the address of the first.
            written_from_there += range.end.min(source.end) - range.start;
        } else {
            assert!(range.end - range.start < MIB / 16, "{range:x?} is in none of {filled:x?}");
        }
    }
    // The remainder at the end of a chunk may be too short to be worth an RDMA READ.
    let nearly_all = MIB - MIB / 16;
    assert!(
        written_from_there >= nearly_all
            && pulled(cluster, STORES[0], path) - before.3 >= nearly_all
    );
    assert!(copied(OWNER) - before.1 <= MIB / 16);
    assert_eq!(copied(STORES[0]), before.2);
    // The data is protected once for all three replicas. The gateway uses shared memory.
    assert_eq!((sample(cluster, OWNER, "sealed_bytes_total") - before.4) / MIB, 1);
    for node in STORES.into_iter().chain([OWNER]) {
        assert_eq!(sample(cluster, node, "bad_frames_total"), 0);
    }
}

/// Leaves the BlockServer running with the stub's keys, but restores its configuration file.
fn reads_are_gathered(cluster: &mut Cluster, stubs: &Path) {
    let gathered_by = |cluster: &Cluster, path| {
        STORES.iter().for_each(|store| await_link(cluster, store, "rdma", &[]));
        let (mut nbd, before) = (cluster.connect("demo"), pulled(cluster, OWNER, path));
        // A write that is split between two chunks is read in parts, as it is stored.
        eventually(&format!("a read has taken {path}"), || {
            let data = noise(&mut fastrand::Rng::new(), MIB / 2);
            nbd.write(80 * MIB, &data).unwrap();
            assert!(nbd.read(80 * MIB + 7, MIB / 2 - 99).unwrap() == data[7..data.len() - 92]);
            pulled(cluster, OWNER, path) > before + MIB / 2
        });
    };
    gathered_by(cluster, "gather_list");
    let plain = cluster.config(OWNER);
    cluster.configure(OWNER, "rdma", "mlx5_library", stubs.join("SOUND").to_str().unwrap());
    cluster.kill(OWNER);
    cluster.restart(OWNER);
    gathered_by(cluster, "gather_umr");
    fs::write(cluster.path(&format!("{OWNER}.toml")), plain.to_string()).unwrap();
    assert_eq!(cluster.metric(OWNER, "cairn_blockserver_damaged_reads_total"), 0.0);
}

fn restart_stores(cluster: &mut Cluster) {
    cluster.kill_all(&STORES.map(String::from));
    STORES.iter().for_each(|store| cluster.restart(store));
}

fn mlx5_keys_are_used_only_where_they_work(cluster: &mut Cluster, stubs: &Path) {
    let cases = [
        ("SOUND", "umr_crc", "scatter by umr, CRC by nic", ["passed", "passed"]),
        ("WRONG_CRC", "umr", "scatter by umr, CRC by cpu", ["passed", "failed"]),
        ("WRONG_LAYOUT", "list", "scatter by list, CRC by cpu", ["failed", "failed"]),
    ];
    for (store, (build, ..)) in STORES.iter().zip(cases) {
        cluster.configure(store, "rdma", "mlx5_library", stubs.join(build).to_str().unwrap());
    }
    restart_stores(cluster);
    STORES.iter().for_each(|store| await_link(cluster, store, "rdma", &[]));
    cluster.await_health("ok");
    // The self-tests have taken every path.
    const PATHS: [&str; 3] = ["list", "umr", "umr_crc"];
    let cluster = &*cluster;
    let by_path = |store| PATHS.map(|path| pulled(cluster, store, path));
    let before = STORES.map(by_path);
    let paths_used = |nth: usize| {
        let counts = PATHS.into_iter().zip(by_path(STORES[nth])).zip(before[nth]);
        counts.filter(|((_, now), then)| now > then).map(|((path, _), _)| path).collect::<Vec<_>>()
    };
    eventually("each ChunkServer has had a large write", || {
        fio(cluster, "--rw=write --offset=128M --size=2M --bsrange=16k-1M --iodepth=2");
        (0..STORES.len()).all(|nth| !paths_used(nth).is_empty())
    });
    for (nth, (store, (build, path, status, results))) in STORES.iter().zip(cases).enumerate() {
        assert_eq!(cluster.metric(store, "cairn_chunkserver_corrupt_appends_total"), 0.0);
        assert_eq!(cluster.node(store)["rdma"], format!("rxe1, {status}"));
        assert_eq!(cluster.log(store).contains("its self-test failed"), build != "SOUND");
        assert_eq!(paths_used(nth), [path]);
        let outcome = cluster.try_cli(&format!("nic qualify --json --config {store}.toml"));
        let checks: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let found: Vec<_> = checks.items().iter().map(|check| check["result"].text()).collect();
        assert_eq!(found, [&["passed"; 4][..], &results].concat(), "{checks}");
        assert_eq!(outcome.status.success(), build == "SOUND");
    }
}

fn each_misconfiguration_yields_tcp_and_its_cause(cluster: &mut Cluster) {
    for line in [
        "ip link add lone0 type veth peer name lone1",
        "ip address add 10.77.0.3/32 dev lone0",
        "ip link set lone0 up",
        "rdma link add rxe9 type rxe netdev lone0",
        "ip address add fd77::2/64 dev v1 nodad",
    ] {
        cluster.tool(line);
    }
    // With its other end down, lone0 has no carrier.
    cluster.configure(STORES[1], "rdma", "address", "10.77.0.3");
    cluster.configure(STORES[2], "rdma", "address", "fd77::2");
    cluster.kill_all(&STORES.map(String::from));
    STORES[1..].iter().for_each(|store| cluster.restart(store));
    // Root is exempt from the limit while it has this capability.
    remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK).unwrap();
    let limit = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(8 * MIB), ..limit }).unwrap();
    cluster.restart(STORES[0]);
    setrlimit(Resource::Memlock, limit).unwrap();

    await_link(cluster, STORES[0], "tcp", &["locked-memory limit of 8192 KiB", "ulimit -l"]);
    await_link(cluster, STORES[1], "tcp", &["port 1 of rxe9 is down"]);
    await_link(cluster, STORES[2], "tcp", &["GIDs do not match", "fd77::2"]);
    assert!(cluster.node(STORES[0])["rdma"].text().contains("locked-memory limit"));
    cluster.tool("ip link set lone1 up");
    await_link(
        cluster,
        STORES[1],
        "tcp",
        &["MTUs do not match", "4096 at 10.77.0.1", "1024 at 10.77.0.3"],
    );
    fio(cluster, "--rw=write --offset=192M --size=1M --bsrange=512-256k --iodepth=4");
    assert!(cluster.log(OWNER).contains("MTUs do not match"));
}
