//! Limits on how many connections or calls each credential has at once.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::CredentialId;

/// Counts the permits that each credential holds. Clones share the counts.
#[derive(Clone, Default)]
pub struct CredentialQuota(Arc<Mutex<BTreeMap<CredentialId, usize>>>);

/// Counts against a credential's quota until it is dropped.
pub struct QuotaPermit(CredentialQuota, CredentialId);

impl CredentialQuota {
    /// Returns `None` if the credential already holds `limit` permits.
    pub fn try_acquire(&self, id: CredentialId, limit: usize) -> Option<QuotaPermit> {
        let mut counts = self.0.lock();
        let count = counts.get(&id).copied().unwrap_or(0);
        (count < limit).then(|| {
            counts.insert(id, count + 1);
            QuotaPermit(self.clone(), id)
        })
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}
