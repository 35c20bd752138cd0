//! A volume for threads that are not reactors: it passes each call to one reactor's queue.

use std::{sync::Arc, time::Duration};

use cairn_admin::CancellationToken;
use cairn_client::{self as client, Extent, Queue};
use cairn_reactor::{Buf, remote, sleep, spawn};

use crate::{Error, Pending, handles::Handles, reactors::Reactors};

const DETACH_RETRY: Duration = Duration::from_millis(200);

/// Starts one call on the volume's reactor.
type Job = Box<dyn FnOnce(Queue) + Send>;

/// An open volume or snapshot, for any thread. Offsets and lengths need no alignment.
///
/// Clones share one [`Queue`], so overlapping changes take effect in the order of the calls. I/O
/// waits out every transient fault. The caller bounds how many calls are in flight. Once the last
/// clone is dropped and its calls have ended, the volume is detached.
#[derive(Clone)]
pub struct Volume {
    shared: client::Volume,
    handles: Arc<Handles>,
    _clones: Arc<()>,
    // Dropped before `reactors`, whose drop waits for this channel to close.
    jobs: remote::Sender<Job>,
    reactors: Arc<Reactors>,
}

impl Volume {
    /// Serves the volume's calls on the calling reactor.
    pub(crate) fn start(queue: Queue, handles: Arc<Handles>, reactors: Arc<Reactors>) -> Self {
        let (jobs, mut submitted) = remote::channel::<Job>(usize::MAX);
        let (shared, delay) = (queue.volume().clone(), reactors.delay_stop());
        let closed = CancellationToken::new();
        let clones = handles.add(shared.id(), closed.clone());
        let while_open = (closed.drop_guard(), delay);
        spawn(async move {
            while let Some(job) = submitted.recv().await {
                job(queue.clone());
            }
            while let Err(error) = drain_and_detach(&queue).await {
                tracing::warn!(volume = queue.volume().name(), %error, "cannot detach");
                if !matches!(error, client::Error::MastersUnreachable(_)) {
                    break;
                }
                sleep(DETACH_RETRY).await;
            }
            drop(while_open);
        });
        Self { shared, handles, _clones: clones, jobs, reactors }
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        self.shared.name()
    }

    /// The size, as last heard from the masters.
    pub fn size_bytes(&self) -> u64 {
        self.shared.size_bytes()
    }

    /// The state that all its queues share, from which another reactor can make a queue of its own.
    pub fn shared(&self) -> &client::Volume {
        &self.shared
    }

    /// Takes the volume's one read-write attachment, which changes need. It first waits for the
    /// connection's dropped handles of this volume, whose changes it would otherwise cut off.
    pub fn attach(&self) -> Pending<()> {
        let dropped = self.handles.dropped(self.shared.id());
        self.spawn(async move |queue| {
            for closed in dropped {
                closed.cancelled().await;
            }
            queue.volume().attach(queue.fabric()).await
        })
    }

    /// Waits for the changes in flight, and releases the attachment. Unlike a drop, it reports a
    /// failure. Call it again if the masters were unreachable.
    pub fn detach(&self) -> Pending<()> {
        self.spawn(async |queue| drain_and_detach(&queue).await)
    }

    /// Reads a range. The holder sees every change that had finished before the call.
    pub fn read(&self, offset_bytes: u64, length_bytes: u64) -> Pending<Vec<u8>> {
        self.spawn(async move |queue| {
            // Copied here, so that the buffers return to the pool of the thread that uses them.
            let parts = queue.read(offset_bytes, length_bytes).await?;
            let mut data = Vec::with_capacity(parts.len());
            parts.iter().for_each(|part| data.extend_from_slice(part));
            Ok(data)
        })
    }

    /// Writes `data`, durably. After an error, any part of it may have taken effect.
    pub fn write(&self, offset_bytes: u64, data: impl Into<Vec<u8>>) -> Pending<()> {
        let data = data.into();
        self.spawn(async move |queue| {
            let written = queue.write(offset_bytes, Buf::copy_from(&data));
            drop(data);
            written.await
        })
    }

    /// Makes a range read as zeros, and frees its whole blocks.
    pub fn zero(&self, offset_bytes: u64, length_bytes: u64) -> Pending<()> {
        self.spawn(async move |queue| queue.zero(offset_bytes, length_bytes).await)
    }

    /// Like [`Volume::zero`], but on a full cluster it leaves partial blocks alone and succeeds.
    pub fn trim(&self, offset_bytes: u64, length_bytes: u64) -> Pending<()> {
        self.spawn(async move |queue| queue.trim(offset_bytes, length_bytes).await)
    }

    /// Tells data from holes; see [`Queue::extents`].
    pub fn extents(&self, offset_bytes: u64, length_bytes: u64) -> Pending<Vec<Extent>> {
        self.spawn(async move |queue| queue.extents(offset_bytes, length_bytes).await)
    }

    /// Runs `work` on the volume's reactor, with its queue. I/O there needs no copy and no other
    /// thread. The future need not be `Send`, and must not block.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Queue) -> Result<T, client::Error> + Send + 'static,
    ) -> Pending<T> {
        // The call's own sender keeps the channel open, and so the volume attached, until it ends.
        let ((sender, result), jobs) = (remote::oneshot(), self.jobs.clone());
        let job = move |queue| {
            spawn(async move {
                drop(sender.send(work(queue).await.map_err(Error::from)));
                drop(jobs);
            });
        };
        // If the reactor has stopped, this drops the job, and `result` says so.
        self.jobs.try_send(Box::new(job)).ok();
        Pending { result, _reactors: Some(self.reactors.clone()) }
    }
}

async fn drain_and_detach(queue: &Queue) -> Result<(), client::Error> {
    queue.drain().await;
    queue.volume().detach().await
}
