//! Tests of what the model accepts and rejects.

use super::*;

const CELL: usize = 2;

fn write(history: &mut History, cell: usize, queue: Tick, began: Tick) -> Change {
    let cells = cell..cell + 1;
    let change = Change { promised: cells.clone(), cells, zeros: false, queue, began };
    history.begin(&change);
    change
}

fn sees(history: &mut History, write: Option<Tick>, began: Tick) -> bool {
    history.observe(CELL..CELL + 1, cells::content(write, CELL), began..began + 1).is_ok()
}

#[test]
fn an_acknowledgement_outdates_what_came_before() {
    let mut history = History::blank(4);
    let change = write(&mut history, CELL, 1, 10);
    assert!(sees(&mut history, None, 11) && !sees(&mut history, Some(9), 13));
    history.acknowledge(&change, 20);
    assert!(sees(&mut history, None, 19), "this read began before the acknowledgement");
    assert!(!sees(&mut history, None, 21) && sees(&mut history, Some(10), 23));
}

#[test]
fn only_one_queue_orders_concurrent_writes() {
    for (queue, first_may_win) in [(1, false), (2, true)] {
        let mut history = History::blank(4);
        let both = [write(&mut history, CELL, 1, 10), write(&mut history, CELL, queue, 11)];
        both.iter().for_each(|change| history.acknowledge(change, 20));
        assert_eq!(sees(&mut history, Some(10), 21), first_may_win);
    }
}

#[test]
fn an_unanswered_write_cannot_appear_once_it_is_fenced_and_seen_missing() {
    let mut history = History::blank(4);
    write(&mut history, CELL, 1, 10);
    history.fence(20);
    assert!(sees(&mut history, None, 21) && !sees(&mut history, Some(10), 23));
}

#[test]
fn a_snapshot_holds_a_prefix_of_dependent_writes() {
    for (first, second, consistent) in [
        (None, None, true),
        (Some(10), None, true),
        (Some(10), Some(12), true),
        (None, Some(12), false),
    ] {
        let mut history = History::blank(4);
        for (cell, began) in [(2, 10), (3, 12)] {
            let change = write(&mut history, cell, 1, began);
            history.acknowledge(&change, began + 1);
        }
        let bytes = [cells::content(first, 2), cells::content(second, 3)].concat();
        assert_eq!(
            history.cut(5).observe(2..4, &bytes).is_ok(),
            consistent,
            "{first:?} {second:?}"
        );
    }
}
