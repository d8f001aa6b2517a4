//! Axletree's core: what a computation is, what a device must do, and how one is placed on the other.
//!
//! A [`Graph`] describes the mathematics. A [`Plan`] places it on [`Device`]s without allocating anything, and a
//! [`Session`] runs it. Below that, a [`Stream`] runs a [`Program`] over [`Buffer`]s. Backends implement the traits
//! in [`backend`].

pub mod backend;
mod buffer;
mod device;
mod element;
mod error;
mod fusion;
mod graph;
mod host;
mod info;
mod layout;
mod node;
mod op;
mod options;
mod order;
mod planner;
mod program;
mod registry;
mod schedule;
mod split;
mod stream;
mod tensor;
mod trace;
mod trial;

pub use axletree_quant::DType;
pub use buffer::{Buffer, BufferType};
pub use device::Device;
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use graph::{Dim, Graph, Value};
pub use host::HostMemory;
pub use info::{BufferTypeInfo, DeviceInfo, DeviceKind, Support};
pub use layout::{Layout, Shape};
pub use node::{Node, Operand};
pub use op::{Binary, Glu, Op, Rope, Sections, Unary, Window};
#[doc(hidden)]
pub use op::{Internal, description};
#[doc(hidden)]
pub use options::PoolSettings;
pub use options::{Cancel, RunOptions};
pub use program::Program;
pub use registry::{Registry, Skipped};
pub use schedule::{Event, Fallback, MemoryUse, Plan, PlanOptions, Route, Session};
pub use split::Split;
pub use stream::{Executable, Fence, Stream, Transfer};
pub use tensor::Tensor;
pub use trace::{Summary, write_trace};
#[doc(hidden)]
pub use trial::Trial;
