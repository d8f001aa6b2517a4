//! Stock ggml libraries as devices, judged by the conformance suite.

#![cfg(target_os = "linux")]

mod builds;

use std::path::Path;
use std::{env, fs};

use axletree_conformance::{Suite, self_test};
use axletree_core::{Binary, DType, Device, ErrorKind, Layout, Node, Op, Operand, Program, Registry, Result};
use axletree_core::{RunOptions, Support};
use axletree_ggml::{StockBackend, StockLibrary};

use builds::{Build, Server, builds, builds_with, command, lavapipe};

const BUILD: &str = "AXLETREE_TEST_BUILD";

/// Runs the calling test again in a process for each build, since a process can hold only one ggml 0.x.
fn in_each(builds: Vec<Build>, variables: &[(&str, std::path::PathBuf)], test: impl FnOnce(&Build)) {
    if let Some(build) = env::var_os(BUILD) {
        return test(&Build(build.into()));
    }
    for build in builds {
        let mut again = command(env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]).env(BUILD, &build.0);
        let output = again.envs(variables.iter().cloned()).output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(
            output.status.success() && stdout.contains("1 passed"),
            "{build:?}: {}\n{stdout}{stderr}",
            output.status
        );
    }
}

fn open(path: &Path) -> Result<StockLibrary> {
    // SAFETY: the tests open only the files of llama.cpp's builds.
    unsafe { StockLibrary::open(path) }
}

fn device_of(backend: Result<StockBackend>, name: &str) -> Device {
    Registry::new().with(backend.unwrap()).device(name).unwrap()
}

fn local(build: &Build, backend: &str, name: &str) -> Device {
    device_of(open(&build.library(backend)).unwrap().backend(), name)
}

fn remote(build: &Build, server: &Server) -> Device {
    device_of(open(&build.library("rpc")).unwrap().connect(&server.address), "ggml:RPC0")
}

/// The names of the cases that fail, of those that match. At least `least` must pass.
fn failures(device: &Device, words: &str, least: usize) -> Vec<String> {
    let report = Suite::new().filter(words).options(RunOptions::new().threads(2)).run(device);
    assert!(report.passed() >= least, "{words}: {report}");
    report.failures().inspect(|case| eprintln!("{case}")).map(|case| case.name.clone()).collect()
}

#[test]
fn the_cpu_backend_conforms() {
    in_each(builds_with("cpu"), &[], |build| {
        let device = local(build, "cpu", "ggml:CPU");
        // Old builds sum an F16 cache's values in F16, whatever precision is asked for.
        let (least, imprecise): (usize, &[&str]) = match device.info().feature("ggml").unwrap() {
            version if version.starts_with("0.9.") => {
                (2460, &["/equal_scores/", "/2051_cells", "/long_cache_with_sinks"])
            }
            version if version.starts_with("0.") => (2500, &["/equal_scores/"]),
            _ => (2500, &[]),
        };
        let mut failed = failures(&device, "", least);
        failed.retain(|name| !(name.starts_with("attention/F16/") && imprecise.iter().any(|case| name.contains(case))));
        assert_eq!(failed, [""; 0]);
    });
}

#[test]
fn the_blas_backend_conforms_and_asks_only_for_large_batches() {
    in_each(builds_with("blas"), &[], |build| {
        let device = local(build, "blas", "ggml:BLAS");
        assert_eq!(failures(&device, "matmul/", 400), [""; 0]);
        let product = |tokens: usize| {
            let dense = |dims: [usize; 2]| Operand { buffer: 0, layout: Layout::new(DType::F32, &dims).unwrap() };
            let inputs = vec![dense([64, 48]), dense([64, tokens])];
            device.supports(&Node::new(Op::MatMul, inputs, dense([48, tokens])).unwrap())
        };
        assert_eq!([product(1), product(64)], [Support::Yes, Support::Offload]);
    });
}

#[test]
fn the_vulkan_backend_keeps_memory_and_passes_the_self_test() {
    let Some(variables) = lavapipe() else { return };
    in_each(builds_with("vulkan"), &variables, |build| {
        let device = local(build, "vulkan", "ggml:Vulkan0");
        assert_eq!(failures(&device, "buffer/", 60), [""; 0]);
        self_test(&device).unwrap();
    });
}

#[test]
fn a_server_keeps_memory_and_survives_bad_indices() {
    in_each(builds_with("rpc"), &[], |build| {
        let server = build.server();
        let device = remote(build, &server);
        for (words, least) in [("buffer/", 60), ("stream/", 9), ("bad_index", 30), ("repeated", 8), ("skipped", 5)] {
            assert_eq!(failures(&device, words, least), [""; 0]);
        }
    });
}

#[test]
fn a_server_repeats_a_graph_after_freeing_a_buffer() {
    in_each(builds_with("rpc"), &[], |build| {
        let server = build.server();
        let (device, layout) = (remote(build, &server), Layout::new(DType::F32, &[1]).unwrap());
        let (tensor, stream) = (device.buffer_type().tensor(layout).unwrap(), device.stream().unwrap());
        let value = Operand { buffer: 0, layout };
        let double = Node::new(Op::Binary(Binary::Add), vec![value; 2], value).unwrap();
        let executable = stream.compile(&Program::new(vec![tensor.buffer().clone()], vec![double]).unwrap()).unwrap();
        tensor.write(&[1f32]).unwrap();
        for frees in [false, false, true, false] {
            drop(frees.then(|| device.buffer_type().allocate(4).unwrap()));
            stream.run(&executable, &RunOptions::new()).unwrap().wait().unwrap();
        }
        assert_eq!(tensor.to_vec::<f32>().unwrap(), [16.0]);
    });
}

#[test]
fn a_server_that_cannot_be_used_is_an_error() {
    in_each(builds_with("rpc"), &[], |build| {
        let gone = Server::silent().address.clone();
        let error = open(&build.library("rpc")).unwrap().connect(&gone).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains(&gone), "{error}");
        let error = open(&build.library("cpu")).unwrap().connect(&gone).unwrap_err();
        assert!(error.to_string().contains("libggml-rpc"), "{error}");
    });
}

#[test]
fn a_library_that_is_no_backend_is_refused_though_it_links_to_one() {
    in_each(builds(), &[], |build| {
        assert_eq!(open(&build.0.join("lib/libggml.so")).unwrap_err().kind(), ErrorKind::NotFound);
    });
}

#[test]
fn a_library_that_is_bound_to_another_base_is_refused() {
    in_each(builds(), &[], |build| {
        open(&build.library("cpu")).unwrap();
        // A second installation, whose base has the same name and is either a copy or another file.
        let install = |addition: &[u8]| {
            let folder = tempfile::tempdir().unwrap();
            fs::copy(build.library("cpu"), folder.path().join("libggml-cpu.so")).unwrap();
            let base = [&fs::read(build.library("base")).unwrap(), addition].concat();
            for name in ["libggml-base.so.0", "libggml-base.so.1"] {
                fs::write(folder.path().join(name), &base).unwrap();
            }
            open(&folder.path().join("libggml-cpu.so"))
        };
        install(b"").unwrap();
        let error = install(b"another build").unwrap_err().to_string();
        assert!(error.contains("wrong libggml-base"), "{error}");
    });
}
