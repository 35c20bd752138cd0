//! Keeping requests in flight, and timing them.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use cairn_client::Queue;
use cairn_reactor::{Buf, BufMut, now, random, sleep};
use futures_util::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;

use super::latencies::duration;
use crate::console::{bar, spinner};

const FILL_BYTES: u64 = 1 << 20;
const FILL_DEPTH: usize = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// The I/O pattern, named as in fio.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Pattern {
    Read,
    Write,
    Randread,
    Randwrite,
}

impl Pattern {
    pub(super) fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Randwrite)
    }

    pub(super) fn name(self) -> &'static str {
        ["read", "write", "randread", "randwrite"][self as usize]
    }
}

/// A client that a job sends its I/O through: the native queue or NBD.
pub(super) trait Target {
    async fn read(&self, offset_bytes: u64, length_bytes: u64) -> Result<()>;
    async fn write(&self, offset_bytes: u64, data: Buf) -> Result<()>;
}

impl Target for Queue {
    async fn read(&self, offset_bytes: u64, length_bytes: u64) -> Result<()> {
        Ok(Queue::read(self, offset_bytes, length_bytes).await.map(drop)?)
    }

    async fn write(&self, offset_bytes: u64, data: Buf) -> Result<()> {
        Ok(Queue::write(self, offset_bytes, data).await?)
    }
}

pub(super) fn random_data(length_bytes: u64) -> Buf {
    let mut data = BufMut::zeroed(usize::try_from(length_bytes).expect("a few MiB at most"));
    data.chunks_exact_mut(8).for_each(|word| word.copy_from_slice(&random().to_le_bytes()));
    data.freeze()
}

pub(super) async fn fill(queue: &Queue, span_bytes: u64) -> Result<()> {
    let (data, progress) = (random_data(FILL_BYTES), bar("Filling", span_bytes));
    let writes = (0..span_bytes.div_ceil(FILL_BYTES)).map(async |nth| {
        let length_bytes = (span_bytes - nth * FILL_BYTES).min(FILL_BYTES);
        let part = data.slice(..usize::try_from(length_bytes).expect("at most the data's"));
        Target::write(queue, nth * FILL_BYTES, part).await.map(|()| progress.inc(length_bytes))
    });
    stream::iter(writes).buffer_unordered(FILL_DEPTH).try_collect().await
}

/// The parameters of one measurement.
pub(super) struct Job {
    pub(super) pattern: Pattern,
    pub(super) block_bytes: u64,
    pub(super) depth: u16,
    pub(super) span_bytes: u64,
}

/// The latencies and the rate of a finished job.
pub(super) struct JobResult {
    /// In microseconds.
    pub(super) latencies: Histogram<u64>,
    pub(super) iops: f64,
}

impl Job {
    pub async fn run(&self, label: &str, to: &impl Target, time: Duration) -> Result<JobResult> {
        let (data, issued) = (random_data(self.block_bytes), Cell::new(0));
        let (latencies, began) = (RefCell::new(Histogram::new(3)?), now());
        let work = async |_| loop {
            let (start, nth) = (now(), issued.replace(issued.get() + 1));
            let is_random = matches!(self.pattern, Pattern::Randread | Pattern::Randwrite);
            let place = if is_random { random() } else { nth };
            let offset_bytes = place % (self.span_bytes / self.block_bytes) * self.block_bytes;
            match self.pattern.writes() {
                true => to.write(offset_bytes, data.clone()).await?,
                false => to.read(offset_bytes, self.block_bytes).await?,
            }
            let end = now();
            latencies.borrow_mut().record((end - start).as_micros().try_into()?)?;
            if end - began >= time {
                return anyhow::Ok(());
            }
            // A read of a hole completes at once, so yield to let other tasks run.
            if nth % 1024 == 0 {
                cairn_reactor::yield_now().await;
            }
        };
        let requests = stream::iter((0..self.depth).map(work)).buffer_unordered(self.depth.into());
        let showing = async {
            let line = spinner();
            loop {
                let (before, since) = (latencies.borrow().len(), now());
                sleep(PROGRESS_INTERVAL).await;
                let so_far = latencies.borrow();
                let iops = (so_far.len() - before) as f64 / since.elapsed().as_secs_f64();
                let mib = iops * self.block_bytes as f64 / f64::from(1 << 20);
                let p99 = duration(so_far.value_at_quantile(0.99));
                line.set_message(format!("{label}: {iops:.0} IOPS, {mib:.1} MiB/s, p99 {p99}"));
            }
        };
        tokio::select! {
            biased;
            ended = requests.try_collect::<()>() => ended?,
            () = showing => {}
        }
        let latencies = latencies.into_inner();
        Ok(JobResult { iops: latencies.len() as f64 / began.elapsed().as_secs_f64(), latencies })
    }
}
