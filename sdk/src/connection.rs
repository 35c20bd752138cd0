//! From a configuration to the masters and the fabric's settings, for programs and daemons alike.

use std::{sync::Arc, thread};

use cairn_admin::Admin;
use cairn_config::ClientConfig;
use cairn_masters_client::GrpcTransport;
use cairn_protocol::{
    control::{Masters, PendingReply, Transport},
    pb,
};
use cairn_reactor::remote::oneshot;
use cairn_security::Guard;
use tokio::runtime::{Builder, Handle};

use crate::Error;

/// What a process needs in order to call a cluster. Opening one loads the credential, but sends
/// nothing and starts no reactor.
#[derive(Clone)]
pub struct Connection {
    /// Its calls may be polled on any executor, but are not `Send`.
    pub masters: Masters,
    /// A client's settings for links to BlockServers, with the credential.
    pub fabric: cairn_fabric::Config,
}

impl Connection {
    /// Starts a thread for the calls to the masters, which ends with the last clone of `masters`.
    pub fn open(config: &ClientConfig) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::Thread)?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let serve = move || {
            runtime.block_on(stopped).ok();
            // A name lookup that hangs must not keep the thread.
            runtime.shutdown_background();
        };
        thread::Builder::new().name("control".into()).spawn(serve).map_err(Error::Thread)?;
        let Self { masters, fabric } = Self::open_on(config, &handle)?;
        let masters = masters.wrap_transport(|inner| ThreadedTransport { inner, _stop: stop });
        Ok(Self { masters, fabric })
    }

    /// Runs the calls to the masters on the caller's tokio runtime, and starts no thread.
    pub fn open_on(config: &ClientConfig, runtime: &Handle) -> Result<Self, Error> {
        let credential = config.credential.as_ref().ok_or(Error::NoCredential)?;
        let guard = Guard::load(credential).map_err(Error::Credential)?;
        let transport = GrpcTransport::new(config.masters.clone(), guard.clone(), runtime.clone());
        let ClientConfig { protection, shared_memory, .. } = *config;
        let fabric =
            cairn_fabric::Config { protection, shared_memory, ..cairn_fabric::Config::new(guard) };
        Ok(Self { masters: Masters::new(transport), fabric })
    }
}

impl From<Connection> for Admin {
    fn from(Connection { masters, fabric }: Connection) -> Self {
        Self::new(masters, fabric)
    }
}

/// A transport whose thread ends when it is dropped.
struct ThreadedTransport {
    inner: Arc<dyn Transport>,
    _stop: oneshot::Sender<()>,
}

impl Transport for ThreadedTransport {
    fn send(&self, request: pb::Request) -> PendingReply {
        self.inner.send(request)
    }
}
