//! ggml's stock backends, on the systems where they can be loaded.

pub(crate) use axletree_ggml::{StockBackend, StockLibrary, inspect_cpu_host, on_fatal_error};
