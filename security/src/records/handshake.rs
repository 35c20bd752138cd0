//! A handshake that keeps its traffic secrets.

use std::{
    fmt, io, mem,
    sync::{Arc, Mutex},
};

use rustls::{KeyLog, ServerConfig, ServerConnection};

use super::{RecordLayer, SavedRecordLayer};
use crate::{Guard, Service, Session, lock, session::no_certificate};

const LABELS: [&str; 2] = ["SERVER_TRAFFIC_SECRET_0", "CLIENT_TRAFFIC_SECRET_0"];

/// The start of an NBD connection over TLS.
pub struct ServerHandshake {
    /// It must be given one record at a time, and none that follows the handshake.
    pub session: Session,
    secrets: Arc<TrafficSecrets>,
}

/// By [`LABELS`]. The keys that `rustls` exports otherwise do not lead to the next ones.
#[derive(Default)]
struct TrafficSecrets(Mutex<[Vec<u8>; 2]>);

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        if let Some(index) = LABELS.iter().position(|wanted| *wanted == label) {
            lock(&self.0)[index] = secret.to_vec();
        }
    }
}

impl fmt::Debug for TrafficSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrafficSecrets").finish_non_exhaustive()
    }
}

impl ServerHandshake {
    pub fn new(guard: &Guard) -> io::Result<Self> {
        let config = guard.server_config(Service::Nbd).ok_or_else(no_certificate)?;
        let (mut config, secrets) =
            (ServerConfig::clone(&config), Arc::<TrafficSecrets>::default());
        (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
        let connection = ServerConnection::new(config.into()).map_err(io::Error::other)?;
        Ok(Self { session: Session::new(connection), secrets })
    }

    /// Call it once the handshake is over, and the session's output has been taken.
    pub fn finish(self) -> io::Result<RecordLayer> {
        let connection = *self.session.0;
        let certificate = connection.peer_certificates().and_then(<[_]>::first);
        let (Some(certificate), Some(suite)) = (certificate, connection.negotiated_cipher_suite())
        else {
            return Err(io::Error::other("the TLS handshake is not over"));
        };
        let peer_certificate = certificate.to_vec();
        let extracted = connection.dangerous_extract_secrets().map_err(io::Error::other)?;
        let [sending_secret, receiving_secret] = mem::take(&mut *lock(&self.secrets.0));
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
