//! `ggml_backend_device_i`: what a device is, and which nodes it takes.

use std::collections::HashSet;
use std::ffi::{CString, c_char, c_int};
use std::ptr::null;
use std::sync::{Mutex, OnceLock};

use axletree_core::{Device, DeviceKind, Error, ErrorKind, Operand, Result, Support};

use super::buffer::{self, Memory};
use super::buffer_type::{self, Role};
use super::cache::Caches;
use super::progress::Streams;
use super::split::Splits;
use super::stock::StockDevice;
use super::{Object, c_string, caught, choice, event, host, lock, log, logged, repacks, stream};
use crate::abi::{DeviceProperties, DeviceTable, Level, Tensor, Word, device_type};
use crate::ops::{self, Expansion};

pub(super) const CPU_NAME: &str = "Axletree";

pub(super) type Exported = Object<State>;

pub(super) struct State {
    pub(super) device: Device,
    pub(super) c_name: CString,
    description: CString,
    physical_id: Option<CString>,
    /// Whether it is the host's CPU backend, rather than a device beside that.
    pub(super) is_host_cpu: bool,
    /// Whether it was the faster in a trial between our CPU and an integrated GPU.
    has_won: bool,
    /// The device whose memory an integrated GPU shares.
    cpu: Option<Device>,
    stock: OnceLock<Option<StockDevice>>,
    buffer_types: OnceLock<BufferTypes>,
    pub(super) splits: Splits,
    pub(super) streams: Streams,
    pub(super) caches: Caches,
    /// The kinds of node whose refusal has been logged.
    reported: Mutex<HashSet<String>>,
}

struct BufferTypes {
    plain: &'static buffer_type::Exported,
    /// The repacking type, in the null-terminated list that the host asks for.
    extra: [Option<&'static buffer_type::Exported>; 2],
    pinned: Option<&'static buffer_type::Exported>,
}

pub(super) fn export(registry: Word, device: Device, has_won: bool, cpu: Option<Device>) -> &'static Exported {
    let table = DeviceTable {
        name: name as Word,
        description: description as Word,
        memory: memory as Word,
        device_type: device_type as Word,
        properties: properties as Word,
        open: stream::open as Word,
        buffer_type: plain_buffer_type as Word,
        pinned_buffer_type: pinned_buffer_type as Word,
        wrap: wrap as Word,
        supports_op: supports_op as Word,
        supports_buffer_type: supports_buffer_type as Word,
        offloads_op: offloads_op as Word,
        new_event: event::new as Word,
        free_event: event::free as Word,
        synchronize_event: event::synchronize as Word,
        registry,
    };
    Box::leak(Object::new(table.words(), State { has_won, cpu, ..State::new(device, OnceLock::new()) }))
}

/// The words are those of the host's CPU device.
pub(super) fn export_as_cpu(words: crate::abi::Words, device: Device, stock: StockDevice) -> &'static Exported {
    Box::leak(Object::new(words, State::new(device, OnceLock::from(Some(stock)))))
}

impl State {
    fn new(device: Device, stock: OnceLock<Option<StockDevice>>) -> State {
        let info = device.info();
        let name = if info.name == "CPU" { CPU_NAME.into() } else { format!("{CPU_NAME}-{}", info.name) };
        State {
            c_name: c_string(&name),
            description: c_string(&info.description),
            physical_id: info.physical_id.as_ref().filter(|id| !id.is_empty()).map(|id| c_string(&id.to_lowercase())),
            is_host_cpu: stock.get().is_some(),
            has_won: false,
            cpu: None,
            stock,
            splits: Splits::default(),
            streams: Streams::default(),
            buffer_types: OnceLock::new(),
            caches: Caches::default(),
            reported: Mutex::default(),
            device,
        }
    }
}

impl Exported {
    pub(super) fn name(&self) -> &str {
        self.c_name.to_str().unwrap_or(CPU_NAME)
    }

    /// Whether it is our CPU backend, in memory that the stock one can address.
    pub(super) fn is_cpu(&self) -> bool {
        self.device.name() == "CPU" && self.device.buffer_type().info().is_host
    }

    pub(super) fn is_asynchronous(&self) -> bool {
        self.device.info().asynchronous && !self.is_cpu()
    }

    /// Whether it computes on the host's mapped file, with no copy.
    fn maps_files(&self) -> bool {
        if self.is_cpu() {
            !repacks()
        } else {
            caught(|| Ok(self.device.mapped_buffer_type().is_some())).unwrap_or(false)
        }
    }

    /// The CPU backend that runs what this one declines. Hosts register theirs last, so it is looked for late.
    pub(super) fn stock(&self) -> Option<StockDevice> {
        *self.stock.get_or_init(|| self.is_cpu().then(|| host().cpu_device().map(StockDevice))?)
    }

    pub(super) fn can_leave_to_stock(&self, node: &Tensor) -> bool {
        self.stock().is_some_and(|stock| stock.supports(node))
    }

    fn buffer_types(&'static self) -> &'static BufferTypes {
        self.buffer_types.get_or_init(|| {
            let own = |role| buffer_type::export(self, self.device.buffer_type(), role);
            BufferTypes {
                plain: own(Role::Plain),
                extra: [repacks().then(|| own(Role::Weights)), None],
                pinned: self.device.pinned_buffer_type().map(|pinned| buffer_type::export(self, pinned, Role::Pinned)),
            }
        })
    }

    /// Our buffer type at this address, if this device computes in it.
    pub(super) fn own_buffer_type(&'static self, address: Word) -> Option<&'static buffer_type::Exported> {
        let BufferTypes { plain, extra: [weights, _], .. } = *self.buffer_types();
        [Some(plain), weights]
            .into_iter()
            .flatten()
            .find(|own| own.as_word() == address)
            .or_else(|| self.splits.at(address))
    }

    /// The role of our buffer type in which the model loader is asking whether this weight may go.
    pub(super) fn role_on_trial(&'static self, tensor: &Tensor) -> Option<Role> {
        Some(self.own_buffer_type(host().buffer_type_on_trial(tensor)?)?.role)
    }

    /// What runs the node: this device, with those that hold the other rows of its matrix.
    pub(super) fn runner(&self, node: &Tensor) -> &Device {
        let split = |source| self.splits.at(host().buffer_of(source)?.buffer_type)?.split.as_ref();
        node.sources().find_map(split).map_or(&self.device, |split| split.device())
    }

    /// Tensors elsewhere will be copied to plain memory before they are used.
    fn role_of(&'static self, tensor: &Tensor) -> Option<Role> {
        let role = self.own_buffer_type(host().buffer_of(tensor)?.buffer_type)?.role;
        Some(Memory::holding(self, tensor).map_or(role, |memory| memory.role_of(tensor)))
    }

    pub(super) fn is_repacked(&'static self, tensor: &Tensor) -> bool {
        self.role_of(tensor).is_some_and(|role| role.weights(tensor).is_some())
    }

    /// Whether the node is a matmul that could run with its matrix repacked.
    pub(super) fn is_repackable(&self, node: &Tensor) -> bool {
        node.source(0).is_some_and(|matrix| {
            matches!(host().op_name(node), "MUL_MAT" | "MUL_MAT_ID")
                && Role::Weights.weights(matrix).is_some()
                && self.support(node, |tensor| std::ptr::eq(tensor, matrix).then_some(Role::Weights)).is_ok()
        })
    }

    /// The device's answer about a node, were its tensors in memory of the given roles.
    fn support(&self, tensor: &Tensor, role_of: impl Fn(&Tensor) -> Option<Role>) -> Result<Support> {
        let place = |tensor: &Tensor| {
            let layout = role_of(tensor).unwrap_or(Role::Plain).layout(tensor, tensor.view_offset)?;
            Ok(Operand { buffer: 0, layout })
        };
        let mut expansion = Expansion::default();
        ops::translate(host().op_name(tensor), tensor, place, &mut expansion)?;
        expansion.nodes.iter().try_fold(Support::Yes, |best, node| match self.runner(tensor).supports(node) {
            Support::No(reason) => Err(Error::new(ErrorKind::Unsupported, reason)),
            Support::Offload => Ok(Support::Offload),
            _ => Ok(best),
        })
    }

    /// The scheduler gives an op in place to any backend that supports it, but never moves the tensor that it changes.
    fn check_destination(&'static self, node: &Tensor) -> Result<()> {
        let root = node.root();
        let in_place = node.is_view() && !ops::is_view(host().op_name(node));
        if in_place && root.buffer.is_null() && self.support(root, |tensor| self.role_of(tensor)).is_err() {
            let reason = format_args!("it changes the result of the host's {} in place", host().op_name(root));
            return Err(Error::new(ErrorKind::Unsupported, reason));
        }
        Ok(())
    }

    /// Whether the model loader is asking if a matrix may go in plain memory, when it could be repacked.
    ///
    /// The loader takes the first buffer type that supports a trial product, in which the matrix has an empty buffer
    /// and the input none. The plain type comes first, so it has to refuse.
    fn should_repack(&'static self, node: &Tensor) -> bool {
        let (Some(matrix), Some(input)) = (node.source(0), node.source(1)) else { return false };
        repacks()
            && self.role_on_trial(matrix) == Some(Role::Plain)
            && !matrix.is_view()
            && host().op_name(input) == "NONE"
            && input.buffer.is_null()
            && !self.maps_files()
            && self.is_repackable(node)
    }

    /// Says once for each op and choice of types that the host has to run it elsewhere.
    pub(super) fn report_refusal(&self, node: &Tensor, reason: &Error) {
        let types: Vec<&str> = node.sources().map(|source| host().type_name(source)).collect();
        let kind = format!("{}({}) -> {}", host().op_name(node), types.join(", "), host().type_name(node));
        if lock(&self.reported).insert(kind.clone()) {
            log(Level::Warning, format_args!("{} leaves {kind} to the host: {reason}", self.name()));
        }
    }
}

extern "C" fn name(device: &Exported) -> *const c_char {
    device.c_name.as_ptr()
}

extern "C" fn description(device: &Exported) -> *const c_char {
    device.description.as_ptr()
}

/// The free and total bytes. llama.cpp gives a device only as many layers as fit in the former.
fn free_and_total(State { device, cpu, .. }: &State) -> (usize, usize) {
    /// For a device that knows neither. Older hosts divide by the free bytes, and fail to load a model if they are 0.
    const UNLIMITED: u64 = 1 << 40;
    let total = device.info().total_memory;
    let free = logged(|| device.free_memory()).map_or(0, |free| free.or(total).unwrap_or(UNLIMITED));
    // An integrated GPU's driver may not know what the host's programs have taken.
    let shared = cpu.as_ref().and_then(|cpu| Some(device.memory_beside(cpu)? + cpu.free_memory().ok()??));
    (shared.map_or(free, |shared| shared.min(free)) as usize, total.unwrap_or(free) as usize)
}

unsafe extern "C" fn memory(device: &Exported, free: *mut usize, total: *mut usize) {
    // SAFETY: the host passes two places for the results.
    unsafe { (*free, *total) = free_and_total(device) };
}

/// The host ignores a second CPU. An integrated GPU gets the whole graph, yet takes no layers from a real card.
extern "C" fn device_type(device: &Exported) -> c_int {
    let is_gpu = device.device.info().kind == DeviceKind::Gpu || device.has_won && !choice::host_has_its_own();
    if is_gpu { device_type::GPU } else { device_type::INTEGRATED_GPU }
}

unsafe extern "C" fn properties(device: &Exported, result: *mut DeviceProperties) {
    let (memory_free, memory_total) = free_and_total(device);
    let properties = DeviceProperties {
        name: name(device),
        description: description(device),
        memory_free,
        memory_total,
        device_type: device_type(device),
        device_id: device.physical_id.as_ref().map_or(null(), |id| id.as_ptr()),
        asynchronous: device.is_asynchronous(),
        host_buffer: device.device.pinned_buffer_type().is_some(),
        buffer_from_host_pointer: device.maps_files(),
        events: true,
        mmap: true,
    };
    // SAFETY: the host passes a place for the result.
    unsafe { result.write(properties) };
}

extern "C" fn plain_buffer_type(device: &'static Exported) -> &'static buffer_type::Exported {
    device.buffer_types().plain
}

extern "C" fn pinned_buffer_type(device: &'static Exported) -> Option<&'static buffer_type::Exported> {
    device.buffer_types().pinned
}

/// Makes a buffer of the host's mapped file.
unsafe extern "C" fn wrap(device: &'static Exported, start: *mut u8, size: usize, _largest_tensor: usize) -> Word {
    // SAFETY: the host keeps the memory for as long as the buffer.
    logged(|| unsafe { buffer::wrap(device.buffer_types().plain, start, size) }).unwrap_or(null())
}

pub(super) extern "C" fn extra_buffer_types(device: &'static Exported) -> Word {
    device.buffer_types().extra.as_ptr().cast()
}

extern "C" fn supports_op(device: &'static Exported, node: &Tensor) -> bool {
    caught(|| {
        // The model loader asks about this op's weights among operands of made-up shapes that do not fit them.
        if host().op_name(node) == "RWKV_WKV6"
            && node.source(3).and_then(|weight| device.role_on_trial(weight)).is_some()
        {
            return Ok(device.is_cpu());
        }
        // It tries a split first for every tensor of a layer.
        if let Some(weight) = node.sources().find(|source| device.role_on_trial(source) == Some(Role::Split)) {
            return Ok(node.source(0).is_some_and(|matrix| std::ptr::eq(matrix, weight)) && device.is_repackable(node));
        }
        let support =
            device.support(node, |tensor| device.role_of(tensor)).and_then(|_| device.check_destination(node));
        if let Err(reason) = support {
            device.report_refusal(node, &reason);
            // The host would abort if it may not write to our KV cache, and copy it whole if it only reads it. So such
            // a node is taken, and left to the stock backend where it lies.
            let is_stored_here = |tensor: &Tensor| {
                host().buffer_of(tensor).is_some_and(|buffer| !buffer.is_trial() && !buffer.is_arena())
                    && device.role_of(tensor).is_some()
            };
            return Ok(node.sources().chain([node]).any(is_stored_here) && device.can_leave_to_stock(node));
        }
        Ok(!device.should_repack(node))
    })
    .unwrap_or(false)
}

/// Taking the host's memory too would capture the layers that the user left on the stock CPU backend.
extern "C" fn supports_buffer_type(device: &'static Exported, buffer_type: Word) -> bool {
    device.own_buffer_type(buffer_type).is_some()
}

extern "C" fn offloads_op(device: &Exported, node: &Tensor) -> bool {
    caught(|| device.support(node, |_| None)).is_ok_and(|support| support == Support::Offload)
}
