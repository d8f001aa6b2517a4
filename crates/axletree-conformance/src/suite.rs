//! Chooses cases and runs them on a device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use axletree_core::{BufferType, Device, Error, ErrorKind, Layout, Node, Result, RunOptions, Stream, Tensor};

use crate::cases::{self, Case};
use crate::{CaseResult, Outcome, Report};

/// The conformance suite. Its data is seeded, so a case is the same every time and on every device.
#[derive(Clone, Debug, Default)]
pub struct Suite {
    filter: String,
    options: RunOptions,
}

impl Suite {
    /// Every case.
    pub fn new() -> Suite {
        Suite::default()
    }

    /// Keeps the cases whose name holds every word of `words`, in any case: `matmul q4_k`, say.
    #[must_use]
    pub fn filter(self, words: &str) -> Suite {
        Suite { filter: words.to_lowercase(), ..self }
    }

    /// Sets the options of each run, such as its threads. Cancelling ends the suite with the cases so far.
    #[must_use]
    pub fn options(self, options: RunOptions) -> Suite {
        Suite { options, ..self }
    }

    /// The names of the cases that would run.
    pub fn names(&self) -> Vec<String> {
        self.cases().map(|case| case.name).collect()
    }

    /// Runs the cases. If the device cannot open a stream, that case fails and is the last.
    pub fn run(&self, device: &Device) -> Report {
        self.run_with(device, |_| {})
    }

    /// Runs the cases, and tells `progress` of each as it ends.
    pub fn run_with(&self, device: &Device, progress: impl FnMut(&CaseResult)) -> Report {
        run_cases(self.cases(), device, &self.options, progress)
    }

    fn cases(&self) -> impl Iterator<Item = Case> {
        cases::all().into_iter().filter(|case| {
            let name = case.name.to_lowercase();
            self.filter.split_whitespace().all(|word| name.contains(word))
        })
    }
}

pub(crate) fn run_cases(
    cases: impl Iterator<Item = Case>,
    device: &Device,
    options: &RunOptions,
    mut progress: impl FnMut(&CaseResult),
) -> Report {
    let mut report = Report { device: device.name().into(), cases: Vec::new() };
    // Cases share a stream, as a model's graphs do, until one fails and may have left it in any state.
    let mut shared = None;
    for Case { name, check } in cases {
        let mut has_opened = false;
        let verdict = catch_unwind(AssertUnwindSafe(|| {
            let stream = shared.take().map_or_else(|| device.stream(), Ok)?;
            has_opened = true;
            let bench = Bench { device: device.clone(), stream, options: options.clone() };
            let verdict = check(&bench);
            shared = (!matches!(verdict, Err(Stop::Failed(_)))).then_some(bench.stream);
            verdict
        }));
        if options.is_cancelled() {
            break;
        }
        let outcome = match verdict {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Unsupported(reason))) => Outcome::Unsupported(reason),
            Ok(Err(Stop::Failed(reason))) => Outcome::Failed(reason),
            Err(_) => Outcome::Failed("it panicked".into()),
        };
        let result = CaseResult { name, outcome };
        progress(&result);
        report.cases.push(result);
        // Opening may run a self-test, which would fail again for each of thousands of cases.
        if !has_opened {
            break;
        }
    }
    report
}

/// Why a case did not pass.
pub(crate) enum Stop {
    Unsupported(String),
    Failed(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Stop {
        Stop::Failed(error.to_string())
    }
}

pub(crate) type Verdict = Result<(), Stop>;

macro_rules! check {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::suite::Stop::Failed(format!($($message)*)));
        }
    };
}
pub(crate) use check;

/// What a case runs on.
pub(crate) struct Bench {
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    pub(crate) options: RunOptions,
}

impl Bench {
    /// Stops the case unless the device claims every node. From then on, declining is a failure.
    pub(crate) fn require(&self, nodes: &[Node]) -> Verdict {
        for node in nodes {
            if let Some(reason) = self.device.supports(node).refusal() {
                check!(!reason.trim().is_empty(), "{node} was declined without a reason");
                return Err(Stop::Unsupported(reason.into()));
            }
        }
        Ok(())
    }

    /// A tensor at its layout's offset in a new buffer.
    pub(crate) fn tensor(&self, memory: &BufferType, layout: Layout) -> Result<Tensor, Stop> {
        let (size, limit) = (layout.offset() + memory.padded_size(&layout), memory.info().max_size);
        if size > limit {
            return Err(Stop::Unsupported(format!("it needs a buffer of {size} bytes, and the largest is {limit}")));
        }
        optional(memory.allocate(size)?.tensor(layout))
    }
}

/// For a call that the contract lets a backend decline.
pub(crate) fn optional<T>(result: Result<T>) -> Result<T, Stop> {
    result.map_err(|error| match error.kind() {
        ErrorKind::Unsupported => Stop::Unsupported(error.to_string()),
        _ => error.into(),
    })
}
