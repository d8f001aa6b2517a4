//! `axletree plugin install` and `uninstall`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use axletree::{CpuBackend, Registry};

use crate::failure::{Failure, Result};
use crate::output::print_line;

const FILE: &str = "libggml-cpu-axletree.so";
/// Where ggml's libraries are, from a program's own folder or from the top of its installation or source.
const PLACES: [&str; 8] = ["", "lib/ollama", "../lib/ollama", "bin", "build/bin", "lib", "../lib", "bins/linux-x64"];
const PROGRAMS: [&str; 6] = ["ollama", "llama-server", "llama-cli", "llama-bench", "whisper-cli", "node"];

pub(crate) fn install(plugin: &Path, folder: &Path) -> Result {
    let folder = library_folder(folder)?;
    let behind = inspect(&folder).map_err(|reason| Failure::Error(format!("nothing was installed: {reason}")))?;
    // A running host keeps the old file, and one that starts meanwhile never sees half of the new.
    let (partial, target) = (folder.join(format!(".axletree-{}", std::process::id())), folder.join(FILE));
    fs::copy(plugin, &partial).and_then(|_| fs::rename(&partial, &target)).map_err(|error| {
        let _ = fs::remove_file(&partial);
        Failure::Error(format!("cannot write {} ({error}); run this as the folder's owner", target.display()))
    })?;
    print_line(format_args!(
        "installed {}\nThe program will use it from its next start, and {behind} for whatever Axletree declines.",
        target.display()
    ))
}

pub(crate) fn uninstall(folder: &Path) -> Result {
    let Some(file) = places(folder).map(|folder| folder.join(FILE)).find(|file| file.is_symlink() || file.exists())
    else {
        return print_line(format_args!("Axletree is not installed in {}", folder.display()));
    };
    fs::remove_file(&file).map_err(|error| {
        Failure::Error(format!("cannot remove {} ({error}); run this as the folder's owner", file.display()))
    })?;
    print_line(format_args!(
        "removed {}\nThe program will use its own CPU backend from its next start.",
        file.display()
    ))
}

/// Goes by file names alone, since the user has not chosen to run any of these.
pub(crate) fn list() -> Result {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let programs = env::split_paths(&search_path).flat_map(|folder| PROGRAMS.map(|name| folder.join(name)));
    let homes = programs.filter_map(|program| Some(program.canonicalize().ok()?.parent()?.to_owned()));
    let starts = homes.flat_map(|home| [home.join("../lib"), home]).chain([env::current_dir()?]);
    let folders: BTreeSet<PathBuf> = starts.flat_map(|start| places(&start).collect::<Vec<_>>()).collect();
    let hosts: Vec<_> =
        folders.iter().map(|folder| (folder, stock_libraries(folder))).filter(|host| host.1 > 0).collect();
    for (folder, libraries) in &hosts {
        let state = match folder.join(FILE).exists() {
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

fn places(start: &Path) -> impl Iterator<Item = PathBuf> {
    let start =
        if start.is_file() { start.canonicalize().unwrap_or_default().with_file_name("") } else { start.into() };
    let packages = [
        "",
        "node_modules/@node-llama-cpp/linux-x64",
        "node_modules/node-llama-cpp/node_modules/@node-llama-cpp/linux-x64",
    ];
    let all = packages.into_iter().flat_map(move |package| PLACES.map(|place| start.join(package).join(place)));
    all.filter_map(|folder| folder.canonicalize().ok())
}

fn stock_libraries(folder: &Path) -> usize {
    let names =
        folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name.starts_with("libggml-cpu") && name.ends_with(".so") && name != FILE).count()
}

fn library_folder(folder: &Path) -> Result<PathBuf> {
    places(folder).find(|folder| stock_libraries(folder) > 0).ok_or_else(|| {
        Failure::Error(format!(
            "{} holds no libggml-cpu*.so; name the folder that does, or see `axletree plugin` if the program has none",
            folder.display()
        ))
    })
}
