//! Takes ggml's log, which would otherwise go to stderr.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};

use super::api::Handle;
use crate::abi::{Level, text};

thread_local!(static COMPLAINTS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) });

/// ggml's log callback.
pub(super) unsafe extern "C" fn forward(level: c_int, line: *const c_char, _: Handle) {
    // SAFETY: ggml passes a C string.
    let line = unsafe { text(line) }.trim();
    let _ = std::panic::catch_unwind(|| {
        if level != Level::Warning as c_int && level != Level::Error as c_int {
            tracing::debug!("ggml: {line}");
        } else if COMPLAINTS.with_borrow_mut(|kept| kept.as_mut().map(|kept| kept.push(line.into()))).is_none() {
            tracing::warn!("ggml: {line}");
        }
    });
}

/// Also gives the warnings and errors that ggml logged on this thread meanwhile, which is all it says of a failure.
pub(super) fn with_complaints<T>(call: impl FnOnce() -> T) -> (T, Vec<String>) {
    COMPLAINTS.set(Some(Vec::new()));
    (call(), COMPLAINTS.take().unwrap_or_default())
}
