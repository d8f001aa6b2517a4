//! `-e`: the escapes that llama.cpp reads in a prompt.

use crate::failure::{Failure, Result};

/// Reads `\n`, `\r`, `\t`, `\'`, `\"`, `\\` and `\xHH`. Any other backslash stays.
pub(crate) fn unescape(text: &str) -> Result<String> {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|digit| digit as u8);
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'x', high, low, rest @ ..] if let Some((high, low)) = hex(high).zip(hex(low)) => {
                (high << 4 | low, rest)
            }
            [b'\\', byte @ (b'\'' | b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => break,
        };
        bytes.push(byte);
    }
    String::from_utf8(bytes)
        .map_err(|_| Failure::Error(r"the prompt's \x escapes are not UTF-8; correct them, or leave out -e".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_escapes_are_read_and_other_backslashes_stay() {
        assert_eq!(unescape(r#"a\n\t\r\'\"\\n\xC3\xa9"#).unwrap(), "a\n\t\r'\"\\né");
        assert_eq!(unescape(r"C:\dir\x4 \é\").unwrap(), r"C:\dir\x4 \é\");
        assert!(unescape(r"\xFF").is_err());
    }
}
