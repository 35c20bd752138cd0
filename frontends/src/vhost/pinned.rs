//! Pins the formats that a VMM passes between releases of the back end: the in-flight region, and
//! the notes in the used ring.

use std::os::unix::fs::FileExt;

use vhost::vhost_user::message::VhostUserInflight;

use super::{
    inflight::InFlightRegion,
    request_order::tests::{LAYOUT, memory},
    ring::Ring,
};
use crate::pinned::pins::{ADVICE, pinned};

#[test]
fn the_in_flight_region() {
    let create = || InFlightRegion::create(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
    let (shape, file) = create();
    let region = InFlightRegion::open(&shape, file.try_clone().unwrap()).unwrap();
    let mut record = region.record(1, 8).unwrap();
    record.find_unanswered(0x1110, &[]);
    [7, 2, 5, 3].into_iter().for_each(|head| record.mark_taken(head));
    record.begin_answer(2);
    record.finish_answer(2, 0x1111);
    // The process dies after the guest has seen this answer.
    record.begin_answer(5);
    let mut written = vec![0; shape.mmap_size.try_into().unwrap()];
    file.read_exact_at(&mut written, 0).unwrap();

    let (shape, file) = create();
    file.write_all_at(&pinned("vhost-user.v1.in-flight", &written), 0).unwrap();
    let mut record = InFlightRegion::open(&shape, file).unwrap().record(1, 8).expect(ADVICE);
    assert_eq!(record.find_unanswered(0x1112, &[]), [7, 3], "{ADVICE}");
}

#[test]
fn the_notes_in_a_used_ring_and_its_ticket() {
    let memory = memory();
    let offered = [0, 4, 7, 2, 5, 3u16].map(u16::to_le_bytes);
    memory.write(LAYOUT.available, offered.as_flattened()).unwrap();
    let mut ring = Ring::new(&memory, LAYOUT, 0, None).unwrap();
    ring.begin(&memory).unwrap();
    while ring.pop(&memory).unwrap().is_some() {}
    ring.push(&memory, 5, 1).unwrap();
    let mut written = [0; 70];
    memory.read(LAYOUT.used, &mut written).unwrap();

    memory.write(LAYOUT.used, &pinned("vhost-user.v2.used-ring", &written)).unwrap();
    pinned("vhost-user.v2.ticket", &LAYOUT.ticket(&memory).unwrap().value.to_le_bytes());
    let mut ring = Ring::new(&memory, LAYOUT, 1, None).unwrap();
    ring.begin(&memory).expect(ADVICE);
    let found = std::iter::from_fn(|| ring.pop_inherited().or_else(|| ring.pop(&memory).unwrap()));
    assert_eq!(found.collect::<Vec<_>>(), [2, 7, 3], "{ADVICE}");
}
