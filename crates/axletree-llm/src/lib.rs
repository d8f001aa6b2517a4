//! Language and embedding models on any Axletree device.
//!
//! A [`ModelFile`] is opened, a [`Placement`] fits it to the devices, and loading that gives a [`Model`]. Threads share
//! the model, and each runs it through a [`Context`], a [`Pool`] or an [`Embedder`] of its own.

mod answer;
mod architectures;
mod batch;
mod cache;
mod checkpoint;
mod config;
mod context;
mod embedder;
mod errors;
mod files;
mod generation;
mod gguf;
mod grammar;
mod graph;
mod hadamard;
#[cfg(feature = "hub")]
mod hub;
mod hyperparameters;
mod inventory;
mod model;
mod model_file;
mod options;
mod perplexity;
mod placement;
mod pool;
mod pooling;
mod random;
mod rope;
mod runner;
mod sampler;
mod sampling_defaults;
mod stored;
mod tensor_source;
mod text;
mod weights;

pub use answer::{Ending, LogProbability};
pub use context::Context;
pub use embedder::Embedder;
pub use files::{decode_text, read_text};
pub use generation::Generation;
pub use gguf::gguf_metadata;
pub use grammar::Grammar;
#[cfg(feature = "hub")]
pub use hub::Hub;
pub use model::Model;
pub use model_file::ModelFile;
pub use options::{ModelOptions, SplitMode};
pub use placement::{DeviceUse, Placement};
pub use pool::{Generations, Piece, Pool, Sequence};
pub use sampler::{Sample, Sampler};
pub use tensor_source::TensorSource;
#[doc(hidden)]
pub use text::ChatJob;
pub use text::{ChatOptions, Message, TextStream, Tokenizer};
