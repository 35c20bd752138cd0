//! Fuzzes the parser of a segment's checkpoints.

#![no_main]

use cairn_blockserver::fuzz::{checkpoint, checkpoint_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(checkpoint_seeds()), |data: &[u8]| {
    checkpoint(data);
});
