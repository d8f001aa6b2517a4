//! Why a conversion was refused.

use std::fmt;

use crate::DType;

/// Why a conversion was refused: the type has no such conversion, or the lengths do not match. Nothing was written.
#[derive(Clone, Debug)]
pub struct Error(DType, Cause);

#[derive(Clone, Debug)]
enum Cause {
    NotReal,
    NoEncoder,
    Length { values: usize, bytes: usize },
}

impl Error {
    /// The type cannot be converted in the direction asked for.
    pub(crate) fn unsupported(dtype: DType) -> Error {
        Error(dtype, if dtype.is_integer() { Cause::NotReal } else { Cause::NoEncoder })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.0;
        match self.1 {
            Cause::NotReal => write!(f, "{dtype} holds whole numbers, not real values; use a float or quantized type"),
            Cause::NoEncoder => {
                write!(f, "{dtype} can be decoded but not encoded; use F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0 or Q5_1")
            }
            Cause::Length { values, bytes } => {
                let block = format_args!("{} values in {} bytes", dtype.block_len(), dtype.block_bytes());
                write!(f, "{values} values and {bytes} bytes are not the same whole number of {dtype} blocks ({block})")
            }
        }
    }
}

impl std::error::Error for Error {}

pub(crate) fn check_lengths(dtype: DType, values: usize, bytes: usize) -> Result<(), Error> {
    if dtype.row_bytes(values) == Some(bytes) { Ok(()) } else { Err(Error(dtype, Cause::Length { values, bytes })) }
}
