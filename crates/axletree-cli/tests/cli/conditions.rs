//! What can happen around a command while it runs.

use crate::{Desk, Outcome};

fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_closed_output_ends_quietly() {
    let desk = Desk::new();
    for line in
        ["run -m tiny.gguf -dev CPU -p hi", "plan -m tiny.gguf -dev CPU", "metadata -m tiny.gguf", "completions zsh"]
    {
        let output = desk.command(line).stdout(closed_pipe()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(0), &[][..]), "{line}");
    }
}

#[test]
fn a_closed_standard_error_costs_no_results() {
    let (desk, line) = (Desk::new(), "run -m tiny.gguf -dev CPU -p hi -n 8 --temp 0 -c 2000 -t 4096");
    let outcome = Outcome::of(desk.command(line).stderr(closed_pipe()));
    assert_eq!((outcome.status, outcome.stdout), (Some(0), desk.succeed(line).stdout));
}

#[cfg(unix)]
#[test]
fn ctrl_c_is_status_130() {
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Command, Stdio};

    use crate::support::gguf::{Gguf, number};

    let desk = Desk::new();
    Gguf::tiny().with("llama.context_length", number(8)).write(desk.0.path(), "short.gguf");
    // The notice about the context's length says that the handler is in place.
    let mut command = desk.command("bench -m short.gguf -dev CPU -p 2000 -n 0 -r 1000000 -t 1");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stderr, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    stderr.read_line(&mut text).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    stderr.read_to_string(&mut text).unwrap();
    assert_eq!((child.wait().unwrap().code(), text.lines().count()), (Some(130), 1), "{text}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_under_the_output_is_an_error() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    Outcome::of(Desk::new().command("metadata -m tiny.gguf").stdout(full)).assert_failed("No space left");
}

#[cfg(target_os = "linux")]
#[test]
fn the_default_threads_follow_the_affinity() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim();
    let first = allowed.split([',', '-']).next().unwrap();
    let listing = Outcome::of(&mut Desk::new().command_under(&["taskset", "-c", first], "devices")).stdout;
    assert!(listing.contains("threads: 1\n") && (first == allowed || listing.contains("CPU affinity")), "{listing}");
}
