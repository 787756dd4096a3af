//! Checking what C passes in, and handing results out.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::time::Duration;

use crate::error::{Code, Result, status};

/// The longest array, since counts are returned as an `int`. A negative count converts to more.
const LONGEST: usize = c_int::MAX as usize;

#[cold]
#[inline(never)]
fn null(name: &str) -> Code {
    Code::invalid(format!("`{name}` is null"))
}

#[cold]
#[inline(never)]
fn too_long(name: &str, count: usize) -> Code {
    Code::invalid(format!("`{name}` cannot have {count} entries: pass at most INT_MAX"))
}

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

#[inline(always)]
fn span<T>(first: *mut T, count: usize, name: &str) -> Result<NonNull<[T]>> {
    match NonNull::new(first) {
        Some(first) if count <= LONGEST => Ok(NonNull::slice_from_raw_parts(first, count)),
        Some(_) => Err(too_long(name, count)),
        None if count == 0 => Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)),
        None => Err(null(name)),
    }
}

/// # Safety
/// Unless it is null, `first` must point to `count` entries that outlive the result.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { span(first.cast_mut(), count, name)?.as_ref() })
}

/// # Safety
/// As for [`array()`], and nothing else may use the entries meanwhile.
#[inline(always)]
pub(crate) unsafe fn out_array<'a, T>(
    first: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { span(first.cast(), count, name)?.as_mut() })
}

/// The body of a call that makes a handle.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> c_int {
    status(|| {
        required(out, "out")?.write(Box::into_raw(Box::new(make()?)));
        Ok(())
    })
}

pub(crate) fn destroy<T>(handle: Option<Box<T>>) {
    status(|| {
        drop(handle);
        Ok(())
    });
}

pub(crate) fn raw<T, V>(handle: Option<&T>, get: impl FnOnce(&T) -> *mut c_void) -> *mut V {
    handle.map_or(ptr::null_mut(), get).cast()
}

/// A C string, cut to fit.
pub(crate) fn text<const N: usize>(text: &str) -> [c_char; N] {
    let mut out = [0; N];
    out[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    out
}

pub(crate) fn timeout(milliseconds: c_int) -> Duration {
    u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis)
}
