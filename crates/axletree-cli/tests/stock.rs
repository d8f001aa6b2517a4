//! SmolLM2-135M on stock ggml backends and RPC servers, judged by our CPU backend.

#![cfg(target_os = "linux")]

#[path = "../../axletree-ggml/tests/stock/builds.rs"]
mod builds;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use builds::{Build, Server, builds_with, command, lavapipe, tools};

fn fixtures() -> Option<PathBuf> {
    tools("AXLETREE_FIXTURES", "setup-fixtures")
}

/// The builds with this backend, if there is a model to run on them.
fn runnable(backend: &str) -> Vec<Build> {
    fixtures().map_or_else(Vec::new, |_| builds_with(backend))
}

fn perplexity(library: Option<PathBuf>, flags: &str) -> Command {
    let mut command = command(env!("CARGO_BIN_EXE_axletree"));
    command.args("perplexity -m smollm2-q8_0.gguf -f text.txt".split(' ')).args(flags.split(' '));
    command.current_dir(fixtures().unwrap()).envs(library.map(|library| ("AXLETREE_BACKEND_PATH", library)));
    command
}

/// The perplexity of the first chunk, and the trace. In a chunk much shorter than 512, rounding alone moves it by 1%.
fn measure(command: &mut Command) -> (f64, String) {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let output = command.args(["--chunks", "1", "--trace"]).arg(trace.path()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    let value = String::from_utf8(output.stdout).unwrap().trim().strip_prefix("PPL = ").unwrap().parse().unwrap();
    (value, fs::read_to_string(trace).unwrap())
}

#[track_caller]
fn expect_our_perplexity(command: &mut Command, devices: &[&str]) {
    static OURS: OnceLock<f64> = OnceLock::new();
    let (ours, (theirs, trace)) = (OURS.get_or_init(|| measure(&mut perplexity(None, "-dev CPU")).0), measure(command));
    assert!((theirs / ours - 1.0).abs() < 0.01, "{command:?}: {theirs}, not {ours}");
    for device in devices {
        assert!(trace.contains(&format!("\"{device}\"")), "{command:?}: {device} ran nothing");
    }
}

#[test]
fn the_cpu_backend_runs_the_whole_model() {
    for build in runnable("cpu") {
        expect_our_perplexity(&mut perplexity(Some(build.library("cpu")), "-dev ggml:CPU --strict"), &["ggml:CPU"]);
    }
}

#[test]
fn the_blas_backend_shares_the_graph_with_our_cpu() {
    for build in runnable("blas") {
        for flags in ["-dev ggml:BLAS", "-dev ggml:BLAS -ngl 0"] {
            expect_our_perplexity(&mut perplexity(Some(build.library("blas")), flags), &["ggml:BLAS", "CPU"]);
        }
    }
}

#[test]
fn the_vulkan_backend_runs_layers_on_lavapipe() {
    let Some(variables) = lavapipe() else { return };
    for build in runnable("vulkan") {
        // lavapipe is slow, so it gets one layer, and not the matrix of the vocabulary.
        let mut command = perplexity(Some(build.library("vulkan")), r"-dev CPU -ot blk\.29\.=ggml:Vulkan0");
        expect_our_perplexity(command.envs(variables.clone()), &["ggml:Vulkan0", "CPU"]);
    }
}

fn on_servers(build: &Build, [first, second]: [&Server; 2]) -> Command {
    let flags = format!("--rpc {},{} -dev ggml:RPC0,ggml:RPC1 -ts 1,1 --strict", first.address, second.address);
    perplexity(Some(build.library("rpc")), &flags)
}

/// The builds with a real server, or else one with the stand-in.
fn for_rpc() -> Vec<Build> {
    let (real, others): (Vec<_>, Vec<_>) = runnable("rpc").into_iter().partition(|b| b.server_program().is_some());
    if real.is_empty() { others.into_iter().take(1).collect() } else { real }
}

#[test]
fn two_servers_share_the_model() {
    for build in for_rpc() {
        let servers = [build.server(), build.server()];
        expect_our_perplexity(&mut on_servers(&build, servers.each_ref()), &["ggml:RPC0", "ggml:RPC1"]);
    }
}

#[test]
fn a_server_that_dies_is_named() {
    for build in for_rpc() {
        let (dying, living) = (build.server(), build.server());
        let mut client =
            on_servers(&build, [&dying, &living]).args(["-c", "8"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(client.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("chunk 1 ")));
        let expected = format!("error: the RPC server {} died", dying.address);
        drop(dying);
        let last = lines.last().unwrap();
        assert!(last.starts_with(&expected), "{last}");
        assert_eq!(client.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn an_unreachable_server_is_an_ordinary_error() {
    for build in for_rpc() {
        let gone = Server::silent().address.clone();
        let output = perplexity(Some(build.library("rpc")), &format!("--rpc {gone}")).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(&gone), "{message}");
    }
}

#[test]
#[ignore = "needs a host with ggml-rpc-server, which conda-forge does not package"]
fn a_stock_server_with_our_plugin_serves_our_kernels() {
    let servers: Vec<_> = for_rpc().into_iter().filter_map(|build| Some((build.server_program()?, build))).collect();
    assert!(!servers.is_empty(), "give scripts/setup-plugin-tests a host that has ggml-rpc-server");
    for (program, build) in servers {
        let plugin = std::env::current_exe().unwrap().with_file_name("libggml_axletree.so");
        assert!(plugin.exists(), "{} is missing: run `cargo test` without -p, to build it", plugin.display());
        // The server would refuse to start if it had no device of this name.
        let server = Server::start(command(program).env("GGML_BACKEND_PATH", plugin).args(["-d", "Axletree"]));
        let flags = format!("--rpc {} -dev ggml:RPC0 --strict", server.address);
        expect_our_perplexity(&mut perplexity(Some(build.library("rpc")), &flags), &["ggml:RPC0"]);
    }
}
