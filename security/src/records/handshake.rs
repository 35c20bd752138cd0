//! A server's TLS handshake that captures the traffic secrets, for a [`RecordLayer`].

use std::{io, mem, sync::Arc};

use parking_lot::Mutex;
use rustls::{KeyLog, ServerConfig, ServerConnection};

use super::{RecordLayer, SavedRecordLayer};
use crate::{Guard, TlsService, TlsSession, session::no_certificate};

const LABELS: [&str; 2] = ["SERVER_TRAFFIC_SECRET_0", "CLIENT_TRAFFIC_SECRET_0"];

/// The server's end of an NBD connection's TLS handshake.
pub struct ServerHandshake {
    /// Feed the session one record at a time, and no record that follows the handshake.
    pub session: TlsSession,
    secrets: Arc<TrafficSecrets>,
}

/// In the order of [`LABELS`]. `rustls` otherwise exports only keys, from which the keys after a
/// KeyUpdate cannot be derived.
#[derive(Default, derive_more::Debug)]
#[debug("TrafficSecrets {{ .. }}")]
struct TrafficSecrets(Mutex<[Vec<u8>; 2]>);

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        if let Some(index) = LABELS.iter().position(|wanted| *wanted == label) {
            self.0.lock()[index] = secret.to_vec();
        }
    }
}

impl ServerHandshake {
    pub fn new(guard: &Guard) -> io::Result<Self> {
        let config = guard.server_config(TlsService::Nbd).ok_or_else(no_certificate)?;
        let (mut config, secrets) =
            (ServerConfig::clone(&config), Arc::<TrafficSecrets>::default());
        (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
        let connection = ServerConnection::new(config.into()).map_err(io::Error::other)?;
        Ok(Self { session: TlsSession::new(connection), secrets })
    }

    /// Call this once the handshake is over, and the session's output has been taken.
    pub fn finish(self) -> io::Result<RecordLayer> {
        let connection = *self.session.0;
        let certificate = connection.peer_certificates().and_then(<[_]>::first);
        let (Some(certificate), Some(suite)) = (certificate, connection.negotiated_cipher_suite())
        else {
            return Err(io::Error::other("the TLS handshake is not over"));
        };
        let peer_certificate = certificate.to_vec();
        let extracted = connection.dangerous_extract_secrets().map_err(io::Error::other)?;
        let [sending_secret, receiving_secret] = mem::take(&mut *self.secrets.0.lock());
        RecordLayer::restore(SavedRecordLayer {
            cipher_suite: u16::from(suite.suite()).into(),
            sending_secret,
            sending_sequence: extracted.tx.0,
            receiving_secret,
            receiving_sequence: extracted.rx.0,
            peer_certificate,
            ..SavedRecordLayer::default()
        })
    }
}
