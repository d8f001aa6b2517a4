//! Plugins, as the command and a host program meet them.

#![cfg(target_os = "linux")]

#[path = "../../axletree-plugin/tests/support/mod.rs"]
mod support;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

use support::{Shelf, repository};

const PROGRAM: &str = env!("CARGO_BIN_EXE_axletree");
const RANDOM_MODEL: &str = "random:tiny:q8_0";

/// The command, with `plugins` as its list of paths and the shelf as the user's data folder.
fn command(program: impl AsRef<Path>, shelf: &Shelf, plugins: &[&Path]) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env("AXLETREE_BACKEND_PATH", env::join_paths(plugins).unwrap()).env_remove("GGML_BACKEND_PATH");
    command.env("XDG_DATA_HOME", shelf.path()).stdin(Stdio::null());
    command
}

fn axletree(shelf: &Shelf, line: &str) -> Command {
    let mut command = command(PROGRAM, shelf, &[shelf.path()]);
    command.args(line.split(' '));
    command
}

/// Its standard output and standard error.
#[track_caller]
fn finish(command: &mut Command, status: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}: {texts:?}");
    texts
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&finish(command, 0)[0]).unwrap()
}

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, ending: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[key].as_str().unwrap().ends_with(ending));
    found.unwrap_or_else(|| panic!("no {ending} in {list:#}"))
}

#[test]
fn a_plugin_that_crashes_hangs_or_lacks_a_library_is_reported_and_the_rest_run() {
    let shelf = Shelf::new();
    shelf.plugin("libaxletree-crash.so", &["-DON_INIT=*(volatile int *)0 = 1"]);
    shelf.plugin("libaxletree-exit.so", &["-DON_LOAD=exit(0)"]);
    let whole = fs::read(shelf.orphan("libaxletree-orphan.so")).unwrap();
    fs::write(shelf.path().join("libaxletree-cut.so"), &whole[..2000]).unwrap();
    shelf.plugin("libaxletree-good.so", &["-DSCORE=4"]);

    let listed = json(&mut axletree(&shelf, "devices --json"));
    let causes =
        [("crash.so", "SIGSEGV"), ("exit.so", "exit status: 0"), ("orphan.so", "libvendor.so"), ("cut.so", "")];
    for (file, cause) in causes {
        assert_eq!(find(&listed["plugins"], "path", file)["fate"], "failed");
        assert!(find(&listed["skipped"], "name", file)["reason"].as_str().unwrap().contains(cause), "{listed:#}");
    }
    assert_eq!(find(&listed["plugins"], "path", "good.so")["score"], 4);
    assert_eq!(find(&listed["devices"], "name", "Acme0")["backend"], "Acme");

    let [_, notices] = finish(&mut axletree(&shelf, &format!("check -dev CPU -m {RANDOM_MODEL}")), 0);
    assert!(notices.lines().any(|line| line.contains("orphan.so") && line.contains("libvendor.so")), "{notices}");

    let hanging = Shelf::new();
    hanging.plugin("libaxletree-hang.so", &["-DON_INIT=for (;;) pause()"]);
    let [listed, _] = finish(&mut axletree(&hanging, "devices --probe-timeout 1"), 0);
    assert!(listed.contains("CPU: ") && listed.contains("hang.so: it did not load within 1 s"), "{listed}");
}

#[test]
fn a_check_fails_on_a_device_that_runs_nothing() {
    let shelf = Shelf::new();
    shelf.plugin("libaxletree-acme.so", &[]);
    for (flags, cause) in
        [("--filter rms_norm/", "declined every case"), ("-m random:tiny:q8_0", "runs none of this model")]
    {
        let [printed, _] = finish(&mut axletree(&shelf, &format!("check -dev Acme0 {flags}")), 1);
        assert!(printed.contains(cause), "{printed}");
    }
}

#[test]
fn help_and_version_open_no_library_and_listing_allocates_nothing() {
    let shelf = Shelf::new();
    shelf.logging_plugin("libaxletree-acme.so", &[]);
    for line in ["--help", "--version", "run --help", "completions bash"] {
        finish(&mut axletree(&shelf, line), 0);
    }
    assert_eq!(shelf.log(), "");
    finish(&mut axletree(&shelf, "devices --probe-timeout 0"), 0);
    assert_eq!(shelf.log(), "load init unload");
}

#[test]
fn the_four_places_are_searched_in_order_and_the_working_directory_is_not() {
    let shelf = Shelf::new();
    let folder = |name: &str| shelf.path().join(name);
    let named = |file: &str, name: &str| shelf.plugin(file, &[&format!("-DNAME=\"{name}\"")]);
    let (file, ggml) = (named("any.name", "File"), named("other.so", "Ggml"));
    named("listed/libaxletree-a.so", "Listed");
    named("bin/libaxletree-b.so", "Beside");
    named("axletree/backends/libaxletree-c.so", "User");
    shelf.plugin("work/libaxletree-d.so", &["-DON_LOAD=abort()"]);
    // A copy that this process wrote could be busy when it is run, if another test has forked meanwhile.
    finish(Command::new("cp").arg(PROGRAM).arg(folder("bin")), 0);

    let mut program = command(folder("bin/axletree"), &shelf, &[&file, Path::new(""), &folder("listed")]);
    let listed = json(program.env("GGML_BACKEND_PATH", &ggml).current_dir(folder("work")).args(["devices", "--json"]));
    let searched = [file, ggml, folder("listed"), folder("bin"), folder("axletree/backends")];
    assert_eq!(listed["searched"], Value::from_iter(searched.iter().map(|path| path.to_str())));
    let details: Vec<_> = listed["plugins"].as_array().unwrap().iter().map(|plugin| &plugin["detail"]).collect();
    assert_eq!(details, ["File", "Ggml", "Listed", "Beside", "User"]);
}

#[test]
fn rpc_without_its_library_says_what_is_needed() {
    let [_, error] = finish(&mut axletree(&Shelf::new(), "devices --rpc 127.0.0.1:0"), 1);
    assert!(error.contains("127.0.0.1:0 needs ggml's RPC backend") && error.contains("libggml-rpc.so"), "{error}");
}

fn c_example(shelf: &Shelf) -> PathBuf {
    let source = repository().join("examples/c-backend/plain.c");
    assert!(fs::read_to_string(&source).unwrap().lines().count() < 200);
    shelf.compile(&source, "libaxletree-plain.so", &["-O2", "-std=c11", "-Wall", "-pedantic", "-Werror", "-lm"])
}

/// Runs itself again as the host program.
#[test]
fn a_host_program_needs_no_init_call() -> axletree::Result<()> {
    use axletree::llm::{ModelFile, ModelOptions, Placement};

    let Some(plugin) = env::var_os("PLUGIN_OF_THE_HOST_TEST").map(PathBuf::from) else {
        let shelf = Shelf::new();
        let (plugin, mut host) = (c_example(&shelf), command(env::current_exe().unwrap(), &shelf, &[shelf.path()]));
        host.args(["--exact", "a_host_program_needs_no_init_call"]).env("PLUGIN_OF_THE_HOST_TEST", plugin);
        assert!(finish(host.current_dir("/"), 0)[0].contains("1 passed"));
        return Ok(());
    };
    let (file, options) = (ModelFile::random("tiny", axletree::DType::Q8_0)?, ModelOptions::default());
    let model = Placement::new(axletree::registry(), &file, &options.devices(["Plain0"]))?.load()?;
    assert!(model.context()?.eval(&[1, 2, 3])?.iter().all(|logit| logit.is_finite()));
    assert_eq!(axletree::plugin::loaded().searched()[0], plugin.parent().unwrap());
    Ok(())
}

/// Runs a command on one device, with one plugin.
fn on_device(library: &Path, device: &str, line: &str, more: &[&OsStr]) -> String {
    let shelf = Shelf::new();
    let [printed, _] =
        finish(command(PROGRAM, &shelf, &[library]).args(line.split(' ')).args(["-dev", device]).args(more), 0);
    printed
}

fn assert_conforms(library: &Path, device: &str, ops: &[&str]) {
    on_device(library, device, "check", &[]);
    for op in ops {
        on_device(library, device, &format!("check --filter {op}/"), &[]);
    }
}

/// SmolLM2 says what it says on the CPU, and none of these ops falls back to it.
fn assert_takes(library: &Path, device: &str, ops: &[&str], model: &str, flags: &str) {
    let Some(fixtures) = env::var_os("AXLETREE_FIXTURES").map(PathBuf::from) else {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_FIXTURES to what scripts/setup-fixtures prints");
        return eprintln!("skipped: AXLETREE_FIXTURES is not set; see scripts/setup-fixtures");
    };
    let model = fixtures.join(model);
    let run =
        |device, line: &str| on_device(library, device, &format!("{line} {flags}"), &["-m".as_ref(), model.as_ref()]);
    let plan: Value = serde_json::from_str(&run(device, "plan --json")).unwrap();
    assert_eq!(find(&plan["devices"], "name", device)["layers"].as_array().unwrap().len(), 30);
    for fallback in plan["fallbacks"].as_array().unwrap().iter().filter(|fallback| fallback["preferred"] == device) {
        assert!(!ops.contains(&fallback["op"].as_str().unwrap().split('(').next().unwrap()), "{fallback}");
    }
    for device in [device, "CPU"] {
        assert_eq!(run(device, "run --raw -p 1,2,3, -n 3 --temp 0").trim(), "4,5");
    }
}

#[test]
fn the_c_example_is_a_backend() {
    let (shelf, ops) = (Shelf::new(), ["add", "mul", "rms_norm", "matmul"]);
    let (library, trace) = (c_example(&shelf), shelf.path().join("trace.json"));
    assert_conforms(&library, "Plain0", &ops);
    assert_takes(&library, "Plain0", &ops, "smollm2-q8_0.gguf", "-c 64 -t 1");
    on_device(
        &library,
        "Plain0",
        &format!("bench -m {RANDOM_MODEL} -p 2 -n 0 -r 1"),
        &["--trace".as_ref(), trace.as_ref()],
    );
    assert!(fs::read_to_string(trace).unwrap().contains("rms_norm F32"));
}

#[test]
fn the_rust_example_is_a_backend() {
    let (library, ops) =
        (env::current_exe().unwrap().with_file_name("libminimal_backend.so"), ["add", "mul", "matmul"]);
    assert_conforms(&library, "Minimal0", &ops);
    assert_takes(&library, "Minimal0", &ops, "smollm2.gguf", "-c 64 -t 1 --quantize f32");
}
