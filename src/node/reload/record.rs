//! The hand-over record: what a daemon tells the program that replaces it. See `docs/guide/nbd.md`.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Seek, Write},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::ffi::OsStringExt,
    },
};

use anyhow::{Context, Result, ensure};
use cairn_frontends::nbd::{SavedGateway, SuspendedGateway};
use prost::Message;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    config::Daemon,
    node::sockets::{GatewaySockets, Listeners, SocketFile},
};

/// Holds the number of the descriptor that has the record.
pub const RECORD_VARIABLE: &str = "CAIRN_RELOAD_FD";
const MAGIC: [u8; 8] = *b"CAIRNHND";
/// Raise it only for a change that an older program must not ignore.
const VERSION: u32 = 1;

/// The body of the hand-over record. Other releases read it, so a field keeps its tag and meaning.
#[derive(Message)]
pub struct Record {
    /// The release of the program that wrote the record.
    #[prost(string, tag = "1")]
    pub release: String,
    #[prost(string, tag = "2")]
    pub node: String,
    /// The TCP ports and the socket's path that the daemon was listening on.
    #[prost(uint32, repeated, tag = "3")]
    pub ports: Vec<u32>,
    #[prost(bytes = "vec", tag = "4")]
    pub socket_path: Vec<u8>,
    /// The counters of reloads go on from these.
    #[prost(uint64, tag = "5")]
    pub reloads: u64,
    #[prost(uint64, tag = "6")]
    pub failures: u64,
    /// The descriptors of the gateway's listeners.
    #[prost(int32, optional, tag = "7")]
    unix_listener: Option<RawFd>,
    #[prost(int32, optional, tag = "8")]
    tcp_listener: Option<RawFd>,
    #[prost(string, tag = "9")]
    tcp_address: String,
    #[prost(message, required, tag = "10")]
    gateway: SavedGateway,
    /// The descriptor of each of the gateway's connections.
    #[prost(int32, repeated, tag = "11")]
    connections: Vec<RawFd>,
}

impl Record {
    /// A record without sockets.
    pub fn new(daemon: &Daemon) -> Self {
        let socket = daemon.gateway.as_ref().and_then(|gateway| gateway.socket.clone());
        Self {
            release: cairn_protocol::VERSION.to_owned(),
            node: daemon.name.clone(),
            ports: daemon.listeners().iter().map(|(_, address)| address.port().into()).collect(),
            socket_path: socket.unwrap_or_default().into_os_string().into_vec(),
            ..Self::default()
        }
    }

    /// Returns the descriptors and the socket file that the record now names. Keep them until the
    /// next program starts.
    pub fn add_sockets(&mut self, sockets: GatewaySockets) -> (Vec<OwnedFd>, Option<SocketFile>) {
        let SuspendedGateway { state, sockets: mut descriptors } = sockets.connections;
        self.gateway = state;
        self.connections = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let (address, tcp) = sockets.listeners.tcp.unzip();
        let (file, unix) = sockets.listeners.unix.unzip();
        self.tcp_address = address.map(|address| address.to_string()).unwrap_or_default();
        self.tcp_listener = tcp.as_ref().map(AsRawFd::as_raw_fd);
        self.unix_listener = unix.as_ref().map(AsRawFd::as_raw_fd);
        descriptors.extend(tcp.into_iter().chain(unix));
        (descriptors, file)
    }

    pub fn into_sockets(
        self,
        adopt: impl Fn(RawFd) -> io::Result<OwnedFd>,
    ) -> Result<GatewaySockets> {
        let mut listeners = Listeners::default();
        if let Some(number) = self.tcp_listener {
            listeners.tcp = Some((self.tcp_address.parse()?, adopt(number)?));
        }
        if let Some(number) = self.unix_listener {
            let socket = adopt(number)?;
            listeners.unix =
                Some((SocketFile(OsString::from_vec(self.socket_path).into()), socket));
        }
        let sockets = self.connections.into_iter().map(adopt).collect::<Result<_, _>>()?;
        Ok(GatewaySockets {
            listeners,
            connections: SuspendedGateway { state: self.gateway, sockets },
        })
    }

    /// Writes the record to a memfd and never to a file, since it holds TLS keys.
    pub fn write(&self) -> io::Result<File> {
        let mut file = File::from(memfd_create("cairn-reload", MemfdFlags::CLOEXEC)?);
        file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        file.write_all(&self.encode_to_vec())?;
        file.rewind().map(|()| file)
    }

    pub fn read(mut file: File) -> Result<Self> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).context("cannot read the hand-over record")?;
        let rest = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk);
        let (version, body) = rest.context("this is not a hand-over record")?;
        let version = u32::from_le_bytes(*version);
        ensure!(
            version == VERSION,
            "the hand-over record has version {version}, and release {} reads only version \
             {VERSION}; restart the daemon instead",
            cairn_protocol::VERSION
        );
        Self::decode(body).context("the hand-over record is damaged")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Record> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        Record::read(file)
    }

    /// Every field of every message is set, so a changed tag or type changes what is written back.
    #[test]
    fn the_bytes_of_version_1_are_read_and_written_unchanged() {
        let pinned = include_str!("record-v1.hex").split_whitespace().collect::<String>();
        let byte = |at| u8::from_str_radix(&pinned[at..at + 2], 16).unwrap();
        let pinned: Vec<_> = (0..pinned.len()).step_by(2).map(byte).collect();
        let (record, mut written) = (read(&pinned).unwrap(), Vec::new());
        assert_eq!((&*record.node, &record.connections[..]), ("gateway-1", &[7, 8][..]));
        record.write().unwrap().read_to_end(&mut written).unwrap();
        assert_eq!(written, pinned);
    }

    #[test]
    fn other_bytes_are_refused_by_name() {
        for (bytes, fault) in [
            (&b"CAIRNHND\x02\0\0\0"[..], "has version 2"),
            (b"CAIRNHND\x01\0\0\0\x0a\x05", "is damaged"),
            (b"CAIRNHND\x01", "is not a hand-over record"),
        ] {
            assert!(read(bytes).is_err_and(|error| error.to_string().contains(fault)), "{fault}");
        }
    }
}
