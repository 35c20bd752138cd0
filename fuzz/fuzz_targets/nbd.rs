//! Fuzzes the NBD server's parser.

#![no_main]

use cairn_frontends::fuzz::{nbd, nbd_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(nbd_seeds()), |data: &[u8]| {
    nbd(data);
});
