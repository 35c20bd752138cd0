//! Tests of the settings that a file gives each role, and of the rules that join its keys.

use super::*;

const NODE: &str = r#"
name = "node-1"
masters = ["m1.example.org:7700", "10.0.0.2:7700"]
listen = "10.0.0.1:7701"
log = "debug"

[master]
listen = "10.0.0.1:7700"
directory = "state"
repair_delay = "90s"

[blockserver]

[chunkserver]
disks = ["/dev/nvme0n1", "disks/é"]
repair_rate_busy = "1.5G"

[gateway]
listen = "0.0.0.0:10809"
allow_remote_without_tls = true
"#;

fn parse(text: impl AsRef<[u8]>) -> Result<Config> {
    let path = Path::new("/etc/cairn/node.toml");
    Config::from_file(path, &mut File::parse(path, text.as_ref())?)
}

#[test]
fn one_file_gives_every_role() {
    let daemon = parse(NODE).unwrap().daemon.unwrap();
    assert_eq!(daemon.roles(), ["master", "blockserver", "chunkserver", "gateway"]);
    let (master, chunkserver) = (daemon.master.unwrap().config, daemon.chunkserver.unwrap());
    assert_eq!(master.directory, Path::new("/etc/cairn/state"));
    assert_eq!(master.settings.repair_delay, Duration::from_secs(90));
    assert_eq!(chunkserver.disks, ["/dev/nvme0n1", "/etc/cairn/disks/é"].map(Path::new));
    assert_eq!(chunkserver.repair_busy_bytes_per_second, Some(3 << 29));
    assert_eq!(chunkserver.failure_domain, "node-1");
}

#[test]
fn the_number_of_threads_sets_other_defaults_but_is_no_reason_to_restart() {
    use cairn_fabric::Sharing;
    let daemon = |keys: &str, sections: &str| {
        parse(format!("{keys}\n{NODE}[fabric]\n{sections}")).unwrap().daemon.unwrap()
    };
    let [few, many] = [8, 9].map(|threads| daemon(&format!("threads = {threads}"), ""));
    assert_eq!(few.fabric.sharing, Sharing::Automatic);
    assert_eq!(many.fabric.sharing, Sharing::Groups(1.try_into().unwrap()));
    assert_eq!(many.fabric.connections_max, many.thread_plan.connections_max);
    assert_eq!(many.rdma.unwrap().memory_bytes, 9 * cairn_topology::POOL_BYTES_PER_THREAD);
    assert_eq!(daemon("threads = 9", "link_groups = 'mesh'").fabric.sharing, Sharing::Mesh);
    let memory_bytes = cairn_topology::Machine::current().memory_bytes();
    let cache_bytes = many.blockserver.unwrap().index_cache_bytes;
    assert_eq!(cache_bytes, threads::index_cache_bytes(memory_bytes, 9));
    let cache_mib =
        |(gib, count): (u64, _)| threads::index_cache_bytes(Some(gib << 30), count) >> 20;
    assert_eq!([(1, 1), (64, 48), (256, 48)].map(cache_mib), [256, 12 << 10, 32 << 10]);

    let compared = |daemon: Daemon| threads::SIZED_KEYS.map(|it| daemon.source.1.contains_key(it));
    assert_eq!(compared(daemon("", "[rdma]\n[spdk]")), [false; 5]);
    let all = "connections_max = 99\n[rdma]\nmemory = '1G'\n[spdk]\nmemory = '1G'";
    assert_eq!(compared(daemon("threads = 2", all)), [true, true, true, true, false]);
}

#[test]
fn nbd_over_tcp_needs_tls_unless_the_file_says_otherwise() {
    use cairn_frontends::nbd::PlaintextPolicy::*;
    for (host, keys, expected) in [
        ("127.0.0.1", "", Nobody),
        ("0.0.0.0", "", Nobody),
        ("127.0.0.1", "require_tls = false", Anybody),
        ("0.0.0.0", "require_tls = false", Nobody),
        ("0.0.0.0", "allow_remote_without_tls = true", Anybody),
        ("127.0.0.1", "allow_user_without_tls = 'root'", User(0)),
        ("127.0.0.1", "allow_user_without_tls = 7\nrequire_tls = false", User(7)),
        ("127.0.0.1", "allow_user_without_tls = 7\nrequire_tls = true", Nobody),
    ] {
        let text = NODE.replace("allow_remote_without_tls = true", keys).replace("0.0.0.0", host);
        let gateway = parse(text).unwrap().daemon.unwrap().gateway.unwrap();
        assert_eq!(gateway.config.plaintext, expected, "{host} {keys}");
    }
}

#[test]
fn each_mistake_is_named() {
    for (from, to, said) in [
        ("log =", "threads = 2\ncpus = [1]\nlog =", "one CPU for each of the 2"),
        ("name = \"node-1\"", "", "`name` is missing"),
        ("directory = \"state\"", "", "`master.directory` is missing"),
        ("10.0.0.1:7701", "0.0.0.0:7701", "set `advertise`"),
        ("/dev/nvme0n1", "/etc/cairn/./disks/é", "line 15: `chunkserver.disks`: \"/etc/cairn/d"),
        ("repair_rate_busy = \"1.5G\"", "extent_size = 100K", "line 16: `chunkserver.extent_size`"),
        ("[blockserver]", "[watchdog]\nresponse = 'run'", "line 13: `watchdog.response`"),
        ("= true", "= true\nsocket_owner = '?'", "line 21: `gateway.socket_owner`: this host"),
        ("= true", "= true\nrequire_tls = true", "contradict"),
        ("0.0.0.0:10809", "0.0.0.0:7700", "`master.listen` (10.0.0.1:7700) and `gateway.listen`"),
        ("10.0.0.1:7701", "10.0.0.1:7700", "need the same port"),
    ] {
        let error = format!("{:#}", parse(NODE.replace(from, to)).unwrap_err());
        assert!(
            error.starts_with("in \"/etc/cairn/node.toml\": ") && error.contains(said),
            "{error}"
        );
    }
}

#[test]
fn the_manuals_examples_are_valid() {
    let manual = include_str!("../../docs/reference/configuration.md");
    let examples = manual.split("```toml\n").skip(1).flat_map(|rest| rest.split("```").next());
    let daemons: Vec<_> = examples.map(|text| parse(text).unwrap().daemon.is_some()).collect();
    assert_eq!(daemons, [true, false]);
}

/// The schema accepts a key whether or not anything reads it.
#[test]
fn no_key_is_left_unapplied() {
    let path = Path::new("node.toml");
    let text = format!("{NODE}[fabric]\n[rdma]\n[spdk]\n[watchdog]");
    let mut file = File::parse(path, text.as_bytes()).unwrap();
    Config::from_file(path, &mut file).unwrap();
    let settings = file.settings();
    for (section, without_default) in [
        ("master", ""),
        ("blockserver", ""),
        ("chunkserver", ""),
        ("spdk", ""),
        ("gateway", "socket socket_owner allow_user_without_tls"),
        ("fabric", "protection link_groups"),
        ("rdma", "enabled address podset mlx5_library"),
        ("watchdog", "priority response pfc ecn dcqcn qos mtu lro numa_node sysfs statistics"),
    ] {
        let error = parse(format!("[{section}]\nxxxxxxxxxx = 1")).unwrap_err().to_string();
        let keys = error.split_once("the keys here are ").unwrap().1.split(" (").next().unwrap();
        let is_unrecorded = |key: &&str| !settings.contains_key(&format!("{section}.{key}"));
        let unrecorded: Vec<_> = keys.split(", ").filter(is_unrecorded).collect();
        assert_eq!(unrecorded.join(" "), without_default, "{section}");
    }
}
