//! One direction's traffic secret, and what sections 7.1 to 7.3 of RFC 8446 derive from it.

use std::io;

use rustls::{
    CipherSuite, SupportedCipherSuite, Tls13CipherSuite,
    crypto::{
        cipher::{AeadKey, Iv, MessageDecrypter, MessageEncrypter, NONCE_LEN},
        tls13::OkmBlock,
    },
};

use crate::verifier::provider;

/// `rustls` lets its users make keys of no other length.
const KEY_BYTES: usize = 32;

/// Whether a [`super::RecordLayer`] can use the suite.
pub(crate) fn supports(suite: SupportedCipherSuite) -> bool {
    suite.tls13().is_some_and(|suite| suite.aead_alg.key_len() == KEY_BYTES)
}

/// The traffic secret and the record counter of one direction.
pub(super) struct TrafficKey {
    pub suite: &'static Tls13CipherSuite,
    pub secret: OkmBlock,
    /// The sequence number of the next record.
    pub sequence: u64,
}

impl TrafficKey {
    pub fn new(name: CipherSuite, secret: &[u8], sequence: u64) -> io::Result<Self> {
        let mut suites = provider().cipher_suites.into_iter().filter(|suite| supports(*suite));
        let suite = suites.find(|suite| suite.suite() == name).and_then(|suite| suite.tls13());
        let suite = suite.filter(|suite| suite.common.hash_provider.output_len() == secret.len());
        let unknown = || io::Error::other(format!("this program cannot use keys for {name:?}"));
        Ok(Self { suite: suite.ok_or_else(unknown)?, secret: OkmBlock::new(secret), sequence })
    }

    pub fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence - 1
    }

    /// Whether the cipher's limit leaves room only for the record that announces the next key.
    pub fn is_used_up(&self) -> bool {
        self.sequence >= self.suite.common.confidentiality_limit - 1
    }

    pub fn update(&mut self) {
        let mut next = [0; OkmBlock::MAX_LEN];
        let next = &mut next[..self.secret.as_ref().len()];
        self.expand_label(b"traffic upd", next);
        (self.secret, self.sequence) = (OkmBlock::new(next), 0);
    }

    pub fn encrypter(&self) -> Box<dyn MessageEncrypter> {
        let (key, iv) = self.key_and_iv();
        self.suite.aead_alg.encrypter(key, iv)
    }

    pub fn decrypter(&self) -> Box<dyn MessageDecrypter> {
        let (key, iv) = self.key_and_iv();
        self.suite.aead_alg.decrypter(key, iv)
    }

    fn key_and_iv(&self) -> (AeadKey, Iv) {
        let (mut key, mut iv) = ([0; KEY_BYTES], [0; NONCE_LEN]);
        self.expand_label(b"key", &mut key);
        self.expand_label(b"iv", &mut iv);
        (key.into(), iv.into())
    }

    /// HKDF-Expand-Label, with an empty context.
    fn expand_label(&self, label: &[u8], output: &mut [u8]) {
        const PREFIX: &[u8] = b"tls13 ";
        let lengths = [0, output.len(), PREFIX.len() + label.len()];
        let lengths = lengths.map(|length| u8::try_from(length).expect("both are short"));
        let expander = self.suite.hkdf_provider.expander_for_okm(&self.secret);
        expander.expand_slice(&[&lengths, PREFIX, label, &[0]], output).expect("it is short");
    }
}
