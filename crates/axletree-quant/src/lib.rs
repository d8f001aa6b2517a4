//! Element types and ggml's block formats.
//!
//! Bytes are little-endian, as in GGUF files, and need no alignment.
//!
//! ```
//! use axletree_quant::{DType, decode, encode};
//!
//! let values: Vec<f32> = (0..32).map(|i| i as f32).collect();
//! let mut block = [0; DType::Q8_0.block_bytes()];
//! encode(DType::Q8_0, &values, &mut block)?;
//! let mut decoded = [0.0; 32];
//! decode(DType::Q8_0, &block, &mut decoded)?;
//! assert!((decoded[20] - 20.0).abs() < 0.125);
//! # Ok::<(), axletree_quant::Error>(())
//! ```

#![forbid(unsafe_code)]

mod decode;
mod dtype;
mod encode;
mod error;
mod random;

pub use decode::{FP4_LEVELS, IQ4_LEVELS, can_decode, codebook, decode};
pub use dtype::DType;
pub use encode::{can_encode, encode};
pub use error::Error;
pub use random::fill_random;
