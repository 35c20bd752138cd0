//! Raw images in and out, and incremental backup to another cluster.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::{FileExt, MetadataExt},
    process::{Command, Stdio},
};

use rustix::process::Signal;

use crate::harness::{
    Cluster, Json, MIB, Model, Process, assert_same, eventually, noise, send_signal, to_usize, tool,
};

#[test]
fn raw_images_go_in_and_out_with_their_holes() {
    let cluster = Cluster::dev("--masters 1");
    let (mut rng, mut image) = (fastrand::Rng::with_seed(1), vec![0; to_usize(64 * MIB + 512)]);
    let file = File::create(cluster.path("in.img")).unwrap();
    for (offset, length) in [(0, 5000), (7 * MIB + 3, 3 * MIB), (64 * MIB, 512)] {
        let data = noise(&mut rng, length);
        file.write_all_at(&data, offset).unwrap();
        image[Model::span(offset, length)].copy_from_slice(&data);
    }
    // Zeros that are written out count as a hole too.
    file.write_all_at(&vec![0; to_usize(16 * MIB)], 20 * MIB).unwrap();

    cluster.cli("volume import in.img vm");
    assert_same("the volume", &cluster.connect("vm").read(0, 64 * MIB + 512).unwrap(), &image);
    eventually("only the data is counted", || {
        (3 * MIB..4 * MIB).contains(&cluster.cli("volume info vm")["used_bytes"].number())
    });
    cluster.try_cli("volume import in.img vm").fails_naming(&["exists"]);

    cluster.await_detached("vm");
    cluster.cli("volume export vm out.img");
    assert_same("the export", &fs::read(cluster.path("out.img")).unwrap(), &image);
    assert!(cluster.path("out.img").metadata().unwrap().blocks() * 512 < 4 * MIB);
    cluster.try_cli("volume export demo out.img").fails_naming(&["out.img", "exists"]);

    cluster.try_cli("volume import absent.img other").fails_naming(&["absent.img"]);
    assert_eq!(cluster.cli("volume list").items().len(), 2);
}

#[test]
fn containers_and_archives_are_not_taken_for_raw_images() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    cluster.tool("mkfs.ext4 -q disk.img 2M");
    let refuses = |file: &str, cause: &str| {
        cluster.try_cli(&format!("volume import {file} vm")).fails_naming(&[cause, "--raw"]);
    };
    for (file, format, name) in [
        ("a.qcow2", "qcow2", "qcow2"),
        ("a.qcow", "qcow", "qcow"),
        ("a.qed", "qed", "QED"),
        ("a.vdi", "vdi", "VDI"),
        ("a.vhd", "vpc", "VHD"),
        ("fixed.vhd", "vpc -o subformat=fixed", "VHD"),
        ("a.vhdx", "vhdx", "VHDX"),
        ("a.vmdk", "vmdk", "VMDK"),
        ("b.vmdk", "vmdk -o subformat=monolithicFlat", "VMDK"),
        ("a.hdd", "parallels", "Parallels"),
    ] {
        cluster.tool(&format!("qemu-img convert -O {format} disk.img {file}"));
        refuses(file, &format!("a {name} image"));
    }
    for format in ["ustar", "v7"] {
        cluster.tool(&format!("tar --format {format} -cf a.ova a.vmdk"));
        refuses("a.ova", "OVA");
    }
    cluster.tool("gzip -k disk.img");
    refuses("disk.img.gz", "gzip -d");
    fs::write(cluster.path("a.diff"), b"rbd diff v1\ns\0\0\x10\0\0\0\0\0e").unwrap();
    refuses("a.diff", "rbd export-diff");

    let fixed = fs::File::open(cluster.path("fixed.vhd")).unwrap();
    let size = format!("--size={}", fixed.metadata().unwrap().len());
    let piped =
        cluster.command().args(["volume", "import", "-", "vm", &size]).stdin(fixed).output();
    assert!(String::from_utf8(piped.unwrap().stderr).unwrap().contains("a VHD image"));
    assert_eq!(cluster.cli("volume list").items().len(), 1);

    // An ISO's descriptors follow 32 KiB of zeros.
    let iso = [&[0; 32 << 10][..], b"\x01CD001\x01", &[0; 2041]].concat();
    fs::write(cluster.path("a.iso"), iso).unwrap();
    for arguments in ["disk.img one", "b-flat.vmdk two", "a.iso three", "--raw a.vdi four"] {
        cluster.cli(&format!("volume import {arguments}"));
    }
}

#[test]
fn differences_between_snapshots_keep_another_cluster_up_to_date() {
    let [source, remote] = [(); 2].map(|()| Cluster::dev("--masters 1 --chunkservers 3"));
    let mut volume = Model::filled(&source, "vm", 16 * MIB);
    let _in_use = source.connect("vm");
    let back_up = |volume: &Model, day: &str, flags: &str| {
        source.cli(&format!("snapshot create vm@{day}"));
        source.cli(&format!("volume export vm@{day} {day} {flags}"));
        fs::rename(source.path(day), remote.path(day)).unwrap();
        volume.named(&format!("copy@{day}"))
    };
    let monday = back_up(&volume, "monday", "--stream");
    volume.mutate(&source);
    volume.trim(&mut source.connect("vm"), 3 * MIB, 4 * MIB);
    let tuesday = back_up(&volume, "tuesday", "--since monday");
    source.cli("volume resize vm --size 24M");
    volume.bytes.resize(to_usize(24 * MIB), 0);
    volume.write(&mut source.connect("vm"), 23 * MIB, MIB);
    let wednesday = back_up(&volume, "wednesday", "--since tuesday");
    assert!(remote.path("tuesday").metadata().unwrap().len() < MIB);

    remote.cli("volume import monday copy");
    remote.try_cli("volume import wednesday copy").fails_naming(&["tuesday"]);
    let mut stream = fs::read(remote.path("tuesday")).unwrap();
    let middle = stream.len() / 2;
    fs::write(remote.path("short"), &stream[..middle]).unwrap();
    stream[middle] ^= 1;
    fs::write(remote.path("flipped"), stream).unwrap();
    for file in ["short", "flipped"] {
        remote.try_cli(&format!("volume import {file} copy")).fails_naming(&[file]);
        monday.named("copy").check(&remote);
        remote.await_detached("copy");
    }

    remote.cli("volume import tuesday copy");
    remote.cli("volume import wednesday copy");
    for mut model in [monday, tuesday, wednesday, volume.named("copy")] {
        model.check(&remote);
    }
    let dates = |cluster: &Cluster, volume: &str| -> Vec<_> {
        let list = cluster.cli(&format!("snapshot list {volume}"));
        list.items().iter().map(|snapshot| snapshot["created_unix_s"].number()).collect()
    };
    assert_eq!(dates(&remote, "copy"), dates(&source, "vm"));
}

#[test]
fn an_export_that_is_hung_up_on_or_killed_leaves_no_file() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let model = Model::filled(&cluster, "vm", MIB);
    let _in_use = cluster.connect("vm");
    fs::create_dir(cluster.path("out")).unwrap();
    let files = || cluster.path("out").read_dir().unwrap().count();
    let snapshots = || cluster.cli("snapshot list vm").items().len();
    // Starts an export whose snapshot cannot finish, since the BlockServer is paused.
    let start = |mut command: Command| {
        let begun = || cluster.log("master-1/audit").matches("BeginSnapshot").count();
        let before = begun();
        cluster.pause("blockserver-1");
        command.args(["volume", "export", "vm", "out/vm.img"]);
        let export = Process::logging_to(&cluster.path("export.log"), &mut command);
        eventually("the export has begun", || begun() > before);
        export
    };
    for signal in [Signal::HUP, Signal::KILL] {
        let mut export = start(cluster.command());
        send_signal(export.pid(), signal);
        assert!(!export.wait("the export").success());
        assert_eq!(files(), 0);
        cluster.resume("blockserver-1");
    }

    let mut nohup = tool("nohup");
    nohup.arg(cluster.command().get_program()).current_dir(cluster.path(""));
    nohup.env("CAIRN_CONFIG", cluster.path("cairn.toml"));
    let mut export = start(nohup);
    send_signal(export.pid(), Signal::HUP);
    cluster.resume("blockserver-1");
    assert!(export.wait("the export").success(), "{}", cluster.log("export"));
    assert_same("the export", &fs::read(cluster.path("out/vm.img")).unwrap(), &model.bytes);

    // Nobody reads the pipe, so this export takes its snapshot and then blocks.
    let mut command = cluster.command();
    command.args(["volume", "export", "vm", "-"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut export = command.spawn().unwrap();
    export.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(snapshots(), 1);
    send_signal(export.id(), Signal::HUP);
    assert!(!export.wait().unwrap().success());
    assert_eq!((snapshots(), files()), (0, 1));
}
