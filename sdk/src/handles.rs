//! The volumes that a connection has open, so that an attach can wait for dropped ones.

use std::sync::{Arc, Weak};

use cairn_admin::CancellationToken;
use cairn_protocol::VolumeId;
use parking_lot::Mutex;

/// Every open volume whose calls have not all ended.
#[derive(Default)]
pub struct Handles(Mutex<Vec<Entry>>);

struct Entry {
    volume: VolumeId,
    /// Each clone of the `Volume` holds one reference.
    clones: Weak<()>,
    /// Cancelled once the calls have ended and the volume is detached.
    closed: CancellationToken,
}

impl Handles {
    /// Returns the reference for the new handle's clones to hold.
    pub fn add(&self, volume: VolumeId, closed: CancellationToken) -> Arc<()> {
        let (clones, mut entries) = (Arc::new(()), self.0.lock());
        entries.retain(|entry| !entry.closed.is_cancelled());
        entries.push(Entry { volume, clones: Arc::downgrade(&clones), closed });
        clones
    }

    /// The `closed` tokens of the handles of `volume` that the program has dropped.
    pub fn dropped(&self, volume: VolumeId) -> Vec<CancellationToken> {
        let entries = self.0.lock();
        let dropped =
            entries.iter().filter(|it| it.volume == volume && it.clones.strong_count() == 0);
        dropped.map(|entry| entry.closed.clone()).collect()
    }
}
