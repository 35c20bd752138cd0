//! Tasks, timers and synchronisation.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::Poll;

use cairn_reactor::sync::{Mutex, Notify, Semaphore, mpsc, oneshot};
use cairn_reactor::{
    Elapsed, Poller, defer, now, register_poller, remote, sleep, spawn, timeout, yield_now,
};

use crate::{Fixture, ms};

on_both!(
    deferred_work_follows_ready_tasks,
    an_aborted_task_is_dropped,
    a_spinning_task_does_not_starve_timers,
    a_poller_runs_until_its_guard_is_dropped,
    a_semaphore_is_fair_and_survives_cancellation,
    a_notification_is_not_lost,
    a_mutex_excludes_across_waits,
    a_full_queue_holds_its_sender_back,
    threads_wake_each_other,
);

async fn deferred_work_follows_ready_tasks(_: Fixture) {
    let log = Rc::new(RefCell::new(Vec::new()));
    let note = |step| {
        let log = log.clone();
        move || log.borrow_mut().push(step)
    };
    defer(note(3));
    let (first, second) = (note(1), note(2));
    spawn(async move {
        first();
        spawn(async move { second() });
    });
    yield_now().await;
    assert_eq!(*log.borrow(), [1, 2, 3]);
}

async fn an_aborted_task_is_dropped(_: Fixture) {
    let (held, released) = oneshot::channel::<()>();
    let task = spawn(async move {
        let _held = held;
        pending::<()>().await;
    });
    yield_now().await;
    assert!(!task.is_finished());
    drop(task.abort_on_drop());
    assert_eq!(released.await, Err(oneshot::Closed));
    assert_eq!(spawn(async { 7 }).await, 7);
}

async fn a_spinning_task_does_not_starve_timers(_: Fixture) {
    let _spinner = spawn(poll_fn(|cx| {
        cx.waker().wake_by_ref();
        Poll::<()>::Pending
    }))
    .abort_on_drop();
    let start = now();
    assert_eq!(timeout(ms(2), pending::<()>()).await, Err(Elapsed));
    assert!(start.elapsed() >= ms(2));
    assert_eq!(timeout(std::time::Duration::MAX, sleep(ms(1))).await, Ok(()));
}

async fn a_poller_runs_until_its_guard_is_dropped(_: Fixture) {
    struct Countdown(Cell<u32>, Notify);
    impl Poller for Countdown {
        fn poll(&self) {
            self.0.set(self.0.get() - 1);
            if self.0.get() == 0 {
                self.1.notify_one();
            }
        }
        fn arm(&self) -> bool {
            false
        }
    }
    let countdown = Rc::new(Countdown(Cell::new(5), Notify::new()));
    let guard = register_poller(countdown.clone());
    countdown.1.notified().await;
    drop(guard);
    sleep(ms(1)).await;
    assert_eq!((countdown.0.get(), Rc::strong_count(&countdown)), (0, 1));
}

async fn a_semaphore_is_fair_and_survives_cancellation(_: Fixture) {
    let semaphore = Semaphore::new(4);
    let held = semaphore.acquire(3).await;
    let (large, small) = (spawn(semaphore.acquire(4)), spawn(semaphore.acquire(1)));
    yield_now().await;
    assert!(!small.is_finished() && semaphore.try_acquire(1).is_none());
    large.abort();
    let permit = small.await;
    assert_eq!(semaphore.available(), 0);
    drop(permit);
    let granted_too_late = spawn(semaphore.acquire(4));
    yield_now().await;
    drop(held);
    granted_too_late.abort();
    yield_now().await;
    assert_eq!(semaphore.available(), 4);
}

async fn a_notification_is_not_lost(_: Fixture) {
    let notify = Rc::new(Notify::new());
    let wait = |notify: Rc<Notify>| spawn(async move { notify.notified().await });
    let (first, second) = (wait(notify.clone()), wait(notify.clone()));
    yield_now().await;
    notify.notify_one();
    first.abort();
    second.await;
    let unpolled = notify.notified();
    notify.notify_all();
    unpolled.await;
    assert_eq!(timeout(ms(1), notify.notified()).await, Err(Elapsed));
}

async fn a_mutex_excludes_across_waits(_: Fixture) {
    let mutex = Rc::new(Mutex::new(Vec::new()));
    for task in 0..2 {
        let mutex = mutex.clone();
        spawn(async move {
            let mut log = mutex.lock().await;
            log.push(task);
            yield_now().await;
            log.push(task);
        });
    }
    yield_now().await;
    assert_eq!(*mutex.lock().await, [0, 0, 1, 1]);
}

async fn a_full_queue_holds_its_sender_back(_: Fixture) {
    let (sender, mut receiver) = mpsc::channel(1);
    sender.try_send(1).unwrap();
    assert_eq!(sender.try_send(2), Err(mpsc::TrySendError::Full(2)));
    spawn(async move { sender.send(2).await });
    yield_now().await;
    for expected in [Some(1), Some(2), None] {
        assert_eq!(receiver.recv().await, expected);
    }
}

async fn threads_wake_each_other(fixture: Fixture) {
    let (sender, mut receiver) = remote::channel(1);
    let sum = fixture.other_thread.spawn(move || async move {
        let mut sum = 0;
        while let Some(value) = receiver.recv().await {
            sum += value;
        }
        sum
    });
    for value in 0..500 {
        sender.send(value).await.unwrap();
    }
    drop(sender);
    assert_eq!(sum.await, Ok(124_750));
}
