//! Reads a tokenizer's definition from `tokenizer.json` and the files beside it.

use std::borrow::Cow;
use std::path::Path;

use axletree_core::{Error, Result};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use crate::errors::{invalid_model, unsupported};
use crate::files::{read_json, read_optional_json, read_text_within};
use crate::text::parse_byte_token;
use crate::text::vocabulary::{Alphabet, MAX_TOKENS, MergeRule, Piece, PieceKind, SpacePrefix, Vocabulary, patterns};

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: BytePairModel,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

#[derive(Deserialize)]
struct BytePairModel {
    vocab: FxHashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(default)]
    byte_fallback: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

pub(crate) fn read_vocabulary(folder: &Path) -> Result<Vocabulary<'static>> {
    let path = folder.join("tokenizer.json");
    let mut vocabulary = convert(read_json(&path)?).map_err(|error| error.context(path.display()))?;

    let settings: Value = read_optional_json(&folder.join("tokenizer_config.json"))?;
    // Older checkpoints name their tokens here.
    let special: Value = read_optional_json(&folder.join("special_tokens_map.json"))?;
    let token = |key: &str| {
        let text =
            [&settings, &special].iter().find_map(|json| json[key].as_str().or(json[key]["content"].as_str()))?;
        token_of(&vocabulary.pieces, text)
    };
    (vocabulary.begin, vocabulary.end) = (vocabulary.begin.or(token("bos_token")), token("eos_token"));
    vocabulary.add_begin = settings["add_bos_token"].as_bool().unwrap_or(vocabulary.add_begin);
    vocabulary.add_end = settings["add_eos_token"].as_bool().unwrap_or(false);
    for name in ["config.json", "generation_config.json"] {
        let json: Value = read_optional_json(&folder.join(name))?;
        let stops = one_or_many(&json["eos_token_id"]).iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        vocabulary.other_stops.extend(stops);
    }
    vocabulary.end = vocabulary.end.or(vocabulary.other_stops.first().copied());

    let template_path = folder.join("chat_template.jinja");
    vocabulary.chat_template = if template_path.exists() {
        Some(read_text_within(&template_path, 1)?)
    } else {
        let named =
            |entry: &'_ Value| entry["template"].as_str().filter(|_| entry["name"] == "default").map(String::from);
        one_or_many(&settings["chat_template"])
            .iter()
            .find_map(|entry| entry.as_str().map(String::from).or(named(entry)))
    };
    Ok(vocabulary)
}

fn token_of(pieces: &[Piece<'_>], text: &str) -> Option<u32> {
    Some(pieces.iter().position(|piece| piece.text == text)? as u32)
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The steps of one stage, which is null, a step, or a sequence of them under `key`.
fn steps<'v>(stage: &'v Value, key: &str) -> impl Iterator<Item = &'v Value> + use<'v> {
    one_or_many(if stage["type"] == "Sequence" { &stage[key] } else { stage }).iter().filter(|step| !step.is_null())
}

fn refuse(stage: &str, step: &Value) -> Error {
    unsupported(format!("the {stage} {step} is not supported"))
}

fn convert(file: TokenizerFile) -> Result<Vocabulary<'static>> {
    let mut compose = false;
    let mut prefix = SpacePrefix::Never;
    for step in steps(&file.normalizer, "normalizers") {
        match step["type"].as_str() {
            Some("NFC") => compose = true,
            Some("Prepend") if step["prepend"] == "▁" => prefix = SpacePrefix::Always,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => {}
            _ => return Err(refuse("normalizer", step)),
        }
    }
    let alphabet = alphabet(&file.pre_tokenizer, prefix)?;

    let BytePairModel { vocab, merges, ignore_merges, byte_fallback } = file.model;
    let last_id = vocab.values().chain(file.added_tokens.iter().map(|added| &added.id)).max().copied().unwrap_or(0);
    if last_id >= MAX_TOKENS {
        return Err(invalid_model(format!("the token id {last_id} is above the limit of {MAX_TOKENS}")));
    }
    let mut pieces = vec![Piece::new(Cow::Borrowed(""), PieceKind::Unused); last_id + 1];
    for (text, id) in vocab {
        let kind = if byte_fallback && parse_byte_token(&text).is_some() { PieceKind::Byte } else { PieceKind::Normal };
        pieces[id] = Piece::new(text.into(), kind);
    }
    for AddedToken { id, content, special, lstrip, rstrip } in file.added_tokens {
        let kind = if special { PieceKind::Control } else { PieceKind::Added };
        pieces[id] = Piece { text: content.into(), kind, trims_before: lstrip, trims_after: rstrip };
    }
    let merges = merges.into_iter().map(|merge| match merge {
        Merge::Joined(pair) => pair.into(),
        Merge::Pair(pair) => pair.join(" ").into(),
    });

    let begin = steps(&file.post_processor, "processors")
        .find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str())
        .and_then(|text| token_of(&pieces, text));
    let vocabulary = Vocabulary::new(pieces, alphabet, MergeRule::Ranked(merges.collect()));
    Ok(Vocabulary { whole_words: ignore_merges, compose, begin, add_begin: begin.is_some(), ..vocabulary })
}

fn alphabet(pre_tokenizer: &Value, mut prefix: SpacePrefix) -> Result<Alphabet> {
    let mut splits = Vec::new();
    let mut is_byte_level = false;
    for step in steps(pre_tokenizer, "pretokenizers") {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" => splits.push(pattern.to_owned()),
            (Some("Digits"), _) if step["individual_digits"] == true => splits.push(patterns::DIGIT.to_owned()),
            (Some("Digits"), _) => splits.push(patterns::NUMBER.to_owned()),
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                is_byte_level = true;
                splits.extend((step["use_regex"] != false).then(|| patterns::GPT2.to_owned()));
            }
            (Some("Metaspace"), _) if step["split"] == false => {
                prefix = match step["prepend_scheme"].as_str() {
                    Some("first") => SpacePrefix::AtStartIfAbsent,
                    Some("never") => SpacePrefix::Never,
                    _ => SpacePrefix::IfAbsent,
                };
            }
            _ => return Err(refuse("pre_tokenizer", step)),
        }
    }
    match (is_byte_level, splits.is_empty()) {
        (true, _) => Ok(Alphabet::Bytes { splits }),
        (false, true) => Ok(Alphabet::Characters { prefix }),
        (false, false) => Err(refuse("pre_tokenizer", pre_tokenizer)),
    }
}
