//! Protects a body once for all the frames that share it, and verifies or decrypts it in place.

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_reactor::{Buf, BufList, BufMut};
use cairn_security::BodyCipher;

use crate::channel::ChannelError;
use crate::frame::{BodyAuth, BodyLayout, Frame};
use crate::metrics::METRICS;

/// The tag covers the body in its stored layout, so a NIC may scatter or gather it in transit.
const AUTHENTICATED: u8 = 1;
const ENCRYPTED: u8 = 2;
/// Units that the sender put in [`BodyLayout::Gathered`] as it encrypted them.
const ENCRYPTED_GATHERED: u8 = 3;

fn slices(body: &BufList) -> impl Iterator<Item = &[u8]> {
    body.iter().map(|piece| &**piece)
}

/// The units' blocks, and then their trailers. A piece may end anywhere in a unit.
fn gathered_parts(units: &BufList) -> impl Iterator<Item = &[u8]> {
    let only = move |blocks: bool| {
        let (mut pieces, mut piece, mut at) = (slices(units), &[][..], 0);
        std::iter::from_fn(move || {
            loop {
                if piece.is_empty() {
                    piece = pieces.next()?;
                }
                let in_block = at < BLOCK_BYTES;
                let left = if in_block { BLOCK_BYTES } else { UNIT_BYTES } - at;
                let part = piece.split_off(..left.min(piece.len()))?;
                at = (at + part.len()) % UNIT_BYTES;
                if in_block == blocks {
                    return Some(part);
                }
            }
        })
    };
    only(true).chain(only(false))
}

/// The inverse of [`gathered_parts`].
fn as_stored(gathered: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (blocks, trailers) = gathered.split_at(gathered.len() / UNIT_BYTES * BLOCK_BYTES);
    blocks.chunks(BLOCK_BYTES).zip(trailers.chunks(TRAILER_BYTES)).flat_map(<[_; 2]>::from)
}

fn laid_out_bytes(frame: &Frame) -> usize {
    match frame.layout {
        BodyLayout::Split(split) => split.body_bytes as usize,
        _ => frame.body.len(),
    }
}

/// Neither moves the body nor changes its layout.
pub(super) fn authenticate(cipher: &mut BodyCipher, frame: &Frame) -> BodyAuth {
    let mut auth = || {
        METRICS.sealed_bytes.inc_by(laid_out_bytes(frame) as u64);
        let auth = match frame.layout {
            BodyLayout::Split(split) => cipher.authenticate(split.parts(&frame.body)),
            _ => cipher.authenticate(slices(&frame.body)),
        };
        BodyAuth { method: AUTHENTICATED, auth }
    };
    match &frame.body_cache {
        Some(shared) => *shared.authenticated.get_or_init(auth),
        None => auth(),
    }
}

/// Replaces the body with its ciphertext. Encrypting writes every byte to a new buffer anyway, so
/// it also produces the receiver's layout. That saves a copy, or a NIC's memory key.
pub(super) fn encrypt(cipher: &mut BodyCipher, frame: &mut Frame) -> BodyAuth {
    let mut auth = || {
        let (body, mut ciphertext) = (&frame.body, BufMut::new(laid_out_bytes(frame)));
        METRICS.sealed_bytes.inc_by(ciphertext.len() as u64);
        METRICS.copied.encrypting.inc_by(ciphertext.len() as u64);
        let (method, auth) = match frame.layout {
            BodyLayout::Split(split) => {
                (ENCRYPTED, cipher.encrypt(split.parts(body), &mut ciphertext))
            }
            BodyLayout::Units => {
                (ENCRYPTED_GATHERED, cipher.encrypt(gathered_parts(body), &mut ciphertext))
            }
            _ => (ENCRYPTED, cipher.encrypt(slices(body), &mut ciphertext)),
        };
        (BodyAuth { method, auth }, ciphertext.freeze())
    };
    let (info, ciphertext) = match &frame.body_cache {
        Some(shared) => shared.encrypted.get_or_init(auth).clone(),
        None => auth(),
    };
    (frame.body, frame.layout, frame.body_cache) = (ciphertext.into(), BodyLayout::Plain, None);
    info
}

impl BodyAuth {
    pub(super) fn verify(&self, mut frame: Frame) -> Result<Frame, ChannelError> {
        let body = std::mem::take(&mut frame.body).into_contiguous();
        let (is_intact, body) = match (self.method, &frame.layout) {
            (AUTHENTICATED, BodyLayout::Gathered) => (self.auth.verify(as_stored(&body)), body),
            (AUTHENTICATED, _) => (self.auth.verify([&*body].into_iter()), body),
            (ENCRYPTED, BodyLayout::Plain) => self.decrypt(body),
            (ENCRYPTED_GATHERED, BodyLayout::Plain) if body.len().is_multiple_of(UNIT_BYTES) => {
                frame.layout = BodyLayout::Gathered;
                self.decrypt(body)
            }
            _ => return Err(ChannelError::not_agreed()),
        };
        if is_intact {
            Ok(Frame { body: body.into(), ..frame })
        } else {
            Err(ChannelError::forged())
        }
    }

    fn decrypt(&self, body: Buf) -> (bool, Buf) {
        let mut body = body.try_into_mut().unwrap_or_else(|shared| {
            METRICS.copied.joining.inc_by(shared.len() as u64);
            BufMut::copy_from(&shared)
        });
        (self.auth.decrypt(&mut body), body.freeze())
    }
}
