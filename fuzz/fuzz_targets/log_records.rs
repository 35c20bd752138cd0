//! Fuzzes the parser of the records in a segment's log.

#![no_main]

use cairn_blockserver::fuzz::{log_records, log_records_seeds};

libfuzzer_sys::fuzz_target!(init: cairn_fuzz::sow(log_records_seeds()), |data: &[u8]| {
    log_records(data);
});
