//! The fabric, on the simulated reactor, on real loopback and shared memory, and on Soft-RoCE.

mod bad_peers;
mod calls;
mod channels;
mod failover;
mod faults;
mod limits;
mod media;
mod peer;
mod roce;
mod scaling;
