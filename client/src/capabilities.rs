//! The capabilities that a client holds for a volume, which it shows to a BlockServer that asks.

use cairn_protocol::wire::{self, Capability, right};
use cairn_reactor::Buf;
use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

/// The capabilities that the client holds for one volume.
#[derive(Default)]
pub(crate) struct Capabilities {
    /// For writing and then for reading, the newest and the one before. A BlockServer may not have
    /// heard of the newest key yet, and I/O must not depend on its reaching the masters.
    held: Mutex<[[Option<Capability>; 2]; 2]>,
}

impl Capabilities {
    /// Returns the claims of the capability in `bytes`, if that is one.
    pub fn learn(&self, bytes: &[u8]) -> Option<wire::Claims> {
        let new = Capability::read_from_bytes(bytes).ok()?;
        let rank = |it: Capability| (it.claims.attachment, it.claims.key);
        let mut held = self.held.lock();
        let [newest, before] = &mut held[usize::from(new.claims.rights & right::WRITE == 0)];
        if newest.is_none_or(|newest| rank(newest) < rank(new)) {
            *before = newest.replace(new);
        }
        Some(new.claims)
    }

    pub fn for_writing(&self) -> Option<wire::Claims> {
        self.held.lock()[0][0].map(|capability| capability.claims)
    }

    pub fn newest_key(&self) -> Option<u64> {
        self.held.lock().iter().flatten().flatten().map(|held| held.claims.key).max()
    }

    pub fn to_show(&self) -> Buf {
        let held: Vec<_> = self.held.lock().iter().flatten().flatten().copied().collect();
        Buf::copy_from(held.as_bytes())
    }
}
