//! The repair throttle and the scheduler together, on a modelled device.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::wire::{Class, Priority};
use cairn_reactor::sync::Semaphore;
use cairn_reactor::{sim::Sim, sleep, sleep_until, spawn};

use crate::schedule::{Direction, Scheduler};

const PIECE_BYTES: u32 = 512 << 10;
const SECONDS: u32 = 20;

/// Returns the MiB/s of repair, and the requests of four clients that never pause. The device
/// serves `parallelism` requests at once, each at 500 MB/s.
fn run(parallelism: usize, class: Option<Class>) -> (u32, u32) {
    Sim::new(1).block_on(async {
        let (scheduler, device) = (Scheduler::new(1 << 20, 400 << 20), Semaphore::new(parallelism));
        let counts = Rc::new([Cell::new(0), Cell::new(0)]);
        for class in [Class::Foreground; 4].into_iter().chain(class) {
            let (scheduler, device, counts) = (scheduler.clone(), device.clone(), counts.clone());
            let is_repair = class != Class::Foreground;
            let bytes = if is_repair { PIECE_BYTES } else { 32 << 10 };
            spawn(async move {
                loop {
                    if is_repair {
                        sleep_until(scheduler.throttle.reserve(class, bytes)).await;
                    }
                    let priority = Priority::from(class);
                    let _io_permit = scheduler.acquire(Direction::Read, priority, bytes).await;
                    let _device = device.acquire(1).await;
                    sleep(Duration::from_nanos(u64::from(bytes) * 2 + 200_000)).await;
                    counts[usize::from(is_repair)].update(|count| count + 1);
                }
            });
        }
        sleep(Duration::from_secs(SECONDS.into())).await;
        (counts[1].get() / 2 / SECONDS, counts[0].get())
    })
}

#[test]
fn repair_takes_what_clients_do_not_notice() {
    let (alone, (rate, requests)) = (run(8, None).1, run(8, Some(Class::Repair)));
    assert!(rate > 250 && requests * 100 > alone * 99, "{rate}, {requests} of {alone}");
}

#[test]
fn repair_yields_on_a_saturated_disk_but_less_for_a_last_copy() {
    let [(_, alone), ordinary, last] =
        [None, Some(Class::Repair), Some(Class::LastCopy)].map(|class| run(1, class));
    let shown = format!("{ordinary:?} and {last:?} against {alone}");
    assert!(ordinary.0 > 48 && ordinary.1 * 100 > alone * 70, "{shown}");
    assert!(last.0 > ordinary.0 * 3 / 2 && last.1 * 100 > alone * 33, "{shown}");
}
