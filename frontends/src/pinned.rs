//! Pins the format of device labels, by which a process finds a device that an earlier release left
//! in the kernel.

#[path = "../../tests/fixtures/pins.rs"]
pub(crate) mod pins;

use cairn_protocol::ClusterId;

use self::pins::{ADVICE, pinned};
use crate::host::{DeviceLabel, name_hash};

#[test]
fn a_device_s_label() {
    for (pin, name, snapshot) in
        [("label.v1.volume", "vm", 0), ("label.v1.snapshot", "vm@monday", 0x3132_3334_3536_3738)]
    {
        let name_hash = name_hash(ClusterId(0x0112_1314_1516_1718), name);
        let label = DeviceLabel::new(name_hash, 0x2122_2324_2526_2728, snapshot);
        pinned(&format!("{pin}.ublk"), &label.0.to_le_bytes());
        let text = pinned(&format!("{pin}.nbd"), label.to_string().as_bytes());
        assert_eq!(DeviceLabel::parse(str::from_utf8(&text).unwrap()), Some(label), "{ADVICE}");
    }
}
