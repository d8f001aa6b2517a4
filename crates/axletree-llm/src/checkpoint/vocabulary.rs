//! Reads a BPE or WordPiece tokenizer's definition from `tokenizer.json`.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use axletree_core::Result;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{pipeline, tokenizer_config};
use crate::Tokenizer;
use crate::errors::{invalid_model, unsupported};
use crate::files::{Entries, List, SmallJson, Text, parse_json, read_json_text};
use crate::text::parse_byte_token;
use crate::text::vocabulary::{
    Algorithm, MAX_TOKENS, Matching, Merge, MergeRule, Piece, PieceKind, Vocabulary, WordOptions,
};

pub(super) const MAX_ADDED_TOKENS: usize = 1 << 18;
/// Converted SentencePiece models list every way to make a token.
const MAX_MERGES: usize = 2 * MAX_TOKENS;

#[derive(Deserialize)]
struct TokenizerFile<'a> {
    added_tokens: Option<List<AddedToken, MAX_ADDED_TOKENS>>,
    #[serde(default)]
    normalizer: SmallJson,
    #[serde(default)]
    pre_tokenizer: SmallJson,
    #[serde(default)]
    post_processor: SmallJson,
    #[serde(borrow)]
    model: TokenizerModel<'a>,
}

#[derive(Deserialize)]
struct TokenizerModel<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Entries<Text<'a>, usize, MAX_TOKENS>,
    #[serde(borrow)]
    merges: Option<List<Merge<'a>, MAX_MERGES>>,
    max_input_chars_per_word: Option<usize>,
    ignore_merges: Option<bool>,
    byte_fallback: Option<bool>,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// All that can be read of a model of another type.
#[derive(Deserialize)]
struct AnyFile {
    model: AnyModel,
}

#[derive(Deserialize)]
struct AnyModel {
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct AddedToken {
    /// `tokenizer_config.json` has it as a key instead.
    id: Option<usize>,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    normalized: bool,
}

impl AddedToken {
    fn into_piece(self) -> Piece<'static> {
        let AddedToken { content, special, lstrip, rstrip, single_word, normalized, .. } = self;
        let kind = if special { PieceKind::Control } else { PieceKind::Added };
        Piece { text: content.into(), kind, matching: Matching { lstrip, rstrip, single_word, normalized } }
    }

    /// Adds it, unless the id is special already or has another text.
    pub(super) fn insert_if_missing(self, id: usize, pieces: &mut Vec<Piece<'_>>) -> Result<()> {
        let piece = slot(pieces, id)?;
        if piece.kind == PieceKind::Unused || (piece.kind == PieceKind::Normal && piece.text == self.content) {
            *piece = self.into_piece();
        }
        Ok(())
    }
}

pub(crate) fn read_tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let text = read_json_text(&path)?;
    let mut vocabulary = parse(&text).map_err(|error| error.context(path.display()))?;
    tokenizer_config::apply(folder, &mut vocabulary)?;
    Tokenizer::new(vocabulary).map_err(|error| error.context(path.display()))
}

fn parse(text: &str) -> Result<Vocabulary<'_>> {
    let TokenizerFile { added_tokens, normalizer, pre_tokenizer, post_processor, model } =
        parse_json(text).or_else(|error| {
            parse_json::<AnyFile>(text).map_or(Ok(()), |file| check_type(file.model.kind.as_deref()))?;
            Err(error)
        })?;
    check_type(model.kind.as_deref())?;
    let algorithm = match (model.kind.as_deref(), model.merges, model.max_input_chars_per_word) {
        (Some("BPE") | None, Some(merges), _) => Algorithm::Bpe(MergeRule::Ranked(merges.0)),
        (Some("WordPiece") | None, _, Some(max_word_chars)) => Algorithm::WordPiece { max_word_chars },
        (Some("WordPiece"), ..) => return Err(invalid_model("model: the key max_input_chars_per_word is missing")),
        _ => return Err(invalid_model("model: the key merges is missing")),
    };

    let mut pieces = Vec::new();
    for (Text(text), id) in model.vocab.0 {
        let is_byte = model.byte_fallback == Some(true) && parse_byte_token(&text).is_some();
        *slot(&mut pieces, id)? = Piece::new(text, if is_byte { PieceKind::Byte } else { PieceKind::Normal });
    }
    for added in added_tokens.map_or_else(Vec::new, |tokens| tokens.0) {
        let id = added.id.ok_or_else(|| invalid_model("added_tokens: the key id is missing"))?;
        // Some files list their byte tokens as special too.
        let piece = slot(&mut pieces, id)?;
        if piece.kind != PieceKind::Byte {
            *piece = added.into_piece();
        }
    }
    let [prefix, suffix] = pipeline::enclosure(&post_processor.0)?;
    Ok(Vocabulary {
        normalizers: pipeline::normalizers(&normalizer.0)?,
        pre_tokenizers: pipeline::pre_tokenizers(&pre_tokenizer.0)?,
        algorithm,
        options: WordOptions {
            ignore_merges: model.ignore_merges == Some(true),
            unk: model.unk_token.and_then(|unk| Some(pieces.iter().position(|piece| piece.text == unk)? as u32)),
            fuse_unk: model.fuse_unk == Some(true),
            subword_prefix: model.continuing_subword_prefix.unwrap_or_default(),
            word_suffix: model.end_of_word_suffix.unwrap_or_default(),
        },
        pieces,
        prefix,
        suffix,
        ..Vocabulary::default()
    })
}

/// The oldest files name no type.
fn check_type(kind: Option<&str>) -> Result<()> {
    match kind {
        None | Some("BPE" | "WordPiece") => Ok(()),
        Some(kind) => Err(unsupported(format!("model.type is {kind:?}; only BPE and WordPiece tokenizers work"))),
    }
}

fn slot<'p, 'a>(pieces: &'p mut Vec<Piece<'a>>, id: usize) -> Result<&'p mut Piece<'a>> {
    if id >= MAX_TOKENS {
        return Err(invalid_model(format!("the token id {id} is above the limit of {MAX_TOKENS}")));
    }
    if id >= pieces.len() {
        pieces.resize(id + 1, Piece::new(Cow::Borrowed(""), PieceKind::Unused));
    }
    Ok(&mut pieces[id])
}

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

/// An untagged enum would first copy whatever the file has there.
struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("two tokens, in an array or joined by a space")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Merge::joined(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Merge::joined(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, tokens: A) -> Result<Self::Value, A::Error> {
        let [Text(left), Text(right)] = Deserialize::deserialize(SeqAccessDeserializer::new(tokens))?;
        Ok(Merge::pair(&left, &right))
    }
}
