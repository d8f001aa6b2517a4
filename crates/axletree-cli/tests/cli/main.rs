//! The command, as a user or a script runs it.

#[cfg(target_os = "linux")]
mod chat;
mod commands;
mod conditions;
mod controls;
mod downloads;
mod embed;
mod flags;
mod input;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod memory;
mod trace;

#[path = "../../../axletree/tests/llm/support"]
#[allow(dead_code, reason = "the library's tests use the rest")]
mod support {
    pub mod checkpoint;
    pub mod gguf;
    pub mod hub;
}

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use support::gguf::Gguf;

/// A folder with `tiny.gguf`, in which commands run offline.
struct Desk(TempDir);

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Outcome {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code(), stdout, stderr }
    }

    /// A failure is status 1, no results, and one line that gives the cause.
    #[track_caller]
    fn assert_failed(&self, cause: &str) {
        let Outcome { status, stdout, stderr } = self;
        assert_eq!((*status, stdout.as_str(), stderr.lines().count()), (Some(1), "", 1), "{cause}: {stderr}");
        assert!(stderr.starts_with("error: ") && stderr.contains(cause), "{cause}: {stderr}");
    }
}

impl Desk {
    fn new() -> Desk {
        let folder = TempDir::new().unwrap();
        Gguf::tiny().write(folder.path(), "tiny.gguf");
        Desk(folder)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        self.command_under(&[], line)
    }

    /// `launcher` is a program, with its arguments, that starts ours.
    fn command_under(&self, launcher: &[&str], line: &str) -> Command {
        let words: Vec<&str> = [launcher, &[env!("CARGO_BIN_EXE_axletree")]].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args(line.split(' ')).current_dir(self.0.path()).stdin(Stdio::null());
        command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.0.path())
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN");
        for name in ["all_proxy", "https_proxy", "http_proxy", "no_proxy"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command
    }

    fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line))
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> Outcome {
        let outcome = self.run(line);
        assert_eq!(outcome.status, Some(0), "{line}: {}", outcome.stderr);
        outcome
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeed(line).stdout).unwrap()
    }
}
