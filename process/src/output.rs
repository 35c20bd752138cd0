//! Standard error and standard output, for a process that must not wait for their reader.
//!
//! Each has a bounded queue and a thread that writes it out. A line that does not fit is dropped
//! and counted. The descriptors stay blocking, since other processes share their flags.

use std::{
    collections::VecDeque,
    fmt, io,
    os::fd::AsFd,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use prometheus::{IntCounter, register_int_counter};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};

const QUEUE_BYTES_MAX: usize = 256 << 10;
/// A flush gives up once the reader has taken nothing for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub static STDERR: LazyLock<Output> = LazyLock::new(|| Output::new(io::stderr()));
pub static STDOUT: LazyLock<Output> = LazyLock::new(|| Output::new(io::stdout()));

/// Whether the log is in JSON.
pub static LOGS_JSON: AtomicBool = AtomicBool::new(false);

static DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Lines of the log that were dropped because standard error did not take them.";
    register_int_counter!("cairn_log_dropped_lines_total", help).expect("the name is unique")
});

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if the reader is gone.
pub fn print_stderr(line: fmt::Arguments) {
    STDERR.put(format!("{line}\n").as_bytes());
}

/// Prints an error in the form of the log.
pub fn report(error: fmt::Arguments) {
    match LOGS_JSON.load(Relaxed) {
        true => tracing::error!("{error}"),
        false => print_stderr(format_args!("error: {error}")),
    }
}

/// One standard stream and its queue.
pub struct Output {
    descriptor: Box<dyn AsFd + Send + Sync>,
    has_writer: AtomicBool,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// When the writer took the line that it has not finished.
    writing_since: Option<Instant>,
    /// The dropped lines that the log has yet to mention.
    unreported: u64,
}

impl Output {
    fn new(descriptor: impl AsFd + Send + Sync + 'static) -> Self {
        Self {
            descriptor: Box::new(descriptor),
            has_writer: AtomicBool::new(false),
            queue: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// From now on no write waits. The thread inherits the caller's blocked signals.
    pub fn start_writer(&'static self) -> io::Result<()> {
        LazyLock::force(&DROPPED);
        thread::Builder::new().name("output".into()).spawn(|| self.write_out())?;
        self.has_writer.store(true, Relaxed);
        Ok(())
    }

    pub fn put(&self, line: &[u8]) {
        if !self.has_writer.load(Relaxed) {
            self.write_now(line).ok();
            return;
        }
        let (line, mut queue) = (line.to_vec(), self.queue.lock());
        if queue.bytes >= QUEUE_BYTES_MAX {
            return queue.count_dropped();
        }
        queue.bytes += line.len();
        queue.lines.push_back(line);
        self.changed.notify_all();
    }

    /// Drops the oldest lines if the queue is nearly full, so that a final error message fits.
    pub fn make_room(&self) {
        let mut queue = self.queue.lock();
        while queue.bytes > QUEUE_BYTES_MAX / 8 * 7 && queue.pop().is_some() {
            queue.count_dropped();
        }
    }

    /// Waits until all is written, unless the reader is stuck.
    pub fn flush(&self) {
        let (began, mut queue) = (Instant::now(), self.queue.lock());
        while !queue.lines.is_empty() || queue.writing_since.is_some() {
            let is_stuck = queue.writing_since.is_some_and(|at| at.elapsed() > STALL_TIMEOUT);
            if is_stuck || began.elapsed() > FLUSH_TIMEOUT {
                return;
            }
            self.changed.wait_for(&mut queue, STALL_TIMEOUT / 10);
        }
    }

    fn write_out(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.changed.wait_while(&mut queue, |queue| queue.lines.is_empty());
            let line = queue.pop().expect("it was waited for");
            queue.writing_since = Some(Instant::now());
            if MutexGuard::unlocked(&mut queue, || self.write_now(&line)).is_err() {
                queue.count_dropped();
            } else if queue.unreported > 0 && queue.bytes < QUEUE_BYTES_MAX / 2 {
                let lines = std::mem::take(&mut queue.unreported);
                MutexGuard::unlocked(&mut queue, || {
                    report(format_args!("dropped {lines} lines that could not be written here"));
                });
            }
            queue.writing_since = None;
            self.changed.notify_all();
        }
    }

    /// Bypasses `std::io`'s lock, on which other threads could otherwise block.
    fn write_now(&self, mut rest: &[u8]) -> Result<(), Errno> {
        while !rest.is_empty() {
            match rustix::io::write(&self.descriptor, rest) {
                Ok(0) => return Err(Errno::IO),
                Ok(written) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    poll(&mut [PollFd::new(&self.descriptor, PollFlags::OUT)], None).ok();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Queue {
    fn pop(&mut self) -> Option<Vec<u8>> {
        self.lines.pop_front().inspect(|line| self.bytes -= line.len())
    }

    fn count_dropped(&mut self) {
        self.unreported += 1;
        DROPPED.inc();
    }
}

/// `tracing` gives it each event in one write.
impl io::Write for &Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.put(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stuck_reader_loses_lines_but_not_the_final_message() {
        let (reader, writer) = io::pipe().unwrap();
        let output: &'static _ = Box::leak(Box::new(Output::new(writer)));
        output.start_writer().unwrap();
        (0..10_000).for_each(|nth| output.put(format!("{nth:0>199}\n").as_bytes()));
        output.make_room();
        output.put(b"last\n");
        output.flush();

        let lines = BufReader::new(reader).lines().map(Result::unwrap);
        let read: Vec<_> = lines.take_while(|line| line != "last").collect();
        assert!(read.is_sorted() && read.iter().all(|line| line.len() == 199));
        assert!(read.len() < 10_000);
        assert_eq!(read.len() as u64 + DROPPED.get(), 10_000);
    }
}
