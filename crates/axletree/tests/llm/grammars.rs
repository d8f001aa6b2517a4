//! Answers kept within a JSON Schema or a grammar.

use std::collections::BTreeSet;

use axletree::ErrorKind::InvalidInput;
use axletree::Result;
use axletree::llm::{Ending, Grammar, Message, ModelFile, Sample, Sampler, Tokenizer};
use serde_json::{Value, json};

use crate::support::gguf::{END_OF_TURN, Gguf, VOCABULARY_LEN, byte_token};
use crate::support::{assert_error, fixtures, inspect_gguf, load, open, options};

fn with_tokenizer(test: impl FnOnce(&Tokenizer)) {
    inspect_gguf(&Gguf::tiny(), |file| test(file.tokenizer().unwrap()));
}

/// Whether a model that insists on these tokens, and then on stopping, gets its way.
fn allows_tokens(grammar: &Grammar, tokens: impl Iterator<Item = u32>) -> bool {
    let mut sampler = Sampler::greedy().grammar(grammar.clone());
    tokens.chain([END_OF_TURN]).all(|token| {
        let mut logits = [f32::NEG_INFINITY; VOCABULARY_LEN];
        logits[token as usize] = 0.0;
        sampler.sample(&logits) == token
    })
}

fn allows(grammar: &Grammar, text: &str) -> bool {
    allows_tokens(grammar, text.bytes().map(byte_token))
}

#[test]
fn two_hundred_sampled_answers_obey_their_schema() {
    let schema = json!({
        "type": "object",
        "properties": {
            "s": {"type": "string", "minLength": 1, "maxLength": 4},
            "n": {"type": "integer", "minimum": -5, "maximum": 120},
            "l": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
            "p": {"type": "string", "pattern": "^[A-C]-[0-9]$"},
        },
        "required": ["s", "n", "l"],
        "$defs": {"item": {"anyOf": [{"enum": ["é", 7]}, {"type": "null"}]}},
    });
    let obeys = |value: &Value| {
        let is_code = |code: &Value| matches!(code.as_str().map(str::as_bytes), Some([b'A'..=b'C', b'-', b'0'..=b'9']));
        let is_item = |item: &Value| [json!("é"), json!(7), Value::Null].contains(item);
        value["s"].as_str().is_some_and(|text| (1..=4).contains(&text.chars().count()))
            && value["n"].as_f64().is_some_and(|number| (-5..=120).any(|whole| number == f64::from(whole)))
            && value["l"].as_array().is_some_and(|list| list.len() <= 2 && list.iter().all(is_item))
            && value.get("p").is_none_or(is_code)
            && value.as_object().unwrap().len() == 3 + value.get("p").iter().count()
    };
    // Some tokens reach over several parts of the JSON.
    let (file, _folder) = open(&Gguf::tiny().with_tokens(&[(262, "\":", 1), (263, "\",\"", 1)]));
    let mut context = load(&file.unwrap(), &options()).context().unwrap();
    let grammar = Grammar::json_schema(context.model().tokenizer().unwrap(), &schema.to_string()).unwrap();
    // Without this, a model with random weights spends most of its tokens on indentation.
    let mut sampler = Sampler::default().temperature(1.5).seed(1).logit_bias(byte_token(b'\n'), -4.0).grammar(grammar);
    let mut answers = BTreeSet::new();
    for _ in 0..200 {
        let mut generation = context.generate(&[1], &mut sampler).unwrap();
        let text = generation.by_ref().collect::<Result<String>>().unwrap();
        assert_eq!(generation.ending(), Some(Ending::Finished), "{text}");
        assert!(serde_json::from_str(&text).is_ok_and(|value| obeys(&value)), "{text}");
        answers.insert(text);
    }
    assert!(answers.len() > 190);
}

#[test]
fn draws_are_those_from_logits_that_were_masked_first() {
    with_tokenizer(|tokenizer| {
        let mut random = fastrand::Rng::with_seed(1);
        // With much allowed the likeliest tokens are tried, and with little a mask is made.
        for (last, top_k) in [(0x7F, 0), (0x7F, 1), (0x7F, 12), (0x30, 1), (0x30, 12), (0x04, 12)] {
            let grammar = Grammar::gbnf(tokenizer, &format!(r"root ::= [\x00-\x{last:02X}]{{99}}")).unwrap();
            let mut free = Sampler::default().seed(2).top_k(top_k).top_p(0.8).repeat_penalty(1.2);
            let mut bound = free.clone().grammar(grammar);
            for _ in 0..40 {
                let logits: Vec<f32> = (0..VOCABULARY_LEN + 9).map(|_| 4.0 * random.f32()).collect();
                let fits = |bytes: &[u8]| !bytes.is_empty() && bytes.iter().all(|&byte| byte <= last);
                let mask = |(token, &logit)| if fits(tokenizer.token_bytes(token)) { logit } else { f32::NEG_INFINITY };
                assert_eq!(bound.sample(&logits), free.sample(&Vec::from_iter((0..).zip(&logits).map(mask))));
            }
        }
    });
}

#[test]
fn gbnf_means_what_it_does_to_llama_cpp() {
    let cases: [(&str, &[&str], &[&str]); 10] = [
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"], &["s", "cat", "cats "]),
        (r#"root ::= ("a" | "ab") ("bc" | "d")"#, &["abc", "abd", "abbc", "ad"], &["ab", "ac"]),
        (r#"root ::= "(" root ")" root | """#, &["", "(())()"], &["(()", ")"]),
        (
            "# sums\r\nroot ::=\n  n-1 ( # more\n \"+\" n-1\n )*\n\nn-1 ::= [0-9] |\n [x]",
            &["1", "1+x+2"],
            &["1+", "12"],
        ),
        (r#"root ::= "ab"{2} "c"{1,} [d]{ 1 , 2 } "e"{0}"#, &["ababcd", "ababcccdd"], &["abbcd", "ababd", "ababcddd"]),
        (
            r#"root ::= [^\]"\\a-c-] . "\x41\u00e9\U0001F999/\n\t\"""#,
            &["世\nAé🦙/\n\t\""],
            &["-xAé🦙/\n\t\"", "]", "b"],
        ),
        (r"root ::= [\u0041-\uFFFF] [^\uD800-\uDFFFx]", &["\u{E000}🦙"], &["🦙a", "Ax"]),
        (r#"root ::= "a"+? "b" |"#, &["", "b", "aab"], &["a"]),
        (r#"root ::= root "a" | "b""#, &["b", "baa"], &["a"]),
        ("root ::= \"old\"\nroot ::= \"new\"", &["new"], &["old"]),
    ];
    with_tokenizer(|tokenizer| {
        for (source, inside, outside) in cases {
            let grammar = Grammar::gbnf(tokenizer, source).unwrap();
            inside.iter().for_each(|text| assert!(allows(&grammar, text), "{source} refuses {text:?}"));
            outside.iter().for_each(|text| assert!(!allows(&grammar, text), "{source} allows {text:?}"));
        }
        let grammar = Grammar::gbnf(tokenizer, r#"root ::= <|im_start|> !<[0-1,3]>* <[1]> "x""#).unwrap();
        let x = byte_token(b'x');
        let sequences: [&[u32]; 4] = [&[3, 1, x], &[3, x, 262, 1, x], &[3, 0, 1, x], &[x, 1, x]];
        assert_eq!(sequences.map(|tokens| allows_tokens(&grammar, tokens.iter().copied())), [true, true, false, false]);
    });
}

/// A rule in GBNF, with its texts of up to `MAX_LEN` letters.
fn random_rule(random: &mut fastrand::Rng, depth: usize) -> (String, BTreeSet<String>) {
    const MAX_LEN: usize = 4;
    let set = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect::<BTreeSet<_>>();
    let join = |left: &BTreeSet<String>, right: &BTreeSet<String>| {
        let joined = left.iter().flat_map(|left| right.iter().map(move |right| left.clone() + right));
        joined.filter(|text| text.len() <= MAX_LEN).collect::<BTreeSet<_>>()
    };
    if depth == 0 {
        let leaves: [(&str, &[&str]); 5] =
            [("\"a\"", &["a"]), ("\"ab\"", &["ab"]), ("[ab]", &["a", "b"]), ("[^a]", &["b"]), ("\"\"", &[""])];
        return random.choice(leaves).map(|(rule, texts)| (rule.into(), set(texts))).unwrap();
    }
    let [(left, left_texts), (right, right_texts)] = [(); 2].map(|()| random_rule(random, depth - 1));
    match random.usize(..5) {
        0 | 1 => (format!("{left} {right}"), join(&left_texts, &right_texts)),
        2 => (format!("({left} | {right})"), &left_texts | &right_texts),
        _ => {
            let signs = [("*", 0, MAX_LEN), ("+", 1, MAX_LEN), ("?", 0, 1), ("{2,3}", 2, 3)];
            let (sign, least, most) = random.choice(signs).unwrap();
            let powers = std::iter::successors(Some(set(&[""])), |texts| Some(join(texts, &left_texts)));
            (format!("({left}){sign}"), powers.take(most + 1).skip(least).flatten().collect())
        }
    }
}

#[test]
fn random_grammars_allow_exactly_their_language() {
    let spell =
        |bits: u32| (0..bits.ilog2()).map(|bit| if bits >> bit & 1 == 0 { 'a' } else { 'b' }).collect::<String>();
    with_tokenizer(|tokenizer| {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..40 {
            let (rule, texts) = random_rule(&mut random, 3);
            let grammar = Grammar::gbnf(tokenizer, &format!("root ::= {rule}")).unwrap();
            let allowed: BTreeSet<_> = (1..32).map(spell).filter(|text| allows(&grammar, text)).collect();
            assert_eq!(allowed, texts, "{rule}");
        }
    });
}

#[test]
fn an_object_gets_unlisted_properties_only_if_its_schema_needs_them() {
    let listing = |name: &str| json!({"type": "object", "properties": {name: {"type": "integer"}}});
    let cases = [
        (listing("a"), false),
        (json!({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [listing("a")]}}}), false),
        (json!({"properties": {"a": {}}, "additionalProperties": true}), true),
        (json!({"properties": {"a": {}}, "required": ["b"]}), true),
        (json!({"allOf": [{"$ref": "#/$defs/a"}, listing("b")], "$defs": {"a": listing("a")}}), true),
        (json!(true), true),
    ];
    with_tokenizer(|tokenizer| {
        for (schema, is_open) in cases {
            let grammar = Grammar::json_schema(tokenizer, &schema.to_string()).unwrap();
            assert_eq!(allows(&grammar, "{\n  \"a\": 1,\n  \"b\": 2\n}"), is_open, "{schema}");
            assert!(is_open || allows(&grammar, r#"{"a": 1}"#));
            assert!(!allows(&grammar, r#"{"a":   1, "b": 2}"#));
        }
    });
}

#[test]
fn what_cannot_be_obeyed_is_refused_with_its_cause() {
    let chain = |len: usize| (0..len).map(|at| format!("r{at} ::= \"a\" r{}\n", at + 1)).collect::<String>();
    with_tokenizer(|tokenizer| {
        for (source, cause) in [
            ("", "the rule root is not defined"),
            ("root ::= other", "the rule other is not defined"),
            ("a ::= \"é\"\nroot ::= \"é\" ;", "line 2, column 14"),
            ("root ::= \"a", "expected \""),
            (r#"root ::= "\q""#, "the escapes are"),
            ("root ::= <none>", "<none> is not one of the model's tokens"),
            ("root ::= <[9999]>", "9999"),
            ("root ::= root", "allows none"),
            ("root ::= .{3,2}", "less than the first"),
            ("root ::= .{99999999999}", "limit of 1000000"),
            (&format!("root ::= {}", "(".repeat(99)), "limit of 64"),
            (&chain(10_000), "limit of 10000"),
            (&" ".repeat(2 << 20), "limit of 1048576 bytes"),
        ] {
            assert_error(Grammar::gbnf(tokenizer, source), InvalidInput, &["the grammar", cause]);
        }
        let deep = Grammar::gbnf(tokenizer, &format!("root ::= r0\nr2000 ::= \"b\"\n{}", chain(2000))).unwrap();
        assert!(!allows(&deep, "aab"));
        for (schema, cause) in [
            ("{", "not JSON"),
            ("[]", "must be an object"),
            (r#"{"type": "array", "uniqueItems": true}"#, "uniqueItems"),
            (r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "Unsatisfiable"),
            (r##"{"$ref": "#/$defs/lost"}"##, "lost"),
            (r#"{"$ref": "other.json"}"#, "other.json"),
        ] {
            assert_error(Grammar::json_schema(tokenizer, schema), InvalidInput, &["JSON Schema", cause]);
        }

        let (other, _folder) = open(&Gguf::tiny().with_tokens(&[(262, "other", 1)]));
        let mut context = load(&other.unwrap(), &options()).context().unwrap();
        assert_error(context.generate(&[1], Sampler::greedy().grammar(deep)), InvalidInput, &["another tokenizer"]);
    });
}

#[test]
fn a_real_model_fills_in_a_record() {
    let Some(folder) = fixtures() else { return };
    let file = ModelFile::open(folder.join("smollm2-q8_0.gguf")).unwrap();
    let schema = r#"{"properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "type": "object", "required": ["name", "age"]}"#;
    let sampler = Sampler::greedy().grammar(Grammar::json_schema(file.tokenizer().unwrap(), schema).unwrap());
    let mut context = load(&file, &options().context_len(128)).context().unwrap();
    let question = Message::user("Maria is 31 years old. Give her name and age as JSON.");
    let text = context.reply(&[question], sampler).unwrap().collect::<Result<String>>().unwrap();
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), json!({"name": "Maria", "age": 31}));
}
