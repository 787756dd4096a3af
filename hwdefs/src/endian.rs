//! Big-endian integers with their natural alignment.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! big_endian {
    ($name:ident, $int:ty) => {
        #[doc = concat!("A `", stringify!($int), "` stored most significant byte first.")]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name($int);

        impl $name {
            /// Converts from host order.
            #[inline(always)]
            pub const fn new(value: $int) -> Self {
                Self(value.to_be())
            }

            /// Converts to host order.
            #[inline(always)]
            pub const fn get(self) -> $int {
                <$int>::from_be(self.0)
            }

            /// Wraps a value that is big-endian already.
            #[inline(always)]
            pub const fn from_raw(raw: $int) -> Self {
                Self(raw)
            }

            /// Returns the stored bits, unswapped.
            #[inline(always)]
            pub const fn raw(self) -> $int {
                self.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.get())
            }
        }
    };
}

big_endian!(Be16, u16);
big_endian!(Be32, u32);
big_endian!(Be64, u64);
