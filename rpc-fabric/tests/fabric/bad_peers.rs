//! Peers of other clusters or versions, and peers that break the protocol. The bytes here follow
//! docs/internals/fabric.md, not the code.

use std::net::SocketAddr;

use cairn_fabric::{CallError, Config};
use cairn_protocol::wire::{BODY_MAX_BYTES, Code};
use cairn_protocol::{ClusterId, Level, Levels, crc32c};
use cairn_reactor::Buf;
use cairn_reactor::net::{Reader, Stream};
use cairn_reactor::sim::Sim;
use cairn_security::Guard;
use zerocopy::IntoBytes;

use crate::peer::*;

/// Offers only `version`, with an extension, and returns the answer's status.
pub async fn greet(address: SocketAddr, cluster: ClusterId, version: u16) -> (Reader, u8) {
    let fields = [version, version, 0, 0];
    let offer = [b"CAIRNFAB", fields.as_bytes(), cluster.as_bytes(), 3u32.as_bytes()].concat();
    let offer = [&offer, crc32c(&offer).as_bytes(), b"ext"].concat();
    let mut reader = Reader::new(&Stream::connect_tcp(address).await.unwrap());
    reader.stream().send_all(Buf::copy_from(&offer).into()).await.unwrap();
    let answer: [u8; 32] = reader.read_array().await.unwrap();
    assert_eq!(answer[16..24], *CLUSTER.as_bytes());
    let extension_bytes = u32::from_le_bytes(answer[24..28].try_into().unwrap());
    reader.skip(extension_bytes as usize).await.unwrap();
    (reader, answer[14])
}

fn frame(kind: u8, flags: u8, op: u16, head: &[u8], body_bytes: usize) -> Buf {
    let (head_bytes, body_bytes) = (u16::try_from(head.len()), u32::try_from(body_bytes));
    let summed = [
        &[kind, flags],
        head_bytes.unwrap().as_bytes(),
        77u64.as_bytes(),
        [op, 0, 0, 0].as_bytes(),
        [body_bytes.unwrap(), 0].as_bytes(),
        head,
    ]
    .concat();
    Buf::copy_from(&[crc32c(&summed).as_bytes(), &summed].concat())
}

pub fn request(op: u16, head: &[u8], body_bytes: usize) -> Buf {
    frame(1, 0, op, head, body_bytes)
}

async fn is_closed(reader: &mut Reader) -> bool {
    reader.at_end().await.unwrap_or(true)
}

#[test]
fn other_clusters_versions_and_protocols_are_refused() {
    over_tcp(async |server| {
        for (cluster, version, status) in [(CLUSTER, 9, 1), (ClusterId(2), 1, 2)] {
            let (mut reader, answered) = greet(server.address, cluster, version).await;
            assert_eq!(answered, status);
            assert!(is_closed(&mut reader).await);
        }
        let foreign = ping(&client(ClusterId(2), Config::unchecked()), server.thread(0)).await;
        assert_eq!(foreign.unwrap_err(), CallError::Unreachable);

        let mut reader = Reader::new(&Stream::connect_tcp(server.address).await.unwrap());
        reader.stream().send_all(Buf::copy_from(b"GET / HTTP/1.1\r\n").into()).await.unwrap();
        assert!(is_closed(&mut reader).await);
        assert!(server.seen.lock().unwrap().is_empty());
    });
}

#[test]
fn either_end_drops_an_older_peer_once_the_level_is_raised() {
    let first = Levels { min: Level::FIRST, max: Level::FIRST };
    for server_is_old in [false, true] {
        let (old, new) = (Config { levels: first, ..Config::unchecked() }, Config::unchecked());
        let level = new.cluster_level.clone();
        let [serving, calling] = if server_is_old { [old, new] } else { [new, old] };
        let sim = Sim::new(1);
        let (server, _process) = Server::simulated(&sim.host("server"), serving);
        sim.block_on(async {
            let (fabric, current) = (client(CLUSTER, calling), plain_client());
            for caller in [&fabric, &current] {
                ping(caller, server.thread(0)).await.unwrap();
            }
            level.raise(Level(2));
            // On the connection that is open, and then on a new one.
            for _ in 0..2 {
                assert_eq!(
                    ping(&fabric, server.thread(0)).await.unwrap_err(),
                    CallError::Unreachable
                );
            }
            ping(&current, server.thread(0)).await.unwrap();
            assert_eq!(server.seen.lock().unwrap().len(), 3);
        });
    }
}

#[test]
fn a_bad_frame_closes_only_its_own_connection() {
    over_tcp(async |server| {
        let fabric = plain_client();
        for bad in [
            Buf::copy_from(&[0; 32]),
            Buf::copy_from(&[0xff; 32]),
            request(2, &[0; 32], BODY_MAX_BYTES + 1),
            request(2, &[0; 129], 0),
            request(6, &[0; 40], 32),
            frame(2, 0, 2, &[], 0),
            frame(9, 0, 2, &[0; 32], 0),
            frame(1, 0x80, 2, &[0; 32], 0),
        ] {
            let (mut reader, _) = greet(server.address, CLUSTER, 1).await;
            reader.stream().send_all(bad.into()).await.unwrap();
            assert!(is_closed(&mut reader).await);
            ping(&fabric, server.thread(0)).await.unwrap();
        }
        assert_eq!(server.seen.lock().unwrap().len(), 8);
    });
}

#[test]
fn a_later_release_may_send_unknown_requests_and_longer_heads() {
    over_tcp(async |server| {
        let (mut reader, _) = greet(server.address, CLUSTER, 1).await;
        let both = [request(999, b"new", 0), request(2, &[0; 128], 0)];
        reader.stream().send_all(both.into_iter().collect()).await.unwrap();
        let refusal: [u8; 40] = reader.read_array().await.unwrap();
        assert_eq!((refusal[4], refusal[8]), (3, 77));
        assert_eq!(refusal[16..20], *[999, Code::Unsupported as u16].as_bytes());
        let mut reply: [u8; 32] = reader.read_array().await.unwrap();
        assert_eq!(reply[..4], *crc32c(&reply[4..]).as_bytes());
        // The server's time varies.
        reply[18..20].fill(0);
        assert_eq!(reply[4..], frame(2, 0, 2, &[], 0)[4..]);
    });
}

#[test]
fn a_process_without_a_credential_neither_calls_nor_serves() {
    let configs = [Config::new(Guard::without_credential()), Config::unchecked()];
    for (calling, serving) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let sim = Sim::new(1);
        let (server, _process) = Server::simulated(&sim.host("server"), configs[serving].clone());
        let result = sim.block_on(async {
            ping(&client(CLUSTER, configs[calling].clone()), server.thread(0)).await.map(drop)
        });
        let expected =
            if (calling, serving) == (1, 1) { Ok(()) } else { Err(CallError::Unreachable) };
        assert_eq!(result, expected, "{calling} calls {serving}");
    }
}
