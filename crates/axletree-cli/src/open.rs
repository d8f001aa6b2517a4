//! From a model's name to a loaded model, with progress and notices on the way.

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

/// Opens a model, downloading it if need be. `random:SHAPE:TYPE` makes one up.
pub(crate) fn open(name: &str, cancel: &Cancel) -> Result<ModelFile> {
    if let Some(description) = name.strip_prefix(RANDOM_PREFIX) {
        let (shape, dtype) = description.split_once(':').unwrap_or((description, "Q8_0"));
        return Ok(ModelFile::random(shape, values::dtype(dtype).map_err(Failure::Error)?)?);
    }
    let current: Mutex<Option<ProgressBar>> = Mutex::new(None);
    let hub = Hub::default().cancel(cancel.clone()).progress(move |file, done, size| {
        let Ok(mut current) = current.lock() else { return };
        let bar = current.take().filter(|bar| bar.message() == file);
        current.insert(bar.unwrap_or_else(|| download_bar(file, size))).set_position(done);
    });
    Ok(hub.open(name)?)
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
