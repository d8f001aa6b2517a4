//! Runs `scripts/plugin/logits.c`, and compares its results.

use std::path::Path;

use crate::host::{Host, plugin, work_of};

/// The coarsest rounding on the way to a result.
#[derive(Clone, Copy, Debug)]
pub enum Rounding {
    F32,
    F16,
    EightBits,
}

impl Rounding {
    /// The root mean square error allowed in a row, as a share of the row's own.
    ///
    /// It follows the conformance suite: 1.5 times the worst rounding of each of the models' 16 products in a row,
    /// added in quadrature.
    pub fn tolerance(self) -> f64 {
        let worst = match self {
            // 2⁻²² for each of up to 256 terms.
            Rounding::F32 => 2f64.powi(-18),
            Rounding::F16 => 2f64.powi(-11),
            // Half a step, in a block whose largest value is twice its root mean square.
            Rounding::EightBits => 2f64.powi(-7),
        };
        1.5 * worst * 16f64.sqrt()
    }
}

pub struct Run {
    label: String,
    rows: Vec<Vec<f32>>,
    pub log: String,
}

impl Run {
    pub fn new(host: &Host, plugin: Option<&Path>, model: &str, options: &[&str]) -> Run {
        let label = format!("{model} {} in {}", options.join(" "), host.name);
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut command = host.command("logits", plugin);
        let output =
            command.arg(host.model(model)).arg(file.path()).args(options).env("GGML_SCHED_DEBUG", "2").output();
        let output = output.unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let notable = || log.lines().filter(|line| !line.starts_with("node #")).collect::<Vec<_>>().join("\n");
        assert!(output.status.success(), "{}\n{label}: {}", notable(), output.status);

        let bytes = std::fs::read(file.path()).unwrap();
        let (mut words, mut rows) = (bytes.as_chunks().0.iter().copied(), Vec::new());
        while let Some(count) = words.next().map(u32::from_ne_bytes) {
            rows.push(words.by_ref().take(count as usize).map(f32::from_ne_bytes).collect());
        }
        Run { label, rows, log }
    }

    pub fn stock(host: &Host, model: &str, options: &[&str]) -> Run {
        Run::new(host, None, model, options)
    }

    /// A run on our CPU device, which must have done some of the work.
    pub fn ours(host: &Host, model: &str, options: &[&str]) -> Run {
        let run = Run::new(host, Some(&plugin()), model, &[options, &["devices=Axletree"]].concat());
        assert!(work_of("Axletree", &run.log)[0] > 0, "{}: the plugin ran nothing", run.label);
        run
    }

    /// The largest error of any row.
    pub fn distance(&self, expected: &Run) -> f64 {
        let lengths = |run: &Run| run.rows.iter().map(Vec::len).collect::<Vec<_>>();
        assert!(!self.rows.is_empty() && lengths(self) == lengths(expected), "{}: other rows", self.label);
        let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
            let squares: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            let error = (squares / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt();
            assert!(error.is_finite(), "{}: a row is zero or not finite", self.label);
            error
        };
        self.rows.iter().zip(&expected.rows).map(error).fold(0.0, f64::max)
    }

    pub fn assert_matches(&self, expected: &Run, rounding: Rounding) -> &Run {
        let (distance, tolerance) = (self.distance(expected), rounding.tolerance());
        println!("{}: off by {distance:.1e} of {tolerance:.1e} ({rounding:?})", self.label);
        assert!(distance <= tolerance, "{}: off by {distance:e}, more than {tolerance:e}", self.label);
        self
    }

    /// The ops that the host's scheduler gave to other backends than ours, in any graph.
    pub fn ops_elsewhere(&self) -> Vec<&str> {
        let (mut ours, mut ops) = (false, Vec::new());
        assert!(self.log.contains("\nnode #"), "{}: the scheduler printed nothing", self.label);
        for line in self.log.lines() {
            if line.starts_with("## SPLIT") {
                ours = line.contains(": Axletree");
            } else if line.starts_with("node #") && !ours {
                ops.extend(line.split(['(', ')']).nth(1).map(str::trim));
            }
        }
        ops.sort_unstable();
        ops.dedup();
        ops
    }

    /// For a host that is [validated](Host::validated).
    pub fn assert_validated(&self) {
        let complaints: Vec<_> = self.log.lines().filter(|line| line.contains("Validation Error")).collect();
        assert!(complaints.is_empty(), "{}: {complaints:#?}", self.label);
        assert!(self.log.contains("Insert instance layer \"VK_LAYER_KHRONOS_validation\""), "{}: no layer", self.label);
    }

    pub fn assert_whole(&self) -> &Run {
        assert_eq!(self.ops_elsewhere(), ["GET_ROWS"], "{}", self.label);
        self
    }
}
