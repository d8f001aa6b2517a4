//! Language models of the Llama family on any Axletree device.
//!
//! A [`ModelFile`] is opened, a [`Placement`] fits it to the devices, and loading that gives a [`Model`]. Threads share
//! the model, and each runs it through a [`Context`] of its own.

mod answer;
mod checkpoint;
mod config;
mod context;
mod errors;
mod files;
mod generation;
mod gguf;
mod grammar;
mod graph;
mod hadamard;
#[cfg(feature = "hub")]
mod hub;
mod inventory;
mod model;
mod model_file;
mod options;
mod perplexity;
mod placement;
mod random;
mod rope;
mod sampler;
mod sampling_defaults;
mod stored;
mod text;
mod weights;

pub use answer::{Ending, LogProbability};
pub use context::Context;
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
pub use sampler::{Sample, Sampler};
#[doc(hidden)]
pub use text::ChatJob;
pub use text::{ChatOptions, Message, TextStream, Tokenizer};
