//! Containers for long JSON files, whose memory stays in proportion to the text. A `Value` takes up to a hundred
//! times as much.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const MAX_SMALL_VALUES: usize = 1 << 14;

/// A string that is borrowed from the file unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub(crate) Cow<'a, str>);

/// An array of at most `MAX` values.
pub(crate) struct List<T, const MAX: usize>(pub(crate) Vec<T>);

/// An object of at most `MAX` keys, in the file's order.
pub(crate) struct Entries<K, V, const MAX: usize>(pub(crate) Vec<(K, V)>);

/// Any JSON, if it is small.
#[derive(Default)]
pub(crate) struct SmallJson(pub(crate) Value);

fn collect<T, E: Error>(limit: usize, mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    let mut values = Vec::new();
    while let Some(value) = next()? {
        if values.len() == limit {
            return Err(too_many(limit));
        }
        values.push(value);
    }
    Ok(values)
}

fn too_many<E: Error>(limit: usize) -> E {
    E::custom(format_args!("there are more values than the limit of {limit}"))
}

struct Reader<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for List<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Reader::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for Reader<List<T, MAX>> {
    type Value = List<T, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Self::Value, A::Error> {
        collect(MAX, || values.next_element()).map(List)
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>, const MAX: usize> Deserialize<'de> for Entries<K, V, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Reader::<Self>(PhantomData))
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>, const MAX: usize> Visitor<'de> for Reader<Entries<K, V, MAX>> {
    type Value = Entries<K, V, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        collect(MAX, || entries.next_entry()).map(Entries)
    }
}

impl<'de> Deserialize<'de> for SmallJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Counted(&mut 0).deserialize(deserializer).map(SmallJson)
    }
}

/// Reads a `Value`, and counts all that it holds.
struct Counted<'c>(&'c mut usize);

impl<'de> DeserializeSeed<'de> for Counted<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        *self.0 += 1;
        if *self.0 > MAX_SMALL_VALUES { Err(too_many(MAX_SMALL_VALUES)) } else { deserializer.deserialize_any(self) }
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Counted<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| values.next_element_seed(Counted(self.0)).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| entries.next_entry_seed(PhantomData::<String>, Counted(self.0)).transpose()).collect()
    }
}
