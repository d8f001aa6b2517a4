//! Why a command ended early, and its exit status.

use std::io;
use std::process::ExitCode;

use axletree::ErrorKind;

use crate::output::status;

pub(crate) const INTERRUPTED: u8 = 130;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub(crate) enum Failure {
    Error(String),
    Interrupted,
    /// Whoever read the results has had enough, as `head` does.
    OutputClosed,
}

impl Failure {
    pub(crate) fn report(self) -> ExitCode {
        match self {
            Failure::Error(message) => {
                status(format_args!("error: {message}"));
                ExitCode::FAILURE
            }
            Failure::Interrupted => ExitCode::from(INTERRUPTED),
            Failure::OutputClosed => ExitCode::SUCCESS,
        }
    }
}

impl From<axletree::Error> for Failure {
    fn from(error: axletree::Error) -> Failure {
        if error.kind() == ErrorKind::Cancelled { Failure::Interrupted } else { Failure::Error(error.to_string()) }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Failure::OutputClosed
        } else {
            Failure::Error(error.to_string())
        }
    }
}
