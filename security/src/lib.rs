//! Authentication and authorization. This crate owns credentials and their authority, TLS,
//! capabilities, and the ciphers that protect frames. All cryptography comes from `rustls`, `ring`
//! and `aegis`.
//!
//! It reads and writes credential files, and does no other I/O. It must not know any executor.

mod authority;
mod authorizer;
mod body_cipher;
mod capability;
mod certificate;
mod cipher;
mod credential;
mod error;
mod guard;
mod metrics;
mod principal;
mod quota;
mod records;
mod session;
#[cfg(test)]
mod tests;
mod verifier;

pub use authority::{Authority, CredentialSpec};
pub use authorizer::Authorizer;
pub use body_cipher::{BodyCipher, BodyKeyAndTag};
pub use capability::{CapabilitySigner, random_secret};
pub use certificate::Certificate;
pub use cipher::{MessageCipher, Protection, SessionSecret, TAG_BYTES};
pub use credential::{CERTIFICATE_FILE, TlsService};
pub use error::Error;
pub use guard::Guard;
pub use principal::{ALL_VOLUMES, Access, CredentialId, Principal, Role};
pub use quota::{CredentialQuota, QuotaPermit};
pub use records::{RecordLayer, SavedRecordLayer, ServerHandshake};
pub use session::{RECORD_BYTES_MAX, TlsSession};
pub use verifier::{TrustError, explain_tls_error};

fn sha256(bytes: &[u8]) -> [u8; 32] {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().try_into().expect("32 bytes")
}

fn unix_s() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
