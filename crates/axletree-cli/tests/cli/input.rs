//! Text, flags and names as users write them.

use std::fs::File;

use crate::{Desk, Outcome};

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let desk = Desk::new();
    let text = "één regel\n第二行\n".repeat(8);
    desk.write("clean.txt", &text);
    desk.write("saved.txt", format!("\u{FEFF}{}", text.replace('\n', "\r\n")));
    for command in ["perplexity -c 64", "run --raw -n 8 --temp 0"] {
        let result = |file| desk.succeed(&format!("{command} -m tiny.gguf -f {file}")).stdout;
        assert_eq!(result("clean.txt"), result("saved.txt"));
    }
    assert!(desk.succeed("perplexity -m tiny.gguf -f clean.txt -c 64 --chunks 1").stdout.starts_with("PPL = "));
}

#[test]
fn a_prompt_is_the_same_from_a_file_an_argument_and_standard_input() {
    let (desk, saved) = (Desk::new(), "\u{FEFF}مرحبا\r\nनमस्ते🌍\r\n");
    let line = "run -m tiny.gguf -dev CPU -n 12 --temp 0";
    desk.write("clean.txt", "مرحبا\nनमस्ते🌍");
    desk.write("utf16.txt", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    // The summary starts with the number of tokens that were read.
    let seen = |outcome: Outcome| (outcome.stdout, outcome.stderr.split(" at ").next().unwrap().to_owned());
    let expected = seen(desk.succeed(&format!("{line} -f clean.txt")));
    assert_eq!(seen(Outcome::of(desk.command(line).args(["-p", saved.trim_end_matches('\n')]))), expected);
    assert_eq!(
        seen(Outcome::of(desk.command(line).stdin(File::open(desk.0.path().join("utf16.txt")).unwrap()))),
        expected
    );
}

#[test]
fn flags_take_each_habitual_spelling() {
    let desk = Desk::new();
    let plan = |flags: &str| {
        let mut plan = desk.json(&format!("plan -m tiny.gguf --json {flags}"));
        plan["devices"][0]["available_bytes"].take();
        plan
    };
    let expected = plan("--device CPU --tensor-split 3,1 --n-gpu-layers all --cache-type-k Q8_0 --split-mode layer");
    for flags in ["-dev cpu -ts 3/1 -ngl ALL -ctk q8_0 -sm LAYER", "-dev none -ts 0.75,0.25 -ngl -1 -ctk q8_0 -t -1"] {
        assert_eq!(plan(flags), expected, "{flags}");
    }
    desk.succeed("run -m tiny.gguf -dev CPU -p hi -c 32 -n -1 --seed -1");
}

#[cfg(target_os = "linux")]
#[test]
fn a_path_need_not_be_utf_8() {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    let desk = Desk::new();
    let latin1 = |name: &str| OsString::from_vec([b"caf\xE9-", name.as_bytes()].concat());
    let models = [("tiny.gguf".to_owned(), crate::Gguf::tiny())].into_iter().chain(crate::Gguf::tiny().shards(2));
    models.for_each(|(name, model)| std::fs::write(desk.0.path().join(latin1(&name)), model.bytes()).unwrap());
    let run = "run -dev CPU -p hi -n 4 --temp 0 -m";
    let expected = desk.succeed(&format!("{run} tiny.gguf")).stdout;
    for name in ["tiny.gguf", "tiny-Q4_K_M-00002-of-00002.gguf"] {
        assert_eq!(Outcome::of(desk.command(run).arg(latin1(name))).stdout, expected);
    }
    for line in ["plan -dev CPU -m", "bench -dev CPU -p 2 -n 0 -r 1 -m", "check -dev CPU -m", "metadata -m"] {
        assert_eq!(Outcome::of(desk.command(line).arg(latin1("tiny.gguf"))).status, Some(0), "{line}");
    }
}
