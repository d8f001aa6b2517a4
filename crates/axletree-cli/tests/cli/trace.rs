//! `--trace` loses nothing.

use std::fs;

use serde_json::Value;

use crate::support::checkpoint::Checkpoint;
use crate::{Desk, Gguf};

fn events(desk: &Desk) -> usize {
    serde_json::from_slice::<Value>(&desk.read("trace.json")).unwrap()["traceEvents"].as_array().unwrap().len()
}

#[test]
fn it_never_overwrites_a_model_or_an_input() {
    let desk = Desk::new();
    Gguf::tiny().write(desk.0.path(), "other.gguf");
    desk.write("prompt.txt", "ab");
    fs::create_dir(desk.0.path().join("folder")).unwrap();
    Checkpoint::tiny().write(&desk.0.path().join("folder"));
    let cases = [
        ("run -m tiny.gguf -p hi", "tiny.gguf"),
        ("run -m tiny.gguf -p hi", "other.gguf"),
        ("run -m tiny.gguf -f prompt.txt", "./prompt.txt"),
        ("perplexity -m tiny.gguf -f prompt.txt", "prompt.txt"),
        ("bench -m tiny.gguf", "folder/../tiny.gguf"),
        ("run -m folder -p ab", "folder/model.safetensors"),
        ("run -m folder -p ab", "folder/config.json"),
    ];
    for (line, target) in cases {
        let before = desk.read(target);
        desk.run(&format!("{line} -dev CPU --trace {target}")).assert_failed("choose another name");
        assert_eq!(desk.read(target), before);
    }
}

#[test]
fn an_old_trace_stays_until_a_new_one_is_whole() {
    let desk = Desk::new();
    desk.write("trace.json", "old");
    for line in ["run -m mistyped.gguf -p hi", "bench -m mistyped.gguf", "run -m tiny.gguf -p hello -c 2"] {
        assert_eq!(desk.run(&format!("{line} -dev CPU --trace trace.json")).status, Some(1));
        assert_eq!(desk.read("trace.json"), b"old");
    }
    desk.succeed("run -m tiny.gguf -p hi -n 2 -dev CPU --trace trace.json");
    assert!(events(&desk) > 10);
    assert_eq!(fs::read_dir(desk.0.path()).unwrap().count(), 2, "a draft was left behind");
}

#[cfg(unix)]
#[test]
fn ctrl_c_leaves_a_whole_trace() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let desk = Desk::new();
    desk.write("text.txt", "word ".repeat(100_000));
    let mut command = desk.command("perplexity -m tiny.gguf -f text.txt -c 8 -dev CPU -t 1 --trace trace.json");
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines();
    progress.nth(300).unwrap().unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    progress.count();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(events(&desk) > 3000);
}
