//! Structs that grow at their ends, so that a program and the library may differ in age.

use std::ffi::c_int;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::ptr;

use crate::arguments::{array, out_array};
use crate::error::{Code, MLX5D_ERR_UNSUPPORTED, Result, ensure, status};

/// Each byte of an option that is left at its default.
pub(crate) const UNSET: u8 = 0xff;
/// The largest struct that a caller may claim to have. More is taken for a mistake.
const LARGEST: usize = 4096;

/// # Safety
/// The struct must be integers with no padding.
pub(crate) unsafe trait Growing {
    /// The struct's size at its first release. Less is a mistake, such as the `sizeof` of a pointer.
    const FIRST_SIZE: usize;
    /// What the header calls the argument.
    const NAME: &str;
}

/// Implements [`Growing`], given the argument's name, its type and its first size.
macro_rules! growing {
    ($name:ident: $type:ty = $size:literal) => {
        // SAFETY: tests/c/abi.c has the compiler check for padding.
        unsafe impl $crate::revision::Growing for $type {
            const FIRST_SIZE: usize = $size;
            const NAME: &str = stringify!($name);
        }
    };
}

pub(crate) use growing;

pub(crate) fn check_size(size: usize, least: usize, fix: impl Display) -> Result {
    let is_valid = (least..=LARGEST).contains(&size) && size.is_multiple_of(4);
    ensure!(is_valid, "{size} is not the size of the struct: {fix}");
    Ok(())
}

/// Reads the caller's revision of some options. Fields that it lacks keep their defaults.
///
/// # Safety
/// Unless it is null, `options` must start with a `u32`, and have as many bytes as that says.
pub(crate) unsafe fn read<T: Growing>(options: *const T) -> Result<T> {
    let mut bytes = vec![UNSET; size_of::<T>()];
    if !options.is_null() {
        // SAFETY: passed on to the caller.
        let size = unsafe { options.cast::<u32>().read() } as usize;
        check_size(size, T::FIRST_SIZE, "call mlx5d_options_init with its sizeof")?;
        // SAFETY: passed on to the caller.
        let given = unsafe { array(options.cast::<u8>(), size, T::NAME) }?;
        let (known, newer) = given.split_at(size.min(bytes.len()));
        if newer.iter().any(|&byte| byte != UNSET) {
            let message = "an option is set that this release lacks: upgrade libmlx5direct";
            return Err(Code::new(MLX5D_ERR_UNSUPPORTED, message));
        }
        bytes[..known.len()].copy_from_slice(known);
    }
    // SAFETY: any bytes are a `T`.
    Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// The body of a query. It fills the caller's revision of `T`, with zeros in any newer fields.
///
/// # Safety
/// Unless it is null, `info` must have room for `size` bytes.
pub(crate) unsafe fn query<T: Growing>(
    info: *mut T,
    size: usize,
    get: impl FnOnce() -> Result<T>,
) -> c_int {
    status(|| {
        check_size(size, T::FIRST_SIZE, format_args!("pass sizeof(*{})", T::NAME))?;
        // SAFETY: passed on to the caller.
        let bytes = unsafe { out_array(info.cast::<u8>(), size, T::NAME) }?;
        let value = get()?;
        bytes.fill(MaybeUninit::new(0));
        let (from, known) = (ptr::from_ref(&value).cast(), size.min(size_of::<T>()));
        // SAFETY: both have that many bytes.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), known) };
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has gained its last field since its release.
    #[derive(Debug, PartialEq)]
    #[repr(C)]
    struct Grown([u32; 4]);

    growing!(grown: Grown = 12);

    #[test]
    fn an_older_program_gets_the_default_of_a_new_option() {
        let old = Grown([12, 1, 2, 0xbad]);
        // SAFETY: it has the 12 bytes that it says.
        assert_eq!(unsafe { read(&old) }.ok(), Some(Grown([12, 1, 2, u32::MAX])));
    }

    #[test]
    fn an_older_program_is_not_written_past_its_struct() {
        let mut old = Grown([7; 4]);
        // SAFETY: it has room for 12 bytes.
        assert_eq!(unsafe { query(&mut old, 12, || Ok(Grown([1, 2, 3, 4]))) }, 0);
        assert_eq!(old, Grown([1, 2, 3, 7]));
    }
}
