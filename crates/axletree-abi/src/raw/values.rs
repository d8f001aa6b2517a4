//! What the host hands to a plugin.

use std::ffi::{c_char, c_void};

/// Room for a cause and its remedy, in UTF-8 that ends with a zero. It starts empty.
#[repr(C)]
pub struct AxletreeMessage {
    pub text: [c_char; 1024],
}

/// Where a tensor's values lie in a buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AxletreeLayout {
    /// An AXLETREE_TYPE.
    pub dtype: u32,
    /// A contiguous matrix that its buffer may repack. It is only read, whole, as the first input of a product or a
    /// row lookup.
    pub weights: bool,
    /// Innermost first: a matrix is {columns, rows, 1, 1}. Any may be 0.
    pub shape: [usize; 4],
    /// Bytes from one index to the next. The first is from block to block.
    pub strides: [usize; 4],
    /// Bytes from the start of the buffer to the first value.
    pub offset: usize,
}

/// A layout in a buffer. In a question about a node, all but the layout is zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AxletreeTensor {
    pub layout: AxletreeLayout,
    /// What this backend's allocate or wrap gave, or null if the memory is another owner's.
    pub buffer: *mut c_void,
    /// The start of the buffer, or null if the CPU cannot address it.
    pub host: *mut u8,
    /// The bytes in the buffer.
    pub buffer_size: usize,
    /// Whether the bytes at host must not be changed.
    pub read_only: bool,
}

/// An op whose operands' types and shapes have been checked against it.
#[repr(C)]
pub struct AxletreeNode {
    pub size: usize,
    /// An AXLETREE_OP.
    pub op: u32,
    /// Only later nodes of the program read the result, so a backend that fuses it into them need not store it.
    pub temporary: bool,
    /// The op's parameters. The rest are 0.
    pub reals: [f32; 8],
    pub integers: [u32; 8],
    /// In the op's order. Optional inputs are left off the end.
    pub inputs: *const AxletreeTensor,
    pub input_count: usize,
    /// It overlaps an input only if the op works value by value or row by row, and then their layouts coincide.
    pub output: AxletreeTensor,
    /// Since 1.1: the parameters after the first eight of each kind.
    pub more_reals: [f32; 24],
    pub more_integers: [u32; 24],
}

/// Nodes to run in order. A later node may reuse any memory.
#[repr(C)]
pub struct AxletreeProgram {
    pub size: usize,
    pub nodes: *const *const AxletreeNode,
    pub node_count: usize,
}

/// The settings of one run. Any thread may call its functions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AxletreeRun {
    pub size: usize,
    /// The CPU threads to use, the caller's among them, or 0 for the backend's default.
    pub threads: usize,
    /// Ask between nodes, and stop with AXLETREE_CANCELLED if it is true.
    pub is_cancelled: Option<unsafe extern "C" fn(run: *const AxletreeRun) -> bool>,
    /// The host's clock, in nanoseconds.
    pub now: Option<unsafe extern "C" fn() -> u64>,
    /// Null unless a profile is wanted. Notes when count nodes from the index first ran. A backend that notes nothing
    /// is timed as a whole.
    pub record: Option<unsafe extern "C" fn(run: *const AxletreeRun, first: usize, count: usize, start: u64, end: u64)>,
}
