//! A volume as a Rust API: attaching, routing, splitting, ordering, checking and retrying.
//!
//! A [`Client`] opens a [`Volume`], which all threads share, and each thread does its I/O through a
//! [`Queue`]. I/O waits out every transient fault, and needs the masters only when a route fails.
//! Programs get all this through `cairn-sdk`, which also connects and starts the threads.
//!
//! It knows segments and their owners. It must not know chunks, disks or any front end's protocol.

mod attachment;
mod capabilities;
mod change;
mod client;
mod error;
mod extents;
mod handover;
mod io_stats;
mod lane;
mod metrics;
mod queue;
mod read;
mod resume;
mod retry;
mod route;
mod router;
mod runtime;
mod snapshot;
mod throttle;
mod users;
mod volume;

pub use change::Change;
pub use client::{Client, Config, Place};
pub use error::Error;
pub use extents::{Content, Extent};
pub use queue::Queue;
pub use resume::SavedVolume;
pub use runtime::ClientRuntime;
pub use volume::Volume;
