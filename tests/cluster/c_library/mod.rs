//! libcairn, used as programs use it: from C through pkg-config, and from fio through the engine.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{Cluster, Json, MIB, Process, eventually, run, tool};

const SMALL: &str = "--masters 1 --converged --chunkservers 3";
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn library() -> PathBuf {
    let library = Path::new(env!("CARGO_BIN_EXE_cairn")).with_file_name("libcairn.so");
    assert!(library.exists(), "run `cargo build --workspace` first");
    library
}

fn script(name: &str) -> Command {
    let mut command = Command::new(format!("{ROOT}/scripts/{name}"));
    command.arg("--library").arg(library());
    command
}

/// Installs the library in the cluster's directory, and builds `source` there as `program`.
fn compile(cluster: &Cluster, source: &str) {
    run(script("install-library").arg("--prefix").arg(cluster.path("usr"))).ok();
    let mut query = tool("pkg-config --cflags --libs cairn");
    let flags = run(query.env("PKG_CONFIG_PATH", cluster.path("usr/lib/pkgconfig"))).ok();
    let strict = "-Wall -Wextra -Wpedantic -Werror -pthread -Wl,-rpath,$ORIGIN/usr/lib";
    cluster.tool(&format!("cc {strict} -o program {ROOT}/{source} {flags}"));
}

/// A command in the cluster's directory, with what `checks.c` needs.
fn configured(cluster: &Cluster, config: &str, line: &str) -> Command {
    let mut command = tool(line);
    command.current_dir(cluster.path("")).env("CAIRN", &cluster.program);
    command.env("CAIRN_CONFIG", cluster.path(config));
    command
}

/// Writes `tcp.toml`, a client's configuration without shared memory.
fn configure_tcp(cluster: &Cluster) {
    fs::copy(cluster.path("cairn.toml"), cluster.path("tcp.toml")).unwrap();
    cluster.configure("tcp", "fabric", "shared_memory", false);
}

fn assert_detached(cluster: &Cluster) {
    for volume in cluster.cli_list("volume list") {
        assert_eq!(volume["holder"].as_str().unwrap_or_default(), "", "{}", volume["name"]);
    }
}

#[test]
fn the_library_exports_what_its_header_declares_and_nothing_else() {
    let header = fs::read_to_string(format!("{ROOT}/libcairn/include/cairn.h")).unwrap();
    let code = header.lines().filter(|line| !line.trim_start().starts_with("//"));
    let before_parenthesis =
        code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let declared: BTreeSet<_> = before_parenthesis.filter(|name| !name.is_empty()).collect();
    let symbols = run(tool("nm --dynamic --defined-only").arg(library())).ok();
    let exported: BTreeSet<_> = symbols.lines().filter_map(|it| it.rsplit(' ').next()).collect();
    assert_eq!(exported, declared);
    assert!(exported.contains("cairn_read") && exported.iter().all(|it| it.starts_with("cairn_")));
    assert!(run(tool("readelf --dynamic").arg(library())).ok().contains("[libcairn.so.0]"));
}

#[test]
fn a_c_program_uses_volumes_on_either_driver_and_transport() {
    let cluster = Cluster::dev(SMALL);
    for name in ["a", "b", "slow", "empty"] {
        cluster.cli(&format!("volume create {name} --size 16M"));
    }
    cluster.cli("volume set slow --iops 200");
    configure_tcp(&cluster);
    compile(&cluster, "tests/cluster/c_library/checks.c");
    cluster.tool(&format!("cc -o forbid {ROOT}/tests/cluster/harness/no-io-uring.c"));
    for (config, line) in [
        ("cairn.toml", "./program data snapshots errors threads closing event_loop"),
        ("tcp.toml", "./program data event_loop"),
        ("cairn.toml", "./forbid ./program event_loop"),
        ("tcp.toml", "./forbid ./program data closing event_loop"),
    ] {
        let outcome = run(&mut configured(&cluster, config, line));
        assert_eq!(outcome.stderr.contains("portable driver"), line.contains("forbid"));
        assert!(outcome.ok().ends_with(&format!("libcairn {}\n", env!("CARGO_PKG_VERSION"))));
    }

    compile(&cluster, "examples/client.c");
    assert_eq!(cluster.tool("./program cairn.toml demo"), "demo holds \"hello\"\n");
    assert_detached(&cluster);
    assert_eq!(cluster.connect("demo").read(0, 5).unwrap(), b"hello");
}

#[test]
fn a_c_queue_that_is_not_polled_holds_no_other_back_and_recovers() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    compile(&cluster, "tests/cluster/c_library/checks.c");
    let mut command = configured(&cluster, "cairn.toml", "./program unpolled");
    let mut program = Process::logging_to(&cluster.path("program.log"), &mut command);
    let mut answer = |request: &str, act: fn(&mut Cluster)| {
        eventually(request, || {
            assert_eq!(program.ended(), None, "{}", cluster.log("program"));
            cluster.log("program").contains(request)
        });
        act(&mut cluster);
        fs::write(cluster.path(request), "").unwrap();
    };
    answer("pause-masters-and-kill-owner", |cluster| {
        let owner = cluster.owner("demo");
        cluster.pause("master-1");
        cluster.kill(&owner);
    });
    answer("resume-masters", |cluster| cluster.resume("master-1"));
    assert!(program.wait("the program").success(), "{}", cluster.log("program"));
}

#[test]
fn fio_verifies_its_writes_through_the_engine() {
    let cluster = Cluster::dev(SMALL);
    configure_tcp(&cluster);
    let engine = run(script("fio-engine").arg("--out").arg(cluster.path("engine"))).ok();
    let engine = engine.strip_suffix('\n').filter(|path| Path::new(path).is_file()).unwrap();
    let fio = |options: &str| {
        let common = format!("--ioengine=external:{engine} --cairn_config=tcp.toml --name=job");
        let line = format!("fio --output-format=json {common} --group_reporting {options}");
        run(tool(&line).current_dir(cluster.path("")).env_remove("LD_LIBRARY_PATH"))
    };
    let moved_mib = |options: &str| {
        let output = fio(options).ok();
        let report: serde_json::Value =
            serde_json::from_str(&output[output.find('{').unwrap()..]).unwrap();
        ["write", "read", "trim"].map(|side| report["jobs"][0][side]["io_bytes"].number() / MIB)
    };
    let verify = "--thread --rw=randwrite --iodepth=16 --verify=crc32c --verify_fatal=1";
    let shared = "--volume=demo --numjobs=3 --size=6M --offset_increment=6M --bsrange=4k-256k";
    assert_eq!(moved_mib(&format!("{verify} {shared} --fsync=8")), [18, 18, 0]);

    for name in ["v0-0", "v0-1", "v1-0", "v1-1"] {
        cluster.cli(&format!("volume create {name} --size 2M"));
    }
    let many = "--numjobs=2 --nrfiles=2 --bs=32k --iodepth_batch_complete_max=5 --filename_format";
    assert_eq!(moved_mib(&format!("{verify} {many}=v$jobnum-$filenum")), [8, 8, 0]);
    fio(&format!("{verify} {many}=v0-$filenum")).fails_naming(&["$jobnum"]);

    // Without --thread, the jobs become threads by themselves.
    cluster.cli("snapshot create v0-0@full");
    fs::write(cluster.path("v0-0"), "").unwrap();
    assert_eq!(moved_mib("--filename=v0-0 --rw=trim --bs=1M --numjobs=2 --unlink=1"), [0, 0, 4]);
    assert!(cluster.path("v0-0").exists());
    assert_eq!(moved_mib("--volume=v0-0@full --rw=read --bs=32k --verify=crc32c"), [0, 2, 0]);
    fio("--volume=v0-0 --create_serialize=0").fails_naming(&["--thread"]);
    fio("--volume=absent").fails_naming(&["no volume \"absent\""]);
    fio("--volume=v0-0@full --rw=write").fails_naming(&["read-only"]);
    assert_detached(&cluster);

    let mut guest = cluster.connect("v0-0");
    assert_eq!(guest.read(0, 8).unwrap(), [0; 8]);
    fio("--volume=v0-0").fails_naming(&["attached", "--readonly"]);
    assert_eq!(moved_mib("--volume=v0-0 --bs=1M --readonly"), [0, 2, 0]);
}
