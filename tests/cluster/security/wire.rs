//! Eavesdropping and tampering on the network. The daemons' own traffic goes through a relay on
//! loopback.

use std::{
    collections::HashSet,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{OWNER, SMALL, listen};
use crate::harness::{Cluster, Interceptor, MIB, Model, Relay, eventually, free_address};
use crate::rdma::sample;
use crate::upgrading::Programs;

const TWO_STORES: &str = "--masters 1 --blockservers 1 --chunkservers 2";

/// What a `Tap` does to one frame.
#[derive(Clone, Copy)]
enum Tampering {
    ChangeHead,
    ChangeBody,
    Replay,
}

/// Records all bytes that pass the relay, and tampers with a frame on request.
#[derive(Default)]
struct Tap {
    seen: Vec<u8>,
    /// What to do to the next request that comes whole, with one block.
    next: Option<Tampering>,
}

impl Interceptor for Tap {
    fn intercept(&mut self, data: &mut Vec<u8>, is_request: bool) -> Duration {
        // The record gives its own length. The block's checksum follows the block.
        let is_frame = data.len() > 4096
            && usize::from(u16::from_le_bytes([data[0], data[1]])) + 4096 + 4 == data.len();
        self.seen.extend(&*data);
        match self.next.take_if(|_| is_request && is_frame) {
            Some(Tampering::ChangeHead) => data[60] ^= 1,
            Some(Tampering::ChangeBody) => data[1000] ^= 1,
            Some(Tampering::Replay) => data.extend_from_within(..),
            None => {}
        }
        Duration::ZERO
    }
}

impl Tap {
    /// Whether any 16 bytes of `payload` have passed since this was last asked.
    fn take_has_seen(&mut self, payload: &[u8]) -> bool {
        let (seen, pieces) = (std::mem::take(&mut self.seen), payload.chunks(16));
        assert!(seen.len() > payload.len(), "the payload went past the tap");
        let pieces: HashSet<_> = pieces.collect();
        seen.windows(16).any(|it| pieces.contains(it))
    }
}

#[test]
fn by_default_no_link_shows_a_volume_s_data() {
    no_link_shows_data(Cluster::dev(TWO_STORES));
}

#[test]
fn links_with_the_previous_release_are_encrypted_whichever_end_it_is() {
    let Some(programs) = Programs::find() else { return };
    let mut cluster = programs.old_cluster(TWO_STORES);
    // The old gateway calls the new BlockServer, which calls an old ChunkServer and a new one.
    [OWNER, "chunkserver-1"].iter().for_each(|name| cluster.install(name, &programs.new));
    no_link_shows_data(cluster);
}

fn no_link_shows_data(mut cluster: Cluster) {
    let nodes = [OWNER, "chunkserver-1", "chunkserver-2"];
    let taps = nodes.map(|name| Relay::<Tap>::interpose(&mut cluster, name));
    let mut model = Model::filled(&cluster, "vm", MIB / 4);
    let mut nbd = cluster.connect("vm");
    for (offset, bytes) in [(0, 4096), (8192 + 512, 512), (65_536, 65_536)] {
        model.write(&mut nbd, offset, bytes);
    }
    model.check_on(&mut nbd);
    for (name, tap) in nodes.iter().zip(&taps) {
        assert!(!tap.lock().take_has_seen(&model.bytes), "{name}");
    }
}

#[test]
fn protected_frames_cannot_be_changed_replayed_or_read() {
    let mut cluster = Cluster::dev(&format!("{TWO_STORES} --protection connection"));
    let mut model = Model::filled(&cluster, "vm", MIB);
    let checks = |cluster: &Cluster| cluster.metric(OWNER, "cairn_capability_checks_total");
    let mut nbd = cluster.connect("vm");
    model.write(&mut nbd, 0, 4096);
    let before = checks(&cluster);
    (0..50).for_each(|nth| model.write(&mut nbd, nth * 4096, 4096));
    assert!(before > 0.0 && checks(&cluster) <= before + 2.0, "a check for each I/O");
    assert_eq!(cluster.metric(OWNER, "cairn_fabric_sealed_bytes_total"), 0.0);

    // A repair would take the payload from one ChunkServer to the other, past the tap.
    cluster.configure("chunkserver-2", "fabric", "protection", "encrypted");
    cluster.kill("chunkserver-2");
    cluster.restart("chunkserver-2");
    let nodes = [OWNER, "chunkserver-1"];
    let taps = nodes.map(|name| Relay::<Tap>::interpose(&mut cluster, name));
    for (protection, is_readable) in [("authenticated", true), ("encrypted", false)] {
        // One end's setting is enough, whichever end it is.
        cluster.configure(OWNER, "fabric", "protection", protection);
        cluster.kill(OWNER);
        cluster.restart(OWNER);
        // The gateway may yet send this over its link to the dead process, under the old setting.
        model.write(&mut nbd, 0, 4096);
        taps.iter().for_each(|tap| tap.lock().seen.clear());
        model.write(&mut nbd, 0, MIB / 4);
        assert!(nbd.read(0, MIB / 4).unwrap() == model.bytes[Model::span(0, MIB / 4)]);
        let payload = &model.bytes[Model::span(0, MIB / 4)];
        for (name, tap) in nodes.iter().zip(&taps) {
            assert_eq!(tap.lock().take_has_seen(payload), is_readable, "{name}");
        }
        for tampering in [Tampering::ChangeHead, Tampering::ChangeBody, Tampering::Replay] {
            let forged = || cluster.metric(OWNER, "cairn_fabric_forged_frames_total");
            let before = forged();
            taps[0].lock().next = Some(tampering);
            eventually("the frame is refused", || {
                model.write(&mut nbd, 8192, 4096);
                forged() > before
            });
        }
        model.check_on(&mut nbd);
    }
}

#[test]
fn an_append_is_protected_once_for_its_replicas_and_only_encrypting_copies_it() {
    const STORES: [&str; 3] = ["chunkserver-1", "chunkserver-2", "chunkserver-3"];
    for (flags, encrypts) in [("", true), ("--protection authenticated", false)] {
        let mut cluster =
            Cluster::dev(&format!("--masters 1 --blockservers 1 --chunkservers 3 {flags}"));
        cluster.configure(OWNER, "fabric", "shared_memory", false);
        cluster.kill(OWNER);
        cluster.restart(OWNER);
        let mut model = Model::filled(&cluster, "vm", 4 * MIB);
        let mut nbd = cluster.connect("vm");
        model.write(&mut nbd, 0, MIB);
        let copied =
            |node, site| sample(&cluster, node, &format!("copied_bytes_total{{site=\"{site}\"}}"));
        let counts = || {
            [
                sample(&cluster, OWNER, "sent_bytes_total{transport=\"tcp\"}"),
                sample(&cluster, OWNER, "sealed_bytes_total"),
                copied(OWNER, "encrypting"),
                copied(OWNER, "layout"),
            ]
        };
        let before = counts();
        (0..4).for_each(|nth| model.write(&mut nbd, nth * MIB, MIB));
        let after = counts();
        // How many times each has happened to what was written.
        let times = [0, 1, 2, 3].map(|nth| (after[nth] - before[nth] + MIB) / (4 * MIB));
        // Blocks are put in their units once: as they are encrypted, or else by a copy.
        assert_eq!(times, [3, 1, encrypts.into(), (!encrypts).into()], "{before:?} {after:?}");
        model.check_on(&mut nbd);
        assert_eq!(STORES.map(|store| copied(store, "joining") + copied(store, "layout")), [0; 3]);
    }
}

#[test]
fn a_thousand_silent_connections_on_each_port_stop_nobody() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let gateway = free_address();
    let cluster = Cluster::dev(&format!("{SMALL} --nbd {gateway}"));
    let mut model = Model::filled(&cluster, "vm", MIB);
    let names = cluster.names("");
    let peaks = || names.iter().map(|name| cluster.peak_memory_bytes(name));
    let before: Vec<_> = peaks().collect();

    let mut silent = Vec::new();
    for name in &names {
        let section = ["master", "gateway"].into_iter().find(|role| name.starts_with(role));
        let metrics: SocketAddr =
            cluster.config(name)["metrics"].as_str().unwrap().parse().unwrap();
        for address in [listen(&cluster, name, section), metrics] {
            silent.extend((0..1000).map(|_| TcpStream::connect(address).unwrap()));
        }
    }
    // A command makes new connections to the master and the BlockServer, and NBD one of its own.
    cluster.cli("snapshot create vm@s");
    cluster.tool(&format!("nbdcopy nbd://{gateway}/vm@s copy"));
    assert!(std::fs::read(cluster.path("copy")).unwrap() == model.bytes);
    model.mutate(&cluster);
    model.check(&cluster);
    for (name, (before, after)) in names.iter().zip(before.into_iter().zip(peaks())) {
        assert!(cluster.metric(name, "process_open_fds") < 1100.0, "{name}");
        assert!(after < before + 24 * MIB, "{name} grew from {before} to {after}");
    }
    drop(silent);
}
