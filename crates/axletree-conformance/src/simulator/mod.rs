//! A device that behaves as awkwardly as the contract allows a GPU to.

mod memory;
mod options;
mod stream;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axletree_core::{Device, DeviceInfo, Error, ErrorKind, Node, Result, Support, backend};
pub use options::SimulatorOptions;

/// A simulated device, for testing what drives devices.
///
/// The host cannot address its memory, its weights are repacked and padded, and it does no work until a fence is
/// waited for. It computes with the reference interpreter. Clones control the same device.
///
/// ```
/// use axletree_conformance::{Fault, Simulator, SimulatorOptions};
///
/// let gpu = Simulator::new("GPU0", SimulatorOptions::default().capacity(1 << 20));
/// gpu.fail(Fault::Allocation, 0);
/// assert!(gpu.device().buffer_type().allocate(256).is_err());
/// let buffer = gpu.device().buffer_type().allocate(256)?;
/// assert_eq!(gpu.used_bytes(), 256);
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Simulator {
    hardware: Arc<Hardware>,
    device: Device,
}

/// Something that a [`Simulator`] counts, and can be told to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Allocating a buffer or scratch in its own memory.
    Allocation,
    /// Allocating pinned host memory.
    Pinning,
    /// Opening a stream.
    Open,
    /// Compiling a program.
    Compile,
    /// Starting a run or a copy: the call fails.
    Submit,
    /// A read, a write or a copy: it moves nothing, and the call or the fence fails.
    Copy,
    /// A run: it stops halfway, and the fence fails.
    Run,
}

impl Fault {
    /// Every kind.
    pub const ALL: &[Fault] =
        &[Fault::Allocation, Fault::Pinning, Fault::Open, Fault::Compile, Fault::Submit, Fault::Copy, Fault::Run];
}

/// One entry of a [`Simulator`]'s log, for the scheduler's own tests. Streams are numbered as they are opened.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A run was queued.
    Run { stream: usize, nodes: usize },
    /// A copy was queued. It is `pageable` if one end is host memory that is not pinned.
    Copy { stream: usize, bytes: usize, pageable: bool },
    /// A stream was told to wait for another's fence.
    Wait { stream: usize },
    /// The work behind one fence was done, because something waited for it.
    Finished { stream: usize },
}

impl Simulator {
    /// A new device with this name.
    pub fn new(name: &str, options: SimulatorOptions) -> Simulator {
        let hardware = Arc::new(Hardware { name: name.into(), options, state: Mutex::default() });
        let device = Device::new("Simulated", Arc::new(Simulated(hardware.clone()))).expect("it has a buffer type");
        Simulator { hardware, device }
    }

    /// A backend of this name whose devices are these, for a [`Registry`](axletree_core::Registry).
    pub fn backend(name: &str, devices: &[Simulator]) -> impl backend::Backend + use<> {
        Family(name.into(), devices.iter().map(|device| device.hardware.clone()).collect())
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The bytes of its own memory that are allocated now.
    pub fn used_bytes(&self) -> u64 {
        self.hardware.state().used
    }

    /// The most that [`Simulator::used_bytes`] has been.
    pub fn peak_bytes(&self) -> u64 {
        self.hardware.state().peak
    }

    /// How many operations of this kind it has been asked for.
    pub fn count(&self, kind: Fault) -> u64 {
        self.hardware.state().counts[kind as usize]
    }

    /// Makes one operation of this kind fail: the next if `nth` is 0, and so on. It replaces any earlier order.
    pub fn fail(&self, kind: Fault, nth: u64) {
        let mut state = self.hardware.state();
        state.doomed = Some((kind, state.counts[kind as usize].saturating_add(nth)));
    }

    /// Withdraws the order of [`Simulator::fail`], and says whether it was still waiting.
    pub fn heal(&self) -> bool {
        self.hardware.state().doomed.take().is_some()
    }

    /// What its streams did since the last call. Nothing is logged before the first.
    #[doc(hidden)]
    pub fn take_log(&self) -> Vec<Activity> {
        self.hardware.state().log.replace(Vec::new()).unwrap_or_default()
    }
}

#[derive(Debug)]
struct Hardware {
    name: String,
    options: SimulatorOptions,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    used: u64,
    peak: u64,
    counts: [u64; Fault::ALL.len()],
    doomed: Option<(Fault, u64)>,
    log: Option<Vec<Activity>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hardware {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Counts an operation, and returns its number unless it is the one to fail.
    fn attempt(&self, kind: Fault) -> Result<u64> {
        let mut state = self.state();
        let number = state.counts[kind as usize];
        state.counts[kind as usize] += 1;
        if state.doomed.take_if(|doomed| *doomed == (kind, number)).is_none() {
            return Ok(number);
        }
        let is_memory = matches!(kind, Fault::Allocation | Fault::Pinning);
        let error_kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Backend };
        Err(Error::new(error_kind, format_args!("simulated failure of {kind:?} {number}")))
    }

    fn log(&self, activity: Activity) {
        if let Some(log) = &mut self.state().log {
            log.push(activity);
        }
    }
}

struct Family(String, Vec<Arc<Hardware>>);

impl backend::Backend for Family {
    fn name(&self) -> &str {
        &self.0
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        self.1.iter().map(|hardware| Ok(Arc::new(Simulated(hardware.clone())) as _)).collect()
    }
}

struct Simulated(Arc<Hardware>);

// SAFETY: it computes through checked slices of its own memory.
unsafe impl backend::Device for Simulated {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new(&self.0.name, self.0.options.kind);
        info.description = "simulated device".into();
        info.physical_id = self.0.options.physical_id.clone();
        info.total_memory = Some(self.0.options.capacity);
        info.asynchronous = true;
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(memory::DeviceMemory(self.0.clone()))]
    }

    fn supports(&self, node: &Node) -> Support {
        match crate::reference::supports(node) {
            Support::Yes => (self.0.options.supports)(node),
            refusal => refusal,
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(stream::Queue::new(self.0.clone(), self.0.attempt(Fault::Open)? as usize)))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(Some(self.0.options.capacity - self.0.state().used))
    }

    fn pinned_buffer_type(&self) -> Option<Arc<dyn backend::BufferType>> {
        self.0.options.pinned.then(|| Arc::new(memory::PinnedMemory(self.0.clone())) as _)
    }

    fn scratch_size(&self, _: &Node) -> usize {
        self.0.options.scratch
    }
}
