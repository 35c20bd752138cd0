//! Cairn for Rust programs: [`connect`] to a cluster, open a [`Volume`], and read and write it.
//!
//! ```no_run
//! let cluster = cairn_sdk::connect("cairn.toml").wait()?;
//! let volume = cluster.open("vm").wait()?;
//! volume.attach().wait()?;
//! volume.write(0, b"hello").wait()?;
//! # Ok::<(), cairn_sdk::Error>(())
//! ```
//!
//! Every call returns a [`Pending`], which a thread can wait for and any executor can await. The
//! work runs on threads that the library starts, so the caller needs no particular runtime.
//!
//! This crate owns those threads, and the steps from a configuration to a running client. It must
//! not depend on a server's crate. `docs/guide/rust.md` is its manual.

mod cluster;
mod connection;
mod error;
mod handles;
mod pending;
mod reactors;
mod volume;

pub use cairn_admin as admin;
pub use cairn_client as client;
pub use cairn_config::{ClientConfig, Error as ConfigError};
pub use cairn_fabric as fabric;
pub use cairn_protocol as protocol;
pub use cairn_reactor as reactor;
pub use cairn_security::{Error as CredentialError, Protection};
pub use cluster::{Cluster, Options, connect, connect_with};
pub use connection::Connection;
pub use error::Error;
pub use pending::Pending;
pub use volume::Volume;
