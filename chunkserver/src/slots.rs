//! Disk slots: one for each configured path, with a task that mounts and serves its disk.

use std::convert::Infallible;
use std::future::pending;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cairn_fabric::Fabric;
use cairn_protocol::pb;
use cairn_reactor::disk::OpenError;
use cairn_reactor::remote::{self, oneshot};
use cairn_reactor::sleep;
use cairn_ussfs::{MountError, Options, Ussfs};
use futures_util::future::select;

use crate::admission::{self, DiskInbox, ServingDisks, UnmountReason};
use crate::server::Node;
use crate::{Config, Error, archive, foreign};

/// How often a path that cannot be opened is tried again.
const OPEN_RETRY: Duration = Duration::from_secs(1);

/// Tells a slot from an earlier one at the same path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId(u64);

/// One configured path. Dropping the slot unmounts its disk.
struct DiskSlot {
    id: SlotId,
    path: PathBuf,
    thread: usize,
    /// Why its disk is not mounted, once that has been tried.
    problem: Option<pb::UnmountedDisk>,
    _stop: oneshot::Sender<Infallible>,
}

/// The result of a slot's first mount.
pub(crate) type MountResult = oneshot::Receiver<Result<(), Error>>;

/// Asks a worker to run a new slot.
pub(crate) struct MountJob {
    id: SlotId,
    stop: oneshot::Receiver<Infallible>,
    outcome: oneshot::Sender<Result<(), Error>>,
}

#[derive(Default)]
struct SlotTable {
    slots: Vec<DiskSlot>,
    last_id: u64,
    skipped: Vec<pb::UnmountedDisk>,
}

/// A node's slots, and the channels that hand new ones to the workers.
pub(crate) struct DiskSlots {
    table: Mutex<SlotTable>,
    threads: Vec<remote::Sender<MountJob>>,
    /// Each worker's receiver, until the worker takes it.
    jobs: Mutex<Vec<Option<remote::Receiver<MountJob>>>>,
}

/// A copy of a slot's public fields.
pub(crate) struct SlotInfo {
    pub id: SlotId,
    pub path: PathBuf,
    pub thread: usize,
    pub has_problem: bool,
}

impl DiskSlots {
    pub fn new(threads: usize) -> Self {
        let channels = (0..threads).map(|_| remote::channel(Config::DISKS_MAX));
        let (threads, jobs) = channels.map(|(sender, jobs)| (sender, Some(jobs))).unzip();
        Self { table: Mutex::default(), threads, jobs: Mutex::new(jobs) }
    }

    fn lock(&self) -> MutexGuard<'_, SlotTable> {
        self.table.lock().expect("a panic stops the process")
    }

    pub fn take_jobs(&self, thread: usize) -> remote::Receiver<MountJob> {
        let jobs = &mut self.jobs.lock().expect("a panic stops the process")[thread];
        jobs.take().expect("a thread starts once")
    }

    /// Has the worker on `thread`, or else the one with the fewest disks, mount a disk.
    pub fn add(&self, path: &Path, thread: Option<usize>) -> MountResult {
        let table = &mut *self.lock();
        let load = |&thread: &usize| table.slots.iter().filter(|it| it.thread == thread).count();
        let thread = thread.or_else(|| (0..self.threads.len()).min_by_key(load)).unwrap_or(0);
        table.last_id += 1;
        let (id, (stopper, stop)) = (SlotId(table.last_id), remote::oneshot());
        let (outcome, awaited) = remote::oneshot();
        if self.threads[thread].try_send(MountJob { id, stop, outcome }).is_ok() {
            table.slots.push(DiskSlot {
                id,
                path: path.into(),
                thread,
                problem: None,
                _stop: stopper,
            });
        }
        awaited
    }

    pub fn remove(&self, id: SlotId) {
        self.lock().slots.retain(|slot| slot.id != id);
    }

    pub fn rename(&self, id: SlotId, path: &Path) {
        self.with(id, |slot| slot.path = path.into());
    }

    pub fn list(&self) -> Vec<SlotInfo> {
        let info = |slot: &DiskSlot| SlotInfo {
            id: slot.id,
            path: slot.path.clone(),
            thread: slot.thread,
            has_problem: slot.problem.is_some(),
        };
        self.lock().slots.iter().map(info).collect()
    }

    pub fn problems(&self) -> Vec<pb::UnmountedDisk> {
        let table = self.lock();
        let own = table.slots.iter().filter_map(|slot| slot.problem.as_ref());
        own.chain(&table.skipped).cloned().collect()
    }

    pub fn set_skipped(&self, paths: Vec<pb::UnmountedDisk>) {
        self.lock().skipped = paths;
    }

    fn with<T>(&self, id: SlotId, work: impl FnOnce(&mut DiskSlot) -> T) -> Option<T> {
        self.lock().slots.iter_mut().find(|slot| slot.id == id).map(work)
    }

    /// Returns whether the slot's problem changed.
    fn set_problem(&self, id: SlotId, problem: Option<pb::UnmountedDisk>) -> bool {
        let replace =
            |slot: &mut DiskSlot| std::mem::replace(&mut slot.problem, problem.clone()) != problem;
        self.with(id, replace).unwrap_or(false)
    }
}

/// A slot's task. It ends with the slot.
pub(crate) async fn run(node: Arc<Node>, fabric: Fabric, serving: ServingDisks, job: MountJob) {
    let work = pin!(async {
        mount_and_serve(&node, &fabric, &serving, job.id, job.outcome).await;
        pending::<()>().await;
    });
    select(job.stop, work).await;
    node.heartbeat.remove_disk(job.id);
}

async fn mount_and_serve(
    node: &Arc<Node>,
    fabric: &Fabric,
    serving: &ServingDisks,
    id: SlotId,
    outcome: oneshot::Sender<Result<(), Error>>,
) {
    let mut outcome = Some(outcome);
    while let Some(path) = node.slots.with(id, |slot| slot.path.clone()) {
        // Only the first try formats. What appears later may be someone else's, or half written.
        let options = Options { format_blank: outcome.is_some(), ..options(&node.config, &path) };
        let mut report = |result| outcome.take().map(|outcome| outcome.send(result));
        let (fs, archive, inbox) = match mount(node, fabric, id, &path, options).await {
            Ok(mounted) => mounted,
            Err(error) => {
                node.heartbeat.remove_disk(id);
                if node.slots.set_problem(id, Some(describe(&path, &error))) {
                    tracing::error!(%error, "a disk is not in use");
                }
                let should_retry = matches!(&error, Error::Mount(MountError::Open(error))
                    if !matches!(error, OpenError::Nvme { .. }));
                report(Err(error));
                if !should_retry {
                    return;
                }
                sleep(OPEN_RETRY).await;
                continue;
            }
        };
        let disk = fs.id();
        let as_copy = || {
            let error = Error::Copy(path.clone(), disk);
            tracing::error!(%error, "a disk is not in use");
            node.slots.set_problem(id, Some(describe(&path, &error)));
            error
        };
        let Some(inbox) = inbox else { return drop(report(Err(as_copy()))) };
        node.slots.set_problem(id, None);
        report(Ok(()));
        match admission::run(node, fabric, (fs, archive), inbox, serving).await {
            UnmountReason::Grown => {
                tracing::info!(?path, %disk, "mounting a disk again, as it has grown")
            }
            UnmountReason::NewerCopy => return drop(as_copy()),
            UnmountReason::Removed => {
                node.heartbeat.remove_disk(id);
                tracing::info!(?path, %disk, "unmounted a disk that was removed from the cluster");
                let problem = |slot: &mut DiskSlot| {
                    let path = slot.path.to_string_lossy().into_owned();
                    slot.problem =
                        Some(pb::UnmountedDisk { path, removed: disk.0, ..Default::default() });
                };
                node.slots.with(id, problem);
                return;
            }
        }
    }
}

/// There is no inbox for a clone of a disk that is already mounted.
async fn mount(
    node: &Arc<Node>,
    fabric: &Fabric,
    id: SlotId,
    path: &Path,
    options: Options,
) -> Result<(Ussfs, archive::ArchiveSync, Option<DiskInbox>), Error> {
    let fs = foreign::mount(node, path, fabric.cluster(), options).await?;
    let archive = archive::ArchiveSync::load(node, &fs, path, fabric.cluster()).await?;
    tracing::info!(?path, disk = %fs.id(), chunks = fs.chunk_count(), "mounted");
    let inbox = node.heartbeat.add_disk(id, &fs, path, fabric.thread());
    if inbox.is_some() {
        archive.publish(&fs);
    }
    Ok((fs, archive, inbox))
}

fn describe(path: &Path, error: &Error) -> pb::UnmountedDisk {
    let is_absent = matches!(error, Error::Mount(MountError::Open(OpenError::NotFound(_))));
    pb::UnmountedDisk {
        path: path.to_string_lossy().into_owned(),
        cause: error.to_string(),
        is_lost: is_absent || error.is_fault(),
        removed: 0,
    }
}

pub(crate) fn options(config: &Config, path: &Path) -> Options {
    let (sparse, is_device) = match config.sparse {
        Some(sparse) => (sparse, !sparse),
        None => match path.metadata() {
            Ok(file) if file.is_file() => (file.blocks() * 512 < file.len(), false),
            _ => (false, true),
        },
    };
    let discard = is_device && config.discard;
    Options { extent_bytes: config.extent_bytes, sparse, discard, format_blank: true }
}
