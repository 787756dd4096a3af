//! Macros for C declarations. Each macro also lists its declarations for `header_check`.

/// Declares C structs. `= "path"` names a field as C nests it, and `= ""` marks padding for skipped
/// fields. A closing `">="` marks a struct that only the library allocates, whose tail is left out.
macro_rules! c_structs {
    ($(struct $name:ident { $($field:ident $(= $path:literal)?: $type:ty,)* } $($tail:literal)?;)+) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers, optional function pointers
                    // and aggregates of those, for all of which zero is a value.
                    unsafe { std::mem::zeroed() }
                }
            }

            #[cfg(test)]
            impl super::header_check::CType for $name {
                fn spelling() -> String {
                    concat!("struct ", stringify!($name)).to_owned()
                }
            }
        )+

        /// C expressions that hold if these structs match the headers.
        #[cfg(test)]
        pub(super) fn struct_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                let relation = [$($tail,)? "=="][0];
                claims.push(format!("sizeof({name}) {relation} {}", size_of::<$name>()));
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    let span = memoffset::span_of!($name, $field);
                    claims.extend(super::header_check::field(name, path, span));
                )*
            )+
            claims
        }
    };
}

/// Declares C constants.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        /// C expressions that hold if these constants match the headers.
        #[cfg(test)]
        pub(super) fn constant_claims() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)+)+]
        }
    };
}

/// Declares a library's functions, each at the symbol version that matches our structs. The
/// `optional` functions are newer than the oldest supported rdma-core.
macro_rules! c_library {
    (
        $(#[$doc:meta])*
        struct $library:ident from $file:literal in $package:literal {
            $($version:literal fn $name:ident($($argument:ty),*) -> $result:ty;)+
        } optional {
            $($late_version:literal fn $late:ident($($late_argument:ty),*) -> $late_result:ty;)*
        }
    ) => {
        $(#[$doc])*
        pub struct $library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)+
            $(pub $late: Option<unsafe extern "C" fn($($late_argument),*) -> $late_result>,)*
        }

        impl $library {
            /// Loads the library on the first call.
            ///
            /// # Errors
            /// `MissingLibrary` if the library is not installed, or is too old.
            pub fn get() -> $crate::error::Result<&'static Self> {
                static LOADED: OnceLock<Result<$library, String>> = OnceLock::new();
                let loaded = match LOADED.get() {
                    Some(loaded) => loaded,
                    None => {
                        let loaded = Loaded::open($file).and_then(|library| Self::bind(&library));
                        // A lack of descriptors may pass, so that failure is not kept.
                        $crate::sys::os::spare_descriptors(loaded.is_err().into()).map_err(|error| {
                            $crate::error::Error::os(concat!("load ", $file), error)
                        })?;
                        LOADED.get_or_init(|| loaded)
                    }
                };
                loaded.as_ref().map_err(|why| missing($file, why, $package))
            }

            fn bind(library: &Loaded) -> Result<Self, String> {
                // SAFETY: each symbol has the declared type at that version. A test checks the
                // types against the installed headers.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name), $version)?,)+
                        $($late: library.function(stringify!($late), $late_version).ok(),)*
                    })
                }
            }

            /// C expressions that hold if these prototypes match the headers.
            #[cfg(test)]
            pub(super) fn claims() -> Vec<String> {
                use super::header_check::{CType, prototype};
                vec![
                    $(prototype(stringify!($name), <$result>::spelling(), &[$(<$argument>::spelling()),*]),)+
                    $(prototype(stringify!($late), <$late_result>::spelling(), &[$(<$late_argument>::spelling()),*]),)*
                ]
            }
        }
    };
}
