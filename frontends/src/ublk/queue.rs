//! Serves one of a device's queues on a reactor.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
};

use cairn_client::{Error, Queue};
use cairn_reactor::{BufMut, FdWatch, Poller, register_poller, spawn, sync::Notify};
use rustix::io::Errno;
use vm_memory::Bytes;

use super::{
    abi::{self, IoDescriptor},
    kernel_queue::KernelQueue,
};
use crate::SECTOR_BYTES;

/// Polls one queue, and runs each of its requests as a task.
struct QueueWorker {
    this: Weak<Self>,
    kernel: RefCell<KernelQueue>,
    queue: Queue,
    /// How many tags the kernel has not retired.
    tags: Cell<u16>,
    retired: Notify,
    has_logged_error: Cell<bool>,
}

/// The future ends when the device has stopped.
pub fn serve(
    kernel: KernelQueue,
    depth: u16,
    queue: Queue,
) -> io::Result<impl Future<Output = ()>> {
    let watch = FdWatch::new(kernel.completion_eventfd()?);
    let worker = Rc::new_cyclic(|this| QueueWorker {
        this: this.clone(),
        kernel: RefCell::new(kernel),
        queue,
        tags: Cell::new(depth),
        retired: Notify::new(),
        has_logged_error: Cell::new(false),
    });
    Ok(async move {
        let _polled = (watch, register_poller(worker.clone()));
        while worker.tags.get() > 0 {
            worker.retired.notified().await;
        }
    })
}

impl QueueWorker {
    async fn handle_request(self: Rc<Self>, tag: u16, request: IoDescriptor) {
        let result = self.execute(tag, &request).await.unwrap_or_else(|error| {
            if !self.has_logged_error.replace(true) {
                tracing::warn!(%error, "a request failed; later ones on its queue are not logged");
            }
            -if error == Error::NoSpace { Errno::NOSPC } else { Errno::IO }.raw_os_error()
        });
        self.kernel.borrow_mut().answer(tag, result);
    }

    /// Returns how many bytes of the buffer it used.
    async fn execute(&self, tag: u16, request: &IoDescriptor) -> Result<i32, Error> {
        const FITS: &str = "the kernel keeps to the device's largest request";
        let (queue, volume) = (&self.queue, self.queue.volume());
        let offset_bytes = request.first_sector.wrapping_mul(SECTOR_BYTES);
        let length_bytes = u64::from(request.sectors) * SECTOR_BYTES;
        match request.op_flags & 0xff {
            abi::OP_READ => {
                let (data, mut at) = (queue.read(offset_bytes, length_bytes).await?, 0);
                for part in &data {
                    self.kernel.borrow().buffer(tag).write_slice(part, at).expect(FITS);
                    at += part.len();
                }
                Ok(length_bytes.try_into().expect(FITS))
            }
            abi::OP_WRITE => {
                let mut data = BufMut::new(length_bytes.try_into().expect(FITS));
                self.kernel.borrow().buffer(tag).read_slice(&mut data, 0).expect(FITS);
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

impl Poller for QueueWorker {
    fn poll(&self) {
        let mut kernel = self.kernel.borrow_mut();
        kernel.flush();
        while let Some((tag, request)) = kernel.receive() {
            if let Some(request) = request {
                let this = self.this.upgrade().expect("it is being polled");
                spawn(this.handle_request(tag, request));
            } else {
                self.tags.update(|tags| tags - 1);
                self.retired.notify_one();
            }
        }
    }

    fn arm(&self) -> bool {
        let mut kernel = self.kernel.borrow_mut();
        kernel.flush();
        kernel.is_idle()
    }
}
