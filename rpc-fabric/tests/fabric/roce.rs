//! The suite on real verbs, in a guest, and the cases that only RDMA has.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Duration;

use cairn_fabric::{CheckResult, Config, Fabric, Rdma, RdmaConfig, Sharing, Transport, qualify};
use cairn_protocol::{Endpoint, wire::BODY_MAX_BYTES};
use cairn_reactor::{BufList, block_on, now, sleep};
use cairn_security::Protection;

use crate::media::*;
use crate::peer::*;
use crate::scaling::{self, STAND_IN, VERBS_LOG};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guest");

/// Set where `nic-limits.c` makes the first device an Intel E810, and the second a Broadcom.
const LIMITED: &str = "CAIRN_TEST_NIC_LIMITS";

#[test]
fn the_suite_passes_on_soft_roce() {
    if std::env::var_os(LIMITED).is_some() {
        return nics_with_other_limits_carry_every_size();
    } else if std::env::var_os(VERBS_LOG).is_some() {
        return scaling::mixed_replicas_keep_their_offloads_and_no_reactor_calls_a_slow_verb();
    } else if in_guest() {
        other_podsets_and_clients_stay_on_tcp();
        links_take_turns_at_a_single_read();
        return a_stall_moves_a_busy_link_to_tcp_and_back_with_each_call_arriving_once();
    }
    let [limits, logging, stand_in] = ["nic-limits", "verbs-log", "mlx5-stand-in"].map(|name| {
        let library = format!("{}/{name}.so", env!("CARGO_TARGET_TMPDIR"));
        shell(&format!(
            "cc -O2 -Wall -Werror -shared -fPIC -o '{library}' '{SCRIPTS}/{name}.c' \
             -Wl,--no-as-needed -libverbs"
        ));
        library
    });
    // This test comes last, since the others require that no link has fallen back.
    let script = format!(
        r#""$0"/soft-roce up && {LIMITED}=1 LD_PRELOAD='{limits}' "$1" roce:: &&
        {VERBS_LOG}=/dev/shm/verbs {STAND_IN}='{stand_in}' LD_PRELOAD='{logging}' "$1" roce:: &&
        exec "$1" --test-threads 1 calls:: channels:: roce::"#
    );
    let mut guest = Command::new(format!("{SCRIPTS}/guest-run"));
    guest.args(["-t", "600", "-e", &format!("{IN_GUEST}=1"), "--", "sh", "-c", &script, SCRIPTS]);
    let output = guest.arg(std::env::current_exe().unwrap()).output().unwrap();
    let [report, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && report.contains("soft_roce ... ok"), "{report}{errors}");
}

fn with(config: &RdmaConfig, side: usize) -> Config {
    Config { rdma: Rdma::open(config), ..Medium(Transport::Rdma).config(side) }
}

/// Waits until the server gives a reason with these words for the one link that it has.
async fn await_reason(fabric: &Fabric, to: Endpoint, words: &str) {
    let began = now();
    loop {
        let links = fabric.list_links(to.address, TIMEOUT).await.unwrap();
        if matches!(&links[..], [link] if link.transport == "tcp" && link.reason.contains(words)) {
            return;
        }
        assert!(began.elapsed() < WAIT_MAX, "{words:?} is not in {links:?}");
        sleep(Duration::from_millis(10)).await;
    }
}

fn other_podsets_and_clients_stay_on_tcp() {
    let (server, _runtime) = Medium(Transport::Rdma).server();
    let elsewhere = with(&RdmaConfig { podset: "far".into(), ..nic(0) }, 0);
    let guest = Config { name: "gateway".into(), ..Config::unchecked() };
    for (config, words) in [(elsewhere, "podsets, far and default"), (guest, "storage nodes")] {
        block_on(async {
            let (fabric, to) = (client(CLUSTER, config), server.thread(1));
            await_reason(&fabric, to, words).await;
            assert_eq!(
                append(&fabric, to, 0, noise(0, 99_999), TIMEOUT).await.unwrap().1.len(),
                99_999
            );
            assert_eq!(fabric.transport(to), Some(Transport::Tcp));
            await_queue_pairs(0);
        });
    }
}

fn nics_with_other_limits_carry_every_size() {
    const INTEL: u8 = 0;
    const BROADCOM: u8 = 1;
    for (side, passes) in [(INTEL, 4), (BROADCOM, 2)] {
        let checks = qualify(&nic(side));
        let (passed, absent) = checks.split_at(passes);
        assert!(passed.iter().all(|(_, it)| matches!(it, CheckResult::Passed(_))), "{checks:?}");
        assert!(absent.iter().all(|(_, it)| matches!(it, CheckResult::Absent(_))), "{checks:?}");
    }
    // With one credit, every part waits for a receive.
    let nics = [(INTEL, 16), (BROADCOM, 16), (BROADCOM, 1)]
        .map(|(side, credits)| Rdma::open(&RdmaConfig { credits, ..nic(side) }));
    assert_eq!(nics.each_ref().map(|it| it.status().unwrap().scatter), ["list", "copy", "copy"]);
    let mut bodies = Vec::from([0, 50, 8192, 8193, 70_000].map(|it| BufList::from(noise(1, it))));
    bodies.extend([6, 14, 40].map(|pieces| (0..pieces).map(|nth| noise(nth, 500)).collect()));
    for (caller, callee, protection, large_bytes) in [
        (0, 0, Protection::Encrypted, 300_000),
        (0, 1, Protection::Authenticated, 300_000),
        (1, 0, Protection::Connection, BODY_MAX_BYTES),
        (1, 2, Protection::Encrypted, 300_000),
    ] {
        let config = |side, nth: usize| Config {
            rdma: nics[nth].clone(),
            guard: simulated_guard(),
            protection,
            sharing: Sharing::Mesh,
            ..Medium(Transport::Tcp).config(side)
        };
        let (server, _runtime) = Server::real_at(loopback(), config(1, callee));
        let read_before = metric("rdma_read_bytes_total");
        block_on(async {
            let (fabric, medium) = (client(CLUSTER, config(0, caller)), Medium(Transport::Rdma));
            for thread in 0..2 {
                medium.until_in_use(&fabric, server.thread(thread)).await;
            }
            let large = BufList::from(noise(2, large_bytes));
            let call = |body: &BufList| {
                (append(&fabric, server.thread(1), 0, body.clone(), TIMEOUT), body.clone())
            };
            let all = [&large].into_iter().chain(&bodies).chain([&large]);
            for (call, body) in all.map(call).collect::<Vec<_>>() {
                assert!(call.await.unwrap().1 == body.into_contiguous());
            }
            let transports = [0, 1].map(|thread| fabric.transport(server.thread(thread)));
            assert_eq!(transports, [Some(Transport::Rdma); 2]);
        });
        let has_read = metric("rdma_read_bytes_total") > read_before;
        assert_eq!(has_read, (caller, callee) == (0, 0));
    }
    assert_eq!([metric("fallbacks_total"), metric("bad_frames_total")], [0.0; 2]);
}

fn links_take_turns_at_a_single_read() {
    let medium = Medium(Transport::Rdma);
    let (server, _runtime) = medium.server();
    let scarce =
        RdmaConfig { reads_max: 1, credits: 2, traffic_class: 106, service_level: 3, ..nic(0) };
    let calling = Config { sharing: Sharing::Mesh, ..with(&scarce, 0) };
    block_on(async {
        let (fabric, body) = (client(CLUSTER, calling), noise(1, 300_000));
        for thread in 0..2 {
            medium.until_in_use(&fabric, server.thread(thread)).await;
        }
        let call = |nth: u16| append(&fabric, server.thread(nth % 2), 0, body.clone(), TIMEOUT);
        for call in (0..12).map(call).collect::<Vec<_>>() {
            assert_eq!(call.await.unwrap().1, body);
        }
        medium.assert_in_use(&fabric, &server);
    });
}

fn a_stall_moves_a_busy_link_to_tcp_and_back_with_each_call_arriving_once() {
    let short_timeout = |side: u8| {
        with(&RdmaConfig { timeout: Duration::from_millis(200), ..nic(side) }, side.into())
    };
    let (server, _runtime) = Server::real_at(loopback(), short_timeout(1));
    let calling = short_timeout(0);
    let switch = |position| {
        let script = format!("{SCRIPTS}/soft-roce {position}");
        std::thread::spawn(move || shell(&script))
    };
    switch("storm").join().unwrap();
    block_on(async {
        let (fabric, to) = (client(CLUSTER, calling), server.thread(1));
        await_reason(&fabric, to, "RoCE packets do not get through").await;
        let (mut calls, mut made) = (VecDeque::new(), 0);
        let positions = [("calm", Transport::Rdma), ("storm", Transport::Tcp)];
        for (position, transport) in positions.into_iter().cycle().take(5) {
            let (switching, began, mut settled) = (switch(position), now(), 0);
            while settled < 40 {
                assert!(began.elapsed() < WAIT_MAX, "the link did not move to {transport}");
                let body = noise(made, [0, 100, 8192, 8193, 70_000][made as usize % 5]);
                calls.push_back((append(&fabric, to, made, body.clone(), TIMEOUT), body));
                made += 1;
                if calls.len() == 24 {
                    let (call, body) = calls.pop_front().unwrap();
                    assert_eq!(call.await.unwrap().1, body);
                }
                let is_there = switching.is_finished() && fabric.transport(to) == Some(transport);
                settled += u32::from(is_there);
            }
            switching.join().unwrap();
        }
        for (call, body) in calls {
            assert_eq!(call.await.unwrap().1, body);
        }
        assert_eq!(*server.seen.lock().unwrap(), (0..made).collect::<Vec<_>>());
        assert!(metric("fallbacks_total") >= 2.0);
        await_queue_pairs(2);
    });
}
