//! Volumes as the usual NBD clients see them, and against a model.

use std::fs;

use fastrand::Rng;
use serde_json::Value;

use crate::harness::{
    BLOCK, Cluster, Json, MIB, Model, Nbd, assert_same, nbd, noise, run, to_usize, tool,
};

#[test]
fn fio_verifies_mixed_block_sizes() {
    let cluster = Cluster::dev("");
    let common = format!(
        "fio --name=verify --ioengine=nbd --uri={} --iodepth=16 --randseed=1 --verify=crc32c \
         --verify_fatal=1 --output-format=json --output=fio.json",
        cluster.uri("demo")
    );
    for shape in [
        "--rw=randwrite --size=48M --bssplit=512/20:1536/10:4k/35:20k/15:128k/15:1M/5 --blockalign=512",
        "--rw=randrw --size=8M --bsrange=4k-64k --numjobs=4 --offset_increment=8M --fsync=16",
    ] {
        cluster.tool(&format!("{common} {shape}"));
        let report: Value =
            serde_json::from_slice(&fs::read(cluster.path("fio.json")).unwrap()).unwrap();
        for job in report["jobs"].items() {
            let (read, written) =
                (job["read"]["io_bytes"].number(), job["write"]["io_bytes"].number());
            assert!(job["error"] == 0 && written > 0 && read >= written, "{read} of {written}");
        }
    }
}

#[test]
fn the_example_job_files_run() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    let fio = format!("fio --ioengine=nbd --uri={}", cluster.uri("demo"));
    let report = cluster.tool(&format!("{fio} {examples}/verify.fio"));
    assert!(report.contains("READ:") && report.contains("WRITE:"), "{report}");
    cluster.tool(&format!("{fio} --parse-only {examples}/latency.fio"));
}

#[test]
fn qemu_converts_and_compares_an_ext4_image() {
    let cluster = Cluster::dev("");
    let mut rng = Rng::with_seed(1);
    fs::create_dir(cluster.path("tree")).unwrap();
    for number in 0..200 {
        let length = rng.u64(..32 * BLOCK);
        fs::write(cluster.path(&format!("tree/{number}")), noise(&mut rng, length)).unwrap();
    }
    cluster.tool("mkfs.ext4 -q -d tree root.img 48M");
    // What was there before must not show through the image's holes.
    let uri = cluster.uri(&Model::filled(&cluster, "root", 48 * MIB).name);
    cluster.tool(&format!("qemu-img convert -n -f raw -O raw root.img {uri}"));
    cluster.tool(&format!("qemu-img compare -f raw -F raw root.img {uri}"));
    cluster.tool(&format!("qemu-img convert -f raw -O raw {uri} back.img"));
    cluster.tool("e2fsck -fn back.img");
}

#[test]
fn qemu_io_writes_zeroes_and_discards_at_any_offset() {
    let cluster = Cluster::dev("");
    let mut command = tool("qemu-io -f raw --discard=unmap");
    for step in [
        "write -P 0xaa 2097000 100000",
        "write -f -P 0xbb 2097151 3",
        "write -z 2101248 4096",
        "discard 2109440 8192",
        "flush",
        "read -P 0 2093056 3944",
        "read -P 0xaa 2097000 151",
        "read -P 0xbb 2097151 3",
        "read -P 0xaa 2097154 4094",
        "read -P 0 2101248 4096",
        "read -P 0xaa 2105344 4096",
        "read -P 0 2109440 8192",
    ] {
        command.args(["-c", step]);
    }
    let report = run(command.arg(cluster.uri("demo"))).ok();
    assert!(!report.contains("failed"), "{report}");
}

/// The ranges that `nbdinfo --map` calls data, as offsets and lengths.
fn data_ranges(cluster: &Cluster, export: &str) -> Vec<(u64, u64)> {
    let map = cluster.tool(&format!("nbdinfo --map --json {}", cluster.uri(export)));
    let mut ranges = Vec::new();
    for extent in serde_json::from_str::<Value>(&map).unwrap().items() {
        let (offset, length) = (extent["offset"].number(), extent["length"].number());
        match (extent["type"].number(), ranges.last_mut()) {
            (0, Some((start, run))) if *start + *run == offset => *run += length,
            (0, _) => ranges.push((offset, length)),
            (kind, _) => assert_eq!(kind, 3, "a hole must read as zeros"),
        }
    }
    ranges
}

#[test]
fn libnbd_maps_lists_and_copies() {
    let cluster = Cluster::dev("");
    let mut model = Model::blank(&cluster, "sparse", 32 * MIB, "");
    assert_eq!(data_ranges(&cluster, "sparse"), []);
    let mut nbd = cluster.connect("sparse");
    model.write(&mut nbd, MIB, 6 * MIB);
    model.write(&mut nbd, 20 * MIB + 5, 1);
    model.trim(&mut nbd, 3 * MIB, 2 * MIB);
    assert_eq!(
        data_ranges(&cluster, "sparse"),
        [(MIB, 2 * MIB), (5 * MIB, 2 * MIB), (20 * MIB, BLOCK)]
    );

    let list = cluster.tool(&format!("nbdinfo --list --json {}", cluster.uri("")));
    let list: Value = serde_json::from_str(&list).unwrap();
    let exports = list["exports"].items();
    assert_eq!(
        exports.iter().map(|e| e["export-name"].text()).collect::<Vec<_>>(),
        ["demo", "sparse"]
    );
    assert_eq!(list["protocol"], "newstyle-fixed");
    assert_eq!(exports[1]["export-size"], 32 * MIB);
    assert_eq!(exports[1]["block_size_preferred"], BLOCK);
    for ability in ["can_flush", "can_fua", "can_trim", "can_zero", "can_multi_conn"] {
        assert_eq!(exports[1][ability], true, "{ability}");
    }

    cluster.tool(&format!("nbdcopy --connections=4 {} out.img", cluster.uri("sparse")));
    assert_same("the copy", &fs::read(cluster.path("out.img")).unwrap(), &model.bytes);
    Model::filled(&cluster, "copy", 32 * MIB);
    cluster.tool(&format!("nbdcopy --connections=4 --flush out.img {}", cluster.uri("copy")));
    model.named("copy").check(&cluster);
}

/// Sends overlapping changes to one small window, on two connections at once. NBD does not order
/// them, so each byte may come from any change that covers it, and from nothing else.
fn overlap_changes(model: &mut Model, connections: &mut [Nbd; 2]) {
    let (size_bytes, rng) = (model.size_bytes(), &mut model.rng);
    let width = [600, 3 * BLOCK, 40 * BLOCK][rng.usize(..3)];
    // Half of the windows lie across the boundary of two segments.
    let centre = if rng.bool() {
        rng.u64(..=size_bytes / (2 * MIB)) * 2 * MIB
    } else {
        rng.u64(..size_bytes)
    };
    let start = centre.saturating_sub(width / 2).min(size_bytes - width);

    let mut changes = Vec::new();
    for nth in 0..rng.usize(1..=8) {
        let from = rng.u64(..width);
        let length = rng.u64(1..=width - from);
        let (command, flags) = match rng.u8(..8) {
            0 => (nbd::TRIM, 0),
            1 | 2 => (nbd::WRITE_ZEROES, 0),
            3 => (nbd::WRITE, nbd::FLAG_FUA),
            _ => (nbd::WRITE, 0),
        };
        let data = if command == nbd::WRITE { noise(rng, length) } else { Vec::new() };
        connections[nth % 2].send(command, flags, start + from, length, &data).unwrap();
        changes.push((Model::span(from, length), data));
    }
    for nth in 0..changes.len() {
        assert_eq!(connections[nth % 2].receive().unwrap().1, Ok(Vec::new()));
    }

    let found = connections[rng.usize(..2)].read(start, width).unwrap();
    let window = &mut model.bytes[Model::span(start, width)];
    for (at, &byte) in found.iter().enumerate() {
        let covering = changes.iter().filter(|(span, _)| span.contains(&at));
        let mut allowed =
            covering.map(|(span, data)| *data.get(at - span.start).unwrap_or(&0)).peekable();
        let right =
            if allowed.peek().is_some() { allowed.any(|b| b == byte) } else { byte == window[at] };
        assert!(right, "the byte at {} is wrong", to_usize(start) + at);
    }
    window.copy_from_slice(&found);
}

#[test]
fn unaligned_overlapping_changes_match_a_model_and_replay_the_same() {
    let mut cluster = Cluster::dev("");
    // Two groups of segments, the second of them short and ending inside a block.
    let flags = "--segment-size 16M --stripe-width 2";
    let mut model = Model::blank(&cluster, "model", 35 * MIB + 512, flags);
    let mut connections = [(); 2].map(|()| cluster.connect("model"));
    for round in 0..500 {
        overlap_changes(&mut model, &mut connections);
        if round % 50 == 0 {
            let length = model.rng.u64(1..9 * MIB);
            let offset = model.rng.u64(..model.size_bytes() - length);
            let change = if round % 100 == 0 { Model::write } else { Model::trim };
            change(&mut model, &mut connections[0], offset, length);
            model.check_on(&mut connections[1]);
        }
    }
    model.check(&cluster);
    cluster.crash_and_restart();
    model.check(&cluster);
}

#[test]
fn a_request_that_waits_does_not_hold_up_later_ones() {
    let cluster = Cluster::dev("--blockservers 1");
    let mut model = Model::blank(&cluster, "vm", 8 * MIB, "");
    let mut nbd = cluster.connect("vm");
    model.write(&mut nbd, 0, BLOCK);
    cluster.pause("blockserver-1");
    let slow = nbd.send(nbd::READ, 0, 0, BLOCK, &[]).unwrap();
    let quick = nbd.send(nbd::FLUSH, 0, 0, 0, &[]).unwrap();
    assert_eq!(nbd.receive().unwrap(), (quick, Ok(Vec::new())));
    cluster.resume("blockserver-1");
    assert_eq!(nbd.receive().unwrap(), (slow, Ok(model.bytes[..to_usize(BLOCK)].to_vec())));
}

#[test]
fn the_benchmark_loads_a_volume_natively_and_over_nbd_and_overwrites_none_unasked() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    for pattern in ["randread", "WRITE"] {
        let report = cluster.cli(&format!("bench --pattern {pattern} --size 4M --time 100ms"));
        for result in [&report["native"], &report["nbd"]] {
            let rows = result["histogram"].items().iter();
            assert_eq!(rows.map(|row| row["requests"].number()).sum::<u64>(), result["requests"]);
            assert!(result["requests"].number() >= 32 && result["p50_us"].number() > 0, "{report}");
        }
    }
    assert_eq!(cluster.cli("volume list").items().len(), 1);

    let mut model = Model::filled(&cluster, "vm", MIB);
    cluster.try_cli("bench --volume vm --pattern randwrite").fails_naming(&["overwrite", "--yes"]);
    cluster.try_cli("bench --volume vm --block 2M").fails_naming(&["only 1 MiB"]);
    cluster.try_cli("bench --size 1T").fails_naming(&["half of the cluster's free"]);
    cluster.try_cli("bench --block 100").fails_naming(&["512"]);
    let text = cluster.try_cli("bench --volume vm --time 50ms --depth 1 --nbd nbd.sock").ok();
    assert!(text.contains("Latency, native") && text.contains("NBD has"), "{text}");
    assert!(cluster.cli("bench --volume vm --time 10ms")["nbd"].is_null());

    let other = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    other.cli("volume create vm --size 1M");
    let socket = cluster.path("nbd.sock");
    let line =
        format!("bench --volume vm --pattern write --yes --time 10ms --nbd {}", socket.display());
    other.try_cli(&line).fails_naming(&["another volume"]);
    model.check(&cluster);
}

#[test]
fn the_stripe_width_decides_how_many_segments_share_a_range() {
    let mut cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    let mut models = [1, 3].map(|width| {
        let name = format!("by{width}");
        let flags = format!("--segment-size 16M --stripe-width {width}");
        let mut model = Model::blank(&cluster, &name, 64 * MIB, &flags);
        model.write(&mut cluster.connect(&name), 0, 8 * MIB);
        let info = cluster.cli(&format!("volume info {name}"));
        let written = info["segments"].items().iter().filter(|it| !it["blockserver"].is_null());
        assert_eq!((info["stripe_width"].number(), written.count() as u64), (width, width));
        model.mutate(&cluster);
        model
    });
    cluster.crash_and_restart();
    for model in &mut models {
        model.check(&cluster);
    }
    cluster.try_cli("volume create vm --size 1G --stripe-width 17").fails_naming(&["1..=16"]);
}

#[test]
fn write_zeroes_with_no_hole_is_refused_and_qemu_writes_them_itself() {
    const ENOTSUP: u32 = 95;
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let mut client = cluster.connect("demo");
    client.write(0, b"kept").unwrap();
    client.send(nbd::WRITE_ZEROES, nbd::FLAG_NO_HOLE, 0, MIB, &[]).unwrap();
    assert_eq!(client.receive().unwrap().1, Err(ENOTSUP));
    assert_eq!(client.read(0, 4).unwrap(), b"kept");
    drop(client);

    cluster.await_detached("demo");
    let mut qemu = crate::harness::tool("qemu-io -f raw");
    qemu.args(["-c", "write -z 0 1M", "-c", "read -P 0 0 1M", &cluster.uri("demo")]);
    crate::harness::run(&mut qemu).ok();
    assert_eq!(cluster.metric("gateway-1", "cairn_nbd_errors_total"), 2.0);
}
