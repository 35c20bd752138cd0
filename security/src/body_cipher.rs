//! Encrypting or authenticating a frame's body with AEGIS, under a key that is used only once.
//!
//! The key and the tag travel in a message that a [`MessageCipher`] encrypts, which ties the body
//! to its channel and to its position there. So one protected body can be sent on several channels,
//! or sent again, and no nonce has to be kept. A receiver learns the body's key, and could forge
//! another body with the same tag: share a body only among peers that may already write to each
//! other.
//!
//! AEGIS takes its input in pieces and encrypts from one buffer to another. `ring`'s AES-GCM does
//! neither, and authenticates alone more slowly than it encrypts.

use aegis::{aegis128x2::Aegis128X2Mac, aegis256x2::Aegis256X2};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cipher::{FOR_BODY_KEYS, MessageCipher, SessionSecret, TAG_BYTES};

type Key = [u8; 32];

/// Protects the bodies that are sent in one direction of a channel.
pub struct BodyCipher(MessageCipher);

/// The key and tag that verify and decrypt one body. They must be sent encrypted.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BodyKeyAndTag {
    key: Key,
    tag: [u8; TAG_BYTES],
}

fn cipher(key: &Key) -> Aegis256X2<TAG_BYTES> {
    Aegis256X2::new(key, &[0; 32])
}

fn mac<'a>(key: &Key, parts: impl Iterator<Item = &'a [u8]>) -> Aegis128X2Mac<TAG_BYTES> {
    let ([key, nonce], _) = key.as_chunks() else { unreachable!("a key has two halves") };
    let mut mac = Aegis128X2Mac::new_with_nonce(key, nonce);
    parts.for_each(|part| mac.update(part));
    mac
}

impl SessionSecret {
    /// The cipher for the bodies of one direction of a channel.
    pub fn body_cipher(&self, from_caller: bool, channel: u64) -> BodyCipher {
        BodyCipher(self.derive(FOR_BODY_KEYS, from_caller, channel))
    }
}

impl BodyCipher {
    /// The next 32 bytes of a key stream that is used for nothing else.
    fn next_key(&mut self) -> Key {
        let mut key = Key::default();
        self.0.protect(&mut key);
        key
    }

    /// Encrypts `parts` into `output` in one pass. Panics unless the lengths are equal.
    pub fn encrypt<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]>,
        mut output: &mut [u8],
    ) -> BodyKeyAndTag {
        let key = self.next_key();
        let mut encryptor = cipher(&key).encryptor(&[]);
        parts.for_each(|part| {
            encryptor.update(part, output.split_off_mut(..part.len()).expect("room for the body"));
        });
        assert!(output.is_empty(), "the rest of the buffer would be sent in the clear");
        BodyKeyAndTag { key, tag: encryptor.finalize() }
    }

    /// Computes a tag without copying `parts`. How the body is split into parts does not matter.
    pub fn authenticate<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) -> BodyKeyAndTag {
        let key = self.next_key();
        BodyKeyAndTag { key, tag: mac(&key, parts).finalize() }
    }
}

impl BodyKeyAndTag {
    /// Decrypts `body` in place, and returns whether it is authentic.
    #[must_use]
    pub fn decrypt(&self, body: &mut [u8]) -> bool {
        cipher(&self.key).decrypt_in_place(body, &self.tag, &[]).is_ok()
    }

    /// Whether `parts` make up the body that was authenticated.
    #[must_use]
    pub fn verify<'a>(&self, parts: impl Iterator<Item = &'a [u8]>) -> bool {
        mac(&self.key, parts).verify(&self.tag).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::SessionSecret;

    #[test]
    fn a_body_verifies_however_it_was_split_and_only_if_it_is_unchanged() {
        let text: Vec<u8> = (0..=255).cycle().take(300).collect();
        let mut bodies = SessionSecret::new(&[1; 32]).body_cipher(true, 0);
        for cut in [1, 7, 32, 48, 64, 299, 300] {
            let mut ciphertext = vec![0; text.len()];
            let encrypted = bodies.encrypt(text.chunks(cut), &mut ciphertext);
            let authenticated = bodies.authenticate(text.chunks(cut));
            let mut decrypted = ciphertext.clone();
            assert!(ciphertext != text && encrypted.decrypt(&mut decrypted) && decrypted == text);
            assert!(authenticated.verify(text.chunks(100)));
            assert!(!encrypted.decrypt(&mut ciphertext.clone()[1..]));
            assert!(!authenticated.verify([&text[..], &[0]].into_iter()));
            for at in 0..text.len() {
                let [mut ciphertext, mut text] = [ciphertext.clone(), text.clone()];
                (ciphertext[at], text[at]) = (ciphertext[at] ^ 1, text[at] ^ 1);
                assert!(
                    !encrypted.decrypt(&mut ciphertext) && !authenticated.verify(text.chunks(300))
                );
            }
        }
    }

    #[test]
    fn no_key_is_used_twice_or_shows_in_a_channel_s_ciphertext() {
        let mut keys = BTreeSet::new();
        for (secret, from_caller, channel) in
            [(1, true, 0), (2, true, 0), (1, false, 0), (1, true, 1)]
        {
            let secret = SessionSecret::new(&[secret; 32]);
            let mut bodies = secret.body_cipher(from_caller, channel);
            let mut records = secret.record_cipher(from_caller, channel);
            for _ in 0..100 {
                let mut key_stream = [0; 32];
                records.protect(&mut key_stream);
                assert!(keys.insert(bodies.next_key()) && keys.insert(key_stream));
            }
        }
    }
}
