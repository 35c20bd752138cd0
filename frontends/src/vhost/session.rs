//! One VMM's connection: the loop that reads its messages, and tells it of a resize.

use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Arc, Mutex},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags},
};
use vhost::vhost_user::{
    BackendReqHandler, Error,
    message::{BackendReq, FrontendReq},
};

use super::{control::MessageHandler, device::Device};
use crate::process;

/// How long the VMM must have been silent before it is sent a notification. Some versions of QEMU
/// confuse the replies if a notification arrives among their own messages.
const QUIET_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const PROTOCOL_VERSION: u32 = 1;

/// Returns when the VMM has gone.
pub fn serve(device: &Arc<Device>, stream: UnixStream) -> io::Result<()> {
    let vmm = process::unix_peer(&stream);
    let control = Arc::new(Mutex::new(MessageHandler::new(device.clone(), vmm)));
    let mut handler = BackendReqHandler::from_stream(stream.try_clone()?, control.clone());
    let handler_state = || control.lock().expect("a panic ends this thread, its only user");
    let (mut backend_socket, mut size_bytes) = (None, device.volume.size_bytes());
    loop {
        match rustix::event::poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&QUIET_PERIOD)) {
            Ok(1..) => {}
            Ok(0) | Err(Errno::INTR) => {
                match &backend_socket {
                    Some(socket) if handler_state().take_size_change() => {
                        send_config_change(socket)
                    }
                    None if handler_state().has_grown_unseen(&mut size_bytes) => {
                        tracing::warn!(
                            "the volume has grown, but this VMM takes no notices, so its guest \
                             keeps the old size; remove the disk from the VM and add it again, or \
                             restart the VM"
                        );
                    }
                    _ => {}
                }
                continue;
            }
            Err(error) => return Err(error.into()),
        }
        backend_socket = peek_backend_socket(&stream).or(backend_socket);
        match handler.handle_request() {
            Ok(()) => {}
            Err(Error::Disconnected | Error::SocketBroken(_)) => return Ok(()),
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// A copy of the socket for notifications, if the next message is `SET_BACKEND_REQ_FD`. The `vhost`
/// crate hides that descriptor, and cannot send a configuration change.
fn peek_backend_socket(stream: &UnixStream) -> Option<OwnedFd> {
    let mut request = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut request)], &mut extras, flags).ok()?;
    let descriptor = extras.drain().find_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.filter(|_| u32::from_ne_bytes(request) == u32::from(FrontendReq::SET_BACKEND_REQ_FD))
}

fn send_config_change(socket: &OwnedFd) {
    let header = [BackendReq::CONFIG_CHANGE_MSG.into(), PROTOCOL_VERSION, 0].map(u32::to_ne_bytes);
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    if let Err(error) = rustix::net::send(socket, header.as_flattened(), flags) {
        tracing::warn!(%error, "cannot tell the VMM of the disk's new size");
    }
}
