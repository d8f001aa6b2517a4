//! Finds a stop string in text that arrives piece by piece.

/// Passes text on, but holds back whatever may be the start of a stop string.
#[derive(Clone, Debug, Default)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    held: String,
}

impl StopStrings {
    pub(crate) fn new(stops: Vec<String>) -> Self {
        StopStrings { stops, held: String::new() }
    }

    /// The text that is now sure to come before any stop string, and whether one follows it.
    pub(crate) fn push(&mut self, text: String) -> (String, bool) {
        let mut text = if self.held.is_empty() { text } else { self.finish() + &text };
        // The first to end wins, so that it does not matter how the text was cut.
        let found = self.stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        if let Some((_, start)) = found {
            text.truncate(start);
            return (text, true);
        }
        let may_start = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        self.held = text.split_off(text.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(text.len()));
        (text, false)
    }

    /// Gives up what is held back.
    pub(crate) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn text_ends_before_the_first_stop_however_it_is_cut(stops in vec("[abé]{1,5}", 0..3), pieces in vec("[abé]{0,3}", 0..12)) {
            let whole = pieces.concat();
            let mut starts = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let cut = starts.find_map(|start| stops.iter().filter_map(|stop| start.strip_suffix(stop)).min());

            let (mut finder, mut text) = (StopStrings::new(stops.clone()), String::new());
            let has_stopped = pieces.into_iter().any(|piece| {
                let (passed, has_stopped) = finder.push(piece);
                text += &passed;
                has_stopped
            });
            prop_assert_eq!((&*(text + &finder.finish()), has_stopped), (cut.unwrap_or(&whole), cut.is_some()));
        }
    }
}
