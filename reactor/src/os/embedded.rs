//! A reactor that has no thread of its own: the program's loop drives it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Reactor;
use crate::executor::Idle;
use crate::{Instant, IoDriver, Sleep, Spin, StartError, sleep};

/// The most turns of a call that must not wait, so that a busy peer cannot hold the caller.
const TURNS_MAX: usize = 16;
const TIMER_MAX: Duration = Duration::from_secs(86_400);

/// A reactor whose tasks run only within [`EmbeddedReactor::run_until`], on the thread that made
/// it. A thread may have several. Dropping it drops its tasks.
pub struct EmbeddedReactor {
    reactor: Reactor,
    /// Made on demand, since keeping it up to date takes system calls.
    readiness: Option<Readiness>,
    /// Whether [`EmbeddedReactor::enter`] has been called since the last run.
    has_new_work: bool,
}

impl EmbeddedReactor {
    /// `spin` applies only while a run waits.
    pub fn new(spin: Spin, driver: IoDriver) -> Result<Self, StartError> {
        Ok(Self { reactor: Reactor::new(spin, driver)?, readiness: None, has_new_work: false })
    }

    /// Replaces the `spin` that the reactor was made with.
    pub fn set_spin(&mut self, spin: Spin) {
        self.reactor.spin_policy.set(spin);
    }

    /// Calls `start` as if from a task, so that it can spawn tasks. They begin in the next run.
    pub fn enter<T>(&mut self, start: impl FnOnce() -> T) -> T {
        let _entered = self.reactor.core.enter();
        self.has_new_work = true;
        self.request_run();
        start()
    }

    /// Runs tasks until `is_done` holds or `timeout` has passed. If either is so from the start,
    /// it does the work that needs no waiting.
    pub fn run_until(&mut self, timeout: Option<Duration>, is_done: impl Fn() -> bool) {
        let _entered = self.reactor.core.enter();
        if std::mem::take(&mut self.has_new_work) {
            // Before any poll, so that one system call submits everything. No timer is this old.
            self.reactor.core.turn(Instant::ORIGIN, &mut || {});
        }
        if timeout == Some(Duration::ZERO) || is_done() {
            self.run_while_busy();
        } else {
            let mut limit = timeout.map(sleep);
            while !is_done() && !limit.as_mut().is_some_and(has_elapsed) {
                self.reactor.turn(&mut || {});
            }
            if self.readiness.is_some() {
                self.run_while_busy();
            }
        }
        self.update_readiness();
    }

    /// A descriptor that is readable whenever the reactor needs a run: for new tasks, I/O, timers
    /// or wake-ups from other threads. Each run resets it, and nothing else must read it.
    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        let readiness = match self.readiness.take() {
            Some(readiness) => readiness,
            None => {
                let mut new = Readiness::new()?;
                self.reactor.linux.engine.borrow().report_to(&new.epoll, &new.eventfd)?;
                new.raise();
                new
            }
        };
        Ok(self.readiness.insert(readiness).epoll.as_fd())
    }

    /// Makes the descriptor readable until the next run.
    pub fn request_run(&mut self) {
        if let Some(readiness) = &mut self.readiness {
            readiness.raise();
        }
    }

    fn run_while_busy(&mut self) {
        for _ in 0..TURNS_MAX {
            if !self.reactor.turn_without_waiting() {
                return;
            }
        }
    }

    /// Resets the descriptor first and looks for work afterwards, so that no event falls between.
    fn update_readiness(&mut self) {
        let Some(readiness) = &mut self.readiness else { return };
        readiness.reset();
        // A task that ran may have made a request, which only the next turn submits.
        let worked = self.reactor.turn_without_waiting();
        match if worked { Idle::Busy } else { self.reactor.core.prepare_to_sleep() } {
            Idle::Busy => readiness.raise(),
            Idle::Until(deadline) => readiness.raise_by(deadline),
        }
    }
}

impl Reactor {
    /// Returns whether any task ran.
    fn turn_without_waiting(&mut self) -> bool {
        let now = Instant::real();
        self.poll_io(Some(Duration::ZERO));
        self.core.turn(now, &mut || {})
    }
}

fn has_elapsed(limit: &mut Sleep) -> bool {
    Pin::new(limit).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

/// An epoll over everything that calls for a run.
struct Readiness {
    epoll: OwnedFd,
    /// Signalled by [`Readiness::raise`], and by a ring for its completions.
    eventfd: OwnedFd,
    is_raised: bool,
    timerfd: OwnedFd,
    /// When the timer expires, or has expired.
    alarm: Option<Instant>,
}

impl Readiness {
    fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timerfd = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        for source in [&eventfd, &timerfd] {
            epoll::add(&epoll, source, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { epoll, eventfd, is_raised: false, timerfd, alarm: None })
    }

    fn raise(&mut self) {
        if !std::mem::replace(&mut self.is_raised, true) {
            rustix::io::write(&self.eventfd, &1u64.to_ne_bytes()).expect("an open eventfd");
        }
    }

    fn reset(&mut self) {
        self.is_raised = false;
        // It fails if nothing has signalled.
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
    }

    /// Leaves an earlier alarm alone. Under load every request moves the first deadline, and one
    /// needless run costs less than a system call for each.
    fn raise_by(&mut self, deadline: Option<Instant>) {
        let now = Instant::real();
        let suffices = match self.alarm {
            Some(alarm) => alarm > now && deadline.is_none_or(|deadline| alarm <= deadline),
            None => deadline.is_none(),
        };
        if suffices {
            return;
        }
        // Setting the timer also takes back an expiry, and zero disarms it.
        let wait = deadline.map(|it| (it - now).clamp(Duration::from_nanos(1), TIMER_MAX));
        let it_value = Timespec::try_from(wait.unwrap_or_default()).expect("a day fits");
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timerfd, TimerfdTimerFlags::empty(), &setting)
            .expect("an open timerfd");
        self.alarm = wait.map(|wait| now + wait);
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::ffi::c_void;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;
    use crate::{BufMut, remote, spawn};

    /// A C program's exit handlers and key destructors run after Rust's thread-locals have gone.
    #[test]
    fn a_reactor_and_a_blocking_wait_work_in_a_destructor_of_a_pthread_key() {
        static HAS_ENDED: AtomicBool = AtomicBool::new(false);
        fn work(reactor: &mut EmbeddedReactor) {
            let (sender, result) = remote::oneshot();
            reactor.enter(|| spawn(async { sender.send(BufMut::new(100).len()) }));
            reactor.run_until(None, || true);
            assert_eq!(result.wait(), Ok(100));
            let (sender, late) = remote::oneshot();
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(10));
                sender.send(())
            });
            assert_eq!(late.wait(), Ok(()));
        }
        unsafe extern "C" fn finish(reactor: *mut c_void) {
            // SAFETY: it is the box below, and this is called once.
            work(&mut *unsafe { Box::from_raw(reactor.cast()) });
            HAS_ENDED.store(true, SeqCst);
        }
        let thread = std::thread::spawn(|| {
            let mut reactor = EmbeddedReactor::new(Spin::NEVER, IoDriver::Automatic).unwrap();
            work(&mut reactor);
            let (mut key, reactor) = (0, Box::into_raw(Box::new(reactor)));
            // SAFETY: the key is made before it is used, and its destructor takes such a box.
            unsafe {
                // The first may be key 0, whose destructor runs before the standard library's.
                for _ in 0..2 {
                    assert_eq!(libc::pthread_key_create(&raw mut key, Some(finish)), 0);
                }
                assert_eq!(libc::pthread_setspecific(key, reactor.cast()), 0);
            }
        });
        thread.join().unwrap();
        assert!(HAS_ENDED.load(SeqCst));
    }
}
