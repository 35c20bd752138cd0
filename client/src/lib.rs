//! A volume as a Rust API: attaching, routing, splitting, ordering, checking and retrying.
//!
//! A [`Client`] opens a [`Volume`], which all threads share, and each thread does its I/O through a
//! [`Queue`]. I/O waits out every transient fault, and needs the masters only when a route fails.
//! Programs get all this through `cairn-sdk`, which also connects and starts the threads.
//!
//! The handles rest on three parts, each of which knows only those after it. A `SegmentClient`
//! calls the segments' owners from one thread, a `VolumeState` is what all threads know of a
//! volume, and a `MasterClient` calls the masters.
//!
//! It knows segments and their owners. It must not know chunks, disks or any front end's protocol.

mod capabilities;
mod change;
mod client;
mod error;
mod extents;
mod io_stats;
mod lane;
mod master_client;
mod metrics;
mod pieces;
mod queue;
mod read;
mod route;
mod router;
mod runtime;
mod saved;
mod segment_client;
mod single_flight;
mod snapshot;
mod throttle;
mod users;
mod volume;
mod volume_state;

pub use change::Change;
pub use client::Client;
pub use error::Error;
use error::Result;
pub use extents::{Content, Extent};
pub use master_client::{Config, Place};
pub use queue::Queue;
pub use runtime::ClientRuntime;
pub use saved::SavedVolume;
pub use volume::Volume;
