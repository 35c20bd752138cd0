//! A virtio-blk device for one VM at a time, served over vhost-user.
//!
//! A thread of its own answers the VMM's messages, which are few and may block. Each virtqueue is
//! polled by a reactor, which carries its requests from start to finish.

mod attachment;
mod block;
mod control;
mod device;
mod inflight;
mod layout;
mod mapping;
mod memory;
#[cfg(test)]
mod pinned;
mod queue_worker;
mod request_order;
mod ring;
mod session;

use std::{
    fs,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

pub use block::Serial;
use cairn_client::Error;
use cairn_reactor::net::BindError;
use rustix::event::{PollFd, PollFlags, Timespec};

use self::{attachment::AttachmentManager, device::Device};
use crate::{ClientRuntime, process};

/// How often a restarted export checks that its VMM, which has not reconnected yet, still runs.
const VMM_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// A socket that VMMs can connect to. They wait until it is served.
pub struct Socket {
    listener: UnixListener,
    file: SocketFile,
}

/// Removes the socket's file on drop.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

impl Socket {
    /// Binds a socket that only its owner can use. Replaces a socket whose server is gone.
    pub fn bind(path: &Path) -> Result<Self, BindError> {
        let listener = cairn_reactor::net::bind_unix_blocking(path)?;
        Ok(Self { listener, file: SocketFile(path.to_owned()) })
    }
}

/// A device that is being served, until the process ends.
pub struct Export {
    device: Arc<Device>,
    _file: SocketFile,
}

impl Export {
    /// Opens the volume or snapshot `name`. A volume is attached only once a guest runs, so the
    /// destination of a migration can be made ready while the source has it.
    pub fn start(
        runtime: &ClientRuntime,
        name: &str,
        serial: Option<Serial>,
        socket: Socket,
    ) -> Result<Self, Error> {
        let volume = runtime.open(name)?;
        let opened = volume.clone();
        let adopted = !volume.is_read_only()
            && runtime.run(async move |_| opened.adopt_attachment().await)?;
        let host = attachment::vmm_host(runtime);
        let vmm = volume.recorded_users().into_iter().find(|user| user.host == host);
        let device = Arc::new(Device {
            runtime: runtime.clone(),
            serial: serial.unwrap_or_else(|| Serial::of_name(name)),
            attachment: AttachmentManager::start(runtime, volume.clone()),
            volume,
            in_use: adopted.into(),
        });
        let (Socket { listener, file }, served) = (socket, device.clone());
        thread::spawn(move || {
            let mut polled = [PollFd::new(&listener, PollFlags::IN)];
            while adopted && rustix::event::poll(&mut polled, Some(&VMM_CHECK_INTERVAL)) == Ok(0) {
                if vmm.as_ref().and_then(process::is_running) == Some(false) {
                    served.in_use.store(false, SeqCst);
                    served.attachment.leave(<_>::default());
                    break;
                }
            }
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| session::serve(&served, stream)) {
                    tracing::warn!(%error, "closing a vhost-user connection");
                    thread::sleep(Duration::from_millis(100));
                }
            }
        });
        Ok(Self { device, _file: file })
    }

    /// Prepares for the process's end, and returns whether a guest is left waiting. If so the
    /// volume stays attached, for the next process on this socket.
    pub fn stop(self) -> bool {
        let in_use = self.device.in_use.load(SeqCst);
        if !in_use {
            self.device.attachment.leave(<_>::default());
        }
        in_use
    }
}
