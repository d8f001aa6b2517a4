//! The flags that users of llama.cpp type by habit.

use std::fs::File;

use crate::support::gguf::{float, number, text};
use crate::{Desk, Gguf, Outcome};

/// So loose that the least change of the prompt or the settings changes the answer.
const RUN: &str = "run -dev CPU -t 1 -n 24 --seed 1";

fn answer(desk: &Desk, flags: &str) -> String {
    desk.succeed(&format!("{RUN} -m tiny.gguf {flags}")).stdout
}

#[test]
fn each_has_its_effect() {
    let desk = Desk::new();
    let usual = answer(&desk, "-p hi");
    for flags in
        ["-cnv", "-st", "-cnv -st", "-e", "-fa", "-fa on", "-b 2048 -ub 512", "--jinja --no-mmap --no-warmup -ngl auto"]
    {
        assert_eq!(answer(&desk, &format!("{flags} -p hi")), usual, "{flags}");
    }
    desk.write("system.txt", "brief\r\n");
    for (habit, ours) in [
        ("-no-cnv", "--raw"),
        ("-sysf system.txt", "--system-prompt brief"),
        ("--repeat-penalty 9 --repeat-last-n -1", "--repeat-penalty 9 --repeat-last-n 999"),
    ] {
        let [habit, ours] = [habit, ours].map(|flags| answer(&desk, &format!("-p hi {flags}")));
        assert!(habit == ours && habit != usual);
    }
    assert_eq!(desk.json("plan -m tiny.gguf -dev CPU --json -b 256 -ub 64")["n_batch"], 64);
}

#[test]
fn the_rest_are_bad_usage_with_a_remedy() {
    let desk = Desk::new();
    for (flags, remedy) in [("-md draft.gguf", "axletree plugin"), ("--mlock", "leave it out"), ("-tb 4", "-t sets")] {
        let Outcome { status, stderr, .. } = desk.run(&format!("{RUN} -m tiny.gguf -p hi {flags}"));
        let name = flags.split(' ').next().unwrap();
        assert!(status == Some(2) && stderr.contains(&format!("{name} is not")) && stderr.contains(remedy), "{stderr}");
    }
}

#[test]
fn a_conversation_answers_each_line() {
    let desk = Desk::new();
    desk.write("lines.txt", "hi\r\nmore\n");
    let converse = |flags: &str| {
        let lines = File::open(desk.0.path().join("lines.txt")).unwrap();
        let outcome = Outcome::of(desk.command(&format!("{RUN} -m tiny.gguf {flags}")).stdin(lines));
        (outcome.stderr.matches("wrote").count(), outcome.stdout.starts_with(&answer(&desk, "-p hi")))
    };
    assert_eq!(["-cnv", "-cnv -st", "-cnv -p hi"].map(converse), [(2, true), (1, true), (3, true)]);
}

#[test]
fn escapes_are_read_only_when_asked_for() {
    let desk = Desk::new();
    for mode in ["", " --raw"] {
        let [real, escaped, literal, undone] =
            ["-p a\n\tb", r"-e -p a\n\tb", r"-p a\n\tb", r"-e --no-escape -p a\n\tb"]
                .map(|flags| answer(&desk, &format!("{flags}{mode}")));
        assert!(escaped == real && literal == undone && literal != real);
    }
}

#[test]
fn flags_come_before_the_models_sampling_settings() {
    let desk = Desk::new();
    let stored = Gguf::tiny().with("general.sampling.temp", float(3.0)).with("general.sampling.top_k", number(200));
    stored.write(desk.0.path(), "own.gguf");
    let own = |flags: &str| desk.succeed(&format!("{RUN} -m own.gguf {flags}")).stdout;
    assert_eq!(own("-p hi"), answer(&desk, "-p hi --temp 3 --top-k 200"));
    assert_eq!(own("-p hi --temp 0.8 --top-k 40"), answer(&desk, "-p hi"));
    assert_ne!(own("-p hi"), answer(&desk, "-p hi"));
}

#[test]
fn a_template_and_its_variables_can_be_given() {
    let desk = Desk::new();
    Gguf::tiny()
        .with("tokenizer.chat_template", text("{{ raise_exception('not this one') }}"))
        .write(desk.0.path(), "tiny.gguf");
    desk.write("own.jinja", "\u{FEFF}{{ messages[0].content }}{{ ending.text }}\r\n");
    let given = answer(&desk, r#"-p hi --chat-template-file own.jinja --chat-template-kwargs {"ending":{"text":"!"}}"#);
    assert_eq!(given, answer(&desk, "-p hi! --raw"));
}
