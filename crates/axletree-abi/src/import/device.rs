//! A plugin's device.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use axletree_core::{DeviceInfo, DeviceKind, Node, Program, Result, Support, backend};

use super::buffer::BufferType;
use super::stream::Stream;
use super::{Module, Object, features, invalid, lacks, required};
use crate::message::{attempt, call, string};
use crate::node::{self, EncodedNode};
use crate::raw::{AXLETREE_SUPPORT_OFFLOAD, AXLETREE_SUPPORT_YES, AxletreeDevice, AxletreeMessage, AxletreeTensor};
use crate::{KINDS, sized};

#[derive(Clone)]
pub(super) struct Device {
    module: Arc<Module>,
    table: AxletreeDevice,
    info: DeviceInfo,
    buffer_types: Vec<Arc<BufferType>>,
    pinned: Option<Arc<BufferType>>,
}

// SAFETY: the contract lets any thread call a device, whose table never changes.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    /// The module gave this table.
    pub(super) unsafe fn new(module: &Arc<Module>, table: *const AxletreeDevice) -> Result<Device> {
        // SAFETY: the table, and the strings and null-terminated lists that it points to, live as long as the module.
        unsafe {
            let table = sized::read(table);
            let kind = KINDS.iter().find(|known| known.0 == table.kind).map_or(DeviceKind::Software, |known| known.1);
            let mut info = DeviceInfo::new(required(string(table.name), "AxletreeDevice.name")?, kind);
            info.description = string(table.description).unwrap_or_default();
            info.physical_id = string(table.physical_id);
            info.total_memory = Some(table.total_memory).filter(|&bytes| bytes > 0);
            info.asynchronous = table.asynchronous;
            info.features = features(table.features);
            required(table.supports, "AxletreeDevice.supports")?;
            if table.buffer_types.is_null() {
                return Err(lacks("AxletreeDevice.buffer_types"));
            }
            let buffer_type = |table| BufferType::new(module, table).map(Arc::new);
            let listed = (0..).map(|index| *table.buffer_types.add(index)).take_while(|table| !table.is_null());
            let buffer_types = listed.map(buffer_type).collect::<Result<_>>()?;
            let pinned =
                Some(table.pinned_buffer_type).filter(|table| !table.is_null()).map(buffer_type).transpose()?;
            Ok(Device { module: module.clone(), table, info, buffer_types, pinned })
        }
    }

    /// What the header promises of a program: supported nodes, in memory that the device can use.
    pub(super) fn check_can_run(&self, program: &Program) -> Result<()> {
        for node in program.nodes() {
            if let Some(reason) = backend::Device::supports(self, node).refusal() {
                return Err(invalid(format_args!("it cannot run {node}: {reason}")));
            }
            for operand in node.inputs().iter().chain([node.output()]) {
                let buffer = &program.buffers()[operand.buffer];
                let is_usable = self.buffer_types.iter().any(|memory| memory.made(buffer))
                    || !operand.layout.is_weights() && backend::Device::can_use(self, buffer.buffer_type());
                if !is_usable {
                    return Err(invalid(format_args!("it cannot reach {} in {buffer:?}", operand.layout)));
                }
            }
        }
        Ok(())
    }
}

fn question(node: &Node) -> Result<EncodedNode> {
    node::encode(node, |operand| AxletreeTensor::unplaced(&operand.layout))
}

// SAFETY: the header asks the same of a plugin: that it runs safely whatever it supports, in memory that it can use.
unsafe impl backend::Device for Device {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        self.buffer_types.iter().map(|memory| memory.clone() as _).collect()
    }

    fn supports(&self, node: &Node) -> Support {
        let (node, mut reason) = match question(node) {
            Ok(node) => (node, AxletreeMessage::new()),
            Err(error) => return Support::No(error.to_string()),
        };
        // SAFETY: the node and the message live for the call.
        match self.table.supports.map(|supports| unsafe { supports(self.table.context, &node.raw, &mut reason) }) {
            Some(AXLETREE_SUPPORT_YES) => Support::Yes,
            Some(AXLETREE_SUPPORT_OFFLOAD) => Support::Offload,
            _ => Support::No(reason.get()),
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        let Some(open) = self.table.open else {
            return Ok(Box::new(Stream::new(self.clone(), Object::new(&self.module, self.table.context, None))));
        };
        let mut stream = null_mut();
        // SAFETY: the context is the device's own.
        call(|error| unsafe { open(self.table.context, &mut stream, error) })?;
        Ok(Box::new(Stream::new(self.clone(), Object::new(&self.module, stream, self.module.stream.release))))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        let (Some(free_memory), mut bytes) = (self.table.free_memory, 0) else { return Ok(None) };
        // SAFETY: the context is the device's own.
        Ok(attempt(|error| unsafe { free_memory(self.table.context, &mut bytes, error) })?.then_some(bytes))
    }

    fn pinned_buffer_type(&self) -> Option<Arc<dyn backend::BufferType>> {
        self.pinned.clone().map(|memory| memory as _)
    }

    fn can_use(&self, foreign: &axletree_core::BufferType) -> bool {
        let own = foreign.downcast::<BufferType>().and_then(|memory| memory.address_in(&self.module));
        let memory = own.or(foreign.info().is_host.then_some(null()));
        // SAFETY: the memory is null or the plugin's own table.
        self.table.can_use.zip(memory).is_some_and(|(can_use, memory)| unsafe { can_use(self.table.context, memory) })
    }

    fn scratch_size(&self, node: &Node) -> usize {
        let Some(scratch_size) = self.table.scratch_size else { return 0 };
        // SAFETY: the node lives for the call.
        question(node).map_or(0, |node| unsafe { scratch_size(self.table.context, &node.raw) })
    }
}
