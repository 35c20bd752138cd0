//! The shared memory of a link, as releases laid it out. Its rings hold frames as TCP does.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use super::region::{RING_BYTES, Region};
use super::rings::{DATA, ROOM};
use super::{LAYOUT_VERSION, socket_for};
use crate::pinned::pins::{ADVICE, pinned};

#[test]
fn the_counters_and_the_rings() {
    let memory = Region::create().unwrap();
    let [caller, callee] = [false, true].map(|creator| Region::map(&memory, creator).unwrap());
    let sides = [
        (&caller, &callee, [0x1112, 0x2122, DATA], b"from the caller."),
        (&callee, &caller, [0x3132, 0x4142, ROOM], b"from the callee."),
    ];
    // The text wraps around, which shows both ends of each ring.
    let position = 3 * RING_BYTES as u64 - 8;
    for (writer, reader, values, text) in sides {
        let (ours, theirs) = (writer.ours(), reader.theirs());
        for (counter, value) in [&ours.written, &ours.read, &ours.waits_for].iter().zip(values) {
            counter.0.store(value, Relaxed);
        }
        writer.write(position, text);
        let found = [&theirs.written, &theirs.read, &theirs.waits_for];
        let mut read = [0; 16];
        reader.read(position, &mut read);
        assert_eq!((found.map(|it| it.0.load(Relaxed)), &read), (values, text), "{ADVICE}");
    }

    let file = File::from(memory);
    let length = file.metadata().unwrap().len();
    let mut bytes = vec![0; length.try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    // The length, then the offset and the value of each word that is not zero.
    let mut words = length.to_le_bytes().to_vec();
    for (offset, word) in (0u64..).step_by(8).zip(bytes.chunks(8)) {
        if word != [0; 8] {
            words.extend([&offset.to_le_bytes(), word].concat());
        }
    }
    pinned("shm.v1.region", &words);
}

#[test]
fn the_socket_over_which_it_is_passed() {
    let (_, address) = socket_for(0x0112_1314_1516_1718).unwrap();
    pinned("shm.v1.socket-name", address.abstract_name().unwrap());
    pinned("shm.v1.version", &LAYOUT_VERSION);
}
