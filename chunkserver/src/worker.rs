//! One thread's part of a ChunkServer: mounting the disks of its slots, and running them. A disk may
//! be a stale disk clone, so it serves only while the masters admit it.

use std::future::pending;
use std::path::Path;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::Duration;

use cairn_fabric::Fabric;
use cairn_protocol::pb;
use cairn_reactor::disk::OpenError;
use cairn_reactor::remote::{self, oneshot};
use cairn_reactor::{Task, random, sleep, spawn};
use cairn_ussfs::{MountError, Options, Ussfs};
use futures_util::future::select;

use crate::appends::{Appender, add_write_ahead_area};
use crate::archive::ArchiveSync;
use crate::dispatch::ServingDisks;
use crate::heartbeat_state::{DiskCommand, DiskDirectives, DiskInbox};
use crate::node::Node;
use crate::repair::Repairer;
use crate::replica_tasks::TaskRunner;
use crate::requests::DiskService;
use crate::scrub::Scrubber;
use crate::slots::{Job, MountJob, SlotId};
use crate::store::ChunkStore;
use crate::{Error, foreign, readers};

/// How often a path that cannot be opened is tried again.
const OPEN_RETRY: Duration = Duration::from_secs(1);
/// Disks are often enlarged together, and should not all be remounted at once. Each waits for a
/// random time of up to this, plus up to about thirty times what its mount will take.
const GROWTH_JITTER_MS: u64 = 2000;
const COPIED_BYTES_PER_JITTER_MS: u64 = 16 << 10;

/// Why a disk was unmounted.
enum UnmountReason {
    Grown,
    /// Another worker has mounted a newer copy of the disk.
    NewerCopy,
    Removed,
}

/// Runs a task for each of one thread's slots, and for each disk of which it is a reader.
#[derive(Clone)]
pub(crate) struct Worker {
    node: Arc<Node>,
    fabric: Fabric,
    serving: ServingDisks,
}

impl Worker {
    pub fn start(node: Arc<Node>, fabric: Fabric, serving: ServingDisks) {
        let mut jobs = node.slots.take_jobs(fabric.thread().into());
        let worker = Self { node, fabric, serving };
        spawn(async move {
            while let Some(job) = jobs.recv().await {
                match job {
                    Job::Mount(job) => spawn(worker.clone().run_slot(job)),
                    Job::Read(job) => {
                        spawn(worker.serving.clone().run_reader(*job, worker.fabric.clone()))
                    }
                };
            }
        });
    }

    /// A slot's task. It ends with the slot.
    async fn run_slot(self, job: MountJob) {
        let work = pin!(async {
            self.mount_and_serve(job.id, job.outcome).await;
            pending::<()>().await;
        });
        select(job.stop, work).await;
        self.node.heartbeat.remove_disk(job.id);
    }

    async fn mount_and_serve(&self, id: SlotId, outcome: oneshot::Sender<Result<(), Error>>) {
        let Node { config, slots, heartbeat, .. } = &*self.node;
        let mut outcome = Some(outcome);
        while let Some(path) = slots.path(id) {
            // Only the first try formats. What appears later may be someone else's, or half written.
            let options =
                Options { format_blank: outcome.is_some(), ..config.mount_options(&path) };
            let mut report = |result| outcome.take().map(|outcome| outcome.send(result));
            let (fs, archive) = match self.mount(&path, options).await {
                Ok(mounted) => mounted,
                Err(error) => {
                    heartbeat.remove_disk(id);
                    if slots.set_problem(id, Some(describe(&path, &error))) {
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
                slots.set_problem(id, Some(describe(&path, &error)));
                error
            };
            let Some(inbox) = heartbeat.add_disk(id, &fs, &path, self.fabric.thread()) else {
                return drop(report(Err(as_copy())));
            };
            archive.publish(&fs);
            slots.set_problem(id, None);
            report(Ok(()));
            match self.run_disk(id, (fs, archive), inbox).await {
                UnmountReason::Grown => {
                    tracing::info!(?path, %disk, "mounting a disk again, as it has grown")
                }
                UnmountReason::NewerCopy => return drop(as_copy()),
                UnmountReason::Removed => {
                    heartbeat.remove_disk(id);
                    tracing::info!(?path, %disk, "unmounted a disk that was removed from the cluster");
                    // The slot may have been renamed since the mount.
                    let path = slots.path(id).unwrap_or(path).to_string_lossy().into_owned();
                    let problem = pb::UnmountedDisk { path, removed: disk.0, ..Default::default() };
                    slots.set_problem(id, Some(problem));
                    return;
                }
            }
        }
    }

    async fn mount(&self, path: &Path, options: Options) -> Result<(Ussfs, ArchiveSync), Error> {
        let fs = foreign::mount(&self.node.masters, path, self.fabric.cluster(), options).await?;
        let archive = ArchiveSync::load(&self.node, &fs, path, self.fabric.cluster()).await?;
        tracing::info!(?path, disk = %fs.id(), chunks = fs.chunk_count(), "mounted");
        Ok((fs, archive))
    }

    /// Runs a mounted disk until it must be unmounted. When this returns or is dropped, the disk is
    /// closed as soon as its last request has ended.
    async fn run_disk(
        &self,
        slot: SlotId,
        (fs, archive): (Ussfs, ArchiveSync),
        DiskInbox { mut commands, directives, archive_wakeups }: DiskInbox,
    ) -> UnmountReason {
        let (disk, fs) = (fs.id(), Rc::new(fs));
        let _archiving = spawn(archive.run(fs.clone(), archive_wakeups)).abort_on_drop();
        let run_commands = async {
            let (mut directives, mut started, mut guard) = (Some(directives), None, None);
            loop {
                match commands.recv().await {
                    Some(DiskCommand::SetRevision(revision)) => {
                        if let Err(error) = fs.set_revision(revision).await {
                            tracing::debug!(%disk, %error, "cannot record a revision");
                        }
                    }
                    Some(DiskCommand::Serve) => {
                        if let Some(directives) = directives.take() {
                            started = Some(self.start_service(fs.clone(), directives));
                        }
                        drop(guard.take());
                        guard = started.as_ref().map(|(service, _tasks)| {
                            let (node, thread) = (self.node.clone(), self.fabric.thread());
                            let readers = spawn(readers::run(node, slot, thread, service.clone()));
                            (self.serving.add(disk, service), readers.abort_on_drop())
                        });
                    }
                    Some(DiskCommand::StopServing) => {
                        if guard.take().is_some() {
                            tracing::warn!(%disk, "the masters no longer use a disk; `cairn status` says why");
                        }
                    }
                    Some(DiskCommand::Remove) => return UnmountReason::Removed,
                    None => return UnmountReason::NewerCopy,
                }
            }
        };
        let grown = async {
            loop {
                let jitter_ms =
                    GROWTH_JITTER_MS + fs.until_grown().await / COPIED_BYTES_PER_JITTER_MS;
                sleep(Duration::from_millis(random() % jitter_ms)).await;
                // A remounted disk serves nothing until the masters admit it again.
                if self.node.masters_reachable.load(Relaxed) {
                    return UnmountReason::Grown;
                }
            }
        };
        select(pin!(run_commands), pin!(grown)).await.factor_first().0
    }

    /// Connects the parts of a serving disk, and starts their tasks.
    fn start_service(
        &self,
        fs: Rc<Ussfs>,
        mut batches: remote::Receiver<DiskDirectives>,
    ) -> (Rc<DiskService>, Vec<Task<()>>) {
        let config = &self.node.config;
        let adding_area = spawn(add_write_ahead_area(self.node.clone(), fs.clone()));
        let store = ChunkStore::new(&self.node, fs, self.fabric.cluster());
        let repairer = Repairer { store: store.clone(), fabric: self.fabric.clone() };
        let (scrubber, mut tasks) =
            (Scrubber::new(store.clone()), vec![adding_area.abort_on_drop()]);
        let appender = Appender::start(&store, config, &mut tasks);
        let runner = TaskRunner::start(repairer.clone(), &mut tasks);
        let scrubs = scrubber.clone();
        let receiver = spawn(async move {
            while let Some(directives) = batches.recv().await {
                scrubs.request_scrub(directives.scrub_generation);
                directives.tasks.into_iter().for_each(|task| runner.run(task));
            }
        });
        tasks.push(receiver.abort_on_drop());
        scrubber.start(config.scrub_interval, &mut tasks);
        (DiskService::new(config, appender, repairer, scrubber), tasks)
    }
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
