//! A file that may hold a backend, and what became of it.

use std::fmt;
use std::path::PathBuf;

/// A library that was found or named. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// Where it is.
    pub path: PathBuf,
    /// How well it says that it suits this machine, if it was asked and has a score.
    pub score: Option<u32>,
    /// What became of it.
    pub fate: Fate,
    /// Its backend's name if it was loaded. Otherwise why not and, where there is one, the remedy.
    pub detail: String,
}

/// What became of a [`Candidate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// Its backend is in use.
    Loaded,
    /// Another build of the same backend was loaded.
    Superseded,
    /// Its score is 0.
    Unsupported,
    /// It could not be loaded.
    Failed,
    /// Its name says that it is not for Axletree, so it was not opened.
    Ignored,
    /// It was loaded, and then unloaded.
    Unloaded,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Fate::Loaded => "loaded",
            Fate::Superseded => "superseded",
            Fate::Unsupported => "unsupported",
            Fate::Failed => "failed",
            Fate::Ignored => "ignored",
            Fate::Unloaded => "unloaded",
        })
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let score = self.score.map(|score| format!(" (score {score})")).unwrap_or_default();
        write!(f, "{} {}{score}: {}", self.fate, self.path.display(), self.detail)
    }
}
