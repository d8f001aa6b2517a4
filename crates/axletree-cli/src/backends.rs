//! The command's registry: the built-in backends, the plugins that pass a probe, and RPC servers.

use std::sync::OnceLock;
use std::time::Duration;

use axletree::plugin::{self, Plugins};
use axletree::{Cancel, Registry};

use crate::failure::{Failure, Result};
use crate::output::status;
use crate::probe;

static LOADED: OnceLock<(Plugins, Registry)> = OnceLock::new();

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Backends", about = None, long_about = None)]
#[group(id = "backends")]
pub(crate) struct Args {
    /// Add the devices of these ggml RPC servers. The protocol has no authentication: use it on a trusted network
    #[arg(long, global = true, value_name = "HOST:PORT", value_delimiter = ',')]
    rpc: Vec<String>,
    /// Skip a plugin that takes longer than this to load in a child process; 0 loads plugins without that trial
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 30)]
    probe_timeout: u16,
    /// Record the model's first run on a Metal device in a .gputrace file, for Xcode; needs MTL_CAPTURE_ENABLED=1
    #[cfg(feature = "wgpu")]
    #[arg(long, global = true, value_name = "FILE")]
    gpu_capture: Option<std::path::PathBuf>,
}

impl Args {
    /// Only the commands that use devices call this, so that the others open no library.
    pub(crate) fn load(&self, cancel: &Cancel) -> Result {
        #[cfg(feature = "wgpu")]
        self.gpu_capture.iter().for_each(|file| crate::capture::request(file));
        plugin::on_fatal_error(|error| {
            status(format_args!("error: {error}"));
            std::process::exit(1);
        });
        let mut plugins = match Duration::from_secs(self.probe_timeout.into()) {
            Duration::ZERO => Plugins::new(),
            limit => Plugins::new().screen(move |library| probe::screen(library, limit)),
        };
        plugins.load_all();
        if cancel.is_cancelled() {
            return Err(Failure::Interrupted);
        }
        self.rpc.iter().try_for_each(|server| plugins.connect(server.trim()))?;
        LOADED.get_or_init(|| with_registry(plugins));
        Ok(())
    }
}

fn with_registry(plugins: Plugins) -> (Plugins, Registry) {
    let registry = plugin::registry(&plugins);
    (plugins, registry)
}

fn loaded() -> &'static (Plugins, Registry) {
    LOADED.get_or_init(|| with_registry(Plugins::new()))
}

pub(crate) fn plugins() -> &'static Plugins {
    &loaded().0
}

pub(crate) fn registry() -> &'static Registry {
    &loaded().1
}
