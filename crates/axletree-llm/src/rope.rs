//! Rotary position embedding. Every way of scaling it comes down to a divisor per frequency and one magnitude.

use std::f64::consts::TAU;

use axletree_core::Result;

use crate::errors::invalid_model;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Whether neighbouring values of a head rotate together, rather than those half a head apart.
    pub(crate) interleaved: bool,
    pub(crate) dimensions: usize,
    pub(crate) base: f32,
    pub(crate) scaling: Scaling,
    /// Multiplies the rotated values.
    pub(crate) magnitude: f32,
    /// Further divisors, one per frequency, as GGUF files store Llama 3's scaling.
    pub(crate) freq_factors: Option<Vec<f32>>,
    /// LongRoPE: what takes their place in a context longer than this.
    pub(crate) long_freq_factors: Option<(usize, Vec<f32>)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, low_freq_factor: f32, high_freq_factor: f32, original_len: usize },
    Yarn { factor: f32, beta_fast: f32, beta_slow: f32, original_len: usize, truncate: bool },
}

impl Scaling {
    pub(crate) fn linear(factor: f32) -> Scaling {
        if factor == 1.0 { Scaling::None } else { Scaling::Linear { factor } }
    }
}

pub(crate) const DEFAULT_BASE: f32 = 10_000.0;
pub(crate) const YARN_BETA_FAST: f32 = 32.0;
pub(crate) const YARN_BETA_SLOW: f32 = 1.0;

/// The magnitude with which YaRN makes up for stretching the context by `factor`.
pub(crate) fn yarn_mscale(factor: f32, strength: f32) -> f32 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

impl Rope {
    pub(crate) fn plain(interleaved: bool, dimensions: usize, base: f32) -> Self {
        Rope {
            interleaved,
            dimensions,
            base,
            scaling: Scaling::None,
            magnitude: 1.0,
            freq_factors: None,
            long_freq_factors: None,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let positive = |value: f32| value.is_finite() && value > 0.0;
        let is_sound_at = |context_len| {
            self.stored_at(context_len).is_none_or(|stored| stored.len() == self.dimensions / 2)
                && self.divisors(context_len).into_iter().flatten().all(positive)
        };
        let is_sound = self.dimensions.is_multiple_of(2)
            && positive(self.base)
            && positive(self.magnitude)
            && is_sound_at(0)
            && is_sound_at(usize::MAX);
        let Rope { dimensions, base, scaling, magnitude, .. } = self;
        is_sound.then_some(()).ok_or_else(|| {
            invalid_model(format!(
                "the rope needs an even number of dimensions ({dimensions}), one divisor for each pair, and a positive \
                base ({base}), magnitude ({magnitude}) and scaling ({scaling:?})"
            ))
        })
    }

    /// What each frequency is divided by in a context of this size, if any is.
    pub(crate) fn divisors(&self, context_len: usize) -> Option<Vec<f32>> {
        let stored = self.stored_at(context_len);
        if self.scaling == Scaling::None {
            return stored.cloned();
        }
        let stored = |pair: usize| stored.map_or(1.0, |stored| stored[pair]);
        Some((0..self.dimensions / 2).map(|pair| self.divisor(pair as f64) as f32 * stored(pair)).collect())
    }

    fn stored_at(&self, context_len: usize) -> Option<&Vec<f32>> {
        match &self.long_freq_factors {
            Some((original_len, long)) if context_len > *original_len => Some(long),
            _ => self.freq_factors.as_ref(),
        }
    }

    fn divisor(&self, pair: f64) -> f64 {
        let (dimensions, base) = (self.dimensions as f64, f64::from(self.base));
        // `kept` is the share of the original frequency in its blend with the stretched one.
        let blend = |factor: f32, kept: f64| 1.0 / (kept + (1.0 - kept) / f64::from(factor));
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor.into(),
            Scaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_len } => {
                let turns = original_len as f64 * base.powf(-2.0 * pair / dimensions) / TAU;
                blend(
                    factor,
                    ((turns - f64::from(low_freq_factor)) / f64::from(high_freq_factor - low_freq_factor))
                        .clamp(0.0, 1.0),
                )
            }
            Scaling::Yarn { factor, beta_fast, beta_slow, original_len, truncate } => {
                let pair_with =
                    |turns: f32| dimensions / 2.0 * (original_len as f64 / (f64::from(turns) * TAU)).log(base);
                let (first, last) = (pair_with(beta_fast), pair_with(beta_slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(dimensions - 1.0));
                blend(factor, 1.0 - ((pair - first) / (last - first).max(0.001)).clamp(0.0, 1.0))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llama3_keeps_fast_frequencies_and_stretches_slow_ones() {
        let scaling = Scaling::Llama3 { factor: 32.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_len: 8192 };
        let divisors = Rope { scaling, ..Rope::plain(false, 64, 500_000.0) }.divisors(0).unwrap();
        assert!(divisors[..15].iter().all(|&divisor| divisor == 1.0));
        assert!(divisors[14..19].is_sorted_by(|a, b| a < b));
        assert!(divisors[18..].iter().all(|&divisor| divisor == 32.0));
    }

    #[test]
    fn a_factor_of_zero_is_refused() {
        let rope = Rope { scaling: Scaling::Linear { factor: 0.0 }, ..Rope::plain(true, 8, DEFAULT_BASE) };
        assert!(rope.check().is_err());
    }
}
