//! A tokenizer's definition, whichever format it came from.

use std::borrow::Cow;

use super::pipeline::Step;

pub(crate) const MAX_TOKENS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Vocabulary<'a> {
    /// By token id.
    pub(crate) pieces: Vec<Piece<'a>>,
    pub(crate) normalizers: Vec<Step>,
    pub(crate) pre_tokenizers: Vec<Step>,
    pub(crate) algorithm: Algorithm<'a>,
    pub(crate) options: WordOptions,
    /// Whether an ordinary token with a well-known name, such as `</s>`, is really a control token. GGUF converters
    /// have often lost that.
    pub(crate) distrusts_kinds: bool,
    pub(crate) bos: Option<u32>,
    pub(crate) eos: Option<u32>,
    pub(crate) other_stops: Vec<u32>,
    /// What is put before and after every text: BOS and EOS, if the model asks for them.
    pub(crate) prefix: Vec<u32>,
    pub(crate) suffix: Vec<u32>,
    pub(crate) chat_template: Option<String>,
    /// The chat template's variables, such as `bos_token`, with their text.
    pub(crate) named_tokens: Vec<(String, String)>,
}

impl Vocabulary<'_> {
    pub(crate) fn text_of(&self, token: Option<u32>) -> Option<&str> {
        Some(&self.pieces.get(token? as usize)?.text)
    }
}

/// How a word is cut into tokens.
pub(crate) enum Algorithm<'a> {
    Bpe(MergeRule<'a>),
    WordPiece {
        /// A longer word is unknown.
        max_word_chars: usize,
    },
}

impl Default for Algorithm<'_> {
    fn default() -> Self {
        Algorithm::Bpe(MergeRule::Ranked(Vec::new()))
    }
}

#[derive(Default)]
pub(crate) struct WordOptions {
    /// Whether a word that is a token is taken whole, whatever merging would give.
    pub(crate) ignore_merges: bool,
    /// Stands for a character that has neither a token nor byte tokens or, in WordPiece, for its whole word.
    pub(crate) unk: Option<u32>,
    /// Whether a run of such characters gives one token.
    pub(crate) fuse_unk: bool,
    /// On each token but a word's first.
    pub(crate) subword_prefix: String,
    /// On a word's last token.
    pub(crate) word_suffix: String,
}

#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub(crate) text: Cow<'a, str>,
    pub(crate) kind: PieceKind,
    pub(crate) matching: Matching,
}

impl<'a> Piece<'a> {
    pub(crate) fn new(text: Cow<'a, str>, kind: PieceKind) -> Self {
        Piece { text, kind, matching: Matching::default() }
    }

    /// Makes an ordinary token that a file names as BOS or the like a control token, so that a template can write it.
    /// Files also give those roles to plain text such as `,`.
    pub(crate) fn promote_markup(&mut self) {
        if self.kind == PieceKind::Normal && self.text.len() > 2 && self.text.starts_with(['<', '[']) {
            self.kind = PieceKind::Control;
        }
    }
}

/// How a special token is found in text.
#[derive(Clone, Copy, Default)]
pub(crate) struct Matching {
    /// Whether it swallows the white space before it.
    pub(crate) lstrip: bool,
    pub(crate) rstrip: bool,
    /// Whether it counts only outside a word.
    pub(crate) single_word: bool,
    /// Whether it is looked for after the normalizers.
    pub(crate) normalized: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PieceKind {
    /// Reached by merging.
    Normal,
    /// A special token that structures a conversation, and is never printed.
    Control,
    /// A control token that sets reasoning apart, such as `[THINK]`. It is printed, and so comes back in the model's
    /// earlier turns.
    Reasoning,
    /// A special token that is ordinary text.
    Added,
    /// One byte, spelled `<0x41>`.
    Byte,
    Unused,
}

pub(crate) enum MergeRule<'a> {
    /// The first pair merges first.
    Ranked(Vec<Merge<'a>>),
    /// SentencePiece: any two symbols that spell a token merge, the highest score first.
    Scored(Vec<f32>),
}

/// Two tokens, joined by a space.
pub(crate) struct Merge<'a> {
    text: Cow<'a, str>,
    /// Known if the tokens came apart, since they may hold spaces themselves.
    space: Option<u32>,
}

impl<'a> Merge<'a> {
    pub(crate) fn joined(text: Cow<'a, str>) -> Self {
        Merge { text, space: None }
    }

    pub(crate) fn pair(left: &str, right: &str) -> Self {
        Merge { text: [left, right].join(" ").into(), space: Some(left.len() as u32) }
    }

    /// The error is its text.
    pub(super) fn halves(&self) -> Result<(&str, &str), &str> {
        let first_space = || self.text.bytes().skip(1).position(|byte| byte == b' ').map(|at| at + 1);
        let space = self.space.map(|at| at as usize).or_else(first_space).ok_or(&*self.text)?;
        Ok((&self.text[..space], &self.text[space + 1..]))
    }
}
