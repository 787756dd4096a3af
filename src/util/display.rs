//! `Display` for enums whose variants print as fixed words.

macro_rules! display {
    ($($type:ident { $($variant:ident => $text:literal),+ $(,)? })+) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text),+ })
            }
        }
    )+};
}

pub(crate) use display;
