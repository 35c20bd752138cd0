//! The bytes of requests, and the reading of replies, with a socket pair in place of the kernel.

use std::os::unix::net::UnixDatagram;

use super::*;

const ACK: &str = "14000000 0200 0001 00000000 00000000 00000000";
const NO_ENTRY: &str = "14000000 0200 0000 00000000 00000000 feffffff";

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.replace(' ', "")).unwrap()
}

/// A socket on which `replies` are waiting, and the kernel's end of it.
fn socket_with(replies: &[&str]) -> (OwnedFd, UnixDatagram) {
    let (socket, kernel) = UnixDatagram::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    for reply in replies {
        kernel.send(&bytes(reply)).unwrap();
    }
    (socket.into(), kernel)
}

fn received(kernel: &UnixDatagram) -> Vec<u8> {
    let mut buffer = [0; 256];
    let length = kernel.recv(&mut buffer).unwrap();
    buffer[..length].into()
}

#[test]
fn attributes_are_padded_and_keep_their_flags() {
    let nested = attribute(NLA_F_NESTED | 7, &attribute(1, b"abcde"));
    assert_eq!(nested, bytes("1000 0780 0900 0100 6162636465 000000"));
    assert_eq!(find(&nested, 7).and_then(|inner| find(inner, 1)), Some(&b"abcde"[..]));
}

#[test]
fn parsing_stops_at_a_malformed_attribute() {
    for malformed in ["0000 0200 0400 0300", "0900 0200 00", "04"] {
        let reply = [attribute(1, b"a"), bytes(malformed)].concat();
        assert_eq!(attributes(&reply).collect::<Vec<_>>(), [(1, &b"a"[..])]);
        assert!(require::<2>(&reply, 1).is_err());
    }
}

#[test]
fn a_routing_request_ends_with_its_first_reply() {
    let reply = "1c000000 4e00 0000 00000000 00000000 00150000 0500 0d00 2a000000";
    let (socket, kernel) = socket_with(&[reply, NO_ENTRY, "10000000 4e00 0000"]);
    let ask = || request(&socket, 78, 0, &[0, 21, 0, 0], &attribute(1, b"eth0\0"));
    assert_eq!(ask().unwrap(), attribute(13, &[42]));
    let sent = "20000000 4e00 0100 00000000 00000000 00150000 0900 0100 6574683000 000000";
    assert_eq!(received(&kernel), bytes(sent));
    assert_eq!(ask().unwrap_err().kind(), io::ErrorKind::NotFound);
    assert_eq!(ask().unwrap_err().kind(), InvalidData);
}

#[test]
fn a_family_is_found_by_name_and_each_call_is_acknowledged() {
    let found =
        "24000000 1000 0000 00000000 00000000 01020000 0800 0200 6e626400 0600 0100 2300 0000";
    let (socket, kernel) = socket_with(&[found, ACK, ACK, found, NO_ENTRY]);
    let family = Family { socket, id: CONTROLLER }.resolve("nbd").unwrap();
    let sent = "1c000000 1000 0500 00000000 00000000 03010000 0800 0200 6e626400";
    assert_eq!(received(&kernel), bytes(sent));

    assert_eq!(family.call(2, &attribute(1, &7u32.to_ne_bytes())).unwrap(), []);
    let sent = "1c000000 2300 0500 00000000 00000000 02010000 0800 0100 07000000";
    assert_eq!(received(&kernel), bytes(sent));
    assert_eq!(family.call(2, &[]).unwrap_err().kind(), io::ErrorKind::NotFound);
}
