//! Authenticating or encrypting a sequence of messages, with AES-256-GCM.
//!
//! A message's nonce is its sequence number, which is not sent. So a replayed, dropped or reordered
//! message fails verification like a forged one. Each direction of each channel has its own key.

use std::{fmt, str::FromStr};

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, Tag},
    hkdf::{HKDF_SHA256, Prk},
};

pub const TAG_BYTES: usize = 16;
/// A key is rotated after this many bytes, a twentieth of the limit in TLS 1.3.
const KEY_BYTES_MAX: u64 = 16 << 30;
/// The purposes that keys are derived for. Each [`Protection`]'s number is a purpose too.
const FOR_RECORDS: u8 = 0x80;
pub(crate) const FOR_BODY_KEYS: u8 = 0x81;

/// What protects the frames of a link, weakest first. The numbers are on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// Nothing, once both ends have proved who they are.
    Connection = 0,
    /// Each frame is authenticated against forgery and replay.
    Authenticated = 1,
    /// Each frame is authenticated and encrypted.
    #[default]
    Encrypted = 2,
}

impl Protection {
    pub const ALL: [Self; 3] = [Self::Connection, Self::Authenticated, Self::Encrypted];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Authenticated => "authenticated",
            Self::Encrypted => "encrypted",
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Protection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            format!("{text:?} is not one of connection, authenticated and encrypted")
        })
    }
}

/// The secret that both ends export from a TLS handshake, and derive their channels' keys from.
#[derive(Clone)]
pub struct SessionSecret(Prk);

impl SessionSecret {
    pub fn new(exported: &[u8; 32]) -> Self {
        Self(Prk::new_less_safe(HKDF_SHA256, exported))
    }

    /// The cipher for whole frames. No two senders may get the same `channel` and `from_caller`,
    /// here or in [`Self::record_cipher`] and [`Self::body_cipher`].
    pub fn frame_cipher(
        &self,
        protection: Protection,
        from_caller: bool,
        channel: u64,
    ) -> MessageCipher {
        let encrypts = protection == Protection::Encrypted;
        MessageCipher { encrypts, ..self.derive(protection as u8, from_caller, channel) }
    }

    /// The cipher for the messages that carry a [`crate::BodyKeyAndTag`]. It always encrypts.
    pub fn record_cipher(&self, from_caller: bool, channel: u64) -> MessageCipher {
        self.derive(FOR_RECORDS, from_caller, channel)
    }

    pub(crate) fn derive(&self, purpose: u8, from_caller: bool, channel: u64) -> MessageCipher {
        let info = [&[purpose, from_caller.into()][..], &channel.to_le_bytes()];
        let chain = self.0.expand(&info, HKDF_SHA256).expect("a short key").into();
        MessageCipher { key: key_of(&chain), chain, encrypts: true, messages: 0, key_bytes: 0 }
    }
}

fn key_of(chain: &Prk) -> LessSafeKey {
    LessSafeKey::new(chain.expand(&[b"key"], &AES_256_GCM).expect("a short key").into())
}

/// One end of one direction of a channel. The sender's protects messages, and the receiver's
/// verifies and decrypts them.
pub struct MessageCipher {
    chain: Prk,
    key: LessSafeKey,
    encrypts: bool,
    messages: u64,
    key_bytes: u64,
}

impl MessageCipher {
    fn next_nonce(&mut self, bytes: usize) -> Nonce {
        if self.key_bytes >= KEY_BYTES_MAX {
            self.chain = self.chain.expand(&[b"next"], HKDF_SHA256).expect("a short key").into();
            (self.key, self.key_bytes) = (key_of(&self.chain), 0);
        }
        self.key_bytes += (bytes + TAG_BYTES) as u64;
        self.messages += 1;
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.messages.to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }

    /// Authenticates `message`, encrypts it in place if this cipher encrypts, and returns the tag.
    pub fn protect(&mut self, message: &mut [u8]) -> [u8; TAG_BYTES] {
        let nonce = self.next_nonce(message.len());
        let (clear, encrypted) =
            message.split_at_mut(if self.encrypts { 0 } else { message.len() });
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(&*clear), encrypted);
        tag.expect("messages are short").as_ref().try_into().expect("a whole tag")
    }

    /// Verifies that `message` is the next in sequence and unchanged, and decrypts it in place if
    /// it is encrypted. On `false` the caller must close the channel.
    #[must_use]
    pub fn unprotect(&mut self, message: &mut [u8], tag: [u8; TAG_BYTES]) -> bool {
        let nonce = self.next_nonce(message.len());
        let (clear, encrypted) =
            message.split_at_mut(if self.encrypts { 0 } else { message.len() });
        let clear = Aad::from(&*clear);
        self.key.open_in_place_separate_tag(nonce, clear, Tag::from(tag), encrypted, 0..).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: [u8; 20] = *b"a block of some data";

    #[test]
    fn only_the_next_message_of_the_same_channel_verifies() {
        let (secret, other) = (SessionSecret::new(&[1; 32]), SessionSecret::new(&[2; 32]));
        for protection in [Protection::Authenticated, Protection::Encrypted] {
            let fresh = || secret.frame_cipher(protection, true, 0);
            let (mut sender, mut protected) = (fresh(), [TEXT; 2]);
            let tags = protected.each_mut().map(|message| sender.protect(message));
            assert_eq!(protected[0] == TEXT, protection == Protection::Authenticated);
            let verifies = |cipher: &mut MessageCipher, nth: usize| {
                let mut message = protected[nth];
                cipher.unprotect(&mut message, tags[nth]) && message == TEXT
            };
            for (order, expected) in [([0, 1], [true, true]), ([0, 0], [true, false])] {
                let mut receiver = fresh();
                assert_eq!(order.map(|nth| verifies(&mut receiver, nth)), expected);
            }
            assert!(!verifies(&mut fresh(), 1));
            assert!(!verifies(&mut secret.frame_cipher(protection, false, 0), 0));
            assert!(!verifies(&mut secret.frame_cipher(protection, true, 1), 0));
            assert!(!verifies(&mut other.frame_cipher(protection, true, 0), 0));
            for bit in 0..TEXT.len() * 8 {
                let mut message = protected[0];
                message[bit / 8] ^= 1 << (bit % 8);
                assert!(!fresh().unprotect(&mut message, tags[0]));
            }
        }
    }

    #[test]
    fn both_ends_rotate_a_key_at_the_same_message() {
        let cipher = |key_bytes| MessageCipher {
            key_bytes,
            ..SessionSecret::new(&[1; 32]).frame_cipher(Protection::Encrypted, true, 0)
        };
        let [mut sender, mut receiver, mut unrotated] =
            [KEY_BYTES_MAX - 1, KEY_BYTES_MAX - 1, 0].map(cipher);
        for same_key in [true, false, false] {
            let mut message = TEXT;
            let tag = sender.protect(&mut message);
            assert_eq!(unrotated.unprotect(&mut message.clone(), tag), same_key);
            assert!(receiver.unprotect(&mut message, tag));
        }
    }
}
