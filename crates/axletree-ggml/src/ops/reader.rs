//! Reads a node's parameters and sources, and notices those that were left unread.

use std::ops::RangeInclusive;

use axletree_core::Result;

use super::declined;
use crate::abi::{MAX_SOURCES, PARAMETER_WORDS, Tensor};

pub(super) struct Reader<'a> {
    tensor: &'a Tensor,
    read_words: [bool; PARAMETER_WORDS],
    read_sources: [bool; MAX_SOURCES],
}

impl<'a> Reader<'a> {
    pub(super) fn new(tensor: &'a Tensor) -> Reader<'a> {
        Reader { tensor, read_words: [false; PARAMETER_WORDS], read_sources: [false; MAX_SOURCES] }
    }

    pub(super) fn word(&mut self, index: usize) -> u32 {
        self.read_words[index] = true;
        self.tensor.parameters[index]
    }

    pub(super) fn float(&mut self, index: usize) -> f32 {
        f32::from_bits(self.word(index))
    }

    pub(super) fn one_of(&mut self, index: usize, meaning: &str, known: &[u32]) -> Result<u32> {
        let word = self.word(index);
        if known.contains(&word) { Ok(word) } else { Err(declined(format_args!("its {meaning} is not supported"))) }
    }

    pub(super) fn flag(&mut self, index: usize, meaning: &str) -> Result<bool> {
        Ok(self.one_of(index, meaning, &[0, 1])? == 1)
    }

    /// The result's shape.
    pub(super) fn shape(&self) -> [i64; 4] {
        self.tensor.shape
    }

    /// Passes over a source that only names the tensor which the result is a view of.
    pub(super) fn skip_source(&mut self, index: usize) {
        self.read_sources[index] = true;
    }

    /// Passes over a source of which only the shape matters.
    pub(super) fn shape_only(&mut self, index: usize) -> Result<[i64; 4]> {
        self.skip_source(index);
        self.tensor.source(index).map(|source| source.shape).ok_or_else(|| declined("a source is missing"))
    }

    /// The first sources, up to the last that is set. One that was passed over is `None`.
    pub(super) fn sources(&mut self, count: RangeInclusive<usize>) -> Result<Vec<Option<&'a Tensor>>> {
        let tensor = self.tensor;
        if (0..*count.start()).any(|index| tensor.source(index).is_none()) {
            return Err(declined("a source is missing"));
        }
        let len = (0..*count.end()).rfind(|&index| tensor.source(index).is_some()).map_or(0, |last| last + 1);
        Ok((0..len)
            .map(|index| tensor.source(index).filter(|_| !std::mem::replace(&mut self.read_sources[index], true)))
            .collect())
    }

    pub(super) fn finish(self) -> Result<()> {
        let tensor = self.tensor;
        if let Some(word) = (0..PARAMETER_WORDS).find(|&word| tensor.parameters[word] != 0 && !self.read_words[word]) {
            return Err(declined(format_args!("its parameter {word} is not supported")));
        }
        match (0..MAX_SOURCES).find(|&slot| tensor.source(slot).is_some() && !self.read_sources[slot]) {
            Some(slot) => Err(declined(format_args!("its source {slot} is not supported"))),
            None => Ok(()),
        }
    }
}
