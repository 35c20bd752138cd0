//! Fuzzes the parser of the fabric's frames.

#![no_main]

use cairn_fabric::fuzz::{fabric_frames, fabric_frames_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(fabric_frames_seeds()), |data: &[u8]| {
    fabric_frames(data);
});
