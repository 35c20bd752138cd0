//! `cairn export vhost-user`, driven by requests that a real guest would not send, or not on cue.

use std::{
    fs,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use fastrand::Rng;
use rustix::process::Signal;

use crate::harness::{
    Cluster, Json, MIB, Nbd, Process, assert_same, eventually, export::*, noise, tool,
};

const SMALL: &str = "--masters 1 --chunkservers 3";
const READ_ONLY: u64 = 1 << 5;

fn range(sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()].concat()
}

/// What a migration carries: the guest's memory and its driver's count of requests, but not the
/// in-flight region.
fn copy_guest(source: &Vmm, destination: &mut Vmm) {
    const AVAILABLE_INDEX: u64 = 0x2002;
    for _ in 0..source.peek(AVAILABLE_INDEX, 1)[0] {
        destination.offer(&[]);
    }
    destination.poke(0, &source.peek(0, MEMORY_BYTES));
}

#[test]
fn every_request_works_however_it_is_framed() {
    let cluster = Cluster::dev(SMALL);
    let export = Export::start(&cluster, "disk", "demo --serial S-1");
    let mut vmm = Vmm::running(&export);
    let mut model = noise(&mut Rng::with_seed(1), 5 * MIB);
    vmm.poke(DATA, &model);
    assert_eq!(vmm.call(OUT, 1, &[(DATA, 7, 0), (DATA + 7, (5 << 20) - 7, 0)]), OK);
    for (kind, ranges) in
        [(DISCARD, [range(9, 64, 0), range(1, 1, 0)].concat()), (WRITE_ZEROES, range(100, 3, 1))]
    {
        vmm.poke(DATA, &ranges);
        assert_eq!(vmm.call(kind, 0, &[(DATA, ranges.len().try_into().unwrap(), 0)]), OK);
    }
    [8..72, 0..1, 99..102].into_iter().for_each(|s| model[s.start * 512..s.end * 512].fill(0));
    assert_eq!(vmm.call(FLUSH, 0, &[]), OK);
    assert_same("the disk", &vmm.read(1, 5 << 20), &model);
    assert_eq!(vmm.call(GET_ID, 0, &[(DATA, 20, WRITABLE)]), OK);
    assert_eq!(vmm.peek(DATA, 5), b"S-1\0\0");

    cluster.cli("snapshot create demo@s");
    let frozen = Export::start(&cluster, "snapshot", "demo@s");
    let mut reader = Vmm::running(&frozen);
    assert_eq!((vmm.features() & READ_ONLY, reader.features() & READ_ONLY), (0, READ_ONLY));
    assert_eq!((vmm.write(1, &[1; 512]), reader.write(1, &[2; 512])), (OK, IO_ERROR));
    assert_same("the snapshot", &reader.read(1, 1 << 20), &model[..1 << 20]);

    // The guest changes the buffer while it is being written.
    let (memory, done) = (vmm.memory.try_clone().unwrap(), AtomicBool::new(false));
    let statuses: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            for byte in (0..=255).cycle().take(100_000).take_while(|_| !done.load(Relaxed)) {
                memory.write_all_at(&[byte; 256 << 10], DATA).unwrap();
            }
        });
        let statuses =
            (0..16).map(|nth| vmm.call(OUT, nth * 512, &[(DATA, 256 << 10, 0)])).collect();
        done.store(true, Relaxed);
        statuses
    });
    assert_eq!(statuses, [OK; 16]);
    vmm.read(0, 4 << 20);
    assert_eq!(cluster.cli("scrub --wait")["lost_blocks"], 0);

    // Like cloud-hypervisor, this VMM has set up no channel for notifications from the back end.
    assert!(!export.log().contains("has grown"));
    cluster.cli("volume resize demo --size 2G");
    eventually("the export says what to do", || export.log().contains("add it again"));

    drop(vmm);
    cluster.await_detached("demo");
    export.end(Signal::TERM);
    assert!(!cluster.path("disk.sock").exists());
}

#[test]
fn bad_requests_fail_themselves_or_their_queue_and_change_nothing() {
    let cluster = Cluster::dev(SMALL);
    let export = Export::start(&cluster, "disk", "demo");
    let mut vmm = Vmm::running(&export);
    assert_eq!(vmm.write(0, &[1; 4096]), OK);
    vmm.poke(DATA, &[range(0, 8, 0), range(1 << 21, 1, 0), range(0, 8, 1)].concat());
    for (kind, sector, data, status) in [
        (OUT, 0, &[(DATA, 512, 0), (MEMORY_BYTES - 1, 512, 0)][..], IO_ERROR),
        (OUT, 0, &[(u64::MAX, 512, 0)], IO_ERROR),
        (OUT, 0, &[(DATA, 100, 0)], IO_ERROR),
        (OUT, 0, &[(DATA, 512, WRITABLE)], IO_ERROR),
        (OUT, 1 << 55, &[(DATA, 512, 0)], IO_ERROR),
        (IN, (1 << 21) - 1, &[(DATA, 1024, WRITABLE)], IO_ERROR),
        (IN, 0, &[(DATA, u32::MAX, WRITABLE)], IO_ERROR),
        (DISCARD, 0, &[(DATA, 32, 0)], IO_ERROR),
        (DISCARD, 0, &[(DATA, 17, 0)], IO_ERROR),
        (DISCARD, 0, &[(DATA + 32, 16, 0)], UNSUPPORTED),
        (99, 0, &[], UNSUPPORTED),
    ] {
        assert_eq!(vmm.call(kind, sector, data), status, "{kind} {sector} {data:?}");
    }
    drop(vmm);

    for chain in [
        &[(DATA, 16, NEXT), (DATA, 16, NEXT)][..],
        &[(DATA, 16, 0)],
        &[(DATA, 16, NEXT), (MEMORY_BYTES, 1, WRITABLE)],
        &[(DATA, 1, WRITABLE | NEXT), (DATA, 16, 0)],
        &[(u64::MAX - 15, 32, INDIRECT)],
        &[(0x1000, 16, INDIRECT)],
    ] {
        let mut vmm = Vmm::running(&export);
        vmm.offer(chain);
        eventually("the queue is reported broken", || vmm.error.read().is_ok());
        assert!(vmm.answered().is_empty(), "{chain:?}");
    }
    assert_eq!(Vmm::running(&export).read(0, 4096), [1; 4096]);

    cluster.try_cli("export vhost-user demo --socket disk.sock").fails_naming(&["in use"]);
    cluster.try_cli("export vhost-user demo --socket cairn.toml").fails_naming(&["not a socket"]);
    cluster.try_cli("export vhost-user nope --socket new.sock").fails_naming(&["nope", "list"]);
    assert!(!cluster.path("new.sock").exists());
}

#[test]
fn requests_in_flight_are_answered_once_after_a_restart() {
    let cluster = Cluster::dev(SMALL);
    let mut export = Export::start(&cluster, "disk", "demo");
    let mut vmm = Vmm::running(&export);
    assert_eq!(vmm.write(0, &[1; 512]), OK);
    for (round, signal) in [(0, Signal::KILL), (1, Signal::TERM)] {
        let before = vmm.answered().len();
        let servers = cluster.names("chunkserver");
        servers.iter().for_each(|name| cluster.pause(name));
        vmm.poke(DATA, &[round + 2; 4096]);
        let stuck = [8, 16].map(|sector| vmm.submit(OUT, sector, &[(DATA, 4096, 0)]));
        // The flush overtakes the writes, so the rings alone no longer say what is in flight.
        let quick = vmm.submit(FLUSH, 0, &[]);
        eventually("the flush is answered", || vmm.answered()[before..] == [quick]);
        export.end(signal);
        let late = vmm.submit(FLUSH, 0, &[]);
        servers.iter().for_each(|name| cluster.resume(name));

        export = Export::start(&cluster, "disk", "demo");
        vmm.reconnect(&export);
        eventually("all are answered", || vmm.answered().len() >= before + 4);
        let mut answered = vmm.answered().split_off(before);
        answered.sort_unstable();
        assert_eq!(answered, [stuck[0], stuck[1], quick, late]);
        assert_eq!(stuck.map(|head| vmm.status(head)), [OK; 2]);
        assert_eq!(vmm.read(8, 8192), [round + 2; 8192]);
    }
}

#[test]
fn a_restart_neither_resumes_on_a_changed_volume_nor_keeps_it_for_nobody() {
    let cluster = Cluster::dev(SMALL);
    let export = Export::start(&cluster, "disk", "demo");
    let mut vmm = Vmm::running(&export);
    assert_eq!(vmm.write(0, &[1; 512]), OK);
    export.end(Signal::KILL);
    cluster.cli("volume detach demo --force");
    cluster.connect("demo").write(0, &[2; 512]).unwrap();
    cluster.await_detached("demo");
    let export = Export::start(&cluster, "disk", "demo");
    vmm.reconnect(&export);
    assert_eq!(vmm.write(0, &[3; 512]), IO_ERROR);
    assert!(export.log().contains("changed hands"));
    drop(vmm);

    let mut vmm = Vmm::running(&export);
    assert_eq!(vmm.read(0, 512), [2; 512]);
    export.end(Signal::KILL);
    let export = Export::start(&cluster, "disk", "demo");
    drop(Vmm::connect(&export));
    cluster.await_detached("demo");
}

#[test]
fn the_attachment_follows_a_migration_and_nothing_else() {
    let cluster = Cluster::dev(SMALL);
    let holder = || cluster.cli("volume info demo")["holder"].text().to_owned();
    let is_guarded = || Nbd::connect(&cluster.path("nbd.sock"), "demo").is_err();
    let here = Export::start(&cluster, "here", "demo");
    let mut source = Vmm::running(&here);
    assert_eq!(source.write(0, &[1; 8192]), OK);
    let (first, there) = (holder(), Export::start(&cluster, "there", "demo"));
    let mut destination = Vmm::connect(&there);

    // A pause.
    source.stop();
    assert!(is_guarded());
    source.start();

    // A migration that fails at the last moment.
    let log = source.log_writes();
    assert_eq!(source.call(IN, 0, &[(DATA + 4095, 512, WRITABLE)]), OK);
    let mut bits = [0; 512];
    log.read_exact_at(&mut bits, 0).unwrap();
    let pages: Vec<_> = (0..4096).filter(|page| bits[page / 8] >> (page % 8) & 1 == 1).collect();
    assert_eq!(pages, [3, 4, 256, 257], "the used ring, the status and the data");
    source.stop();
    source.start();
    assert_eq!(source.write(0, &[2; 512]), OK);
    assert!(is_guarded() && holder() == first);

    // While the migrating guest is paused, an NBD client cannot attach the volume.
    source.stop();
    assert!(is_guarded());
    copy_guest(&source, &mut destination);
    destination.start();
    assert_eq!(destination.read(0, 512), [2; 512]);
    assert_eq!(destination.write(0, &[3; 512]), OK);
    assert_ne!(holder(), first);

    // The source's guest is out of date for good, even once the volume is free.
    drop(destination);
    cluster.await_detached("demo");
    source.start();
    assert_eq!(source.write(0, &[4; 512]), IO_ERROR);
    assert_eq!(cluster.connect("demo").read(0, 512).unwrap(), [3; 512]);
}

#[test]
fn a_region_of_memory_may_begin_anywhere_in_its_file() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let export = Export::start(&cluster, "vm", "demo");
    let (mut vmm, file) = (Vmm::running(&export), shared_file(2048 * MIB));
    let (data, offsets) = (noise(&mut Rng::with_seed(1), 8192), [0x1234, 1024 * MIB + 0x801]);
    for (nth, offset) in (0..).zip(offsets) {
        vmm.add_memory(MEMORY_BYTES + nth * 4096, 4096, &file, offset);
    }
    assert_eq!(vmm.write(0, &data), OK);
    assert_eq!(vmm.call(IN, 0, &[(MEMORY_BYTES, 8192, WRITABLE)]), OK);
    for (offset, half) in offsets.into_iter().zip(data.chunks(4096)) {
        let mut found = vec![0; 4098];
        file.read_exact_at(&mut found, offset - 1).unwrap();
        assert_same("the region and its neighbours", &found, &[&[0], half, &[0]].concat());
    }
    // These bytes are in a page that is mapped, and are not the guest's.
    assert_eq!(vmm.call(IN, 0, &[(MEMORY_BYTES + 8192, 512, WRITABLE)]), IO_ERROR);
}

#[test]
fn a_guest_that_is_paused_between_two_hosts_keeps_its_volume() {
    let cluster = Cluster::dev(SMALL);
    let [here, there] = ["here", "there"].map(|label| Export::start(&cluster, label, "demo"));
    let (mut source, mut destination) = (Vmm::running(&here), Vmm::connect(&there));
    assert_eq!(source.write(0, &[1; 512]), OK);
    source.log_writes();
    source.stop();
    copy_guest(&source, &mut destination);
    drop(source);
    eventually("the source's VMM has gone", || here.log().contains("the VMM has gone"));
    here.end(Signal::TERM);
    assert!(Nbd::connect(&cluster.path("nbd.sock"), "demo").is_err());
    cluster.try_cli("volume delete demo --yes").fails_naming(&["--force"]);
    destination.start();
    assert_eq!(destination.read(0, 512), [1; 512]);
}

#[test]
fn a_migration_loses_no_request_when_either_export_is_killed() {
    let cluster = Cluster::dev(SMALL);
    let [here, there] = ["here", "there"].map(|label| Export::start(&cluster, label, "demo"));
    let (mut source, mut destination) = (Vmm::running(&here), Vmm::connect(&there));
    assert_eq!(source.write(0, &[1; 512]), OK);
    let servers = cluster.names("chunkserver");
    servers.iter().for_each(|name| cluster.pause(name));
    source.poke(DATA, &[2; 4096]);
    let stuck = [8, 16].map(|sector| source.submit(OUT, sector, &[(DATA, 4096, 0)]));
    let quick = source.submit(FLUSH, 0, &[]);
    eventually("the flush is answered", || source.answered()[1..] == [quick]);
    here.end(Signal::KILL);
    servers.iter().for_each(|name| cluster.resume(name));

    copy_guest(&source, &mut destination);
    destination.start();
    eventually("the destination waits", || there.log().contains("waiting for the volume"));
    there.end(Signal::KILL);
    let there = Export::start(&cluster, "there", "demo");
    destination.reconnect(&there);
    let here = Export::start(&cluster, "here", "demo");
    drop(Vmm::connect(&here));

    eventually("all are answered", || destination.answered().len() >= 4);
    let mut answered = destination.answered().split_off(1);
    answered.sort_unstable();
    assert_eq!(answered, [stuck[0], stuck[1], quick]);
    assert_eq!(stuck.map(|head| destination.status(head)), [OK; 2]);
    assert_eq!(destination.read(8, 8192), [2; 8192]);
}

#[test]
fn a_restarted_export_keeps_the_volume_for_as_long_as_its_vmm_runs() {
    let cluster = Cluster::dev(SMALL);
    let export = Export::start(&cluster, "disk", "demo");
    // QEMU's firmware starts the disk, and this QEMU never reconnects.
    let mut qemu = tool(
        "qemu-system-x86_64 -nodefaults -display none -m 64 -machine memory-backend=ram \
         -object memory-backend-memfd,id=ram,size=64M,share=on \
         -chardev socket,id=disk,path=disk.sock -device vhost-user-blk-pci,chardev=disk",
    );
    let qemu = Process::logging_to(&cluster.path("qemu.log"), qemu.current_dir(cluster.path("")));
    eventually("the guest has the volume", || export.log().contains("attached the volume"));
    let holder = || cluster.cli("volume info demo")["holder"].take();
    let first = holder();
    export.end(Signal::KILL);
    let _export = Export::start(&cluster, "disk", "demo");
    fs::remove_file(cluster.path("disk.sock")).unwrap();
    cluster.try_cli("export vhost-user demo --socket disk.sock").fails_naming(&["another process"]);
    assert_eq!(holder(), first);
    drop(qemu);
    cluster.await_detached("demo");
}

#[test]
fn a_guest_that_moved_while_paused_goes_on_only_if_its_volume_has_not_changed() {
    let cluster = Cluster::dev(SMALL);
    cluster.cli("snapshot create demo@blank");
    let [here, there] = ["here", "there"].map(|label| Export::start(&cluster, label, "demo"));
    for is_rolled_back in [false, true] {
        let (mut source, mut destination) = (Vmm::running(&here), Vmm::connect(&there));
        // The two guests differ in what their queues have seen.
        for _ in 0..=u8::from(is_rolled_back) {
            assert_eq!(source.write(0, &[1; 512]), OK);
        }
        source.stop();
        copy_guest(&source, &mut destination);
        drop(source);
        cluster.await_detached("demo");
        if is_rolled_back {
            cluster.cli("snapshot rollback demo@blank --yes");
        }
        destination.start();
        assert_eq!(destination.write(0, &[2; 512]) == OK, !is_rolled_back);
        drop(destination);
        cluster.await_detached("demo");
    }
    assert_eq!(Vmm::running(&there).read(0, 512), [0; 512]);
}
