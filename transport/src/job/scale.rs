//! The arithmetic of an accumulate. The origin scales, and the target adds.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The factor of an [accumulate](super::Job::accumulate), whose type is that of the elements.
/// Integers wrap. A complex number is its real and its imaginary part.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Scale {
    I32(i32),
    I64(i64),
    F32(f32),
    F64(f64),
    Complex32([f32; 2]),
    Complex64([f64; 2]),
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),+) => {$(
        impl From<$type> for Scale {
            fn from(factor: $type) -> Self {
                Self::$variant(factor)
            }
        }
    )+};
}

conversions!(i32 => I32, i64 => I64, f32 => F32, f64 => F64, [f32; 2] => Complex32, [f64; 2] => Complex64);

/// What the target adds. Complex numbers add as pairs of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Number {
    I32,
    I64,
    F32,
    F64,
}

impl Scale {
    pub(super) fn number(self) -> Number {
        match self {
            Self::I32(_) => Number::I32,
            Self::I64(_) => Number::I64,
            Self::F32(_) | Self::Complex32(_) => Number::F32,
            Self::F64(_) | Self::Complex64(_) => Number::F64,
        }
    }

    /// The size of an element in bytes.
    pub(super) fn size(self) -> usize {
        match self {
            Self::Complex32(_) | Self::Complex64(_) => 2 * self.number().size(),
            _ => self.number().size(),
        }
    }

    pub(super) fn apply(self, bytes: &mut [u8]) {
        match self {
            Self::I32(factor) => map(bytes, |x: i32| x.wrapping_mul(factor)),
            Self::I64(factor) => map(bytes, |x: i64| x.wrapping_mul(factor)),
            Self::F32(factor) => map(bytes, |x: f32| x * factor),
            Self::F64(factor) => map(bytes, |x: f64| x * factor),
            Self::Complex32([a, b]) => {
                map(bytes, |[x, y]: [f32; 2]| [a * x - b * y, a * y + b * x])
            }
            Self::Complex64([a, b]) => {
                map(bytes, |[x, y]: [f64; 2]| [a * x - b * y, a * y + b * x])
            }
        }
    }
}

impl Number {
    pub(super) fn size(self) -> usize {
        match self {
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub(super) fn add(self, sums: &mut [u8], terms: &[u8]) {
        match self {
            Self::I32 => zip(sums, terms, i32::wrapping_add),
            Self::I64 => zip(sums, terms, i64::wrapping_add),
            Self::F32 => zip(sums, terms, |sum: f32, term| sum + term),
            Self::F64 => zip(sums, terms, |sum: f64, term| sum + term),
        }
    }
}

fn map<T: FromBytes + IntoBytes + Immutable>(bytes: &mut [u8], change: impl Fn(T) -> T) {
    for element in bytes.chunks_exact_mut(size_of::<T>()) {
        if let Ok(value) = T::read_from_bytes(element) {
            element.copy_from_slice(change(value).as_bytes());
        }
    }
}

fn zip<T: FromBytes + IntoBytes + Immutable>(
    sums: &mut [u8],
    terms: &[u8],
    add: impl Fn(T, T) -> T,
) {
    for (sum, term) in sums.chunks_exact_mut(size_of::<T>()).zip(terms.chunks_exact(size_of::<T>()))
    {
        if let (Ok(old), Ok(term)) = (T::read_from_bytes(sum), T::read_from_bytes(term)) {
            sum.copy_from_slice(add(old, term).as_bytes());
        }
    }
}
