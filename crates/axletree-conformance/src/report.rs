//! What the suite found.

use std::fmt;

/// How one case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The device did what the contract says.
    Passed,
    /// The device declined, as it may, for this reason.
    Unsupported(String),
    /// The device broke the contract, in this way.
    Failed(String),
}

/// One case and how it ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaseResult {
    /// Such as `matmul/Q4_0/Weights/96x37x5`. The part before the first `/` names its group.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
}

impl fmt::Display for CaseResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.outcome {
            Outcome::Passed => write!(f, "passed {}", self.name),
            Outcome::Unsupported(reason) => write!(f, "unsupported {}: {reason}", self.name),
            Outcome::Failed(reason) => write!(f, "FAILED {}: {reason}", self.name),
        }
    }
}

/// The results of a [`Suite`](crate::Suite). It displays as a line for each failure and then the totals.
#[derive(Clone, Debug)]
pub struct Report {
    pub(crate) device: String,
    pub(crate) cases: Vec<CaseResult>,
}

impl Report {
    /// Every case that ran, in order.
    pub fn cases(&self) -> &[CaseResult] {
        &self.cases
    }

    /// The cases that failed.
    pub fn failures(&self) -> impl Iterator<Item = &CaseResult> {
        self.cases.iter().filter(|case| matches!(case.outcome, Outcome::Failed(_)))
    }

    /// How many cases passed.
    pub fn passed(&self) -> usize {
        self.cases.iter().filter(|case| case.outcome == Outcome::Passed).count()
    }

    /// How many cases the device declined.
    pub fn unsupported(&self) -> usize {
        self.cases.len() - self.passed() - self.failed()
    }

    /// How many cases failed.
    pub fn failed(&self) -> usize {
        self.failures().count()
    }

    /// Whether no case failed.
    pub fn is_ok(&self) -> bool {
        self.failed() == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures().try_for_each(|case| writeln!(f, "{case}"))?;
        write!(
            f,
            "{}: {} passed, {} unsupported, {} failed",
            self.device,
            self.passed(),
            self.unsupported(),
            self.failed()
        )
    }
}
