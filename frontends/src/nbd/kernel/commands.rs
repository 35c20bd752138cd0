//! The generic netlink commands of the kernel's NBD client, after `linux/nbd-netlink.h`.

use std::os::fd::RawFd;

use cairn_netlink::{NLA_F_NESTED, attribute};

use crate::SECTOR_BYTES;

pub const CONNECT: u8 = 1;
pub const DISCONNECT: u8 = 2;
pub const RECONFIGURE: u8 = 3;

pub const INDEX: u16 = 1;
const SIZE_BYTES: u16 = 2;
const BLOCK_SIZE_BYTES: u16 = 3;
const TIMEOUT: u16 = 4;
const SERVER_FLAGS: u16 = 5;
const SOCKETS: u16 = NLA_F_NESTED | 7;
const DEAD_CONNECTION_TIMEOUT: u16 = 8;
const BACKEND_IDENTIFIER: u16 = 10;
const SOCKET_ITEM: u16 = NLA_F_NESTED | 1;
const SOCKET_DESCRIPTOR: u16 = 1;

/// How long I/O waits for a server: a year, since the kernel has no setting for ever.
const DEAD_CONNECTION_TIMEOUT_S: u64 = 365 * 86_400;

/// The attribute that names a device.
pub fn device(index: u32) -> Vec<u8> {
    attribute(INDEX, &index.to_ne_bytes())
}

/// The attributes of `CONNECT`, or with an `index` those of `RECONFIGURE`.
pub fn settings(
    index: Option<u32>,
    size_bytes: u64,
    flags: u16,
    label: &str,
    socket: RawFd,
) -> Vec<u8> {
    let number = |kind, value: u64| attribute(kind, &value.to_ne_bytes());
    let socket = attribute(SOCKET_DESCRIPTOR, &socket.to_ne_bytes());
    let attributes = [
        index.map(device).unwrap_or_default(),
        number(SIZE_BYTES, size_bytes),
        number(BLOCK_SIZE_BYTES, SECTOR_BYTES),
        number(SERVER_FLAGS, flags.into()),
        // A slow request must not make the kernel drop the connection.
        number(TIMEOUT, 0),
        number(DEAD_CONNECTION_TIMEOUT, DEAD_CONNECTION_TIMEOUT_S),
        attribute(BACKEND_IDENTIFIER, format!("{label}\0").as_bytes()),
        attribute(SOCKETS, &attribute(SOCKET_ITEM, &socket)),
    ];
    attributes.concat()
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg(target_endian = "little")]
    fn the_bytes_of_a_device_s_settings_are_pinned() {
        let connect = [
            "0c000200 0000004000000000",
            "0c000300 0002000000000000",
            "0c000500 4100000000000000",
            "0c000400 0000000000000000",
            "0c000800 8033e10100000000",
            "0a000a00 636169726e00 0000",
            "10000780 0c000180 08000100 09000000",
        ];
        let connect = connect.concat().replace(' ', "");
        let encode = |index| hex::encode(super::settings(index, 1 << 30, 0x41, "cairn", 9));
        assert_eq!(encode(None), connect);
        assert_eq!(encode(Some(3)), format!("0800010003000000{connect}"));
    }
}
