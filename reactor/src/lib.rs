//! One thread's event loop: tasks, timers, sockets, disks and buffers, real or simulated.
//!
//! This crate owns the data path's only access to time, randomness, the network and disks. It must
//! not know what the bytes that it moves mean.
//!
//! Every call finds its reactor through the calling thread, and behaves alike on Linux
//! ([`block_on`], [`Runtime`], [`EmbeddedReactor`]) and in a simulation (`sim`, with the feature
//! `simulation`). A task runs until it waits, and never leaves its thread; [`Handle`] and
//! [`remote`] reach other threads.

mod buf;
pub mod disk;
mod driver;
mod error;
mod executor;
mod instant;
mod locality;
pub mod net;
mod os;
pub mod remote;
mod runtime;
#[cfg(feature = "simulation")]
pub mod sim;
pub mod sync;
mod time;

pub use buf::{
    ALIGNMENT_BYTES, Buf, BufList, BufMut, limit_pools, pin_buffers, pinned_bytes_in_use,
    provide_buffers,
};
pub use driver::Safeguard;
pub use error::StartError;
pub use executor::{
    FdWatch, Handle, JoinHandle, Poller, PollerGuard, Task, defer, random, register_poller,
    sabotaged, spawn, yield_now,
};
pub use instant::Instant;
pub use locality::{Locality, parse_cpu_list};
pub use os::{EmbeddedReactor, IoDriver, Spin};
pub use runtime::{NumaNode, Runtime, RuntimeConfig, block_on, try_block_on, try_block_on_with};
pub use time::{Elapsed, Sleep, Timeout, next_tick, now, sleep, sleep_until, timeout, timeout_at};
