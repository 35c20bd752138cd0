//! The macro for messages and stored records of fixed layout.

/// Declares structures of fixed layout without padding.
macro_rules! fixed {
    ($($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name { $($fields)* }
    )*};
}
pub(crate) use fixed;
