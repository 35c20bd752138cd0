//! Uses a volume from Rust: attaches it, writes, takes a snapshot, overwrites, and reads both back.
//!
//! It overwrites the volume's first bytes, so give it one to play with:
//!
//!     cairn volume create scratch --size 1G
//!     cargo run --example client -- ~/.local/share/cairn/dev/cairn.toml scratch

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [config, name] = arguments.try_into().ok().context("usage: CONFIG VOLUME")?;

    // In async code, write `.await` for each `.wait()`.
    let cluster = cairn_sdk::connect(config).wait()?;
    let volume = cluster.open(&name).wait()?;
    volume.attach().wait()?;
    volume.write(0, b"first").wait()?;

    // Only the snapshot needs an admin's credential.
    let snapshot = format!("example-{}", std::process::id());
    cluster.create_snapshot(&name, &snapshot).wait()?;
    volume.write(0, b"later").wait()?;

    for disk in [&volume, &cluster.open(&format!("{name}@{snapshot}")).wait()?] {
        let bytes = disk.read(0, 5).wait()?;
        println!("{} holds {:?}", disk.name(), String::from_utf8_lossy(&bytes));
    }
    Ok(volume.detach().wait()?)
}
