//! `axletree plugin install` and `uninstall`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use axletree::{CpuBackend, Registry};

use crate::failure::{Failure, Result};
use crate::output::print_line;
use crate::plugin_file::{self, CPU_BACKEND, CPU_PREFIX, SUFFIX};

/// Where ggml's libraries are, from a program's own folder or from the top of its installation or source.
const PLACES: [&str; 8] = ["", "lib/ollama", "../lib/ollama", "bin", "build/bin", "build/bin/Release", "lib", "../lib"];
/// node-llama-cpp's name for this system.
const NODE_SYSTEM: &str = if cfg!(windows) { "win-x64" } else { "linux-x64" };
const PROGRAMS: [&str; 6] = ["ollama", "llama-server", "llama-cli", "llama-bench", "whisper-cli", "node"];

pub(crate) fn install(plugin: &Path, folder: &Path) -> Result {
    let folder = library_folder(folder)?;
    let behind = inspect(&folder).map_err(|reason| Failure::Error(format!("nothing was installed: {reason}")))?;
    let target = folder.join(CPU_BACKEND);
    plugin_file::copy(plugin, &target)?;
    print_line(format_args!(
        "installed {}\nThe program will use it from its next start, and {behind} for whatever Axletree declines.",
        target.display()
    ))
}

pub(crate) fn uninstall(folder: &Path) -> Result {
    let Some(file) =
        places(folder).map(|folder| folder.join(CPU_BACKEND)).find(|file| file.is_symlink() || file.exists())
    else {
        return print_line(format_args!("Axletree is not installed in {}", folder.display()));
    };
    fs::remove_file(&file).map_err(|error| plugin_file::cannot("remove", &file, &error))?;
    print_line(format_args!(
        "removed {}\nThe program will use its own CPU backend from its next start.",
        file.display()
    ))
}

/// Goes by file names alone, since the user has not chosen to run any of these.
pub(crate) fn list() -> Result {
    let homes = PROGRAMS.iter().flat_map(|program| homes(Path::new(program)));
    let starts = homes.flat_map(|home| [home.join("../lib"), home]).chain([env::current_dir()?]);
    let folders: BTreeSet<PathBuf> = starts.flat_map(|start| places(&start).collect::<Vec<_>>()).collect();
    let hosts: Vec<_> =
        folders.iter().map(|folder| (folder, stock_libraries(folder))).filter(|host| host.1 > 0).collect();
    for (folder, libraries) in &hosts {
        let state = match folder.join(CPU_BACKEND).exists() {
            true => "installed",
            false if *libraries == 1 => "has one CPU backend; if that is linked in, see `axletree plugin`",
            false => "not installed",
        };
        print_line(format_args!("{}: {state}", folder.display()))?;
    }
    let found =
        if hosts.is_empty() { "No ggml program was found on PATH or in this folder." } else { "Nothing was changed." };
    print_line(format_args!("{found} Name a program's folder: axletree plugin install FOLDER"))
}

/// What [`inspect`] runs.
pub(crate) fn probe(folder: &Path) -> Result {
    let cpu = Registry::new().with(CpuBackend::new()).device("CPU")?;
    let behind = axletree::plugin::inspect_cpu_host(folder, &cpu)?;
    print_line(behind.file_name().unwrap_or_default().display())
}

/// The stock library that would stand behind ours, or why ours would not be used. A child process runs the host's
/// libraries, where a crash does no harm.
fn inspect(folder: &Path) -> std::result::Result<String, String> {
    let mut command = Command::new(env::current_exe().map_err(|error| error.to_string())?);
    let output = command.arg("probe-host").arg(folder).output().map_err(|error| error.to_string())?;
    let [answer, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    match log.lines().find_map(|line| line.strip_prefix("error: ")) {
        _ if output.status.success() => Ok(answer.trim().to_owned()),
        Some(reason) => Err(reason.to_owned()),
        None => {
            Err(format!("the libraries in {} crashed ({}); reinstall the program", folder.display(), output.status))
        }
    }
}

/// The folders that hold a program of this name or path, in the order of `PATH`.
pub(super) fn homes(program: &Path) -> Vec<PathBuf> {
    let folders = match program.components().count() {
        1 => env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
        _ => vec![PathBuf::new()],
    };
    let files = folders
        .iter()
        .flat_map(|folder| ["", env::consts::EXE_EXTENSION].map(|end| folder.join(program).with_added_extension(end)));
    files.filter(|file| file.is_file()).filter_map(|file| Some(resolved(&file)?.parent()?.to_owned())).collect()
}

fn places(start: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let start = if start.is_file() { resolved(start).unwrap_or_default().with_file_name("") } else { start.into() };
    let folders = PLACES.map(|place| start.join(place)).into_iter().chain(node_places(&start));
    folders.filter_map(|folder| resolved(&folder))
}

/// From node-llama-cpp's package of binaries, or from a project that uses it.
fn node_places(start: &Path) -> [PathBuf; 3] {
    let package = format!("node_modules/@node-llama-cpp/{NODE_SYSTEM}");
    let packages = [start.into(), start.join(&package), start.join("node_modules/node-llama-cpp").join(&package)];
    packages.map(|package| package.join("bins").join(NODE_SYSTEM))
}

pub(super) fn node_library_folder(project: &Path) -> Option<PathBuf> {
    node_places(project).iter().find_map(|folder| resolved(folder))
}

/// The one spelling of a path that exists, without the `\\?\` that Windows puts before it.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    let plain = path.to_str().and_then(|path| path.strip_prefix(r"\\?\")).map(PathBuf::from);
    Some(plain.filter(|plain| plain.is_absolute()).unwrap_or(path))
}

fn stock_libraries(folder: &Path) -> usize {
    let names =
        folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name.starts_with(CPU_PREFIX) && name.ends_with(SUFFIX) && name != CPU_BACKEND).count()
}

pub(super) fn library_folder(folder: &Path) -> Result<PathBuf> {
    places(folder).find(|folder| stock_libraries(folder) > 0).ok_or_else(|| {
        Failure::Error(format!(
            "{} holds no {CPU_PREFIX}*{SUFFIX}; name the folder that does, or see `axletree plugin` if the program has none",
            folder.display()
        ))
    })
}
