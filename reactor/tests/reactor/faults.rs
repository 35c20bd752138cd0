//! The simulator's faults, and its determinism.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::pending;
use std::io::ErrorKind;
use std::rc::Rc;

use cairn_reactor::disk::Disk;
use cairn_reactor::net::{Listener, Reader, Stream};
use cairn_reactor::sim::{DiskConfig, Host, Process, Sim, SimDisk, log_context};
use cairn_reactor::{Buf, BufMut, Safeguard, now, sabotaged, sleep, spawn, timeout};

use crate::{ms, noise};

type Received = Rc<RefCell<Vec<u8>>>;

fn start_echo(host: &Host, received: &Received) -> Process {
    let (process, address, received) = (host.start("echo", 1), host.address(7), received.clone());
    process.spawn(async move {
        let listener = Listener::bind_tcp(address).unwrap();
        loop {
            let (stream, received) = (listener.accept().await.unwrap(), received.clone());
            spawn(async move {
                let mut reader = Reader::new(&stream);
                while let Ok(data) = reader.read_buf(1).await {
                    received.borrow_mut().extend_from_slice(&data);
                    let _ = stream.send_all(data.into()).await;
                }
            });
        }
    });
    process
}

struct Echo<'a> {
    sim: &'a Sim,
    client: Host,
    server: Process,
    received: Received,
    reader: Reader,
}

impl Echo<'_> {
    async fn send(&self, byte: u8) {
        self.reader.stream().send_all(Buf::copy_from(&[byte]).into()).await.unwrap();
    }

    async fn reply(&mut self) -> Result<u8, ErrorKind> {
        let reply = timeout(ms(1000), self.reader.read_array::<1>()).await;
        reply.or(Err(ErrorKind::TimedOut))?.map(|[byte]| byte).map_err(|error| error.kind())
    }

    async fn connect(&self) -> Result<(), ErrorKind> {
        let stream = timeout(ms(500), Stream::connect_tcp(self.server.host().address(7))).await;
        stream.or(Err(ErrorKind::TimedOut))?.map(drop).map_err(|error| error.kind())
    }
}

fn with_echo(seed: u64, test: impl AsyncFn(Echo)) -> u64 {
    let (sim, received) = (Sim::new(seed), Received::default());
    let (client, server) = (sim.host("client"), start_echo(&sim.host("server"), &received));
    client.block_on(async {
        let reader = Reader::new(&Stream::connect_tcp(server.host().address(7)).await.unwrap());
        test(Echo { sim: &sim, client: client.clone(), server, received, reader }).await;
    });
    sim.digest()
}

#[test]
fn a_seed_replays_exactly_on_any_thread() {
    let run = |seed| {
        with_echo(seed, async |mut echo| {
            for _ in 0..50 {
                let byte = cairn_reactor::random().to_le_bytes()[0] ^ BufMut::new(1)[0];
                echo.send(byte).await;
                assert_eq!(echo.reply().await, Ok(byte));
            }
        })
    };
    let digests: Vec<_> = (0..10).map(run).collect();
    assert_eq!(digests.iter().collect::<BTreeSet<_>>().len(), 10);
    assert_eq!(std::thread::spawn(move || run(9)).join().unwrap(), digests[9]);
}

#[test]
fn a_pause_or_a_partition_stalls_and_loses_nothing() {
    with_echo(1, async |mut echo| {
        echo.server.pause();
        echo.send(1).await;
        assert_eq!((echo.reply().await, echo.connect().await), (Err(ErrorKind::TimedOut), Ok(())));
        echo.server.resume();
        assert_eq!(echo.reply().await, Ok(1));

        echo.sim.partition(echo.server.host(), &echo.client);
        echo.send(2).await;
        assert_eq!(echo.reply().await, Err(ErrorKind::TimedOut));
        assert_eq!(echo.connect().await, Err(ErrorKind::TimedOut));
        assert_eq!(*echo.received.borrow(), [1, 2]);
        echo.sim.heal(echo.server.host(), &echo.client);
        assert_eq!(echo.reply().await, Ok(2));
    });
}

#[test]
fn a_kill_resets_at_once_and_a_power_cut_only_later() {
    with_echo(1, async |mut echo| {
        echo.server.kill();
        assert_eq!(echo.reply().await, Err(ErrorKind::ConnectionReset));
        assert_eq!(echo.connect().await, Err(ErrorKind::ConnectionRefused));
    });
    with_echo(1, async |mut echo| {
        echo.server.host().power_cut();
        echo.send(1).await;
        assert_eq!(echo.reply().await, Err(ErrorKind::TimedOut));
        assert_eq!(echo.connect().await, Err(ErrorKind::TimedOut));
        start_echo(echo.server.host(), &echo.received);
        assert_eq!(echo.reply().await, Err(ErrorKind::ConnectionReset));
        assert_eq!(echo.connect().await, Ok(()));
        assert!(echo.received.borrow().is_empty());
    });
}

#[test]
fn the_network_delays_flips_and_breaks() {
    with_echo(1, async |mut echo| {
        echo.sim.flip_bit(&echo.client, echo.server.host());
        echo.sim.set_delay(&echo.client, echo.server.host(), ms(20));
        let start = now();
        echo.send(0).await;
        assert_eq!(echo.reply().await.map(u8::count_ones), Ok(1));
        assert!(start.elapsed() >= ms(10));
        echo.send(0).await;
        echo.sim.break_connections(&echo.client, echo.server.host());
        assert_eq!(echo.reply().await, Err(ErrorKind::ConnectionReset));
        sleep(ms(1000)).await;
        assert_eq!(echo.received.borrow().len(), 1);
    });
    with_echo(1, async |mut echo| {
        echo.sim.partition(&echo.client, echo.server.host());
        echo.send(5).await;
        echo.sim.break_connections_late(&echo.client, echo.server.host(), ms(500));
        echo.sim.heal(&echo.client, echo.server.host());
        assert_eq!(echo.reply().await, Err(ErrorKind::ConnectionReset));
        sleep(ms(400)).await;
        assert!(echo.received.borrow().is_empty());
        sleep(ms(200)).await;
        assert_eq!(*echo.received.borrow(), [5]);
    });
}

fn with_disk(seed: u64) -> (Sim, Host, SimDisk) {
    let sim = Sim::new(seed);
    let host = sim.host("a");
    let disk = host.add_disk("/a", DiskConfig::new(1 << 40));
    (sim, host, disk)
}

#[test]
fn a_power_cut_spares_only_what_was_made_durable() {
    let data = noise(1, 4096);
    let mut outcomes = BTreeSet::new();
    for seed in 0..100 {
        let (_sim, host, media) = with_disk(seed);
        host.block_on(async {
            let disk = Disk::open("/a").unwrap();
            disk.write_at(0, data.clone()).await.unwrap();
            let (racing, flush) = (disk.write_at(8192, data.clone()), disk.flush());
            racing.await.and(flush.await).unwrap();
            disk.write_at(4096, noise(2, 4096)).await.unwrap();
            disk.write_durable_at(4096, data.clone()).await.unwrap();
        });
        assert_eq!(media.peek(8192, 4096), *data, "a kill leaves the cache alone");
        host.power_cut();
        assert_eq!(media.peek(0, 8192), data.repeat(2));
        let racing = media.peek(8192, 4096);
        let sectors = racing.chunks(512).zip(data.chunks(512));
        assert!(sectors.clone().all(|(got, new)| got == new || got == [0; 512]));
        outcomes.insert(sectors.filter(|(got, new)| got == new).count());
    }
    assert!(outcomes.contains(&0) && outcomes.contains(&8) && outcomes.len() > 4);
}

#[test]
fn a_dead_process_does_no_io_and_nothing_outlives_the_world() {
    struct WritesOnDrop(Disk);
    impl Drop for WritesOnDrop {
        fn drop(&mut self) {
            drop(self.0.write_durable_at(0, noise(1, 4096)));
        }
    }
    let (sim, host, media) = with_disk(1);
    let (process, witness) = (host.start("doomed", 1), Rc::new(()));
    let (itself, held) = (process.clone(), witness.clone());
    process.spawn(async move {
        let _held = (WritesOnDrop(Disk::open("/a").unwrap()), held);
        assert_eq!(&*log_context().unwrap().process, "doomed");
        itself.kill();
        pending::<()>().await;
    });
    sim.run_for(ms(10));
    assert!(media.written_ranges().is_empty());
    assert_eq!(Rc::strong_count(&witness), 1);
    let held = (sim.control(), witness.clone());
    host.start("survivor", 1).spawn(async move {
        let _held = (Disk::open("/a").unwrap(), held);
        sleep(ms(1000)).await;
    });
    sim.run_for(ms(10));
    drop(sim);
    assert_eq!(Rc::strong_count(&witness), 1);
}

#[test]
fn disks_fail_as_told() {
    let (sim, host, media) = with_disk(1);
    host.add_disk("/b", DiskConfig { garbage: true, sector_bytes: 4096, ..DiskConfig::new(8192) });
    sim.sabotage(Safeguard::Flush);
    host.block_on(async {
        assert!(sabotaged(Safeguard::Flush) && !sabotaged(Safeguard::Fence));
        let (disk, data) = (Disk::open("/a").unwrap(), noise(1, 4096));
        media.misdirect_next_write(Some(8192));
        disk.write_at(0, data.clone()).await.unwrap();
        assert_eq!((media.peek(0, 4096), media.peek(8192, 4096)), (vec![0; 4096], data.to_vec()));
        media.corrupt(8192, 512);
        assert_ne!(disk.read_at(8192, 4096).await.unwrap(), data);

        media.fail_reads(1.0);
        media.fail_writes(1.0);
        media.fail_flushes(1.0);
        assert!(disk.read_at(0, 512).await.is_err() && disk.flush().await.is_err());
        assert!(disk.write_at(0, data).await.is_err());
        media.heal();
        media.set_slowdown(1000);
        let start = now();
        disk.flush().await.unwrap();
        assert!(start.elapsed() >= ms(50));
        media.wipe();
        assert!(media.written_ranges().is_empty());

        host.swap_disks("/a", "/b");
        let other = Disk::open("/a").unwrap();
        assert_eq!((other.size_bytes(), other.logical_block_bytes()), (8192, 4096));
        assert_ne!(*other.read_at(0, 4096).await.unwrap(), [0; 4096]);
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn a_deadlock_is_reported() {
    Sim::new(1).block_on(pending::<()>());
}
