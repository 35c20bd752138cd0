//! The body of the fuzz target for NBD: a whole connection to a simulated gateway.

use std::time::Duration;

use cairn_client::Client;
use cairn_fabric::FabricNode;
use cairn_protocol::{
    ClusterId,
    control::{Masters, PendingReply, Transport},
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use cairn_reactor::{
    Buf, Handle,
    net::{Listener, Reader, Stream},
    sim::Sim,
    spawn,
};

use crate::nbd::{Config, Gateway, PlaintextPolicy};

const REPLY_MAGICS: [[u8; 4]; 2] = [[0x67, 0x44, 0x66, 0x98], [0x66, 0x8e, 0x33, 0xef]];

/// Masters with one volume, which can only be read and has never been written.
struct BlankMasters;

impl Transport for BlankMasters {
    fn send(&self, request: pb::Request) -> PendingReply {
        let volume = pb::VolumeInfo {
            id: 1,
            name: "v".into(),
            size_bytes: 64 << 10,
            segment_bytes: 8 << 20,
            stripe_bytes: 2 << 20,
            stripe_width: 4,
            read_only: true,
            ..Default::default()
        };
        let body = match request.body {
            Some(Request::GetVolume(_)) => Reply::VolumeInfo(volume),
            Some(Request::ListVolumes(_)) => {
                Reply::VolumeList(pb::VolumeList { volumes: vec![volume] })
            }
            _ => Reply::SegmentRoute(pb::SegmentRoute::default()),
        };
        Box::pin(async { Ok(body.into()) })
    }
}

/// Sends `input` as all of a client's bytes, and returns whether a request was answered. Panics
/// unless the gateway then closes the connection.
pub fn nbd(input: &[u8]) -> bool {
    let sim = Sim::new(1);
    sim.set_time_limit(Duration::from_secs(600));
    sim.block_on(async {
        let client = Client::new(cairn_client::Config::new("gateway"), Masters::new(BlankMasters));
        let fabric = cairn_fabric::Config::unchecked();
        let config =
            Config { plaintext: PlaintextPolicy::Anybody, ..Config::new(fabric.guard.clone()) };
        let gateway = Gateway::new(client, config);
        gateway.start(FabricNode::new(ClusterId(1), &[Handle::current()], fabric).fabric(0));
        let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).expect("a free port");
        let address = listener.local_addr().expect("it is TCP");
        gateway.listen(listener);
        let stream = Stream::connect_tcp(address).await.expect("it listens");
        let (mut reader, input) = (Reader::new(&stream), Buf::copy_from(input));
        spawn(async move {
            stream.send_all(input.into()).await.ok();
            stream.shutdown_write();
        });
        let mut answered = false;
        while !reader.at_end().await.unwrap_or(true) {
            let start = &reader.buffered()[..reader.buffered().len().min(512)];
            answered |= start.windows(4).any(|word| REPLY_MAGICS.iter().any(|it| it == word));
            reader.consume(reader.buffered().len());
        }
        answered
    })
}

pub fn nbd_seeds() -> Vec<Vec<u8>> {
    let option = |number: u8, data: &[u8]| {
        let bytes = u8::try_from(data.len()).expect("it is short");
        [b"IHAVEOPT", &[0, 0, 0, number, 0, 0, 0, bytes][..], data].concat()
    };
    let request = |command: u8, bytes: u8| {
        [&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, command][..], &[0; 19], &[bytes]].concat()
    };
    let (name, contexts) =
        (b"\0\0\0\x01v\0\x01\0\x01", b"\0\0\0\x01v\0\0\0\x01\0\0\0\x0fbase:allocation");
    let modern =
        [(5, &[][..]), (3, &[]), (8, &[]), (9, contexts), (10, contexts), (6, name), (7, name)];
    let modern = modern.map(|(number, data)| option(number, data)).concat();
    let mut requests =
        [(0, 200), (7, 200), (3, 0), (4, 9), (6, 9), (1, 2)].map(|it| request(it.0, it.1)).concat();
    requests.extend(b"xy");
    [modern, option(1, b"v")]
        .map(|options| [&[0, 0, 0, 1][..], &options, &requests].concat())
        .into()
}

#[cfg(test)]
#[path = "../../fuzz/mangle.rs"]
mod mangle;

#[test]
fn mangled_connections_are_served_or_closed() {
    mangle::exercise(&nbd_seeds(), 2000, nbd);
}
