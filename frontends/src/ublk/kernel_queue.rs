//! One queue's exchange with the kernel. Each tag has a buffer, and is either with the kernel,
//! which hands it over with a request, or with the server, which hands it back with the result.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    mem::ManuallyDrop,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

use io_uring::{IoUring, opcode::UringCmd16, types::Fd};
use rustix::{
    event::{EventfdFlags, eventfd},
    mm::{MapFlags, ProtFlags},
};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromZeros, IntoBytes};

use super::abi::{self, DeviceInfo, IoCommand, IoDescriptor};

/// One queue's io_uring and buffers. The kernel ties a queue to the thread that opens it.
pub struct KernelQueue {
    ring: IoUring,
    device: Arc<File>,
    queue: u16,
    descriptors: MmapRegion,
    /// Never unmapped: a ring closes in the background, and the kernel may write here until then.
    buffers: ManuallyDrop<MmapRegion>,
    buffer_bytes: usize,
}

impl KernelQueue {
    /// Gives every tag to the kernel.
    pub fn open(device: Arc<File>, info: &DeviceInfo, queue: u16) -> io::Result<Self> {
        let (depth, buffer_bytes) = (usize::from(info.depth), info.io_max_bytes as usize);
        let span = |tags| {
            let bytes: usize = tags * size_of::<IoDescriptor>();
            bytes.next_multiple_of(rustix::param::page_size())
        };
        let offset = usize::from(queue) * span(abi::QUEUE_DEPTH_MAX);
        let file_offset = FileOffset::from_arc(device.clone(), offset as u64);
        let [access, flags] =
            [ProtFlags::READ.bits(), MapFlags::SHARED.bits()].map(u32::cast_signed);
        let mut kernel = Self {
            ring: IoUring::new(info.depth.into())?,
            device,
            queue,
            descriptors: MmapRegion::build(Some(file_offset), span(depth), access, flags)
                .map_err(io::Error::other)?,
            buffers: ManuallyDrop::new(
                MmapRegion::new(depth * buffer_bytes).map_err(io::Error::other)?,
            ),
            buffer_bytes,
        };
        (0..info.depth).for_each(|tag| kernel.send(abi::FETCH_REQ, tag, 0));
        kernel.ring.submit()?;
        Ok(kernel)
    }

    /// Makes the eventfd that signals each later completion. Call it only once.
    ///
    /// Polling the ring's own descriptor is not safe. If a thread dies while another ring polls its
    /// ring, its commands are cancelled before it counts as exiting. Linux 6.12 then hands it a
    /// request after aborting the queue, and waits for that request for ever.
    pub fn completion_eventfd(&self) -> io::Result<OwnedFd> {
        let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.ring.submitter().register_eventfd(notifier.as_raw_fd())?;
        Ok(notifier)
    }

    /// A write's data, or the room for a read's.
    pub fn buffer(&self, tag: u16) -> VolatileSlice<'_> {
        let start = usize::from(tag) * self.buffer_bytes;
        self.buffers.get_slice(start, self.buffer_bytes).expect("a tag of this queue")
    }

    /// The next tag that the kernel hands over, and its request. A tag without a request is
    /// retired, since the device is stopping.
    pub fn receive(&mut self) -> Option<(u16, Option<IoDescriptor>)> {
        let completion = self.ring.completion().next()?;
        let tag = u16::try_from(completion.user_data()).expect("a tag");
        let request = (completion.result() == 0).then(|| {
            let (mut request, all) =
                (IoDescriptor::new_zeroed(), self.descriptors.as_volatile_slice());
            let start = usize::from(tag) * size_of::<IoDescriptor>();
            all.read_slice(request.as_mut_bytes(), start).expect("a tag of this queue");
            request
        });
        Some((tag, request))
    }

    /// Hands a tag back at the next [`Self::flush`], with a length or a negative errno.
    pub fn answer(&mut self, tag: u16, result: i32) {
        self.send(abi::COMMIT_AND_FETCH_REQ, tag, result);
    }

    /// Submits the answers. Any that the kernel cannot take now stay for the next call.
    pub fn flush(&mut self) {
        if !self.ring.submission().is_empty() {
            let _ = self.ring.submit();
        }
    }

    pub fn is_idle(&mut self) -> bool {
        self.ring.submission().is_empty() && self.ring.completion().is_empty()
    }

    fn send(&mut self, command: u32, tag: u16, result: i32) {
        let address = self.buffer(tag).ptr_guard_mut().as_ptr() as u64;
        let body = zerocopy::transmute!(IoCommand { queue: self.queue, tag, result, address });
        let entry = UringCmd16::new(Fd(self.device.as_raw_fd()), command).cmd(body).build();
        // SAFETY: the buffer is never unmapped, has room for the device's largest request, and is
        // only accessed as volatile memory.
        unsafe { self.ring.submission().push(&entry.user_data(tag.into())) }
            .expect("each tag has one command, and the ring has room for all");
    }
}
