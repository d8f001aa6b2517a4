//! The methods of Python's strings, lists and dicts that `minijinja_contrib` lacks, or has with fewer arguments.

use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{State, Value};

use super::arguments::{Argument, Result, bind, charge, invalid};
use super::python::is_space;

static DECIMAL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\A\d+\z").expect("the pattern is valid"));

pub(super) fn call(state: &mut State<'_, '_>, value: &Value, method: &str, arguments: &[Value]) -> Result {
    if let Some(text) = value.as_str()
        && let Some(result) = string_method(state, text, method, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), method, arguments) {
        (ValueKind::Seq | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq, "index", [wanted]) => value
            .try_iter()?
            .position(|item| item == *wanted)
            .map(Value::from)
            .ok_or_else(|| invalid("the item is not in the list")),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

fn string_method(state: &State<'_, '_>, text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>> {
    charge(state, text.len())?;
    let from_right = method.starts_with('r');
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = bind(arguments, ["chars"])?;
            strip(text, chars.text()?, !from_right, method != "lstrip").into()
        }
        "split" | "rsplit" => {
            let [separator, limit] = bind(arguments, ["sep", "maxsplit"])?;
            split(text, separator.text()?, limit.limit()?, from_right)?.into_iter().collect()
        }
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            lines(text, keeps_ends.is_true()).collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            let separator = separator.required_text()?;
            let parts = match if from_right { text.rsplit_once(separator) } else { text.split_once(separator) } {
                Some((before, after)) => [before, separator, after],
                None if from_right => ["", "", text],
                None => [text, "", ""],
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(arguments, ["affix"])?;
            let affix = affix.required_text()?;
            if method == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) }
                .unwrap_or(text)
                .into()
        }
        "center" | "ljust" | "rjust" => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            justify(text, method, width.width(state, 0)?, fill.text()?.unwrap_or(" ")).into()
        }
        "zfill" => {
            let [width] = bind(arguments, ["width"])?;
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            (sign.to_owned() + &justify(digits, "rjust", width.width(state, 0)?.saturating_sub(sign.len()), "0")).into()
        }
        "count" | "endswith" | "find" | "index" | "rfind" | "rindex" | "startswith" => {
            let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
            search(text, method, &wanted, start.integer()?, end.integer()?)?
        }
        "title" => title(text).into(),
        "istitle" => (title(text) == text && text.chars().any(is_cased)).into(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "swapcase" => text.chars().map(|letter| with_case(letter, letter.is_lowercase())).collect::<String>().into(),
        "expandtabs" => {
            let [size] = bind(arguments, ["tabsize"])?;
            let size = size.width(state, 8)?;
            charge(state, text.matches('\t').count().saturating_mul(size))?;
            expand_tabs(text, size).into()
        }
        "isdecimal" => DECIMAL.is_match(text).map_err(invalid)?.into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        _ => return Ok(None),
    }))
}

pub(super) fn strip<'t>(text: &'t str, chars: Option<&str>, at_start: bool, at_end: bool) -> &'t str {
    let is_stripped = |letter| chars.map_or_else(|| is_space(letter), |chars| chars.contains(letter));
    let text = if at_start { text.trim_start_matches(is_stripped) } else { text };
    if at_end { text.trim_end_matches(is_stripped) } else { text }
}

fn split<'t>(text: &'t str, separator: Option<&str>, limit: usize, from_right: bool) -> Result<Vec<&'t str>> {
    let mut parts = Vec::new();
    match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_right => parts.extend(text.rsplitn(limit.saturating_add(1), separator)),
        Some(separator) => parts.extend(text.splitn(limit.saturating_add(1), separator)),
        None => {
            let mut rest = strip(text, None, !from_right, from_right);
            while !rest.is_empty() {
                let cut = if from_right {
                    rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
                } else {
                    rest.split_once(is_space)
                };
                let (word, after) = cut.filter(|_| parts.len() < limit).unwrap_or((rest, ""));
                parts.push(word);
                rest = strip(after, None, !from_right, from_right);
            }
        }
    }
    if from_right {
        parts.reverse();
    }
    Ok(parts)
}

pub(super) fn lines(mut text: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    const ENDS: [char; 10] = ['\n', '\r', '\x0B', '\x0C', '\x1C', '\x1D', '\x1E', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        let (at, end) = text.match_indices(ENDS).next().unwrap_or((text.len(), ""));
        let line;
        (line, text) = text.split_at(at + if text[at..].starts_with("\r\n") { 2 } else { end.len() });
        (!line.is_empty()).then(|| if keeps_ends { line } else { &line[..at] })
    })
}

pub(super) fn justify(text: &str, method: &str, width: usize, fill: &str) -> String {
    let (room, fill) = (width.saturating_sub(text.chars().count()), &fill[..fill.ceil_char_boundary(1)]);
    let before = match method {
        "ljust" => 0,
        "rjust" => room,
        _ => room / 2 + (room & width & 1),
    };
    [&fill.repeat(before), text, &fill.repeat(room - before)].concat()
}

/// `start` and `end` count characters, from the end if they are negative.
fn search(text: &str, method: &str, wanted: &Argument, start: Option<i64>, end: Option<i64>) -> Result {
    let offset = |index: i64| match usize::try_from(index) {
        Ok(index) => text.char_indices().nth(index).map_or(text.len(), |(at, _)| at),
        Err(_) => text.char_indices().nth_back(!index as usize).map_or(0, |(at, _)| at),
    };
    let start = start.map_or(0, offset);
    let part = text.get(start..end.map_or(text.len(), offset)).unwrap_or_default();
    let found = match method {
        "count" => return Ok(part.matches(wanted.required_text()?).count().into()),
        "startswith" | "endswith" => {
            let has =
                |affix: &str| if method == "startswith" { part.starts_with(affix) } else { part.ends_with(affix) };
            let has_any = || Ok(wanted.0.try_iter()?.any(|affix| affix.as_str().is_some_and(has)));
            return wanted.0.as_str().map_or_else(has_any, |affix| Ok(has(affix))).map(Value::from);
        }
        "rfind" | "rindex" => part.rfind(wanted.required_text()?),
        _ => part.find(wanted.required_text()?),
    };
    match found {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("the substring was not found")),
    }
}

fn expand_tabs(text: &str, size: usize) -> String {
    let mut expanded = String::new();
    for cell in text.split_inclusive('\t') {
        let before = cell.strip_suffix('\t');
        expanded += before.unwrap_or(cell);
        if let Some(before) = before {
            let column = before.chars().rev().take_while(|letter| !"\r\n".contains(*letter)).count();
            expanded += &" ".repeat(size - column.checked_rem(size).unwrap_or(0));
        }
    }
    expanded
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

fn with_case(letter: char, is_upper: bool) -> String {
    if is_upper { letter.to_uppercase().collect() } else { letter.to_lowercase().collect() }
}

/// Unlike the filter, the method starts a word after anything but a letter.
fn title(text: &str) -> String {
    let mut follows_letter = false;
    text.chars().map(|letter| with_case(letter, !std::mem::replace(&mut follows_letter, is_cased(letter)))).collect()
}
