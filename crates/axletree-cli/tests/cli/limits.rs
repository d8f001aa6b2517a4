//! Each limit of `docs/limits.md` on files is refused by name, with little memory and time.

use std::fs::File;

use serde_json::json;

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{Gguf, Value, array, number, text};
use crate::{Desk, Outcome};

const MIB: usize = 1 << 20;
const TOKENS: usize = 1 << 20;

#[track_caller]
fn assert_refused(desk: &Desk, flags: &str, limit: &str) {
    confined(desk, &format!("run -dev CPU -n 1 {flags}")).assert_failed(limit);
}

fn confined(desk: &Desk, line: &str) -> Outcome {
    // With a mapped header of at most 100 MiB, this heap makes 256 MB. The seconds are the CPU's, and catch a runaway.
    let launcher = ["sh", "-c", "ulimit -d 147000 && ulimit -t 5 && exec \"$@\"", "sh"];
    Outcome::of(&mut desk.command_under(&launcher, line))
}

/// Makes the file this long with zeros, which take no room on disk.
fn extend(desk: &Desk, name: &str, len: usize) {
    File::options().append(true).create(true).open(desk.0.path().join(name)).unwrap().set_len(len as u64).unwrap();
}

fn array_start(element_type: u32, len: usize) -> Vec<u8> {
    [&element_type.to_le_bytes()[..], &(len as u64).to_le_bytes()].concat()
}

#[test]
fn a_gguf_header_whose_counts_are_past_the_limits() {
    let desk = Desk::new();
    let header =
        |tensors: u64, keys: u64| [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat();
    let key = |value_type: u8, start: &[u8]| [&header(0, 1), &text("k").1, &[value_type, 0, 0, 0][..], start].concat();
    let cases = [
        (header(65_537, 0), "tensors is 65537, above the limit of 65536"),
        (header(0, 65_537), "keys is 65537, above the limit of 65536"),
        ([header(0, 1), text(&"k".repeat(257)).1].concat(), "limit of 256"),
        ([header(1, 0), text("t").1, number(5).1].concat(), "limit of 4"),
        (key(8, &(64 * MIB as u64 + 1).to_le_bytes()), "limit of 67108864"),
        (key(9, &array_start(0, TOKENS + 1)), "limit of 1048576"),
        (key(9, &array_start(9, 1).repeat(100_000)), "limit of 4"),
    ];
    for (start, limit) in cases {
        desk.write("big.gguf", start);
        extend(&desk, "big.gguf", 4096 * MIB);
        assert_refused(&desk, "-m big.gguf -p hi", limit);
    }
}

#[test]
fn a_gguf_header_that_is_too_long_in_the_smallest_values() {
    let desk = Desk::new();
    let empty_strings = [array_start(8, TOKENS), vec![0; 8 * TOKENS]].concat();
    let nested = Value(9, [array_start(9, 13), empty_strings.repeat(13)].concat());
    Gguf::tiny().with("padding", nested).write(desk.0.path(), "big.gguf");
    assert_refused(&desk, "-m big.gguf -p hi", "limit of 104857600");
}

#[test]
fn a_gguf_model_or_tokenizer_past_the_limits() {
    let desk = Desk::new();
    let long = text(&"\0".repeat(MIB + 1));
    let markers = array((0..264).map(|token| text(&format!("{token:60000}"))).collect());
    let tiny = Gguf::tiny;
    let cases = [
        (tiny().with("llama.block_count", number(1025)), "from 1 to 1024"),
        (tiny().with("llama.context_length", number((1 << 24) + 1)), "from 1 to 16777216"),
        (tiny().with("general.architecture", long.clone()), "limit of 1 MiB"),
        (tiny().with("tokenizer.ggml.tokens", array(vec![long.clone()])), "limit of 1 MiB"),
        (tiny().with("tokenizer.chat_template", long), "limit of 1 MiB"),
        (
            tiny().with("tokenizer.chat_template", text("{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}")),
            "wrote past the limit",
        ),
        (
            tiny()
                .with("tokenizer.ggml.tokens", markers)
                .with("tokenizer.ggml.token_type", array(vec![number(3); 264])),
            "limit of 2097152",
        ),
    ];
    for (model, limit) in cases {
        model.write(desk.0.path(), "big.gguf");
        assert_refused(&desk, "-m big.gguf -p hi", limit);
    }
}

#[test]
fn a_checkpoint_past_the_limits() {
    let nested = format!("{{\"a\": {}", "[".repeat(100_000));
    let far_token = json!({"model": {"vocab": {"a": 1u64 << 40}, "merges": []}}).to_string();
    let long_header = [&(16 * MIB as u64 + 1).to_le_bytes()[..], b"{"].concat();
    let cases: [(&str, &[u8], Option<usize>, &str); 6] = [
        ("config.json", b"{", Some(MIB + 1), "limit of 1 MiB"),
        ("config.json", nested.as_bytes(), None, "recursion limit"),
        ("chat_template.jinja", b"", Some(MIB + 1), "limit of 1 MiB"),
        ("tokenizer.json", b"{", Some(32 * MIB + 1), "limit of 32 MiB"),
        ("tokenizer.json", far_token.as_bytes(), None, "limit of 1048576"),
        ("model.safetensors", &long_header, Some(4096 * MIB), "limit of 16777216"),
    ];
    for (name, start, len, limit) in cases {
        let desk = Desk::new();
        Checkpoint::tiny().write(desk.0.path());
        desk.write(name, start);
        extend(&desk, name, len.unwrap_or(start.len()));
        assert_refused(&desk, "-m . -p hi", limit);
    }
}

#[test]
fn a_text_past_the_limit() {
    let desk = Desk::new();
    extend(&desk, "big.txt", 128 * MIB + 1);
    for file in ["big.txt", "/dev/zero"] {
        assert_refused(&desk, &format!("-m tiny.gguf -f {file}"), "limit of 128 MiB");
    }
}

#[test]
fn the_command_survives_any_template() {
    let desk = Desk::new();
    let cycle = "{% set n = namespace() %}{% set n.s = n %}";
    let templates = [
        format!("{cycle}{{{{ n }}}}"),
        format!("{cycle}{{{{ n ~ '' }}}}"),
        format!("{{{{ a{} }}}}", "+a".repeat(400_000)),
        "{% for a in [1] %}{{ loop.cycle() }}{% endfor %}".to_owned(),
        "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}".to_owned(),
    ];
    for template in templates {
        Gguf::tiny().with("tokenizer.chat_template", text(&template)).write(desk.0.path(), "big.gguf");
        assert_refused(&desk, "-m big.gguf -p hi", "chat template");
    }
}

#[test]
fn long_json_files_take_memory_in_proportion() {
    let objects = format!("[{}{{}}]", r#"{"a":0},"#.repeat(MIB));
    let steps = |count| json!({"type": "Sequence", "pretokenizers": vec![json!({"type": "Digits"}); count]});
    let tokenizer =
        |key: &str, value: &str| format!(r#"{{"{key}": {value}, "model": {{"vocab": {{}}, "merges": []}}}}"#);
    let cases = [
        ("tokenizer_config.json", format!(r#"{{"unknown": {objects}}}"#), None),
        ("tokenizer_config.json", format!(r#"{{"chat_template": {objects}}}"#), Some("limit of 16384")),
        ("tokenizer.json", tokenizer("normalizer", &objects), Some("limit of 16384")),
        ("tokenizer.json", tokenizer("pre_tokenizer", &steps(20_000).to_string()), Some("limit of 16384")),
        ("tokenizer.json", tokenizer("pre_tokenizer", &steps(33).to_string()), Some("limit of 32")),
        (
            "tokenizer.json",
            tokenizer("normalizer", r#"{"type": "Replace", "pattern": {"Regex": "(\\w{99}){99}"}}"#),
            Some("limit of 50000"),
        ),
        ("tokenizer.json", format!(r#"{{"model": {{"vocab": {{}}, "merges": [{objects}]}}}}"#), Some("model.merges")),
    ];
    for (name, contents, limit) in cases {
        let desk = Desk::new();
        Checkpoint::tiny().write(desk.0.path());
        desk.write(name, contents);
        match limit {
            Some(limit) => assert_refused(&desk, "-m . -p ab --raw", limit),
            None => assert_eq!(confined(&desk, "run -dev CPU -t 1 -n 1 -m . -p ab --raw").status, Some(0)),
        }
    }
}

#[test]
fn a_safetensors_header_of_small_values_takes_little_memory() {
    let (desk, header) = (Desk::new(), format!(r#"{{"a": [{}0]}}"#, "[0],".repeat(3 * MIB)));
    Checkpoint::tiny().write(desk.0.path());
    desk.write("model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    assert_refused(&desk, "-m . -p ab", "limit of 16384");
}

#[test]
fn one_long_word_is_tokenized_in_little_memory() {
    let desk = Desk::new();
    Checkpoint::tiny().write(desk.0.path());
    let score = |len: usize| {
        desk.write("word.txt", "aab".repeat(len));
        confined(&desk, "perplexity -m . -f word.txt -c 8 --chunks 1 -dev CPU -t 1").stdout
    };
    let expected = score(10);
    assert!(expected.starts_with("PPL = "));
    assert_eq!(score(MIB), expected);
}
