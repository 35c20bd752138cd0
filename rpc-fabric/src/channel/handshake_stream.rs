//! The beginning of a TCP connection, which is under TLS until the greetings have been exchanged.

use std::io;

use cairn_protocol::Level;
use cairn_reactor::Buf;
use cairn_reactor::net::Reader;
use cairn_security::{
    CredentialId, Guard, Principal, Protection, SessionSecret, TlsService, TlsSession,
};

use super::ChannelError;
use super::handshake::{GreetingExtension, HandshakeError};
use super::protected::Keys;
use crate::{Config, tls};

/// A TCP connection during its handshake.
pub(crate) struct HandshakeStream {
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

impl HandshakeStream {
    pub(crate) async fn open(
        mut reader: Reader,
        guard: &Guard,
        is_caller: bool,
    ) -> Result<Self, ChannelError> {
        let mut session = None;
        if guard.needs_tls() {
            if !is_caller {
                // Allocate no TLS state until the peer has sent a whole record.
                tls::await_record(&mut reader).await.map_err(tls_error)?;
            }
            let begin = if is_caller { TlsSession::connect } else { TlsSession::accept };
            let session = session.insert(begin(guard, TlsService::Fabric)?);
            tls::shake_hands(session, &mut reader).await.map_err(tls_error)?;
        }
        Ok(Self { reader, session, is_caller, plain: Vec::new() })
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(session) = &mut self.session else {
            return self.reader.stream().send_all(Buf::copy_from(bytes).into()).await;
        };
        session.write(bytes)?;
        tls::flush(session, self.reader.stream()).await
    }

    /// The caller must bound `bytes`.
    pub(crate) async fn receive(&mut self, bytes: usize) -> Result<Vec<u8>, ChannelError> {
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
        guard: &Guard,
        theirs: &GreetingExtension,
    ) -> Result<Option<Principal>, HandshakeError> {
        if self.session.is_some() || guard.simulated_principal().is_none() {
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
    pub(crate) fn keys(
        &self,
        config: &Config,
        theirs: &GreetingExtension,
        version: Level,
    ) -> Option<Keys> {
        let asked =
            Protection::ALL.get(theirs.protection as usize).unwrap_or(&Protection::Encrypted);
        let protection = config.protection.max(*asked);
        let secret = match &self.session {
            _ if protection == Protection::Connection => return None,
            Some(session) => session.secret(),
            // A simulation has no TLS, and its secret need only be the same at both ends.
            None => config.guard.simulated_principal().map(|_| SessionSecret::new(&[0; 32]))?,
        };
        Some(Keys { secret, protection, is_caller: self.is_caller, version })
    }
}
