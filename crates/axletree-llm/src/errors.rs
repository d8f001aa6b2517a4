//! Shorthands for the errors this crate raises.

use std::fmt::Display;
use std::io;
use std::path::Path;

use axletree_core::{Error, ErrorKind};

pub(crate) fn invalid_model(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidModel, message)
}

pub(crate) fn invalid_input(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn unsupported(message: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

pub(crate) fn not_found(message: impl Display) -> Error {
    Error::new(ErrorKind::NotFound, message)
}

/// `action` is a verb, such as "open".
pub(crate) fn io_error(action: &str, path: &Path, error: &io::Error) -> Error {
    let kind = if error.kind() == io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
    Error::new(kind, format!("cannot {action} {}: {error}", path.display()))
}

pub(crate) fn warn_unknown_keys(keys: &[&str]) {
    const SHOWN: usize = 8;
    if !keys.is_empty() {
        tracing::warn!("the model has keys that are unknown, and are ignored: {:?}", &keys[..keys.len().min(SHOWN)]);
    }
}

pub(crate) fn missing_tensor(name: &str) -> Error {
    invalid_model(format!("the tensor {name} is missing"))
}
