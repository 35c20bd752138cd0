//! Behaviour that only the Linux drivers have.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cairn_reactor::disk::{Disk, OpenError};
use cairn_reactor::net::{BindError, Listener, Reader};
use cairn_reactor::sync::oneshot;
use cairn_reactor::{
    IoDriver, NumaNode, Runtime, RuntimeConfig, Spin, block_on, sleep, spawn, timeout,
};

use crate::io::tcp_pair;
use crate::{Fixture, ms, noise, on_linux, on_uring};

const DRIVERS: [IoDriver; 2] = [IoDriver::IoUring, IoDriver::Portable];

fn on_each(test: impl AsyncFn(Fixture)) {
    DRIVERS.into_iter().for_each(|driver| on_linux(driver, &test));
}

#[test]
fn files_are_private_or_left_alone() {
    on_uring(async |fixture| {
        let path = fixture.dir.join("socket");
        let _listener = Listener::bind_unix(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(matches!(Listener::bind_unix(&fixture.disk), Err(BindError::NotASocket(_))));
        assert!(fixture.disk.exists());
        assert!(matches!(Disk::open(&fixture.dir), Err(OpenError::NotADisk(_))));
    });
}

#[test]
fn a_reply_that_came_during_a_stall_wins_over_its_timeout() {
    on_each(async |fixture| {
        let (client, server) = tcp_pair().await;
        let (relay, reply) = oneshot::channel();
        spawn(async move { relay.send(Reader::new(&server).read_array::<1>().await.is_ok()) });
        sleep(ms(1)).await;
        let client = client.detach();
        let call = timeout(ms(1), reply);
        spawn(async move {
            let send = move || async move { client.attach().send_all(noise(0, 1).into()).await };
            fixture.other_thread.spawn(send).wait().unwrap().unwrap();
            std::thread::sleep(ms(20));
        });
        assert_eq!(call.await, Ok(Ok(true)));
    });
}

#[test]
fn a_thread_is_pinned_to_its_cpu_or_does_not_start() {
    let start =
        |cpu| Runtime::start_with(&RuntimeConfig { cpus: vec![cpu], ..RuntimeConfig::new(1) });
    let cpu = rustix::thread::sched_getcpu();
    let runtime = start(cpu).unwrap();
    let allowed = runtime.handles()[0].spawn(|| async { rustix::thread::sched_getaffinity(None) });
    let allowed = allowed.wait().unwrap().unwrap();
    assert!(allowed.count() == 1 && allowed.is_set(cpu));
    assert!(start(100_000).err().unwrap().to_string().contains("CPU 100000"));
}

#[test]
fn a_thread_is_bound_to_its_node_if_it_can_be() {
    let (cpu, own) = (rustix::thread::sched_getcpu(), rustix::thread::sched_getaffinity(None));
    let nodes = [cpu, 100_000].map(|cpu| NumaNode { id: 0, cpus: vec![cpu] }).into();
    let runtime = Runtime::start_with(&RuntimeConfig { nodes, ..RuntimeConfig::new(2) }).unwrap();
    let [bound, unbound] = [0, 1].map(|nth| {
        let allowed = || async { rustix::thread::sched_getaffinity(None).unwrap() };
        runtime.handles()[nth].spawn(allowed).wait().unwrap()
    });
    assert!(bound.count() == 1 && bound.is_set(cpu) && unbound == own.unwrap());
}

#[test]
fn a_runtime_stops_with_io_in_flight() {
    DRIVERS.into_iter().for_each(stop_with_io_in_flight);
}

fn stop_with_io_in_flight(driver: IoDriver) {
    let config = RuntimeConfig { spin: Spin::For(ms(1)), driver, ..RuntimeConfig::new(1) };
    let runtime = Runtime::start_with(&config).unwrap();
    let handle = runtime.handles()[0].clone();
    let client = handle.spawn(|| async {
        let (client, server) = tcp_pair().await;
        spawn(async move { Reader::new(&server).at_end().await });
        client.detach()
    });
    let client = client.wait().unwrap();
    drop(runtime);
    assert!(handle.spawn(|| async {}).wait().is_err());
    assert!(block_on(async { Reader::new(&client.attach()).at_end().await }).unwrap());
}
