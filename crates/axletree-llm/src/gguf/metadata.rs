//! Typed access to a GGUF file's keys.

use std::borrow::Cow;
use std::collections::BTreeMap;

use axletree_core::Result;

use super::reader::Value;
use crate::errors::invalid_model;

#[derive(Debug, Default)]
pub(crate) struct Metadata<'a>(BTreeMap<&'a str, Value<'a>>);

impl<'a> Metadata<'a> {
    pub(super) fn insert(&mut self, key: &'a str, value: Value<'a>) -> Result<()> {
        self.0.insert(key, value).map_or(Ok(()), |_| Err(invalid_model(format!("the key {key} appears twice"))))
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.0.iter().map(|(&key, &value)| (key, value))
    }

    pub(super) fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        let convert = |&value| {
            T::from_value(value)
                .ok_or_else(|| invalid_model(format!("{key} is {value}, but must be {}", T::expected())))
        };
        self.0.get(key).map(convert).transpose()
    }

    pub(super) fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| invalid_model(format!("the key {key} is missing")))
    }
}

pub(super) trait FromValue<'a>: Sized {
    /// What the value must be, for an error.
    fn expected() -> String;

    fn from_value(value: Value<'a>) -> Option<Self>;
}

impl FromValue<'_> for i64 {
    fn expected() -> String {
        "a whole number".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        let Value::Integer(number) = value else { return None };
        number.try_into().ok()
    }
}

impl FromValue<'_> for usize {
    fn expected() -> String {
        "one whole number, zero or more".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        i64::from_value(value)?.try_into().ok()
    }
}

/// A size that may be listed for each layer.
pub(super) struct PerLayer(pub(super) usize);

impl FromValue<'_> for PerLayer {
    fn expected() -> String {
        "a whole number, the same for every layer".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        let sizes = Vec::from_value(value).or_else(|| Some(vec![usize::from_value(value)?]))?;
        sizes.first().copied().filter(|first| sizes.iter().all(|size| size == first)).map(PerLayer)
    }
}

impl FromValue<'_> for f32 {
    fn expected() -> String {
        "a number".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        match value {
            Value::Float(number) => Some(number as f32),
            Value::Integer(number) => Some(number as f32),
            _ => None,
        }
    }
}

impl FromValue<'_> for bool {
    fn expected() -> String {
        "true or false".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        let Value::Bool(flag) = value else { return None };
        Some(flag)
    }
}

impl<'a> FromValue<'a> for Cow<'a, str> {
    fn expected() -> String {
        "text within the limit of 1 MiB".into()
    }

    fn from_value(value: Value<'a>) -> Option<Self> {
        let Value::Text(bytes) = value else { return None };
        (bytes.len() <= 1 << 20).then(|| String::from_utf8_lossy(bytes))
    }
}

/// Numbers, flags and short lists of them. Anything else becomes text, for an error to show.
impl FromValue<'_> for serde_json::Value {
    fn expected() -> String {
        "any value".into()
    }

    fn from_value(value: Value<'_>) -> Option<Self> {
        const MAX_LIST_LEN: usize = 4096;
        let scalar = |value: Value<'_>| match value {
            Value::Bool(flag) => flag.into(),
            Value::Float(number) if number.is_finite() => number.into(),
            _ => i64::from_value(value).map_or_else(|| value.to_string().into(), Self::from),
        };
        Some(match value {
            Value::Array(array) => array.values().take(MAX_LIST_LEN).map(scalar).collect(),
            _ => scalar(value),
        })
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn expected() -> String {
        format!("an array in which each value is {}", T::expected())
    }

    fn from_value(value: Value<'a>) -> Option<Self> {
        let Value::Array(array) = value else { return None };
        array.values().map(T::from_value).collect()
    }
}
