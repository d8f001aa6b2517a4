//! Translates llama.cpp's GBNF into the Lark notation that llguidance reads.
//!
//! llguidance's lexer takes the longest match and never goes back, so with `[a-z]+` as a terminal, `[a-z]+ "s"` would
//! never end. Here each terminal is one character, which keeps the language exactly.

use std::fmt::{Display, Write};

use axletree_core::{Error, Result};
use rustc_hash::FxHashMap;

use crate::errors::invalid_input;

/// With each group counted as a rule.
const MAX_RULES: usize = 10_000;
const MAX_NESTING: usize = 64;
const MAX_REPEATS: u32 = 1_000_000;
const NOTHING: &str = "\"\"";

/// The lines of the Lark grammar. `token_of` gives the token that a text such as `<think>` spells.
pub(super) fn to_lark(source: &str, token_of: &dyn Fn(&str) -> Option<u32>) -> Result<Vec<String>> {
    let mut reader = Reader { source, rest: source, token_of, numbers: FxHashMap::default(), bodies: Vec::new() };
    let root = reader.number_of("root")?;
    reader.skip_space(true);
    while !reader.rest.is_empty() {
        reader.rule()?;
        reader.skip_space(true);
    }
    let undefined = reader.numbers.iter().filter(|&(_, &number)| reader.bodies[number].is_empty());
    if let Some((name, _)) = undefined.min_by_key(|&(_, number)| number) {
        return Err(invalid_input(format!("the rule {name} is not defined; add a line `{name} ::= ...`")));
    }
    let rules = reader.bodies.iter().enumerate().map(|(number, body)| format!("r{number}: {body}"));
    Ok(rules.chain([format!("start: r{root}")]).collect())
}

struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
    token_of: &'a dyn Fn(&str) -> Option<u32>,
    numbers: FxHashMap<&'a str, usize>,
    /// In Lark, by number. Empty until the rule is defined.
    bodies: Vec<String>,
}

impl<'a> Reader<'a> {
    fn rule(&mut self) -> Result<()> {
        let name = self.name().ok_or_else(|| self.error("expected the name of a rule"))?;
        let number = self.number_of(name)?;
        self.skip_space(false);
        self.expect("::=")?;
        self.bodies[number] = self.alternatives(0)?;
        if self.rest.is_empty() || self.rest.starts_with(['\r', '\n']) {
            return Ok(());
        }
        Err(self.error("expected a string, a class, a name or the end of the line"))
    }

    /// Outside parentheses, a line may break only before an alternative.
    fn alternatives(&mut self, depth: usize) -> Result<String> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.take("|") {
            self.skip_space(true);
            let mut items = Vec::new();
            while let Some(mut item) = self.item(depth)? {
                self.skip_space(depth > 0);
                while let Some(repetition) = self.repetition(depth > 0)? {
                    let is_one_symbol = !item.contains(' ') && !item.ends_with(['*', '+', '?', '}']);
                    item = match &*repetition {
                        // Lark has no such count.
                        "{0,0}" => NOTHING.into(),
                        _ if is_one_symbol => item + &repetition,
                        _ => format!("r{}{repetition}", self.add_rule(item)?),
                    };
                    self.skip_space(depth > 0);
                }
                items.push(item);
            }
            alternatives.push(if items.is_empty() { NOTHING.into() } else { items.join(" ") });
        }
        Ok(alternatives.join(" | "))
    }

    fn item(&mut self, depth: usize) -> Result<Option<String>> {
        Ok(Some(match self.rest.chars().next() {
            Some('"') => self.string()?,
            Some('[') => self.class()?,
            Some('<' | '!') => self.tokens()?,
            _ if self.take(".") => r"/[\x{0}-\x{10FFFF}]/".into(),
            _ if self.take("(") => {
                if depth == MAX_NESTING {
                    return Err(self.error(format_args!("parentheses nest deeper than the limit of {MAX_NESTING}")));
                }
                let body = self.alternatives(depth + 1)?;
                self.expect(")")?;
                format!("r{}", self.add_rule(body)?)
            }
            _ => match self.name() {
                Some(name) => format!("r{}", self.number_of(name)?),
                None => return Ok(None),
            },
        }))
    }

    fn string(&mut self) -> Result<String> {
        self.expect("\"")?;
        let mut letters = Vec::new();
        while !self.take("\"") {
            let code = self.character("\"")?;
            char::from_u32(code).ok_or_else(|| self.error(format_args!("U+{code:X} is not a character")))?;
            letters.push(format!(r"/\x{{{code:X}}}/"));
        }
        Ok(if letters.is_empty() { NOTHING.into() } else { letters.join(" ") })
    }

    fn class(&mut self) -> Result<String> {
        self.expect("[")?;
        let (negation, mut ranges) = (if self.take("^") { "^" } else { "" }, String::new());
        while !self.take("]") {
            let first = self.character("]")?;
            let last = if !self.rest.starts_with("-]") && self.take("-") { self.character("]")? } else { first };
            // Surrogates are no characters.
            for (first, last) in [(first, last.min(0xD7FF)), (first.max(0xE000), last.min(char::MAX.into()))] {
                if first <= last {
                    let _ = write!(ranges, r"\x{{{first:X}}}-\x{{{last:X}}}");
                }
            }
        }
        if ranges.is_empty() {
            Err(self.error("the class lists no character"))
        } else {
            Ok(format!("/[{negation}{ranges}]/"))
        }
    }

    fn character(&mut self, closing: &str) -> Result<u32> {
        let first = self.next().ok_or_else(|| self.error(format_args!("expected {closing}")))?;
        if first != '\\' {
            return Ok(first.into());
        }
        let len = match self.next() {
            Some('x') => 2,
            Some('u') => 4,
            Some('U') => 8,
            Some('n') => return Ok('\n'.into()),
            Some('r') => return Ok('\r'.into()),
            Some('t') => return Ok('\t'.into()),
            Some(letter @ ('\\' | '"' | '[' | ']' | '-')) => return Ok(letter.into()),
            _ => {
                return Err(
                    self.error(r#"the escapes are \n, \r, \t, \\, \", \[, \], \-, \xHH, \uHHHH and \UHHHHHHHH"#)
                );
            }
        };
        (0..len).try_fold(0, |code, _| {
            let digit = self.next().and_then(|digit| digit.to_digit(16));
            Ok(code << 4 | digit.ok_or_else(|| self.error(format_args!("expected {len} hexadecimal digits")))?)
        })
    }

    /// `<think>` or `<[1,5-9]>`, or with `!` any other token.
    fn tokens(&mut self) -> Result<String> {
        let negation = if self.take("!") { "^" } else { "" };
        if self.take("<[") {
            let ids = self.take_while(|letter| letter.is_ascii_digit() || letter == ',' || letter == '-');
            self.expect("]>")?;
            return Ok(format!("<[{negation}{ids}]>"));
        }
        let end = self.rest.find('>').filter(|_| self.rest.starts_with('<'));
        let (text, rest) = self.rest.split_at(end.ok_or_else(|| self.error("expected a token, as in <think>"))? + 1);
        let token = (self.token_of)(text)
            .ok_or_else(|| self.error(format_args!("{text:.40} is not one of the model's tokens")))?;
        self.rest = rest;
        Ok(format!("<[{negation}{token}]>"))
    }

    fn repetition(&mut self, crosses_lines: bool) -> Result<Option<String>> {
        if let Some(sign) = ["*", "+", "?"].into_iter().find(|sign| self.take(sign)) {
            return Ok(Some(sign.into()));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let least = self.count(crosses_lines)?.ok_or_else(|| self.error("expected a count"))?;
        let most = if self.take(",") { self.count(crosses_lines)? } else { Some(least) };
        self.expect("}")?;
        match most {
            None => Ok(Some(format!("{{{least},}}"))),
            Some(most) if most >= least => Ok(Some(format!("{{{least},{most}}}"))),
            Some(_) => Err(self.error("the second count is less than the first")),
        }
    }

    fn count(&mut self, crosses_lines: bool) -> Result<Option<u32>> {
        self.skip_space(crosses_lines);
        let digits = self.take_while(|letter| letter.is_ascii_digit());
        self.skip_space(crosses_lines);
        match digits.parse() {
            Ok(count @ ..=MAX_REPEATS) => Ok(Some(count)),
            _ if digits.is_empty() => Ok(None),
            _ => Err(self.error(format_args!("a count is above the limit of {MAX_REPEATS}"))),
        }
    }

    fn number_of(&mut self, name: &'a str) -> Result<usize> {
        let number = self.numbers.get(name).copied().map_or_else(|| self.add_rule(String::new()), Ok)?;
        self.numbers.insert(name, number);
        Ok(number)
    }

    fn add_rule(&mut self, body: String) -> Result<usize> {
        if self.bodies.len() == MAX_RULES {
            return Err(self.error(format_args!("there are more rules and groups than the limit of {MAX_RULES}")));
        }
        self.bodies.push(body);
        Ok(self.bodies.len() - 1)
    }

    fn name(&mut self) -> Option<&'a str> {
        Some(self.take_while(|letter| letter.is_ascii_alphanumeric() || letter == '-')).filter(|name| !name.is_empty())
    }

    /// Comments are space too.
    fn skip_space(&mut self, crosses_lines: bool) {
        let is_line_break = |letter| letter == '\r' || letter == '\n';
        loop {
            self.take_while(|letter| letter == ' ' || letter == '\t' || (crosses_lines && is_line_break(letter)));
            if !self.take("#") {
                return;
            }
            self.take_while(|letter| !is_line_break(letter));
        }
    }

    fn next(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|letter| !belongs(letter)).unwrap_or(self.rest.len()));
        taken
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) { Ok(()) } else { Err(self.error(format_args!("expected {text}"))) }
    }

    fn error(&self, cause: impl Display) -> Error {
        let read = &self.source[..self.source.len() - self.rest.len()];
        let column = read.chars().rev().take_while(|&letter| letter != '\n').count() + 1;
        invalid_input(format!("line {}, column {column}: {cause}", read.split('\n').count()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn any_text_is_translated_or_refused(body in r#"(root|::=|\\u|\\x|[-()\[\]{}<>!|*+?.,#"^\\ \n1aé]){0,24}"#) {
            match to_lark(&format!("root ::= {body}"), &|_| Some(1)) {
                Ok(rules) => prop_assert!(rules.iter().all(|rule| rule.is_ascii() && !rule.contains('\n'))),
                Err(error) => prop_assert!(["line ", "the rule "].iter().any(|start| error.to_string().starts_with(start))),
            }
        }
    }
}
