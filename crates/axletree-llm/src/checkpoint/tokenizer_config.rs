//! What the files beside `tokenizer.json` add to it: named and added tokens, stop tokens and the chat template.

use std::path::Path;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::Value;

use super::vocabulary::{AddedToken, MAX_ADDED_TOKENS};
use crate::files::{Entries, SmallJson, read_optional_json, read_text_within};
use crate::text::vocabulary::Vocabulary;

/// `tokenizer_config.json`, or the older `special_tokens_map.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    added_tokens_decoder: Option<Entries<usize, AddedToken, MAX_ADDED_TOKENS>>,
    chat_template: SmallJson,
    bos_token: SmallJson,
    eos_token: SmallJson,
    unk_token: SmallJson,
    sep_token: SmallJson,
    pad_token: SmallJson,
    cls_token: SmallJson,
    mask_token: SmallJson,
    additional_special_tokens: SmallJson,
    extra_special_tokens: SmallJson,
}

/// A token is its text, or an object that holds it.
fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl TokenizerConfig {
    fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let usual = [
            ("bos_token", &self.bos_token.0),
            ("eos_token", &self.eos_token.0),
            ("unk_token", &self.unk_token.0),
            ("sep_token", &self.sep_token.0),
            ("pad_token", &self.pad_token.0),
            ("cls_token", &self.cls_token.0),
            ("mask_token", &self.mask_token.0),
        ];
        let extra = self.extra_special_tokens.0.as_object().into_iter().flatten().map(|(name, token)| (&**name, token));
        usual.into_iter().chain(extra).filter_map(|(name, token)| Some((name, text_of(token)?)))
    }

    fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let listed = [&self.additional_special_tokens, &self.extra_special_tokens].map(|tokens| one_or_many(&tokens.0));
        self.named_tokens().map(|(_, text)| text).chain(listed.into_iter().flatten().filter_map(text_of))
    }

    fn default_template(&self) -> Option<&str> {
        one_or_many(&self.chat_template.0)
            .iter()
            .find_map(|entry| entry.as_str().or(entry["template"].as_str().filter(|_| entry["name"] == "default")))
    }
}

pub(super) fn apply(folder: &Path, vocabulary: &mut Vocabulary<'_>) -> Result<()> {
    let path = folder.join("tokenizer_config.json");
    let mut config: TokenizerConfig = read_optional_json(&path)?;
    let older: TokenizerConfig = read_optional_json(&folder.join("special_tokens_map.json"))?;

    for (id, added) in config.added_tokens_decoder.take().map_or_else(Vec::new, |entries| entries.0) {
        added.insert_if_missing(id, &mut vocabulary.pieces).map_err(|error| error.context(path.display()))?;
    }
    let special: rustc_hash::FxHashSet<&str> = config.special_tokens().chain(older.special_tokens()).collect();
    vocabulary
        .pieces
        .iter_mut()
        .filter(|piece| special.contains(&*piece.text))
        .for_each(|piece| piece.promote_markup());

    for name in ["config.json", "generation_config.json"] {
        let json: Value = read_optional_json(&folder.join(name))?;
        let stops = one_or_many(&json["eos_token_id"]).iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        vocabulary.other_stops.extend(stops);
    }
    let named = || config.named_tokens().chain(older.named_tokens());
    let token = |name: &str| {
        let (_, text) = named().find(|(key, _)| *key == name)?;
        Some(vocabulary.pieces.iter().position(|piece| piece.text == text)? as u32)
    };
    let bos = token("bos_token").or(vocabulary.prefix.first().copied());
    let eos = token("eos_token").or(vocabulary.other_stops.first().copied());
    (vocabulary.bos, vocabulary.eos) = (bos, eos);
    for (is_added, token, side) in
        [(config.add_bos_token, bos, &mut vocabulary.prefix), (config.add_eos_token, eos, &mut vocabulary.suffix)]
    {
        match is_added {
            Some(true) if side.is_empty() => side.extend(token),
            Some(false) => side.retain(|&added| Some(added) != token),
            _ => {}
        }
    }
    let implied =
        [("bos_token", bos), ("eos_token", eos)].map(|(name, token)| Some((name, vocabulary.text_of(token)?)));
    let named = named().chain(implied.into_iter().flatten()).map(|(name, text)| (name.to_owned(), text.to_owned()));
    vocabulary.named_tokens = named.collect();

    let template_path = folder.join("chat_template.jinja");
    vocabulary.chat_template = if template_path.exists() {
        Some(read_text_within(&template_path, 1)?)
    } else {
        config.default_template().map(String::from)
    };
    Ok(())
}
