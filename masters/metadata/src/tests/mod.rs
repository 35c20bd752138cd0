//! Table tests of the pure decisions, and scenarios of a leader with fake nodes.

pub mod cluster;
mod copies;
mod decisions;
mod departing;
mod domains;
mod events;
pub mod fixture;
mod headroom;
mod holders;
mod modes;
mod owners;
mod pinned;
mod recovering;
mod removing;
mod repair;
mod restoring;
mod scale;
mod service;
mod stale;
mod steps;
mod upgrading;
mod volumes;
