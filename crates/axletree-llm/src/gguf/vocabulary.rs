//! Reads a tokenizer's definition from GGUF keys.

use std::borrow::Cow;

use axletree_core::Result;

use super::metadata::Metadata;
use super::pre_tokenizers::Family;
use crate::errors::{invalid_model, unsupported};
use crate::text::pipeline::{Form, METASPACE, Prepend, Step};
use crate::text::vocabulary::{BpeOptions, Merge, MergeRule, Piece, PieceKind, Vocabulary};

type Text<'a> = Cow<'a, str>;

/// The tokens that end generation, beside EOS.
const STOP_KEYS: [&str; 5] = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// A template's name for a token, and GGUF's.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("unk_token", "unknown"), ("sep_token", "seperator"), ("pad_token", "padding"), ("mask_token", "mask")];

pub(crate) fn read_vocabulary<'a>(metadata: &Metadata<'a>) -> Result<Vocabulary<'a>> {
    let pre = metadata.get::<Text<'_>>("tokenizer.ggml.pre")?;
    let (mut vocabulary, adds_bos) = match metadata.require::<Text<'_>>("tokenizer.ggml.model")?.as_ref() {
        "gpt2" => bpe(metadata, pre.as_deref().filter(|name| !name.is_empty()).unwrap_or("default"))?,
        "gemma4" => bpe(metadata, "gemma4")?,
        "llama" => (sentence_piece(metadata)?, true),
        other => return Err(unsupported(format!("tokenizer.ggml.model is {other:?}; gpt2, gemma4 and llama work"))),
    };
    let len = vocabulary.pieces.len();
    let token = |name: &str| -> Result<_> {
        let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < len))
    };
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
        merges: MergeRule::Ranked(merges.into_iter().map(Merge::joined).collect()),
        options: BpeOptions { ignore_merges: family.ignores_merges, ..BpeOptions::default() },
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
        merges: MergeRule::Scored(per_token(metadata, "tokenizer.ggml.scores", pieces.len(), 0.0)?),
        pieces,
        pre_tokenizers,
        options: BpeOptions { unk, fuse_unk: true, ..BpeOptions::default() },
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
