//! Runs one benchmark program.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Arguments;

/// A short prompt that comes first and is not reported, so that even a peer told to skip its slow warm-up has
/// touched its weights.
const WARM_UP_TOKENS: usize = 3;

#[derive(Clone)]
pub(super) struct Contestant {
    pub(super) name: String,
    program: PathBuf,
    flags: Vec<String>,
}

/// A row of the JSON that all the programs print.
#[derive(serde::Deserialize)]
pub(super) struct Row {
    pub(super) n_prompt: usize,
    pub(super) n_gen: usize,
    #[serde(default)]
    pub(super) n_depth: usize,
    pub(super) avg_ts: f64,
    pub(super) model_n_params: f64,
    /// Only Axletree reports it.
    pub(super) weight_bytes_per_token: Option<f64>,
}

impl Contestant {
    pub(super) fn axletree(program: PathBuf) -> Contestant {
        Contestant { name: "Axletree".into(), program, flags: ["bench", "--device", "CPU"].map(String::from).into() }
    }

    pub(super) fn parse(text: &str) -> Result<Contestant> {
        let (name, command) = text.split_once('=').filter(|(name, _)| !name.contains('/')).unwrap_or((text, text));
        let mut words = shlex::split(command).context("a quote is not closed")?.into_iter();
        Ok(Contestant {
            name: name.into(),
            program: words.next().context("the path is missing")?.into(),
            flags: words.collect(),
        })
    }

    pub(super) fn measure(&self, model: &Path, arguments: &Arguments) -> Result<Vec<Row>> {
        let wanted = arguments.n_prompt.iter().copied().filter(|&tokens| tokens > 0 && tokens != WARM_UP_TOKENS);
        let prompts: Vec<String> =
            [WARM_UP_TOKENS].into_iter().chain(wanted).map(|tokens| tokens.to_string()).collect();
        let (depth, generated) = (arguments.n_depth.to_string(), arguments.n_gen.to_string());
        let is_deep = arguments.n_depth > 0 && arguments.n_gen > 0;
        let mut rows =
            self.run(model, arguments, &["-p", &prompts.join(","), "-n", if is_deep { "0" } else { &generated }])?;
        rows.retain(|row| row.n_prompt != WARM_UP_TOKENS || arguments.n_prompt.contains(&WARM_UP_TOKENS));
        if is_deep {
            let deep = if self.spells_depth_as_gp()? {
                self.run(model, arguments, &["-p", "0", "-n", "0", "-gp", &format!("{depth},{generated}")])?
            } else {
                self.run(model, arguments, &["-p", "0", "-n", &generated, "-d", &depth])?
            };
            rows.extend(deep.into_iter().map(|row| Row { n_prompt: 0, n_depth: arguments.n_depth, ..row }));
        }
        Ok(rows)
    }

    /// ik_llama.cpp has no `-d`.
    fn spells_depth_as_gp(&self) -> Result<bool> {
        let help = Command::new(&self.program).args(&self.flags).arg("--help").output()?;
        Ok(String::from_utf8_lossy(&help.stdout).contains(" -gp "))
    }

    fn run(&self, model: &Path, arguments: &Arguments, tests: &[&str]) -> Result<Vec<Row>> {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).arg("-m").arg(model).args(["-o", "json"]).args(tests);
        command.args(["-t", &arguments.threads.to_string(), "-r", &arguments.repetitions.to_string()]);
        let output = command.output().with_context(|| format!("cannot start {}", self.program.display()))?;
        ensure!(output.status.success(), "{} failed:\n{}", self.name, String::from_utf8_lossy(&output.stderr));
        parse_rows(&String::from_utf8_lossy(&output.stdout))
            .with_context(|| format!("{} printed no results", self.name))
    }
}

/// ik_llama.cpp prints notes amid its JSON, so the rows are picked out one by one.
fn parse_rows(output: &str) -> Option<Vec<Row>> {
    let row_at = |(start, _)| serde_json::Deserializer::from_str(&output[start..]).into_iter().next()?.ok();
    Some(output.match_indices('{').filter_map(row_at).collect::<Vec<Row>>()).filter(|rows| !rows.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_a_path_with_an_optional_name_and_flags() {
        let named = Contestant::parse("ik -rtr='my tools/llama-bench' -rtr 1").unwrap();
        assert_eq!((named.name.as_str(), named.flags.len()), ("ik -rtr", 2));
        assert_eq!(named.program, Path::new("my tools/llama-bench"));
        let unpacked = Contestant::parse("llama.cpp --repack 0=bin/llama-bench --repack 0").unwrap();
        assert_eq!((unpacked.name.as_str(), unpacked.flags.join(" ")), ("llama.cpp --repack 0", "--repack 0".into()));
        assert_eq!(Contestant::parse("./a=b/llama-bench").unwrap().program, Path::new("./a=b/llama-bench"));
    }

    #[test]
    fn rows_are_found_among_notes() {
        let output =
            "[\n=== Repacked {7} tensors\n {\"n_prompt\": 8, \"n_gen\": 0, \"avg_ts\": 2.5, \"model_n_params\": 10}\n]";
        assert_eq!(parse_rows(output).unwrap()[0].avg_ts, 2.5);
        assert!(parse_rows("[]").is_none());
    }
}
