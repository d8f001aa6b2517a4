//! The installed hosts, and the libraries under test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Host {
    fixtures: PathBuf,
    pub name: String,
    /// Added to that of each program.
    pub environment: Vec<(&'static str, PathBuf)>,
}

/// Every host, or none with a report of the skip.
pub fn hosts() -> Vec<Host> {
    let Some(fixtures) = env::var_os("AXLETREE_PLUGIN_FIXTURES").map(PathBuf::from) else {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_PLUGIN_FIXTURES to what scripts/setup-plugin-tests prints");
        eprintln!("skipped: AXLETREE_PLUGIN_FIXTURES is not set; see scripts/setup-plugin-tests");
        return Vec::new();
    };
    let names = fixtures.join("hosts").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let hosts: Vec<_> = names
        .map(|name| Host { fixtures: fixtures.clone(), name: name.display().to_string(), environment: Vec::new() })
        .collect();
    assert!(!hosts.is_empty());
    hosts
}

impl Host {
    pub fn model(&self, name: &str) -> PathBuf {
        self.fixtures.join(format!("{name}.gguf"))
    }

    pub fn fixture(&self, name: &str) -> PathBuf {
        self.fixtures.join(name)
    }

    /// Whether its llama.cpp is recent enough for a model's architecture.
    pub fn knows(&self, model: &str) -> bool {
        let output = self.command("logits", None).arg(self.model(model)).arg("/dev/null").output().unwrap();
        !String::from_utf8_lossy(&output.stderr).contains("unknown model architecture")
    }

    pub fn path(&self, program: impl AsRef<Path>) -> PathBuf {
        self.fixtures.join("hosts").join(&self.name).join(program)
    }

    pub fn command(&self, program: impl AsRef<Path>, plugin: Option<&Path>) -> Command {
        let mut command = Command::new(self.path(program));
        // Stock threads that spin while they wait would starve the tests beside them.
        command.env_remove("GGML_BACKEND_PATH").env("OMP_WAIT_POLICY", "passive");
        if self.environment.iter().all(|(name, _)| *name != "GGML_VK_VISIBLE_DEVICES") {
            command.env("GGML_DISABLE_VULKAN", "1");
        }
        command.envs(self.environment.clone());
        command.envs(plugin.map(|plugin| ("GGML_BACKEND_PATH", plugin)));
        command
    }
}

pub fn built(path: &str) -> PathBuf {
    let library = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(path);
    assert!(library.exists(), "{} is missing: run `cargo test` without --test, to build it", library.display());
    library
}

pub fn plugin() -> PathBuf {
    built("deps/libggml_axletree.so")
}

pub fn simulated_gpus() -> PathBuf {
    built("examples/libsimulated_gpus.so")
}

pub fn minimal_backend() -> PathBuf {
    built("deps/libminimal_backend.so")
}

/// The nodes, graphs and translations that a device has logged.
pub fn work_of(device: &str, log: &str) -> [u64; 3] {
    let lines = log.lines().filter_map(|line| line.split_once(&format!("axletree: {device} ran ")));
    let counts =
        lines.map(|(_, rest)| rest.split_whitespace().filter_map(|word| word.parse().ok()).collect::<Vec<u64>>());
    counts.fold([0; 3], |sum, counts| std::array::from_fn(|index| sum[index] + counts[index]))
}

/// Runs a program that must succeed, and returns all that it printed.
pub fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}\n{command:?}: {}", output.status);
    text
}
