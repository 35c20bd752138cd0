//! Lets an export's ordinary threads run client calls on its reactors.

use std::{cell::OnceCell, sync::Arc};

use cairn_client::{Client, Error, Volume};
use cairn_fabric::{Fabric, FabricNode};
use cairn_reactor::{Handle, remote::oneshot};

thread_local! {
    static FABRIC: OnceCell<Fabric> = const { OnceCell::new() };
}

/// A client and the threads that it does its I/O on, which must run until the process ends.
#[derive(Clone)]
pub struct ClientRuntime {
    pub(crate) client: Client,
    node: FabricNode,
    threads: Arc<[Handle]>,
}

impl ClientRuntime {
    /// Starts `client`'s heartbeat.
    pub fn new(client: Client, node: FabricNode, threads: &[Handle]) -> Self {
        let heartbeat_client = client.clone();
        drop(threads[0].spawn(move || heartbeat_client.heartbeat()));
        Self { client, node, threads: threads.into() }
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// Starts `work` on reactor `thread`, modulo the number of reactors.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        thread: usize,
        work: impl AsyncFnOnce(Fabric) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (index, node) = (thread % self.threads.len(), self.node.clone());
        self.threads[index].spawn(async move || {
            let make = || node.fabric(index.try_into().expect("few threads"));
            work(FABRIC.with(|fabric| fabric.get_or_init(make).clone())).await
        })
    }

    /// Blocks until the first reactor has done `work`.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Fabric) -> T + Send + 'static,
    ) -> T {
        self.spawn(0, work).wait().expect("the reactors run until the process ends")
    }

    pub(crate) fn open(&self, name: &str) -> Result<Volume, Error> {
        let (client, name) = (self.client.clone(), name.to_owned());
        self.run(async move |_| client.open(&name).await)
    }
}
