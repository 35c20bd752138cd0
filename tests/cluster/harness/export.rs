//! `cairn export vhost-user`, and a fake VMM with one queue that can send it any request.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::PathBuf,
    sync::atomic::Ordering::SeqCst,
};

use rustix::{fs::MemfdFlags, process::Signal};
use vhost::{
    VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo, VringConfigData,
    vhost_user::{Frontend, VhostUserFrontend, message::*},
};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::{Cluster, MIB, Process, eventually, send_signal, to_usize};

/// A running `cairn export vhost-user`, which listens on `LABEL.sock`.
pub struct Export {
    pub socket: PathBuf,
    log: PathBuf,
    process: Process,
}

impl Export {
    /// `words` are the volume and any flags.
    pub fn start(cluster: &Cluster, label: &str, words: &str) -> Self {
        let [socket, log] = ["sock", "log"].map(|kind| cluster.path(&format!("{label}.{kind}")));
        fs::write(&log, "").unwrap();
        let mut command = cluster.command();
        command.args(["export", "vhost-user"]);
        command.args(words.split_whitespace()).arg("--socket").arg(&socket);
        let mut export = Self { socket, process: Process::logging_to(&log, &mut command), log };
        eventually("the export is ready", || {
            assert_eq!(export.process.ended(), None);
            export.log().lines().any(|line| line.starts_with("ready"))
        });
        export
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.process.pid(), signal);
    }

    pub fn end(mut self, signal: Signal) {
        assert_eq!(self.process.ended(), None);
        self.signal(signal);
        assert_eq!(self.process.wait("the export").success(), signal != Signal::KILL);
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}

pub const MEMORY_BYTES: u64 = 16 * MIB;
/// Where a test may put its data.
pub const DATA: u64 = MIB;
pub const USED: u64 = 0x3000;
pub const OK: u8 = 0;
pub const IO_ERROR: u8 = 1;
pub const UNSUPPORTED: u8 = 2;
pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const FLUSH: u32 = 4;
pub const GET_ID: u32 = 8;
pub const DISCARD: u32 = 11;
pub const WRITE_ZEROES: u32 = 13;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;

const SIZE: u16 = 256;
const DESCRIPTORS: u64 = 0x1000;
const AVAILABLE: u64 = 0x2000;
/// Each request has eight descriptors, and a header and a status here.
const SLOTS: u64 = 0x4000;
const USER_BASE: u64 = 0x7000_0000;
const FEATURES: u64 = 1 << 32 | 1 << 28 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// An address, a length and flags.
pub type Buffer = (u64, u32, u16);

/// A fake VMM and guest driver, with one virtqueue.
pub struct Vmm {
    pub memory: File,
    /// The rings' indexes go through this, so that they cannot be torn.
    rings: MmapRegion,
    frontend: Frontend,
    inflight: Option<(VhostUserInflight, File)>,
    kick: EventFd,
    pub call: EventFd,
    pub error: EventFd,
    offered: u16,
}

pub fn shared_file(length_bytes: u64) -> File {
    let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(length_bytes).unwrap();
    file
}

impl Vmm {
    /// Connects, and leaves the queue stopped.
    pub fn connect(export: &Export) -> Self {
        let [kick, call, error] = [(); 3].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let (memory, frontend) = (shared_file(MEMORY_BYTES), Frontend::connect(&export.socket, 1));
        let frontend = frontend.unwrap();
        let rings = FileOffset::new(memory.try_clone().unwrap(), 0);
        let rings = MmapRegion::from_file(rings, to_usize(SLOTS)).unwrap();
        let mut vmm =
            Self { memory, rings, frontend, inflight: None, kick, call, error, offered: 0 };
        vmm.negotiate();
        vmm
    }

    pub fn running(export: &Export) -> Self {
        let mut vmm = Self::connect(export);
        vmm.start();
        vmm
    }

    pub fn reconnect(&mut self, export: &Export) {
        self.frontend = Frontend::connect(&export.socket, 1).unwrap();
        self.negotiate();
        self.start();
    }

    fn negotiate(&mut self) {
        let frontend = &mut self.frontend;
        frontend.set_owner().unwrap();
        assert_eq!(frontend.get_features().unwrap() & FEATURES, FEATURES);
        frontend.set_features(FEATURES).unwrap();
        let offered = frontend.get_protocol_features().unwrap();
        frontend.set_protocol_features(offered).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        let region = VhostUserMemoryRegionInfo {
            memory_size: MEMORY_BYTES,
            userspace_addr: USER_BASE,
            mmap_handle: self.memory.as_raw_fd(),
            ..Default::default()
        };
        frontend.set_mem_table(&[region]).unwrap();
        let wanted = VhostUserInflight::new(0, 0, 1, SIZE);
        let (shape, file) =
            self.inflight.get_or_insert_with(|| frontend.get_inflight_fd(&wanted).unwrap());
        frontend.set_inflight_fd(shape, file.as_raw_fd()).unwrap();
    }

    /// Gives the guest more memory at `address`, from any place in a file.
    pub fn add_memory(&mut self, address: u64, length: u64, file: &File, offset: u64) {
        let region = VhostUserMemoryRegionInfo {
            guest_phys_addr: address,
            memory_size: length,
            userspace_addr: USER_BASE + address,
            mmap_offset: offset,
            mmap_handle: file.as_raw_fd(),
        };
        self.frontend.add_mem_region(&region).unwrap();
    }

    pub fn features(&self) -> u64 {
        self.frontend.get_features().unwrap()
    }

    /// Starts the queue. Like QEMU after a reconnect, it knows only how many requests were
    /// answered.
    pub fn start(&mut self) {
        let addresses = VringConfigData {
            queue_max_size: SIZE,
            queue_size: SIZE,
            desc_table_addr: USER_BASE + DESCRIPTORS,
            avail_ring_addr: USER_BASE + AVAILABLE,
            used_ring_addr: USER_BASE + USED,
            ..Default::default()
        };
        self.frontend.set_vring_num(0, SIZE).unwrap();
        self.frontend.set_vring_base(0, self.used_index()).unwrap();
        self.frontend.set_vring_addr(0, &addresses).unwrap();
        self.frontend.set_vring_call(0, &self.call).unwrap();
        self.frontend.set_vring_err(0, &self.error).unwrap();
        self.frontend.set_vring_kick(0, &self.kick).unwrap();
        self.frontend.set_vring_enable(0, true).unwrap();
    }

    pub fn stop(&self) {
        assert_eq!(self.frontend.get_vring_base(0).unwrap(), u32::from(self.offered));
    }

    /// Begins a migration, and returns the log of written pages.
    pub fn log_writes(&self) -> File {
        let mmap_size = MEMORY_BYTES / 4096 / 8;
        let log = shared_file(mmap_size);
        let region =
            VhostUserDirtyLogRegion { mmap_size, mmap_offset: 0, mmap_handle: log.as_raw_fd() };
        self.frontend.set_log_base(0, Some(region)).unwrap();
        self.frontend.set_features(FEATURES | VhostUserVirtioFeatures::LOG_ALL.bits()).unwrap();
        log
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    pub fn peek(&self, address: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; to_usize(length)];
        self.memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    fn next_head(&self) -> u16 {
        self.offered.wrapping_mul(8) % SIZE
    }

    fn used_index(&self) -> u16 {
        self.rings.as_volatile_slice().load(to_usize(USED + 2), SeqCst).unwrap()
    }

    /// Offers any chain of descriptors, each of which points to the next. The last points to the
    /// first. Returns its head.
    pub fn offer(&mut self, buffers: &[Buffer]) -> u16 {
        let (head, count) = (self.next_head(), u16::try_from(buffers.len()).unwrap());
        for (nth, (address, length, flags)) in (0..).zip(buffers) {
            let next = head + (nth + 1) % count;
            let fields = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            self.poke(DESCRIPTORS + u64::from(head + nth) * 16, &fields.concat());
        }
        self.poke(AVAILABLE + 4 + u64::from(self.offered % SIZE) * 2, &head.to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
        self.rings
            .as_volatile_slice()
            .store(self.offered, to_usize(AVAILABLE + 2), SeqCst)
            .unwrap();
        self.kick.write(1).unwrap();
        head
    }

    /// Offers a request, with its header in two buffers.
    pub fn submit(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> u16 {
        let slot = SLOTS + u64::from(self.next_head()) * 4;
        self.poke(slot, [u64::from(kind), sector, u64::MAX].map(u64::to_le_bytes).as_flattened());
        let mut buffers = vec![(slot, 5, NEXT), (slot + 5, 11, NEXT)];
        buffers
            .extend(data.iter().map(|&(address, length, flags)| (address, length, flags | NEXT)));
        buffers.push((slot + 16, 1, WRITABLE));
        self.offer(&buffers)
    }

    /// The heads of all requests that have been answered, in that order, while they fit the ring.
    pub fn answered(&self) -> Vec<u16> {
        let entries = self.peek(USED + 4, u64::from(self.used_index()) * 8);
        entries.chunks(8).map(|entry| entry[0].into()).collect()
    }

    pub fn status(&self, head: u16) -> u8 {
        self.peek(SLOTS + u64::from(head) * 4 + 16, 1)[0]
    }

    /// Carries out one request while no other is in flight, and returns its status.
    #[track_caller]
    pub fn call(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> u8 {
        let head = self.submit(kind, sector, data);
        eventually("the request is answered", || self.used_index() == self.offered);
        eventually("the guest is interrupted", || self.call.read().is_ok());
        self.status(head)
    }

    #[track_caller]
    pub fn write(&mut self, sector: u64, bytes: &[u8]) -> u8 {
        self.poke(DATA, bytes);
        self.call(OUT, sector, &[(DATA, bytes.len().try_into().unwrap(), 0)])
    }

    #[track_caller]
    pub fn read(&mut self, sector: u64, length: u32) -> Vec<u8> {
        self.poke(DATA, &vec![0xee; length as usize]);
        assert_eq!(self.call(IN, sector, &[(DATA, length, WRITABLE)]), OK);
        self.peek(DATA, length.into())
    }
}
