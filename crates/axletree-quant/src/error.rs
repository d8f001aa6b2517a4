//! Why a conversion was refused.

use crate::DType;

/// Why a conversion was refused. Nothing was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The type holds indices.
    #[error("{0} holds whole numbers, not real values; use a float or quantized type")]
    NotReal(DType),
    /// The type can be read but not written.
    #[error("{0} can be decoded but not encoded; use F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0 or Q5_1")]
    NoEncoder(DType),
    /// The two slices are not the same whole number of blocks.
    #[error("{values} values and {bytes} bytes are not the same whole number of {dtype} blocks ({} values in {} bytes)",
        dtype.block_len(), dtype.block_bytes())]
    Length {
        /// The type asked for.
        dtype: DType,
        /// How many values there are.
        values: usize,
        /// How many bytes there are.
        bytes: usize,
    },
}

pub(crate) fn check_lengths(dtype: DType, values: usize, bytes: usize) -> Result<(), Error> {
    if dtype.row_bytes(values) == Some(bytes) { Ok(()) } else { Err(Error::Length { dtype, values, bytes }) }
}
