//! Errors and text, in both directions.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use axletree_core::{Error, ErrorKind, Result};

use crate::raw::*;

const STATUSES: [(AxletreeStatus, ErrorKind); 9] = [
    (AXLETREE_FAILED, ErrorKind::Backend),
    (AXLETREE_INVALID_INPUT, ErrorKind::InvalidInput),
    (AXLETREE_NOT_FOUND, ErrorKind::NotFound),
    (AXLETREE_IO, ErrorKind::Io),
    (AXLETREE_UNSUPPORTED, ErrorKind::Unsupported),
    (AXLETREE_OUT_OF_MEMORY, ErrorKind::OutOfMemory),
    (AXLETREE_CANCELLED, ErrorKind::Cancelled),
    (AXLETREE_BAD_INDEX, ErrorKind::BadIndex),
    (AXLETREE_DEVICE_LOST, ErrorKind::DeviceLost),
];

impl AxletreeMessage {
    pub(crate) fn new() -> AxletreeMessage {
        AxletreeMessage { text: [0; _] }
    }

    /// Its text, which need be neither UTF-8 nor terminated.
    pub(crate) fn get(&self) -> String {
        let bytes: Vec<u8> = self.text.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
        if bytes.is_empty() { "the plugin gave no reason".into() } else { String::from_utf8_lossy(&bytes).into() }
    }

    pub(crate) fn set(&mut self, text: &str) {
        let text = c_string(&text[..text.floor_char_boundary(self.text.len() - 1)]);
        for (slot, &byte) in self.text.iter_mut().zip(text.as_bytes_with_nul()) {
            *slot = c_char::from_ne_bytes([byte]);
        }
    }
}

/// Calls a plugin's function.
pub(crate) fn call(function: impl FnOnce(*mut AxletreeMessage) -> AxletreeStatus) -> Result<()> {
    let mut message = AxletreeMessage::new();
    match function(&raw mut message) {
        AXLETREE_OK => Ok(()),
        AXLETREE_CANCELLED => Err(Error::cancelled()),
        status => {
            let kind = STATUSES.iter().find(|known| known.0 == status).map_or(ErrorKind::Backend, |known| known.1);
            Err(Error::new(kind, message.get()))
        }
    }
}

/// Calls a function that may decline, and says whether it did the work.
pub(crate) fn attempt(function: impl FnOnce(*mut AxletreeMessage) -> AxletreeStatus) -> Result<bool> {
    match call(function) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
        result => result.map(|()| true),
    }
}

/// Does work for the other side, into which no panic may unwind.
pub(crate) fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(Error::new(ErrorKind::Backend, format_args!("the backend panicked: {}", text.unwrap_or("no message"))))
    })
}

/// Does work for the host, and tells it how that went.
pub(crate) fn answer(message: *mut AxletreeMessage, work: impl FnOnce() -> Result<()>) -> AxletreeStatus {
    let Err(error) = caught(work) else { return AXLETREE_OK };
    // SAFETY: every caller passes on the host's message, which is ours for the length of the call.
    if let Some(message) = unsafe { message.as_mut() } {
        message.set(&error.to_string());
    }
    STATUSES.iter().find(|known| known.1 == error.kind()).map_or(AXLETREE_FAILED, |known| known.0)
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// # Safety
/// The pointer is null or a C string.
pub(crate) unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn across(work: impl FnOnce() -> Result<()>) -> Error {
        call(|message| answer(message, work)).unwrap_err()
    }

    #[test]
    fn an_error_keeps_its_kind_and_its_text() {
        for (_, kind) in STATUSES {
            let error = across(|| Err(Error::new(kind, "the run was cancelled")));
            assert_eq!((error.kind(), error.to_string().as_str()), (kind, "the run was cancelled"));
        }
        assert_eq!(across(|| panic!("{} is odd", 7)).to_string(), "the backend panicked: 7 is odd");
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        let error = across(|| Err(Error::new(ErrorKind::Io, format!("\0{}", "層".repeat(400)))));
        assert_eq!(error.to_string(), format!(" {}", "層".repeat(340)));
    }

    #[test]
    fn an_unknown_status_and_an_unterminated_text_are_read() {
        assert_eq!(call(|_| -5).unwrap_err().kind(), ErrorKind::Backend);
        assert_eq!(AxletreeMessage { text: [b'x' as c_char; _] }.get().len(), 1024);
    }
}
