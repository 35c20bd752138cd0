//! The options of a mount.

/// Options for mounting a disk.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The unit of allocation, a power of two. It matters only when a blank disk is formatted.
    pub extent_bytes: u32,
    /// The disk is a sparse file, in which holes are punched for freed space.
    pub sparse: bool,
    /// The disk is a device, on which free space is discarded.
    pub discard: bool,
    /// A blank disk is formatted, rather than refused.
    pub format_blank: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { extent_bytes: 256 << 10, sparse: false, discard: false, format_blank: true }
    }
}
