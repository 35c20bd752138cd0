//! Reactors that the test's own loop drives, on both Linux drivers.

use std::cell::Cell;
use std::io::Write;
use std::net::TcpListener;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::net::{Reader, Stream};
use cairn_reactor::{EmbeddedReactor, IoDriver, Spin, remote, sleep, spawn, yield_now};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::ms;

const TIMEOUT: Duration = Duration::from_secs(60);

fn on_each(test: impl Fn(&mut EmbeddedReactor)) {
    for driver in [IoDriver::IoUring, IoDriver::Portable] {
        test(&mut EmbeddedReactor::new(Spin::NEVER, driver).unwrap());
    }
}

/// Starts `task`, and returns whether it has ended.
fn start(reactor: &mut EmbeddedReactor, task: impl Future + 'static) -> Rc<Cell<bool>> {
    let ended = Rc::new(Cell::new(false));
    let flag = ended.clone();
    reactor.enter(|| {
        spawn(async move {
            task.await;
            flag.set(true);
        })
    });
    ended
}

fn is_readable(reactor: &mut EmbeddedReactor, within: Duration) -> bool {
    let descriptor = reactor.descriptor().unwrap();
    let within = Timespec::try_from(within).unwrap();
    let polled = || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&within));
    rustix::io::retry_on_intr(polled).unwrap() == 1
}

/// Runs the reactor only when its descriptor asks for it.
fn follow_descriptor(reactor: &mut EmbeddedReactor, until: &Cell<bool>) {
    while !until.get() {
        assert!(is_readable(reactor, TIMEOUT));
        reactor.run_until(Some(Duration::ZERO), || false);
    }
}

fn run_until_quiet(reactor: &mut EmbeddedReactor) {
    for _ in 0..10 {
        if !is_readable(reactor, Duration::ZERO) {
            return;
        }
        reactor.run_until(Some(Duration::ZERO), || false);
    }
    panic!("the descriptor stays readable");
}

#[test]
fn the_descriptor_reports_each_kind_of_work_and_is_quiet_otherwise() {
    on_each(|reactor| {
        run_until_quiet(reactor);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (sender, message)) = (listener.local_addr().unwrap(), remote::oneshot());
        let received = start(reactor, async move {
            let stream = Stream::connect_tcp(address).await.unwrap();
            assert_eq!(Reader::new(&stream).read_array().await.unwrap(), [7]);
        });
        assert!(is_readable(reactor, Duration::ZERO));
        let woken = start(reactor, message);
        // An earlier timer must replace a later one.
        start(reactor, async { sleep(TIMEOUT * 10).await });
        run_until_quiet(reactor);
        let slept = start(reactor, async { sleep(ms(20)).await });
        follow_descriptor(reactor, &slept);

        let mut peer = listener.accept().unwrap().0;
        run_until_quiet(reactor);
        peer.write_all(&[7]).unwrap();
        follow_descriptor(reactor, &received);

        run_until_quiet(reactor);
        std::thread::spawn(|| sender.send(())).join().unwrap().unwrap();
        follow_descriptor(reactor, &woken);

        let busy = start(reactor, async {
            for _ in 0..100 {
                yield_now().await;
            }
        });
        reactor.run_until(Some(Duration::ZERO), || false);
        assert!(!busy.get());
        follow_descriptor(reactor, &busy);
        run_until_quiet(reactor);
    });
}

#[test]
fn a_run_ends_at_its_condition_or_its_timeout_and_runs_no_other_reactor() {
    on_each(|reactor| {
        let other = &mut EmbeddedReactor::new(Spin::Adaptive, IoDriver::Automatic).unwrap();
        let (sender, message) = remote::oneshot();
        let woken = start(other, message);
        other.run_until(Some(ms(5)), || woken.get());
        let sent = start(reactor, async {
            sleep(ms(5)).await;
            sender.send(())
        });
        reactor.run_until(None, || sent.get());
        assert!(sent.get() && !woken.get());
        other.run_until(None, || woken.get());
    });
}
