//! One end of a TLS connection, for a caller that moves the bytes itself.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr},
};

use rustls::{ClientConnection, Connection, ServerConnection, pki_types::ServerName};

use crate::{Guard, Principal, SessionSecret, TlsService};

/// The largest TLS record, including its header.
pub const RECORD_BYTES_MAX: usize = 5 + (16 << 10) + 256;
const EXPORTER_LABEL: &[u8] = b"EXPERIMENTAL cairn fabric frames";

/// A TLS connection that does no I/O: the caller feeds it records, and sends its output.
pub struct TlsSession(pub(crate) Box<Connection>);

pub(crate) fn no_certificate() -> io::Error {
    io::Error::other("this process has no credential")
}

impl TlsSession {
    /// A placeholder for the server name, which `rustls` requires and Cairn's verifier ignores.
    pub fn any_server() -> ServerName<'static> {
        IpAddr::from(Ipv4Addr::UNSPECIFIED).into()
    }

    pub fn connect(guard: &Guard, service: TlsService) -> io::Result<Self> {
        let config = guard.client_config(service).ok_or_else(no_certificate)?;
        Ok(Self::new(ClientConnection::new(config, Self::any_server()).map_err(io::Error::other)?))
    }

    pub fn accept(guard: &Guard, service: TlsService) -> io::Result<Self> {
        let config = guard.server_config(service).ok_or_else(no_certificate)?;
        Ok(Self::new(ServerConnection::new(config).map_err(io::Error::other)?))
    }

    pub(crate) fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = Box::new(connection.into());
        // The caller bounds what it writes before it takes the output.
        connection.set_buffer_limit(None);
        Self(connection)
    }

    /// Whether this is the end that accepted the connection.
    pub fn is_server(&self) -> bool {
        matches!(*self.0, Connection::Server(_))
    }

    pub fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Processes one record, and appends its plaintext to `plain`. Returns whether more may follow.
    pub fn receive_record(&mut self, mut record: &[u8], plain: &mut Vec<u8>) -> io::Result<bool> {
        while !record.is_empty() {
            if self.0.read_tls(&mut record)? == 0 {
                return Ok(false);
            }
            let state = self.0.process_new_packets();
            let state = state.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
            let at = plain.len();
            plain.resize(at + state.plaintext_bytes_to_read(), 0);
            self.0.reader().read_exact(&mut plain[at..])?;
            if state.peer_has_closed() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn write(&mut self, plain: &[u8]) -> io::Result<()> {
        self.0.writer().write_all(plain)
    }

    /// Takes the bytes that the caller must send to the peer.
    pub fn take_output(&mut self) -> Vec<u8> {
        let mut output = Vec::new();
        while self.0.wants_write() {
            self.0.write_tls(&mut output).expect("a vector grows");
        }
        output
    }

    /// The peer's principal. Like [`Self::secret`], panics until the handshake is over.
    pub fn peer(&self) -> Principal {
        Guard::peer_of(&self.0)
    }

    pub fn secret(&self) -> SessionSecret {
        let exported = self.0.export_keying_material([0; 32], EXPORTER_LABEL, None);
        SessionSecret::new(&exported.expect("a finished handshake"))
    }
}
