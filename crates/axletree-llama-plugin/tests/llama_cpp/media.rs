//! Pictures in `llama-mtmd-cli` and speech in whisper.cpp: nothing is declined, and the answer is stock's.

use std::process::Command;

use crate::host::{Host, hosts, plugin, work_of};

struct Answer {
    text: Vec<u8>,
    log: String,
}

fn answer(command: &mut Command) -> Answer {
    let output = command.env("AXLETREE_PLUGIN_LOG", "1").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}\n{command:?}: {}", output.status);
    Answer { text: output.stdout, log }
}

impl Answer {
    fn assert_is(&self, stock: &Answer) {
        let declined: Vec<_> = self.log.lines().filter(|line| line.contains("Axletree leaves")).collect();
        assert_eq!(declined, [""; 0]);
        assert!(work_of("Axletree", &self.log)[0] > 0, "{}\nthe plugin ran nothing", self.log);
        assert_eq!(self.text.escape_ascii().to_string(), stock.text.escape_ascii().to_string());
    }

    fn assert_mentions(&self, words: &str) {
        let text = String::from_utf8_lossy(&self.text);
        assert!(text.contains(words), "{text:?} should mention {words:?}");
    }
}

fn describe(host: &Host, is_ours: bool, model: &str, picture: &str, arguments: &[&str]) -> Answer {
    let mut command = host.command("bin/llama-mtmd-cli", is_ours.then(plugin).as_deref());
    command.arg("-m").arg(host.model(model)).arg("--mmproj").arg(host.model(&format!("{model}-mmproj")));
    command.arg("--image").arg(host.fixture(picture)).args("--temp 0 -t 2 -c 512 --no-warmup".split(' '));
    if is_ours {
        // Before ggml 1.0, `-dev` does not reach the vision tower.
        command.args(["-dev", "Axletree"]).env("MTMD_BACKEND_DEVICE", "Axletree");
    }
    command.args(arguments);
    // On a busy machine b9222 may exit before its logging thread has printed all. A whole answer ends in a blank line.
    let answer = (0..20).map(|_| answer(&mut command)).find(|answer| answer.text.ends_with(b"\n\n"));
    let answer = answer.expect("no answer was printed whole");
    // The text model and the vision tower each open the device.
    assert_eq!(answer.log.matches("axletree: Axletree ran ").count() >= 2, is_ours, "{}", answer.log);
    answer
}

#[test]
fn a_tiny_vision_model_answers_as_stock_does() {
    for host in hosts() {
        let ask = |is_ours, picture| {
            describe(&host, is_ours, "vision", picture, &["--chat-template", "gemma", "-p", "w", "-n", "6"])
        };
        let [red, blue] = ["red.ppm", "blue.ppm"].map(|picture| {
            let stock = ask(false, picture);
            ask(true, picture).assert_is(&stock);
            stock.text
        });
        assert_ne!(red, blue, "the answer must depend on the picture");
    }
}

#[test]
#[ignore = "it takes minutes on conda-forge's builds; set AXLETREE_TEST_SMOLVLM=1 for scripts/setup-plugin-tests"]
fn smolvlm_describes_a_picture() {
    for host in hosts() {
        let [ours, stock] = [true, false].map(|is_ours| {
            describe(&host, is_ours, "smolvlm", "red.ppm", &["-p", "What is in this picture?", "-n", "16"])
        });
        ours.assert_is(&stock);
        ours.assert_mentions("red circle");
    }
}

#[test]
fn whisper_transcribes_speech_and_reuses_its_translations() {
    let Some(host) = hosts().pop() else { return };
    let [ours, stock] = [Some(plugin()), None].map(|plugin| {
        let mut command = host.command(host.fixture("whisper-cli"), plugin.as_deref());
        command.arg("-m").arg(host.fixture("whisper-tiny.bin")).arg("-f").arg(host.fixture("speech.wav"));
        // Greedy, and with an encoder no longer than the speech needs.
        answer(command.args("-t 2 -bs 1 -bo 1 -ac 384 -nt".split(' ')))
    });
    ours.assert_is(&stock);
    ours.assert_mentions("this is a test");
    // The convolutions, the encoder, the cross-attention cache and the prompt are one graph each, and decode is one more.
    let [_, graphs, translations] = work_of("Axletree", &ours.log);
    assert!(graphs >= 15 && translations <= 6, "{translations} translations for {graphs} graphs");
}
