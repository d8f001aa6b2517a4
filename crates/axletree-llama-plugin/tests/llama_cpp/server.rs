//! `llama-server` on loopback.

use std::io::Read;
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::host::{Host, hosts, plugin, work_of};
use crate::run::Rounding;

const STEPS: usize = 12;

struct Server {
    process: Child,
    address: String,
    client: ureq::Agent,
    log: NamedTempFile,
}

impl Server {
    fn start(host: &Host, device: &str) -> Server {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let log = NamedTempFile::new().unwrap();
        let mut command = host.command("bin/llama-server", Some(&plugin()));
        command.args(["--host", "127.0.0.1", "--port", &port, "-dev", device, "-np", "4", "-kvu", "-t", "2", "-v"]);
        command.args(["-c", "2048", "-m"]).arg(host.model("llama-f16"));
        command.env("AXLETREE_PLUGIN_LOG", "1");
        let process = command.stdout(std::process::Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let client = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(120)));
        let mut server =
            Server { process, address: format!("http://127.0.0.1:{port}"), client: client.build().into(), log };
        let start = Instant::now();
        while server.client.get(format!("{}/health", server.address)).call().is_err() {
            let waiting = server.process.try_wait().unwrap().is_none() && start.elapsed().as_secs() < 120;
            assert!(waiting, "{}\nllama-server did not start", server.log());
            std::thread::sleep(Duration::from_millis(50));
        }
        server
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into()
    }

    fn post(&self, request: usize, steps: usize, stream: bool) -> ureq::Body {
        let prompt: Vec<usize> = (0..9 + 11 * request).map(|index| 4 + (index * 37 + request * 53) % 300).collect();
        let body = json!({
            "prompt": prompt, "n_predict": steps, "stream": stream,
            "temperature": 0, "ignore_eos": true, "n_probs": 5, "cache_prompt": false,
        });
        self.client.post(format!("{}/completion", self.address)).send(body.to_string()).unwrap().into_body()
    }

    /// Each token, with the likeliest tokens at its step.
    fn complete(&self, request: usize) -> Vec<Value> {
        let answer: Value = serde_json::from_reader(self.post(request, STEPS, false).into_reader()).unwrap();
        answer["completion_probabilities"].as_array().unwrap().clone()
    }

    fn cancel_a_request(&self) {
        self.post(0, 1000, true).into_reader().read_exact(&mut [0; 64]).unwrap();
    }

    /// Ends it as Ctrl-C would, and returns its log.
    fn stop(mut self) -> String {
        let interrupt = format!("kill -INT {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
        assert!(self.process.wait().unwrap().success(), "{}", self.log());
        self.log()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn assert_same_answer(actual: &[Value], expected: &[Value]) {
    assert_eq!((actual.len(), expected.len()), (STEPS, STEPS));
    for (ours, stock) in actual.iter().zip(expected) {
        let same = stock["top_logprobs"].as_array().unwrap().iter().find(|token| token["id"] == ours["id"]);
        // The logits' root mean square is about 1, and one value may be off by 4 times what a row may.
        let error = ours["logprob"].as_f64().unwrap() - same.expect("an unlikely token")["logprob"].as_f64().unwrap();
        assert!(error.abs() <= 4.0 * Rounding::F16.tolerance(), "{ours} should be {stock}");
        if ours["id"] != stock["id"] {
            // A near tie, after which the texts rightly differ.
            return;
        }
    }
}

#[test]
fn it_answers_four_requests_at_once_before_and_after_a_cancelled_one() {
    for host in hosts() {
        let stock = Server::start(&host, "none");
        let expected: Vec<_> = (0..4).map(|request| stock.complete(request)).collect();
        assert_eq!(work_of("Axletree", &stock.stop())[0], 0);

        let server = Server::start(&host, "Axletree");
        let answer_all = || {
            std::thread::scope(|scope| {
                for (request, expected) in expected.iter().enumerate() {
                    let server = &server;
                    scope.spawn(move || assert_same_answer(&server.complete(request), expected));
                }
            });
        };
        answer_all();
        server.cancel_a_request();
        answer_all();
        let log = server.stop();
        assert!(log.contains("cancel task"), "{}: the server saw no cancellation", host.name);
        assert!(work_of("Axletree", &log)[1] >= 2 * STEPS as u64, "{}: the plugin did not run", host.name);
    }
}
