//! Authorizing the requests of one fabric connection.
//!
//! A capability's signature is checked once, when the peer presents it. Each request then costs
//! only a look-up.

use std::{cell::RefCell, collections::BTreeMap};

use cairn_protocol::{
    ClusterId, Epoch, VolumeId,
    wire::{CAPABILITIES_MAX, Capability, Claims, Code, Op, RequiredAccess, items},
};

use crate::{Guard, Principal, Role, capability::has_valid_signature, metrics::CAPABILITY_CHECKS};

/// Beyond this many volumes a grant is evicted, and the client presents that capability again.
const GRANTS_MAX: usize = 4096;

/// The union of the capabilities that the peer has presented for one volume.
#[derive(Clone, Copy)]
struct Grant {
    rights: u64,
    attachment: Epoch,
    /// The oldest key that signed any of those capabilities.
    key: u64,
}

impl Grant {
    fn covers(&self, rights: u64, attachment: Epoch) -> bool {
        self.rights & rights == rights && attachment <= self.attachment
    }
}

/// Decides which requests the peer of one connection may make, from its role and its capabilities.
pub struct Authorizer {
    guard: Guard,
    cluster: ClusterId,
    role: Role,
    subject: [u8; 32],
    grants: RefCell<BTreeMap<VolumeId, Grant>>,
}

impl Authorizer {
    pub fn new(guard: Guard, cluster: ClusterId, peer: &Principal) -> Self {
        Self { guard, cluster, role: peer.role, subject: peer.subject(), grants: <_>::default() }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    #[inline]
    fn grant(&self, volume: VolumeId) -> Option<Grant> {
        self.grants.borrow().get(&volume).copied().filter(|it| !self.guard.is_retired(it.key))
    }

    /// Whether a request may go to its handler.
    #[inline]
    pub fn authorize(&self, op: Op, head: &[u8]) -> Result<(), Code> {
        match RequiredAccess::of(op, head).ok_or(Code::Invalid)? {
            RequiredAccess::Nothing => Ok(()),
            RequiredAccess::Node if self.role == Role::Node => Ok(()),
            RequiredAccess::Node => Err(Code::Forbidden),
            RequiredAccess::Capability { volume, rights, attachment } => {
                let grant = self.grant(volume).filter(|grant| grant.covers(rights, attachment));
                grant.map(drop).ok_or(Code::Unauthorized)
            }
        }
    }

    /// Adds the capabilities in the body of a `ShowCapabilities` request. Succeeds if any is valid.
    pub fn add_capabilities(&self, body: &[u8]) -> Result<(), Code> {
        let capabilities =
            items::<Capability>(body).filter(|capabilities| capabilities.len() <= CAPABILITIES_MAX);
        let results: Vec<_> =
            capabilities.ok_or(Code::Invalid)?.map(|it| self.add_capability(&it)).collect();
        let best = [Ok(()), Err(Code::Busy)].into_iter().find(|best| results.contains(best));
        best.unwrap_or(Err(Code::Unauthorized))
    }

    fn add_capability(&self, capability: &Capability) -> Result<(), Code> {
        let Claims { cluster, key, volume, rights, attachment, subject } = capability.claims;
        if cluster != self.cluster || subject != self.subject || self.guard.is_retired(key) {
            return Err(Code::Unauthorized);
        }
        let held = self.grant(volume);
        if held.is_some_and(|held| held.covers(rights, attachment)) {
            return Ok(());
        }
        let good = has_valid_signature(capability, &self.guard.public_key(key).ok_or(Code::Busy)?);
        CAPABILITY_CHECKS.with_label_values(&[if good { "good" } else { "forged" }]).inc();
        if !good {
            return Err(Code::Unauthorized);
        }
        let mut grants = self.grants.borrow_mut();
        if held.is_none() && grants.len() >= GRANTS_MAX {
            grants.pop_first();
        }
        let grant = held.map_or(Grant { rights, attachment, key }, |held| Grant {
            rights: held.rights | rights,
            attachment: held.attachment.max(attachment),
            key: held.key.min(key),
        });
        grants.insert(volume, grant);
        Ok(())
    }
}
