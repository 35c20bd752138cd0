//! Whole clusters of the real binary, driven as a user would: by its commands, fio, QEMU, libnbd
//! and a small NBD client.
//!
//! Each test has a cluster of its own. Tests wait for outcomes, and leave speed to `bench/`.

mod harness;

mod attachment;
mod backup;
mod bad_input;
mod c_library;
mod clients;
mod coding;
mod crashes;
mod damage;
mod deployment;
mod disks;
mod failover;
mod guests;
mod levels;
mod library;
mod lost_masters;
mod master_faults;
mod membership;
mod messages;
mod offline;
mod operating;
mod partitions;
mod pinned;
mod rdma;
mod recovery;
mod released;
mod reload;
mod restoring;
mod scale;
mod security;
mod service;
mod snapshots;
mod space;
mod stuck_processes;
mod tenants;
mod threads;
mod upgrading;
mod vhost;
