//! The state of a device that outlasts a VMM's connection.

use std::sync::atomic::AtomicBool;

use cairn_client::{ClientRuntime, Volume};

use super::{Serial, attachment::AttachmentManager};

/// What all of a device's connections have in common.
pub struct Device {
    pub runtime: ClientRuntime,
    pub volume: Volume,
    pub serial: Serial,
    pub attachment: AttachmentManager,
    /// Whether a guest has started the device, and its VMM is connected or expected to reconnect.
    pub in_use: AtomicBool,
}
