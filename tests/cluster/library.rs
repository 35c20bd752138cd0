//! The Rust library, used as a program uses it: through `cairn-sdk` alone.

use std::{collections::BTreeSet, fs, path::Path, process::Command, sync::mpsc, thread};

use cairn_sdk::{
    ClientConfig, ConfigError, Error, Options, Pending, Volume,
    client::{self, Content},
    connect, connect_with,
    protocol::pb,
    reactor::{Buf, RuntimeConfig},
};
use futures_executor::block_on;
use futures_util::future::try_join_all;

use crate::harness::{BLOCK, Cluster, MIB, assert_same, free_address, run, to_usize};

const SMALL: &str = "--masters 1 --chunkservers 3";

fn holder(cluster: &Cluster) -> String {
    cluster.cli("volume info demo")["holder"].as_str().unwrap_or_default().to_owned()
}

fn attached(program: &cairn_sdk::Cluster) -> Volume {
    let volume = program.open("demo").wait().unwrap();
    volume.attach().wait().unwrap();
    volume
}

fn refusal<T>(call: Pending<T>) -> client::Error {
    match call.wait().err() {
        Some(Error::Client(error)) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn plain_threads_share_a_volume_through_a_fail_over() {
    let mut cluster = Cluster::dev(SMALL);
    let program = connect(cluster.path("cairn.toml")).wait().unwrap();
    let volume = attached(&program);
    assert_eq!((volume.size_bytes(), holder(&cluster)), (1024 * MIB, program.holder().into()));
    // Unaligned, so that neighbours share blocks, and long enough to span segments.
    let length = MIB + 100;
    let write_all = |round: u8| {
        thread::scope(|scope| {
            for nth in 0..4u8 {
                let (volume, data) = (&volume, vec![round + nth; to_usize(length)]);
                scope.spawn(move || {
                    volume.write(u64::from(nth) * length, &*data).wait().unwrap();
                    let read = volume.read(u64::from(nth) * length, length).wait().unwrap();
                    assert_same("a thread's part", &read, &data);
                });
            }
        });
    };
    write_all(1);
    let owner = cluster.owner("demo");
    cluster.kill(&owner);
    write_all(11);
    volume.zero(1, 2).wait().unwrap();
    volume.trim(3 * MIB, MIB).wait().unwrap();
    let hole = volume.extents(3 * MIB, MIB).wait().unwrap();
    assert_eq!((hole[0].content, hole[0].length_bytes), (Content::Zeros, MIB));
    volume.detach().wait().unwrap();

    let mut expected: Vec<_> = (11..15).flat_map(|byte| vec![byte; to_usize(length)]).collect();
    expected[1..3].fill(0);
    expected[to_usize(3 * MIB)..to_usize(4 * MIB)].fill(0);
    assert_same("the volume", &cluster.connect("demo").read(0, 4 * length).unwrap(), &expected);
}

#[test]
fn any_executor_can_await_the_calls() {
    let cluster = Cluster::dev(SMALL);
    let session = |last: u8| {
        let path = cluster.path("cairn.toml");
        async move {
            let program = connect(path).await?;
            assert_eq!(program.call(pb::ListVolumes {}).await?.volumes.len(), 1);
            let volume = program.open("demo").await?;
            volume.attach().await?;
            // They overlap, so they take effect in the order of the calls, and not of the polls.
            let writes: Vec<_> = (0..=last).map(|byte| volume.write(10, [byte; 5000])).collect();
            try_join_all(writes.into_iter().rev()).await?;
            volume.read(10, 5000).await
        }
    };
    // Each future is sent to another thread, and drops its connection inside the executor.
    let foreign = session(50);
    assert_eq!(thread::spawn(|| block_on(foreign)).join().unwrap().unwrap(), [50; 5000]);
    let without_drivers = tokio::runtime::Builder::new_multi_thread().build().unwrap();
    assert_eq!(block_on(without_drivers.spawn(session(60))).unwrap().unwrap(), [60; 5000]);
}

#[test]
fn each_reactor_can_have_a_queue_of_its_own() {
    let cluster = Cluster::dev(SMALL);
    let config = ClientConfig::load(&cluster.path("cairn.toml")).unwrap();
    let options = Options { holder: Some("database".into()), reactors: RuntimeConfig::new(2) };
    let program = connect_with(config, options).wait().unwrap();
    let volume = attached(&program);
    assert_eq!(holder(&cluster), "database");
    let writes = [0, 1].map(|nth: u8| {
        let shared = volume.shared().clone();
        program.spawn(nth.into(), async move |_, fabric| {
            shared.queue(&fabric).write(nth.into(), Buf::copy_from(&[nth + 1])).await?;
            Ok(thread::current().id())
        })
    });
    let [first, second] = writes.map(|write| write.wait().unwrap());
    assert_ne!(first, second);
    let read = volume.spawn(async |queue| Ok(queue.read(0, 3).await?.into_contiguous()));
    assert_eq!(*read.wait().unwrap(), [1, 2, 0]);
}

#[test]
fn a_dropped_volume_finishes_its_writes_and_is_detached() {
    let cluster = Cluster::dev(SMALL);
    let connected = || connect(cluster.path("cairn.toml")).wait().unwrap();
    let volume = attached(&connected());
    drop(volume.write(0, b"not waited for"));
    drop(volume);
    assert_eq!(holder(&cluster), "");

    // A handle whose attachment has ended does not end the next one.
    let program = connected();
    let (old, new) = (attached(&program), attached(&program));
    assert_eq!(refusal(old.write(0, b"old")), client::Error::Detached);
    old.detach().wait().unwrap();
    drop(old);
    new.write(0, b"N").wait().unwrap();
    assert_eq!(new.read(0, 14).wait().unwrap(), b"Not waited for");

    // The last handle may be dropped on one of the connection's own reactors.
    let (go, released) = mpsc::channel();
    drop(program.spawn(0, async move |_, _| {
        released.recv().unwrap();
        drop(new);
        Ok(())
    }));
    drop(program);
    go.send(()).unwrap();
    cluster.await_detached("demo");
}

#[test]
fn dropped_calls_end_before_the_next_attach_and_before_the_connection() {
    let cluster = Cluster::dev(SMALL);
    cluster.cli("volume set demo --iops 20");
    let program = connect(cluster.path("cairn.toml")).wait().unwrap();
    let old = attached(&program);
    (0..20).for_each(|offset| drop(old.write(offset, [7])));
    drop(old);
    assert_eq!(attached(&program).read(0, 20).wait().unwrap(), [7; 20]);

    drop((program.open("demo"), program.create_snapshot("demo", "last")));
    drop(program);
    assert_eq!(cluster.cli_list("snapshot list demo")[0]["name"], "last");
}

#[test]
fn failures_say_what_is_wrong() {
    let cluster = Cluster::dev(SMALL);
    let (path, address) = (cluster.path("other.toml"), free_address());
    let attempt = |text: &str| {
        fs::write(&path, text).unwrap();
        connect(&path).wait().err().unwrap()
    };
    let absent = connect(&path).wait().err().unwrap();
    assert!(matches!(absent, Error::Config(ConfigError::Unreadable { .. })), "{absent}");
    let masters = format!("masters = [{address:?}]\n");
    assert!(matches!(attempt(&masters), Error::NoCredential));
    for (rest, cause) in [
        ("credentail = 'a'", "line 2: unknown key `credentail`"),
        ("credential = 'absent'", "cannot use the credential"),
        ("credential = 'credentials/admin'", "no master answers"),
    ] {
        let error = attempt(&(masters.clone() + rest)).to_string();
        assert!(error.contains(cause), "{error}");
    }

    cluster.cli("credential issue tenant --volume demo");
    let program = connect(cluster.path("credentials/tenant/cairn.toml")).wait().unwrap();
    let volume = program.open("demo").wait().unwrap();
    assert_eq!(refusal(volume.write(0, b"a")), client::Error::NotAttached);
    assert!(matches!(refusal(volume.read(1024 * MIB, BLOCK)), client::Error::OutOfRange { .. }));
    assert!(matches!(refusal(program.create_snapshot("demo", "s")), client::Error::Refused(_)));
    volume.attach().wait().unwrap();
    volume.write(0, b"a").wait().unwrap();

    let admin = connect(cluster.path("cairn.toml")).wait().unwrap();
    assert!(matches!(refusal(admin.open("absent")), client::Error::NoSuchVolume(_)));
    let rival = admin.open("demo").wait().unwrap();
    assert!(matches!(refusal(rival.attach()), client::Error::InUse(_)));
    cluster.cli("volume detach demo --force");
    assert_eq!(refusal(volume.write(0, b"b")), client::Error::Detached);
}

#[test]
fn the_example_runs() {
    let cluster = Cluster::dev(SMALL);
    let example = Path::new(env!("CARGO_BIN_EXE_cairn")).with_file_name("examples/client");
    assert!(example.exists(), "run `cargo build --workspace --examples` first");
    let output = run(Command::new(example).arg(cluster.path("cairn.toml")).arg("demo")).ok();
    assert!(output.starts_with("demo holds \"later\"\ndemo@") && output.ends_with("\"first\"\n"));
    assert_eq!(cluster.connect("demo").read(0, 5).unwrap(), b"later");
}

#[test]
fn the_library_depends_on_no_server() {
    let lock: toml::Table = include_str!("../../Cargo.lock").parse().unwrap();
    let (mut found, mut unvisited) = (BTreeSet::new(), vec!["cairn-sdk"]);
    while let Some(name) = unvisited.pop() {
        let packages = lock["package"].as_array().unwrap().iter();
        let versions = packages.filter(|package| package["name"].as_str() == Some(name));
        let needed = versions.filter_map(|package| package.get("dependencies")?.as_array());
        let names = needed.flatten().filter_map(|it| it.as_str()?.split(' ').next());
        unvisited.extend(names.filter(|&name| found.insert(name)));
    }
    assert!(found.contains("cairn-client") && found.contains("tonic"), "{found:?}");
    for server in
        ["openraft", "redb", "cairn-masters", "cairn-metadata", "cairn-blockserver", "cairn-ussfs"]
    {
        assert!(!found.contains(server), "{server}");
    }
}

#[test]
fn a_program_administers_the_cluster_through_the_same_crate() {
    use cairn_sdk::admin::volume::{Layout, create_snapshot};
    let cluster = Cluster::dev(SMALL);
    let program = connect(cluster.path("cairn.toml")).wait().unwrap();
    let admin = program.admin();
    admin.call(Layout::default().request("vm", 8 * MIB).unwrap()).unwrap();
    let volume = program.open("vm").wait().unwrap();
    volume.attach().wait().unwrap();
    volume.write(0, b"before").wait().unwrap();
    create_snapshot(&admin, "vm", "monday").unwrap();
    volume.write(0, b"after!").wait().unwrap();
    let snapshot = program.open("vm@monday").wait().unwrap();
    assert_eq!(snapshot.read(0, 6).wait().unwrap(), b"before");
}
