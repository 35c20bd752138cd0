use std::time::Duration;

use cairn_protocol::{BLOCK_BYTES, DiskId, Level, crc32c};
use cairn_reactor::{Buf, sleep, spawn};

use super::*;
use crate::{
    chunks::scan,
    testing::{TestCluster, run},
};

const MOMENT: Duration = Duration::from_millis(50);

/// A producer whose units' origins are letters, and which records what becomes of them.
struct Letters {
    stream: LogStream<char>,
    /// With each unit's chunk and counter.
    durable: RefCell<Vec<(char, ChunkId, u64)>>,
    refused: RefCell<String>,
}

impl Producer for Letters {
    type Origin = char;
    type Charge = ();

    fn room_bytes(&self, backlog_bytes: usize, _: bool) -> usize {
        backlog_bytes
    }

    fn charge(&self, _: usize) {}

    fn acknowledge(
        &self,
        first: Address,
        last: Sequence,
        entries: impl Iterator<Item = Entry<char>>,
    ) -> u64 {
        let letters: Vec<_> = entries.map(|entry| entry.origin).collect();
        let counters = last.counter + 1 - letters.len() as u64..;
        let units = counters.zip(letters).map(|(counter, letter)| (letter, first.chunk, counter));
        self.durable.borrow_mut().extend(units);
        0
    }

    fn handle_no_space(
        &self,
        action: NoSpaceAction,
        unsent: Vec<Entry<char>>,
        queue: &mut Queue<char>,
    ) {
        match action {
            NoSpaceAction::Wait => unsent.into_iter().for_each(|entry| queue.push(entry)),
            _ => self.refused.borrow_mut().extend(unsent.iter().map(|entry| entry.origin)),
        }
    }
}

impl Letters {
    async fn start(test: &TestCluster) -> Rc<Self> {
        let stream = LogStream::new(test.open(), Rc::default());
        recover(&stream.chunks).await.unwrap();
        let letters = Rc::new(Self { stream, durable: <_>::default(), refused: <_>::default() });
        let (writer, allocator) = (letters.clone(), letters.clone());
        spawn(async move { run_writer(&writer.stream, &*writer).await });
        spawn(async move { run_allocator(&allocator.stream, &*allocator).await });
        letters
    }

    /// Capital letters are held. Gives the stream a moment to send them.
    async fn append(&self, letters: &str) {
        for origin in letters.chars() {
            let data = Buf::copy_from(&[origin as u8; BLOCK_BYTES]);
            let content = Content::Data(0, Block { crc: crc32c(&data), data });
            let entry = Entry { content, held: origin.is_uppercase(), origin };
            self.stream.submit(|queue| queue.push(entry));
        }
        sleep(MOMENT).await;
    }

    fn durable(&self) -> String {
        self.durable.borrow().iter().map(|&(letter, ..)| letter).collect()
    }

    fn chunk_of(&self, nth: usize) -> ChunkId {
        self.durable.borrow()[nth].1
    }
}

#[test]
fn units_are_acknowledged_in_order_once_every_replica_has_them() {
    run(async |test| {
        let letters = Letters::start(&test).await;
        letters.append("a").await;
        test.disks.borrow_mut().stalled.insert(DiskId(3));
        letters.append("bc").await;
        letters.append("d").await;
        assert_eq!(letters.durable(), "a");
        test.disks.borrow_mut().resume();
        sleep(MOMENT).await;
        let chunk = letters.chunk_of(0);
        let expected = [('a', chunk, 1), ('b', chunk, 2), ('c', chunk, 3), ('d', chunk, 4)];
        assert_eq!(*letters.durable.borrow(), expected);
    });
}

#[test]
fn only_small_appends_on_a_crowded_node_at_level_two_get_packed_chunks() {
    for (level, other_logs, first, alignment_bytes) in
        [(2, 3, 1, 512), (1, 3, 1, 4096), (2, 2, 1, 4096), (2, 3, 64, 4096)]
    {
        run(async |test| {
            test.cluster.masters.level().raise(Level(level));
            let _others = vec![test.cluster.heartbeat_state.written_logs.clone(); other_logs];
            let letters = Letters::start(&test).await;
            letters.append(&"a".repeat(first)).await;
            let chunk = letters.chunk_of(0);
            assert_eq!(test.masters().chunk(chunk).unwrap().alignment_bytes, alignment_bytes);
        });
    }
}

#[test]
fn a_silent_replica_ends_its_chunk_and_the_units_keep_their_counters() {
    run(async |test| {
        let letters = Letters::start(&test).await;
        letters.append("a").await;
        test.disks.borrow_mut().stalled.insert(DiskId(3));
        letters.append("b").await;
        assert!(letters.stream.state.borrow_mut().queue.last_unpinned().is_none());
        sleep(test.cluster.config.slow_replica_after + MOMENT).await;

        let (old, new) = (letters.chunk_of(0), letters.chunk_of(1));
        assert_eq!(test.masters().chunk(old).unwrap().sealed_bytes, Some(8192));
        assert_eq!(test.masters().chunk(new).unwrap().disks, [1, 2, 4]);
        let new = letters.stream.chunks.meta.borrow().chunks[&new].clone();
        let trailers = scan::trailers(&letters.stream.chunks, &new).await.unwrap();
        assert!(trailers.iter().map(|trailer| trailer.sequence.counter).eq([2]));
    });
}

#[test]
fn a_held_unit_stops_the_stream_but_not_a_roll() {
    run(async |test| {
        let letters = Letters::start(&test).await;
        letters.append("aBc").await;
        let position = letters.stream.roll().await.unwrap();
        assert_eq!(
            (letters.durable(), position),
            ("a".into(), test.masters().info.log[0].position)
        );
        letters.stream.submit(Queue::release_held);
        sleep(MOMENT).await;
        assert_eq!(letters.durable(), "aBc");
        assert_ne!(letters.chunk_of(0), letters.chunk_of(1));
    });
}

#[test]
fn recovery_cuts_what_a_replica_never_had_and_fences_the_old_owner() {
    run(async |test| {
        let old = Letters::start(&test).await;
        old.append("a").await;
        old.append("b").await;
        let chunk = old.chunk_of(0);
        test.disks.borrow_mut().bytes(2, chunk).truncate(8192);

        Letters::start(&test).await;
        assert_eq!(test.masters().chunk(chunk).unwrap().sealed_bytes, Some(8192));
        old.append("c").await;
        assert_eq!((old.durable(), &test.events.0.borrow()[..]), ("ab".into(), &["closed"][..]));
        let mut abandoned = String::new();
        old.stream.close(|entry| abandoned.push(entry.origin));
        assert_eq!(abandoned, "c");
    });
}

#[test]
fn recovery_waits_for_as_long_as_no_replica_answers() {
    run(async |test| {
        let old = Letters::start(&test).await;
        old.append("a").await;
        test.disks.borrow_mut().stalled.extend([1, 2, 3].map(DiskId));
        let chunks = test.open();
        let mut recovery = std::pin::pin!(recover(&chunks));
        assert!(cairn_reactor::timeout(Duration::from_secs(120), recovery.as_mut()).await.is_err());
        assert!(chunks.meta.usage().waiting_for.contains("None answers"));
        test.disks.borrow_mut().resume();
        recovery.await.unwrap();
        assert_eq!(test.masters().chunk(old.chunk_of(0)).unwrap().sealed_bytes, Some(8192));
    });
}

#[test]
fn units_wait_for_space_before_they_are_refused() {
    run(async |test| {
        test.masters().is_full = true;
        let letters = Letters::start(&test).await;
        letters.append("ab").await;
        assert_eq!(*letters.refused.borrow(), "");
        sleep(Duration::from_secs(1)).await;
        assert_eq!(*letters.refused.borrow(), "ab");
        test.masters().is_full = false;
        letters.append("c").await;
        assert_eq!(*letters.durable.borrow(), [('c', letters.chunk_of(0), 1)]);
    });
}

#[test]
fn large_chunks_are_released_after_a_quiet_while() {
    run(async |test| {
        let letters = Letters::start(&test).await;
        letters.append(&"a".repeat(100)).await;
        assert!(letters.stream.state().has_large_chunks() && !letters.stream.should_shrink());
        sleep(Duration::from_secs(20)).await;
        letters.stream.shrink();
        assert!(!letters.stream.state().has_large_chunks());
    });
}
