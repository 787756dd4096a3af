/// Defines a format of `$size` bytes, with each field's offset after its `@`. It asserts both, and
/// adds the byte conversions.
macro_rules! layout {
    (
        $(#[$meta:meta])*
        $name:ident[$size:literal] {
            $($(#[$doc:meta])* $field:ident @ $offset:literal: $type:ty,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)+
        }

        static_assertions::const_assert_eq!(size_of::<$name>(), $size);
        $(static_assertions::const_assert_eq!(memoffset::offset_of!($name, $field), $offset);)+

        impl $name {
            /// Reads the format from the bytes that the device sees.
            #[inline(always)]
            pub const fn from_bytes(bytes: [u8; $size]) -> Self {
                zerocopy::transmute!(bytes)
            }

            /// Returns the bytes that the device sees.
            #[inline(always)]
            pub const fn to_bytes(self) -> [u8; $size] {
                zerocopy::transmute!(self)
            }
        }

        impl Default for $name {
            /// All bytes zero.
            #[inline(always)]
            fn default() -> Self {
                Self::from_bytes([0; $size])
            }
        }
    };
}

/// Defines a one-byte code with named values. Unlike an enum, it keeps the values it cannot name.
macro_rules! codes {
    (
        $(#[$meta:meta])*
        $name:ident { $($(#[$doc:meta])* $code:ident = $value:literal, $text:expr;)+ }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$doc])* pub const $code: Self = Self($value);)+

            /// Returns what the code is called, if this crate knows it.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$code => Some($text),)+
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "unknown ({:#04x})", self.0),
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Defines a set of flags that keeps the bits it cannot name, and prints as `A | B`.
macro_rules! flags {
    ($(#[$meta:meta])* $name:ident: $int:ty { $($flags:tt)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name($int);

        bitflags::bitflags! {
            impl $name: $int {
                $($flags)+
                const _ = !0;
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                if self.is_empty() {
                    return f.write_str("none");
                }
                bitflags::parser::to_writer(self, f)
            }
        }
    };
}
