//! The one error type of every Axletree crate.

use std::fmt;
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, shape or option makes no sense.
    InvalidInput,
    /// A model file is damaged or is not a model.
    InvalidModel,
    /// A file, device or name does not exist.
    NotFound,
    /// Reading, writing or downloading failed.
    Io,
    /// The request is valid, but this device or version cannot do it.
    Unsupported,
    /// Memory ran out, or would.
    OutOfMemory,
    /// The run's [`Cancel`](crate::Cancel) fired.
    Cancelled,
    /// A row or expert index in a tensor's data is out of range.
    BadIndex,
    /// The device is gone and must be opened again.
    DeviceLost,
    /// A backend or its driver failed.
    Backend,
}

/// A failure, with a message that names the cause and, where there is one, the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error { kind, message: message.to_string().into() }
    }

    /// The error that a cancelled run returns.
    pub fn cancelled() -> Error {
        Error::new(ErrorKind::Cancelled, "the run was cancelled")
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same error, with `subject` and a colon before its message.
    #[must_use]
    pub fn context(self, subject: impl fmt::Display) -> Error {
        Error::new(self.kind, format_args!("{subject}: {}", self.message))
    }

    /// Names the device, unless the run was only cancelled.
    pub(crate) fn on_device(self, name: &str) -> Error {
        if self.kind == ErrorKind::Cancelled { self } else { self.context(name) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<axletree_quant::Error> for Error {
    fn from(error: axletree_quant::Error) -> Error {
        Error::new(ErrorKind::InvalidInput, error)
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::new($crate::ErrorKind::InvalidInput, format_args!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {ensure, invalid};
