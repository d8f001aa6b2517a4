//! `--trace`: a timeline of every op and copy. It takes the place of an older file only once it is whole.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process;

use axletree::llm::Context;
use axletree::{Event, write_trace};

use crate::failure::{Failure, Result};
use crate::interrupt;

#[derive(Debug, clap::Args)]
pub(crate) struct TraceArgs {
    /// Write a Perfetto/Chrome trace, with a lane for each device; this slows the run
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// Where a trace goes, if one was asked for.
pub(crate) struct Trace<'a>(Option<&'a Path>);

impl TraceArgs {
    /// Fails before the work if the trace could not be written, or would destroy a model or one of `inputs`.
    pub(crate) fn prepare<P: AsRef<Path>>(&self, inputs: impl IntoIterator<Item = P>) -> Result<Trace<'_>> {
        if let Some(path) = &self.trace {
            check(path, inputs).map_err(|error| failure(path, error))?;
        }
        Ok(Trace(self.trace.as_deref()))
    }
}

impl Trace<'_> {
    pub(crate) fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    /// Traces `work`, even if it fails once it has run something.
    pub(crate) fn record<T>(self, context: &mut Context, work: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
        context.set_profiling(self.is_wanted());
        let result = work(context);
        let events = context.take_events();
        let written = if result.is_err() && events.is_empty() { Ok(()) } else { self.write(&events) };
        result.and_then(|value| written.map(|()| value))
    }

    pub(crate) fn write(self, events: &[Event]) -> Result {
        let _hold = interrupt::hold_exit();
        let Some(path) = self.0 else { return Ok(()) };
        let write = |file: &File| write_trace(events, file).map_err(io::Error::other);
        let written = if is_stream(path) {
            File::options().append(true).open(path).and_then(|file| write(&file))
        } else {
            Draft::beside(path).and_then(|draft| write(&draft.file).and_then(|()| draft.replace_target()))
        };
        written.map_err(|error| failure(path, error))
    }
}

fn check<P: AsRef<Path>>(path: &Path, inputs: impl IntoIterator<Item = P>) -> io::Result<()> {
    if is_stream(path) {
        return Ok(());
    }
    if let Ok(target) = path.canonicalize() {
        let mut start = Vec::new();
        File::options().read(true).write(true).open(&target)?.take(16).read_to_end(&mut start)?;
        let is_input = |input: &Path| input.canonicalize().is_ok_and(|input| input == target);
        let is_weights = matches!(start[..], [b'G', b'G', b'U', b'F', ..] | [_, _, _, _, 0, 0, 0, 0, b'{', ..]);
        let is_in_checkpoint = ["config.json", "tokenizer.json"].iter().all(|name| path.with_file_name(name).exists());
        if inputs.into_iter().any(|input| is_input(input.as_ref())) || is_input("/dev/stdin".as_ref()) {
            return Err(io::Error::other("it is an input of this command; choose another name"));
        }
        if is_weights || (is_in_checkpoint && !start.is_empty() && !start.starts_with(b"{\"traceEvents\"")) {
            return Err(io::Error::other("it is part of a model; choose another name"));
        }
    }
    Draft::beside(path).map(drop)
}

/// A pipe, a device or an open descriptor, which is written to and never replaced.
fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|stream| path.starts_with(stream))
        || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// A hidden file that is removed unless it replaces its target.
struct Draft {
    file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Draft {
    fn beside(target: &Path) -> io::Result<Draft> {
        // A link stays, and leads to the new trace.
        let target = target.canonicalize().unwrap_or_else(|_| target.to_owned());
        let path = target.with_file_name(format!(".axletree-trace-{}", process::id()));
        Ok(Draft { file: File::create(&path)?, path, target })
    }

    fn replace_target(self) -> io::Result<()> {
        if let Ok(old) = fs::metadata(&self.target) {
            self.file.set_permissions(old.permissions())?;
        }
        fs::rename(&self.path, &self.target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn failure(path: &Path, error: impl std::fmt::Display) -> Failure {
    Failure::Error(format!("cannot write the trace {}: {error}", path.display()))
}
