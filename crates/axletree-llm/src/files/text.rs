//! Text and JSON files as editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use axletree_core::Result;
use serde::de::DeserializeOwned;

use crate::errors::{invalid_input, invalid_model, io_error};

const MAX_TEXT_BYTES: u64 = 128 << 20;

/// Reads a text file with [`decode_text`].
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let file = File::open(path).map_err(|error| io_error("open", path, &error))?;
    decode_text(file).map_err(|error| error.context(path.display()))
}

/// Reads up to 128 MiB of UTF-8, or of UTF-16 with a byte-order mark. Drops the mark and turns CRLF into LF.
pub fn decode_text(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(|error| invalid_input(error.to_string()))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(invalid_input(format!("the text is longer than the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, units @ ..] => from_utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => from_utf16(units, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.ok_or_else(|| invalid_input("this is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{FEFF}').unwrap_or(&text).replace("\r\n", "\n"))
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|error| {
        let is_something_else = !text.trim_start().starts_with('{');
        let identity = super::identify(text.as_bytes()).filter(|_| is_something_else);
        invalid_model(identity.map_or_else(|| error.to_string(), str::to_owned)).context(path.display())
    })
}

pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let saved = "\u{FEFF}één\r\n二😀\r\n";
        let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.as_bytes(), &little, &big] {
            assert_eq!(decode_text(bytes).unwrap(), "één\n二😀\n");
        }
        assert!(decode_text(&b"caf\xE9"[..]).unwrap_err().to_string().contains("UTF-8"));
    }

    #[test]
    fn endless_input_is_refused() {
        assert!(decode_text(std::io::repeat(b'a')).unwrap_err().to_string().contains("limit"));
    }
}
