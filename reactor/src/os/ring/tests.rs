use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use socket2::{Domain, Socket, Type};

use super::*;
use crate::driver::{Descriptor, Outcome, SocketRequest};
use crate::os::retry::tests::scratch_disk;
use crate::{Buf, BufList, BufMut};

/// Completes the request's first entry with `status`, in place of the kernel.
fn complete_after(status: i32, disk: &Descriptor, command: Command) -> io::Result<Outcome> {
    let (mut ring, mut completions) = (Ring::new(Doorbell::new().unwrap()).unwrap(), Vec::new());
    ring.submit(Token(0), Request::Disk(DiskRequest { disk: disk.clone(), command })).unwrap();
    ring.backlog.pop_back();
    let op = ring.ops[0].as_mut().unwrap();
    // SAFETY: the kernel never saw the entry, and a disk's status is only a number.
    if let Some(result) = unsafe { op.finish(status) } {
        return result;
    }
    ring.backlog.push_back(op.entry(Token(0), &mut ring.zero_copy));
    while completions.is_empty() {
        ring.poll(None, &mut completions);
    }
    completions.remove(0).1
}

/// Sends all of `data` while a thread reads it, and returns how many entries were zero-copy.
fn send(ring: &mut Ring, socket: &Descriptor, peer: &Socket, data: &Buf) -> usize {
    let (mut rest, mut zero_copy, mut completions) = (BufList::from(data.clone()), 0, vec![]);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut received = vec![0; data.len()];
            (&*peer).read_exact(&mut received).unwrap();
            assert!(received == **data);
        });
        while !rest.is_empty() {
            let send = SocketRequest::Send { socket: socket.clone(), data: rest };
            ring.submit(Token(0), Request::Socket(send)).unwrap();
            zero_copy += usize::from(ring.ops[0].as_ref().unwrap().id != 0);
            while completions.is_empty() {
                ring.poll(None, &mut completions);
            }
            let Ok(Outcome::Sent { rest: unsent }) = completions.remove(0).1 else { panic!() };
            rest = unsent;
        }
    });
    while ring.zero_copy.held() > 0 {
        ring.poll(None, &mut completions);
    }
    zero_copy
}

#[test]
fn a_socket_on_which_the_kernel_copies_gets_ordinary_sends_from_then_on() {
    let mut ring = Ring::new(Doorbell::new().unwrap()).unwrap();
    ring.zero_copy = ZeroCopySends::new(true);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp = || {
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (Socket::from(near), Socket::from(listener.accept().unwrap().0))
    };
    let unix = || Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    // Each pair gets the descriptors' numbers of the last.
    for pair in [&tcp as &dyn Fn() -> _, &unix, &tcp] {
        let (near, far) = pair();
        let socket: Descriptor = Arc::new(near);
        let data = Buf::copy_from(&(0..=250).cycle().take(1 << 20).collect::<Vec<u8>>());
        assert_eq!(send(&mut ring, &socket, &far, &data.slice(..4096)), 0);
        assert!(send(&mut ring, &socket, &far, &data) > 0);
        assert_eq!(send(&mut ring, &socket, &far, &data), 0);
        assert!(data.try_into_mut().is_ok(), "the buffer is released");
    }
}

#[test]
fn a_disk_request_survives_transient_errors_and_short_transfers() {
    let (disk, is_direct) = scratch_disk();
    let statuses = [-libc::EAGAIN, -libc::ENOMEM, -libc::EINTR, -libc::ECANCELED, 4096];
    for (fill, status) in (1..).zip(statuses) {
        let data = Buf::copy_from(&[fill; 8192]).into();
        let write = Command::Write { offset: 0, data, durable: is_direct };
        complete_after(status, &disk, write).unwrap();
        let read = Command::Read { offset: 0, buf: BufMut::zeroed(8192) };
        let Ok(Outcome::Read(bytes)) = complete_after(status, &disk, read) else {
            panic!("{status}")
        };
        let skipped = usize::try_from(status).unwrap_or(0);
        assert!(bytes[skipped..].iter().all(|&byte| byte == fill), "{status}");
    }
    assert!(complete_after(-libc::EIO, &disk, Command::Flush).is_err());
}
