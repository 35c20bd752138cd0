//! Copying volumes to and from raw images and backup streams.
//!
//! A reader or a writer can block for any time, so it gets a thread of its own, and the reactor
//! stays free to keep requests in flight and the attachment alive.

mod container;
mod export;
mod image;
mod import;
mod output;
#[cfg(test)]
mod pinned;
mod record;
mod restore;
mod stream;
mod temp_file;

pub use container::Container;
pub use export::{Export, ExportFormat, Exported};
pub use image::Input;
pub use import::{Import, ImportFormat, Imported};
pub use output::{Output, OutputFile};
pub use stream::StreamError;

/// Part of the name of the staging volume, which an import fills and then clones.
pub const STAGING_MARK: &str = ".importing-";

/// The most data in one record, which is also one request to the cluster.
const RECORD_BYTES_MAX: usize = 1 << 20;
/// The most records in flight to the cluster, and also the most queued between the threads.
const RECORDS_IN_FLIGHT: usize = 32;
