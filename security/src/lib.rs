//! Authentication and authorization. This crate owns credentials and their authority, TLS,
//! capabilities, and the ciphers that protect frames. All cryptography comes from `rustls`, `ring`
//! and `aegis`.
//!
//! It reads and writes credential files, and does no other I/O. It must not know any executor.

mod authority;
mod body_seal;
mod capability;
mod census;
mod certificate;
mod credential;
mod guard;
mod metrics;
mod pass;
mod principal;
mod records;
mod seal;
mod session;
#[cfg(test)]
mod tests;
mod verifier;

pub use authority::{Authority, Order};
pub use body_seal::{BodySeal, BodySealer};
pub use capability::{Signer, secret};
pub use census::{Census, Counted};
pub use certificate::Certificate;
pub use credential::{CERTIFICATE_FILE, Error, Service};
pub use guard::Guard;
pub use pass::Pass;
pub use principal::{ALL_VOLUMES, Access, CredentialId, Principal, Role};
pub use records::{RecordLayer, SavedRecordLayer, ServerHandshake};
pub use seal::{Protection, Seal, Secret, TAG_BYTES};
pub use session::{RECORD_BYTES_MAX, Session};
pub use verifier::{Distrust, explain};

fn sha256(bytes: &[u8]) -> [u8; 32] {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().try_into().expect("32 bytes")
}

fn unix_s() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// No lock in this crate guards an invariant that a panic could break halfway.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
