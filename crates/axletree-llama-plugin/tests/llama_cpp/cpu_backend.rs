//! Ollama and node-llama-cpp, which take the plugin as their CPU backend once `axletree plugin install` has run.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::host::{Host, built, hosts, plugin, printed, work_of};

const MODEL: &str = "smollm2-q8_0";
const CHOSEN: &str = "is the CPU backend";

/// A private copy of an installed program, made of links to its files.
struct Copy {
    folder: TempDir,
    host: Host,
}

impl Copy {
    fn of(program: &str) -> Option<Copy> {
        let host = hosts().pop()?;
        let original = host.fixture(program).canonicalize().unwrap();
        let folder = TempDir::new_in(original.parent().unwrap()).unwrap();
        printed(Command::new("cp").arg("-al").arg(original.join(".")).arg(folder.path()));
        Some(Copy { folder, host })
    }

    fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.folder.path().join(program));
        // The tests also run where Axletree would stand aside for AMX.
        command.env("AXLETREE_CPU_BACKEND", "1").env("AXLETREE_PLUGIN_LOG", "1").env("OMP_WAIT_POLICY", "passive");
        command
    }

    fn plugin(&self, action: &str) -> Command {
        let mut command = self.command(built("axletree"));
        command.args(["plugin", action]).arg(self.folder.path());
        command
    }

    fn install(&self) -> String {
        printed(self.plugin("install").arg("--file").arg(plugin()))
    }
}

fn names(folder: &Path) -> BTreeSet<OsString> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // Unlike a kill, this ends the model's process too.
        printed(Command::new("sh").arg("-c").arg(format!("kill -INT {}", self.0.id())));
        let _ = self.0.wait();
    }
}

/// Ollama's answer and its log. It has two engines: llama.cpp, and its own over ggml.
fn ask_ollama(copy: &Copy, own_engine: &str) -> (String, String) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let ollama = || {
        let mut command = copy.command("bin/ollama");
        command.env("HOME", copy.folder.path()).env_remove("OLLAMA_MODELS").env("OLLAMA_HOST", &address);
        command.env("OLLAMA_NEW_ENGINE", own_engine).env("OLLAMA_NO_CLOUD", "1");
        command
    };
    let log = std::fs::File::create(copy.path("log")).unwrap();
    let server = Server(ollama().arg("serve").stdout(Stdio::null()).stderr(log).spawn().unwrap());
    let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let start = Instant::now();
    while client.get(format!("http://{address}")).call().is_err() {
        assert!(start.elapsed().as_secs() < 120, "Ollama did not start");
        std::thread::sleep(Duration::from_millis(50));
    }
    if !copy.path("Modelfile").exists() {
        std::fs::write(copy.path("Modelfile"), format!("FROM {}", copy.host.model(MODEL).display())).unwrap();
        printed(ollama().args(["create", "small", "-f"]).arg(copy.path("Modelfile")));
    }
    let request = json!({
        "model": "small", "prompt": "Count: one, two, three, four,", "raw": true, "stream": false,
        "options": {"temperature": 0, "num_predict": 6, "num_ctx": 256, "num_thread": 2},
    });
    let reply = client.post(format!("http://{address}/api/generate")).send(request.to_string());
    let reply = reply.map(|reply| serde_json::from_reader::<_, Value>(reply.into_body().into_reader()).unwrap());
    drop(server);
    let log = String::from_utf8_lossy(&std::fs::read(copy.path("log")).unwrap()).into_owned();
    (reply.unwrap_or_else(|error| panic!("{log}\n{error}"))["response"].as_str().unwrap().to_owned(), log)
}

#[test]
fn ollama_answers_on_it_in_both_engines_and_uninstalling_leaves_no_trace() {
    let Some(copy) = Copy::of("ollama") else { return };
    let (before, (expected, log)) = (names(&copy.path("lib/ollama")), ask_ollama(&copy, "0"));
    assert!(expected.contains("five, six") && !log.contains(CHOSEN), "{expected}");

    assert!(copy.install().contains("will use it"));
    for own_engine in ["0", "1"] {
        let (answer, log) = ask_ollama(&copy, own_engine);
        assert_eq!(answer, expected, "{log}");
        assert!(log.contains(CHOSEN) && log.contains("AXLETREE=") && !log.contains("Axletree leaves"), "{log}");
    }
    printed(&mut copy.plugin("uninstall"));
    assert_eq!(names(&copy.path("lib/ollama")), before);
}

#[test]
fn node_llama_cpp_answers_on_it_unless_it_is_told_to_stand_aside() {
    let Some(copy) = Copy::of("node") else { return };
    let likeliest = |setting: &str| {
        let mut node = copy.command("bin/node");
        node.arg(copy.path("likeliest.mjs")).arg(copy.host.model(MODEL)).env("AXLETREE_CPU_BACKEND", setting);
        let log = printed(&mut node);
        let tokens: Vec<(u32, f64)> = serde_json::from_str(log.lines().next().unwrap()).unwrap();
        (tokens, log)
    };
    copy.install();
    let [(expected, stock_log), (tokens, log)] = ["0", "1"].map(likeliest);
    assert!(stock_log.contains("leaving the CPU to ggml's own backend: AXLETREE_CPU_BACKEND is 0"), "{stock_log}");
    assert!(work_of("Axletree", &log)[0] > 0 && work_of("Axletree", &stock_log)[0] == 0, "{log}");
    assert!(tokens[0].0 == expected[0].0 && (tokens[0].1 - expected[0].1).abs() < 0.05, "{tokens:?} {expected:?}");
}

#[test]
fn nothing_is_installed_where_it_would_not_be_used() {
    let Some(copy) = Copy::of("ollama") else { return };
    let refusal = |command: &mut Command| {
        let (before, output) = (names(&copy.path("lib/ollama")), command.arg("--file").arg(plugin()).output().unwrap());
        assert!(output.status.code() == Some(1) && names(&copy.path("lib/ollama")) == before);
        String::from_utf8(output.stderr).unwrap()
    };
    let portable = refusal(copy.plugin("install").env_remove("AXLETREE_CPU_BACKEND").env("AXLETREE_CPU", "portable"));
    assert!(portable.contains("no measured lead"), "{portable}");
    let linked = refusal(copy.command(built("axletree")).args(["plugin", "install"]).arg(copy.host.path("lib")));
    assert!(linked.contains("use `-dev Axletree`"), "{linked}");

    let listed = printed(copy.command(built("axletree")).args(["plugin", "install"]).env("PATH", copy.path("bin")));
    assert!(listed.contains("lib/ollama: not installed") && listed.contains("Nothing was changed"), "{listed}");
}
