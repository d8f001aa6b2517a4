//! The flags of `run` that shape an answer.

use serde_json::Value;

use crate::support::gguf::{END_OF_TURN, byte_token};
use crate::{Desk, Outcome};

fn run(desk: &Desk, flags: &[&str]) -> Outcome {
    Outcome::of(desk.command("run -m tiny.gguf -dev CPU -t 1 --seed 1 -p hi").args(flags))
}

#[test]
fn a_schema_or_a_grammar_is_obeyed() {
    let (desk, schema, grammar) = (Desk::new(), r#"{"const": {"a": [1]}}"#, r#"root ::= "one\ntwo -3""#);
    desk.write("schema.json", format!("\u{FEFF}{schema}\r\n"));
    desk.write("rules.gbnf", grammar);
    for flags in [["--json-schema", schema], ["-j", schema], ["-jf", "schema.json"]] {
        assert_eq!(serde_json::from_str::<Value>(&run(&desk, &flags).stdout).unwrap().to_string(), r#"{"a":[1]}"#);
    }
    let cases: [(&[&str], &str); 4] = [
        (&["--grammar", grammar], "one\ntwo -3\n"),
        (&["--grammar-file", "rules.gbnf", "--reverse-prompt", "none", "-r", "-3"], "one\ntwo \n"),
        (&["--grammar", grammar, "-e", "-r", r"\n"], "one\n"),
        (&["-j", "{}", "-n", "1"], "{\n"),
    ];
    for (flags, expected) in cases {
        let Outcome { stdout, stderr, .. } = run(&desk, flags);
        assert_eq!((&*stdout, stderr.contains("-n ended the answer")), (expected, flags.contains(&"-n")), "{stderr}");
    }
}

#[test]
fn biases_steer_and_forbid() {
    let (desk, z, end) = (Desk::new(), format!("{}+50", byte_token(b'z')), format!("{END_OF_TURN}+99.5"));
    assert_eq!(run(&desk, &["-n", "3", "-l", &z, "--logit-bias", &end]).stdout, "\n");
    assert_eq!(run(&desk, &["-n", "3", "-l", &z, "-l", &end, "--ignore-eos"]).stdout, "zzz\n");
    assert_eq!(run(&desk, &["-n", "3", "-l", &z, "-l", &format!("{END_OF_TURN}-inf")]).stdout, "zzz\n");
}

#[test]
fn mistakes_are_named() {
    let desk = Desk::new();
    run(&desk, &["--grammar", "root := x"]).assert_failed("line 1, column 6: expected ::=");
    run(&desk, &["--json-schema", "schema.json"]).assert_failed("not JSON");
    run(&desk, &["--grammar-file", "lost.gbnf"]).assert_failed("lost.gbnf");
    run(&desk, &["-l", "999+1"]).assert_failed("outside the vocabulary");
    for flags in [&["-j", "{}", "--grammar", "x"][..], &["-l", "12"], &["-l", "12+nan"], &["-r", ""]] {
        assert_eq!(run(&desk, flags).status, Some(2), "{flags:?}");
    }
}
