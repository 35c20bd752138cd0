//! Requests that are out of range, oversized or malformed. Each gets an error or a closed
//! connection, while another client goes on.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
};

use cairn_protocol::{crc32c, wire::Op};
use cairn_security::{Guard, TlsService, TlsSession};
use fastrand::Rng;

use crate::harness::{
    BLOCK, Cluster, Json, Load, MIB, Model, Nbd, TIMEOUT,
    nbd::{self, EINVAL, ENOSPC, expect_closed},
    noise,
};

#[test]
fn bad_nbd_requests_get_errors_and_change_nothing() {
    let cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    let mut model = Model::filled(&cluster, "target", MIB);
    let mut nbd = cluster.connect("target");
    for (command, flags, offset, length, errno) in [
        (nbd::READ, 0, MIB, 1, EINVAL),
        (nbd::READ, 0, u64::MAX, BLOCK, EINVAL),
        (nbd::READ, 0, 0, u32::MAX.into(), EINVAL),
        (nbd::WRITE, 0, MIB - 1, 2, ENOSPC),
        (nbd::WRITE, 0, u64::MAX - 1, BLOCK, ENOSPC),
        (nbd::WRITE, 1 << 15, 0, BLOCK, EINVAL),
        (nbd::TRIM, 0, 0, MIB + 1, EINVAL),
        (nbd::WRITE_ZEROES, 0, BLOCK, MIB, ENOSPC),
        (0x7777, 0, 0, BLOCK, EINVAL),
    ] {
        let data = if command == nbd::WRITE { noise(&mut model.rng, length) } else { Vec::new() };
        nbd.send(command, flags, offset, length, &data).unwrap();
        assert_eq!(nbd.receive().unwrap().1, Err(errno), "command {command} at {offset}");
    }
    model.check_on(&mut nbd);

    assert_eq!(cluster.connect("demo").call(nbd::READ, 0, 512 * MIB, &[]).err(), Some(EINVAL));
    // Writes whose data never comes in full.
    for length in [BLOCK, u32::MAX.into()] {
        let mut nbd = cluster.connect("target");
        nbd.send(nbd::WRITE, 0, 0, length, b"only this").unwrap();
        nbd.stream.shutdown(Shutdown::Write).unwrap();
        expect_closed(&mut nbd.stream);
    }
    nbd.stream.write_all(&noise(&mut model.rng, 100)).unwrap();
    expect_closed(&mut nbd.stream);

    // Clients that request gibibytes and never read the replies.
    let mut not_reading = cluster.connect("target");
    for _ in 0..100 {
        not_reading.send(nbd::READ, 0, 0, MIB, &[]).unwrap();
    }
    let mut not_reading = cluster.connect("demo");
    for _ in 0..100 {
        not_reading.send(nbd::READ, 0, 0, 32 * MIB, &[]).unwrap();
    }
    model.check(&cluster);
    load.finish(&cluster);
    assert!(cluster.peak_memory_bytes("gateway-1") < 300 * MIB);
}

#[test]
fn bad_nbd_handshakes_get_errors() {
    let cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    let socket = cluster.path("nbd.sock");
    let _silent = Nbd::greet(&socket);

    let mut nbd = Nbd::greet(&socket);
    assert!(nbd.option(0xdead, b"what").is_err());
    assert!(nbd.option(nbd::OPTION_GO, &[0xff; 6]).is_err());
    assert!(nbd.option(nbd::OPTION_GO, &[]).is_err());
    for name in ["absent", "demo@absent"] {
        let refusal = nbd.go(name).unwrap_err();
        assert!(refusal.contains("absent"), "{refusal}");
    }
    for name in ["", "../demo", "demo@", "\x1b[2J\n", &"x".repeat(4096)] {
        assert!(nbd.go(name).is_err(), "{name:?}");
    }
    nbd.go("demo").unwrap();

    let endless_option = [b"IHAVEOPT", &nbd::OPTION_GO.to_be_bytes()[..], &[0xff; 4]].concat();
    for bytes in [&b"GET / HTTP/1.1\r\nHost: cairn\r\n\r\n"[..], &endless_option] {
        let mut nbd = Nbd::greet(&socket);
        nbd.stream.write_all(bytes).unwrap();
        expect_closed(&mut nbd.stream);
    }
    load.finish(&cluster);
    assert!(!cluster.log("gateway-1").contains('\x1b'));
}

const GREETING_BYTES: usize = 32;
const HEADER_BYTES: usize = 32;
const KIND_REQUEST: u8 = 1;
const KIND_REFUSAL: u8 = 3;

fn dial(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

/// Opens a fabric connection. The flag tells whether the node accepted it.
fn greet(
    guard: &Guard,
    address: &str,
    cluster: u64,
    version: u16,
    thread: u16,
) -> (TcpStream, bool) {
    let fields = [version, version, thread, 0].map(u16::to_le_bytes).concat();
    let mut greeting = [b"CAIRNFAB", &fields[..], &cluster.to_le_bytes(), &[0; 4]].concat();
    greeting.extend(crc32c(&greeting).to_le_bytes());
    let (mut stream, mut answer) = (dial(address), Vec::new());
    let mut session = TlsSession::connect(guard, TlsService::Fabric).unwrap();
    session.write(&greeting).unwrap();
    while answer.len() < GREETING_BYTES {
        stream.write_all(&session.take_output()).unwrap();
        let mut received = [0; 4096];
        let bytes = stream.read(&mut received).unwrap();
        assert!(bytes > 0 && session.receive_record(&received[..bytes], &mut answer).unwrap());
    }
    (stream, answer[14..16] == [0, 0])
}

/// A frame with right checksums, which claims a body of `body_bytes`.
fn frame(kind: u8, op: u16, head: &[u8], body: &[u8], body_bytes: usize) -> Vec<u8> {
    let summed = [
        &[kind, 1][..],
        &u16::try_from(head.len()).unwrap().to_le_bytes(),
        &7u64.to_le_bytes(),
        &[op, 0, 0, 0].map(u16::to_le_bytes).concat(),
        &u32::try_from(body_bytes).unwrap().to_le_bytes(),
        &crc32c(body).to_le_bytes(),
        head,
    ]
    .concat();
    [&crc32c(&summed).to_le_bytes(), &summed[..], body].concat()
}

#[test]
fn bad_fabric_requests_are_refused_or_end_their_connection() {
    // With stronger protection, authentication would reject each frame before its defect is seen.
    let cluster = Cluster::dev("--protection connection");
    let load = Load::on_new_volume(&cluster);
    let id = u64::from_str_radix(cluster.status()["cluster"].text(), 16).unwrap();
    let guard = Guard::load(&cluster.path("credentials/blockserver-1")).unwrap();
    let greet = |address: &str, id, version, thread| greet(&guard, address, id, version, thread);
    let mut rng = Rng::with_seed(1);
    for node in ["chunkserver-1", "blockserver-1"].map(|name| cluster.node(name)) {
        let address = node["address"].text();
        let mut garbled = dial(address);
        garbled.write_all(&noise(&mut rng, 200)).unwrap();
        expect_closed(&mut garbled);
        for (id, version, thread) in [(!id, 2, 0), (id, 1, 0), (id, u16::MAX, 0), (id, 2, u16::MAX)]
        {
            let (mut stream, accepted) = greet(address, id, version, thread);
            assert!(!accepted);
            expect_closed(&mut stream);
        }

        let mut damaged = frame(KIND_REQUEST, Op::Fetch as u16, &[0; 24], &[], 0);
        damaged[HEADER_BYTES] ^= 1;
        for bytes in [
            damaged,
            noise(&mut rng, 200),
            frame(99, Op::Fetch as u16, &[0; 24], &[], 0),
            frame(KIND_REQUEST, Op::Fetch as u16, &[0; 1000], &[], 0),
            frame(KIND_REQUEST, Op::Append as u16, &[0; 32], &[], u32::MAX as usize),
        ] {
            let (mut stream, accepted) = greet(address, id, 2, 0);
            assert!(accepted);
            stream.write_all(&bytes).unwrap();
            expect_closed(&mut stream);
        }

        // Well-formed frames of every kind of request, whose heads are too short or make no sense.
        let (mut stream, _) = greet(address, id, 2, 0);
        for op in 0..48 {
            for head in [vec![], vec![0; 128], vec![0xff; 128], noise(&mut rng, 128)] {
                let body = noise(&mut rng, 50);
                stream.write_all(&frame(KIND_REQUEST, op, &head, &body, body.len())).unwrap();
                let mut refusal = [0; HEADER_BYTES + 8];
                stream.read_exact(&mut refusal).unwrap_or_else(|why| panic!("op {op}: {why}"));
                assert_eq!(refusal[4], KIND_REFUSAL, "op {op} with {head:x?}");
            }
        }
    }
    for key in
        [&cluster.config("master-1")["master"]["listen"], &cluster.config("master-1")["metrics"]]
    {
        let mut garbled = dial(key.as_str().unwrap());
        garbled.write_all(&noise(&mut rng, 200)).unwrap();
        expect_closed(&mut garbled);
    }
    load.finish(&cluster);
}
