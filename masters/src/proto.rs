//! The code that `build.rs` generates: the masters' own messages and services, and their API.

include!(concat!(env!("OUT_DIR"), "/cairn.raft.v1.rs"));
include!(concat!(env!("OUT_DIR"), "/cairn.v1.rs"));
