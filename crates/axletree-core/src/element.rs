//! The Rust types in which the host reads and writes tensors.

use crate::error::ensure;
use crate::{DType, Layout, Result};

/// A number that tensors are read and written as. A mismatch is an error, since nothing is converted.
///
/// | Type | Suits |
/// |---|---|
/// | `f32` | F32 |
/// | `u16` | the bits of F16 and BF16 |
/// | `i32`, `u32` | I32 |
/// | `i64`, `u64` | I64 |
/// | `u8` | the bytes of any tensor |
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {
        fn suits(dtype: crate::DType) -> bool;
    }
}

macro_rules! elements {
    ($($element:ty: $dtypes:pat),*) => {$(
        impl Element for $element {}

        impl sealed::Sealed for $element {
            fn suits(dtype: DType) -> bool {
                matches!(dtype, $dtypes)
            }
        }
    )*};
}
elements!(f32: DType::F32, u16: DType::F16 | DType::BF16, i32: DType::I32, u32: DType::I32, i64: DType::I64, u64: DType::I64, u8: _);

pub(crate) fn check<T: Element>(layout: &Layout) -> Result<()> {
    let name = std::any::type_name::<T>();
    ensure!(T::suits(layout.dtype()), "{layout} does not hold {name} values; convert them, or use u8 for its bytes");
    Ok(())
}
