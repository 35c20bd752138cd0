//! A node with six threads for its two disks. The second disk has the readers 3 and 5.

use cairn_protocol::wire::{Class, Fetched, Priority, RepairFetch};

use super::*;

/// A node with a chunk of 64 units, and its length.
fn running() -> (Cluster, ChunkServer, u32) {
    let cluster = Cluster::new(1, 1);
    cluster.nodes[0].0.power_cut();
    let server = cluster.start_with_threads(0, 6).unwrap();
    let length_bytes = cluster.fill(0, &[64]);
    (cluster, server, length_bytes)
}

impl Cluster {
    fn first_unit(&self) -> Fetch {
        Fetch { replica: self.replica(0), length_bytes: UNIT_STRIDE, ..Fetch::default() }
    }

    fn fetch_at(&self, thread: u16, fetch: Fetch) -> Result<(Fetched, Buf), CallError> {
        let (to, limit) = (Endpoint { thread, ..self.endpoint(0) }, Duration::from_secs(5));
        self.client
            .block_on(async { self.fabric.call(to, &fetch, Default::default(), limit).await })
    }

    fn readers(&self) -> Vec<u8> {
        self.fetch_at(1, self.first_unit()).unwrap().0.readers.threads().into()
    }

    fn raise_level(&self) {
        self.view(0).level = 2;
        self.wait_ms(600);
    }

    /// How many of `count` reads reach the disk's own thread, whose replies list the readers.
    fn forwarded(&self, count: usize, fetch: Fetch) -> usize {
        let expected = self.fetch_at(1, fetch).unwrap().1;
        let is_forwarded = |_: &usize| {
            let (head, bytes) = self.fetch_at(3, fetch).unwrap();
            assert!(bytes == expected);
            !head.readers.threads().is_empty()
        };
        (0..count).filter(is_forwarded).count()
    }
}

fn refused<T>(code: Code) -> Result<T, CallError> {
    Err(CallError::Refused(code.into()))
}

#[test]
fn a_reader_does_small_reads_itself_and_forwards_the_others() {
    let (cluster, _, length_bytes) = running();
    assert_eq!(cluster.readers(), [0; 0]);
    cluster.raise_level();
    assert_eq!(cluster.readers(), [3, 5]);
    let small = cluster.first_unit();
    assert_eq!(cluster.forwarded(100, small), 1);
    assert_eq!(cluster.forwarded(5, Fetch { length_bytes, ..small }), 5);
    assert_eq!(cluster.forwarded(5, Fetch { priority: Class::Gc.into(), ..small }), 5);
    let part = Priority::of_part(8192, 1 << 20);
    assert_eq!(cluster.forwarded(5, Fetch { priority: part, ..small }), 5);

    let next = Fetch { offset_bytes: length_bytes, ..small };
    assert_eq!(cluster.forwarded(5, next), 5);
    cluster.append(0, length_bytes, units(length_bytes, 1)).unwrap();
    assert_eq!(cluster.forwarded(100, next), 1);

    assert_eq!(cluster.fetch_at(2, small), refused(Code::NoSuchDisk));
    assert_eq!(
        cluster.fetch_at(3, Fetch { offset_bytes: u32::MAX, ..small }),
        refused(Code::Invalid)
    );
    let reserved = Replica { chunk: ChunkId::FIRST_RESERVED, ..small.replica };
    assert_eq!(cluster.fetch_at(3, Fetch { replica: reserved, ..small }), refused(Code::Invalid));
    cluster.assign(0, Action::Drop, 0, &[]);
    cluster.wait_ms(600);
    assert_eq!(cluster.fetch_at(3, small), refused(Code::NoSuchChunk));
}

#[test]
fn while_repair_runs_a_reader_forwards_a_few_reads_to_be_timed() {
    let (cluster, ..) = running();
    cluster.raise_level();
    let fetch = cluster.first_unit();
    assert_eq!(cluster.forwarded(400, fetch), 1);
    let repair = RepairFetch { fetch: Fetch { priority: Class::Repair.into(), ..fetch } };
    cluster.call(0, repair, Buf::default()).unwrap();
    let sampled = cluster.forwarded(400, fetch);
    assert!((2..40).contains(&sampled), "{sampled}");
    cluster.wait_ms(3000);
    assert_eq!(cluster.forwarded(400, fetch), 0);
}

#[test]
fn a_reader_s_bad_sector_gets_the_replica_checked() {
    let (cluster, ..) = running();
    cluster.raise_level();
    assert_eq!(cluster.forwarded(2, cluster.first_unit()), 1);
    cluster.disk(0).make_unreadable(cluster.start_of_chunk(0));
    assert_eq!(cluster.fetch_at(3, cluster.first_unit()), refused(Code::DiskError));
    cluster.wait_ms(2000);
    assert!(cluster.report(0).damaged);
}

#[test]
fn readers_follow_the_list_of_disks_and_let_go_of_a_disk_that_is_mounted_again() {
    let (cluster, server, _) = running();
    cluster.raise_level();
    let set_disks = |paths: &[&str]| {
        let paths: Vec<_> = paths.iter().map(Into::into).collect();
        assert!(cluster.client.block_on(server.set_disks(&paths)));
        cluster.wait_ms(600);
    };
    let fetch = cluster.first_unit();
    set_disks(&[PATHS[1]]);
    assert_eq!(cluster.readers(), [0, 2, 3, 4, 5]);
    set_disks(&PATHS);
    assert_eq!(cluster.readers(), [2, 4]);
    assert_eq!(cluster.fetch_at(3, fetch), refused(Code::NoSuchDisk));

    let capacity = || cluster.view(0).disks.iter().map(|disk| disk.capacity_bytes).max();
    let before = capacity();
    cluster.fetch_at(2, fetch).unwrap();
    cluster.disk(0).resize(64 << 20);
    cluster.wait_ms(30_000);
    assert!(capacity() > before);
    assert_eq!(STAMP.find(&cluster.fetch_at(2, fetch).unwrap().1, 0).count(), 1);

    cluster.view(0).directives.removed_disks.push(fetch.replica.disk.0);
    cluster.wait_ms(600);
    assert_eq!(cluster.fetch_at(2, fetch), refused(Code::NoSuchDisk));
}
