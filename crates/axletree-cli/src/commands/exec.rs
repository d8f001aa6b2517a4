//! `axletree exec`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::{install, plugin};
use crate::failure::{Failure, Result};
use crate::output::{notice, status};
use crate::{interrupt, plugin_file, supervise};

/// Names the file to which the plugin adds the lines `loaded`, `refused REASON` and `ran`.
const REPORT: &str = "AXLETREE_PLUGIN_REPORT";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The plugin file [default: the one installed with this program]
    #[arg(long)]
    file: Option<PathBuf>,
    /// The program and its arguments, such as: -- llama-server -m model.gguf
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The programs that differ in how they take the plugin.
#[derive(Clone, Copy, PartialEq)]
enum Host {
    Ollama,
    Node,
    Python,
    Other,
}

impl Host {
    fn of(program: &Path) -> Host {
        match program.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "ollama" => Host::Ollama,
            "node" | "npm" | "npx" => Host::Node,
            name if name.starts_with("python") => Host::Python,
            _ => Host::Other,
        }
    }
}

pub(crate) fn run(args: &Args) -> Result {
    let (program, arguments) = (Path::new(&args.command[0]), &args.command[1..]);
    let (host, name, mut command) = (Host::of(program), program.display(), Command::new(program));
    let home = install::homes(program).into_iter().next();
    let libraries = match host {
        Host::Ollama => home.and_then(|home| install::library_folder(&home).ok()),
        Host::Node => env::current_dir()?.ancestors().find_map(install::node_library_folder),
        Host::Python | Host::Other => home,
    };
    let is_installed = libraries.as_ref().is_some_and(|folder| folder.join(plugin_file::CPU_BACKEND).exists());
    match (host, libraries) {
        _ if is_installed => {}
        (Host::Ollama | Host::Node, Some(folder)) => {
            let remedy = format!("run `axletree plugin install \"{}\"` once", folder.display());
            return Err(Failure::Error(format!("{name} takes Axletree only as its CPU backend; {remedy}")));
        }
        _ => offer_device(&mut command, &plugin_file::find(args.file.as_deref())?, arguments)?,
    }

    let report = tempfile::Builder::new().prefix("axletree-").tempfile()?.into_temp_path();
    // The program decides what Ctrl-C means.
    let _hold = interrupt::hold_exit();
    let code = supervise::run(command.args(arguments).env(REPORT, &report))
        .map_err(|error| Failure::Error(format!("cannot start {name} ({error}); check its name, or give its path")))?;
    if let Some(reason) = why_unused(&String::from_utf8_lossy(&fs::read(&report).unwrap_or_default()), host, code) {
        status(format_args!("warning: {name} ran nothing on Axletree: {reason}"));
    }
    drop(report);
    std::process::exit(code)
}

/// Most of llama.cpp's tools load the file only when a device is named. A device that the user has named stands.
fn offer_device(command: &mut Command, file: &Path, arguments: &[OsString]) -> Result {
    if let Some(other) = env::var_os("GGML_BACKEND_PATH").filter(|other| !other.is_empty() && other != file) {
        notice(format_args!("GGML_BACKEND_PATH holds one file, so {} is not loaded", other.display()));
    }
    command.env("GGML_BACKEND_PATH", file);
    // On Windows ggml reads that variable in the user's code page, which may lack a letter of the folder's name.
    if let (true, Some(folder), Some(name)) =
        (cfg!(windows) && !file.as_os_str().is_ascii(), file.parent(), file.file_name())
    {
        let search_path = env::var_os("PATH").unwrap_or_default();
        let folders = [folder.into()].into_iter().chain(env::split_paths(&search_path));
        command.env("PATH", env::join_paths(folders).map_err(std::io::Error::other)?).env("GGML_BACKEND_PATH", name);
    }
    let is_named = arguments.iter().any(|argument| argument == "-dev" || argument == "--device");
    if is_named || env::var_os("LLAMA_ARG_DEVICE").is_some() {
        return Ok(());
    }
    let best = plugin::device_names().into_iter().next();
    let best = best.ok_or_else(|| Failure::Error("no device can be used; `axletree devices` says why".into()))?;
    notice(format_args!("offering the device {best}; `axletree plugin` lists those that -dev can name"));
    command.env("LLAMA_ARG_DEVICE", &best);
    // Before ggml 1.0, `-dev` does not reach a vision tower.
    if env::var_os("MTMD_BACKEND_DEVICE").is_none() {
        command.env("MTMD_BACKEND_DEVICE", best);
    }
    Ok(())
}

fn why_unused(report: &str, host: Host, code: i32) -> Option<String> {
    let has = |event| report.lines().any(|line| line == event);
    if has("ran") {
        return None;
    }
    if let Some(reason) = report.lines().find_map(|line| line.strip_prefix("refused ")) {
        return Some(format!("the plugin stood aside: {reason}"));
    }
    let reason = match (has("loaded"), host) {
        (true, _) if code != 0 => "it loaded the plugin, but failed or was stopped before it computed anything there",
        (true, _) => {
            "it loaded the plugin, but gave it no work; either it computed nothing, or it chose another device, as \
             with -ngl 0, a -dev of your own, or a GPU beside which Axletree must be named with -dev"
        }
        (false, Host::Python) => "llama-cpp-python loads no plugin by itself; call `axletree.use_in_llama_cpp()` first",
        (false, Host::Ollama) => {
            "only `ollama serve` runs models, once it is asked to, and after `axletree plugin install FOLDER`"
        }
        (false, Host::Node) => "it loaded no plugin; run `axletree plugin install FOLDER` on the project's folder",
        (false, Host::Other) => {
            "it never loaded the plugin; either it ended before it looked for devices, or it does not call \
             ggml_backend_load_all, or the system could not load the file"
        }
    };
    Some(reason.into())
}
