//! Uses a volume from Rust: attaches it, writes, takes a snapshot, overwrites, and reads both back.
//!
//! It overwrites the volume's first bytes, so give it one to play with:
//!
//!     cairn volume create scratch --size 1G
//!     cargo run --example client -- scratch HOST:PORT DIR/credentials/admin
//!
//! The address is any of `masters` in cairn.toml. Only the snapshot needs an admin's credential.

use anyhow::{Context, Result};
use cairn_client::{Client, Config, Queue};
use cairn_fabric::FabricNode;
use cairn_masters_client::GrpcTransport;
use cairn_protocol::control::Masters;
use cairn_reactor::{Buf, Handle, spawn, try_block_on};
use cairn_security::Guard;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, address, credential] =
        arguments.try_into().ok().context("usage: VOLUME MASTER CREDENTIAL")?;
    let guard = Guard::load(credential.as_ref())?;

    // Calls to the masters are gRPC, and run on tokio. All I/O runs on a reactor, here this thread.
    let control = tokio::runtime::Runtime::new()?;
    let masters =
        Masters::new(GrpcTransport::new(vec![address], guard.clone(), control.handle().clone()));
    try_block_on(async { play(&name, masters.join().await?, guard).await })?
}

async fn play(name: &str, masters: Masters, guard: Guard) -> Result<()> {
    let cluster_level = masters.level().clone();
    let settings = cairn_fabric::Config { guard, cluster_level, ..Default::default() };
    let node = FabricNode::new(masters.cluster(), &[Handle::current()], settings);
    let fabric = node.fabric(0);
    let holder = format!("example-{}", std::process::id());
    let client = Client::new(Config::new(&holder), masters);
    spawn(client.heartbeat());

    let volume = client.open(name).await?;
    volume.attach(&fabric).await?;
    // Each thread has a queue of its own. A write is durable once it returns.
    let queue = volume.queue(&fabric);
    queue.write(0, Buf::copy_from(b"first")).await?;
    client.create_snapshot(&fabric, name, &holder, None).await?;
    queue.write(0, Buf::copy_from(b"later")).await?;

    show(&queue).await?;
    show(&client.open(&format!("{name}@{holder}")).await?.queue(&fabric)).await?;
    Ok(volume.detach().await?)
}

async fn show(queue: &Queue) -> Result<()> {
    let bytes = queue.read(0, 5).await?.into_contiguous();
    println!("{} holds {:?}", queue.volume().name(), String::from_utf8_lossy(&bytes));
    Ok(())
}
