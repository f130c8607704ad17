//! The types that tensors and collectives are made of.

use crate::sys;

/// A tensor's element.
///
/// # Safety
/// Every bit pattern is a value, there is no padding, the size is the dtype's, and the alignment is
/// at most a page.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// One of `covey/layout.h`'s.
    const DTYPE: sys::covey_dtype;
}

/// An element that a [`Group`](crate::Group) can reduce: its dtype is F64, F32, F16, BF16 or an
/// integer type.
pub trait Reducible: Element {}

/// The bits of an IEEE half-precision float. A reduction works in `f32`, and rounds once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16. A reduction works in `f32`, and rounds once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

macro_rules! elements {
    ($($type:ty = $dtype:ident,)*) => {
        $(unsafe impl Element for $type {
            const DTYPE: sys::covey_dtype = sys::$dtype as _;
        }
        impl Reducible for $type {})*
    };
}

elements! {
    u8 = COVEY_U8,
    u16 = COVEY_U16,
    u32 = COVEY_U32,
    u64 = COVEY_U64,
    i8 = COVEY_I8,
    i16 = COVEY_I16,
    i32 = COVEY_I32,
    i64 = COVEY_I64,
    F16 = COVEY_F16,
    Bf16 = COVEY_BF16,
    f32 = COVEY_F32,
    f64 = COVEY_F64,
}
