//! The public layouts and the schemas, as releases had them. A private layout is pinned in its
//! crate, in a file named `pinned.rs`.

#[path = "../../fixtures/pins.rs"]
mod pins;
mod schemas;
mod wire;
