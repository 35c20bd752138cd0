//! Mistakes get a message that names the cause, and files are read as people save them.

use std::{fs, net::TcpListener};

use crate::harness::{Cluster, Json, MIB, Nbd, cairn, free_address, run};

#[test]
fn bad_names_and_sizes_are_refused_with_their_cause() {
    let cluster = Cluster::dev("--masters 1");
    let create =
        |name: &str, size: &str| cluster.try_words(&["volume", "create", name, "--size", size]);
    for (name, cause) in [
        ("demo", "exists"),
        ("", "empty"),
        ("a b", "' '"),
        ("a/b", "'/'"),
        ("a@b", "'@'"),
        ("..", "'.'"),
        ("caf\u{e9}", "'\u{e9}'"),
        ("a\x1b[2J", "contains"),
        (&"x".repeat(300), "300"),
    ] {
        create(name, "1G").fails_naming(&[cause]);
    }
    for size in ["", "0", "-1G", "ten", "10X", "1e99", "1000", "99999999999T", "2000T"] {
        create("vm", size).fails_naming(&["size"]);
    }
    for (line, cause) in [
        ("volume create vm --size 1G --segment-size 5", "segment size"),
        ("volume create vm --size 1G --segment-size 32K", "at least 16M"),
        ("volume import nbd://localhost/vm vm", "nbdcopy URI -"),
        ("volume export demo nbd://localhost/vm", "nbdcopy - URI"),
        ("volume create vm --size 1G --redundancy 9y", "9y"),
        ("volume info absent", "absent"),
        ("volume delete absent --yes", "absent"),
        ("volume resize absent --size 1G", "absent"),
        ("volume clone demo@absent vm", "absent"),
        ("snapshot create demo", "@"),
        ("node drain absent", "absent"),
    ] {
        cluster.try_cli(line).fails_naming(&[cause]);
    }
    assert_eq!(cluster.cli("volume list").items().len(), 1);

    let sizes = [
        ("10G", 10_240),
        ("10g", 10_240),
        ("10GiB", 10_240),
        ("10 GB", 10_240),
        ("1.5T", 3 << 19),
        ("1048576", 1),
    ];
    for (nth, (size, mib)) in sizes.into_iter().enumerate() {
        create(&format!("v{nth}"), size).ok();
        assert_eq!(cluster.cli(&format!("volume info v{nth}"))["size_bytes"], mib * MIB, "{size}");
    }
}

#[test]
fn taken_ports_and_long_socket_paths_are_named() {
    let cluster = Cluster::dev("--masters 1");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, long) = (listener.local_addr().unwrap().to_string(), "x".repeat(110));
    let dev =
        |flags: &str| run(cairn().current_dir(cluster.path("")).arg("dev").args(flags.split(' ')));
    dev(&format!("--dir second --nbd {taken}")).fails_naming(&[&taken, "in use"]);
    dev(&format!("--dir {long}")).fails_naming(&["too long"]);
    dev("--dir .").fails_naming(&["in use"]);
    dev("--dir second --masters 2").fails_naming(&["1, 3 or 5"]);

    for (roles, causes) in [
        (format!("listen = '{taken}'\n[blockserver]"), [&taken, "in use"]),
        (format!("[master]\nlisten = '{taken}'\ndirectory = 'new'"), [&taken, "in use"]),
        (format!("[gateway]\nsocket = '{long}'"), [&long, "too long"]),
        ("[gateway]\nsocket = 'nbd.sock'".to_owned(), ["nbd.sock", "in use"]),
    ] {
        cluster.write_config("new", &roles);
        cluster.try_cli("node --config new.toml").fails_naming(&causes);
    }
    assert_eq!(cluster.connect("demo").size_bytes, 1024 * MIB);
}

#[test]
fn a_missing_cluster_is_named() {
    let (nowhere, address) = (Cluster::empty(), free_address());
    run(cairn().arg("status")).fails_naming(&["--config", "cairn dev"]);
    nowhere.try_cli("status").fails_naming(&["cairn.toml"]);
    fs::write(nowhere.path("cairn.toml"), format!("masters = [{address:?}]")).unwrap();
    nowhere.try_cli("volume list").fails_naming(&["`credential`", "cairn init"]);
    let nowhere = Cluster::init(std::slice::from_ref(&address));
    nowhere.try_cli("volume list").fails_naming(&["no master answers", &address]);
}

#[test]
fn mistakes_in_a_configuration_are_named() {
    let directory = Cluster::init(&[free_address()]);
    for (rest, cause) in [
        ("thredas = 2\n[gateway]\nsocket = 's'", "thredas"),
        ("[gateway]\nsocket = 's'\ncolour = 'blue'", "colour"),
        ("[chunkservers]\ndisks = ['d']", "chunkservers"),
        ("threads = 'many'\n[gateway]\nsocket = 's'", "threads"),
        ("listen = '127.0.0.1:99999'\n[blockserver]", "listen"),
        ("[gateway\nsocket = 's'", "line 5"),
        ("", "role"),
    ] {
        directory.write_config("node", rest);
        directory.try_cli("node --config node.toml").fails_naming(&["node.toml", cause]);
    }
}

#[test]
fn configurations_are_read_as_people_save_them() {
    let mut cluster = Cluster::dev("--masters 1");
    let master = cluster.config("cairn")["masters"][0].as_str().unwrap().to_owned();
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let admin = "credential = 'credentials/admin'";
    for bytes in [
        format!("\u{feff}# From Notepad\r\n{admin}\r\nmasters = [\"{master}\"]\r\n").into_bytes(),
        format!("\n{admin}\n\tmasters=[\n  '{master}', # the only one\n]   ").into_bytes(),
        format!("{admin}\nmasters = \"{master}\"").into_bytes(),
        utf16(&format!("{admin}\r\nmasters = [\"{master}\"]\r\n")),
    ] {
        fs::write(cluster.path("my file.toml"), bytes).unwrap();
        let list =
            run(cairn().args(["volume", "list", "--config"]).arg(cluster.path("my file.toml")));
        assert!(list.ok().contains("demo"));
    }

    // Paths are relative to the file, wherever the daemon is started.
    let text = format!(
        "\u{feff}name = \"edge\"\r\ncredential = credentials/gateway-1\r\nmasters = [\"{master}\"]\r\nmetrics = \"{}\"\r\n\r\n[gateway]\r\nsocket = \"edge.sock\"",
        free_address()
    );
    fs::write(cluster.path("edge.toml"), text).unwrap();
    cluster.launch("edge");
    Nbd::connect(&cluster.path("edge.sock"), "demo").unwrap();
}

#[test]
fn a_disk_size_that_cannot_be_had_leaves_the_directory_free_for_another() {
    let nowhere = tempfile::tempdir().unwrap();
    // Beyond what a file system lets a file have, or else beyond its free space.
    let huge = ["dev", "--preallocate", "--disk-size", "1P", "--dir"];
    run(cairn().args(huge).arg(nowhere.path())).fails_naming(&["smaller --disk-size"]);
    assert!(!nowhere.path().join("dev.json").exists());
}
