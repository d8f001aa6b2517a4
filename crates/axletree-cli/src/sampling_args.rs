//! The flags of `run` that change a model's own sampling settings.

use axletree::llm::{ModelFile, Sampler};

use crate::failure::Result;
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
    /// Add to a token's logit, as in 15043+1.5, or forbid it with 15043-inf; may be given several times
    #[arg(short, long, value_name = "TOKEN+BIAS", value_parser = token_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Forbid the tokens that would end the answer
    #[arg(long)]
    ignore_eos: bool,
    /// Make the answer repeatable
    #[arg(short, long, value_name = "N", value_parser = values::seed, allow_negative_numbers = true)]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub(crate) fn apply(&self, file: &ModelFile) -> Result<Sampler> {
        let (mut sampler, tokenizer) = (file.sampler()?, file.tokenizer()?);
        let stops = (0..file.vocabulary_len() as u32).filter(|&token| self.ignore_eos && tokenizer.is_stop(token));
        for (token, bias) in stops.map(|token| (token, f32::NEG_INFINITY)).chain(self.logit_bias.iter().copied()) {
            sampler = sampler.logit_bias(token, bias);
        }
        sampler = self.temp.into_iter().fold(sampler, Sampler::temperature);
        sampler = self.top_k.into_iter().fold(sampler, Sampler::top_k);
        sampler = self.top_p.into_iter().fold(sampler, Sampler::top_p);
        sampler = self.min_p.into_iter().fold(sampler, Sampler::min_p);
        sampler = self.repeat_penalty.into_iter().fold(sampler, Sampler::repeat_penalty);
        sampler = self.presence_penalty.into_iter().fold(sampler, Sampler::presence_penalty);
        sampler = self.frequency_penalty.into_iter().fold(sampler, Sampler::frequency_penalty);
        sampler = self.repeat_last_n.into_iter().fold(sampler, Sampler::repeat_last_n);
        Ok(self.seed.into_iter().fold(sampler, Sampler::seed))
    }
}

fn token_bias(text: &str) -> std::result::Result<(u32, f32), &'static str> {
    let (token, bias) = text.split_at(text.find(['+', '-']).unwrap_or(0));
    let bias = bias.parse().ok().filter(|bias: &f32| !bias.is_nan());
    token.parse().ok().zip(bias).ok_or("expected a token's id and a signed number, such as 15043+1.5 or 15043-inf")
}
