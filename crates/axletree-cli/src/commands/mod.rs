//! One module for each command.

pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod devices;
pub(crate) mod embed;
pub(crate) mod exec;
pub(crate) mod install;
pub(crate) mod metadata;
pub(crate) mod perplexity;
pub(crate) mod plan;
pub(crate) mod plugin;
pub(crate) mod run;

use axletree::Cancel;
use clap::CommandFactory;

use crate::args::{Cli, Command};
use crate::failure::Result;
use crate::output::print;

pub(crate) fn dispatch(Cli { command, backends }: Cli, cancel: &Cancel) -> Result {
    if !matches!(
        command,
        Command::Metadata(_)
            | Command::Plugin(_)
            | Command::Exec(_)
            | Command::Completions { .. }
            | Command::Probe { .. }
            | Command::Render
            | Command::ProbeHost { .. }
    ) {
        backends.load(cancel)?;
    }
    match command {
        Command::Run(args) => run::run(&args, cancel),
        Command::Embed(args) => embed::run(&args, cancel),
        Command::Devices(args) => devices::run(&args),
        Command::Plan(args) => plan::run(&args, cancel),
        Command::Bench(args) => bench::run(&args, cancel),
        Command::Perplexity(args) => perplexity::run(&args, cancel),
        Command::Check(args) => check::run(&args, cancel),
        Command::Metadata(args) => metadata::run(&args),
        Command::Plugin(args) => plugin::run(&args),
        Command::Exec(args) => exec::run(&args),
        Command::Probe { library } => crate::probe::child(&library),
        Command::Render => crate::template::child(),
        Command::ProbeHost { folder } => install::probe(&folder),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "axletree", &mut script);
            print(String::from_utf8_lossy(&script))
        }
    }
}
