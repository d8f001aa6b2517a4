//! The `tojson` filter of `transformers`, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::arguments::{Result, bind, invalid};
use super::python::{as_float, check_size, float_repr};
use crate::text::special::is_hiding_mark;

pub(super) fn to_value(json: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(entries) => Value::from_pairs(entries.iter().map(|(key, value)| (key.as_str(), to_value(value)))),
    }
}

pub(super) fn tojson(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.given() {
        Some(given) if let Some(text) = given.as_str() => Some(text.to_owned()),
        Some(_) => Some(" ".repeat(indent.width(state, 0)?)),
        None => None,
    };
    let [comma, colon] = match separators.given() {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    let mut writer = Writer { text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text.into())
}

struct Writer {
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        check_size(depth, &self.text)?;
        let [open, close] = match value.kind() {
            ValueKind::Map => ['{', '}'],
            ValueKind::Seq | ValueKind::Iterable => ['[', ']'],
            ValueKind::String => return self.string(value),
            _ => return Ok(self.text.write_str(&scalar(value)?)?),
        };
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if self.sort_keys && value.kind() == ValueKind::Map {
            items.sort();
        }
        self.text.push(open);
        for (index, item) in items.iter().enumerate() {
            self.text.push_str(if index > 0 { &self.comma } else { "" });
            self.line_break(depth + 1);
            if value.kind() == ValueKind::Map {
                self.string(item)?;
                self.text.push_str(&self.colon);
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.line_break(depth);
        }
        Ok(self.text.write_char(close)?)
    }

    fn line_break(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.extend(["\n", &indent.repeat(depth)]);
        }
    }

    /// A key that is not a string becomes one.
    fn string(&mut self, value: &Value) -> Result<()> {
        let quoted = match value.as_str() {
            Some(text) => serde_json::Value::from(text),
            None => scalar(value)?.into(),
        };
        for letter in quoted.to_string().chars() {
            if self.ensure_ascii && letter > '~' && !is_hiding_mark(letter) {
                letter.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self.text, "\\u{unit:04x}"))?;
            } else {
                self.text.push(letter);
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        _ if let Some(number) = as_float(value) => float_repr(number).replace("inf", "Infinity").replace("nan", "NaN"),
        ValueKind::Number => value.to_string(),
        kind => return Err(invalid(format!("JSON cannot hold a value that is {kind}"))),
    })
}
