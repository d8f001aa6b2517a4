//! One of ggml's devices.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::MaybeUninit;
use std::sync::Arc;

use axletree_core::{BufferType, BufferTypeInfo, DeviceInfo, DeviceKind, ErrorKind, Layout, Node, Op, Operand};
use axletree_core::{Result, Support, backend};

use super::allocation::Allocation;
use super::api::{Api, Handle, Raw};
use super::expand::Expansion;
use super::fatal::{Gate, Subject};
use super::lower::{Context, TENSORS_PER_NODE};
use super::memory::Memory;
use super::stream::StockStream;
use super::{declined, qualified};
use crate::abi::{DeviceProperties, PARAMETER_WORDS, device_type, text};

/// A batch that any accelerator finds worth its while.
const LARGE_BATCH: usize = 512;

/// What is known of a device, and the way to call it.
pub(super) struct Hardware {
    pub(super) api: Arc<Api>,
    pub(super) gate: &'static Gate,
    pub(super) handle: Handle,
    pub(super) buffer_type: Handle,
    pub(super) memory: BufferTypeInfo,
    info: DeviceInfo,
}

impl Hardware {
    /// # Safety
    /// `handle` is one of this ggml's devices.
    unsafe fn new(api: &Arc<Api>, handle: Handle, gate: &'static Gate) -> Result<Hardware> {
        let _turn = gate.enter();
        // SAFETY: the caller vouches for the device, and the buffer type is its own.
        unsafe {
            let info = describe(api, handle);
            let buffer_type = (api.backend_dev_buffer_type)(handle)
                .or(ErrorKind::Backend, format_args!("{} offers no memory", info.name))?;
            // The RPC protocol gives lengths and strides 32 bits, and an allocation is rounded up to whole words.
            let limit = if gate.is_remote() { u32::MAX as usize } else { isize::MAX as usize };
            let memory = BufferTypeInfo::new(&info.name)
                .alignment((api.backend_buft_get_alignment)(buffer_type))
                .max_size((api.backend_buft_get_max_size)(buffer_type).min(limit) & !3)
                .host(buffer_type == (api.backend_cpu_buffer_type)());
            Ok(Hardware { api: api.clone(), gate, handle, buffer_type, memory, info })
        }
    }

    /// Its free and total bytes. A server answers only when its earlier work is done.
    pub(super) fn ask_memory(&self) -> (usize, usize) {
        let (_turn, mut free, mut total) = (self.gate.enter(), 0, 0);
        // SAFETY: the device is this ggml's.
        unsafe { (self.api.backend_dev_memory)(self.handle, &mut free, &mut total) };
        (free, total)
    }

    /// The bytes that the backend wants for a tensor, which may be more than its values take.
    pub(super) fn room_for(&self, layout: &Layout) -> usize {
        if layout.is_empty() || !self.api.has_type(layout.dtype()) {
            return layout.size();
        }
        let context = Context::new(&self.api, 1, 0);
        self.room_of(context.tensor(layout))
    }

    /// Likewise for a node's result, behind which some backends keep their scratch.
    pub(super) fn room_for_result(&self, node: &Node) -> Result<usize> {
        self.with_op(node, |op| {
            // The RPC backend caches answers by the result alone, so an unused parameter stands for the inputs.
            let mut inputs = DefaultHasher::new();
            node.inputs().iter().for_each(|input| (input.layout.dtype(), input.layout.shape()).hash(&mut inputs));
            // SAFETY: the op is ours alone, and is never computed.
            unsafe { (*op.0).parameters[PARAMETER_WORDS - 1] = inputs.finish() as u32 };
            self.room_of(op)
        })
    }

    fn room_of(&self, tensor: Raw) -> usize {
        let _turn = self.gate.enter();
        // SAFETY: the tensor is alive, and needs no memory for this.
        unsafe { (self.api.backend_buft_get_alloc_size)(self.buffer_type, tensor) }
    }

    fn with_op<T>(&self, node: &Node, call: impl FnOnce(Raw) -> T) -> Result<T> {
        let context = Context::new(&self.api, TENSORS_PER_NODE, 0);
        Ok(call(context.lower(node, |operand| Ok(context.tensor(&operand.layout)))?))
    }

    fn ask(&self, question: unsafe extern "C" fn(Handle, Raw) -> bool, node: &Node) -> Result<bool> {
        self.with_op(node, |op| {
            let _turn = self.gate.enter();
            // SAFETY: the op is alive, and needs no memory for this.
            unsafe { question(self.handle, op) }
        })
    }

    fn support(&self, node: &Node) -> Result<Support> {
        let mut support = Support::Yes;
        // An accelerator's `supports_op` also says whether a product is large enough to be worth its while.
        let is_choosy = self.info.kind == DeviceKind::Accelerator && self.memory.is_host && *node.op() == Op::MatMul;
        for step in Expansion::of(self, node)?.steps {
            if self.ask(self.api.backend_dev_supports_op, &step)? {
                if step.op() == node.op() && (is_choosy || self.ask(self.api.backend_dev_offload_op, &step)?) {
                    support = Support::Offload;
                }
            } else if !(is_choosy
                && *step.op() == Op::MatMul
                && self.ask(self.api.backend_dev_supports_op, &with_large_batch(&step)?)?)
            {
                return Err(declined(format_args!("ggml's backend does not support {step}")));
            }
        }
        Ok(support)
    }
}

/// # Safety
/// `device` is one of this ggml's devices.
unsafe fn describe(api: &Api, device: Handle) -> DeviceInfo {
    // The second leaves room for the struct to grow.
    let mut properties = MaybeUninit::<[DeviceProperties; 2]>::zeroed();
    // SAFETY: the caller vouches for the device, every field may be zero, and the strings are the device's.
    unsafe {
        (api.backend_dev_get_props)(device, properties.as_mut_ptr().cast());
        let [properties, _] = properties.assume_init();
        let kind = match properties.device_type {
            device_type::CPU => DeviceKind::Cpu,
            device_type::GPU => DeviceKind::Gpu,
            device_type::INTEGRATED_GPU => DeviceKind::IntegratedGpu,
            _ => DeviceKind::Accelerator,
        };
        let mut info = DeviceInfo::new(qualified(text(properties.name)), kind);
        info.description = text(properties.description).trim().into();
        info.physical_id = (!properties.device_id.is_null()).then(|| text(properties.device_id).into());
        if info.name.starts_with("ggml:MTL") || info.name == "ggml:Metal" {
            // ggml uses only the system's default GPU, and gives it no id.
            info.physical_id.get_or_insert_with(|| "metal:0".into());
        }
        info.total_memory = Some(properties.memory_total as u64).filter(|&total| total > 0);
        info.features = vec![("ggml".into(), api.host.version().into())];
        info
    }
}

fn with_large_batch(product: &Node) -> Result<Node> {
    let widen = |operand: &Operand| -> Result<Operand> {
        let [len, _, a, b] = operand.layout.shape();
        Ok(Operand { layout: Layout::new(operand.layout.dtype(), &[len, LARGE_BATCH, a, b])?, ..*operand })
    };
    Node::new(Op::MatMul, vec![product.inputs()[0], widen(&product.inputs()[1])?], widen(product.output())?)
}

#[derive(Clone)]
pub(super) struct StockDevice {
    hardware: Arc<Hardware>,
    /// ggml hangs up on a server that holds none of our buffers, and may crash if it then cannot connect again.
    _connection: Option<Arc<Allocation>>,
}

impl StockDevice {
    /// # Safety
    /// `handle` is one of this ggml's devices.
    pub(super) unsafe fn local(api: &Arc<Api>, handle: Handle) -> Result<StockDevice> {
        // SAFETY: the caller vouches for the device.
        let hardware = unsafe {
            let name = qualified(text((api.backend_dev_name)(handle)));
            Hardware::new(api, handle, Gate::of(Subject::Device(name)))?
        };
        Ok(StockDevice { hardware: Arc::new(hardware), _connection: None })
    }

    /// # Safety
    /// `handle` is one of this ggml's devices.
    pub(super) unsafe fn remote(api: &Arc<Api>, handle: Handle, gate: &'static Gate) -> Result<StockDevice> {
        // SAFETY: the caller vouches for the device.
        let hardware = Arc::new(unsafe { Hardware::new(api, handle, gate)? });
        Ok(StockDevice { _connection: Some(Arc::new(Allocation::new(&hardware, 1)?)), hardware })
    }
}

// SAFETY: a node is supported only in forms that keep ggml within its tensors, and indices are checked at each run.
unsafe impl backend::Device for StockDevice {
    fn info(&self) -> DeviceInfo {
        self.hardware.info.clone()
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(Memory(self.hardware.clone()))]
    }

    fn supports(&self, node: &Node) -> Support {
        self.hardware.support(node).unwrap_or_else(|reason| Support::No(reason.to_string()))
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(StockStream::new(&self.hardware)?))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        let (free, total) = self.hardware.ask_memory();
        Ok((total > 0).then_some(free.min(total) as u64))
    }

    fn can_use(&self, foreign: &BufferType) -> bool {
        self.hardware.memory.is_host && foreign.info().is_host
    }

    fn scratch_size(&self, node: &Node) -> usize {
        Expansion::of(&self.hardware, node).map_or(0, |expansion| expansion.scratch_size)
    }
}
