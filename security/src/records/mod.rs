//! The server's end of a TLS 1.3 connection, in a form that can pass to another program.
//!
//! `rustls` cannot save a connection. So `rustls` does only the handshake, and exports the traffic
//! secrets as it does for kernel TLS. This module then protects records with the ciphers of
//! `rustls`.

mod handshake;
mod keys;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};

use rustls::{
    AlertDescription, CipherSuite, ContentType, Error, InvalidMessage, PeerMisbehaved,
    ProtocolVersion,
    crypto::cipher::{
        InboundOpaqueMessage, MessageDecrypter, MessageEncrypter, OutboundPlainMessage,
    },
};

pub use self::handshake::ServerHandshake;
use self::keys::TrafficKey;
pub(crate) use self::keys::supports;
use crate::{Principal, certificate};

const HEADER_BYTES: usize = 5;
const FRAGMENT_BYTES_MAX: usize = 16 << 10;
/// The type and length of a KeyUpdate. One more byte says whether the peer must update too.
const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];
const WARNING: u8 = 1;
/// A peer that sends more empty records than this in a row is only wasting the thread's time.
const EMPTY_RECORDS_MAX: u32 = 64;

/// Protects the records of a connection whose handshake is over.
pub struct RecordLayer {
    sending: TrafficKey,
    encrypter: Box<dyn MessageEncrypter>,
    receiving: TrafficKey,
    decrypter: Box<dyn MessageDecrypter>,
    owes_key_update: bool,
    /// The start of a handshake message that goes on in the next record.
    partial_message: Vec<u8>,
    empty_records: u32,
    peer_certificate: Vec<u8>,
    peer: Principal,
}

/// All the state of a [`RecordLayer`]. It holds secrets, and must reach neither a file nor a log.
#[derive(Clone, PartialEq, derive_more::Debug, prost::Message)]
#[debug("SavedRecordLayer {{ .. }}")]
#[prost(skip_debug)]
pub struct SavedRecordLayer {
    /// The suite's number in the IANA registry.
    #[prost(uint32, tag = "1")]
    cipher_suite: u32,
    #[prost(bytes = "vec", tag = "2")]
    sending_secret: Vec<u8>,
    #[prost(uint64, tag = "3")]
    sending_sequence: u64,
    #[prost(bytes = "vec", tag = "4")]
    receiving_secret: Vec<u8>,
    #[prost(uint64, tag = "5")]
    receiving_sequence: u64,
    #[prost(bool, tag = "6")]
    owes_key_update: bool,
    #[prost(bytes = "vec", tag = "7")]
    partial_message: Vec<u8>,
    #[prost(bytes = "vec", tag = "8")]
    peer_certificate: Vec<u8>,
}

impl RecordLayer {
    /// Resumes the connection that [`Self::save`] saved.
    pub fn restore(saved: SavedRecordLayer) -> io::Result<Self> {
        let suite = u16::try_from(saved.cipher_suite).map_err(io::Error::other)?;
        let suite = CipherSuite::from(suite);
        let sending = TrafficKey::new(suite, &saved.sending_secret, saved.sending_sequence)?;
        let receiving = TrafficKey::new(suite, &saved.receiving_secret, saved.receiving_sequence)?;
        let peer = certificate::principal(&saved.peer_certificate[..].into());
        Ok(Self {
            encrypter: sending.encrypter(),
            decrypter: receiving.decrypter(),
            sending,
            receiving,
            owes_key_update: saved.owes_key_update,
            partial_message: saved.partial_message,
            empty_records: 0,
            peer: peer.map_err(|why| io::Error::other(format!("the peer's certificate {why}")))?,
            peer_certificate: saved.peer_certificate,
        })
    }

    /// Consumes `self`, since two users of one state would repeat a nonce.
    pub fn save(self) -> SavedRecordLayer {
        SavedRecordLayer {
            cipher_suite: u16::from(self.sending.suite.common.suite).into(),
            sending_secret: self.sending.secret.as_ref().to_vec(),
            sending_sequence: self.sending.sequence,
            receiving_secret: self.receiving.secret.as_ref().to_vec(),
            receiving_sequence: self.receiving.sequence,
            owes_key_update: self.owes_key_update,
            partial_message: self.partial_message,
            peer_certificate: self.peer_certificate,
        }
    }

    /// The principal that the client authenticated as in the handshake.
    pub fn peer(&self) -> &Principal {
        &self.peer
    }

    /// Replaces `plain` with the data in one whole record, and says whether more may follow. After
    /// an error the connection must be closed.
    pub fn decrypt(&mut self, record: &[u8], plain: &mut Vec<u8>) -> io::Result<bool> {
        self.try_decrypt(record, plain).map_err(|error| {
            plain.clear();
            io::Error::new(ErrorKind::InvalidData, error)
        })
    }

    fn try_decrypt(&mut self, record: &[u8], plain: &mut Vec<u8>) -> Result<bool, Error> {
        // The cipher authenticates the header that a record should have, not the one that it has.
        let Some(([23, 3, 3, _, _], body)) = record.split_first_chunk::<HEADER_BYTES>() else {
            return Err(InvalidMessage::InvalidContentType.into());
        };
        plain.clear();
        plain.extend_from_slice(body);
        let (outer, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
        let message = InboundOpaqueMessage::new(outer, version, plain);
        let message = self.decrypter.decrypt(message, self.receiving.next_sequence())?;
        let (kind, content) = (message.typ, message.payload);
        let (data_bytes, more) = match (kind, content) {
            (ContentType::Handshake, [_, ..]) => {
                self.receive_handshake(content).map(|()| (0, true))?
            }
            _ if !self.partial_message.is_empty() => {
                return Err(PeerMisbehaved::MessageInterleavedWithHandshakeMessage.into());
            }
            (ContentType::ApplicationData, _) => (content.len(), true),
            (ContentType::Alert, &[_, description]) => match description.into() {
                AlertDescription::CloseNotify => (0, false),
                AlertDescription::UserCanceled => (0, true),
                fatal => return Err(Error::AlertReceived(fatal)),
            },
            _ => return Err(InvalidMessage::InvalidContentType.into()),
        };
        plain.truncate(data_bytes);
        self.empty_records = if data_bytes == 0 { self.empty_records + 1 } else { 0 };
        if self.empty_records > EMPTY_RECORDS_MAX {
            return Err(PeerMisbehaved::TooManyEmptyFragments.into());
        }
        Ok(more)
    }

    /// A client that has finished its handshake may send only KeyUpdate, which ends its record.
    fn receive_handshake(&mut self, fragment: &[u8]) -> Result<(), Error> {
        self.partial_message.extend_from_slice(fragment);
        match self.partial_message.strip_prefix(&KEY_UPDATE) {
            Some(&[requested @ (0 | 1)]) => self.owes_key_update |= requested == 1,
            _ if KEY_UPDATE.starts_with(&self.partial_message) => return Ok(()),
            _ => return Err(InvalidMessage::InvalidKeyUpdate.into()),
        }
        self.partial_message.clear();
        self.receiving.update();
        self.decrypter = self.receiving.decrypter();
        Ok(())
    }

    /// Gives `send` the records that carry `plain`. They must be sent in that order.
    pub fn encrypt(&mut self, plain: &[u8], mut send: impl FnMut(&[u8])) {
        for fragment in plain.chunks(FRAGMENT_BYTES_MAX) {
            if self.owes_key_update || self.sending.is_used_up() {
                send(&self.record(ContentType::Handshake, &[&KEY_UPDATE[..], &[0]].concat()));
                self.sending.update();
                (self.encrypter, self.owes_key_update) = (self.sending.encrypter(), false);
            }
            send(&self.record(ContentType::ApplicationData, fragment));
        }
    }

    /// The record that tells the peer that nothing follows.
    pub fn close_notify(&mut self) -> Vec<u8> {
        self.record(ContentType::Alert, &[WARNING, AlertDescription::CloseNotify.into()])
    }

    fn record(&mut self, typ: ContentType, content: &[u8]) -> Vec<u8> {
        let version = ProtocolVersion::TLSv1_2;
        let message = OutboundPlainMessage { typ, version, payload: content.into() };
        let encrypted = self.encrypter.encrypt(message, self.sending.next_sequence());
        encrypted.expect("a fragment is short enough for any cipher").encode()
    }
}
