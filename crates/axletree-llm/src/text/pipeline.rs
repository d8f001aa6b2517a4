//! What is done to text before merging. Every normalizer and pre-tokenizer is made of these few steps.

use axletree_core::{Error, Result};
use fancy_regex::{Regex, RegexBuilder};
use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

use super::bytes::spell;
use super::patterns::PUNCTUATION;
use crate::errors::{invalid_input, invalid_model};

/// SentencePiece's spelling of a space.
pub(crate) const METASPACE: &str = "▁";
/// A pattern that calls itself could otherwise compile without end.
const MAX_INSTRUCTIONS: usize = 1 << 11;
/// A file's steps could otherwise double the text again and again.
const MAX_GROWTH: usize = 16;

pub(crate) enum Step {
    Unicode(Form),
    Replace(Regex, String),
    Prepend(String, Prepend),
    Split {
        pattern: Regex,
        behavior: Behavior,
        /// Whether the pattern matches the words, rather than what is between them.
        invert: bool,
    },
    /// Spells each byte as one printable character.
    ByteLevel,
}

#[derive(Clone, Copy)]
pub(crate) enum Form {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    Lowercase,
    /// Each character becomes the first of its NFD, which is how llama.cpp decomposes.
    BaseOnly,
    /// Each Chinese character gets a space on both sides, as in BERT.
    SpacedChinese,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prepend {
    /// At the start and after each special token.
    Always,
    /// The same, unless it is there.
    IfAbsent,
    /// Only at the start, unless it is there.
    AtStartIfAbsent,
}

/// What becomes of a delimiter.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
pub(crate) enum Behavior {
    #[default]
    Isolated,
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    Contiguous,
}

impl Step {
    pub(crate) fn split(pattern: &str, behavior: Behavior, invert: bool) -> Result<Step> {
        Ok(Step::Split { pattern: compile(pattern)?, behavior, invert })
    }

    /// Makes each match a word, and so each stretch between two.
    pub(crate) fn isolate(pattern: &str) -> Result<Step> {
        Step::split(pattern, Behavior::Isolated, false)
    }

    /// BERT's words: those between spaces, with each punctuation mark apart.
    pub(crate) fn bert_words() -> Result<[Step; 2]> {
        Ok([Step::split(r"\s", Behavior::Removed, false)?, Step::isolate(PUNCTUATION)?])
    }

    pub(crate) fn replace(pattern: &str, with: &str) -> Result<Step> {
        Ok(Step::Replace(compile(pattern)?, with.to_owned()))
    }
}

/// `tokenizers` reads patterns with Oniguruma, whose `^` and `$` match at each line.
fn compile(pattern: &str) -> Result<Regex> {
    (RegexBuilder::new(pattern).oniguruma_mode(true).multi_line(true).max_prog_size(MAX_INSTRUCTIONS).build())
        .map_err(|error| invalid_model(format!("the tokenizer's pattern {pattern:?} is not usable: {error}")))
}

/// Passes `text` through `steps`, and gives `emit` each word that is not empty, and whether it starts the prompt.
pub(super) fn run(
    steps: &[Step],
    text: &str,
    at_start: bool,
    emit: &mut dyn FnMut(&str, bool) -> Result<()>,
) -> Result<()> {
    Run { emit, room: MAX_GROWTH * text.len() + 1024 }.apply(steps, text, at_start)
}

struct Run<'e> {
    emit: &'e mut dyn FnMut(&str, bool) -> Result<()>,
    /// The bytes that steps may still add.
    room: usize,
}

impl Run<'_> {
    fn apply(&mut self, steps: &[Step], text: &str, at_start: bool) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let Some((step, later)) = steps.split_first() else { return (self.emit)(text, at_start) };
        let changed: String = match step {
            Step::Split { pattern, behavior, invert } => {
                return split(text, pattern, *behavior, *invert, |start, word| {
                    self.apply(later, word, at_start && start == 0)
                });
            }
            Step::Prepend(prefix, rule)
                if (*rule != Prepend::Always && text.starts_with(prefix))
                    || (*rule == Prepend::AtStartIfAbsent && !at_start) =>
            {
                return self.apply(later, text, at_start);
            }
            Step::Prepend(prefix, _) => [prefix, text].concat(),
            Step::Unicode(Form::Nfc) => text.nfc().collect(),
            Step::Unicode(Form::Nfd) => text.nfd().collect(),
            Step::Unicode(Form::Nfkc) => text.nfkc().collect(),
            Step::Unicode(Form::Nfkd) => text.nfkd().collect(),
            Step::Unicode(Form::Lowercase) => text.chars().flat_map(char::to_lowercase).collect(),
            Step::Unicode(Form::BaseOnly) => text.chars().filter_map(|letter| letter.nfd().next()).collect(),
            Step::Unicode(Form::SpacedChinese) => {
                let space = |letter| is_chinese(letter).then_some(' ');
                text.chars().flat_map(|letter| [space(letter), Some(letter), space(letter)]).flatten().collect()
            }
            Step::ByteLevel => text.bytes().map(spell).collect(),
            Step::Replace(pattern, with) => {
                let mut replaced = String::with_capacity(text.len());
                segments(text, pattern, |segment, is_match| {
                    replaced.push_str(if is_match { with } else { segment });
                    if replaced.len() > text.len() + self.room { Err(overgrown()) } else { Ok(()) }
                })?;
                replaced
            }
        };
        self.room = self.room.checked_sub(changed.len().saturating_sub(text.len())).ok_or_else(overgrown)?;
        self.apply(later, &changed, at_start)
    }
}

/// The blocks that `tokenizers` and llama.cpp count.
fn is_chinese(letter: char) -> bool {
    matches!(u32::from(letter), 0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF)
        || matches!(u32::from(letter), 0x20000..=0x2A6DF | 0x2A700..=0x2B81F | 0x2B920..=0x2CEAF | 0x2F800..=0x2FA1F)
}

fn overgrown() -> Error {
    invalid_model(format!("the tokenizer lengthens the text past the limit of {MAX_GROWTH} times"))
}

/// Visits all of `text` in order: each match, and each stretch between two.
fn segments(text: &str, pattern: &Regex, mut visit: impl FnMut(&str, bool) -> Result<()>) -> Result<()> {
    let mut done = 0;
    for found in pattern.find_iter(text) {
        let found = found.map_err(|error| {
            invalid_input(format!("a word or run of spaces is past the limit of about a million characters: {error}"))
        })?;
        if found.start() > done {
            visit(&text[done..found.start()], false)?;
        }
        visit(found.as_str(), true)?;
        done = found.end();
    }
    if done < text.len() { visit(&text[done..], false) } else { Ok(()) }
}

/// Visits each word with its offset.
fn split(
    text: &str,
    pattern: &Regex,
    behavior: Behavior,
    invert: bool,
    mut visit: impl FnMut(usize, &str) -> Result<()>,
) -> Result<()> {
    let (mut word, mut was_delimiter) = (0..0, false);
    segments(text, pattern, |segment, is_match| {
        let is_delimiter = is_match != invert;
        let continues = match behavior {
            Behavior::Isolated | Behavior::Removed => false,
            Behavior::MergedWithPrevious => is_delimiter && !was_delimiter,
            Behavior::MergedWithNext => was_delimiter && !is_delimiter,
            Behavior::Contiguous => is_delimiter == was_delimiter,
        };
        if !continues {
            visit(word.start, &text[word.clone()])?;
            word.start = word.end;
        }
        word.end += segment.len();
        if is_delimiter && behavior == Behavior::Removed {
            word.start = word.end;
        }
        was_delimiter = is_delimiter;
        Ok(())
    })?;
    visit(word.start, &text[word])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(steps: &[Step], text: &str) -> Result<String> {
        let mut words = Vec::new();
        run(steps, text, true, &mut |word, _| {
            words.push(word.to_owned());
            Ok(())
        })?;
        Ok(words.join("|"))
    }

    #[test]
    fn each_behavior_places_the_delimiter() {
        let cases = [
            (Behavior::Isolated, "-|a|-|-|b"),
            (Behavior::Removed, "a|b"),
            (Behavior::MergedWithPrevious, "-|a-|-|b"),
            (Behavior::MergedWithNext, "-a|-|-b"),
            (Behavior::Contiguous, "-|a|--|b"),
        ];
        for (behavior, expected) in cases {
            assert_eq!(words(&[Step::split("-", behavior, false).unwrap()], "-a--b").unwrap(), expected);
        }
    }

    #[test]
    fn text_cannot_grow_without_bound() {
        let doubling: Vec<_> = (0..60).map(|_| Step::replace("a", "aa").unwrap()).collect();
        assert!(words(&doubling, "a").unwrap_err().to_string().contains("limit of 16 times"));
    }
}
