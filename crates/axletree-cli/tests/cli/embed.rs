//! `axletree embed`

use serde_json::from_value;

use crate::Desk;
use crate::support::gguf::WIDTH;

fn vectors(desk: &Desk, input: &str) -> Vec<Vec<f32>> {
    let rows = desk.json(&format!("embed -m tiny.gguf -o json {input}"));
    rows.as_array().unwrap().iter().map(|row| from_value(row["embedding"].clone()).unwrap()).collect()
}

#[test]
fn each_line_gets_a_vector_however_the_file_was_saved() {
    let desk = Desk::new();
    desk.write("clean.txt", "one\ntwo");
    desk.write("notepad.txt", "\u{feff}one\r\ntwo\r\n");
    let clean = vectors(&desk, "-f clean.txt");
    assert!(clean.len() == 2 && clean[0].len() == WIDTH && clean[0] != clean[1]);
    assert_eq!(vectors(&desk, "-f notepad.txt"), clean);

    let alone = vectors(&desk, "-p two").remove(0);
    assert!(alone.iter().zip(&clean[1]).all(|(a, b)| (a - b).abs() < 1e-2), "{alone:?}");
    let text = desk.succeed("embed -m tiny.gguf -p two").stdout;
    assert_eq!(Vec::from_iter(text.split_whitespace().map(|number| number.parse::<f32>().unwrap())), alone);
}

#[test]
fn a_long_text_is_cut_with_a_warning_and_no_text_is_an_error() {
    let desk = Desk::new();
    let said = desk.succeed(&format!("embed -m tiny.gguf -c 16 -p {}", "x".repeat(99))).stderr;
    assert!(said.contains("cut to their first 16 tokens"), "{said}");
    desk.write("empty.txt", "");
    desk.run("embed -m tiny.gguf -f empty.txt").assert_failed("the file is empty");
    assert_eq!(desk.run("embed -m tiny.gguf").status, Some(2));
}
