//! From a model's name to a loaded model, with progress and notices on the way.

use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::sync::Mutex;

use axletree::Cancel;
use axletree::llm::{Hub, Model, ModelFile, ModelOptions, Placement};
use axletree::plugin::{Candidate, Fate};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::failure::{Failure, Result};
use crate::output::{notice, status};
use crate::values;

pub(crate) const RANDOM_PREFIX: &str = "random:";

/// What a command needs of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Headers,
    Weights,
    WeightsAndTokenizer,
}

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Downloads", about = None, long_about = None)]
pub(crate) struct HubArgs {
    /// The file to take from the repository (-hff)
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    /// An access token, in place of HF_TOKEN (-hft)
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only the cache
    #[arg(long)]
    offline: bool,
    /// Ask the hub even for a cached model, and download what has changed or is damaged
    #[arg(long, conflicts_with = "offline")]
    refresh: bool,
}

impl HubArgs {
    /// Opens a model, downloading it if need be. `random:SHAPE:TYPE` makes one up.
    pub(crate) fn open(&self, name: &OsStr, need: Need, cancel: &Cancel) -> Result<ModelFile> {
        // Only a path can be other than UTF-8.
        let Some(name) = name.to_str() else { return Ok(ModelFile::open(name)?) };
        if let Some(description) = name.strip_prefix(RANDOM_PREFIX) {
            let (shape, dtype) = description.split_once(':').unwrap_or((description, "Q8_0"));
            return Ok(ModelFile::random(shape, values::dtype(dtype).map_err(Failure::Error)?)?);
        }
        let name = self.hf_file.as_ref().map_or_else(|| name.to_owned(), |file| format!("{name}:/{file}"));
        let hub = self.hub(cancel);
        Ok(match need {
            Need::Headers => hub.inspect(&name),
            Need::Weights => hub.open(&name),
            Need::WeightsAndTokenizer => hub.screen(|file| file.tokenizer().map(drop)).open(&name),
        }?)
    }

    fn hub(&self, cancel: &Cancel) -> Hub {
        let current: Mutex<Option<ProgressBar>> = Mutex::new(None);
        let hub = Hub::default().refresh(self.refresh).cancel(cancel.clone()).progress(move |file, done, size| {
            let Ok(mut current) = current.lock() else { return };
            let bar = current.take().filter(|bar| bar.message() == file);
            current.insert(bar.unwrap_or_else(|| download_bar(file, size))).set_position(done);
        });
        let hub = self.hf_token.iter().fold(hub, Hub::token);
        if self.offline { hub.offline(true) } else { hub }
    }
}

/// Opens a model for a command that has no flags for downloads.
pub(crate) fn open(name: impl AsRef<OsStr>, cancel: &Cancel) -> Result<ModelFile> {
    HubArgs::default().open(name.as_ref(), Need::Weights, cancel)
}

fn download_bar(file: &str, size: u64) -> ProgressBar {
    // A bar draws nothing into a log.
    if !io::stderr().is_terminal() {
        status(format_args!("downloading {file} ({})", HumanBytes(size)));
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left");
    ProgressBar::new(size)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(file.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

pub(crate) fn place(file: &ModelFile, options: &ModelOptions) -> Result<Placement> {
    Ok(Placement::new(crate::backends::registry(), file, options)?)
}

pub(crate) fn load(placement: Placement) -> Result<Model> {
    placement.notices().iter().for_each(notice);
    // The notice of a missing GPU already gives every reason.
    let is_untold = |failed: &&Candidate| placement.notices().iter().all(|told| !told.contains(&failed.detail));
    let failed = crate::backends::plugins().candidates().filter(|candidate| candidate.fate == Fate::Failed);
    failed
        .filter(is_untold)
        .for_each(|failed| notice(format_args!("skipped {}: {}", failed.path.display(), failed.detail)));
    #[cfg(feature = "wgpu")]
    crate::capture::arm(&placement)?;
    Ok(placement.load()?)
}
