//! Macros that declare C's structures, constants and functions, and load the functions at run time.
//! A test checks the structures and constants against C's headers.

/// Structures with C's layout. After `as` comes a field's path in C, where that differs.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident $is:tt $c:literal {
        $($field:ident $(as $path:literal)?: $type:ty,)*
    })*) => {
        $($(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: it has only integers, raw pointers and optional functions.
                unsafe { std::mem::zeroed() }
            }
        })*

        /// Assertions for the C compiler. A structure declared with `<=` is only a prefix of C's.
        #[cfg(test)]
        pub fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(claims.push(format!("{} {} sizeof(struct {})", size_of::<$name>(), stringify!($is), $c));
            $(let path = [$($path,)? stringify!($field)][0];
            if !path.starts_with("skipped") {
                let (at, bytes) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                claims.push(format!("offsetof(struct {}, {path}) == {at}", $c));
                claims.push(format!("sizeof(((struct {} *)0)->{path}) == {bytes}", $c));
            })*)*
            claims
        }
    };
}

/// Constants under C's names.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub fn value_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name),)*]
        }
    };
}

/// A library's functions, found by name when it is loaded. It is never unloaded.
macro_rules! functions {
    ($table:ident { $($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)* }

        impl $table {
            pub fn load(file: &std::path::Path) -> Result<Self, String> {
                let library = super::abi::Library::open(file)?;
                Ok(Self { $($name: {
                    let address = library.find(stringify!($name))?;
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    // SAFETY: this is the function's signature in the library's header.
                    unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(address) }
                },)* })
            }
        }
    };
}

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(super) use {constants, functions, structures};

/// A shared library that was opened with `dlopen`, and its path.
pub(super) struct Library<'a>(*mut c_void, &'a Path);

impl<'a> Library<'a> {
    pub(super) fn open(file: &'a Path) -> Result<Self, String> {
        let name = CString::new(file.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string, and rdma-core's initialisers need nothing of their caller.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            // SAFETY: after a failure it returns a C string, valid until this thread's next call.
            return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
        }
        Ok(Self(handle, file))
    }

    pub(super) fn find(&self, function: &str) -> Result<*mut c_void, String> {
        let name = CString::new(function).expect("an identifier");
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if address.is_null() {
            return Err(format!("{} is too old: it lacks {function}", self.1.display()));
        }
        Ok(address)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use crate::verbs::{mlx5_sys, sys};

    #[test]
    fn every_layout_and_constant_is_that_of_the_installed_headers() {
        let claims = [
            sys::layout_claims(),
            sys::value_claims(),
            sys::extended_claims(),
            mlx5_sys::layout_claims(),
            mlx5_sys::value_claims(),
        ];
        let mut source = "#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n".to_owned();
        for claim in claims.concat() {
            source += &format!("_Static_assert({claim}, \"{claim}\");\n");
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "`scripts/setup test` installs the headers");
    }
}
