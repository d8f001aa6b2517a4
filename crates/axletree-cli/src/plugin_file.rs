//! The library that ggml programs load: its names, where it was installed, and how it is built.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::failure::{Failure, Result};
use crate::output::{print_line, status};

/// Under this name it offers devices.
pub(crate) const DEVICES: &str = if cfg!(windows) { "ggml-axletree.dll" } else { "libggml-axletree.so" };
/// Under this one it is a CPU backend.
pub(crate) const CPU_BACKEND: &str = if cfg!(windows) { "ggml-cpu-axletree.dll" } else { "libggml-cpu-axletree.so" };
pub(crate) const CPU_PREFIX: &str = if cfg!(windows) { "ggml-cpu" } else { "libggml-cpu" };
pub(crate) const SUFFIX: &str = if cfg!(windows) { ".dll" } else { ".so" };

const PACKAGE: &str = "axletree-llama-plugin";

/// The file that the user has named, or else the one that came with this program.
pub(crate) fn find(named: Option<&Path>) -> Result<PathBuf> {
    let remedy = "`axletree plugin build` makes the plugin, and needs no other step";
    if let Some(file) = named {
        let missing = || Failure::Error(format!("there is no {}; name another file or none; {remedy}", file.display()));
        return Some(std::path::absolute(file)?).filter(|file| file.is_file()).ok_or_else(missing);
    }
    let home = own_folder()?;
    let beside = [DEVICES.into(), built_name()].map(|name| home.join(name));
    let in_wheel = python_packages(&home).map(|packages| packages.join("axletree").join(DEVICES));
    beside.into_iter().chain(in_wheel).find(|file| file.is_file()).ok_or_else(|| {
        Failure::Error(format!(
            "{} has no {DEVICES}, since `cargo install` installs no library; {remedy}",
            home.display()
        ))
    })
}

fn own_folder() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    // macOS gives the link by which the program was started.
    let program = if cfg!(unix) { program.canonicalize()? } else { program };
    Ok(program.parent().unwrap_or(&program).into())
}

/// Cargo allows no hyphen in a library's name.
fn built_name() -> String {
    format!("{}ggml_axletree{}", consts::DLL_PREFIX, consts::DLL_SUFFIX)
}

/// Where pip may have put the packages of a wheel whose commands went to `scripts`.
fn python_packages(scripts: &Path) -> impl Iterator<Item = PathBuf> {
    let prefix = scripts.parent().unwrap_or(scripts);
    let libraries = ["lib", "lib64"].map(|name| prefix.join(name));
    let entries = libraries.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
    let versions = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
    let roots: Vec<PathBuf> = versions.map(|entry| entry.path()).chain([prefix.join("Lib"), prefix.into()]).collect();
    // `pip install --target` puts them in the prefix itself.
    roots.into_iter().flat_map(|root| ["site-packages", "dist-packages", ""].map(|name| root.join(name)))
}

/// `axletree plugin build`: the library gets this program's profile and features.
pub(crate) fn build(source: Option<&Path>) -> Result {
    let source = source.or(Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2)).unwrap_or(Path::new("."));
    let manifest = source.join("crates").join(PACKAGE).join("Cargo.toml");
    if !manifest.is_file() {
        let remedy = "name a checkout of Axletree: `axletree plugin build FOLDER`";
        return Err(Failure::Error(format!("{} does not hold the plugin's source; {remedy}", source.display())));
    }
    let (installed, scratch) = (own_folder()?.join(DEVICES), tempfile::tempdir()?);
    // Better now than after minutes of building.
    tempfile::tempfile_in(own_folder()?).map_err(|error| cannot("write", &installed, &error))?;
    let target = env::var_os("CARGO_TARGET_DIR").map_or(scratch.path().into(), PathBuf::from);
    let (profile, folder) = if cfg!(debug_assertions) { ("dev", "debug") } else { ("release", "release") };
    let features = [("cuda", cfg!(feature = "cuda")), ("wgpu", cfg!(feature = "wgpu"))];
    let features: Vec<_> = features.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect();

    status(format_args!("building the plugin from {}", source.display()));
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--locked", "--profile", profile, "--no-default-features", "--features", &features.join(",")]);
    cargo.arg("--manifest-path").arg(manifest).arg("--target-dir").arg(&target).env_remove("CARGO_BUILD_TARGET");
    match cargo.status() {
        Ok(status) if status.success() => copy(&target.join(folder).join(built_name()), &installed)?,
        Ok(status) => return Err(Failure::Error(format!("the build failed ({status}); Cargo says why above"))),
        Err(error) => return Err(Failure::Error(format!("cannot start cargo ({error}); put it on PATH"))),
    }
    print_line(format_args!("installed {}", installed.display()))
}

/// A running host keeps the old file, and one that starts meanwhile never sees half of the new.
pub(crate) fn copy(plugin: &Path, target: &Path) -> Result {
    let partial = target.with_file_name(format!(".axletree-{}", std::process::id()));
    fs::copy(plugin, &partial).and_then(|_| fs::rename(&partial, target)).map_err(|error| {
        let _ = fs::remove_file(&partial);
        cannot("write", target, &error)
    })
}

pub(crate) fn cannot(verb: &str, file: &Path, error: &io::Error) -> Failure {
    // Windows keeps a loaded library from being replaced.
    let first = if cfg!(windows) { "close the programs that use it, and " } else { "" };
    Failure::Error(format!("cannot {verb} {} ({error}); {first}run this as the folder's owner", file.display()))
}
