//! Reads a tokenizer's definition from GGUF keys.

use std::borrow::Cow;

use axletree_core::Result;

use super::metadata::Metadata;
use crate::errors::{invalid_model, unsupported};
use crate::text::vocabulary::{Alphabet, MergeRule, Piece, PieceKind, SpacePrefix, Vocabulary, patterns};

type Text<'a> = Cow<'a, str>;

/// The names of each family, its word patterns, and whether it follows tiktoken: it takes a whole word as one token
/// when it can, and starts with a begin token.
const FAMILIES: [(&[&str], &[&str], bool); 7] = [
    (&["llama3", "llama-v3", "llama-bpe", "falcon3"], &[patterns::LLAMA3], true),
    (&["tekken", "pixtral"], &[patterns::TEKKEN], true),
    (&["smaug-bpe", "dbrx"], &[patterns::LLAMA3], false),
    (&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"], &[patterns::QWEN2], false),
    (&["smollm", "starcoder", "refact", "command-r", "minerva-7b"], &[patterns::DIGIT, patterns::GPT2], false),
    (&["gpt-2", "phi-2", "mpt", "olmo", "trillion"], &[patterns::GPT2], false),
    (&["default"], &patterns::UNNAMED, false),
];

pub(crate) fn read_vocabulary<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let mut vocabulary = match metadata.require::<Text<'_>>("tokenizer.ggml.model")?.as_ref() {
        "gpt2" => byte_pair(metadata)?,
        "llama" => sentence_piece(metadata)?,
        other => return Err(unsupported(format!("tokenizer.ggml.model is {other:?}; gpt2 and llama work"))),
    };
    let token = |name: &str| -> Result<_> {
        let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| u32::try_from(id).ok()))
    };
    vocabulary.begin = token("bos")?.or(vocabulary.begin);
    vocabulary.end = token("eos")?.or(vocabulary.end);
    vocabulary.other_stops = [token("eot")?, token("eom")?].into_iter().flatten().collect();
    vocabulary.add_begin = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(vocabulary.add_begin);
    vocabulary.add_end = metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    vocabulary.compose = metadata.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false);
    vocabulary.chat_template = metadata.get::<Text<'_>>("tokenizer.chat_template")?.map(Cow::into_owned);
    Ok(vocabulary)
}

fn byte_pair<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let name = metadata.get::<Text<'_>>("tokenizer.ggml.pre")?.unwrap_or(Cow::Borrowed("default"));
    let &(_, splits, is_tiktoken) = FAMILIES.iter().find(|(names, ..)| names.contains(&&*name)).ok_or_else(|| {
        let known = FAMILIES.map(|(names, ..)| names.join(", ")).join(", ");
        unsupported(format!("tokenizer.ggml.pre is {name:?}, which is not supported; these are: {known}"))
    })?;
    let alphabet = Alphabet::Bytes { splits: splits.iter().map(|&split| split.to_owned()).collect() };
    let merges = MergeRule::Ranked(metadata.require("tokenizer.ggml.merges")?);
    let vocabulary = Vocabulary::new(pieces(metadata)?, alphabet, merges);
    Ok(Vocabulary { whole_words: is_tiktoken, add_begin: is_tiktoken, ..vocabulary })
}

fn sentence_piece<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let mut pieces = pieces(metadata)?;
    // Phi-3's turn markers swallow the white space after them, which GGUF has no key for.
    let model_name = metadata.get::<Text<'_>>("general.name")?.unwrap_or_default().to_lowercase();
    if model_name.contains("phi-3") || model_name.contains("phi3") {
        for piece in &mut pieces {
            piece.trims_after = !["<unk>", "<s>", "<|endoftext|>"].contains(&piece.text.as_ref());
        }
    }
    let scores = per_token(metadata, "tokenizer.ggml.scores", pieces.len(), 0.0)?;
    let has_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let alphabet = Alphabet::Characters { prefix: if has_prefix { SpacePrefix::Always } else { SpacePrefix::Never } };
    let vocabulary = Vocabulary::new(pieces, alphabet, MergeRule::Scored(scores));
    Ok(Vocabulary { begin: Some(1), end: Some(2), add_begin: true, ..vocabulary })
}

fn pieces<'a>(metadata: &Metadata<'a>) -> Result<Vec<Piece<'a>>> {
    let texts: Vec<Text<'a>> = metadata.require("tokenizer.ggml.tokens")?;
    let types: Vec<i64> = per_token(metadata, "tokenizer.ggml.token_type", texts.len(), 1)?;
    let kind = |token_type| match token_type {
        1 => PieceKind::Normal,
        2 | 3 => PieceKind::Control,
        4 => PieceKind::Added,
        6 => PieceKind::Byte,
        _ => PieceKind::Unused,
    };
    Ok(texts.into_iter().zip(types).map(|(text, token_type)| Piece::new(text, kind(token_type))).collect())
}

fn per_token<'a, T>(metadata: &Metadata<'a>, key: &str, tokens: usize, default: T) -> Result<Vec<T>>
where
    T: super::metadata::FromValue<'a> + Clone,
{
    let values = metadata.get(key)?.unwrap_or_else(|| vec![default; tokens]);
    if values.len() < tokens {
        return Err(invalid_model(format!("{key} has {} values for {tokens} tokens", values.len())));
    }
    Ok(values)
}
