//! Language models, through the public API.

mod checkpoints;
mod conditions;
mod files;
mod generation;
mod hub;
mod oracle;
mod placement;
mod special_tokens;
mod splits;
mod support;
