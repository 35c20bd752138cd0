//! Fuzzes the replay of USSFS's write-ahead area.

#![no_main]

use cairn_ussfs::fuzz::{ussfs_write_ahead, ussfs_write_ahead_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(ussfs_write_ahead_seeds()), |data: &[u8]| {
    ussfs_write_ahead(data);
});
