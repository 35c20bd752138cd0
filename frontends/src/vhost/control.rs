//! What a VMM's messages do: they describe memory and queues, and start and stop the queues.

use std::{
    fs::File,
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use cairn_reactor::timeout;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut, message::*};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zerocopy::IntoBytes;

use super::{
    attachment::{Access, AccessGate, MigrationTicket},
    block::{self, ConfigSpace, QUEUES_MAX},
    device::Device,
    inflight,
    layout::RingLayout,
    mapping::Mapping,
    memory::{Memory, REGIONS_MAX},
    queue_worker::{QueueEvents, QueueHandle},
    ring::{self, Ring},
};

/// How long a VMM waits for the present size of a volume that is not attached.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// What the VMM has configured for one virtqueue.
#[derive(Default)]
struct QueueState {
    size: u16,
    /// Of the descriptors, the available ring and the used ring, in the VMM's address space.
    addresses: [u64; 3],
    base: u16,
    kick: Option<File>,
    events: QueueEvents,
    enabled: bool,
    running: Option<(QueueHandle, RingLayout)>,
    /// The queue's ticket when it last started or stopped. Cleared when the guest begins to run.
    ticket: Option<MigrationTicket>,
}

/// Handles one VMM connection's messages, and holds the state that they set.
pub struct MessageHandler {
    device: Arc<Device>,
    /// The VMM's process.
    vmm: Option<u32>,
    features: u64,
    memory: Arc<Memory>,
    dirty_log: Option<Arc<Mapping>>,
    inflight: Option<inflight::InFlightRegion>,
    queues: Vec<QueueState>,
    /// Present from when the guest runs here until it migrates.
    gate: Option<Arc<AccessGate>>,
    /// The size that the VMM last learned. Unknown after a reconnect, since it does not ask again.
    reported_size_bytes: Option<u64>,
}

fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::ReqHandlerError(io::Error::other(cause))
}

fn unsupported<T>() -> Result<T> {
    Err(Error::InvalidOperation("it is not for a block device"))
}

impl MessageHandler {
    pub fn new(device: Arc<Device>, vmm: Option<u32>) -> Self {
        Self {
            device,
            vmm,
            features: 0,
            memory: Arc::default(),
            dirty_log: None,
            inflight: None,
            queues: (0..QUEUES_MAX).map(|_| QueueState::default()).collect(),
            gate: None,
            reported_size_bytes: None,
        }
    }

    /// Whether a running guest should be told to look at the disk's size again.
    pub fn take_size_change(&mut self) -> bool {
        let size_bytes = self.device.volume.size_bytes();
        self.is_running() && self.reported_size_bytes.replace(size_bytes) != Some(size_bytes)
    }

    /// Whether the volume has grown beyond `last_bytes` and the VMM has not read the new size.
    /// Updates `last_bytes`.
    pub fn has_grown_unseen(&self, last_bytes: &mut u64) -> bool {
        let size_bytes = self.device.volume.size_bytes();
        std::mem::replace(last_bytes, size_bytes) < size_bytes
            && self.reported_size_bytes != Some(size_bytes)
    }

    fn has(&self, feature: VhostUserVirtioFeatures) -> bool {
        self.features & feature.bits() != 0
    }

    fn is_running(&self) -> bool {
        self.queues.iter().any(|queue| queue.running.is_some())
    }

    fn queue(&mut self, index: impl Into<u32>) -> Result<&mut QueueState> {
        let queue = self.queues.get_mut(index.into() as usize);
        queue.ok_or_else(|| invalid(format!("the device has at most {QUEUES_MAX} queues")))
    }

    /// The ticket of the first queue that has answered a request, or else of the first queue.
    fn ticket(&self) -> MigrationTicket {
        let tickets = self.queues.iter().filter_map(|queue| queue.ticket);
        tickets.min_by_key(|ticket| !ticket.is_used).unwrap_or_default()
    }

    fn stop(&mut self, index: impl Into<u32>) -> Result<&mut QueueState> {
        let memory = self.memory.clone();
        let queue = self.queue(index)?;
        if let Some((running, layout)) = queue.running.take() {
            queue.base = running.drain();
            queue.ticket = layout.ticket(&memory).ok();
        }
        Ok(queue)
    }

    /// Gives the queue, if it runs, the current memory map and eventfds.
    fn update_resources(&self, queue: &QueueState) {
        if let Some((running, _)) = &queue.running {
            running.update(self.memory.clone(), queue.events.clone());
        }
    }

    /// Returns once every queue uses the changed memory, and logs its writes if it should.
    fn change_memory(&mut self, change: impl FnOnce(&mut Memory) -> io::Result<()>) -> Result<()> {
        let mut memory = Memory::clone(&self.memory);
        change(&mut memory).map_err(invalid)?;
        memory.dirty_log =
            self.dirty_log.clone().filter(|_| self.has(VhostUserVirtioFeatures::LOG_ALL));
        self.memory = Arc::new(memory);
        self.queues.iter().for_each(|queue| self.update_resources(queue));
        Ok(())
    }

    /// Starts the queue if it has all that it needs.
    fn start(&mut self, index: usize) -> Result<()> {
        let queue = &self.queues[index];
        let enabled = queue.enabled || !self.has(VhostUserVirtioFeatures::PROTOCOL_FEATURES);
        // A VMM that reconnects during a migration may send the log last.
        let lacks_log = self.has(VhostUserVirtioFeatures::LOG_ALL) && self.dirty_log.is_none();
        let is_due = enabled && !lacks_log && queue.running.is_none();
        let Some(kick) = queue.kick.as_ref().filter(|_| is_due) else { return Ok(()) };
        let kick = kick.try_clone().map_err(invalid)?.into();
        if queue.size == 0 {
            return Err(invalid("a queue was started before it had a size"));
        }
        let [descriptors, available, used] =
            queue.addresses.map(|address| self.memory.translate(address).map_err(invalid));
        let layout = RingLayout {
            size: queue.size,
            descriptors: descriptors?,
            available: available?,
            used: used?,
            event_index: self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
        };
        let record = self.inflight.as_ref().map(|region| region.record(index, queue.size));
        let record = record.transpose().map_err(invalid)?;
        let resumes = record.as_ref().is_some_and(inflight::InFlightRecord::is_used);
        let ticket = layout.ticket(&self.memory).map_err(invalid)?;
        let ring = Ring::new(&self.memory, layout, queue.base, record).map_err(invalid)?;

        let idle = !self.is_running();
        if idle {
            self.queues.iter_mut().for_each(|queue| queue.ticket = None);
        }
        self.queues[index].ticket = Some(ticket);
        // A guest that was refused the volume may try again when it reboots.
        let gate = self.gate.take().filter(|gate| !(idle && gate.access() == Access::Refused));
        let gate = gate.unwrap_or_else(|| self.device.attachment.run(resumes, ticket, self.vmm));
        gate.set_ticket(self.ticket());
        self.gate = Some(gate.clone());
        self.device.in_use.store(true, SeqCst);
        let (memory, events) = (self.memory.clone(), self.queues[index].events.clone());
        let running = QueueHandle::start(&self.device, index, ring, kick, memory, events, gate);
        self.queues[index].running = Some((running, layout));
        Ok(())
    }
}

impl Drop for MessageHandler {
    fn drop(&mut self) {
        let running = self.queues.iter_mut().filter_map(|queue| queue.running.take());
        running.for_each(|(running, _)| running.abandon());
        if self.device.in_use.swap(false, SeqCst) {
            tracing::info!("the VMM has gone");
            self.device.attachment.leave(self.ticket());
        }
    }
}

impl VhostUserBackendReqHandlerMut for MessageHandler {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        for index in 0..QUEUES_MAX {
            *self.stop(index)? = QueueState::default();
        }
        self.inflight = None;
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        let own = VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        Ok(block::features(&self.device.volume) | own.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        if features & !self.get_features()? != 0 {
            return Err(invalid("the VMM chose features that were not offered"));
        }
        self.features = features;
        self.change_memory(|_| Ok(()))
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        use VhostUserProtocolFeatures as F;
        let shared_regions = F::INFLIGHT_SHMFD | F::LOG_SHMFD;
        Ok(F::MQ | F::CONFIG | F::BACKEND_REQ | F::CONFIGURE_MEM_SLOTS | shared_regions)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUES_MAX.into())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let volume = self.device.volume.clone();
        if !volume.is_attached() && !volume.is_read_only() {
            let refresh = async move |_| timeout(REFRESH_TIMEOUT, volume.refresh()).await;
            let _ = self.device.runtime.run(refresh);
        }
        let size_bytes = *self.reported_size_bytes.insert(self.device.volume.size_bytes());
        let space = ConfigSpace::new(size_bytes);
        let bytes = space.as_bytes().iter().copied().chain(std::iter::repeat(0));
        Ok(bytes.skip(offset as usize).take(size as usize).collect())
    }

    /// No field is writable, and a refusal would end the connection.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(REGIONS_MAX as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<vhost::VhostUserMemoryRegionBase>>> {
        self.change_memory(|memory| {
            *memory = Memory::default();
            regions.iter().zip(files).try_for_each(|(region, file)| memory.add(*region, file))
        })?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<vhost::VhostUserMemoryRegionBase>> {
        self.change_memory(|memory| memory.add(**region, file)).map(|()| None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.change_memory(|memory| memory.remove(region))
    }

    fn set_log_base(&mut self, log: &VhostUserLog, file: File) -> Result<()> {
        let log = Mapping::new(file, log.mmap_offset, log.mmap_size).map_err(invalid)?;
        self.dirty_log = Some(Arc::new(log));
        self.change_memory(|_| Ok(()))?;
        (0..self.queues.len()).try_for_each(|index| self.start(index))
    }

    fn get_inflight_fd(
        &mut self,
        requested: &VhostUserInflight,
    ) -> Result<(VhostUserInflight, File)> {
        inflight::InFlightRegion::create(requested).map_err(invalid)
    }

    fn set_inflight_fd(&mut self, shape: &VhostUserInflight, file: File) -> Result<()> {
        self.inflight = Some(inflight::InFlightRegion::open(shape, file).map_err(invalid)?);
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = u16::try_from(size).ok().filter(|n| n.is_power_of_two() && *n <= ring::SIZE_MAX);
        self.queue(index)?.size =
            size.ok_or_else(|| invalid("a queue's size is not a power of two up to 1024"))?;
        Ok(())
    }

    /// The used ring is logged at its own address whenever anything is, so the rest is not needed.
    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        self.queue(index)?.addresses = [descriptors, available, used];
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.queue(index)?.base = base.try_into().map_err(invalid)?;
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let queue = self.stop(index)?;
        queue.kick = None;
        let state = VhostUserVringState::new(index, queue.base.into());
        // Only a migration stops the queues while dirty pages are being logged.
        let migrating = self.has(VhostUserVirtioFeatures::LOG_ALL) && !self.is_running();
        if migrating && self.gate.take().is_some() {
            self.device.attachment.offer(self.ticket());
        }
        Ok(state)
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.stop(index)?.kick = Some(file.ok_or_else(|| invalid("a queue needs an eventfd"))?);
        self.start(index.into())
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.queue(index)?.events.call = file.map(Arc::new);
        self.update_resources(&self.queues[usize::from(index)]);
        Ok(())
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.queue(index)?.events.error = file.map(Arc::new);
        self.update_resources(&self.queues[usize::from(index)]);
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.queue(index)?.enabled = enable;
        if !enable {
            self.stop(index)?;
        }
        self.start(index as usize)
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }
}
