//! `--trace`: a timeline of every op and copy.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use axletree::llm::Context;
use axletree::{Event, write_trace};

use crate::failure::{Failure, Result};

#[derive(Debug, clap::Args)]
pub(crate) struct TraceArgs {
    /// Write a Perfetto/Chrome trace, with a lane for each device; this slows the run
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// A trace file, if one was asked for. It is created at once, so that a bad path fails before the work.
pub(crate) struct Trace<'a>(Option<(&'a Path, File)>);

impl TraceArgs {
    pub(crate) fn create(&self) -> Result<Trace<'_>> {
        let create = |path| File::create(path).map(|file| (path, file)).map_err(|error| failure(path, error));
        Ok(Trace(self.trace.as_deref().map(create).transpose()?))
    }
}

impl Trace<'_> {
    pub(crate) fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    /// Traces `work`, even if it fails.
    pub(crate) fn record<T>(self, context: &mut Context, work: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
        context.set_profiling(self.is_wanted());
        let result = work(context);
        let written = self.write(&context.take_events());
        result.and_then(|value| written.map(|()| value))
    }

    pub(crate) fn write(self, events: &[Event]) -> Result {
        let Some((path, file)) = self.0 else { return Ok(()) };
        let mut writer = BufWriter::new(file);
        write_trace(events, &mut writer).map_err(|error| failure(path, error))?;
        writer.flush().map_err(|error| failure(path, error))
    }
}

fn failure(path: &Path, error: impl std::fmt::Display) -> Failure {
    Failure::Error(format!("cannot write the trace {}: {error}", path.display()))
}
