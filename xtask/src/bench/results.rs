//! Gathers the rounds, and prints them as ratios.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use super::ceilings::Ceilings;
use super::contestant::Row;

pub(super) struct Results {
    /// Axletree, then the peers.
    pub(super) names: Vec<String>,
    pub(super) tests: Vec<Test>,
    ceilings: Ceilings,
}

pub(super) struct Test {
    pub(super) model: String,
    pub(super) name: String,
    pub(super) is_prompt: bool,
    /// Operations for a prompt token, or bytes for a generated one.
    work_per_token: f64,
    /// Each contestant's tokens a second, round by round.
    pub(super) rates: Vec<Vec<f64>>,
}

pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
}

fn largest(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

impl Results {
    pub(super) fn new(names: Vec<String>) -> Results {
        Results { names, tests: Vec::new(), ceilings: Ceilings::default() }
    }

    pub(super) fn add_ceilings(&mut self, ceilings: Ceilings) {
        self.ceilings.bytes_per_second = self.ceilings.bytes_per_second.max(ceilings.bytes_per_second);
        self.ceilings.operations_per_second = self.ceilings.operations_per_second.max(ceilings.operations_per_second);
    }

    pub(super) fn add(&mut self, model: &Path, contestant: usize, row: &Row) {
        let (model, is_prompt) = (model.file_stem().unwrap_or_default().to_string_lossy().into_owned(), row.n_gen == 0);
        let name = match (row.n_gen, row.n_depth) {
            (0, _) => format!("prompt of {}", row.n_prompt),
            (tokens, 0) => format!("generate {tokens}"),
            (tokens, depth) => format!("generate {tokens} after {depth}"),
        };
        let index = self.tests.iter().position(|test| test.model == model && test.name == name).unwrap_or_else(|| {
            self.tests.push(Test {
                model,
                name,
                is_prompt,
                work_per_token: f64::NAN,
                rates: vec![Vec::new(); self.names.len()],
            });
            self.tests.len() - 1
        });
        let test = &mut self.tests[index];
        test.rates[contestant].push(row.avg_ts);
        // At depth the cache is read too, so the weights are no measure of the work.
        if let Some(bytes) = row.weight_bytes_per_token.filter(|_| row.n_depth == 0) {
            test.work_per_token = if is_prompt { 2.0 * row.model_n_params } else { bytes };
        }
    }

    pub(super) fn table(&self) -> Result<String> {
        let Ceilings { bytes_per_second, operations_per_second } = self.ceilings;
        let mut text = format!("| Model | Test | {} | Of the ceiling |\n", self.names.join(" | "));
        writeln!(text, "|---|---|{}---|", "---|".repeat(self.names.len()))?;
        for Test { model, name, is_prompt, work_per_token, rates } in &self.tests {
            ensure!(
                rates.iter().all(|rounds| rounds.len() == rates[0].len()),
                "not every program ran {name} on {model}"
            );
            write!(text, "| {model} | {name} | {:.1} |", median(&rates[0]))?;
            for peer in &rates[1..] {
                let ratios: Vec<f64> = rates[0].iter().zip(peer).map(|(ours, theirs)| ours / theirs).collect();
                let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
                write!(
                    text,
                    " {:.1}: **{:.2}×** ({least:.2}–{:.2}) |",
                    median(peer),
                    median(&ratios),
                    largest(&ratios)
                )?;
            }
            let ceiling = if *is_prompt { operations_per_second } else { bytes_per_second };
            let share = 100.0 * largest(&rates[0]) * work_per_token / ceiling;
            writeln!(text, " {} |", if share.is_finite() { format!("{share:.0}%") } else { "not measured".into() })?;
        }
        writeln!(text, "\nMedian tokens a second; for a peer, also Axletree's median ratio to it, and the range.")?;
        let (bandwidth, rate) = (bytes_per_second / 1e9, operations_per_second / 1e9);
        writeln!(
            text,
            "Ceilings, best run against best run: {rate:.0} GOP/s of int8 for prompts, {bandwidth:.1} GB/s for generation."
        )?;
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_round_by_round() {
        let mut results = Results::new(vec!["Axletree".into(), "peer".into()]);
        results.add_ceilings(Ceilings { bytes_per_second: 400.0, operations_per_second: 1.0 });
        for (contestant, avg_ts) in [(0, 10.0), (1, 10.0), (0, 20.0), (1, 5.0), (0, 30.0), (1, 20.0)] {
            let weight_bytes_per_token = (contestant == 0).then_some(10.0);
            results.add(
                Path::new("m.gguf"),
                contestant,
                &Row { n_prompt: 0, n_gen: 8, n_depth: 0, avg_ts, model_n_params: 1.0, weight_bytes_per_token },
            );
        }
        assert!(results.table().unwrap().contains("| m | generate 8 | 20.0 | 10.0: **1.50×** (1.00–4.00) | 75% |"));
    }
}
