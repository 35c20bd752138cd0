//! Commands to the ublk driver. Each blocks the calling thread.
#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd};

use io_uring::{IoUring, opcode::UringCmd80, squeue::Entry128, types::Fd};
use zerocopy::IntoBytes;

use super::abi::{self, ControlCommand, DeviceInfo, Parameters};

/// `/dev/ublk-control`.
pub struct Control(File);

impl Control {
    pub fn open() -> io::Result<Self> {
        File::options().read(true).write(true).open("/dev/ublk-control").map(Self)
    }

    /// Creates a device, and returns the settings that the kernel granted.
    pub fn add(&self, requested: DeviceInfo) -> io::Result<DeviceInfo> {
        let mut info = DeviceInfo { device: u32::MAX, ..requested };
        self.call(abi::ADD_DEV, u32::MAX, 0, info.as_mut_bytes())?;
        Ok(info)
    }

    pub fn describe(&self, device: u32) -> io::Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        self.call(abi::GET_DEV_INFO, device, 0, info.as_mut_bytes())?;
        Ok(info)
    }

    pub fn set_parameters(&self, device: u32, mut parameters: Parameters) -> io::Result<()> {
        self.call(abi::SET_PARAMS, device, 0, parameters.as_mut_bytes())
    }

    /// Sends a command that has no buffer.
    pub fn send_command(&self, command: u32, device: u32, data: u64) -> io::Result<()> {
        self.call(command, device, data, &mut [])
    }

    fn call(&self, command: u32, device: u32, data: u64, buffer: &mut [u8]) -> io::Result<()> {
        let header = ControlCommand {
            device,
            queue: u16::MAX,
            length_bytes: buffer.len().try_into().expect("a small structure"),
            address: if buffer.is_empty() { 0 } else { buffer.as_mut_ptr() as u64 },
            data,
            reserved: 0,
        };
        let mut bytes = [0; 80];
        header.write_to_prefix(&mut bytes).expect("it fits");
        let entry = UringCmd80::new(Fd(self.0.as_raw_fd()), command).cmd(bytes).build();
        // Commands are rare, and a ring for each lets several threads wait at once.
        let mut ring = IoUring::<Entry128>::builder().build(1)?;
        // SAFETY: the kernel stays within `buffer`, which is borrowed until the command completes.
        unsafe { ring.submission().push(&entry) }.expect("the ring is empty");
        loop {
            let submitted = ring.submit_and_wait(1);
            if let Some(completion) = ring.completion().next() {
                return match completion.result() {
                    0.. => Ok(()),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            // Once the kernel has taken the entry, there is nothing to do but wait for it.
            if !ring.submission().is_empty() {
                submitted?;
            }
        }
    }
}
