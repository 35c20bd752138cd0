//! Signing capabilities, and checking their signatures.

use cairn_protocol::wire::{Capability, Claims};
use ring::{
    rand::SystemRandom,
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
use zerocopy::IntoBytes;

/// Prefixed to what is signed, so that a signature for another format or version fails.
const CONTEXT: &[u8] = b"cairn capability 1\0";

/// Random bytes from the kernel.
pub fn random_secret() -> [u8; 32] {
    ring::rand::generate(&SystemRandom::new()).expect("the kernel has random bytes").expose()
}

/// The leading master's key for signing capabilities. It is never stored or sent.
pub struct CapabilitySigner(Ed25519KeyPair);

impl CapabilitySigner {
    pub fn new(secret: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(secret).expect("any 32 bytes are a seed"))
    }

    pub fn public_key(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    pub fn sign(&self, claims: Claims) -> Capability {
        let mut capability = Capability { claims, ..Capability::default() };
        let signature = self.0.sign(&[CONTEXT, claims.as_bytes()].concat());
        capability.signature.as_mut_bytes().copy_from_slice(signature.as_ref());
        capability
    }
}

pub(crate) fn has_valid_signature(capability: &Capability, public_key: &[u8]) -> bool {
    let message = [CONTEXT, capability.claims.as_bytes()].concat();
    let key = UnparsedPublicKey::new(&ED25519, public_key);
    key.verify(&message, capability.signature.as_bytes()).is_ok()
}
