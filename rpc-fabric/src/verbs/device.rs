//! Finding the NIC that has an address, and registering memory with it.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::{io, ptr, slice};

use cairn_reactor::Buf;

use super::mlx5::Mlx5;
use super::sys::{self, Opaque, Verbs};
use super::{VerbsError, check_freed, check_ptr, check_status};
use crate::RdmaConfig;

/// The kernel takes the length of the table as 16 bits.
const GIDS_MAX: usize = u16::MAX as usize / size_of::<sys::GidEntry>();
/// Longer scatter lists do not fit an mlx5 work request beside the room that a key needs.
const PIECES_MAX: u32 = 16;
const READS_MAX: u32 = 16;

static VERBS: LazyLock<Result<Verbs, String>> =
    LazyLock::new(|| Verbs::load(Path::new("libibverbs.so.1")));

/// Why no device can be used.
#[derive(Debug)]
pub(crate) enum OpenError {
    /// The host is not equipped for RDMA.
    Absent(String),
    /// A transient cause, such as an interface that is not up yet.
    NotReady(String),
    Broken(String),
}

impl From<VerbsError> for OpenError {
    fn from(error: VerbsError) -> Self {
        Self::Broken(error.0)
    }
}

/// The port and GID that currently have a device's address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub(super) number: u8,
    pub(super) gid_index: u8,
    pub(crate) gid: [u8; 16],
    pub(crate) mtu_bytes: u32,
}

/// An open NIC, with the reactor's pinned region registered for local access only.
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) firmware: String,
    address: IpAddr,
    pub(super) verbs: &'static Verbs,
    pub(super) ops: sys::Context,
    pub(super) context: *mut sys::Context,
    pub(super) domain: Opaque,
    pub(super) region: *mut sys::Mr,
    pub(super) local_key: u32,
    pub(crate) registered: Range<usize>,
    /// The most entries in one scatter list.
    pub(crate) pieces_max: usize,
    pub(super) reads_max: u32,
    /// Whether the device has reliable memory windows. Without them it does no remote READs.
    has_windows: AtomicBool,
    /// Whether the device ignores a window's bounds, so that each grant needs its own region.
    registers_grants: AtomicBool,
    /// How many threads use each completion vector.
    pub(super) vector_users: Mutex<Vec<usize>>,
    /// mlx5's direct verbs, or why the NIC does not have them.
    pub(super) mlx5: Result<Mlx5, String>,
}

// SAFETY: libibverbs lets any thread use a context, a protection domain and a region.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A RoCE v2 GID is an IP address.
pub(crate) fn gid_to_ip(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

struct DeviceList(&'static Verbs, *mut Opaque, usize);

impl DeviceList {
    fn get() -> Result<Self, OpenError> {
        let verbs = VERBS.as_ref().map_err(|why| {
            OpenError::Absent(format!("libibverbs cannot be loaded ({why}); install rdma-core"))
        })?;
        let mut count: c_int = 0;
        // SAFETY: the pointer is to a live integer.
        let list = unsafe { (verbs.ibv_get_device_list)(&raw mut count) };
        let list = (!list.is_null()).then(|| Self(verbs, list, count.try_into().unwrap_or(0)));
        list.filter(|list| list.2 > 0)
            .ok_or_else(|| OpenError::Absent("this host has no RDMA device".into()))
    }

    fn devices(&self) -> &[Opaque] {
        // SAFETY: the list has this many entries until it is freed.
        unsafe { slice::from_raw_parts(self.1, self.2) }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is freed once. Devices that were opened stay valid.
        unsafe { (self.0.ibv_free_device_list)(self.1) };
    }
}

impl Device {
    /// Opens the device that has a RoCE v2 GID for the address, through libmlx5 if it is an mlx5.
    pub(crate) fn open(config: &RdmaConfig) -> Result<Arc<Self>, OpenError> {
        let (list, address) = (DeviceList::get()?, config.address.to_canonical());
        let mlx5_library = &config.mlx5_library;
        let mut others = Vec::new();
        for &listed in list.devices() {
            // SAFETY: the device is an entry of a live list.
            let mut device = match unsafe { Self::attach(list.0, listed, address, mlx5_library) } {
                Ok(device) => device,
                Err(error) => {
                    others.push(error.0);
                    continue;
                }
            };
            let gids = match device.gids() {
                Ok(gids) => gids,
                Err(error) => {
                    others.push(format!("{}: {error}", device.name));
                    continue;
                }
            };
            if gids.iter().any(|entry| gid_to_ip(entry.gid) == address) {
                device.port().map_err(|error| OpenError::NotReady(error.0))?;
                device.prepare(config.memory_bytes, config.threads)?;
                return Ok(Arc::new(device));
            }
            let gids: Vec<_> = gids.iter().map(|entry| gid_to_ip(entry.gid).to_string()).collect();
            let gids = if gids.is_empty() { "none".to_owned() } else { gids.join(", ") };
            others.push(format!("{} has {gids}", device.name));
        }
        Err(OpenError::NotReady(format!(
            "no RDMA device has a RoCE v2 GID for {address} ({}); check that its interface is up, \
             or set `rdma.address`",
            others.join("; ")
        )))
    }

    /// # Safety
    ///
    /// `listed` must be an entry of a live device list.
    unsafe fn attach(
        verbs: &'static Verbs,
        listed: Opaque,
        address: IpAddr,
        mlx5_library: &Path,
    ) -> Result<Self, VerbsError> {
        // SAFETY: the caller vouches for the device, whose name is a C string. The table of an
        // open context does not change.
        unsafe {
            let name = CStr::from_ptr((verbs.ibv_get_device_name)(listed)).to_string_lossy();
            let (context, mlx5) = match Mlx5::open(mlx5_library, listed) {
                Ok((context, mlx5)) => (context, Ok(mlx5)),
                Err(why) => {
                    (check_ptr(&format!("open {name}"), (verbs.ibv_open_device)(listed))?, Err(why))
                }
            };
            let vectors = usize::try_from((*context).num_comp_vectors).unwrap_or(0).max(1);
            Ok(Self {
                name: name.into_owned(),
                firmware: String::new(),
                address,
                verbs,
                ops: *context,
                context,
                domain: ptr::null_mut(),
                region: ptr::null_mut(),
                local_key: 0,
                registered: 0..0,
                pieces_max: 0,
                reads_max: 0,
                has_windows: AtomicBool::new(false),
                registers_grants: AtomicBool::new(false),
                vector_users: Mutex::new(vec![0; vectors]),
                mlx5,
            })
        }
    }

    fn prepare(&mut self, memory_bytes: usize, threads: usize) -> Result<(), VerbsError> {
        let (verbs, mut limits) = (self.verbs, sys::DeviceAttr::default());
        // SAFETY: the context is open, and the structure is of C's size.
        check_status("query the device", unsafe {
            (verbs.ibv_query_device)(self.context, &raw mut limits)
        })?;
        let firmware = CStr::from_bytes_until_nul(&limits.fw_ver).unwrap_or_default();
        self.firmware = firmware.to_string_lossy().into_owned();
        self.pieces_max = PIECES_MAX.min(limits.max_sge) as usize;
        self.reads_max = READS_MAX.min(limits.max_qp_rd_atom).min(limits.max_qp_init_rd_atom);
        if self.pieces_max < 2 || self.reads_max == 0 {
            return Err(VerbsError(format!("{} lacks scatter lists or RDMA READ", self.name)));
        }
        // SAFETY: the context is open.
        let domain = unsafe { (verbs.ibv_alloc_pd)(self.context) };
        self.domain = check_ptr("make a protection domain", domain)?;
        let mut access = sys::IBV_ACCESS_LOCAL_WRITE;
        if limits.max_sge_rd >= 2 && self.can_allocate_window() {
            self.pieces_max = self.pieces_max.min(limits.max_sge_rd as usize);
            self.has_windows = AtomicBool::new(true);
            access |= sys::IBV_ACCESS_MW_BIND;
        }
        let registration = cairn_reactor::pin_buffers(memory_bytes, threads, |addresses| {
            // Writes may then reach memory in any order. That is safe, since no two requests write
            // the same bytes, and nothing is read before its completion. libibverbs and the kernel
            // ignore the flag where it is not supported.
            let relaxed = access | sys::IBV_ACCESS_RELAXED_ORDERING;
            // SAFETY: the region stays mapped for good if this succeeds.
            let register = |access| unsafe { self.register(addresses.clone(), access) };
            Ok((register(relaxed).or_else(|_| register(access))?, addresses))
        });
        let action = format!("register {} MiB with {}", memory_bytes >> 20, self.name);
        (self.region, self.registered) =
            registration.map_err(|cause| VerbsError::of(&action, &cause))?;
        // SAFETY: the region has just been registered.
        self.local_key = unsafe { (*self.region).lkey };
        Ok(())
    }

    /// # Safety
    ///
    /// The memory must outlive the region, and be the NIC's to use as `access` allows.
    unsafe fn register(&self, addresses: Range<usize>, access: u32) -> io::Result<*mut sys::Mr> {
        let (start, bytes) = (ptr::with_exposed_provenance_mut(addresses.start), addresses.len());
        // SAFETY: the protection domain exists, and the caller vouches for the memory.
        let region = unsafe {
            (self.verbs.ibv_reg_mr_iova2)(self.domain, start, bytes, addresses.start as u64, access)
        };
        if region.is_null() { Err(io::Error::last_os_error()) } else { Ok(region) }
    }

    /// Tries to allocate a window, since the device's flags are unreliable: irdma has type 2
    /// windows and does not claim them, and bnxt_re claims them and does not offer them to
    /// programs. The self-test then checks that they work.
    fn can_allocate_window(&self) -> bool {
        let (Some(allocate), Some(free)) = (self.ops.alloc_mw, self.ops.dealloc_mw) else {
            return false;
        };
        // SAFETY: the protection domain exists, and the window is freed once and never bound.
        unsafe {
            let window = allocate(self.domain, sys::IBV_MW_TYPE_2);
            !window.is_null() && free(window) == 0
        }
    }

    /// The RoCE v2 entries of every port.
    fn gids(&self) -> Result<Vec<sys::GidEntry>, VerbsError> {
        let mut entries = vec![sys::GidEntry::default(); GIDS_MAX];
        let (query, entry_bytes) = (self.verbs._ibv_query_gid_table, size_of::<sys::GidEntry>());
        // SAFETY: the context is open, and there is room for this many entries of this size.
        let count = unsafe { query(self.context, entries.as_mut_ptr(), GIDS_MAX, 0, entry_bytes) };
        check_status("read the GID table", count.min(0).try_into().unwrap_or(-libc::EIO))?;
        entries.truncate(count.cast_unsigned());
        entries.retain(|entry| entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2);
        Ok(entries)
    }

    /// Looks the address up afresh, since ports go down and GIDs move. It may ask the firmware.
    pub(crate) fn port(&self) -> Result<Port, VerbsError> {
        let Self { name, address, .. } = self;
        let entry = self.gids()?.into_iter().find(|entry| gid_to_ip(entry.gid) == *address);
        let place = entry.and_then(|entry| {
            Some((entry.gid, entry.port_num.try_into().ok()?, entry.gid_index.try_into().ok()?))
        });
        let (gid, number, gid_index) = place.ok_or_else(|| {
            VerbsError(format!(
                "{name} has no RoCE v2 GID for {address} any more; its port is down, or the \
                 address has moved"
            ))
        })?;
        // Newer releases of the structure are longer, so leave room for two.
        let mut state = [sys::PortAttr::default(); 2];
        // SAFETY: the context is open, and there is room for the structure.
        check_status("query the port", unsafe {
            (self.verbs.ibv_query_port)(self.context, number, state.as_mut_ptr())
        })?;
        if state[0].state != sys::IBV_PORT_ACTIVE {
            return Err(VerbsError(format!(
                "port {number} of {name} is down; check its cable and its interface"
            )));
        }
        let mtu_bytes = 256 << state[0].active_mtu.saturating_sub(sys::IBV_MTU_256).min(4);
        Ok(Port { number, gid_index, gid, mtu_bytes })
    }

    /// The remote key of the whole region, which must give a peer no access.
    pub(crate) fn region_key(&self) -> u32 {
        // SAFETY: a device that `open` has returned has a region.
        unsafe { (*self.region).rkey }
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.has_windows.load(Ordering::Relaxed)
    }

    /// For a device whose windows have failed the self-test.
    pub(crate) fn disable_windows(&self) {
        self.has_windows.store(false, Ordering::Relaxed);
    }

    /// Soft-RoCE checks a READ against a window's region, and not against the window.
    pub(crate) fn distrust_window_bounds(&self) {
        self.registers_grants.store(true, Ordering::Relaxed);
    }

    pub(crate) fn registers_grants(&self) -> bool {
        self.registers_grants.load(Ordering::Relaxed)
    }

    /// The address of `bytes`, which must be registered.
    pub(super) fn address_of(&self, bytes: &[u8]) -> u64 {
        let start = bytes.as_ptr().expose_provenance();
        assert!(self.registered.start <= start && start + bytes.len() <= self.registered.end);
        start as u64
    }
}

/// A pinned buffer that a window may be bound to.
pub(super) struct GrantedBuffer {
    pub(super) region: *mut sys::Mr,
    /// Set if the region is this buffer's own. Otherwise every grant of every thread would write
    /// the device's reference count.
    registered_with: Option<Arc<Device>>,
    _buf: Buf,
}

impl GrantedBuffer {
    pub(super) fn new(device: &Arc<Device>, buf: &Buf) -> Result<Self, VerbsError> {
        let mut region = device.region;
        let registered_with = device.registers_grants().then(|| device.clone());
        if registered_with.is_some() {
            let start = buf.as_ptr().expose_provenance();
            // SAFETY: nothing can write through the region, and the buffer outlives it.
            let own = unsafe { device.register(start..start + buf.len(), sys::IBV_ACCESS_MW_BIND) };
            region = own.map_err(|cause| VerbsError::of("register a buffer", &cause))?;
        }
        Ok(Self { region, registered_with, _buf: buf.clone() })
    }
}

impl Drop for GrantedBuffer {
    fn drop(&mut self) {
        if let Some(device) = &self.registered_with {
            // SAFETY: the region is this buffer's own, and its window has been revoked or freed.
            check_freed("a memory region", unsafe { (device.verbs.ibv_dereg_mr)(self.region) });
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made from these holds the device, and so is gone.
        unsafe {
            if !self.region.is_null() {
                (self.verbs.ibv_dereg_mr)(self.region);
            }
            if !self.domain.is_null() {
                (self.verbs.ibv_dealloc_pd)(self.domain);
            }
            (self.verbs.ibv_close_device)(self.context);
        }
    }
}
