//! Picks the next token from a row of logits.

/// Anything that picks a token from logits. A closure `FnMut(&[f32]) -> u32` does.
pub trait Sample {
    /// The next token, as an index into `logits`.
    fn sample(&mut self, logits: &[f32]) -> u32;
}

impl<F: FnMut(&[f32]) -> u32> Sample for F {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        self(logits)
    }
}

/// Draws a token at random after narrowing the choice by top-k, top-p and min-p, in that order.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    random: fastrand::Rng,
    /// Pairs of logit and token, kept between calls to save allocating.
    candidates: Vec<(f32, u32)>,
}

impl Default for Sampler {
    /// Temperature 0.8, top-k 40, top-p 0.95, min-p 0.05, and a random seed.
    fn default() -> Self {
        Sampler {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            random: fastrand::Rng::new(),
            candidates: Vec::new(),
        }
    }
}

impl Sampler {
    /// Always picks the likeliest token.
    pub fn greedy() -> Self {
        Sampler::default().temperature(0.0)
    }

    /// Higher is more varied; 0 always picks the likeliest token.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Sampler { temperature, ..self }
    }

    /// Keeps this many of the likeliest tokens; 0 keeps all.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Sampler { top_k, ..self }
    }

    /// Keeps the fewest tokens whose probabilities add up to this; 1 keeps all.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Sampler { top_p, ..self }
    }

    /// Drops tokens less likely than this fraction of the likeliest; 0 keeps all.
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Sampler { min_p, ..self }
    }

    /// Makes the draws repeatable.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Sampler { random: fastrand::Rng::with_seed(seed), ..self }
    }

    /// Leaves the `count` highest logits in `candidates`, highest first.
    fn select_best(&mut self, logits: &[f32], count: usize) {
        let best_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let mut threshold = f32::NEG_INFINITY;
        self.candidates.clear();
        for (&logit, token) in logits.iter().zip(0..) {
            if logit > threshold {
                self.candidates.push((logit, token));
                if self.candidates.len() == count.saturating_mul(2) {
                    threshold = self.candidates.select_nth_unstable_by(count - 1, best_first).1.0;
                    self.candidates.truncate(count);
                }
            }
        }
        self.candidates.sort_unstable_by(best_first);
        self.candidates.truncate(count);
    }
}

/// One sampler can serve several generations, which then continue its random sequence.
impl Sample for &mut Sampler {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        Sampler::sample(self, logits)
    }
}

impl Sample for Sampler {
    fn sample(&mut self, logits: &[f32]) -> u32 {
        let count = match self.top_k {
            _ if self.temperature <= 0.0 => 1,
            0 => usize::MAX,
            top_k => top_k,
        };
        self.select_best(logits, count);
        let Some(&(best, best_token)) = self.candidates.first() else { return 0 };

        let odds = |logit: f32| (logit - best).exp();
        let wanted = self.top_p * self.candidates.iter().map(|&(logit, _)| odds(logit)).sum::<f32>();
        let mut covered = 0.0;
        self.candidates.retain(|&(logit, _)| {
            let is_kept = covered < wanted && odds(logit) >= self.min_p;
            covered += odds(logit);
            is_kept
        });

        let weight = |logit: f32| ((logit - best) / self.temperature).exp();
        let mut left = self.random.f32() * self.candidates.iter().map(|&(logit, _)| weight(logit)).sum::<f32>();
        let drawn = self.candidates.iter().find(|&&(logit, _)| {
            left -= weight(logit);
            left < 0.0
        });
        drawn.map_or(best_token, |&(_, token)| token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(mut sampler: Sampler) -> [f32; 4] {
        let logits = [0.1f32, 0.5, 0.01, 0.39].map(f32::ln);
        let mut shares = [0.0; 4];
        for _ in 0..20_000 {
            shares[sampler.sample(&logits) as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn draws_follow_the_narrowed_distribution() {
        let plain = || Sampler::default().seed(7).temperature(1.0).top_k(0).top_p(1.0).min_p(0.0);
        let cases = [
            (plain(), [0.1, 0.5, 0.01, 0.39]),
            (plain().top_k(2), [0.0, 0.562, 0.0, 0.438]),
            (plain().top_p(0.9), [0.101, 0.505, 0.0, 0.394]),
            (plain().min_p(0.5), [0.0, 0.562, 0.0, 0.438]),
            (plain().temperature(0.5), [0.024, 0.607, 0.0, 0.369]),
            (plain().top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
            (Sampler::greedy(), [0.0, 1.0, 0.0, 0.0]),
        ];
        for (sampler, expected) in cases {
            let shares = shares(sampler);
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{shares:?} is not {expected:?}");
        }
    }

    #[test]
    fn the_best_are_found_among_many_and_beside_nan() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut logits: Vec<f32> = (0..5000).map(|index| index as f32).chain([f32::NAN]).collect();
        random.shuffle(&mut logits);
        let mut sampler = Sampler::default();
        sampler.select_best(&logits, 40);
        assert!(sampler.candidates.iter().map(|&(logit, _)| logit as usize).eq((4960..5000).rev()));
    }
}
