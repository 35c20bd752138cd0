//! The production NBD server in a gateway's process, and a client's connections to it.
//!
//! The client runs in the same simulated process, so that it dies and pauses with the gateway. A
//! client that outlives its gateway is the next holder of the same name.

use std::{cell::Cell, io, path::Path, rc::Rc};

use cairn_client::{Client, Error};
use cairn_fabric::FabricNode;
use cairn_frontends::nbd::{Config, Gateway};
use cairn_ops_cli::NbdClient;
use cairn_reactor::{Buf, net::Listener, sim::Process};
use cairn_security::Guard;

use crate::stats::Activity;

/// Starts the server on each of the process's threads. Must be called on thread 0.
pub async fn serve(process: &Process, client: Client, fabrics: FabricNode, socket: &Path) {
    let gateway = Gateway::new(client, Config::new(Guard::unchecked()));
    for (thread, _) in (0..).zip(process.handles()) {
        let (gateway, fabrics) = (gateway.clone(), fabrics.clone());
        process.spawn_on(thread.into(), async move { gateway.start(fabrics.fabric(thread)) }).await;
    }
    gateway.listen(Listener::bind_unix(socket).expect("each gateway has its own socket"));
}

/// One connection of a client. It must be used on the thread that opened it.
pub struct Connection {
    pub client: NbdClient,
    is_closed: Cell<bool>,
    /// A request has failed because the attachment has ended.
    is_refused: Cell<bool>,
}

impl Connection {
    /// Fails with the text of the gateway's refusal.
    pub async fn open(socket: &Path, export: &str) -> Result<Rc<Self>, String> {
        let client = NbdClient::open(socket, export).await.map_err(|error| error.to_string())?;
        Ok(Rc::new(Self { client, is_closed: Cell::new(false), is_refused: Cell::new(false) }))
    }

    pub fn is_attached(&self) -> bool {
        !self.is_closed.get() && !self.is_refused.get()
    }

    /// Closes the connection with requests in flight, as a client that quits or one that crashes.
    pub async fn close(&self, is_orderly: bool) {
        self.is_closed.set(true);
        if is_orderly {
            self.client.disconnect().await;
        }
        self.client.close();
    }

    /// Returns the data of a read, or the error that the reply's number stands for. A request that
    /// [`Self::close`] leaves unanswered fails as [`Error::NotAttached`], and may yet take effect.
    pub async fn call(
        &self,
        kind: Activity,
        (offset_bytes, length_bytes): (u64, u64),
        data: Buf,
    ) -> Result<Buf, Error> {
        let size_bytes = self.client.size_bytes;
        if offset_bytes + length_bytes > size_bytes {
            return Err(Error::OutOfRange { offset_bytes, length_bytes, size_bytes });
        }
        // The protocol's numbers for the commands, and below for EPERM, EIO and ENOSPC.
        let command = match kind {
            Activity::Write => 1,
            Activity::Trim => 4,
            Activity::Zero => 6,
            _ => 0,
        };
        let length = usize::try_from(length_bytes).expect("volumes are small");
        let reply = self.client.call(command, offset_bytes, length, data).await;
        reply.map_err(|error| match error.downcast_ref().and_then(io::Error::raw_os_error) {
            Some(1) => {
                self.is_refused.set(true);
                Error::Detached
            }
            Some(5) => Error::Lost,
            Some(28) => Error::NoSpace,
            None if self.is_closed.get() => Error::NotAttached,
            _ => Error::Invalid(error.to_string()),
        })
    }
}
