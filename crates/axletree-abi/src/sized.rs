//! Reads the other side's structs, which may be shorter or longer than ours.

use std::mem::MaybeUninit;

use crate::raw::{AxletreeBackend, AxletreeBufferTable, AxletreeBufferType, AxletreeDevice, AxletreeFenceTable};
use crate::raw::{AxletreeNode, AxletreeProgram, AxletreeRun, AxletreeStreamTable};

/// # Safety
/// The struct starts with its size, and zero is a valid value of every field.
pub(crate) unsafe trait SizePrefixed: Sized {
    const SIZE: usize = size_of::<Self>();
}

macro_rules! size_prefixed {
    ($($name:ty),*) => {$(
        // SAFETY: it holds only numbers, bools, raw pointers and optional functions.
        unsafe impl SizePrefixed for $name {}
        const _: () = assert!(std::mem::offset_of!($name, size) == 0);
    )*};
}
size_prefixed!(AxletreeBackend, AxletreeBufferTable, AxletreeBufferType, AxletreeDevice, AxletreeFenceTable);
size_prefixed!(AxletreeNode, AxletreeProgram, AxletreeRun, AxletreeStreamTable);

/// A copy with zeros for the fields that the other side lacks: for all of them, if the pointer is null.
///
/// # Safety
/// The pointer is null, or leads to some version of a `T`.
pub(crate) unsafe fn read<T: SizePrefixed>(theirs: *const T) -> T {
    let mut ours = MaybeUninit::<T>::zeroed();
    // SAFETY: only bytes that both versions have are copied, in whole words so that no pointer is cut in two.
    unsafe {
        if let Some(&size) = theirs.cast::<usize>().as_ref() {
            let shared = size.min(T::SIZE) / size_of::<usize>() * size_of::<usize>();
            ours.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(theirs.cast(), shared);
        }
        ours.assume_init()
    }
}

/// # Safety
/// Unless `len` is 0, `start` leads to that many values, which live and stay unchanged for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}
