//! Checks that a device keeps Axletree's backend contract.
//!
//! A [`Suite`] runs every op, type and awkward shape on a device and compares the results with the plain
//! [`reference()`] interpreter's, then tries every buffer and stream method. [`self_test`] is a short subset.
//! A [`Simulator`] stands in for a GPU in tests of what drives devices.
//!
//! ```
//! let device = axletree_conformance::reference();
//! let report = axletree_conformance::Suite::new().filter("rms_norm").run(&device);
//! assert!(report.is_ok() && report.passed() > 0, "{report}");
//! ```
//!
//! # Tolerances
//!
//! Each result has a *noise*, worked out from its own inputs: every rounding that a backend may make counts at its
//! worst, independent roundings add in quadrature, and a node's noise carries into the nodes that read it. A value
//! may be off by 6 times its noise, and a tensor by 1.5 times in root mean square. The roundings are:
//!
//! | Where | Allowed |
//! |---|---|
//! | Copies, lookups, conversions between float types, padding, sorting, clamping | none |
//! | F32 arithmetic | 2⁻²² of the result, growing with the square root of a sum's length |
//! | `exp`, `tanh`, `sin` and `cos` | 2⁻²⁰; for a rotation, also 2⁻²³ of the position |
//! | Products and attention over F16 or BF16 | the other operand rounded to that type |
//! | Products and attention over a quantized type | the other operand rounded to 8 bits in blocks of 32, or of 256 if the type's own blocks are that long |
//! | Any other op | what moving each input by 2⁻²⁰ of itself does to the result |
//! | Storing as a quantized type | an occasional neighbouring code |
//!
//! Bytes outside the results must not change. They hold NaNs, so that stray reads show too.

mod cases;
mod declines;
mod fuzz;
mod judge;
mod noise;
mod reference;
mod report;
mod self_test;
mod simulator;
mod suite;
mod trial;

pub use fuzz::fuzz;
pub use reference::{reference, reference_backend};
pub use report::{CaseResult, Outcome, Report};
pub use self_test::{self_test, self_test_cases};
pub use simulator::{Activity, Fault, Simulator, SimulatorOptions};
pub use suite::Suite;
