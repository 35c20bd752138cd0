//! Where the parts of a split virtqueue are in the guest's memory.

use super::{
    attachment::MigrationTicket,
    memory::{Malformed, Memory},
};
use crate::process::digest;

// Both rings begin with flags and an index, and end with the index that asks for an event.
const INDEX_AT: u64 = 2;
const ENTRIES_AT: u64 = 4;
const AVAILABLE_ENTRY_BYTES: u64 = 2;
const USED_ENTRY_BYTES: u64 = 8;

/// Where a ring is in the guest's memory.
#[derive(Clone, Copy)]
pub struct RingLayout {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// Whether notifications are asked for by index, and not by flag.
    pub event_index: bool,
}

impl RingLayout {
    pub fn available_index(&self) -> u64 {
        self.available + INDEX_AT
    }

    pub fn available_entry(&self, position: u16) -> u64 {
        self.available + ENTRIES_AT + u64::from(position % self.size) * AVAILABLE_ENTRY_BYTES
    }

    /// The used index at which the guest wants an interrupt.
    pub fn used_event(&self) -> u64 {
        self.available + ENTRIES_AT + u64::from(self.size) * AVAILABLE_ENTRY_BYTES
    }

    pub fn used_index(&self) -> u64 {
        self.used + INDEX_AT
    }

    pub fn used_entry(&self, position: u16) -> u64 {
        self.used + ENTRIES_AT + u64::from(position % self.size) * USED_ENTRY_BYTES
    }

    /// The available index at which the device wants a kick.
    pub fn available_event(&self) -> u64 {
        self.used + ENTRIES_AT + u64::from(self.size) * USED_ENTRY_BYTES
    }

    pub fn available_bytes(&self) -> usize {
        bytes(ENTRIES_AT + u64::from(self.size) * AVAILABLE_ENTRY_BYTES + 2)
    }

    pub fn used_bytes(&self) -> usize {
        bytes(ENTRIES_AT + u64::from(self.size) * USED_ENTRY_BYTES + 2)
    }

    /// A digest of the used ring. Only the device writes that ring, so a migration's destination
    /// finds it as the source left it, even if the guest already runs.
    pub fn ticket(&self, memory: &Memory) -> Result<MigrationTicket, Malformed> {
        let mut state = vec![0; bytes(2 + u64::from(self.size) * USED_ENTRY_BYTES)];
        memory.read(self.used_index(), &mut state)?;
        let is_used = state.iter().any(|&byte| byte != 0);
        state.extend([self.descriptors, self.available, self.used].map(u64::to_le_bytes).concat());
        Ok(MigrationTicket { value: digest(&state), is_used })
    }
}

fn bytes(count: u64) -> usize {
    count.try_into().expect("a ring is small")
}
