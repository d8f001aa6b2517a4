//! Places a graph on devices and runs it.
//!
//! `assign` gives each node a device, `steps` cuts the graph into runs and copies, and `arena` gives their tensors
//! offsets, all at the variables' upper bounds. `instance` makes that concrete for one choice of sizes.

mod arena;
mod assign;
mod chosen;
mod instance;
mod plan;
mod profile;
mod session;
mod steps;

pub use assign::Fallback;
pub use plan::{MemoryUse, Plan, PlanOptions, Route};
pub use profile::Event;
pub use session::Session;
