//! Checks that public formats and schemas are as releases had them. A private format is pinned in
//! its crate, in a file named `pinned.rs`.

#[path = "../../fixtures/pins.rs"]
mod pins;
mod schemas;
mod wire;
