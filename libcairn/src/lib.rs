//! Cairn for C programs. `include/cairn.h` is the interface, and `docs/guide/c.md` its manual.
//!
//! This crate owns the C interface: its pointers, error numbers and log. A connection is one of
//! `cairn-sdk`, whose threads send the heartbeats and open the volumes. A queue is a reactor that
//! runs on the program's thread, with links of its own. It must not know how a request is served.
//!
//! A panic cannot cross the interface. It aborts the program, as it does a daemon.

mod buffers;
mod cluster;
mod error;
mod exports;
mod log;
mod queue;
mod signals;
mod volume;
