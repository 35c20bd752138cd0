//! Nodes join, leave and are rebooted.

use std::{fs, thread, time::Duration};

use crate::harness::{Cluster, Json, Load, MIB, Model, eventually, run, tool};

const REPAIRED: &str = "cairn_chunkserver_repair_bytes_total";

#[test]
fn a_new_node_takes_a_share_and_old_ones_are_drained_and_removed() {
    let mut cluster = Cluster::dev("--chunkservers 3 --blockservers 1");
    let mut cold = Model::filled(&cluster, "cold", 64 * MIB);
    let load = Load::on_new_volume(&cluster);
    let disk = cluster.new_disk("new.img");
    cluster.add_node("new", "[blockserver]\n[chunkserver]\ndisks = ['new.img']");
    eventually("it has segments", || cluster.node("new")["segments"].number() > 0);
    eventually("it has old chunks", || disk.count(&cold.sample(64)) > 0);

    for old in ["chunkserver-1", "blockserver-1"] {
        cluster.try_cli(&format!("node remove {old}")).fails_naming(&[old, "drain"]);
        assert_eq!(cluster.cli(&format!("node drain {old} --wait"))["state"], "drained");
        cluster.kill(old);
        cluster.cli(&format!("node remove {old}"));
        assert!(cluster.node(old).is_null());
        load.await_progress();
    }
    load.finish(&cluster);
    cold.check(&cluster);
    assert_eq!(disk.count(&cold.sample(64)), 64);
    cluster.await_health("ok");
}

#[test]
fn a_dead_node_is_repaired_around_and_swept_when_it_returns() {
    let mut cluster = Cluster::dev("");
    let mut model = Model::filled(&cluster, "vm", 16 * MIB);
    let victim = cluster.fullest();
    cluster.kill(&victim);
    for name in cluster.names("chunkserver").iter().filter(|name| **name != victim) {
        eventually(&format!("{name} has a copy"), || {
            cluster.disk(name).count(&model.sample(64)) == 64
        });
    }
    cluster.await_replicated();
    model.check(&cluster);

    cluster.await_detached("vm");
    cluster.cli("volume delete vm --yes");
    cluster.restart(&victim);
    cluster.await_state(&victim, "up");
    eventually("its replicas are swept", || cluster.node(&victim)["disks"][0]["used_bytes"] == 0);
    cluster.await_health("ok");
}

#[test]
fn maintenance_holds_repair_back_and_the_node_keeps_its_chunks() {
    let mut cluster = Cluster::dev("");
    for name in cluster.names("master") {
        cluster.configure(&name, "master", "repair_delay", "1s");
    }
    let mut cold = Model::filled(&cluster, "cold", 32 * MIB);
    cluster.crash_and_restart();
    cold.check(&cluster);
    cluster.await_health("ok");
    let (node, load) = (cluster.fullest(), Load::on_new_volume(&cluster));
    let others: Vec<_> =
        cluster.names("chunkserver").into_iter().filter(|name| *name != node).collect();
    let cold_copies = |cluster: &Cluster| -> usize {
        others.iter().map(|name| cluster.disk(name).count(&cold.sample(64))).sum()
    };
    let before = cold_copies(&cluster);

    cluster.cli(&format!("node maintenance {node} --for 10m"));
    eventually("it is safe to stop", || {
        cluster.try_cli(&format!("node safe-to-stop {node}")).status.success()
    });
    cluster.kill(&node);
    eventually("it is down", || cluster.node(&node)["up"] == false);
    thread::sleep(Duration::from_secs(4));
    load.await_progress();
    assert_eq!(cold_copies(&cluster), before, "its chunks were copied elsewhere");

    cluster.restart(&node);
    eventually("it is back", || cluster.node(&node)["up"] == true);
    cluster.cli(&format!("node resume {node}"));
    load.finish(&cluster);
    cluster.await_health("ok");
    assert!(cluster.replicas_on(&node) > 0);
    assert!(cluster.metric(&node, REPAIRED) < (8 * MIB) as f64, "it fetched what it had");
    cold.check(&cluster);
}

#[test]
fn safe_to_stop_weighs_copies_owners_and_the_quorum() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let load = Load::on_new_volume(&cluster);
    let is_safe = |cluster: &Cluster, name: &str| {
        let outcome = cluster.try_cli(&format!("node safe-to-stop {name} --json"));
        let answer: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(answer["safe"], outcome.status.success());
        assert!(outcome.status.success() || !answer["reasons"].items().is_empty());
        outcome.status.success()
    };
    for role in ["chunkserver", "blockserver", "master"] {
        let (first, second) = (format!("{role}-1"), format!("{role}-2"));
        eventually(&format!("{first} is safe to stop"), || is_safe(&cluster, &first));
        cluster.kill(&first);
        // The masters do not know yet that it is down.
        assert!(!is_safe(&cluster, &second), "{second}");
        load.await_progress();
    }
    load.finish(&cluster);
}

#[test]
fn a_drain_that_cannot_end_says_why_and_outlasts_a_call_for_maintenance() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3 --blockservers 1");
    let mut model = Model::filled(&cluster, "vm", MIB);
    for (node, cause) in
        [("chunkserver-1", "waits for room"), ("blockserver-1", "another blockserver")]
    {
        cluster.try_cli(&format!("node drain {node}")).fails_naming(&["could not end", "--force"]);
        assert_eq!(cluster.node(node)["state"], "up");
        cluster.cli(&format!("node drain {node} --force"));
        eventually("the status says why", || {
            cluster.status()["problems"].to_string().contains(cause)
        });
        cluster.try_cli(&format!("node maintenance {node}")).fails_naming(&["draining", "resume"]);
        assert_eq!(cluster.node(node)["state"], "draining");
        cluster.cli(&format!("node resume {node}"));
    }
    cluster.cli("node maintenance chunkserver-1 --for 1s");
    cluster.await_state("chunkserver-1", "up");
    model.check(&cluster);
}

#[test]
fn a_second_node_in_maintenance_needs_force_and_the_events_record_it() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3 --blockservers 1");
    let _filled = Model::filled(&cluster, "vm", MIB);
    cluster.cli("node maintenance chunkserver-1");
    let second = "node maintenance chunkserver-2";
    cluster.try_cli(second).fails_naming(&[
        "I/O would stop",
        "resume node chunkserver-1",
        "--force",
    ]);
    let check = cluster.try_cli("node safe-to-stop chunkserver-2");
    assert!(!check.status.success() && check.stdout.contains("in maintenance"), "{check:?}");
    cluster.cli(&format!("{second} --force"));
    assert!(cluster.try_cli("node drain master-1 --wait").ok().contains("cairn master remove"));

    let kinds = |cluster: &Cluster, flags: &str| -> Vec<String> {
        let events = cluster.cli_list(&format!("events {flags}"));
        events.iter().map(|event| event["kind"].text().to_owned()).collect()
    };
    let stopped = ["chunkserver-1", "chunkserver-2"];
    stopped.iter().for_each(|name| cluster.kill(name));
    eventually("the outage is listed", || kinds(&cluster, "--kind outage") == ["outage"]);
    stopped.iter().for_each(|name| cluster.restart(name));
    eventually("its end is too", || kinds(&cluster, "--kind Outage") == ["outage", "outage-ended"]);
    cluster.await_health("ok");
    cluster.cli("node resume chunkserver-1");
    let history = kinds(&cluster, "--node chunkserver-1 --since 1h");
    assert!(
        history.ends_with(&["maintenance", "node-down", "node-up", "resumed"].map(String::from)),
        "{history:?}"
    );
    assert_eq!(kinds(&cluster, "--around 10m --kind elected"), ["elected"]);
    assert!(kinds(&cluster, "--around 2h").is_empty() && kinds(&cluster, "--until 1h").is_empty());
    cluster.try_cli("events --since night").fails_naming(&["night", "03:00"]);
    assert!(cluster.try_cli("events --kind outtage").ok().contains("kinds are"));
    assert!(cluster.try_cli("events --node nobody").ok().contains("None names nobody"));
}

#[test]
fn a_time_without_a_leader_is_listed_as_an_outage_and_one_master_s_absence_is_not() {
    let mut cluster = Cluster::dev("--chunkservers 3 --blockservers 1");
    let (masters, absence) = (cluster.names("master"), Duration::from_secs(6));
    let outages = |cluster: &Cluster| cluster.cli_list("events --kind outage");
    cluster.kill(&masters[0]);
    thread::sleep(absence);
    cluster.restart(&masters[0]);
    cluster.await_health("ok");
    let leader = cluster.leader();
    cluster.kill(&leader);
    eventually("the next leader has settled", || {
        let events = cluster.cli_list(&format!("events --node {leader}"));
        events.last().is_some_and(|event| event["kind"] == "master-down")
            && cluster.cli_list("events --kind elected").len() > 1
    });
    assert!(outages(&cluster).is_empty(), "{:?}", outages(&cluster));

    // No master that saw it begin is still running at its end.
    cluster.kill_all(&masters.iter().filter(|it| **it != leader).cloned().collect::<Vec<_>>());
    thread::sleep(absence);
    masters.iter().for_each(|name| cluster.restart(name));
    cluster.await_health("ok");
    eventually("it is listed", || outages(&cluster).len() == 2);
    let [began, ended] = <[_; 2]>::try_from(outages(&cluster)).unwrap();
    assert!(began["reason"].text().contains("no master led") && ended["kind"] == "outage-ended");
    assert!(ended["unix_ms"].number() - began["unix_ms"].number() >= 6000, "{began} {ended}");
}

#[test]
fn the_status_follows_a_repair_that_is_held_to_its_rate() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let _filled = Model::filled(&cluster, "vm", 32 * MIB);
    for key in ["repair_rate_idle", "repair_rate_busy"] {
        cluster.configure("chunkserver-1", "chunkserver", key, "8M");
    }
    cluster.kill("chunkserver-1");
    cluster.disk("chunkserver-1").wipe();
    cluster.restart("chunkserver-1");
    eventually("part is done, and part is left", || {
        let status = cluster.status();
        let is_some = |field: &str| status[field].number() > 0;
        ["repair_done_bytes", "repair_left_bytes", "chunks_degraded"].into_iter().all(is_some)
    });
    cluster.await_replicated();
    assert_eq!(cluster.status()["repair_left_bytes"], 0);
}

#[test]
fn a_dead_master_is_replaced_under_load() {
    let mut cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    let dead = cluster.leader();
    cluster.kill(&dead);
    fs::remove_dir_all(cluster.path(&dead)).unwrap();
    let address = cluster.config(&dead)["master"]["listen"].as_str().unwrap().to_owned();
    assert_ne!(cluster.leader(), dead);
    cluster.cli(&format!("master remove {dead}"));
    cluster.write_config("heir", &format!("[master]\nlisten = {address:?}\ndirectory = 'heir'"));
    cluster.launch("heir");
    eventually("the heir joins", || {
        cluster.try_cli(&format!("master add heir {address}")).status.success()
    });
    cluster.await_health("ok");

    // The quorum now depends on the new master.
    let other = cluster.names("master").into_iter().find(|name| *name != dead).unwrap();
    cluster.kill(&other);
    assert_ne!(cluster.leader(), other);
    Model::filled(&cluster, "later", MIB).check(&cluster);
    load.finish(&cluster);
}

#[test]
fn writes_get_three_copies_right_after_a_restart_and_during_a_drain() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", MIB);
    let mut nbd = cluster.connect("vm");
    cluster.kill("chunkserver-1");
    model.write(&mut nbd, 0, MIB);
    cluster.restart("chunkserver-1");
    cluster.await_state("chunkserver-1", "up");
    for step in ["node drain chunkserver-1 --force", "node maintenance chunkserver-2"] {
        cluster.cli(step);
        // Repair puts nothing on these nodes, so their replicas of a new volume came from the
        // write.
        let model = Model::filled(&cluster, step.split(' ').nth(1).unwrap(), MIB);
        for name in cluster.names("chunkserver") {
            assert_eq!(cluster.disk(&name).count(&model.sample(16)), 16, "{name} after {step}");
        }
    }
}

#[test]
fn daemons_on_one_machine_are_one_failure_domain_unless_they_name_theirs() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    cluster.await_health("ok");
    let names = cluster.names("chunkserver");
    cluster.kill_all(&names);
    for name in &names {
        let mut config = cluster.config(name);
        assert_eq!(config.remove("failure_domain"), Some(name.as_str().into()));
        cluster.replace_config(name, &config);
        cluster.restart(name);
    }
    eventually("they are one domain", || {
        names
            .iter()
            .map(|name| cluster.node(name))
            .all(|node| node["up"] == true && node["failure_domain"] == names[0])
    });
    let (status, doctor) = (cluster.try_cli("status").ok(), cluster.try_cli("doctor --cluster"));
    assert!(status.contains("Writes wait") && status.contains("run on one machine"), "{status}");
    assert!(doctor.stdout.contains("1 failure domain,"), "{doctor:#?}");
}

/// Runs `cairn` on a terminal and types `answer`. Returns whether it succeeded, and the screen.
fn at_terminal(cluster: &Cluster, line: &str, answer: &str) -> (bool, String) {
    let cairn = format!("{} --config cairn.toml {line}", cluster.program.display());
    let mut shell = tool("sh -c");
    shell.arg(format!("echo {answer} | script -qec '{cairn}' /dev/null"));
    let outcome = run(shell.current_dir(cluster.path("")));
    (outcome.status.success(), outcome.stdout)
}

#[test]
fn nothing_is_destroyed_unconfirmed_and_a_last_copy_needs_its_own_acceptance() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", MIB);
    cluster.cli("snapshot create vm@old");
    model.mutate(&cluster);
    cluster.await_detached("vm");
    let disk = cluster.node("chunkserver-3")["disks"][0]["id"].text().to_owned();
    let removals = ["node remove chunkserver-3 --force", &format!("disk remove {disk} --force")];
    let others = ["snapshot rollback vm@old", "snapshot delete vm@old", "volume delete vm"];
    for line in others.into_iter().chain(removals) {
        cluster.try_cli(line).fails_naming(&["--yes"]);
        let (succeeded, screen) = at_terminal(&cluster, line, "n");
        assert!(!succeeded && screen.contains("nothing was changed"), "{line}: {screen}");
    }
    model.check(&cluster);
    assert!(at_terminal(&cluster, "snapshot delete vm@old", "y").0);

    cluster.kill_all(&["chunkserver-1", "chunkserver-2"].map(String::from));
    for line in removals {
        cluster.try_cli(&format!("{line} --yes")).fails_naming(&["last copy", "--accept-loss vm"]);
        cluster.try_cli(&format!("{line} --yes --accept-loss demo")).fails_naming(&["vm"]);
        cluster.try_cli(&format!("{line} --accept-loss vm")).fails_naming(&["--yes"]);
        let (succeeded, screen) = at_terminal(&cluster, line, "y");
        assert!(!succeeded && screen.contains("--accept-loss vm"), "{line}: {screen}");
    }
    cluster.cli(&format!("{} --yes --accept-loss vm", removals[1]));
}

#[test]
fn writes_avoid_a_node_that_reaches_only_the_masters_and_the_status_says_so() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    cluster.new_disk("deaf.img");
    let closed = crate::harness::free_address();
    cluster
        .add_node("deaf", &format!("advertise = {closed:?}\n[chunkserver]\ndisks = ['deaf.img']"));
    let load = Load::on_new_volume(&cluster);
    eventually("it is named", || {
        cluster.try_cli("status").stdout.contains("deaf.img on deaf) fails")
    });
    load.finish(&cluster);
}
