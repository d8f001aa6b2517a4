//! The normalizers, pre-tokenizers and post-processors of `tokenizer.json`.

use axletree_core::{Error, Result};
use fancy_regex::{Expr, escape};
use serde::Deserialize;
use serde_json::Value;

use crate::errors::{invalid_model, unsupported};
use crate::files::from_json_value;
use crate::text::patterns::{self, PUNCTUATION};
use crate::text::pipeline::{Behavior, Form, METASPACE, Prepend, Step};

const MAX_STEPS: usize = 32;
const MAX_PATTERN_BYTES: usize = 1 << 13;
/// For a stage's patterns together, in characters. Compiling takes about a kilobyte for each.
const MAX_PATTERN_COST: usize = 50_000;
const UNICODE_CLASS_COST: usize = 50;
const NMT_DROPPED: &str = r"[\x01-\x08\x0B\x0E-\x1F\x7F\x{8F}\x{9F}]";
const NMT_SPACES: &str = r"[\t\n\x0C\r\x{1680}\x{200B}-\x{200F}\x{2028}\x{2029}\x{2581}\x{FEFF}\x{FFFD}]";
const BERT_DROPPED: &str = r"[\x{FFFD}\p{Cf}\p{Co}\x00-\x08\x0B\x0C\x0E-\x1F\x7F-\x{9F}]";

/// The keys of every kind of step.
#[derive(Deserialize)]
struct Definition {
    #[serde(rename = "type")]
    kind: String,
    pattern: Option<Pattern>,
    content: Option<String>,
    prepend: Option<String>,
    delimiter: Option<String>,
    replacement: Option<String>,
    prepend_scheme: Option<String>,
    behavior: Option<Behavior>,
    length: Option<u16>,
    add_prefix_space: Option<bool>,
    clean_text: Option<bool>,
    handle_chinese_chars: Option<bool>,
    individual_digits: Option<bool>,
    invert: Option<bool>,
    lowercase: Option<bool>,
    split: Option<bool>,
    strip_accents: Option<bool>,
    strip_left: Option<bool>,
    strip_right: Option<bool>,
    use_regex: Option<bool>,
}

#[derive(Deserialize)]
enum Pattern {
    String(String),
    Regex(String),
}

impl Pattern {
    fn cost(&self) -> Result<usize> {
        match self {
            Pattern::String(text) => Ok(text.len()),
            Pattern::Regex(pattern) if pattern.len() > MAX_PATTERN_BYTES => {
                Err(invalid_model(format!("a pattern is longer than the limit of {MAX_PATTERN_BYTES} bytes")))
            }
            // One that only Oniguruma's syntax allows is counted as if it were all classes.
            Pattern::Regex(pattern) => {
                Ok(Expr::parse_tree(pattern).map_or(UNICODE_CLASS_COST * pattern.len(), |tree| unrolled(&tree.expr)))
            }
        }
    }
}

fn unrolled(expr: &Expr) -> usize {
    let inside = expr.children_iter().map(unrolled).fold(0, usize::saturating_add);
    match expr {
        Expr::Repeat { lo, hi, .. } => {
            inside.saturating_mul(if *hi == usize::MAX { lo.saturating_add(1) } else { *hi })
        }
        Expr::Delegate { inner, .. } if inner != r"\s" => UNICODE_CLASS_COST,
        _ => inside.max(1),
    }
}

pub(super) fn normalizers(stage: &Value) -> Result<Vec<Step>> {
    convert(stage, "normalizers", Definition::normalizer).map_err(|error| error.context("normalizer"))
}

pub(super) fn pre_tokenizers(stage: &Value) -> Result<Vec<Step>> {
    convert(stage, "pretokenizers", Definition::pre_tokenizer).map_err(|error| error.context("pre_tokenizer"))
}

/// The tokens that the post-processor puts before and after a text.
pub(super) fn enclosure(stage: &Value) -> Result<[Vec<u32>; 2]> {
    let [mut prefix, mut suffix] = [Vec::new(), Vec::new()];
    for step in flatten(stage, "processors") {
        let ids = |value: &Value| from_json_value::<Vec<u32>>(value).map_err(|error| error.context("post_processor"));
        let (mut before, mut after) = (Vec::new(), Vec::new());
        match step["type"].as_str() {
            Some("TemplateProcessing") => {
                let mut side = &mut before;
                for part in step["single"].as_array().into_iter().flatten() {
                    match part["SpecialToken"]["id"].as_str() {
                        Some(name) => side.extend(ids(&step["special_tokens"][name]["ids"])?),
                        None => side = &mut after,
                    }
                }
            }
            Some("BertProcessing" | "RobertaProcessing") => {
                [before, after] = [ids(&[step["cls"][1].clone()].into())?, ids(&[step["sep"][1].clone()].into())?];
            }
            _ => {}
        }
        prefix.splice(..0, before);
        suffix.extend(after);
    }
    Ok([prefix, suffix])
}

/// The steps of a stage, which is null, a step, or a sequence of stages under `key`.
fn flatten<'v>(stage: &'v Value, key: &str) -> Vec<&'v Value> {
    match stage[key].as_array() {
        Some(stages) => stages.iter().flat_map(|stage| flatten(stage, key)).collect(),
        None => Vec::from_iter((!stage.is_null()).then_some(stage)),
    }
}

fn convert(stage: &Value, key: &str, expand: fn(Definition, &mut Vec<Step>) -> Result<()>) -> Result<Vec<Step>> {
    let (mut steps, mut cost) = (Vec::new(), 0usize);
    for definition in flatten(stage, key) {
        let definition: Definition = from_json_value(definition)?;
        cost = cost.saturating_add(definition.pattern.as_ref().map_or(Ok(0), Pattern::cost)?);
        if cost > MAX_PATTERN_COST {
            return Err(invalid_model(format!("the patterns unroll past the limit of {MAX_PATTERN_COST} characters")));
        }
        expand(definition, &mut steps)?;
        if steps.len() > MAX_STEPS {
            return Err(invalid_model(format!("there are more steps than the limit of {MAX_STEPS}")));
        }
    }
    Ok(steps)
}

fn unknown_type(kind: &str) -> Error {
    unsupported(format!("the type {kind:?} is not supported; use a GGUF file of the model"))
}

fn require<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| invalid_model(format!("the key {key} is missing")))
}

fn regex(pattern: Option<Pattern>) -> Result<String> {
    Ok(match require(pattern, "pattern")? {
        Pattern::String(text) => escape(&text).into_owned(),
        Pattern::Regex(pattern) => pattern,
    })
}

impl Definition {
    fn normalizer(self, steps: &mut Vec<Step>) -> Result<()> {
        let is_on = |flag: Option<bool>| flag != Some(false);
        match self.kind.as_str() {
            "NFC" => steps.push(Step::Unicode(Form::Nfc)),
            "NFD" => steps.push(Step::Unicode(Form::Nfd)),
            "NFKC" => steps.push(Step::Unicode(Form::Nfkc)),
            "NFKD" => steps.push(Step::Unicode(Form::Nfkd)),
            "Lowercase" => steps.push(Step::Unicode(Form::Lowercase)),
            "ByteLevel" => steps.push(Step::ByteLevel),
            "StripAccents" => steps.push(Step::replace(r"\p{M}", "")?),
            "Prepend" => steps.push(Step::Prepend(require(self.prepend, "prepend")?, Prepend::Always)),
            "Replace" => steps.push(Step::replace(&regex(self.pattern)?, &require(self.content, "content")?)?),
            "Nmt" => steps.extend([Step::replace(NMT_DROPPED, "")?, Step::replace(NMT_SPACES, " ")?]),
            "Strip" => {
                steps.extend(is_on(self.strip_left).then_some(Step::replace(r"\A\s+", "")?));
                steps.extend(is_on(self.strip_right).then_some(Step::replace(r"\s+\z", "")?));
            }
            "BertNormalizer" => {
                if is_on(self.clean_text) {
                    steps.extend([Step::replace(BERT_DROPPED, "")?, Step::replace(r"\s", " ")?]);
                }
                steps.extend(is_on(self.handle_chinese_chars).then_some(Step::Unicode(Form::SpacedChinese)));
                if is_on(self.strip_accents.or(self.lowercase)) {
                    steps.extend([Step::Unicode(Form::Nfd), Step::replace(r"\p{Mn}", "")?]);
                }
                steps.extend(is_on(self.lowercase).then_some(Step::Unicode(Form::Lowercase)));
            }
            other => return Err(unknown_type(other)),
        }
        Ok(())
    }

    fn pre_tokenizer(self, steps: &mut Vec<Step>) -> Result<()> {
        let behavior = self.behavior.unwrap_or_default();
        let remove = |pattern: &str| Step::split(pattern, Behavior::Removed, false);
        match self.kind.as_str() {
            "Split" => steps.push(Step::split(&regex(self.pattern)?, behavior, self.invert == Some(true))?),
            "Digits" if self.individual_digits == Some(true) => steps.push(Step::isolate(patterns::DIGIT)?),
            "Digits" => steps.push(Step::isolate(patterns::NUMBER)?),
            "Punctuation" => steps.push(Step::split(PUNCTUATION, behavior, false)?),
            "Whitespace" => steps.push(Step::split(r"\w+|[^\w\s]+", Behavior::Removed, true)?),
            "WhitespaceSplit" => steps.push(remove(r"\s")?),
            "BertPreTokenizer" => steps.extend(Step::bert_words()?),
            "CharDelimiterSplit" => steps.push(remove(&escape(&require(self.delimiter, "delimiter")?))?),
            "FixedLength" => steps.push(Step::isolate(&format!(r"[\s\S]{{1,{}}}", self.length.unwrap_or(5)))?),
            "ByteLevel" => {
                steps.extend(
                    (self.add_prefix_space == Some(true)).then(|| Step::Prepend(" ".into(), Prepend::IfAbsent)),
                );
                if self.use_regex != Some(false) {
                    steps.push(Step::isolate(patterns::GPT2)?);
                }
                steps.push(Step::ByteLevel);
            }
            "Metaspace" => {
                let space = self.replacement.unwrap_or_else(|| METASPACE.into());
                let rule = match self.prepend_scheme.as_deref() {
                    _ if self.add_prefix_space == Some(false) => None,
                    Some("never") => None,
                    Some("first") => Some(Prepend::AtStartIfAbsent),
                    _ => Some(Prepend::IfAbsent),
                };
                steps.push(Step::replace(" ", &space)?);
                steps.extend(rule.map(|rule| Step::Prepend(space.clone(), rule)));
                if self.split != Some(false) {
                    steps.push(Step::split(&escape(&space), Behavior::MergedWithNext, false)?);
                }
            }
            other => return Err(unknown_type(other)),
        }
        Ok(())
    }
}
