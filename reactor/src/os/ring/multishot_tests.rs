//! Multishot receives. A test ends early on a kernel that lacks them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use socket2::Socket;

use super::*;
use crate::BufMut;
use crate::driver::{Outcome, SocketRequest};
use crate::os::multishot::SMALL_RECEIVES_MIN;
use crate::os::provided_buffers::{BUFFER_BYTES, BUFFERS, ProvidedBuffers};

fn ring() -> Option<Ring> {
    let ring = Ring::new(Doorbell::new().unwrap()).unwrap();
    if !ring.multishot.is_allowed {
        writeln!(io::stderr(), "\n*** SKIPPED: multishot receives need Linux 7.0 ***").ok();
    }
    ring.multishot.is_allowed.then_some(ring)
}

/// A registered socket that has had enough small receives to go multishot, and its peer.
fn connect(ring: &mut Ring) -> (Descriptor, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.set_nodelay(true).unwrap();
    let socket: Descriptor = Arc::new(Socket::from(listener.accept().unwrap().0));
    ring.register(&socket);
    for _ in 0..SMALL_RECEIVES_MIN {
        peer.write_all(b"x").unwrap();
        assert_eq!(receive(ring, &socket, 100).unwrap(), b"x");
    }
    (socket, peer)
}

fn start(ring: &mut Ring, socket: &Descriptor, bytes: usize) {
    let (socket, buf) = (socket.clone(), BufMut::new(1 + bytes));
    let request = SocketRequest::Recv { socket, buf, at: 1, fill: false };
    ring.submit(Token(0), Request::Socket(request)).unwrap();
}

fn outcome(ring: &mut Ring) -> io::Result<Outcome> {
    let mut completions = Vec::new();
    while completions.is_empty() {
        ring.poll(None, &mut completions);
    }
    assert_eq!(completions.len(), 1);
    completions.remove(0).1
}

fn receive(ring: &mut Ring, socket: &Descriptor, bytes: usize) -> io::Result<Vec<u8>> {
    start(ring, socket, bytes);
    let Outcome::Received { buf, bytes } = outcome(ring)? else { panic!() };
    Ok(buf[1..][..bytes].to_vec())
}

#[test]
fn bytes_stay_in_order_as_a_socket_moves_between_the_two_kinds_of_receive() {
    let Some(mut ring) = ring() else { return };
    let ((socket, mut peer), mut rng) = (connect(&mut ring), fastrand::Rng::with_seed(1));
    let (mut multishot, mut ordinary) = (0, 0);
    for _ in 0..40 {
        let mut sent = vec![0; rng.usize(1..3 << 20)];
        rng.fill(&mut sent);
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| peer.write_all(&sent).unwrap());
            while received.len() < sent.len() {
                let bytes = if rng.u8(..100) == 0 { 100_000 } else { rng.usize(1..BUFFER_BYTES) };
                received.extend(receive(&mut ring, &socket, bytes).unwrap());
                *(if ring.multishot.is_busy() { &mut multishot } else { &mut ordinary }) += 1;
            }
        });
        assert!(received == sent);
    }
    assert!(multishot > 0 && ordinary > 0, "{multishot} and {ordinary}");
    drop(peer);
    assert_eq!(receive(&mut ring, &socket, 100).unwrap(), b"");
}

#[test]
fn small_receives_need_no_entry_and_a_cancelled_one_loses_nothing() {
    let Some(mut ring) = ring() else { return };
    let (socket, mut peer) = connect(&mut ring);
    for byte in 0..=u8::MAX {
        start(&mut ring, &socket, 100);
        assert!(ring.multishot.is_busy() && ring.backlog.is_empty() && ring.in_flight == 0);
        peer.write_all(&[byte]).unwrap();
        ring.cancel(Token(0));
        assert!(matches!(outcome(&mut ring), Ok(Outcome::Cancelled(_))));
        assert_eq!(receive(&mut ring, &socket, 100).unwrap(), [byte]);
    }
    Socket::from(peer).set_linger(Some(Duration::ZERO)).unwrap();
    let error = receive(&mut ring, &socket, 100).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_reader_that_pauses_holds_up_nobody_and_its_buffers_come_back() {
    let Some(mut ring) = ring() else { return };
    let (paused, mut eager) = connect(&mut ring);
    for _ in 0..=BUFFERS {
        eager.write_all(b"y").unwrap();
        ring.poll(Some(Duration::from_secs(1)), &mut Vec::new());
    }
    assert!(!ring.multishot.is_busy(), "the buffers have run out");
    let _served_by_ordinary_receives = connect(&mut ring);
    ring.unregister(&paused);
    let _served_by_multishot = connect(&mut ring);
    assert!(ring.multishot.is_busy());
}

#[test]
fn a_socket_closes_when_it_is_unregistered_or_its_ring_is_drained() {
    let Some(mut ring) = ring() else { return };
    for is_drained in [false, true] {
        let (socket, mut peer) = connect(&mut ring);
        assert!(ring.multishot.is_busy());
        if is_drained {
            ring.drain()
        } else {
            ring.unregister(&socket)
        }
        drop(socket);
        while ring.multishot.is_busy() {
            ring.poll(None, &mut Vec::new());
        }
        peer.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn receives_stay_ordinary_once_the_kernel_has_refused_the_buffers() {
    let Some(mut ring) = ring() else { return };
    // A group can be registered only once.
    let _taken = ProvidedBuffers::register(&ring.ring.submitter()).unwrap();
    let _connection = connect(&mut ring);
    assert!(!ring.multishot.is_allowed && !ring.multishot.is_busy());
}
