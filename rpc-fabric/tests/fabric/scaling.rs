//! What a server with many threads needs of RDMA. `roce` runs these in its guest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use std::{fs, thread};

use cairn_fabric::{Config, Rdma, RdmaConfig, SharedBody, Sharing, Transport};
use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_protocol::wire::Append;
use cairn_reactor::{BufList, Runtime};
use cairn_security::Protection;

use crate::media::*;
use crate::peer::*;

/// Set where `verbs-log.c` is loaded: the path of its log, and that of the stand-in for libmlx5.
pub const VERBS_LOG: &str = "CAIRN_TEST_VERBS_LOG";
pub const STAND_IN: &str = "CAIRN_TEST_STAND_IN";

const UNITS: usize = 160;

/// An append in 10 runs, which need more windows and keys than a new queue pair has, and its units.
fn split_append() -> (SharedBody, Vec<u8>) {
    let runs: BufList = (0..10).map(|nth| noise(nth, UNITS / 10 * BLOCK_BYTES)).collect();
    let trailers = noise(10, UNITS * TRAILER_BYTES);
    let blocks = runs.iter().flat_map(|run| run.chunks(BLOCK_BYTES));
    let units = blocks.zip(trailers.chunks(TRAILER_BYTES)).flat_map(<[_; 2]>::from);
    let mut stored = units.collect::<Vec<_>>().concat();
    stored.resize((UNITS * UNIT_BYTES).next_multiple_of(BLOCK_BYTES), 0);
    (SharedBody::split_append(runs, trailers, stored.len().try_into().unwrap()), stored)
}

fn series(name: &str, label: &str) -> usize {
    let families = prometheus::gather();
    let family = families.iter().find(|family| family.name() == format!("cairn_fabric_{name}"));
    let mut samples = family.unwrap().get_metric().iter();
    let sample = samples.find(|sample| sample.get_label()[0].value() == label).unwrap();
    sample.get_counter().get_value().to_string().parse().unwrap()
}

/// Sends one append from a reactor thread to a local replica, one over TCP and two over RDMA.
fn each_link_gets_its_best_form(nics: &[Rdma; 2], protection: Protection, path: &'static str) {
    let config = |side: usize, rdma: &Rdma| Config {
        rdma: rdma.clone(),
        guard: simulated_guard(),
        protection,
        sharing: Sharing::Mesh,
        ..Medium(Transport::Tcp).config(side)
    };
    let (over_rdma, _runtime) = Server::real_at(loopback(), config(1, &nics[1]));
    let (over_tcp, _runtime) = Server::real_at(loopback(), config(1, &Rdma::default()));
    let (runtime, calling) = (Runtime::start(2).unwrap(), config(0, &nics[0]));
    let threads = runtime.handles().to_vec();
    let send = async move || {
        let (local, fabric) = Server::start(threads, loopback(), calling).await;
        let replicas = [
            (local.thread(1), Transport::Memory),
            (over_tcp.thread(0), Transport::Tcp),
            (over_rdma.thread(0), Transport::Rdma),
            (over_rdma.thread(1), Transport::Rdma),
        ];
        for (to, transport) in replicas {
            Medium(transport).until_in_use(&fabric, to).await;
        }
        let counts = || {
            [series("copied_bytes_total", "layout"), series("rdma_read_bytes_total", path)]
                .map(|bytes| bytes as f64 / (UNITS * UNIT_BYTES) as f64)
        };
        let (before, (body, stored)) = (counts(), split_append());
        for call in
            replicas.map(|(to, _)| fabric.call_shared(to, &Append::default(), &body, TIMEOUT))
        {
            assert!(*call.await.unwrap().1 == *stored);
        }
        [0, 1].map(|nth| (counts()[nth] - before[nth]).round())
    };
    let [laid_out, pulled] = runtime.handles()[0].spawn(send).wait().unwrap();
    // The two echoes are pulled as they are, and so is ciphertext.
    assert_eq!((laid_out, pulled), (1.0, if path == "plain" { 4.0 } else { 2.0 }), "{protection}");
}

pub fn mixed_replicas_keep_their_offloads_and_no_reactor_calls_a_slow_verb() {
    let log = std::env::var(VERBS_LOG).unwrap();
    let keyed = RdmaConfig { mlx5_library: std::env::var(STAND_IN).unwrap().into(), ..nic(1) };
    // So small a budget also shortens the READs.
    let [calling, listing, keyed] =
        [nic(0), RdmaConfig { reads_max: 1, ..nic(1) }, keyed].map(|config| Rdma::open(&config));
    assert_eq!(fs::read_to_string(&log).unwrap().matches("reg_mr 1 ").count(), 3, "relaxed");
    fs::write(&log, "").unwrap();
    for (callee, protection, path) in [
        (&listing, Protection::Connection, "list"),
        (&keyed, Protection::Authenticated, "umr_crc"),
        (&listing, Protection::Encrypted, "plain"),
    ] {
        each_link_gets_its_best_form(&[calling.clone(), callee.clone()], protection, path);
    }
    assert_eq!(metric("bad_frames_total"), 0.0);

    // The control threads destroy everything after their reactors have gone.
    let began = Instant::now();
    let text = loop {
        let text = fs::read_to_string(&log).unwrap();
        let is_freed = |made, freed| text.matches(made).count() == text.matches(freed).count();
        if is_freed("create_comp_channel", "destroy_comp_channel")
            && text.matches("alloc_td").count() == 2 * text.matches("dealloc_td").count()
        {
            break text;
        }
        assert!(began.elapsed() < WAIT_MAX, "{text}");
        thread::sleep(Duration::from_millis(20));
    };
    let mut details = BTreeMap::<_, Vec<_>>::new();
    for line in text.lines() {
        let [verb, detail, thread] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert!(["rdma-control", "rdma-connect"].contains(&thread), "{line}");
        details.entry(verb).or_default().push(detail);
    }
    println!("{:?}", Vec::from_iter(details.iter().map(|(verb, calls)| (verb, calls.len()))));
    let distinct = |verb| BTreeSet::from_iter(details[verb].iter().copied());
    assert_eq!(details["alloc_mw"].len(), details["dealloc_mw"].len());
    assert!(details["alloc_mw"].len() > 4 * details["destroy_qp"].len(), "no pool has grown");
    // The guest has two CPUs, and a vector for each.
    assert_eq!(distinct("create_cq"), ["0", "1"].into());
    // Each round has a calling thread and two serving ones, and "0" would be no thread domain.
    assert!(distinct("destroy_qp").len() >= 9 && !distinct("destroy_qp").contains("0"), "{text}");
}
