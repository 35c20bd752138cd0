//! The workloads of `cairn bench disk`, and their measurement.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use super::stores::{PlainFile, Store};
use crate::measuring::random_data;

pub const DEPTH_MAX: u32 = 32;
pub const FILL_BYTES: u32 = 1 << 20;
const CHUNKS_READ: usize = 16;

/// One workload: appends or random reads, of one size and queue depth.
#[derive(Clone, Copy)]
pub struct Job {
    pub appends: bool,
    pub bytes: u32,
    /// Requests in flight. Each append goes to a chunk of its own.
    pub depth: u32,
}

/// The result of one job on one store.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub iops: f64,
    /// CPU time for each I/O, over the whole machine, since a file system also uses kernel threads.
    pub cpu_us: f64,
}

/// Runs jobs against a store.
#[derive(Clone, Copy)]
pub struct DiskBench {
    pub time: Duration,
    pub chunk_bytes: u32,
}

fn busy_seconds() -> Result<f64> {
    let text = fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
    let ticks = text.split_whitespace().skip(1).take(7).map(|word| word.parse().unwrap_or(0.0));
    // The fourth and fifth fields are idle and iowait.
    let busy: f64 = ticks.enumerate().filter(|(nth, _)| !matches!(nth, 3 | 4)).map(|it| it.1).sum();
    Ok(busy / rustix::param::clock_ticks_per_second() as f64)
}

struct Stopwatch {
    began: Instant,
    busy_seconds: f64,
}

impl Stopwatch {
    fn start() -> Result<Self> {
        Ok(Self { busy_seconds: busy_seconds()?, began: Instant::now() })
    }

    fn stop(&self, counts: impl IntoIterator<Item = u32>) -> Result<Measurement> {
        let ios: f64 = counts.into_iter().map(f64::from).sum();
        let iops = ios / self.began.elapsed().as_secs_f64();
        Ok(Measurement { iops, cpu_us: (busy_seconds()? - self.busy_seconds) * 1e6 / ios })
    }
}

impl DiskBench {
    pub async fn append(self, store: &impl Store, job: Job) -> Result<Measurement> {
        let data = random_data(job.bytes as usize);
        let chunks = try_join_all((0..job.depth).map(|_| store.create(self.chunk_bytes))).await?;
        let watch = Stopwatch::start()?;
        let streams = chunks.into_iter().map(async |mut chunk| {
            let (mut at, mut count) = (0, 0);
            while count == 0 || watch.began.elapsed() < self.time {
                if at == self.chunk_bytes {
                    store.delete(chunk)?;
                    (chunk, at) = (store.create(self.chunk_bytes).await?, 0);
                }
                store.append(&chunk, at, &data).await?;
                (at, count) = (at + job.bytes, count + 1);
            }
            anyhow::Ok((chunk, count))
        });
        let ended = try_join_all(streams).await?;
        let measured = watch.stop(ended.iter().map(|(_, count)| *count));
        ended.into_iter().try_for_each(|(chunk, _)| store.delete(chunk))?;
        measured
    }

    pub fn append_buffered(self, directory: &Path, job: Job) -> Result<Measurement> {
        let (data, directory) = (random_data(job.bytes as usize), tempfile::tempdir_in(directory)?);
        let files =
            (0..job.depth).map(|nth| PlainFile::create(directory.path().join(nth.to_string())));
        let files = files.collect::<Result<Vec<_>>>()?;
        let watch = Stopwatch::start()?;
        let stream = |mut file: PlainFile| {
            let mut count = 0;
            while count == 0 || watch.began.elapsed() < self.time {
                file.append(&data, self.chunk_bytes)?;
                count += 1;
            }
            anyhow::Ok(count)
        };
        let counts: Result<Vec<_>> = thread::scope(|scope| {
            let threads: Vec<_> =
                files.into_iter().map(|file| scope.spawn(move || stream(file))).collect();
            threads.into_iter().map(|it| it.join().expect("a panic aborts")).collect()
        });
        watch.stop(counts?)
    }

    /// Full chunks, for [`Self::read`].
    pub async fn fill<S: Store>(self, store: &S) -> Result<Vec<S::Chunk>> {
        let (data, mut chunks) = (random_data(FILL_BYTES as usize), Vec::new());
        for _ in 0..CHUNKS_READ {
            let chunk = store.create(self.chunk_bytes).await?;
            for at in (0..self.chunk_bytes).step_by(data.len()) {
                store.append(&chunk, at, &data).await?;
            }
            chunks.push(chunk);
        }
        Ok(chunks)
    }

    pub async fn read<S: Store>(
        self,
        store: &S,
        chunks: &[S::Chunk],
        job: Job,
    ) -> Result<Measurement> {
        let (pattern, watch) = (random_data(FILL_BYTES as usize), Stopwatch::start()?);
        let streams = (0..job.depth).map(async |_| {
            let mut count = 0;
            while count == 0 || watch.began.elapsed() < self.time {
                let chunk = &chunks[fastrand::usize(..chunks.len())];
                let at = fastrand::u32(..self.chunk_bytes / job.bytes) * job.bytes;
                let found = store.read(chunk, at, job.bytes).await?;
                let written = &pattern[(at % FILL_BYTES) as usize..];
                ensure!(found[..8] == written[..8], "a read did not return what was written");
                count += 1;
            }
            Ok(count)
        });
        watch.stop(try_join_all(streams).await?)
    }
}
