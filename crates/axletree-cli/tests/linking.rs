//! What a program that uses Axletree is bound to when it is linked.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

const PROGRAM: &str = env!("CARGO_BIN_EXE_axletree");

fn printed(command: &mut Command) -> String {
    let output = command.env("LC_ALL", "C").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_program_needs_only_the_systems_own_libraries() {
    let headers = printed(Command::new("readelf").args(["--dynamic", PROGRAM]));
    let needed: Vec<&str> = headers.lines().filter_map(|line| Some(line.split_once("Shared library: [")?.1)).collect();
    let system = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libgcc_s.so", "ld-linux"];
    let is_system = |library: &&str| system.iter().any(|name| library.starts_with(name));
    assert!(!needed.is_empty() && needed.iter().all(is_system), "{needed:?}");
}

/// Another crate in the same program may bundle ggml, or anything else with C names.
#[test]
fn no_library_defines_a_c_symbol() {
    let files = Path::new(PROGRAM).with_file_name("deps").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_ours = |name: &str| name.starts_with("libaxletree") && name.ends_with(".rlib");
    let libraries = files.filter(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_ours));
    let symbols =
        printed(Command::new("nm").args(["--defined-only", "--extern-only", "--portability"]).args(libraries));
    let names: Vec<&str> = symbols.lines().filter(|line| !line.ends_with(':')).collect();
    let compilers = ["_ZN", "_R", "anon.", "DW.ref.", "__rustc", "__prof", "__covrec"];
    let is_c = |name: &&&str| !name.is_empty() && !compilers.iter().any(|prefix| name.starts_with(prefix));
    assert!(!names.is_empty());
    assert_eq!(names.iter().find(is_c), None);
}
