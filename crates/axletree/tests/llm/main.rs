//! Language models, through the public API.

mod chat_options;
mod checkpoints;
mod conditions;
mod controls;
mod files;
mod generation;
mod grammars;
mod hub;
mod integrated;
mod oracle;
mod placement;
mod special_tokens;
mod splits;
mod support;
mod word_piece;
