//! Registered files and buffers.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tempfile::NamedTempFile;

use super::*;
use crate::driver::Outcome;
use crate::{Buf, BufList, BufMut};

fn ring() -> Ring {
    Ring::new(Doorbell::new().unwrap()).unwrap()
}

fn disk() -> (NamedTempFile, Descriptor) {
    let scratch = NamedTempFile::new().unwrap();
    scratch.as_file().set_len(64 << 10).unwrap();
    let disk = file::open(scratch.path()).unwrap().0;
    (scratch, disk)
}

fn submit(ring: &mut Ring, token: usize, disk: &Descriptor, command: Command) -> Option<u32> {
    ring.submit(Token(token), Request::Disk(DiskRequest { disk: disk.clone(), command })).unwrap();
    ring.ops[token].as_ref().unwrap().file_index
}

fn write(data: impl Into<BufList>) -> Command {
    Command::Write { offset: 0, data: data.into(), durable: true }
}

fn finish(ring: &mut Ring) -> Vec<Outcome> {
    let mut completions = Vec::new();
    while ring.in_flight > 0 {
        ring.poll(None, &mut completions);
    }
    completions.into_iter().map(|(_, result)| result.unwrap()).collect()
}

fn first_byte(scratch: &NamedTempFile) -> u8 {
    let mut byte = [0];
    scratch.as_file().read_exact_at(&mut byte, 0).unwrap();
    byte[0]
}

fn has_linux_6_15(ring: &Ring) -> bool {
    let mut probe = io_uring::Probe::new();
    ring.ring.submitter().register_probe(&mut probe).unwrap();
    probe.is_supported(opcode::WritevFixed::CODE)
}

#[test]
fn an_index_names_its_disk_until_the_last_request_and_then_frees_it() {
    let (mut ring, [(old_file, old), (new_file, new)]) = (ring(), [disk(), disk()]);
    if !has_linux_6_15(&ring) {
        writeln!(io::stderr(), "\n*** SKIPPED: registered files need Linux 6.15 ***").ok();
        return;
    }
    ring.register(&old);
    assert_eq!(submit(&mut ring, 0, &old, write(Buf::copy_from(&[1; 4096]))), Some(0));
    // The kernel has not seen that entry yet.
    ring.unregister(&old);
    ring.register(&new);
    assert_eq!(submit(&mut ring, 1, &new, write(Buf::copy_from(&[2; 4096]))), Some(1));
    finish(&mut ring);
    assert_eq!((first_byte(&old_file), first_byte(&new_file)), (1, 2));
    assert_eq!(Arc::strong_count(&old), 1);
    let (third_file, third) = disk();
    ring.register(&third);
    assert_eq!(submit(&mut ring, 0, &third, write(Buf::copy_from(&[3; 4096]))), Some(0));
    finish(&mut ring);
    assert_eq!((first_byte(&old_file), first_byte(&third_file)), (1, 3));
}

#[test]
fn a_disk_is_unlocked_at_once_when_it_is_unregistered_or_its_ring_is_drained() {
    let mut ring = ring();
    for is_drained in [false, true] {
        let (scratch, disk) = disk();
        let other = File::open(scratch.path()).unwrap();
        ring.register(&disk);
        assert!(other.try_lock().is_err());
        if is_drained {
            ring.drain()
        } else {
            ring.unregister(&disk)
        }
        drop(disk);
        other.try_lock().unwrap();
    }
}

#[test]
fn a_disk_uses_its_descriptor_if_the_table_is_full_or_refused() {
    let (mut full, mut refused, (scratch, disk)) = (ring(), ring(), disk());
    for _ in 0..64 {
        full.register(&(Arc::new(tempfile::tempfile().unwrap()) as Descriptor));
    }
    // A ring has only one table.
    refused.ring.submitter().register_files(&[-1]).unwrap();
    for (fill, ring) in [(1, &mut full), (2, &mut refused)] {
        ring.register(&disk);
        assert_eq!(submit(ring, 0, &disk, write(Buf::copy_from(&[fill; 4096]))), None);
        finish(ring);
        ring.unregister(&disk);
        assert_eq!(first_byte(&scratch), fill);
    }
}

/// Writes and reads back one buffer, which stands for the pinned region. Returns whether the
/// entries were fixed ones.
fn round_trip(mut ring: Ring, may_register: bool) -> [bool; 2] {
    let (mut buf, (_scratch, disk)) = (BufMut::zeroed(16 << 10), disk());
    let start = buf.as_mut_ptr().expose_provenance();
    let region = start..start + buf.len();
    ring.buffers.may_register = Some(may_register);
    let run = |ring: &mut Ring, command| {
        let op = ring.ops[0].as_mut().unwrap();
        op.begin(Request::Disk(DiskRequest { disk: disk.clone(), command })).unwrap();
        // SAFETY: the buffer lives until the ring's last request has ended.
        unsafe { op.use_registered_buffer(&ring.ring.submitter(), &mut ring.buffers, &region) };
        let entry = op.entry(Token(0), &mut ring.zero_copy);
        let fixed = [opcode::ReadFixed::CODE, opcode::WriteFixed::CODE].map(u32::from);
        let is_fixed = fixed.contains(&entry.get_opcode());
        ring.backlog.push_back(entry);
        ring.in_flight += 1;
        (is_fixed, finish(ring).remove(0))
    };
    ring.ops.push(Some(InFlightOp::new()));
    fastrand::Rng::with_seed(1).fill(&mut buf);
    let (buf, elsewhere) = (buf.freeze(), Buf::copy_from(&[0; 4096]));
    let expected = buf[4096..].to_vec();
    assert!(!run(&mut ring, write(elsewhere)).0);
    assert!(!run(&mut ring, write(BufList::from_iter([buf.clone(), buf.clone()]))).0);
    let (wrote_fixed, _) = run(&mut ring, write(buf.slice(4096..)));
    let mut buf = buf.try_into_mut().unwrap();
    buf.truncate(expected.len());
    let (read_fixed, Outcome::Read(read)) = run(&mut ring, Command::Read { offset: 0, buf }) else {
        panic!()
    };
    assert!(*read == expected);
    [wrote_fixed, read_fixed]
}

#[test]
fn transfers_within_the_region_use_a_registered_buffer_unless_that_is_refused() {
    let has_sparse_tables = ring().ring.submitter().register_buffers_sparse(1).is_ok();
    assert_eq!(round_trip(ring(), true), [has_sparse_tables; 2]);
    assert_eq!(round_trip(ring(), false), [false; 2]);
    let refused = ring();
    // A ring has only one table.
    let _ = refused.ring.submitter().register_buffers_sparse(1);
    assert_eq!(round_trip(refused, true), [false; 2]);
}

#[test]
fn pinned_buffers_are_registered_wherever_they_lie_if_memory_may_be_locked() {
    // The tests share a process, so this is the region that the pool's tests ask for.
    crate::pin_buffers(128 << 20, 4, |_| Ok(())).unwrap();
    let (mut ring, (scratch, disk)) = (ring(), disk());
    let bufs = [(); 6].map(|()| BufMut::pinned(3 << 19).unwrap());
    let mut indexes = std::collections::BTreeSet::new();
    for (fill, mut buf) in (1..).zip(bufs) {
        buf.fill(fill);
        submit(&mut ring, 0, &disk, write(buf));
        let index = ring.ops[0].as_ref().unwrap().buffer_index;
        assert_eq!(Some(index.is_some()), ring.buffers.may_register);
        indexes.insert(index);
        finish(&mut ring);
        assert!(std::fs::read(scratch.path()).unwrap() == vec![fill; 3 << 19]);
    }
    assert!(indexes.len() > 1 || indexes.contains(&None));
}
