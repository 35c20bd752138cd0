//! Planned restarts, hosts without io_uring, and the commands that look at a node or a cluster.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Json, Load, MIB, Model, Process, TIMEOUT, cairn, eventually, free_address, run,
    send_signal, tool,
};

#[test]
fn a_rolling_restart_hands_everything_over() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let load = Load::on_new_volume(&cluster);
    // A busy machine may elect a leader or fail a segment over at any time, so the test requires
    // only that each daemon completes its hand-over with the masters.
    for name in [cluster.owner("vm"), cluster.fullest(), cluster.leader()] {
        cluster.cli_retry(&format!("node safe-to-stop {name}"));
        send_signal(cluster.pid(&name), Signal::TERM);
        cluster.await_end(&name);
        assert!(cluster.log(&name).contains("handed over"), "{name}");
        load.await_progress();
        assert_ne!(cluster.owner("vm"), name);
        cluster.restart(&name);
        cluster.await_health("ok");
    }
    load.finish(&cluster);
    // All are in service again, and the masters know where to scrape each.
    eventually("nothing is left to say", || {
        cluster.cli_retry("status")["problems"].items().is_empty()
    });
    eventually("each node has a release and metrics", || {
        let is_known = |node: &Value| {
            node["version"] == cairn_protocol::VERSION && node["metrics"].is_string()
        };
        cluster.cli_list("node list").iter().all(is_known)
    });
}

#[test]
fn without_io_uring_the_portable_driver_serves_and_says_so() {
    let mut cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/harness/no-io-uring.c");
    cluster.tool(&format!("cc -Wall -Werror -o forbid {source}"));
    let mut model = Model::filled(&cluster, "old", 4 * MIB);
    cluster.names("storage").iter().for_each(|name| cluster.wrap(name, "forbid"));
    cluster.crash_and_restart();
    let load = Load::on_new_volume(&cluster);
    model.check(&cluster);
    eventually("the status says so", || {
        cluster.cli_retry("status")["problems"].to_string().contains("portable driver")
    });
    assert!(cluster.log("storage-2").contains("slower portable driver"));
    eventually("top shows the load", || {
        let screen = cluster.try_cli("top").stdout;
        screen.lines().any(|line| line.starts_with("vm ")) && screen.contains("shm")
    });
    cluster.kill("storage-3");
    load.finish(&cluster);

    let mut doctor = tool(cluster.path("forbid").to_str().unwrap());
    doctor.arg(cairn().get_program()).args(["doctor", "--json", "--config"]);
    cluster.await_state("storage-3", "down");
    let outcome = run(doctor.arg(cluster.path("storage-2.toml")));
    let findings: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let has = |check: &str, result: &str| {
        findings
            .items()
            .iter()
            .any(|it| it["check"] == check && it["result"] == result && it["remedy"].is_string())
    };
    assert!(has("io_uring", "warning") && !outcome.status.success(), "{findings:#}");
    assert!(has("health", "failed") || has("masters", "failed"), "{findings:#}");
}

#[test]
fn a_file_is_explained_and_its_host_examined() {
    let cluster = Cluster::init(&[free_address()]);
    let port = cluster.path("sys/class/infiniband/mlx5_0/ports/1");
    for (path, text) in [
        ("state", "4: ACTIVE"),
        ("gids/3", "0000:0000:0000:0000:0000:ffff:c000:0201"),
        ("gid_attrs/types/3", "RoCE v2"),
        ("gid_attrs/ndevs/3", "cairn-none0"),
        ("../../../../net/cairn-none0/mtu", "1500"),
    ] {
        fs::create_dir_all(port.join(path).parent().unwrap()).unwrap();
        fs::write(port.join(path), text).unwrap();
    }
    let roles = "listen = '192.0.2.1:7701'\n[chunkserver]\ndisks = ['absent']\nrepair_rate_busy = '48M/s'\n\
                 [watchdog]\nsysfs = 'sys'\nmtu = 9000\n";
    cluster.write_config("node", roles);
    let shown = cluster.try_cli("node --config node.toml --check").ok();
    assert!(shown.contains("repair_rate_busy = \"48M/s\"\n"), "{shown}");
    assert!(shown.contains("scrub_interval = \"7d\"  # default\n"), "{shown}");
    // The output is itself a configuration file, with the same settings.
    fs::write(cluster.path("again.toml"), shown).unwrap();
    let settings =
        |name| cluster.cli(&format!("node --config {name}.toml --check"))["settings"].clone();
    assert_eq!(settings("again"), settings("node"));

    let report = cluster.try_cli("doctor --host --config node.toml");
    let text = report.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for finding in [
        "ok RDMA GID port mlx5_0/1 is up, with 192.0.2.1",
        "warning MTU cairn-none0 has 1500",
        "is 1500, and should be 9000",
        "remedy: correct `chunkserver.disks`",
    ] {
        assert!(text.contains(finding) && !report.status.success(), "{finding}: {report:#?}");
    }
}

#[test]
fn spdk_s_pool_must_fit_on_one_numa_node() {
    let cluster = Cluster::init(&[free_address()]);
    let put = |path: &str, number: u32| {
        let path = cluster.path("sys").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{number}\n")).unwrap();
    };
    put("bus/pci/devices/0000:5e:00.0/numa_node", 1);
    let roles = format!(
        "listen = '{}'\n[chunkserver]\ndisks = ['spdk://0000:5e:00.0/1']\n\
         [spdk]\nmemory = '512M'\n[watchdog]\nsysfs = 'sys'\n",
        free_address()
    );
    cluster.write_config("node", &roles);
    // Pages of 2 MiB on each node, and of 1 GiB on the controller's.
    for ([first, second], large, result) in [
        // What `sysctl vm.nr_hugepages=272` leaves.
        ([136, 136], 0, "failed"),
        ([272, 0], 0, "warning"),
        ([999, 272], 0, "ok"),
        ([0, 0], 1, "ok"),
    ] {
        for (node, kib, pages) in [(0, 2048, first), (1, 2048, second), (1, 1 << 20, large)] {
            let size = format!("devices/system/node/node{node}/hugepages/hugepages-{kib}kB");
            put(&format!("{size}/nr_hugepages"), pages);
        }
        let report = cluster.try_cli("doctor --host --json --config node.toml");
        let findings: Value = serde_json::from_str(&report.stdout).unwrap();
        let found = findings.items().iter().find(|it| it["check"] == "huge_pages").unwrap();
        assert_eq!(found["result"], result, "{findings:#}");
        let remedy = "echo 272 >/sys/devices/system/node/node1/hugepages/hugepages-2048kB/";
        assert!(result == "ok" || found["remedy"].text().starts_with(remedy), "{found}");
    }
}

#[test]
fn an_export_serves_metrics_and_logs_json() {
    let (cluster, address) =
        (Cluster::dev("--masters 1 --converged --chunkservers 2"), free_address());
    let mut export = cairn();
    export.arg("--config").arg(cluster.path("cairn.toml")).env("CAIRN_LOG_FORMAT", "json");
    export.args(["export", "vhost-user", "demo", "--metrics", &address, "--socket"]);
    export.arg(cluster.path("vm.sock"));
    let get = |path: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(&address).ok()?, String::new());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
        stream.read_to_string(&mut reply).ok().map(|_| reply)
    };
    let mut running = Process::logging_to(&cluster.path("export.log"), &mut export);
    eventually("it is ready", || {
        if running.ended().is_some() {
            running = Process::logging_to(&cluster.path("export.log"), &mut export);
        }
        get("/ready").is_some_and(|reply| reply.ends_with("\r\nready\n"))
    });
    assert!(get("/metrics").unwrap().contains("roles=\"export\""));
    let refusal: Value = serde_json::from_str(&run(&mut export).stderr).unwrap();
    assert!(
        refusal["level"] == "ERROR" && refusal["message"].text().contains("in use"),
        "{refusal}"
    );
}

#[test]
fn a_thread_is_pinned_to_the_cpu_that_is_named() {
    let allowed = |status: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        line.unwrap().trim().to_owned()
    };
    let ours = allowed(&fs::read_to_string("/proc/self/status").unwrap());
    let cpu = ours.rsplit([',', '-']).next().unwrap();
    let mut cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    let path = cluster.path("storage-2.toml");
    let mut config = cluster.config("storage-2");
    config.remove("threads");
    config.insert("io_driver".into(), "portable".into());
    config.insert("cpus".into(), vec![cpu.parse::<i64>().unwrap()].into());
    fs::write(path, config.to_string()).unwrap();
    cluster.crash_and_restart();
    Model::filled(&cluster, "vm", 4 * MIB).check(&cluster);
    let threads = fs::read_dir(format!("/proc/{}/task", cluster.pid("storage-2"))).unwrap();
    let statuses: Vec<_> =
        threads.flat_map(|thread| fs::read_to_string(thread?.path().join("status"))).collect();
    let cpus_of = |name: &str| {
        let first_line = format!("Name:\t{name}\n");
        allowed(statuses.iter().find(|status| status.starts_with(&first_line)).unwrap())
    };
    assert_eq!(cpus_of("reactor-0"), cpu);
    assert_eq!(cpus_of("disk"), ours);
}
