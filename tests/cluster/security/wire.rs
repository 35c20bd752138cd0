//! What somebody on the way can do. The daemons' own traffic goes through a relay on loopback.

use std::{
    collections::HashSet,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{OWNER, SMALL, listen};
use crate::harness::{Cluster, MIB, Meddler, Model, Relay, eventually, free_address};

#[derive(Clone, Copy)]
enum Mischief {
    Change,
    Replay,
}

#[derive(Default)]
struct Tap {
    seen: Vec<u8>,
    /// What to do to the next request that comes as one whole sealed frame.
    next: Option<Mischief>,
}

impl Meddler for Tap {
    fn meddle(&mut self, data: &mut Vec<u8>, is_request: bool) -> Duration {
        let is_frame = data.len() > 4096
            && data[4] == 5
            && u32::from_le_bytes(data[24..28].try_into().unwrap()) as usize + 48 == data.len();
        self.seen.extend(&*data);
        match self.next.take_if(|_| is_request && is_frame) {
            Some(Mischief::Change) => data[1000] ^= 1,
            Some(Mischief::Replay) => data.extend_from_within(..),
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
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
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
fn sealed_frames_cannot_be_changed_replayed_or_read() {
    let mut cluster =
        Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2 --protection connection");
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
        for mischief in [Mischief::Change, Mischief::Replay] {
            let forged = || cluster.metric(OWNER, "cairn_fabric_forged_frames_total");
            let before = forged();
            taps[0].lock().next = Some(mischief);
            eventually("the frame is refused", || {
                model.write(&mut nbd, 8192, 4096);
                forged() > before
            });
        }
        model.check_on(&mut nbd);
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
    model.scribble(&cluster);
    model.check(&cluster);
    for (name, (before, after)) in names.iter().zip(before.into_iter().zip(peaks())) {
        assert!(cluster.metric(name, "process_open_fds") < 1100.0, "{name}");
        assert!(after < before + 24 * MIB, "{name} grew from {before} to {after}");
    }
    drop(silent);
}
