//! Tries a library in a child process, where a crash or a hang does no harm.

use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use axletree::plugin::Plugins;
use axletree::{Error, ErrorKind, Registry};
use wait_timeout::ChildExt;

/// Not 0 or 1, with which a library might end the process itself.
const SURVIVED: i32 = 86;

/// Does what the parent is about to. An ordinary error is left for the parent to meet and report.
pub(crate) fn child(library: &Path) -> ! {
    let mut plugins = Plugins::new();
    let _ = plugins.load_file(library);
    let registry = plugins.register(Registry::new());
    registry.devices();
    std::process::exit(SURVIVED)
}

pub(crate) fn screen(library: &Path, limit: Duration) -> axletree::Result<()> {
    let reason = match run_child(library, limit) {
        Ok(Some(status)) if status.code() == Some(SURVIVED) => return Ok(()),
        Ok(Some(status)) => format!("it crashed while loading ({status}); rebuild or remove it"),
        Ok(None) => format!("it did not load within {} s; remove it, or raise --probe-timeout", limit.as_secs()),
        Err(error) => format!("no process could be started to try it ({error}); --probe-timeout 0 skips that"),
    };
    Err(Error::new(ErrorKind::Backend, reason))
}

/// `None` if the child had to be stopped.
fn run_child(library: &Path, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child =
        command.arg("probe").arg(library).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let status = child.wait_timeout(limit)?;
    if status.is_none() {
        child.kill()?;
        // One that is stuck in a driver may never end.
        child.wait_timeout(Duration::from_secs(1))?;
    }
    Ok(status)
}
