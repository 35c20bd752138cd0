//! Serves one of a device's queues on a reactor.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
};

use cairn_client::{Error, Queue};
use cairn_reactor::{BufMut, Poller, Watch, register_poller, spawn, sync::Notify};
use rustix::io::Errno;
use vm_memory::Bytes;

use super::{
    abi::{self, IoDescriptor},
    channel::Channel,
};
use crate::SECTOR_BYTES;

/// Polls one queue, and runs each of its requests as a task.
struct Server {
    this: Weak<Self>,
    channel: RefCell<Channel>,
    queue: Queue,
    /// How many tags the kernel has not retired.
    tags: Cell<u16>,
    retired: Notify,
    complained: Cell<bool>,
}

/// The future ends when the device has stopped.
pub fn serve(channel: Channel, depth: u16, queue: Queue) -> io::Result<impl Future<Output = ()>> {
    let watch = Watch::new(channel.bell()?);
    let server = Rc::new_cyclic(|this| Server {
        this: this.clone(),
        channel: RefCell::new(channel),
        queue,
        tags: Cell::new(depth),
        retired: Notify::new(),
        complained: Cell::new(false),
    });
    Ok(async move {
        let _polled = (watch, register_poller(server.clone()));
        while server.tags.get() > 0 {
            server.retired.notified().await;
        }
    })
}

impl Server {
    async fn attend(self: Rc<Self>, tag: u16, request: IoDescriptor) {
        let result = self.carry_out(tag, &request).await.unwrap_or_else(|error| {
            if !self.complained.replace(true) {
                tracing::warn!(%error, "a request failed; later ones on its queue are not logged");
            }
            -if error == Error::NoSpace { Errno::NOSPC } else { Errno::IO }.raw_os_error()
        });
        self.channel.borrow_mut().answer(tag, result);
    }

    /// Returns how many bytes of the buffer it used.
    async fn carry_out(&self, tag: u16, request: &IoDescriptor) -> Result<i32, Error> {
        const FITS: &str = "the kernel keeps to the device's largest request";
        let (queue, volume) = (&self.queue, self.queue.volume());
        let offset_bytes = request.first_sector.wrapping_mul(SECTOR_BYTES);
        let length_bytes = u64::from(request.sectors) * SECTOR_BYTES;
        match request.op_flags & 0xff {
            abi::OP_READ => {
                let (data, mut at) = (queue.read(offset_bytes, length_bytes).await?, 0);
                for part in &data {
                    self.channel.borrow().buffer(tag).write_slice(part, at).expect(FITS);
                    at += part.len();
                }
                Ok(length_bytes.try_into().expect(FITS))
            }
            abi::OP_WRITE => {
                let mut data = BufMut::new(length_bytes.try_into().expect(FITS));
                self.channel.borrow().buffer(tag).read_slice(&mut data, 0).expect(FITS);
                queue.write(offset_bytes, data.freeze()).await?;
                Ok(length_bytes.try_into().expect(FITS))
            }
            abi::OP_DISCARD => queue.trim(offset_bytes, length_bytes).await.map(|()| 0),
            abi::OP_WRITE_ZEROES => queue.zero(offset_bytes, length_bytes).await.map(|()| 0),
            abi::OP_FLUSH if volume.is_attached() || volume.is_read_only() => Ok(0),
            abi::OP_FLUSH => Err(Error::Detached),
            _ => Ok(-Errno::OPNOTSUPP.raw_os_error()),
        }
    }
}

impl Poller for Server {
    fn poll(&self) {
        let mut channel = self.channel.borrow_mut();
        channel.flush();
        while let Some((tag, request)) = channel.receive() {
            match request {
                Some(request) => {
                    spawn(self.this.upgrade().expect("it is being polled").attend(tag, request));
                }
                None => {
                    self.tags.update(|tags| tags - 1);
                    self.retired.notify_one();
                }
            }
        }
    }

    fn arm(&self) -> bool {
        let mut channel = self.channel.borrow_mut();
        channel.flush();
        channel.is_idle()
    }
}
