//! `axletree plugin`

use std::path::{Path, PathBuf};

use super::install;
use crate::failure::{Failure, Result};
use crate::output::print;
use crate::plugin_file;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The plugin file, for the commands that add it as a device [default: the one installed with this program]
    file: Option<PathBuf>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Make Axletree a program's CPU backend, by adding one file to its folder
    Install {
        /// The program's folder. Without it, the programs found on this machine are listed
        folder: Option<PathBuf>,
        /// The plugin file [default: the one installed with this program]
        #[arg(long)]
        file: Option<PathBuf>,
    },
    /// Remove that file
    Uninstall {
        /// The program's folder. Without it, the programs found on this machine are listed
        folder: Option<PathBuf>,
    },
    /// Build the plugin file and put it beside this program, which `cargo install` cannot do
    Build {
        /// A checkout of Axletree [default: the one that this program was built from]
        source: Option<PathBuf>,
    },
}

pub(crate) fn run(args: &Args) -> Result {
    match &args.action {
        Some(Action::Install { folder: Some(folder), file }) => {
            install::install(&plugin_file::find(file.as_deref())?, folder)
        }
        Some(Action::Uninstall { folder: Some(folder) }) => install::uninstall(folder),
        Some(Action::Build { source }) => plugin_file::build(source.as_deref()),
        Some(_) => install::list(),
        None => print(instructions(&plugin_file::find(args.file.as_deref())?, &device_names())?),
    }
}

/// The devices as a host names them, the best first.
pub(super) fn device_names() -> Vec<String> {
    let names = axletree::Trial::rank(&axletree::new_registry()).into_iter().map(|(device, _)| match device.name() {
        "CPU" => "Axletree".into(),
        name => format!("Axletree-{name}"),
    });
    names.collect()
}

fn instructions(file: &Path, devices: &[String]) -> Result<String> {
    let path = file.to_str().ok_or_else(|| Failure::Error(format!("move {} to a UTF-8 path", file.display())))?;
    let Some(best) = devices.first() else {
        return Err(Failure::Error("no device can be used; `axletree devices` says why".into()));
    };
    let set_variable = match cfg!(windows) {
        true => format!("$env:GGML_BACKEND_PATH = '{}'", path.replace('\'', "''")),
        false => format!("export GGML_BACKEND_PATH='{}'", path.replace('\'', r"'\''")),
    };
    let python_path = serde_json::Value::from(path);
    let devices = devices.join(", ");
    Ok(format!(
        "\
# Ollama, node-llama-cpp and llama.cpp's own downloads need no flag after `axletree plugin install FOLDER`.

# Any other llama.cpp: `axletree exec -- COMMAND`, or the lines below.
# Most tools ignore the variable unless a device is named, so keep -dev.
# Devices: {devices}
{set_variable}
llama-server -dev {best} -m MODEL.gguf
llama-completion -dev {best} -m MODEL.gguf -p Hello
llama-bench -dev {best} -fa 1 -m MODEL.gguf

# llama-cpp-python ignores the variable, so load the file before the first model:
import llama_cpp
llama_cpp.llama_cpp._lib.ggml_backend_load({python_path}.encode())
model = llama_cpp.Llama(\"MODEL.gguf\", n_gpu_layers=-1, flash_attn=True)
"
    ))
}

#[cfg(all(test, unix))]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_shell_reads_an_awkward_path_back() {
        let path = "/it's a \"$(path)\"/libggml-axletree.so";
        let text = instructions(Path::new(path), &["Axletree-CUDA0".into(), "Axletree".into()]).unwrap();
        assert!(text.contains("llama-server -dev Axletree-CUDA0 -m"));
        let export = text.lines().find(|line| line.starts_with("export")).unwrap();
        let shell = Command::new("sh").arg("-c").arg(format!("{export}; printf %s \"$GGML_BACKEND_PATH\"")).output();
        assert_eq!(shell.unwrap().stdout, path.as_bytes());
    }
}
