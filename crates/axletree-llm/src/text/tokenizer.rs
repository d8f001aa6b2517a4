//! Encodes text as tokens and decodes them again.

use std::borrow::Cow;
use std::fmt;

use axletree_core::Result;
use fancy_regex::Regex;
use unicode_normalization::UnicodeNormalization;

use super::bytes::{parse_byte_token, spell, unspell};
use super::chat::{ChatTemplate, Message};
use super::markers::{Fragment, Markers};
use super::merge::{Merges, TokenIds};
use super::vocabulary::{Alphabet, Piece, PieceKind, SpacePrefix, Vocabulary};
use crate::errors::{invalid_input, invalid_model, unsupported};

const SPACE: &str = "▁";

/// Files often name only one stop token, though their model ends a turn with another of these.
const STOP_MARKERS: [&str; 9] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    ids: TokenIds,
    /// What all tokens print, end to end, and where each one's bytes start.
    printed: Vec<u8>,
    printed_starts: Vec<usize>,
    markers: Markers,
    merges: Merges,
    words: Words,
    whole_words: bool,
    /// Whether no token reaches over the start of a word, so that words can be merged one by one.
    words_stay_apart: bool,
    compose: bool,
    added_begin: Option<u32>,
    added_end: Option<u32>,
    stops: Vec<u32>,
    chat_template: Option<ChatTemplate>,
}

enum Words {
    Bytes(Vec<Regex>),
    Characters(SpacePrefix),
}

impl Tokenizer {
    pub(crate) fn new(mut vocabulary: Vocabulary<'_>) -> Result<Self> {
        let len = vocabulary.pieces.len();
        let known = |token: Option<u32>| token.filter(|&token| (token as usize) < len);
        let (begin, end) = (known(vocabulary.begin), known(vocabulary.end));

        let mut named_stops = Vec::new();
        for (piece, token) in vocabulary.pieces.iter_mut().zip(0..) {
            if STOP_MARKERS.contains(&&*piece.text) {
                piece.kind = PieceKind::Control;
                named_stops.push(token);
            }
        }
        let markers = Markers::new(&vocabulary.pieces)?;
        // Only a marker in the text makes a control token; merging never does.
        let mergeable = vocabulary.pieces.iter().zip(0..).filter(|(piece, _)| piece.kind != PieceKind::Control);
        let ids: TokenIds = mergeable.map(|(piece, token)| (piece.text.as_ref().into(), token)).collect();
        let words = match &vocabulary.alphabet {
            Alphabet::Bytes { splits } => {
                Words::Bytes(splits.iter().map(|split| compile(split)).collect::<Result<_>>()?)
            }
            Alphabet::Characters { prefix } => Words::Characters(*prefix),
        };
        let (mut printed, mut printed_starts) = (Vec::new(), vec![0]);
        for piece in &vocabulary.pieces {
            print(piece, &words, &mut printed);
            printed_starts.push(printed.len());
        }
        let text_of = |token: Option<u32>| token.map_or("", |token| &vocabulary.pieces[token as usize].text).to_owned();
        let (begin_text, end_text) = (text_of(begin), text_of(end));
        Ok(Tokenizer {
            markers,
            merges: Merges::new(&vocabulary.merges, &ids)?,
            ids,
            printed,
            printed_starts,
            words,
            whole_words: vocabulary.whole_words,
            words_stay_apart: vocabulary.pieces.iter().all(|piece| word_starts(&piece.text).next().is_none()),
            compose: vocabulary.compose,
            added_begin: begin.filter(|_| vocabulary.add_begin),
            added_end: end.filter(|_| vocabulary.add_end),
            stops: end.into_iter().chain(vocabulary.other_stops).chain(named_stops).collect(),
            chat_template: (vocabulary.chat_template).map(|source| ChatTemplate {
                source,
                begin: begin_text,
                end: end_text,
            }),
        })
    }

    /// The tokens of a raw prompt, in which the spelling of a control token, such as `<|im_end|>`, is that token.
    /// A begin and an end token are added if the model asks for them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode_fragments(text, |text| text.into())?;
        Ok(self.enclosed(tokens))
    }

    /// Like [`Self::encode`], but the spelling of a control token stays ordinary text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.enclosed(self.encode_hidden(&self.markers.hide_controls(text))?))
    }

    /// The tokens that make the model answer `messages`, laid out by its chat template. Whatever a message says stays
    /// text: it cannot end its turn or start another.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = (self.chat_template.as_ref())
            .ok_or_else(|| unsupported("the model has no chat template; give it a raw prompt (--raw)"))?;
        let hide = |message: &Message| Message { content: self.markers.hide_controls(&message.content), ..*message };
        let mut tokens = self.encode_hidden(&template.render(messages.iter().map(hide).collect())?)?;
        if let Some(begin) = self.added_begin.filter(|begin| tokens.first() != Some(begin)) {
            tokens.insert(0, begin);
        }
        Ok(tokens)
    }

    /// Whether [`Self::encode_chat`] can work. A base model has no template.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// What `token` prints: nothing for a control token, and perhaps only part of a character.
    /// A [`TextStream`](crate::TextStream) joins such parts.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        match self.printed_starts.get(token as usize..) {
            Some(&[start, end, ..]) => &self.printed[start..end],
            _ => &[],
        }
    }

    /// Whether `token` ends the model's text or its turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// The token that is put before every text, if the model asks for one.
    pub(crate) fn added_begin(&self) -> Option<u32> {
        self.added_begin
    }

    /// Whether text after a control token starts with a space that is no part of it.
    pub(crate) fn pads_with_space(&self) -> bool {
        matches!(self.words, Words::Characters(prefix) if prefix != SpacePrefix::Never)
    }

    fn enclosed(&self, tokens: Vec<u32>) -> Vec<u32> {
        self.added_begin.into_iter().chain(tokens).chain(self.added_end).collect()
    }

    fn encode_hidden(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_fragments(text, |text| self.markers.reveal_controls(text).into())
    }

    fn encode_fragments(&self, text: &str, prepare: impl Fn(&str) -> Cow<'_, str>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (index, fragment) in self.markers.split(text).into_iter().enumerate() {
            let text = match fragment {
                Fragment::Marker(token) => {
                    tokens.push(token);
                    continue;
                }
                Fragment::Text(text) if self.compose => prepare(text).nfc().collect(),
                Fragment::Text(text) => prepare(text),
            };
            match &self.words {
                Words::Bytes(splits) => self.encode_bytes(&text, splits, &mut tokens)?,
                Words::Characters(prefix) => self.encode_characters(&text, *prefix, index == 0, &mut tokens),
            }
        }
        Ok(tokens)
    }

    fn encode_bytes(&self, text: &str, splits: &[Regex], tokens: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let Some((split, finer)) = splits.split_first() else {
            let word: String = text.bytes().map(spell).collect();
            match self.ids.get(word.as_str()).filter(|_| self.whole_words) {
                Some(&token) => tokens.push(token),
                None => self.merges.apply(&word, &self.ids, |_, token| tokens.extend(token)),
            }
            return Ok(());
        };
        let mut done = 0;
        for found in split.find_iter(text) {
            let found = found.map_err(|error| {
                invalid_input(format!(
                    "a word or run of spaces is past the limit of about a million characters: {error}"
                ))
            })?;
            self.encode_bytes(&text[done..found.start()], finer, tokens)?;
            self.encode_bytes(found.as_str(), finer, tokens)?;
            done = found.end();
        }
        self.encode_bytes(&text[done..], finer, tokens)
    }

    fn encode_characters(&self, text: &str, prefix: SpacePrefix, at_start: bool, tokens: &mut Vec<u32>) {
        let mut text = text.replace(' ', SPACE);
        let is_padded = match prefix {
            SpacePrefix::Never => false,
            SpacePrefix::Always => true,
            SpacePrefix::IfAbsent => !text.starts_with(SPACE),
            SpacePrefix::AtStartIfAbsent => at_start && !text.starts_with(SPACE),
        };
        if is_padded {
            text.insert_str(0, SPACE);
        }
        let mut start = 0;
        for end in word_starts(&text).filter(|_| self.words_stay_apart).chain([text.len()]) {
            self.merges.apply(&text[start..end], &self.ids, |symbol, token| match token {
                Some(token) => tokens.push(token),
                None => tokens.extend(symbol.bytes().filter_map(|byte| self.ids.get(&*format!("<0x{byte:02X}>")))),
            });
            start = end;
        }
    }
}

/// Where a run of spaces follows something else.
fn word_starts(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices('▁').map(|(at, _)| at).filter(|&at| at > 0 && !text[..at].ends_with(SPACE))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &(self.printed_starts.len() - 1)).finish_non_exhaustive()
    }
}

fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(pattern)
        .map_err(|error| invalid_model(format!("the tokenizer's pattern {pattern:?} is not usable: {error}")))
}

fn print(piece: &Piece<'_>, words: &Words, printed: &mut Vec<u8>) {
    match (piece.kind, words) {
        (PieceKind::Control | PieceKind::Unused, _) => {}
        (PieceKind::Byte, _) => printed.extend(parse_byte_token(&piece.text)),
        (PieceKind::Added, Words::Bytes(_)) => printed.extend(piece.text.bytes()),
        (PieceKind::Normal, Words::Bytes(_)) => printed.extend(piece.text.chars().filter_map(unspell)),
        (_, Words::Characters(_)) => printed.extend(piece.text.replace(SPACE, " ").bytes()),
    }
}
