//! Structs of settings, whose fields are each a value or the default.

use std::ffi::{c_int, c_void};
use std::ptr;

use mlx5_direct::Mtu;

use crate::arguments::required;
use crate::error::{Code, Result, status};
use crate::revision::{UNSET, check_size};

/// The size of the smallest options struct. Less is a mistake, such as the `sizeof` of a pointer.
const SMALLEST: usize = 12;

/// Prepares any `struct mlx5d_*_options`: call it with `sizeof`, then assign the fields that you
/// want. It stores the size and sets all other bits, which leaves each field at its default.
///
/// Null options mean all the defaults. A library that is older than the header refuses options only
/// if a field that it does not know has been assigned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_options_init(options: *mut c_void, size: usize) -> c_int {
    status(|| {
        check_size(size, SMALLEST, "pass sizeof(*options)")?;
        let options = required(ptr::NonNull::new(options), "options")?;
        // SAFETY: the caller has `size` bytes there.
        unsafe {
            options.cast::<u8>().write_bytes(UNSET, size);
            options.cast::<u32>().write(size as u32);
        }
        Ok(())
    })
}

/// A type that a `uint32_t` option converts to.
pub(crate) trait Setting: Sized {
    /// The valid values, in words.
    const RANGE: &str;

    fn new(value: u32) -> Option<Self>;
}

macro_rules! settings {
    ($($type:ty: $range:literal, $new:expr;)+) => {$(
        impl Setting for $type {
            const RANGE: &str = $range;

            fn new(value: u32) -> Option<Self> {
                $new(value)
            }
        }
    )+};
}

settings! {
    bool: "0 or 1", |value| (value <= 1).then_some(value == 1);
    u8: "at most 255", |value| u8::try_from(value).ok();
    u16: "at most 65535", |value| u16::try_from(value).ok();
    u32: "a number", Some;
    usize: "a number", |value| Some(value as usize);
    Mtu: "256, 512, 1024, 2048 or 4096", Mtu::from_bytes;
}

pub(crate) fn convert<T: Setting>(value: u32, name: &str) -> Result<T> {
    T::new(value)
        .ok_or_else(|| Code::invalid(format!("`{name}` is {value}, but must be {}", T::RANGE)))
}

/// Returns `None` for a field that is at its default.
pub(crate) fn setting<T: Setting>(value: u32, name: &str) -> Result<Option<T>> {
    (value != u32::MAX).then(|| convert(value, name)).transpose()
}

/// Passes each of these fields that is set to the builder's method of the same name.
macro_rules! apply {
    ($builder:expr, $options:expr; $($field:ident)+) => {{
        let mut builder = $builder;
        $(if let Some(value) = $crate::options::setting($options.$field, stringify!($field))? {
            builder = builder.$field(value);
        })+
        builder
    }};
}

pub(crate) use apply;
