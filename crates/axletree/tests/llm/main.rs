//! Language models, through the public API.

mod architectures;
mod chat_options;
mod checkpoints;
mod conditions;
mod controls;
mod embeddings;
mod files;
mod generation;
mod grammars;
mod hub;
mod integrated;
mod oracle;
mod placement;
mod pool;
mod special_tokens;
mod splits;
mod support;
mod tensor_source;
mod word_piece;
