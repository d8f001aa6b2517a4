//! `axletree exec`, and the Python module, in the layout that the wheel installs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::host::{Host, built, hosts, plugin, printed, work_of};

const UNUSED: &str = "ran nothing on Axletree";
const PACKAGES: &str = "lib/python3.11/site-packages";

/// A prefix with the command in `bin`.
struct Prefix(TempDir);

impl Prefix {
    fn after_cargo_install() -> Prefix {
        let prefix = Prefix(tempfile::Builder::new().prefix("a b 模型").tempdir_in(built("")).unwrap());
        fs::create_dir(prefix.path("bin")).unwrap();
        fs::hard_link(built("axletree"), prefix.path("bin/axletree")).unwrap();
        prefix
    }

    fn with_wheel() -> Prefix {
        let prefix = Prefix::after_cargo_install();
        let package = prefix.path(PACKAGES).join("axletree");
        fs::create_dir_all(&package).unwrap();
        fs::write(package.join("__init__.py"), include_str!("../../../../python/axletree/__init__.py")).unwrap();
        symlink(plugin(), package.join("libggml-axletree.so")).unwrap();
        prefix
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn exec(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.path("bin/axletree"));
        command.args(["exec", "--"]).arg(program.as_ref()).env_remove("GGML_BACKEND_PATH").stdin(Stdio::null());
        command.envs([("AXLETREE_PLUGIN_LOG", "1"), ("GGML_DISABLE_VULKAN", "1"), ("OMP_WAIT_POLICY", "passive")]);
        command
    }

    fn complete(&self, host: &Host) -> Command {
        let mut command = self.exec(host.path("bin/llama-completion"));
        command.args("-p w -n 2 -no-cnv -t 2 -m".split(' ')).arg(host.model("llama-quantized"));
        command
    }
}

fn status_and_log(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[track_caller]
fn expect_work(command: &mut Command) {
    let log = printed(command);
    assert!(work_of("Axletree", &log)[0] > 0 && !log.contains(UNUSED), "{log}");
}

#[test]
fn llama_cpp_needs_no_flag() {
    let prefix = Prefix::with_wheel();
    for host in hosts() {
        expect_work(&mut prefix.complete(&host));
        let mut bench = prefix.exec(host.path("bin/llama-bench"));
        expect_work(bench.args("-p 4 -n 0 -r 1 -t 2 -m".split(' ')).arg(host.model("llama-quantized")));
    }
}

#[test]
fn whisper_cpp_needs_no_flag() {
    let (prefix, Some(host)) = (Prefix::with_wheel(), hosts().pop()) else { return };
    let mut whisper = prefix.exec(host.fixture("whisper-cli"));
    whisper.arg("-m").arg(host.fixture("whisper-tiny.bin")).arg("-f").arg(host.fixture("speech.wav"));
    expect_work(whisper.args("-t 2 -l auto --detect-language -ac 64".split(' ')));
}

#[test]
fn a_host_that_ran_nothing_on_it_is_explained_and_keeps_its_status() {
    let (prefix, Some(host)) = (Prefix::with_wheel(), hosts().pop()) else { return };
    let expect = |command: &mut Command, status: i32, reason: &str| {
        let (code, log) = status_and_log(command);
        let last = log.lines().last().unwrap();
        assert!(code == Some(status) && last.contains(UNUSED) && last.contains(reason), "{code:?}: {log}");
    };
    expect(prefix.exec("sh").args(["-c", "exit 7", "--mlock", "-ngl"]), 7, "never loaded the plugin");
    expect(prefix.complete(&host).args(["-ngl", "0"]), 0, "gave it no work");
    expect(prefix.exec(host.path("bin/llama-bench")).args(["-m", "absent.gguf"]), 1, "failed or was stopped");
    expect(prefix.exec(host.path("strange_host")).arg(plugin()), 0, "stood aside: ggml");
    expect(prefix.exec("python3").args(["-c", ""]), 0, "axletree.use_in_llama_cpp()");
}

#[test]
fn what_cannot_work_is_refused_with_the_one_command_that_helps() {
    let prefix = Prefix::after_cargo_install();
    let expect = |command: &mut Command, remedy: &str| {
        let (code, log) = status_and_log(command);
        assert!(code == Some(1) && log.lines().last().unwrap().contains(remedy), "{log}");
    };
    let axletree = |arguments: &str| {
        let mut command = Command::new(prefix.path("bin/axletree"));
        command.args(arguments.split(' '));
        command
    };
    expect(&mut prefix.exec("true"), "`axletree plugin build`");
    expect(&mut axletree("plugin install ."), "`axletree plugin build`");
    expect(&mut axletree("plugin build absent"), "`axletree plugin build FOLDER`");
    expect(&mut Prefix::with_wheel().exec("./absent"), "cannot start ./absent");
    let Some(host) = hosts().pop() else { return };
    expect(prefix.exec(host.fixture("ollama/bin/ollama")).arg("--version"), "lib/ollama\"` once");
    expect(prefix.exec("node").arg("--version").current_dir(host.fixture("node/bin")), "bins/linux-x64\"` once");
}

#[test]
fn a_signal_reaches_the_host_which_may_take_its_time() {
    let prefix = Prefix::with_wheel();
    for signal in ["TERM", "INT"] {
        // The line is written once our handlers are in place, which is when SIGTERM is caught.
        let script = "trap 'sleep 0.6; exit 3' TERM INT
            until [ $((0x$(sed -n 's/^SigCgt:\\s*//p' /proc/$PPID/status) & 0x4000)) != 0 ]; do sleep 0.01; done
            echo ready; while sleep 0.05; do :; done";
        let mut exec =
            prefix.exec("sh").args(["-c", script]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        BufReader::new(exec.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        printed(Command::new("sh").arg("-c").arg(format!("kill -{signal} {}", exec.id())));
        assert_eq!(exec.wait().unwrap().code(), Some(3), "{signal}");
    }
}

/// llama-cpp-python takes minutes to build, so this has only its libllama. `scripts/check-shipping` runs the real one.
#[test]
fn the_python_module_adds_the_device_to_a_private_ggml() {
    let (prefix, Some(host)) = (Prefix::with_wheel(), hosts().pop()) else { return };
    let script = r#"
import ctypes, sys, types
import axletree

class Llama:
    def __init__(self, *, n_gpu_layers=0):
        self.layers = n_gpu_layers

llama = ctypes.CDLL(sys.argv[1])
sys.modules["llama_cpp"] = types.SimpleNamespace(llama_cpp=types.SimpleNamespace(_lib=llama), Llama=Llama)
assert not llama.ggml_backend_dev_by_name(b"Axletree")
axletree.use_in_llama_cpp()
assert llama.ggml_backend_dev_by_name(b"Axletree")
assert (Llama().layers, Llama(n_gpu_layers=0).layers) == (-1, 0)
print(axletree.plugin_path())
"#;
    let mut python = Command::new("python3");
    python.args(["-c", script]).arg(host.path("lib/libllama.so")).env("PYTHONPATH", prefix.path(PACKAGES));
    let log = printed(python.env("GGML_DISABLE_VULKAN", "1").env("PYTHONUTF8", "1"));
    assert_eq!(log.lines().next().map(PathBuf::from), Some(prefix.path(PACKAGES).join("axletree/libggml-axletree.so")));
}
