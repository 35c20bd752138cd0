//! Hosts in network namespaces of their own, cut apart by nftables.

use crate::harness::{Cluster, Load, MIB, Model, eventually, have_root, run, tool};

/// Host 0 has the switch and the gateway. The rest store data, and the first three are masters.
const HOSTS: usize = 5;

fn address(host: usize) -> String {
    format!("10.77.0.{}", 10 + host)
}

fn second_address(host: usize) -> String {
    format!("10.77.1.{}", 10 + host)
}

/// Namespaces that are joined to each other, and to nothing outside.
struct Network(String);

impl Network {
    fn new() -> Self {
        let network = Self(format!("cairn-test-{:08x}", fastrand::u32(..)));
        let ip =
            |host, line: &str| run(&mut tool(&format!("ip -n {} {line}", network.name(host)))).ok();
        for host in 0..HOSTS {
            let name = network.name(host);
            run(&mut tool(&format!("ip netns add {name}"))).ok();
            if host == 0 {
                ip(0, "link add lan type bridge");
            } else {
                ip(0, &format!("link add port{host} type veth peer name lan netns {name}"));
                ip(0, &format!("link set port{host} master lan up"));
            }
            ip(host, &format!("address add {}/24 dev lan", address(host)));
            ip(host, &format!("address add {}/24 dev lan", second_address(host)));
            ip(host, "link set lan up");
            ip(host, "link set lo up");
        }
        network
    }

    fn name(&self, host: usize) -> String {
        format!("{}-{host}", self.0)
    }

    fn nft(&self, host: usize, script: &str) {
        run(tool(&format!("ip netns exec {} nft", self.name(host))).arg(script)).ok();
    }

    /// Silently drops the packets that match `rule` at one of a host's hooks.
    fn block(&self, host: usize, hook: &str, rule: &str) {
        let chain = format!("chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }}");
        self.nft(host, &format!("table inet cut {{ {chain}; }}"));
    }

    fn heal(&self, host: usize) {
        self.nft(host, "delete table inet cut");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in 0..HOSTS {
            tool("ip netns delete").arg(self.name(host)).status().ok();
        }
    }
}

fn start(network: &Network) -> Cluster {
    let masters: Vec<_> = (1..=3).map(|host| format!("{}:7700", address(host))).collect();
    let mut cluster = Cluster::init(&masters);
    for host in (0..HOSTS).rev() {
        let (name, ip) = (format!("host{host}"), address(host));
        let mut roles = "[gateway]\nsocket = 'nbd.sock'".to_owned();
        if host > 0 {
            let disk = cluster.new_disk(&format!("{name}.img")).0;
            roles =
                format!("listen = '{ip}:7701'\n[blockserver]\n[chunkserver]\ndisks = [{disk:?}]\n");
            roles += &format!("[rdma]\naddress = ['{ip}', '{}']\n", second_address(host));
        }
        if (1..=3).contains(&host) {
            roles += &format!("[master]\nlisten = '{ip}:7700'\ndirectory = '{name}'");
        }
        cluster.write_config(&name, &format!("threads = 1\n{roles}"));
        cluster.namespace = Some(network.name(host));
        cluster.launch(&name);
    }
    cluster.names("").iter().for_each(|name| cluster.await_state(name, "up"));
    cluster
}

fn host_of(name: &str) -> usize {
    name.strip_prefix("host").unwrap().parse().unwrap()
}

#[test]
fn io_goes_on_through_whole_one_way_and_partial_partitions() {
    if !have_root() {
        return;
    }
    let network = Network::new();
    let cluster = start(&network);
    let load = Load::on_new_volume(&cluster);
    let heal = |name: &str| {
        network.heal(host_of(name));
        load.await_progress();
        cluster.await_health("ok");
    };

    // Nothing reaches the fabric at an owner's first address, so its callers take the second.
    let owner = cluster.owner("vm");
    let first = format!("ip daddr {} tcp dport 7701", address(host_of(&owner)));
    let rules = format!("{first} tcp flags syn drop; {first} reject with tcp reset; {first}");
    network.block(host_of(&owner), "input", &rules);
    eventually("it is called at its second address", || {
        load.await_progress();
        let line = format!("ip netns exec {} ss -Htn", network.name(0));
        let second = format!("{}:7701", second_address(host_of(&owner)));
        run(&mut tool(&line)).ok().contains(&second)
    });
    heal(&owner);

    // An owner is cut off from everybody.
    let owner = cluster.owner("vm");
    network.block(host_of(&owner), "input", "iifname lan");
    network.block(host_of(&owner), "output", "oifname lan");
    load.await_progress();
    assert_ne!(cluster.owner("vm"), owner);
    heal(&owner);

    // The leader can send, but receives nothing.
    let leader = cluster.leader();
    network.block(host_of(&leader), "input", "iifname lan");
    load.await_progress();
    Model::filled(&cluster, "meanwhile", MIB).check(&cluster);
    assert_ne!(cluster.leader(), leader);
    heal(&leader);

    // An owner loses the masters, and still reaches the gateway and the ChunkServers.
    let owner = cluster.owner("vm");
    network.block(host_of(&owner), "output", "tcp dport 7700");
    network.block(host_of(&owner), "input", "tcp dport 7700");
    eventually("it is deposed", || cluster.owner("vm") != owner);
    load.await_progress();
    heal(&owner);

    load.finish(&cluster);
    assert_eq!(cluster.cli("scrub --wait")["lost_blocks"], 0);
}

#[test]
fn segments_leave_an_owner_that_only_the_masters_hear() {
    if !have_root() {
        return;
    }
    let network = Network::new();
    let cluster = start(&network);
    let load = Load::on_new_volume(&cluster);
    let gateway = format!("ip saddr {{ {}, {} }} tcp dport 7701", address(0), second_address(0));
    for (hook, rule) in [("input", &*gateway), ("output", "oifname lan tcp dport 7701")] {
        let owner = cluster.owner("vm");
        network.block(host_of(&owner), hook, rule);
        eventually("it loses its segments", || cluster.node(&owner)["segments"] == 0);
        load.await_progress();
        assert_eq!(cluster.node(&owner)["up"], true);
        let events = cluster.cli_list(&format!("events --node {owner}"));
        assert!(events.iter().any(|event| event["kind"] == "cut-off"), "{events:?}");
        network.heal(host_of(&owner));
    }
    load.finish(&cluster);
    cluster.await_health("ok");
}

#[test]
fn a_host_that_is_cut_off_from_the_leader_alone_calls_it_through_a_follower() {
    if !have_root() {
        return;
    }
    let network = Network::new();
    let mut cluster = start(&network);
    // The masters take the host of these metrics from the gateway's connection.
    let mut config = cluster.config("host0");
    config.insert("metrics".to_owned(), "0.0.0.0:9100".into());
    cluster.kill("host0");
    std::fs::write(cluster.path("host0.toml"), config.to_string()).unwrap();
    cluster.restart("host0");
    let metrics = format!("{}:9100", address(0));
    let is_located = || cluster.node("host0").to_string().contains(&metrics);
    eventually("its metrics are located", is_located);
    let load = Load::on_new_volume(&cluster);
    // The gateway and the commands are on host 0, and host 4 is no master.
    let leader = cluster.leader();
    let hosts = [0, 4].map(|host| format!("{}, {}", address(host), second_address(host)));
    let rule = format!("ip saddr {{ {} }} tcp dport 7700", hosts.join(", "));
    network.block(host_of(&leader), "input", &rule);
    Model::filled(&cluster, "meanwhile", MIB).check(&cluster);
    // A node gets segments, and reports them, only if its calls reach the leader.
    for other in 1..=3 {
        cluster.cli(&format!("blacklist add host{other}"));
    }
    eventually("host4 has the segments", || cluster.owner("vm") == "host4");
    load.finish(&cluster);
    assert_eq!(cluster.leader(), leader);
    assert!(is_located());
}
