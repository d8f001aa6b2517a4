//! Reads a tokenizer's definition from GGUF keys.

use std::borrow::Cow;

use axletree_core::Result;

use super::metadata::Metadata;
use super::pre_tokenizers::Family;
use crate::errors::{invalid_model, unsupported};
use crate::text::pipeline::{Form, METASPACE, Prepend, Step};
use crate::text::vocabulary::{Algorithm, Merge, MergeRule, Piece, PieceKind, Vocabulary, WordOptions};

type Text<'a> = Cow<'a, str>;

/// The tokens that end generation, beside EOS.
const STOP_KEYS: [&str; 5] = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// A template's name for a token, and GGUF's.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("unk_token", "unknown"), ("sep_token", "seperator"), ("pad_token", "padding"), ("mask_token", "mask")];

pub(crate) fn read_vocabulary<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let pre = metadata.get::<Text<'_>>("tokenizer.ggml.pre")?;
    let (mut vocabulary, adds_bos) = match metadata.require::<Text<'_>>("tokenizer.ggml.model")?.as_ref() {
        "bert" => return word_piece(metadata),
        "gpt2" => bpe(metadata, pre.as_deref().filter(|name| !name.is_empty()).unwrap_or("default"))?,
        "gemma4" => bpe(metadata, "gemma4")?,
        "llama" => (sentence_piece(metadata)?, true),
        other => {
            return Err(unsupported(format!("tokenizer.ggml.model is {other:?}; bert, gpt2, gemma4 and llama work")));
        }
    };
    let len = vocabulary.pieces.len();
    let token = |name: &str| token_id(metadata, name, len);
    vocabulary.distrusts_kinds = true;
    vocabulary.bos = token("bos")?.or(vocabulary.bos);
    vocabulary.eos = token("eos")?.or(vocabulary.eos);
    // A byte-level vocabulary's "unknown" token is only a label, often on its EOS.
    if !vocabulary.pre_tokenizers.iter().any(|step| matches!(step, Step::ByteLevel)) {
        vocabulary.options.unk = token("unknown")?.or(vocabulary.options.unk);
    }
    for name in STOP_KEYS {
        vocabulary.other_stops.extend(token(name)?);
    }
    if metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos) {
        vocabulary.prefix.extend(vocabulary.bos);
    }
    if metadata.get("tokenizer.ggml.add_eos_token")? == Some(true) {
        vocabulary.suffix.extend(vocabulary.eos);
    }
    if metadata.get("tokenizer.ggml.normalizer.nfc")? == Some(true) {
        vocabulary.normalizers.push(Step::Unicode(Form::Nfc));
    }

    vocabulary.chat_template = metadata.get::<Text<'_>>("tokenizer.chat_template")?.map(Cow::into_owned);
    // As in llama.cpp, a template can always use these two.
    for (name, token) in [("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos)] {
        vocabulary.named_tokens.push((name.into(), vocabulary.text_of(token).unwrap_or_default().into()));
    }
    for (name, key) in NAMED_TOKENS {
        let text = vocabulary.text_of(token(key)?).map(String::from);
        vocabulary.named_tokens.extend(text.map(|text| (name.into(), text)));
    }
    Ok(vocabulary)
}

fn token_id(metadata: &Metadata<'_>, name: &str, tokens: usize) -> Result<Option<u32>> {
    let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
    Ok(id.and_then(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < tokens))
}

/// GGUF marks the first token of a word with `▁`, where BERT marks the others with `##`.
fn word_piece<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let pieces = pieces(metadata)?;
    let token = |name: &str| token_id(metadata, name, pieces.len());
    let usual = |id: u32| ((id as usize) < pieces.len()).then_some(id);
    let lowercases = metadata.get("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
    let mut normalizers = vec![Step::replace(r"[\x{FFFD}\p{Cc}\p{Cf}\p{Co}&&\S]", "")?];
    if metadata.get("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercases) {
        normalizers.extend([Step::Unicode(Form::BaseOnly), Step::replace(r"\p{M}", "")?]);
    }
    normalizers.extend(lowercases.then_some(Step::Unicode(Form::Lowercase)));
    normalizers.push(Step::Unicode(Form::SpacedChinese));
    let word_mark = Step::Prepend(METASPACE.into(), Prepend::Always);
    Ok(Vocabulary {
        normalizers,
        pre_tokenizers: Step::bert_words()?.into_iter().chain([word_mark]).collect(),
        algorithm: Algorithm::WordPiece { max_word_chars: usize::MAX },
        options: WordOptions { unk: token("unknown")?.or(usual(100)), ..WordOptions::default() },
        prefix: Vec::from_iter(token("bos")?.or(token("cls")?).or(usual(101))),
        suffix: Vec::from_iter(token("seperator")?.or(usual(102))),
        pieces,
        ..Vocabulary::default()
    })
}

/// The vocabulary, and whether its family adds BOS.
fn bpe<'a>(metadata: &Metadata<'a>, family: &str) -> Result<(Vocabulary<'a>, bool)> {
    let family = Family::named(family)?;
    let mut pre_tokenizers = family.steps()?;
    if metadata.get::<Text<'_>>("tokenizer.ggml.metaspace.prepend_scheme")?.is_some_and(|scheme| scheme == "first") {
        pre_tokenizers.insert(0, Step::Prepend(" ".into(), Prepend::AtStartIfAbsent));
    }
    let merges: Vec<Text<'a>> = metadata.require("tokenizer.ggml.merges")?;
    let vocabulary = Vocabulary {
        pieces: pieces(metadata)?,
        pre_tokenizers,
        algorithm: Algorithm::Bpe(MergeRule::Ranked(merges.into_iter().map(Merge::joined).collect())),
        options: WordOptions { ignore_merges: family.ignores_merges, ..WordOptions::default() },
        ..Vocabulary::default()
    };
    Ok((vocabulary, family.adds_bos))
}

fn sentence_piece<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let mut pieces = pieces(metadata)?;
    // Phi-3's special tokens swallow the white space after them, which GGUF has no key for.
    let model_name = metadata.get::<Text<'_>>("general.name")?.unwrap_or_default().to_lowercase();
    if model_name.contains("phi-3") || model_name.contains("phi3") {
        for piece in &mut pieces {
            piece.matching.rstrip = !["<unk>", "<s>", "<|endoftext|>"].contains(&piece.text.as_ref());
        }
    }
    let mut pre_tokenizers = vec![Step::replace(" ", METASPACE)?];
    if metadata.get("tokenizer.ggml.add_space_prefix")? != Some(false) {
        pre_tokenizers.push(Step::Prepend(METASPACE.into(), Prepend::Always));
    }
    let unk = pieces.first().is_some_and(|piece| piece.text == "<unk>").then_some(0);
    Ok(Vocabulary {
        algorithm: Algorithm::Bpe(MergeRule::Scored(per_token(metadata, "tokenizer.ggml.scores", pieces.len(), 0.0)?)),
        pieces,
        pre_tokenizers,
        options: WordOptions { unk, fuse_unk: true, ..WordOptions::default() },
        bos: Some(1),
        eos: Some(2),
        ..Vocabulary::default()
    })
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
