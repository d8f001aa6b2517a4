//! A tokenizer's definition, whichever format it came from.

use std::borrow::Cow;

pub(crate) const MAX_TOKENS: usize = 1 << 20;

pub(crate) struct Vocabulary<'a> {
    /// By token id.
    pub(crate) pieces: Vec<Piece<'a>>,
    pub(crate) alphabet: Alphabet,
    pub(crate) merges: MergeRule<'a>,
    /// Whether a word that is a token is taken whole, whatever merging would give.
    pub(crate) whole_words: bool,
    /// Whether text is brought to Unicode's composed form (NFC) first.
    pub(crate) compose: bool,
    pub(crate) begin: Option<u32>,
    pub(crate) end: Option<u32>,
    pub(crate) other_stops: Vec<u32>,
    pub(crate) add_begin: bool,
    pub(crate) add_end: bool,
    pub(crate) chat_template: Option<String>,
}

impl<'a> Vocabulary<'a> {
    pub(crate) fn new(pieces: Vec<Piece<'a>>, alphabet: Alphabet, merges: MergeRule<'a>) -> Self {
        Vocabulary {
            pieces,
            alphabet,
            merges,
            whole_words: false,
            compose: false,
            begin: None,
            end: None,
            other_stops: Vec::new(),
            add_begin: false,
            add_end: false,
            chat_template: None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub(crate) text: Cow<'a, str>,
    pub(crate) kind: PieceKind,
    /// Whether, as a marker, it swallows the white space before it.
    pub(crate) trims_before: bool,
    pub(crate) trims_after: bool,
}

impl<'a> Piece<'a> {
    pub(crate) fn new(text: Cow<'a, str>, kind: PieceKind) -> Self {
        Piece { text, kind, trims_before: false, trims_after: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PieceKind {
    /// Reached by merging.
    Normal,
    /// A marker that structures a conversation, and is never printed.
    Control,
    /// A marker that is ordinary text, such as `<think>`.
    Added,
    /// One byte, spelled `<0x41>`.
    Byte,
    Unused,
}

pub(crate) enum Alphabet {
    /// Text is cut into words by each pattern in turn, and every byte is spelled as one printable character.
    Bytes { splits: Vec<String> },
    /// SentencePiece: characters stand for themselves and `▁` for a space.
    Characters { prefix: SpacePrefix },
}

/// Where a space is put before the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpacePrefix {
    Never,
    /// At the start and after each marker.
    Always,
    /// The same, unless one is there.
    IfAbsent,
    /// Only at the start, unless one is there.
    AtStartIfAbsent,
}

pub(crate) enum MergeRule<'a> {
    /// Pairs written as `left right`, the most eager first.
    Ranked(Vec<Cow<'a, str>>),
    /// Any two symbols that spell a token merge, the highest score first.
    Scored(Vec<f32>),
}

/// The word patterns with which each family of models was trained.
pub(crate) mod patterns {
    pub(crate) const DIGIT: &str = r"\p{N}";
    pub(crate) const NUMBER: &str = r"\p{N}+";
    pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
    pub(crate) const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    pub(crate) const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    pub(crate) const TEKKEN: &str = concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    );
    /// For GGUF files that name no family.
    pub(crate) const UNNAMED: [&str; 4] = [r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, "[0-9]{3}"];
}
