//! The list of a node's inbound links, for `cairn link list`.

use std::fmt;
use std::sync::{Arc, Mutex};

use slab::Slab;

use crate::sync::lock;

/// What carries a link's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Queues within a process.
    Memory,
    Tcp,
    SharedMemory,
    Rdma,
}

impl Transport {
    pub(crate) const ALL: [Self; 4] = [Self::Memory, Self::Tcp, Self::SharedMemory, Self::Rdma];

    /// The name that metrics and reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Tcp => "tcp",
            Self::SharedMemory => "shm",
            Self::Rdma => "rdma",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// An inbound link. Its strings come from another node, and must not be trusted.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct LinkReport {
    #[prost(string, tag = "1")]
    pub from: String,
    #[prost(uint32, tag = "2")]
    pub from_thread: u32,
    /// The thread that holds the connection.
    #[prost(uint32, tag = "3")]
    pub to_thread: u32,
    /// A [`Transport::name`].
    #[prost(string, tag = "4")]
    pub transport: String,
    /// Why the link is on TCP.
    #[prost(string, tag = "5")]
    pub reason: String,
    /// For a link on RDMA, the addresses of its two ports.
    #[prost(string, tag = "40")]
    pub path: String,
    /// The highest level that both ends support. Release 0.1.0 leaves it 0.
    #[prost(uint32, tag = "80")]
    pub version: u32,
}

/// The body of the reply to `LIST_LINKS_OP`.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct LinkList {
    #[prost(message, repeated, tag = "1")]
    pub(crate) links: Vec<LinkReport>,
}

/// A node's accepted connections.
#[derive(Default)]
pub(crate) struct LinkRegistry(Arc<Mutex<Slab<LinkReport>>>);

/// Keeps a connection in the registry until it is dropped.
pub(crate) struct Entry(Arc<Mutex<Slab<LinkReport>>>, usize);

impl LinkRegistry {
    pub(crate) fn insert(&self, link: LinkReport) -> Entry {
        Entry(self.0.clone(), lock(&self.0).insert(link))
    }

    /// Leaves out command-line clients, which have no name, and links beyond `bytes_max`.
    pub(crate) fn list(&self, bytes_max: usize) -> LinkList {
        let (links, mut bytes) = (lock(&self.0), 0);
        let named = links.iter().map(|(_, link)| link).filter(|link| !link.from.is_empty());
        let fitting = named.take_while(|link| {
            bytes += prost::Message::encoded_len(*link) + 4;
            bytes <= bytes_max
        });
        LinkList { links: fitting.cloned().collect() }
    }
}

impl Entry {
    pub(crate) fn update(&self, transport: Transport, detail: &str) {
        let link = &mut lock(&self.0)[self.1];
        link.transport = transport.to_string();
        (link.reason, link.path) = match transport {
            Transport::Tcp => (detail.to_owned(), String::new()),
            _ => (String::new(), detail.to_owned()),
        };
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.0).remove(self.1);
    }
}
