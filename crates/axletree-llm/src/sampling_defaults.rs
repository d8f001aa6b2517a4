//! The sampling settings that a model's files recommend, whichever format they came from.

use axletree_core::Result;

use crate::Sampler;
use crate::errors::invalid_model;

#[derive(Default)]
pub(crate) struct SamplingDefaults {
    pub(crate) temperature: Option<f32>,
    /// Negative keeps all.
    pub(crate) top_k: Option<i64>,
    pub(crate) top_p: Option<f32>,
    pub(crate) min_p: Option<f32>,
    pub(crate) repeat_penalty: Option<f32>,
    /// Negative is the whole context.
    pub(crate) repeat_last_n: Option<i64>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    /// Tokens that are never picked.
    pub(crate) suppressed: Vec<i64>,
}

impl SamplingDefaults {
    pub(crate) fn into_sampler(self, vocabulary_len: usize) -> Result<Sampler> {
        type Setter = fn(Sampler, f32) -> Sampler;
        let settings: [(&str, Option<f32>, Setter); 6] = [
            ("temperature", self.temperature, Sampler::temperature),
            ("top_p", self.top_p, Sampler::top_p),
            ("min_p", self.min_p, Sampler::min_p),
            ("repetition penalty", self.repeat_penalty, Sampler::repeat_penalty),
            ("presence penalty", self.presence_penalty, Sampler::presence_penalty),
            ("frequency penalty", self.frequency_penalty, Sampler::frequency_penalty),
        ];
        let mut sampler = Sampler::default();
        for (name, value, set) in settings {
            match value {
                Some(value) if value.is_finite() => sampler = set(sampler, value),
                Some(value) => return Err(invalid_model(format!("the model's default {name} cannot be {value}"))),
                None => {}
            }
        }
        sampler = self.top_k.map(|count| count.try_into().unwrap_or(0)).into_iter().fold(sampler, Sampler::top_k);
        let last_n = self.repeat_last_n.map(|count| count.try_into().unwrap_or(usize::MAX));
        sampler = last_n.into_iter().fold(sampler, Sampler::repeat_last_n);

        let known = self.suppressed.into_iter().filter_map(|token| usize::try_from(token).ok());
        let mut suppressed: Vec<usize> = known.filter(|&token| token < vocabulary_len).collect();
        suppressed.sort_unstable();
        suppressed.dedup();
        if suppressed.len() == vocabulary_len {
            return Err(invalid_model("suppress_tokens masks every token, so the model can write nothing"));
        }
        Ok(suppressed.into_iter().fold(sampler, |sampler, token| sampler.logit_bias(token as u32, f32::NEG_INFINITY)))
    }
}

/// Warns of each setting whose value is not the one that switches it off.
pub(crate) fn warn_ignored(neutral_values: &[(&str, f64)], get: impl Fn(&str) -> Result<Option<f64>>) -> Result<()> {
    for &(key, neutral) in neutral_values {
        if let Some(value) = get(key)?.filter(|&value| value != neutral) {
            tracing::warn!("the model asks for {key} = {}, which is not implemented and is ignored", value as f32);
        }
    }
    Ok(())
}
