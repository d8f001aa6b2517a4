//! How Python prints values.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::arguments::{Result, invalid};
use crate::text::special::is_hiding_mark;

const MAX_DEPTH: usize = 64;
const MAX_BYTES: usize = 1 << 27;

static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("the pattern is valid"));

pub(super) fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1C'..='\x1F').contains(&letter)
}

/// Python's `str`.
pub(super) fn str(value: &Value) -> Result<Cow<'_, str>> {
    if value.is_undefined() {
        return Ok("".into());
    }
    value.as_str().map_or_else(|| repr(value).map(Cow::from), |text| Ok(text.into()))
}

/// Python's `repr`.
fn repr(value: &Value) -> Result<String> {
    let mut text = String::new();
    write_repr(value, 0, &mut text).map(|()| text)
}

/// A value can hold itself, or the same list twice at every level.
pub(super) fn check_size(depth: usize, text: &str) -> Result<()> {
    match (depth, text.len()) {
        (MAX_DEPTH.., _) => Err(invalid(format!("a value nests deeper than the limit of {MAX_DEPTH}"))),
        (_, MAX_BYTES..) => Err(invalid(format!("a value is longer than the limit of {MAX_BYTES} bytes"))),
        _ => Ok(()),
    }
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone()).ok())?
}

pub(super) fn float_repr(number: f64) -> String {
    // Rust changes to an exponent at the same sizes.
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn write_repr(value: &Value, depth: usize, text: &mut String) -> Result<()> {
    check_size(depth, text)?;
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        ValueKind::Seq if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        ValueKind::Undefined => return Ok(text.write_str("Undefined")?),
        _ if let Some(string) = value.as_str() => return write_quoted(string, text),
        _ => return Ok(text.write_str(&as_float(value).map_or_else(|| value.to_string(), float_repr))?),
    };
    text.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        text.push_str(if index > 0 { ", " } else { "" });
        write_repr(&item, depth + 1, text)?;
        if value.kind() == ValueKind::Map {
            text.push_str(": ");
            write_repr(&value.get_item(&item)?, depth + 1, text)?;
        }
    }
    Ok(text.write_str(close)?)
}

fn write_quoted(string: &str, text: &mut String) -> Result<()> {
    let quote = if string.contains('\'') && !string.contains('"') { '"' } else { '\'' };
    text.push(quote);
    for letter in string.chars() {
        match (letter, u32::from(letter)) {
            ('\\' | '\n' | '\r' | '\t', _) => text.extend(letter.escape_default()),
            _ if letter == quote => text.extend(['\\', quote]),
            (' '..='~', _) => text.push(letter),
            _ if is_hiding_mark(letter)
                || !UNPRINTABLE.is_match(&*letter.encode_utf8(&mut [0; 4])).unwrap_or(false) =>
            {
                text.push(letter)
            }
            (_, code @ ..0x100) => write!(text, "\\x{code:02x}")?,
            (_, code @ ..0x10000) => write!(text, "\\u{code:04x}")?,
            (_, code) => write!(text, "\\U{code:08x}")?,
        }
    }
    Ok(text.write_char(quote)?)
}
