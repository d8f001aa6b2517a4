//! Language models, through the public API.

mod files;
mod generation;
mod hub;
mod oracle;
mod placement;
mod splits;
mod support;
