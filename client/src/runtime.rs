//! Runs a client on reactors, for threads that are not reactors.

use std::{
    cell::RefCell,
    future::pending,
    rc::{Rc, Weak},
    sync::Arc,
};

use cairn_fabric::{Fabric, FabricNode, follow_trust};
use cairn_reactor::{Handle, remote::oneshot};

use crate::{Client, Result, Volume};

thread_local! {
    /// A task owns the fabric, so that it is dropped with the reactor and not after it.
    static FABRIC: RefCell<Weak<Fabric>> = const { RefCell::new(Weak::new()) };
}

/// A client and the reactors that it does its I/O on, which serve no other client.
#[derive(Clone)]
pub struct ClientRuntime {
    pub client: Client,
    threads: Arc<[Handle]>,
}

impl ClientRuntime {
    /// Starts a fabric on each of `threads`, the client's heartbeat, and the updates of its revoked
    /// credentials. The client's masters must have been joined.
    pub fn start(client: Client, fabric: cairn_fabric::Config, threads: &[Handle]) -> Self {
        let (masters, guard) = (client.masters().clone(), fabric.guard.clone());
        let fabric = cairn_fabric::Config { cluster_level: masters.level().clone(), ..fabric };
        let node = FabricNode::new(masters.cluster(), threads, fabric);
        for (index, thread) in (0..).zip(threads) {
            let node = node.clone();
            drop(thread.spawn(async move || {
                let fabric = Rc::new(node.fabric(index));
                FABRIC.set(Rc::downgrade(&fabric));
                pending::<()>().await;
            }));
        }
        let heartbeat_client = client.clone();
        drop(threads[0].spawn(move || follow_trust(guard, masters)));
        drop(threads[0].spawn(move || heartbeat_client.heartbeat()));
        Self { client, threads: threads.into() }
    }

    /// Whether the calling thread is a reactor of any `ClientRuntime`.
    pub fn is_reactor_thread() -> bool {
        FABRIC.try_with(|fabric| fabric.borrow().strong_count() > 0).unwrap_or(false)
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// Starts `work` on reactor `thread`, modulo the number of reactors.
    pub fn spawn<T: Send + 'static>(
        &self,
        thread: usize,
        work: impl AsyncFnOnce(Fabric) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        self.threads[thread % self.threads.len()].spawn(async move || {
            let fabric = FABRIC.with_borrow(Weak::upgrade).expect("its task started earlier");
            work(Rc::unwrap_or_clone(fabric)).await
        })
    }

    /// Blocks until the first reactor has done `work`. It panics if that reactor has stopped.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Fabric) -> T + Send + 'static,
    ) -> T {
        self.spawn(0, work).wait().expect("the reactors outlive their client")
    }

    /// [`Client::open`], blocking.
    pub fn open(&self, name: &str) -> Result<Volume> {
        let (client, name) = (self.client.clone(), name.to_owned());
        self.run(async move |_| client.open(&name).await)
    }
}
