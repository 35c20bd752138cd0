//! The gateway against the client's mock cluster, in simulated time.

#[path = "../../../client/tests/client/cluster.rs"]
mod cluster;
#[path = "../../../client/tests/client/mock.rs"]
mod mock;
mod peer;

use std::{net::SocketAddr, time::Duration};

use cairn_frontends::nbd::{Config, Gateway, PlaintextPolicy};
use cairn_protocol::wire::{Code, Op};
use cairn_reactor::{net::Listener, now, sleep};
use cluster::{Cluster, run};
use mock::{Fault, MIB};
use peer::*;

const SECOND: Duration = Duration::from_secs(1);

fn config() -> Config {
    Config::new(cairn_security::Guard::without_credential())
}

fn start(cluster: &Cluster, config: Config) -> SocketAddr {
    let config = Config { plaintext: PlaintextPolicy::Anybody, ..config };
    let gateway = Gateway::new(cluster.client("gateway"), config);
    cluster.fabrics.iter().for_each(|fabric| gateway.start(fabric.clone()));
    let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    gateway.listen(listener);
    address
}

async fn open(address: SocketAddr) -> Peer {
    Peer::open(address, "disk").await.unwrap().0
}

async fn refusal(address: SocketAddr, name: &str) -> String {
    Peer::open(address, name).await.err().unwrap()
}

fn holder(cluster: &Cluster) -> String {
    cluster.mock.state().volume.holder.clone()
}

#[test]
fn every_command_works() {
    run(async |cluster| {
        let mut peer = open(start(&cluster, config())).await;
        let data: Vec<u8> = std::iter::repeat_with(|| 1..=251).flatten().take(3 << 20).collect();
        cluster.mock.state().faults.push((Op::Write, Fault::LoseReply));
        assert_eq!(peer.write(7, &data).await, 0);
        cluster.mock.state().faults.push((Op::Read, Fault::FlipBit));
        assert!(peer.read(7, 3 << 20).await == data);
        assert_eq!(peer.call(TRIM, 1, 4096, 4 << 20).await.errno, 0);
        assert_eq!(peer.call(WRITE_ZEROES, 16, 8, 4000).await.errno, 0);
        assert_eq!(peer.write(8192, &[0; 4096]).await, 0);
        assert_eq!(peer.call(WRITE_ZEROES, 2, 0, 4096).await.errno, 95);
        assert_eq!(peer.call(FLUSH, 0, 0, 0).await.errno, 0);
        assert_eq!(peer.read(6, 3).await, [0, 1, 0]);
        for (flags, expected) in
            [(0, &[1, 4095, 0, 4096, 3, 4096, 0, 8 * MIB - 12_287, 3][..]), (8, &[1, 4095, 0])]
        {
            let payload = peer.call(BLOCK_STATUS, flags, 1, 8 << 20).await.payload;
            assert_eq!(payload.chunks(4).map(number).collect::<Vec<_>>(), expected);
        }
        for (code, errno) in [(Code::NoSpace, 28), (Code::Lost, 5)] {
            cluster.mock.state().faults.push((Op::Write, Fault::Refuse(code)));
            assert_eq!(peer.write(0, b"x").await, errno);
        }
    });
}

#[test]
fn an_old_client_gets_simple_replies() {
    run(async |cluster| {
        let mut peer = Peer::connect(start(&cluster, config())).await;
        peer.send_option(1, b"disk").await;
        assert_eq!(number(&peer.take(10).await[..8]), 64 * MIB);
        assert_eq!(peer.write(1, b"abc").await, 0);
        assert_eq!(peer.call(READ, 0, 64 * MIB, 1).await.errno, 22);
        assert_eq!(peer.call(READ, 0, 0, 5).await.errno, 0);
        assert_eq!(peer.take(5).await, b"\0abc\0");
    });
}

#[test]
fn replies_overtake_and_a_disconnect_finishes_what_is_in_flight() {
    run(async |cluster| {
        let mut peer = open(start(&cluster, config())).await;
        cluster.mock.state().faults.extend([(Op::Write, Fault::Delay(SECOND))]);
        let slow = peer.begin_write(0, b"x").await;
        let fast = peer.begin_write(4096, b"y").await;
        peer.request(DISC, 0, 0, 0).await;
        assert_eq!(peer.reply().await.cookie, fast);
        assert_eq!(holder(&cluster), "gateway");
        assert_eq!(peer.reply().await.cookie, slow);
        peer.closed().await;
        assert_eq!(holder(&cluster), "");
    });
}

#[test]
fn listing_and_info_attach_nothing_and_refusals_name_their_cause() {
    run(async |cluster| {
        let address = start(&cluster, Config { connections_max: 1, ..config() });
        let client = cluster.client("other");
        client.create_snapshot(&cluster.fabrics[0], "disk", "s", None).await.unwrap();
        let mut peer = Peer::connect(address).await;
        assert_eq!(peer.option(3, &[]).await.unwrap(), [counted(b"disk"), counted(b"disk@s")]);
        let infos = peer.option(6, &[counted(b"disk"), vec![0, 0]].concat()).await.unwrap();
        assert_eq!(infos[1], [0, 3, 0, 0, 0, 1, 0, 0, 16, 0, 2, 0, 0, 0]);
        assert!(peer.option(6, &[255; 6]).await.unwrap_err().starts_with("3 "));
        assert!(peer.option(99, b"?").await.unwrap_err().starts_with("1 "));
        peer.option(2, &[]).await.unwrap();
        peer.closed().await;
        assert_eq!(cluster.mock.state().volume.attachment, 1);

        client.open("disk").await.unwrap().attach(&cluster.fabrics[0]).await.unwrap();
        assert_eq!(refusal(address, "disk").await, "2 attached by other");
        assert!(refusal(address, "nope").await.starts_with("6 there is no volume"));
        assert!(refusal(address, "disk@t").await.starts_with("6 there is no snapshot"));
        assert!(refusal(address, "").await.contains("no default export"));
        cluster.mock.state().masters_away = true;
        assert!(refusal(address, "disk").await.starts_with("7 the masters are unreachable"));
        cluster.mock.state().masters_away = false;
        let (mut snapshot, _) = Peer::open(address, "disk@s").await.unwrap();
        assert_eq!(snapshot.write(0, b"x").await, 1);
        assert_eq!(snapshot.read(0, 1).await, [0]);
        assert!(refusal(address, "disk@s").await.contains("limit of 1"));
    });
}

#[test]
fn connections_share_an_attachment_and_follow_the_volume() {
    run(async |cluster| {
        let address = start(&cluster, config());
        let mut first = open(address).await;
        assert_eq!(first.write(0, b"1").await, 0);
        cluster.mock.state().masters_away = true;
        assert_eq!(open(address).await.read(0, 1).await, b"1");
        cluster.mock.state().masters_away = false;
        cluster.mock.state().volume.size_bytes *= 2;
        assert_eq!(Peer::open(address, "disk").await.unwrap().1, 128 * MIB);
        assert_eq!(cluster.mock.state().volume.attachment, 2);

        cluster.client("operator").force_detach(&cluster.fabrics[0], "disk").await.unwrap();
        let mut second = open(address).await;
        assert_eq!((first.write(0, b"x").await, second.write(0, b"2").await), (1, 0));
        drop(first);
        sleep(SECOND).await;
        assert_eq!(holder(&cluster), "gateway");

        cluster.mock.state().volume.id += 1;
        cluster.mock.state().segments.clear();
        assert_eq!(open(address).await.read(0, 1).await, [0]);
        assert_eq!(second.write(0, b"x").await, 5);
    });
}

#[test]
fn a_reconnect_is_never_overtaken_or_detached_by_its_predecessor() {
    run(async |cluster| {
        let address = start(&cluster, config());
        for delay_ms in [0, 1, 2, 400] {
            let mut old = open(address).await;
            let delay = Fault::Delay(Duration::from_millis(delay_ms));
            cluster.mock.state().faults.push((Op::Write, delay));
            old.begin_write(0, b"old").await;
            drop(old);
            let mut new = open(address).await;
            assert_eq!(new.write(0, b"new").await, 0);
            sleep(SECOND).await;
            assert_eq!((new.read(0, 3).await, holder(&cluster)), (b"new".into(), "gateway".into()));
        }
        cluster.mock.state().masters_away = true;
        sleep(SECOND * 30).await;
        cluster.mock.state().masters_away = false;
        sleep(SECOND * 10).await;
        assert_eq!(holder(&cluster), "");
    });
}

#[test]
fn bad_input_harms_only_its_own_connection() {
    run(async |cluster| {
        let address = start(&cluster, config());
        let mut good = open(address).await;
        assert_eq!(good.write(64 * MIB - 1, &[1; 9000]).await, 28);
        assert_eq!(good.call(READ, 0, 0, u32::MAX).await.errno, 22);
        assert_eq!(good.call(42, 0, 0, 1).await.errno, 22);
        assert_eq!(good.call(READ, 0, 0, 0).await.errno, 0);

        let peer = open(address).await;
        peer.send(&[0xff; 28]).await;
        peer.closed().await;
        let mut peer = open(address).await;
        peer.request(WRITE, 0, 0, u32::MAX).await;
        peer.closed().await;
        let peer = Peer::connect(address).await;
        peer.send(b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff").await;
        peer.closed().await;

        let mut silent = Vec::new();
        for _ in 0..300 {
            silent.push(Peer::connect(address).await);
        }
        assert_eq!(open(address).await.write(0, b"x").await, 0);
        for peer in silent {
            peer.closed().await;
        }
        assert_eq!(good.read(0, 1).await, b"x");
    });
}

#[test]
fn stalled_clients_are_closed_only_when_they_block_others() {
    run(async |cluster| {
        let address = start(&cluster, config());
        let (mut paused, mut good) = (open(address).await, open(address).await);
        paused.request(READ, 0, 0, 32 << 20).await;
        sleep(SECOND * 60).await;
        assert_eq!(paused.reply().await.payload.len(), (32 << 20) + 8);

        let (mut not_reading, mut not_sending) = (open(address).await, open(address).await);
        not_reading.request(READ, 0, 0, 32 << 20).await;
        not_sending.request(WRITE, 0, 0, 32 << 20).await;
        sleep(SECOND).await;
        let began = now();
        assert_eq!(good.write(0, &vec![1; 1 << 20]).await, 0);
        assert!(began.elapsed() < SECOND);
        assert_eq!(good.read(0, 8 << 20).await[0], 1);
        assert!(began.elapsed() > SECOND && began.elapsed() < SECOND * 6);
    });
}
