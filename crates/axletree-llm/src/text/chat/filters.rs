//! Jinja's filters, where MiniJinja lacks them or takes other arguments.

use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, State, Value, filters};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::arguments::{Result, bind, bind_all, charge, invalid};
use super::methods::{justify, lines, strip};
use super::{json, python};

type Filter = fn(&mut State<'_, '_>, &Value, &[Value]) -> Result;

const FILTERS: [(&str, Filter); 20] = [
    ("center", center),
    ("d", default),
    ("default", default),
    ("e", escape),
    ("escape", escape),
    ("filesizeformat", filesizeformat),
    ("float", float),
    ("forceescape", |state, value, arguments| escape(state, &python::str(value)?.as_ref().into(), arguments)),
    ("indent", indent),
    ("int", int),
    ("join", join),
    ("map", map),
    ("replace", replace),
    ("string", |_, value, _| Ok(python::str(value)?.as_ref().into())),
    ("striptags", |_, value, _| Ok(minijinja_contrib::filters::striptags(python::str(value)?.into()).into())),
    ("tojson", json::tojson),
    ("trim", trim),
    ("truncate", truncate),
    ("urlencode", urlencode),
    ("wordwrap", wordwrap),
];

static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{L}\p{N}_]+").expect("the pattern is valid"));
/// Where a line may break: around white space and, in the second, after a hyphen within a word.
static CHUNKS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [r"[ \t]+|[^ \t]+", r"[ \t]+|[^ \t]+?(?:-(?:(?<=\pL\pL-)|(?<=\pL-\pL-))(?=\pL-?\pL)|(?![^ \t]))"]
        .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
});

pub(super) fn add_to(environment: &mut Environment<'_>) {
    for (name, filter) in FILTERS {
        environment.add_filter(name, move |state: &mut State<'_, '_>, value: Value, arguments: Rest<ValueOrKwargs>| {
            let result = filter(state, &value, &arguments.into_values())?;
            charge(state, result.as_str().map_or(0, str::len)).map(|()| result)
        });
    }
    // MiniJinja's prints as Rust does. An error is better than other text.
    environment.remove_filter("pprint");
    environment.add_filter("wordcount", |text: String| WORD.find_iter(&text).count());

    // Jinja's parameters, and how many of them MiniJinja takes by position. It takes the rest by name.
    let forwarded: [(&str, Value, &[&str], usize); 8] = [
        ("batch", Value::from_function(filters::batch), &["linecount", "fill_with"], 2),
        ("dictsort", Value::from_function(filters::dictsort), &["case_sensitive", "by", "reverse"], 0),
        ("groupby", Value::from_function(filters::groupby), &["attribute", "default", "case_sensitive"], 0),
        ("max", Value::from_function(filters::max), &["case_sensitive", "attribute"], 0),
        ("min", Value::from_function(filters::min), &["case_sensitive", "attribute"], 0),
        ("slice", Value::from_function(filters::slice), &["slices", "fill_with"], 2),
        ("sort", Value::from_function(filters::sort), &["reverse", "case_sensitive", "attribute"], 0),
        ("unique", Value::from_function(filters::unique), &["case_sensitive", "attribute"], 0),
    ];
    for (name, filter, names, positional) in forwarded {
        environment.add_filter(name, move |state: &mut State<'_, '_>, value: Value, arguments: Rest<ValueOrKwargs>| {
            let mut bound = bind_all(&arguments.into_values(), names)?;
            let named = names[positional..].iter().copied().zip(bound.split_off(positional));
            let named = Kwargs::from_iter(named.filter(|(_, value)| !value.is_undefined() && !value.is_none()));
            bound.insert(0, value);
            bound.extend((positional < names.len()).then(|| named.into()));
            filter.call(state, &bound)
        });
    }
}

fn center(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [width] = bind(arguments, ["width"])?;
    Ok(justify(&python::str(value)?, "center", width.width(state, 80)?, " ").into())
}

fn default(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [other, replaces_false] = bind(arguments, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (replaces_false.is_true() && !value.is_true());
    Ok(match other.0 {
        _ if !is_missing => value.clone(),
        other if other.is_undefined() && arguments.is_empty() => "".into(),
        other => other,
    })
}

fn escape(_: &mut State<'_, '_>, value: &Value, _: &[Value]) -> Result {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let entities = ENTITIES.iter().filter(|_| !value.is_safe());
    let text = python::str(value)?.into_owned();
    Ok(Value::from_safe_string(entities.fold(text, |text, (letter, entity)| text.replace(*letter, entity))))
}

fn filesizeformat(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [binary] = bind(arguments, ["binary"])?;
    let bytes = number(value).ok_or_else(|| invalid("a size must be a number"))?;
    Ok(minijinja_contrib::filters::filesizeformat(bytes, Some(binary.is_true())).into())
}

fn number(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => text.trim().replace('_', "").parse().ok(),
        None if value.kind() == ValueKind::Bool => Some(value.is_true().into()),
        None => f64::try_from(value.clone()).ok(),
    }
}

fn float(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [other] = bind(arguments, ["default"])?;
    Ok(number(value).map_or_else(|| if other.0.is_undefined() { 0.0.into() } else { other.0 }, Value::from))
}

fn int(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [other, base] = bind(arguments, ["default", "base"])?;
    let base = base.integer()?.filter(|base| (2..=36).contains(base)).unwrap_or(10) as u32;
    let prefix =
        [(2, "0b"), (8, "0o"), (16, "0x")].iter().find(|(known, _)| *known == base).map_or("", |known| known.1);
    let exact = match value.as_str() {
        Some(text) => i128::from_str_radix(&text.trim().to_lowercase().replacen(prefix, "", 1), base).ok(),
        None => i128::try_from(value.clone()).ok(),
    };
    let whole = exact.or_else(|| number(value).filter(|number| number.is_finite()).map(|number| number as i128));
    Ok(whole.map_or_else(|| if other.0.is_undefined() { 0.into() } else { other.0 }, Value::from))
}

fn indent(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let indent = match width.0.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(width.width(state, 4)?),
    };
    let mut indented = String::new();
    for (index, line) in lines(&(python::str(value)? + "\n"), false).enumerate() {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        charge(state, indent.len())?;
        indented.extend([if index > 0 { "\n" } else { "" }, if is_indented { &indent } else { "" }, line]);
    }
    Ok(indented.into())
}

fn join(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let items = match attribute.given() {
        Some(name) => {
            state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", name.clone())]).into()])?
        }
        None => value.clone(),
    };
    let (separator, mut joined) = (python::str(&separator.0)?, String::new());
    for (index, item) in items.try_iter()?.checked().enumerate() {
        let item = item?;
        let text = python::str(&item)?;
        charge(state, 64 + separator.len() + text.len())?;
        joined.extend([if index > 0 { &*separator } else { "" }, &text]);
    }
    Ok(joined.into())
}

/// MiniJinja would drop the named arguments of the filter that is mapped.
fn map(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let Some(filter) = arguments.first().and_then(Value::as_str) else {
        return Value::from_function(filters::map).call(state, &[std::slice::from_ref(value), arguments].concat());
    };
    let apply = |item: Result| {
        state.consume_fuel(1)?;
        state.apply_filter(filter, &[&[item?], &arguments[1..]].concat())
    };
    value.try_iter()?.checked().map(apply).collect()
}

fn replace(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [old, new, count] = bind(arguments, ["old", "new", "count"])?;
    let (text, old, new, count) = (python::str(value)?, python::str(&old.0)?, python::str(&new.0)?, count.limit()?);
    charge(state, text.matches(&*old).take(count).count().saturating_mul(new.len()))?;
    Ok(text.replacen(&*old, &new, count).into())
}

fn trim(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [chars] = bind(arguments, ["chars"])?;
    Ok(strip(&python::str(value)?, chars.text()?, true, true).into())
}

fn truncate(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let [len, cuts_words, end, leeway] = bind(arguments, ["length", "killwords", "end", "leeway"])?;
    let (text, len, end) = (python::str(value)?, len.width(state, 255)?, end.text()?.unwrap_or("..."));
    let kept = len.checked_sub(end.chars().count()).ok_or_else(|| invalid("the length is less than the ending's"))?;
    if text.chars().count() <= len + leeway.width(state, 5)? {
        return Ok(value.clone());
    }
    let start: String = text.chars().take(kept).collect();
    let words = start.rsplit_once(' ').filter(|_| !cuts_words.is_true()).map_or(&*start, |(words, _)| words);
    Ok([words, end].concat().into())
}

fn urlencode(_: &mut State<'_, '_>, value: &Value, _: &[Value]) -> Result {
    const IN_QUERIES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-').remove(b'~');
    const IN_PATHS: &AsciiSet = &IN_QUERIES.remove(b'/');
    let encode = |value: &Value, set| python::str(value).map(|text| utf8_percent_encode(&text, set).to_string());
    let pairs = match value.kind() {
        ValueKind::Map => filters::items(value)?,
        ValueKind::Seq | ValueKind::Iterable => value.clone(),
        _ => return encode(value, IN_PATHS).map(Value::from),
    };
    let field = |pair: Value| {
        let [key, value] = [0, 1].map(|index| encode(&pair.get_item_by_index(index)?, IN_QUERIES));
        Ok(format!("{}={}", key?, value?).replace("%20", "+"))
    };
    Ok(pairs.try_iter()?.map(field).collect::<Result<Vec<_>>>()?.join("&").into())
}

fn wordwrap(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result {
    let names = ["width", "break_long_words", "wrapstring", "break_on_hyphens"];
    let [width, breaks_words, separator, breaks_at_hyphens] = bind(arguments, names)?;
    let (width, separator) = (width.width(state, 79)?.max(1), separator.text()?.unwrap_or("\n"));
    let [breaks_words, breaks_at_hyphens] =
        [breaks_words, breaks_at_hyphens].map(|flag| flag.given().is_none_or(Value::is_true));
    let mut wrapped = Vec::new();
    for paragraph in lines(&python::str(value)?, false) {
        let (first, mut line) = (wrapped.len(), String::new());
        for chunk in CHUNKS[usize::from(breaks_at_hyphens)].find_iter(paragraph) {
            let mut chunk = chunk.map_err(invalid)?.as_str();
            loop {
                charge(state, 64 + separator.len() + chunk.len() + line.len())?;
                let (room, len) = (width.saturating_sub(line.chars().count()), chunk.chars().count());
                if line.is_empty() && wrapped.len() > first && chunk.trim().is_empty() {
                    break;
                }
                if len <= room || (line.is_empty() && !breaks_words) {
                    line += chunk;
                    break;
                }
                if len > width && breaks_words {
                    let start;
                    (start, chunk) = chunk.split_at(chunk.char_indices().nth(room).map_or(0, |(at, _)| at));
                    line += start;
                }
                wrapped.extend(Some(std::mem::take(&mut line).trim_end().to_owned()).filter(|line| !line.is_empty()));
            }
        }
        wrapped.extend(Some(line.trim_end().to_owned()).filter(|line| !line.is_empty() || wrapped.len() == first));
    }
    Ok(wrapped.join(separator).into())
}
