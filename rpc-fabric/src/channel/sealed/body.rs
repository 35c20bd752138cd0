//! Protects a body once for all the frames that share it, and verifies or decrypts it in place.

use std::fmt;
use std::sync::OnceLock;

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_reactor::{Buf, BufList, BufMut};
use cairn_security::{BodySeal, BodySealer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{forged, not_agreed};
use crate::channel::ChannelError;
use crate::frame::{Frame, Shape};
use crate::metrics::METRICS;

/// The tag covers the body in its stored layout, so a NIC may scatter or gather it in transit.
const AUTHENTICATED: u8 = 1;
const ENCRYPTED: u8 = 2;
/// Units that the sender put in [`BodyLayout::Gathered`] as it encrypted them.
const ENCRYPTED_APART: u8 = 3;

/// A body's method of protection, key and tag. The sender chooses the method, and the record that
/// holds this prevents changes in transit.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SealInfo {
    method: u8,
    seal: BodySeal,
}

/// The first channel to send a shared body stores its tag or ciphertext here, for the others.
#[derive(Default)]
pub(crate) struct SealCache {
    authenticated: OnceLock<SealInfo>,
    encrypted: OnceLock<(SealInfo, Buf)>,
}

// Written out so that it prints no keys.
impl fmt::Debug for SealCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SealCache")
    }
}

fn slices(body: &BufList) -> impl Iterator<Item = &[u8]> {
    body.iter().map(|piece| &**piece)
}

/// The units' blocks, and then their trailers. A piece may end anywhere in a unit.
fn apart(units: &BufList) -> impl Iterator<Item = &[u8]> {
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
fn as_stored(apart: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (blocks, trailers) = apart.split_at(apart.len() / UNIT_BYTES * BLOCK_BYTES);
    blocks.chunks(BLOCK_BYTES).zip(trailers.chunks(TRAILER_BYTES)).flat_map(<[_; 2]>::from)
}

fn laid_out_bytes(frame: &Frame) -> usize {
    match frame.shape {
        Shape::Split(split) => split.body_bytes as usize,
        _ => frame.body.len(),
    }
}

/// Neither moves the body nor changes its layout.
pub(super) fn authenticate(sealer: &mut BodySealer, frame: &Frame) -> SealInfo {
    let mut seal = || {
        METRICS.sealed_bytes.inc_by(laid_out_bytes(frame) as u64);
        let seal = match frame.shape {
            Shape::Split(split) => sealer.authenticate(split.parts(&frame.body)),
            _ => sealer.authenticate(slices(&frame.body)),
        };
        SealInfo { method: AUTHENTICATED, seal }
    };
    match &frame.seals {
        Some(shared) => *shared.authenticated.get_or_init(seal),
        None => seal(),
    }
}

/// Replaces the body with its ciphertext. Encrypting writes every byte to a new buffer anyway, so
/// it also produces the receiver's layout. That saves a copy, or a NIC's memory key.
pub(super) fn encrypt(sealer: &mut BodySealer, frame: &mut Frame) -> SealInfo {
    let mut seal = || {
        let (body, mut sealed) = (&frame.body, BufMut::new(laid_out_bytes(frame)));
        METRICS.sealed_bytes.inc_by(sealed.len() as u64);
        METRICS.copied.encrypting.inc_by(sealed.len() as u64);
        let (method, seal) = match frame.shape {
            Shape::Split(split) => (ENCRYPTED, sealer.encrypt(split.parts(body), &mut sealed)),
            Shape::Units => (ENCRYPTED_APART, sealer.encrypt(apart(body), &mut sealed)),
            _ => (ENCRYPTED, sealer.encrypt(slices(body), &mut sealed)),
        };
        (SealInfo { method, seal }, sealed.freeze())
    };
    let (info, sealed) = match &frame.seals {
        Some(shared) => shared.encrypted.get_or_init(seal).clone(),
        None => seal(),
    };
    (frame.body, frame.shape, frame.seals) = (sealed.into(), Shape::Plain, None);
    info
}

impl SealInfo {
    pub(super) fn open(&self, mut frame: Frame) -> Result<Frame, ChannelError> {
        let body = std::mem::take(&mut frame.body).into_contiguous();
        let (is_intact, body) = match (self.method, &frame.shape) {
            (AUTHENTICATED, Shape::Apart) => (self.seal.verify(as_stored(&body)), body),
            (AUTHENTICATED, _) => (self.seal.verify([&*body].into_iter()), body),
            (ENCRYPTED, Shape::Plain) => self.decrypt(body),
            (ENCRYPTED_APART, Shape::Plain) if body.len().is_multiple_of(UNIT_BYTES) => {
                frame.shape = Shape::Apart;
                self.decrypt(body)
            }
            _ => return Err(not_agreed()),
        };
        if is_intact { Ok(Frame { body: body.into(), ..frame }) } else { Err(forged()) }
    }

    fn decrypt(&self, body: Buf) -> (bool, Buf) {
        let mut body = body.try_into_mut().unwrap_or_else(|shared| {
            METRICS.copied.joining.inc_by(shared.len() as u64);
            BufMut::copy_from(&shared)
        });
        (self.seal.decrypt(&mut body), body.freeze())
    }
}
