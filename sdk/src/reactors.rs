//! The lifetime of a cluster's reactor threads.

use std::{thread, time::Duration};

use cairn_client::ClientRuntime;
use cairn_reactor::{Runtime, remote, timeout};

/// How long stopping waits for volumes to finish their I/O and detach.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Delays the stop of the reactors while it exists.
pub type StopDelay = remote::Sender<()>;

/// Reactor threads that stop when this is dropped, once no [`StopDelay`] is left.
pub struct Reactors(Option<(Runtime, StopDelay, remote::Receiver<()>)>);

impl Reactors {
    pub fn new(runtime: Runtime) -> Self {
        let (delay, delays) = remote::channel(1);
        Self(Some((runtime, delay, delays)))
    }

    pub fn delay_stop(&self) -> StopDelay {
        self.0.as_ref().expect("only the drop takes it").1.clone()
    }
}

impl Drop for Reactors {
    fn drop(&mut self) {
        let (runtime, delay, mut delays) = self.0.take().expect("only the drop takes it");
        drop(delay);
        let stop = move || {
            let wait = async move || timeout(STOP_TIMEOUT, delays.recv()).await.is_ok();
            if runtime.handles()[0].spawn(wait).wait() != Ok(true) {
                tracing::warn!("stopping with work under way; a volume may stay attached");
            }
            drop(runtime);
        };
        // A program that exits right after its last drop must not leave a volume attached, so this
        // blocks. But a reactor cannot wait for itself.
        match ClientRuntime::is_reactor_thread() {
            true => drop(thread::spawn(stop)),
            false => stop(),
        }
    }
}
