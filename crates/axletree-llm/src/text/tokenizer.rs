//! Encodes text as tokens and decodes them again.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use axletree_core::Result;

use super::bpe::Bpe;
use super::bytes::{parse_byte_token, unspell};
use super::chat::{ChatJob, ChatOptions, Message};
use super::known_tokens;
use super::pipeline::{self, METASPACE, Step};
use super::special::{Fragment, SpecialTokens};
use super::vocabulary::{Algorithm, Piece, PieceKind, Vocabulary, WordOptions};
use super::word_piece::WordPiece;
use crate::grammar::TokenTrie;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    /// What all tokens print, end to end, and where each one's bytes start.
    printed: Vec<u8>,
    printed_starts: Vec<usize>,
    special: SpecialTokens,
    normalizers: Vec<Step>,
    normalized_special: SpecialTokens,
    pre_tokenizers: Vec<Step>,
    words: WordEncoder,
    /// Whether text at the start, or after a control token, prints with a space that is no part of it.
    pads_with_space: bool,
    /// What is put before and after every text.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    stops: Vec<u32>,
    chat_template: Option<String>,
    named_tokens: Vec<(String, String)>,
    trie: OnceLock<Result<Arc<TokenTrie>>>,
}

// llguidance's trait objects would take these away. The trie never changes once it is made.
impl std::panic::UnwindSafe for Tokenizer {}
impl std::panic::RefUnwindSafe for Tokenizer {}

enum WordEncoder {
    Bpe(Bpe),
    WordPiece(WordPiece),
}

impl Tokenizer {
    pub(crate) fn new(mut vocabulary: Vocabulary<'_>) -> Result<Self> {
        let named_stops = known_tokens::recognize(&mut vocabulary.pieces, vocabulary.distrusts_kinds);
        for token in vocabulary.bos.iter().chain(&vocabulary.eos) {
            vocabulary.pieces.get_mut(*token as usize).into_iter().for_each(Piece::promote_markup);
        }
        let Vocabulary { pieces, normalizers, pre_tokenizers, algorithm, options, .. } = vocabulary;

        let (mut raw, mut normalized) = (Vec::new(), Vec::new());
        for (token, piece) in SpecialTokens::among(&pieces)? {
            // Normalizing a control token, as `▁</s>`, would lose it wherever no space comes first.
            if piece.kind == PieceKind::Added && piece.matching.normalized && !normalizers.is_empty() {
                pipeline::run(&normalizers, &piece.text, true, &mut |text, _| {
                    normalized.push((token, Piece { text: text.to_owned().into(), ..piece }));
                    Ok(())
                })?;
            } else {
                raw.push((token, piece));
            }
        }

        let spelling = Spelling::of(normalizers.iter().chain(&pre_tokenizers), &options);
        let is_byte_level = spelling.is_byte_level;
        let (mut printed, mut printed_starts) = (Vec::new(), vec![0]);
        for piece in &pieces {
            spelling.print(piece, &mut printed);
            printed_starts.push(printed.len());
        }
        let known = |mut tokens: Vec<u32>| {
            tokens.retain(|&token| (token as usize) < pieces.len());
            tokens
        };
        let pads_with_space = normalizers.iter().chain(&pre_tokenizers).any(|step| matches!(step, Step::Prepend(..)))
            || matches!(algorithm, Algorithm::WordPiece { .. });
        let words = match algorithm {
            Algorithm::Bpe(merges) => WordEncoder::Bpe(Bpe::new(&pieces, &merges, options, is_byte_level)?),
            Algorithm::WordPiece { max_word_chars } => {
                WordEncoder::WordPiece(WordPiece::new(&pieces, &options, max_word_chars))
            }
        };
        Ok(Tokenizer {
            printed,
            printed_starts,
            special: SpecialTokens::new(raw)?,
            normalized_special: SpecialTokens::new(normalized)?,
            words,
            pads_with_space,
            normalizers,
            pre_tokenizers,
            prefix: known(vocabulary.prefix),
            suffix: known(vocabulary.suffix),
            stops: vocabulary.eos.into_iter().chain(vocabulary.other_stops).chain(named_stops).collect(),
            chat_template: vocabulary.chat_template,
            named_tokens: vocabulary.named_tokens,
            trie: OnceLock::new(),
        })
    }

    /// The tokens of a raw prompt, in which the spelling of a control token, such as `<|im_end|>`, is that token.
    /// BOS and EOS are added if the model asks for them and the text lacks them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.enclosed(self.encode_fragments(text, |text| text.into())?))
    }

    /// Like [`Self::encode`], but the spelling of a control token stays ordinary text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.enclosed(self.encode_hidden(&self.special.hide_controls(text, false))?))
    }

    /// The tokens that make the model answer `messages`, laid out by its chat template. Whatever a message says stays
    /// text: it cannot end its turn or start another.
    ///
    /// The template is a program from the model's file, and runs in this process. Its steps and output are bounded,
    /// but one that is written to overflow the stack or exhaust memory can end the process.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &ChatOptions::default())
    }

    /// Like [`Self::encode_chat`], with tools, other variables or a started answer.
    pub fn encode_chat_with(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        self.encode_rendered(&self.chat_job(messages, options).render()?)
    }

    /// The first half of [`Self::encode_chat`], for a caller that renders in another process.
    #[doc(hidden)]
    pub fn chat_job(&self, messages: &[Message], options: &ChatOptions) -> ChatJob {
        let hide = |text: &str, is_answer| self.special.hide_controls(text, is_answer);
        ChatJob::new(self.chat_template.as_deref(), &self.named_tokens, messages, options, hide)
    }

    /// The second half of [`Self::encode_chat`].
    #[doc(hidden)]
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode_hidden(text)?;
        // Some templates write a line break before their BOS.
        let is_blank =
            |token: &&u32| self.token_bytes(**token).trim_ascii().is_empty() && !self.token_bytes(**token).is_empty();
        if !tokens[tokens.iter().take_while(is_blank).count()..].starts_with(&self.prefix) {
            tokens.splice(..0, self.prefix.iter().copied());
        }
        Ok(tokens)
    }

    /// Whether [`Self::encode_chat`] can work. A base model has no template.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// What `token` prints: perhaps only part of a character, and nothing for a control token, unless it marks
    /// reasoning as `<think>` does. A [`TextStream`](crate::TextStream) joins such parts.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        match self.printed_starts.get(token as usize..) {
            Some(&[start, end, ..]) => &self.printed[start..end],
            _ => &[],
        }
    }

    /// The text of `tokens`, as [`Self::token_bytes`] prints each, without the space that some vocabularies put before
    /// the first word. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.pads_with_space).unwrap_or(&bytes))
            .into_owned()
    }

    /// Whether `token` ends the model's text or its turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// It can differ from the length of a row of logits, which is often rounded up.
    pub(crate) fn token_count(&self) -> usize {
        self.printed_starts.len() - 1
    }

    /// The token that `text` spells, if it is just one.
    pub(crate) fn single_token(&self, text: &str) -> Option<u32> {
        self.encode_fragments(text, |text| text.into()).ok().filter(|tokens| tokens.len() == 1)?.pop()
    }

    /// What grammars are matched against. It is built on first use.
    pub(crate) fn trie(&self) -> Result<Arc<TokenTrie>> {
        self.trie.get_or_init(|| TokenTrie::new(self).map(Arc::new)).clone()
    }

    /// The token that starts every text, if the model asks for one.
    pub(crate) fn added_bos(&self) -> Option<u32> {
        self.prefix.first().copied()
    }

    /// How many tokens it adds after a text.
    pub(crate) fn suffix_len(&self) -> usize {
        self.suffix.len()
    }

    pub(crate) fn pads_with_space(&self) -> bool {
        self.pads_with_space
    }

    fn enclosed(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if !tokens.ends_with(&self.suffix) {
            tokens.extend(&self.suffix);
        }
        if !tokens.starts_with(&self.prefix) {
            tokens.splice(..0, self.prefix.iter().copied());
        }
        tokens
    }

    fn encode_hidden(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_fragments(text, |text| self.special.reveal_controls(text))
    }

    fn encode_fragments(&self, text: &str, prepare: impl Fn(&str) -> Cow<'_, str>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (index, fragment) in self.special.split(text).enumerate() {
            match fragment {
                Fragment::Token(token) => tokens.push(token),
                Fragment::Text(text) => {
                    pipeline::run(&self.normalizers, &prepare(text), index == 0, &mut |text, at_start| {
                        self.encode_normalized(text, at_start, &mut tokens)
                    })?
                }
            }
        }
        Ok(tokens)
    }

    fn encode_normalized(&self, text: &str, at_start: bool, tokens: &mut Vec<u32>) -> Result<()> {
        for (index, fragment) in self.normalized_special.split(text).enumerate() {
            match fragment {
                Fragment::Token(token) => tokens.push(token),
                Fragment::Text(text) => pipeline::run(
                    &self.pre_tokenizers,
                    text,
                    at_start && index == 0,
                    &mut |word, _| match &self.words {
                        WordEncoder::Bpe(bpe) => bpe.encode(word, tokens),
                        WordEncoder::WordPiece(word_piece) => word_piece.encode(word, tokens),
                    },
                )?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.token_count()).finish_non_exhaustive()
    }
}

/// How tokens spell their text.
struct Spelling<'a> {
    is_byte_level: bool,
    space: &'a str,
    options: &'a WordOptions,
}

impl<'a> Spelling<'a> {
    fn of(steps: impl Iterator<Item = &'a Step>, options: &'a WordOptions) -> Self {
        let mut spelling = Spelling { is_byte_level: false, space: METASPACE, options };
        for step in steps {
            match step {
                Step::ByteLevel => spelling.is_byte_level = true,
                Step::Replace(pattern, with) if pattern.as_str() == " " && !with.is_empty() => spelling.space = with,
                _ => {}
            }
        }
        spelling
    }

    fn print(&self, piece: &Piece<'_>, printed: &mut Vec<u8>) {
        match piece.kind {
            PieceKind::Control | PieceKind::Unused => {}
            PieceKind::Byte => printed.extend(parse_byte_token(&piece.text)),
            PieceKind::Added | PieceKind::Reasoning if self.is_byte_level => printed.extend(piece.text.bytes()),
            PieceKind::Added | PieceKind::Reasoning => printed.extend(piece.text.replace(self.space, " ").bytes()),
            PieceKind::Normal => self.print_normal(&piece.text, printed),
        }
    }

    fn print_normal(&self, text: &str, printed: &mut Vec<u8>) {
        let WordOptions { subword_prefix, word_suffix, .. } = self.options;
        let (continued, ended) = (text.strip_prefix(subword_prefix), text.strip_suffix(word_suffix));
        let text = continued.unwrap_or(text);
        let text = text.strip_suffix(word_suffix).unwrap_or(text);
        if self.is_byte_level {
            printed.extend(text.chars().filter_map(unspell));
            return;
        }
        // Such vocabularies mark the edges of words in place of keeping the spaces.
        printed.extend((continued.is_none() && word_suffix.is_empty()).then_some(b' '));
        printed.extend(text.replace(self.space, " ").bytes());
        printed.extend((ended.is_some() && !word_suffix.is_empty()).then_some(b' '));
    }
}
