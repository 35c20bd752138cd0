//! The in-flight region, which a VMM hands from one release's back end to the next.

use std::os::unix::fs::FileExt;

use vhost::vhost_user::message::VhostUserInflight;

use super::inflight::Region;
use crate::pinned::pins::{ADVICE, pinned};

#[test]
fn the_in_flight_region() {
    let create = || Region::create(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
    let (shape, file) = create();
    let region = Region::open(&shape, file.try_clone().unwrap()).unwrap();
    let mut record = region.record(1, 8).unwrap();
    record.recover(0x1110, &[]);
    [7, 2, 5, 3].into_iter().for_each(|head| record.taken(head));
    record.answering(2);
    record.answered(2, 0x1111);
    // The process dies after the guest has seen this answer.
    record.answering(5);
    let mut written = vec![0; shape.mmap_size.try_into().unwrap()];
    file.read_exact_at(&mut written, 0).unwrap();

    let (shape, file) = create();
    file.write_all_at(&pinned("vhost-user.v1.in-flight", &written), 0).unwrap();
    let mut record = Region::open(&shape, file).unwrap().record(1, 8).expect(ADVICE);
    assert_eq!(record.recover(0x1112, &[]), [7, 3], "{ADVICE}");
}
