//! The parts of the kernel's `linux/ublk_cmd.h` that are used.

use zerocopy::{FromBytes, Immutable, IntoBytes};

const fn ioctl<T>(direction: u32, number: u32) -> u32 {
    let [size, ..] = size_of::<T>().to_le_bytes();
    direction << 30 | (size as u32) << 16 | (b'u' as u32) << 8 | number
}

const READ: u32 = 2;
const READ_WRITE: u32 = 3;

pub const GET_DEV_INFO: u32 = ioctl::<ControlCommand>(READ, 0x02);
pub const ADD_DEV: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x04);
pub const DEL_DEV: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x05);
pub const START_DEV: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x06);
pub const STOP_DEV: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x07);
pub const SET_PARAMS: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x08);
pub const START_USER_RECOVERY: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x10);
pub const END_USER_RECOVERY: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x11);
pub const UPDATE_SIZE: u32 = ioctl::<ControlCommand>(READ_WRITE, 0x15);
pub const FETCH_REQ: u32 = ioctl::<IoCommand>(READ_WRITE, 0x20);
pub const COMMIT_AND_FETCH_REQ: u32 = ioctl::<IoCommand>(READ_WRITE, 0x21);

/// I/O waits while there is no server, and what was in flight is sent to the next one.
pub const F_RECOVERY: u64 = 1 << 3 | 1 << 4;
pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
pub const F_UPDATE_SIZE: u64 = 1 << 10;

pub const STATE_DEAD: u16 = 0;
pub const ATTR_READ_ONLY: u32 = 1 << 0;
pub const PARAM_TYPE_BASIC: u32 = 1 << 0;
pub const PARAM_TYPE_DISCARD: u32 = 1 << 1;
/// Each queue's descriptors have room for this many, whatever its depth.
pub const QUEUE_DEPTH_MAX: usize = 4096;

pub const OP_READ: u32 = 0;
pub const OP_WRITE: u32 = 1;
pub const OP_FLUSH: u32 = 2;
pub const OP_DISCARD: u32 = 3;
pub const OP_WRITE_ZEROES: u32 = 5;

/// `ublksrv_ctrl_cmd`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlCommand {
    pub device: u32,
    pub queue: u16,
    pub length_bytes: u16,
    pub address: u64,
    pub data: u64,
    pub reserved: u64,
}

/// `ublksrv_ctrl_dev_info`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DeviceInfo {
    pub queues: u16,
    pub depth: u16,
    pub state: u16,
    pub padding: u16,
    pub io_max_bytes: u32,
    pub device: u32,
    pub server_pid: [u32; 2],
    pub flags: u64,
    /// `ublksrv_flags`, which the kernel stores for the server and does not interpret.
    pub label: u64,
    pub reserved: [u64; 3],
}

/// The head of `ublk_params`, with its basic and discard parts.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Parameters {
    pub length_bytes: u32,
    pub types: u32,
    pub attributes: u32,
    pub logical_shift: u8,
    pub physical_shift: u8,
    pub optimal_shift: u8,
    pub least_shift: u8,
    pub io_max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub discard_max_sectors: u32,
    pub zeroes_max_sectors: u32,
    pub discard_ranges_max: u16,
    pub padding: [u16; 3],
}

/// `ublksrv_io_desc`: one request.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct IoDescriptor {
    /// The operation is in the low byte.
    pub op_flags: u32,
    pub sectors: u32,
    pub first_sector: u64,
    pub address: u64,
}

/// `ublksrv_io_cmd`: commits a tag's result, and fetches its next request.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct IoCommand {
    pub queue: u16,
    pub tag: u16,
    pub result: i32,
    pub address: u64,
}

const _: () = assert!(ADD_DEV == 0xc020_7504 && size_of::<DeviceInfo>() == 64);
