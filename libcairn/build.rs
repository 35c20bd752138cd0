//! Tells the linker what a shared library needs.

fn main() {
    // The number rises with any change that breaks a program built against an earlier header.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcairn.so.0");
    // The library's threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
