//! The flags of `run` that change a model's own sampling settings.

use axletree::llm::Sampler;

use crate::values;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sampling (a model's own settings come before these defaults)")]
pub(crate) struct SamplingArgs {
    /// Higher is more varied; 0 always picks the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature", value_name = "T", value_parser = values::non_negative)]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K", value_parser = values::limit, allow_negative_numbers = true)]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to this [default: 0.95]
    #[arg(long, value_name = "P", value_parser = values::fraction)]
    top_p: Option<f32>,
    /// Drop tokens less likely than this fraction of the likeliest [default: 0.05]
    #[arg(long, value_name = "P", value_parser = values::fraction)]
    min_p: Option<f32>,
    /// Weaken the logits of recent tokens by this factor [default: 1]
    #[arg(long, value_name = "R", value_parser = values::above_zero)]
    repeat_penalty: Option<f32>,
    /// Subtract this from the logits of recent tokens [default: 0]
    #[arg(long, value_name = "X", value_parser = values::finite, allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that a recent token occurred [default: 0]
    #[arg(long, value_name = "X", value_parser = values::finite, allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// How many of the last tokens are recent; -1 for all [default: 64]
    #[arg(long, value_name = "N", value_parser = values::limit, allow_negative_numbers = true)]
    repeat_last_n: Option<usize>,
    /// Make the answer repeatable
    #[arg(short, long, value_name = "N", value_parser = values::seed, allow_negative_numbers = true)]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub(crate) fn apply(&self, mut sampler: Sampler) -> Sampler {
        sampler = self.temp.into_iter().fold(sampler, Sampler::temperature);
        sampler = self.top_k.into_iter().fold(sampler, Sampler::top_k);
        sampler = self.top_p.into_iter().fold(sampler, Sampler::top_p);
        sampler = self.min_p.into_iter().fold(sampler, Sampler::min_p);
        sampler = self.repeat_penalty.into_iter().fold(sampler, Sampler::repeat_penalty);
        sampler = self.presence_penalty.into_iter().fold(sampler, Sampler::presence_penalty);
        sampler = self.frequency_penalty.into_iter().fold(sampler, Sampler::frequency_penalty);
        sampler = self.repeat_last_n.into_iter().fold(sampler, Sampler::repeat_last_n);
        self.seed.into_iter().fold(sampler, Sampler::seed)
    }
}
