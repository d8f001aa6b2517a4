//! What a model costs in memory, against what it costs on the stock backend.

use std::io::Read;
use std::process::{Child, Stdio};

use crate::host::{Host, hosts, plugin};
use crate::run::{Rounding, Run};

const MODEL: &str = "smollm2-q8_0";

/// A host that has generated, and waits.
struct Held(Child);

impl Held {
    fn new(host: &Host, devices: &str, repack: &str) -> Held {
        let mut command = host.command("logits", Some(&plugin()));
        command.arg(host.model(MODEL)).args(["/dev/null", "hold=1", devices]).env("AXLETREE_REPACK", repack);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
        Held(child)
    }

    fn bytes(&self, key: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)).unwrap();
        value.parse::<u64>().unwrap() << 10
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

#[test]
fn the_peak_is_within_a_tenth_of_stocks_and_mapped_weights_are_shared() {
    for host in hosts() {
        let stock = Held::new(&host, "devices=", "1");
        let [repacked, mapped] = ["1", "0"].map(|repack| Held::new(&host, "devices=Axletree", repack));
        let peaks = [&stock, &repacked, &mapped].map(|held| held.bytes("VmHWM"));
        println!("{}: stock, repacked and mapped peak at {peaks:?}", host.name);
        assert!(peaks.iter().all(|&peak| peak as f64 <= 1.1 * peaks[0] as f64), "{}: {peaks:?}", host.name);
        // Only anonymous memory is a process's own.
        let file = host.model(MODEL).metadata().unwrap().len();
        assert!(mapped.bytes("RssAnon") + file * 3 / 4 < repacked.bytes("RssAnon"), "{}", host.name);
    }
}

#[test]
fn mapped_weights_give_stocks_logits() {
    for mut host in hosts() {
        host.environment = vec![("AXLETREE_REPACK", "0".into())];
        for model in ["llama-quantized", "qwen3moe-quantized"] {
            let run = Run::ours(&host, model, &[]);
            run.assert_matches(&Run::stock(&host, model, &[]), Rounding::EightBits).assert_whole();
            assert!(!run.log.contains("Axletree_Repack"));
        }
    }
}
