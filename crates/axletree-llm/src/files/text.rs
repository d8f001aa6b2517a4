//! Text files as editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use axletree_core::{Error, ErrorKind, Result};

use crate::errors::{invalid_input, io_error};

const MAX_TEXT_MIB: u64 = 128;
const PIECE_BYTES: usize = 1 << 20;

/// Reads a text file with [`decode_text`].
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    read_text_within(path.as_ref(), MAX_TEXT_MIB)
}

/// Reads up to 128 MiB of UTF-8, or of UTF-16 with a byte-order mark. Drops the mark and turns CRLF into LF.
pub fn decode_text(input: impl Read) -> Result<String> {
    decode_within(input, MAX_TEXT_MIB)
}

pub(crate) fn read_text_within(path: &Path, limit_mib: u64) -> Result<String> {
    let file = File::open(path).map_err(|error| io_error("open", path, &error))?;
    check_len(file.metadata().map_or(0, |metadata| metadata.len()), limit_mib)
        .and_then(|()| decode_within(file, limit_mib))
        .map_err(|error| error.context(path.display()))
}

fn decode_within(mut input: impl Read, limit_mib: u64) -> Result<String> {
    // A piece at a time, so that input past the limit does not double the buffer.
    let mut bytes = Vec::new();
    loop {
        bytes.reserve_exact(PIECE_BYTES);
        let read = input.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut bytes);
        check_len(bytes.len() as u64, limit_mib)?;
        if read.map_err(|error| Error::new(ErrorKind::Io, error))? < PIECE_BYTES {
            break;
        }
    }

    let text = match bytes.as_slice() {
        [0xFF, 0xFE, units @ ..] => from_utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => from_utf16(units, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    // UTF-32, and UTF-16 without a mark, can pass for text in which most characters are NUL.
    let text = text.filter(|text| !text.chars().take(2).any(|letter| letter == '\0'));
    let mut text = text.ok_or_else(|| invalid_input("this is not UTF-8 text; save it as UTF-8"))?;
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(if text.contains("\r\n") { text.replace("\r\n", "\n") } else { text })
}

fn check_len(bytes: u64, limit_mib: u64) -> Result<()> {
    if bytes > limit_mib << 20 {
        return Err(invalid_input(format!("the text is longer than the limit of {limit_mib} MiB")));
    }
    Ok(())
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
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
    }

    #[test]
    fn other_encodings_are_refused_rather_than_misread() {
        for bytes in [&b"caf\xE9"[..], b"h\0i\0", b"\0h\0i", b"\xFF\xFE\0\0h\0\0\0", b"\xFF\xFEh"] {
            assert!(decode_text(bytes).unwrap_err().to_string().contains("save it as UTF-8"), "{bytes:?}");
        }
    }

    #[test]
    fn input_up_to_the_limit_is_read_and_endless_input_is_refused() {
        assert_eq!(decode_within(std::io::repeat(b'a').take(1 << 20), 1).unwrap().len(), 1 << 20);
        assert!(decode_within(std::io::repeat(b'a'), 1).unwrap_err().to_string().contains("limit of 1 MiB"));
    }
}
