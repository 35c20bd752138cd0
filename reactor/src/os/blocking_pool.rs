//! Threads for blocking disk calls: all of the portable driver's, and those that io_uring lacks.

use std::any::Any;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;

use rustix::io::{ReadWriteFlags, pwritev2};
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::engine::{Completions, Doorbell, IOV_MAX};
use super::file;
use super::retry::Retries;
use crate::driver::{Command, Descriptor, DiskRequest, Token};

/// The most threads, and so concurrent requests, for one disk. Threads start on demand.
const THREADS_MAX: usize = 32;

type Job = (Token, DiskRequest);
/// The request comes back, so that its buffers return to the pool that they came from.
type JobResult = (Token, DiskRequest, io::Result<()>);

/// One reactor's threads for blocking calls. Dropping the pool ends them.
pub(super) struct BlockingPool {
    groups: Vec<DiskThreads>,
    done_sender: mpsc::Sender<JobResult>,
    done_receiver: mpsc::Receiver<JobResult>,
    doorbell: Doorbell,
}

/// The threads of one disk, so that a disk that hangs holds up no other.
struct DiskThreads {
    disk: Weak<dyn Any + Send + Sync>,
    jobs: mpsc::Sender<Job>,
    queue: Arc<Mutex<mpsc::Receiver<Job>>>,
    threads: usize,
    in_flight: usize,
}

impl BlockingPool {
    pub(super) fn new(doorbell: Doorbell) -> Self {
        let (done_sender, done_receiver) = mpsc::channel();
        Self { groups: Vec::new(), done_sender, done_receiver, doorbell }
    }

    pub(super) fn submit(&mut self, token: Token, mut request: DiskRequest) {
        let group = group_for(&mut self.groups, &request.disk);
        group.in_flight += 1;
        if group.threads < group.in_flight.min(THREADS_MAX) {
            let started = group.start_thread(self.done_sender.clone(), self.doorbell.clone());
            if started.is_err() && group.threads == 0 {
                // Blocking the reactor is better than a failure, which would retire a good disk.
                let result = with_retries(&mut request, execute);
                self.done_sender.send((token, request, result)).expect("self holds the receiver");
                return self.doorbell.ring();
            }
        }
        group.jobs.send((token, request)).expect("the group holds the receiver");
    }

    pub(super) fn collect(&mut self, completions: &mut Completions) {
        for (token, request, result) in self.done_receiver.try_iter() {
            group_for(&mut self.groups, &request.disk).in_flight -= 1;
            completions.push((token, result.map(|()| request.command.into_outcome())));
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.groups.iter().any(|group| group.in_flight > 0)
    }
}

fn group_for<'a>(groups: &'a mut Vec<DiskThreads>, disk: &Descriptor) -> &'a mut DiskThreads {
    let disk = Arc::downgrade(disk);
    let nth = groups.iter().position(|group| group.disk.ptr_eq(&disk)).unwrap_or_else(|| {
        groups.retain(|group| group.disk.strong_count() > 0);
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        groups.push(DiskThreads { disk, jobs, queue, threads: 0, in_flight: 0 });
        groups.len() - 1
    });
    &mut groups[nth]
}

impl DiskThreads {
    fn start_thread(
        &mut self,
        done_sender: mpsc::Sender<JobResult>,
        doorbell: Doorbell,
    ) -> io::Result<()> {
        let queue = self.queue.clone();
        thread::Builder::new().name("disk".into()).spawn(move || {
            // A reactor may be pinned to one CPU, and its threads would inherit that.
            sched_getaffinity(Some(getpid())).and_then(|cpus| sched_setaffinity(None, &cpus)).ok();
            let next = || queue.lock().ok()?.recv().ok();
            while let Some((token, mut request)) = next() {
                let result = with_retries(&mut request, execute);
                if done_sender.send((token, request, result)).is_ok() {
                    doorbell.ring();
                }
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}

/// Each attempt restarts the whole transfer, which is harmless after a partial one.
fn with_retries(
    request: &mut DiskRequest,
    mut attempt: impl FnMut(&mut DiskRequest) -> io::Result<()>,
) -> io::Result<()> {
    let mut retries = Retries::default();
    loop {
        let result = attempt(request);
        let code = result.as_ref().err().and_then(io::Error::raw_os_error);
        match code.and_then(|code| retries.next_backoff(request, code)) {
            Some(pause) => thread::sleep(pause),
            None => return result,
        }
    }
}

fn execute(request: &mut DiskRequest) -> io::Result<()> {
    let disk = file::of(&request.disk);
    match &mut request.command {
        Command::Read { offset, buf } => disk.read_exact_at(buf, *offset),
        Command::Write { offset, data, durable } => {
            let flags = if *durable { ReadWriteFlags::DSYNC } else { ReadWriteFlags::empty() };
            let mut parts: Vec<_> = data.iter().map(|part| IoSlice::new(part)).collect();
            let (mut left, mut at) = (&mut parts[..], *offset);
            while !left.is_empty() {
                match pwritev2(disk, &left[..left.len().min(IOV_MAX)], at, flags) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(bytes) => {
                        IoSlice::advance_slices(&mut left, bytes);
                        at += bytes as u64;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        }
        Command::Flush => disk.sync_data(),
        Command::Discard { offset, len } => file::discard(disk, *offset, *len),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buf;
    use crate::driver::os_error;
    use crate::os::retry::tests::scratch_disk;

    #[test]
    fn a_pool_thread_retries_transient_errors() {
        let (disk, data) = (scratch_disk().0, Buf::copy_from(&[7; 4096]).into());
        let command = Command::Write { offset: 0, data, durable: false };
        let mut write = DiskRequest { disk: disk.clone(), command };
        let mut after = |codes: &[i32]| {
            let mut errors = codes.iter().map(|&code| Err(os_error(code)));
            with_retries(&mut write, |request| errors.next().unwrap_or_else(|| execute(request)))
        };
        assert!(after(&[libc::EAGAIN, libc::EIO]).is_err());
        after(&[libc::EAGAIN, libc::ENOMEM, libc::EINTR]).unwrap();
        let mut stored = crate::BufMut::zeroed(4096);
        file::of(&disk).read_exact_at(&mut stored, 0).unwrap();
        assert_eq!(stored[..], [7; 4096]);
    }
}
