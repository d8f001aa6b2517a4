//! The spelling of bytes in byte-level vocabularies: printable ones as themselves, the rest from U+0100 up.

const FIRST_STAND_IN: u32 = 0x100;

pub(super) fn spell(byte: u8) -> char {
    let stand_in = match byte {
        0..=0x20 => byte,
        0x7F..=0xA0 => byte - 0x7F + 0x21,
        0xAD => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(FIRST_STAND_IN + u32::from(stand_in)).unwrap_or_default()
}

pub(super) fn unspell(letter: char) -> Option<u8> {
    match u32::from(letter).checked_sub(FIRST_STAND_IN) {
        None => Some(letter as u8),
        Some(stand_in @ 0..=0x20) => Some(stand_in as u8),
        Some(stand_in @ 0x21..=0x42) => Some(stand_in as u8 - 0x21 + 0x7F),
        Some(0x43) => Some(0xAD),
        Some(_) => None,
    }
}

/// The byte that a SentencePiece token such as `<0x0A>` stands for.
pub(crate) fn parse_byte_token(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_comes_back() {
        assert!((0..=u8::MAX).all(|byte| unspell(spell(byte)) == Some(byte)));
        assert_eq!([spell(b' '), spell(b'\n'), spell(b'a'), spell(0xAD)], ['Ġ', 'Ċ', 'a', 'Ń']);
    }
}
