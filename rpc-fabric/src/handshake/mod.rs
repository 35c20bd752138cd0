//! The beginning of a TCP connection, which is under TLS until the greetings have been exchanged.

mod greeting;

use std::io;

use cairn_protocol::Level;
use cairn_reactor::Buf;
use cairn_reactor::net::Reader;
use cairn_security::{CredentialId, Principal, Protection, SessionSecret, TlsService, TlsSession};
pub(crate) use greeting::{Greeting, GreetingExtension};
use prost::Message;

use crate::channel::protected::Keys;
use crate::channel::{ChannelError, HandshakeError};
use crate::{Config, tls};

/// A TCP connection during its handshake.
pub(crate) struct HandshakeStream<'a> {
    config: &'a Config,
    pub(crate) reader: Reader,
    /// `None` only in simulations and tests.
    session: Option<TlsSession>,
    is_caller: bool,
    plain: Vec<u8>,
}

fn tls_error(error: io::Error) -> ChannelError {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            HandshakeError::Tls(cairn_security::explain_tls_error(&error)).into()
        }
        _ => error.into(),
    }
}

impl<'a> HandshakeStream<'a> {
    pub(crate) async fn open(
        mut reader: Reader,
        config: &'a Config,
        is_caller: bool,
    ) -> Result<Self, ChannelError> {
        let mut session = None;
        if config.guard.needs_tls() {
            if !is_caller {
                // Allocate no TLS state until the peer has sent a whole record.
                tls::await_record(&mut reader).await.map_err(tls_error)?;
            }
            let begin = if is_caller { TlsSession::connect } else { TlsSession::accept };
            let session = session.insert(begin(&config.guard, TlsService::Fabric)?);
            tls::shake_hands(session, &mut reader).await.map_err(tls_error)?;
        }
        Ok(Self { config, reader, session, is_caller, plain: Vec::new() })
    }

    /// Adds the protection, and a simulation's claims, to `extension`.
    pub(crate) async fn send_greeting(
        &mut self,
        greeting: Greeting,
        mut extension: GreetingExtension,
    ) -> io::Result<()> {
        extension.protection = self.config.protection as u32;
        if let Some(own) = self.config.guard.simulated_principal() {
            (extension.claims, extension.claimed_id) = (own.uris(), own.id.0.into());
            extension.claims_crc = extension.checksum_of_claims();
        }
        let bytes = &greeting.encode(&extension);
        let Some(session) = &mut self.session else {
            return self.reader.stream().send_all(Buf::copy_from(bytes).into()).await;
        };
        session.write(bytes)?;
        tls::flush(session, self.reader.stream()).await
    }

    /// An extension that cannot be decoded counts as empty.
    pub(crate) async fn receive_greeting(
        &mut self,
    ) -> Result<(Greeting, GreetingExtension), ChannelError> {
        let mut bytes = self.receive(greeting::MAGIC.len()).await?;
        if bytes != greeting::MAGIC {
            return Err(HandshakeError::NotCairn.into());
        }
        bytes.extend(self.receive(size_of::<Greeting>() - bytes.len()).await?);
        let greeting = Greeting::decode(&bytes)?;
        let extension = self.receive(greeting.extension_bytes as usize).await?;
        Ok((greeting, GreetingExtension::decode(&*extension).unwrap_or_default()))
    }

    /// The caller must bound `bytes`.
    async fn receive(&mut self, bytes: usize) -> Result<Vec<u8>, ChannelError> {
        let Some(session) = &mut self.session else {
            return Ok(self.reader.read_buf(bytes).await?.to_vec());
        };
        while self.plain.len() < bytes {
            if !tls::receive(session, &mut self.reader, &mut self.plain).await.map_err(tls_error)? {
                return Err(ChannelError::Closed);
            }
        }
        Ok(self.plain.drain(..bytes).collect())
    }

    /// The peer's identity, or `None` if this process does not authenticate its peers.
    pub(crate) fn peer(
        &self,
        theirs: &GreetingExtension,
    ) -> Result<Option<Principal>, HandshakeError> {
        if self.session.is_some() || self.config.guard.simulated_principal().is_none() {
            return Ok(self.session.as_ref().map(TlsSession::peer));
        }
        if theirs.claims_crc != theirs.checksum_of_claims() {
            return Err(HandshakeError::NotCairn);
        }
        let id = CredentialId::from_bytes(&theirs.claimed_id).unwrap_or_default();
        let claimed = Principal::from_uris(theirs.claims.iter().map(String::as_str), 0, id);
        claimed.map(Some).map_err(|fault| HandshakeError::Tls(format!("the peer {fault}")))
    }

    /// The keys for the stronger of the two ends' protections, or `None` if that needs no keys.
    pub(crate) fn keys(&self, theirs: &GreetingExtension, version: Level) -> Option<Keys> {
        let asked =
            Protection::ALL.get(theirs.protection as usize).unwrap_or(&Protection::Encrypted);
        let protection = self.config.protection.max(*asked);
        let secret = match &self.session {
            _ if protection == Protection::Connection => return None,
            Some(session) => session.secret(),
            // A simulation has no TLS, and its secret need only be the same at both ends.
            None => {
                self.config.guard.simulated_principal().map(|_| SessionSecret::new(&[0; 32]))?
            }
        };
        Some(Keys { secret, protection, is_caller: self.is_caller, version })
    }
}
