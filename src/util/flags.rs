//! Public sets of flags. Those of `bitflags` would put its traits and iterators in our API.

macro_rules! flags {
    ($(#[$doc:meta])* $name:ident: $int:ty { $($(#[$about:meta])* $flag:ident = $bits:expr;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name($int);

        impl $name {
            $($(#[$about])* pub const $flag: Self = Self($bits);)+

            /// No flag.
            #[inline(always)]
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Every flag that has a name in this release.
            #[inline(always)]
            pub const fn all() -> Self {
                Self($(Self::$flag.0)|+)
            }

            /// Whether it has no flag.
            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Whether it has all the flags of `other`.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Whether it has any flag of `other`.
            #[inline]
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// The flags of both: `|` for constants.
            #[inline]
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// Adds or removes the flags of `other`.
            #[inline]
            pub const fn set(&mut self, other: Self, on: bool) {
                self.0 = if on { self.0 | other.0 } else { self.0 & !other.0 };
            }
        }

        impl std::ops::BitOr for $name {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                self.union(other)
            }
        }

        impl std::ops::BitOrAssign for $name {
            #[inline]
            fn bitor_assign(&mut self, other: Self) {
                self.set(other, true);
            }
        }

        impl FromIterator<Self> for $name {
            fn from_iter<I: IntoIterator<Item = Self>>(flags: I) -> Self {
                flags.into_iter().fold(Self::empty(), Self::union)
            }
        }

        impl std::ops::Sub for $name {
            type Output = Self;

            #[inline]
            fn sub(mut self, other: Self) -> Self {
                self.set(other, false);
                self
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut set = f.debug_set();
                $(if self.contains(Self::$flag) {
                    set.entry(&format_args!(stringify!($flag)));
                })+
                if !Self::all().contains(*self) {
                    set.entry(&format_args!("{:#x}", self.0 & !Self::all().0));
                }
                set.finish()
            }
        }
    };
}

pub(crate) use flags;
