//! Reads the values of a GGUF header in place, within fixed limits.

use std::fmt;

use axletree_core::Result;

use crate::errors::invalid_model;
use crate::files::cut_off;
use crate::text::vocabulary::MAX_TOKENS;

const MAX_HEADER_BYTES: usize = 100 << 20;
const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_ARRAY_LEN: usize = MAX_TOKENS;
const MAX_NESTING: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    /// Usually UTF-8, but some vocabularies hold other bytes.
    Text(&'a [u8]),
    Array(Array<'a>),
}

/// An array whose elements have been checked, and are decoded on demand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Array<'a> {
    element_type: u32,
    len: usize,
    bytes: &'a [u8],
}

impl<'a> Array<'a> {
    pub(super) fn values(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader::new(self.bytes);
        (0..self.len).map_while(move |_| reader.value(self.element_type, 0).ok())
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 200;
        match self {
            Value::Integer(number) => write!(f, "{number}"),
            Value::Float(number) => write!(f, "{}", *number as f32),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::Text(bytes) if bytes.len() > SHOWN_BYTES => write!(f, "{}...", Value::Text(&bytes[..SHOWN_BYTES])),
            Value::Text(bytes) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            Value::Array(array) => write!(f, "[{} values]", array.len),
        }
    }
}

pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    /// Whether the last read failed for lack of bytes.
    #[cfg_attr(not(feature = "hub"), allow(dead_code))]
    pub(super) is_cut_off: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Reader { bytes, position: 0, is_cut_off: false }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let end = self.position + len;
        if end > MAX_HEADER_BYTES {
            return Err(invalid_model(format!("the header is longer than the limit of {MAX_HEADER_BYTES} bytes")));
        }
        self.is_cut_off = end > self.bytes.len();
        let taken = self
            .bytes
            .get(self.position..end)
            .ok_or_else(|| cut_off("header", self.bytes.len() as u64, end as u128))?;
        self.position = end;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    /// A count or length, which `what` names in the error if it is above `limit`.
    pub(super) fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count = self.u64()?;
        usize::try_from(count).ok().filter(|&count| count <= limit).ok_or_else(|| {
            invalid_model(format!("{what} is {count}, above the limit of {limit}; the file is probably damaged"))
        })
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        const MAX_NAME_BYTES: usize = 256;
        let len = self.count("the length of a name", MAX_NAME_BYTES)?;
        str::from_utf8(self.take(len)?).map_err(|_| invalid_model("a name is not UTF-8; the file is probably damaged"))
    }

    pub(super) fn value(&mut self, value_type: u32, nesting: usize) -> Result<Value<'a>> {
        Ok(match value_type {
            0 => Value::Integer(u8::from_le_bytes(self.fixed()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.fixed()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.fixed()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.fixed()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.fixed()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.fixed()?).into()),
            7 => Value::Bool(self.fixed()? != [0]),
            8 => {
                let len = self.count("the length of a string", MAX_STRING_BYTES)?;
                Value::Text(self.take(len)?)
            }
            9 => Value::Array(self.array(nesting + 1)?),
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.fixed()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.fixed()?)),
            _ => return Err(invalid_model(format!("unknown value type {value_type}; the file is probably damaged"))),
        })
    }

    fn array(&mut self, nesting: usize) -> Result<Array<'a>> {
        if nesting > MAX_NESTING {
            return Err(invalid_model(format!("arrays nest deeper than the limit of {MAX_NESTING}")));
        }
        let element_type = self.u32()?;
        let len = self.count("the length of an array", MAX_ARRAY_LEN)?;
        let start = self.position;
        if let Some(size) = fixed_size(element_type) {
            self.take(len * size)?;
        } else {
            for _ in 0..len {
                self.value(element_type, nesting)?;
            }
        }
        Ok(Array { element_type, len, bytes: &self.bytes[start..self.position] })
    }
}

fn fixed_size(value_type: u32) -> Option<usize> {
    match value_type {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4..=6 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}
