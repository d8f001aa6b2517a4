//! Turns tokens into text as they arrive.

/// Joins the bytes of successive tokens into whole characters, since one character may span several tokens.
#[derive(Clone, Debug, Default)]
pub struct TextStream {
    pending: Vec<u8>,
}

impl TextStream {
    /// The text that `bytes` complete. Bytes that can never be UTF-8 become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if is_unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// Ends the text: U+FFFD if it stopped in the middle of a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_byte_per_token_gives_exact_text() {
        let text = "天空は青い 🌍👩‍👩‍👧";
        let mut stream = TextStream::default();
        assert_eq!(text.bytes().map(|byte| stream.push(&[byte])).collect::<String>(), text);
        assert_eq!(stream.finish(), "");
    }

    #[test]
    fn stopping_inside_a_character_is_marked() {
        let mut stream = TextStream::default();
        assert_eq!(stream.push(&"a🌍".as_bytes()[..3]), "a");
        assert_eq!(stream.finish(), "\u{FFFD}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn cuts_do_not_matter(tokens in prop::collection::vec(prop::collection::vec(0x70u8.., 0..4), 0..20)) {
            let mut stream = TextStream::default();
            let streamed = tokens.iter().map(|token| stream.push(token)).collect::<String>() + &stream.finish();
            let whole = tokens.concat();
            prop_assert_eq!(streamed, String::from_utf8_lossy(&whole));
        }
    }
}
