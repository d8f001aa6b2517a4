//! Element types and ggml's block formats.

mod dtype;

pub use dtype::DType;
