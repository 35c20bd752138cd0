//! Fuzzes the parser of USSFS's metadata.

#![no_main]

use cairn_ussfs::fuzz::{ussfs_metadata, ussfs_metadata_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(ussfs_metadata_seeds()), |data: &[u8]| {
    ussfs_metadata(data);
});
