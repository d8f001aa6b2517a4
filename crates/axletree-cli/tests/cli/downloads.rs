//! Models by name, from a small hub of our own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use crate::support::gguf::text;
use crate::support::hub::Server;
use crate::{Desk, Gguf, Outcome};

const RUN: &str = "run -dev CPU -p hi -n 4 --temp 0";

fn online(desk: &Desk, address: &str, line: &str) -> Command {
    let mut command = desk.command(line);
    command.env("HF_ENDPOINT", address).env("HF_HUB_OFFLINE", "0");
    command
}

#[test]
fn a_download_uses_the_saved_token_and_then_works_offline() {
    let (desk, (address, server)) = (Desk::new(), Server::start([("tiny-Q4_K_M.gguf".into(), Gguf::tiny().bytes())]));
    server.lock().unwrap().token = Some("made-up");
    let line = format!("{RUN} -m owner/tiny:Q4_K_M");
    Outcome::of(&mut online(&desk, &address, &line)).assert_failed("HF_TOKEN");
    desk.write("token", "made-up\r\n");
    let downloaded = Outcome::of(&mut online(&desk, &address, &line));
    assert!(downloaded.stderr.starts_with("downloading tiny-Q4_K_M.gguf"), "{}", downloaded.stderr);
    assert_eq!(desk.succeed(&line).stdout, downloaded.stdout);
}

#[test]
fn weights_are_fetched_only_for_the_named_file_and_a_command_that_can_use_them() {
    let unknown = Gguf::tiny().with("tokenizer.ggml.model", text("rwkv"));
    let (desk, (address, server)) = (
        Desk::new(),
        Server::start([("a-Q4_K_M.gguf".into(), unknown.bytes()), ("b.gguf".into(), Gguf::tiny().bytes())]),
    );
    let run = |line: &str| Outcome::of(&mut online(&desk, &address, line));
    assert!(run("plan -m owner/tiny -dev CPU").stdout.contains("| CPU    | 0-1"));
    run(&format!("{RUN} -hf owner/tiny")).assert_failed("rwkv");
    run(&format!("{RUN} -hf owner/tiny -hff b.gguf --offline")).assert_failed("--offline");
    assert_eq!(
        run(&format!("{RUN} -hf owner/tiny -hff b.gguf")).stdout,
        desk.succeed(&format!("{RUN} -m tiny.gguf")).stdout
    );
    assert_eq!(server.lock().unwrap().downloads, [("b.gguf".to_owned(), 0)]);
}

#[test]
fn a_wait_for_another_download_is_announced() {
    let (desk, (address, _server)) = (Desk::new(), Server::start([("tiny.gguf".into(), Gguf::tiny().bytes())]));
    let snapshot = desk.0.path().join("hub/models--owner--tiny/snapshots/abc123");
    fs::create_dir_all(&snapshot).unwrap();
    let other = File::create(snapshot.join("tiny.gguf.incomplete")).unwrap();
    other.lock().unwrap();
    let mut command = online(&desk, &address, &format!("{RUN} -m owner/tiny"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    drop(other);
    assert!(child.wait().unwrap().success() && first.contains("waiting for another download"), "{first}");
}

#[test]
fn a_socks_proxy_is_used_and_never_bypassed() {
    let (desk, (address, direct)) = (Desk::new(), Server::start([("tiny.gguf".into(), Gguf::tiny().bytes())]));
    let (_, behind_proxy) = Server::start([("tiny.gguf".into(), Gguf::tiny().bytes())]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = format!("socks5://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            // SOCKS 5: no authentication, and then success for any address.
            for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                assert!(stream.read(&mut [0; 512]).unwrap() > 0);
                stream.write_all(answer).unwrap();
            }
            behind_proxy.lock().unwrap().answer(stream);
        }
    });
    let through =
        |proxy: &str| Outcome::of(online(&desk, &address, &format!("{RUN} -m owner/tiny")).env("all_proxy", proxy));
    through("gopher://127.0.0.1:1").assert_failed("all_proxy");
    let outcome = through(&proxy);
    assert_eq!((outcome.status, direct.lock().unwrap().requests), (Some(0), 0), "{}", outcome.stderr);
}
