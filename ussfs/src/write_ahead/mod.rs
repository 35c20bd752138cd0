//! The write-ahead area, which lets the small appends of many chunks share one device write.
//!
//! The area is a ring of records. A commit puts the appends to packed chunks in one record, and
//! keeps their bytes in memory. A later write-back takes many appends of one chunk to its extents
//! at once, and so frees their records. A mount replays the records that were not yet free.
//!
//! A write-back may rewrite a partial page that an earlier one wrote. The ring then has all that
//! the page held, so a power cut that tears the page loses nothing. `docs/internals/ussfs.md`
//! has the format and the rules of replay.

pub(crate) mod batch;
pub(crate) mod format;
pub(crate) mod packed;
pub(crate) mod replay;
pub(crate) mod ring;
