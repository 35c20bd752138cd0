//! What a volume must hold, and a load that checks every read against that.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use fastrand::Rng;

use super::{BLOCK, Cluster, Nbd, eventually, nbd, to_usize};

const BATCH_REQUESTS: usize = 12;

pub fn noise(rng: &mut Rng, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; to_usize(length)];
    rng.fill(&mut bytes);
    bytes
}

/// Like `assert_eq`, without printing megabytes.
#[track_caller]
pub fn assert_same(what: &str, found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the length of {what}");
    if found != expected {
        let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
        let first = wrong.next().unwrap();
        let shown = first..found.len().min(first + 8);
        let (found, expected, others) = (&found[shown.clone()], &expected[shown], wrong.count());
        panic!("{what} has {found:x?} for {expected:x?} at {first}, and {others} more wrong bytes");
    }
}

/// An export's name and expected contents.
#[derive(Clone)]
pub struct Model {
    pub name: String,
    pub bytes: Vec<u8>,
    pub rng: Rng,
    /// Writes of a block that were sent and not acknowledged, and so may or may not have happened.
    unanswered: Vec<(u64, Vec<u8>)>,
}

impl Model {
    /// Creates a volume, and writes nothing.
    pub fn blank(cluster: &Cluster, name: &str, size_bytes: u64, flags: &str) -> Self {
        cluster.cli(&format!("volume create {name} --size {size_bytes} {flags}"));
        let bytes = vec![0; to_usize(size_bytes)];
        Self { name: String::new(), bytes, rng: Rng::with_seed(0), unanswered: Vec::new() }
            .named(name)
    }

    /// Creates a volume, and fills it with random data.
    pub fn filled(cluster: &Cluster, name: &str, size_bytes: u64) -> Self {
        let mut model = Self::blank(cluster, name, size_bytes, "");
        model.write(&mut cluster.connect(name), 0, size_bytes);
        model
    }

    /// The same contents in another export. Its name seeds what is written from here on.
    pub fn named(&self, name: &str) -> Self {
        let rng = Rng::with_seed(cairn_protocol::crc32c(name.as_bytes()).into());
        Self { name: name.to_owned(), rng, ..self.clone() }
    }

    pub fn size_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub fn span(offset: u64, length: u64) -> Range<usize> {
        to_usize(offset)..to_usize(offset + length)
    }

    /// `count` blocks, spread evenly over the volume.
    pub fn sample(&self, count: usize) -> Vec<&[u8]> {
        let blocks = self.bytes.chunks(to_usize(BLOCK));
        blocks.clone().step_by(blocks.len() / count).take(count).collect()
    }

    /// Writes random data.
    #[track_caller]
    pub fn write(&mut self, nbd: &mut Nbd, offset: u64, length: u64) {
        let data = noise(&mut self.rng, length);
        assert_eq!(nbd.write(offset, &data), Ok(()), "a write to {}", self.name);
        self.bytes[Self::span(offset, length)].copy_from_slice(&data);
    }

    #[track_caller]
    pub fn trim(&mut self, nbd: &mut Nbd, offset: u64, length: u64) {
        assert_eq!(nbd.trim(offset, length), Ok(()), "a trim of {}", self.name);
        self.bytes[Self::span(offset, length)].fill(0);
    }

    /// Makes a few unaligned writes and a trim, anywhere.
    #[track_caller]
    pub fn mutate(&mut self, cluster: &Cluster) {
        let mut nbd = cluster.connect(&self.name);
        for round in 0..12 {
            let length = self.rng.u64(1..16 * BLOCK);
            let offset = self.rng.u64(..=self.size_bytes() - length);
            let change = if round == 0 { Self::trim } else { Self::write };
            change(self, &mut nbd, offset, length);
        }
    }

    /// Reads the whole export over a new connection, and compares it.
    #[track_caller]
    pub fn check(&mut self, cluster: &Cluster) {
        self.check_on(&mut cluster.connect(&self.name));
    }

    #[track_caller]
    pub fn check_on(&mut self, nbd: &mut Nbd) {
        assert_eq!(nbd.size_bytes, self.size_bytes(), "the size of {}", self.name);
        let found = nbd.read(0, nbd.size_bytes).expect("the read fails with this error number");
        for (offset, data) in self.unanswered.drain(..) {
            if found[Self::span(offset, BLOCK)] == data {
                self.bytes[Self::span(offset, BLOCK)].copy_from_slice(&data);
            }
        }
        assert_same(&self.name, &found, &self.bytes);
    }

    /// Sends again the writes that a lost connection left unanswered.
    #[track_caller]
    pub fn repeat_unanswered(&mut self, nbd: &mut Nbd) {
        for (offset, data) in self.unanswered.drain(..) {
            assert_eq!(nbd.write(offset, &data), Ok(()), "a write to {}", self.name);
            self.bytes[Self::span(offset, BLOCK)].copy_from_slice(&data);
        }
    }

    /// Sends a batch of concurrent reads and writes of distinct blocks, and checks the replies.
    pub fn exercise(&mut self, nbd: &mut Nbd) -> io::Result<()> {
        let mut sent = Vec::new();
        while sent.len() < BATCH_REQUESTS {
            let offset = self.rng.u64(..self.size_bytes() / BLOCK) * BLOCK;
            if sent.iter().any(|&(_, other)| other == offset) {
                continue;
            }
            let cookie = if self.rng.u8(..3) == 0 {
                nbd.send(nbd::READ, 0, offset, BLOCK, &[])?
            } else {
                let data = noise(&mut self.rng, BLOCK);
                self.unanswered.push((offset, data.clone()));
                nbd.send(nbd::WRITE, 0, offset, BLOCK, &data)?
            };
            sent.push((cookie, offset));
        }
        for _ in 0..BATCH_REQUESTS {
            let (cookie, answer) = nbd.receive()?;
            let offset = sent.iter().find(|&&(sent, _)| sent == cookie).unwrap().1;
            let found =
                answer.unwrap_or_else(|errno| panic!("error {errno} for block at {offset}"));
            let block = &mut self.bytes[Self::span(offset, BLOCK)];
            match self.unanswered.iter().position(|&(written, _)| written == offset) {
                Some(write) => block.copy_from_slice(&self.unanswered.swap_remove(write).1),
                None => assert_same(&format!("the block at {offset}"), &found, block),
            }
        }
        Ok(())
    }
}

/// What a `Load` shares with its thread.
#[derive(Default)]
struct Signals {
    stop: AtomicBool,
    batches: AtomicU64,
}

/// A thread that uses a volume as a VM would. An I/O error or a wrong read fails the test.
pub struct Load {
    signals: Arc<Signals>,
    thread: JoinHandle<(Model, io::Result<()>)>,
}

impl Load {
    pub fn start(cluster: &Cluster, mut model: Model) -> Self {
        let (mut nbd, signals) = (cluster.connect(&model.name), Arc::<Signals>::default());
        let shared = signals.clone();
        // If the test fails first, this ends when the cluster does.
        let thread = thread::spawn(move || {
            while !shared.stop.load(Relaxed) {
                if let Err(error) = model.exercise(&mut nbd) {
                    return (model, Err(error));
                }
                shared.batches.fetch_add(1, Relaxed);
                // Leave CPU time for the daemons of the two tests that run at once.
                thread::sleep(Duration::from_millis(2));
            }
            (model, Ok(()))
        });
        let load = Self { signals, thread };
        load.await_progress();
        load
    }

    /// A volume called `vm` that spans four segments, under load.
    pub fn on_new_volume(cluster: &Cluster) -> Self {
        Self::start(cluster, Model::filled(cluster, "vm", 16 * super::MIB))
    }

    /// Waits until several hundred more requests have been answered.
    #[track_caller]
    pub fn await_progress(&self) {
        let goal = self.signals.batches.load(Relaxed) + 40;
        eventually("I/O goes on", || {
            assert!(!self.thread.is_finished(), "the load has failed, or lost its connection");
            self.signals.batches.load(Relaxed) >= goal
        });
    }

    /// Stops, and checks the whole volume.
    #[track_caller]
    pub fn finish(self, cluster: &Cluster) -> Model {
        self.await_progress();
        self.signals.stop.store(true, Relaxed);
        let (mut model, end) = self.thread.join().expect("the load has failed");
        end.expect("the load has lost its connection");
        model.check(cluster);
        model
    }

    /// What the volume must hold, now that its gateway has been killed.
    #[track_caller]
    pub fn into_model(self) -> Model {
        self.thread.join().expect("the load has failed").0
    }
}
