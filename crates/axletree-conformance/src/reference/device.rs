//! The interpreter as a device.

use std::any::Any;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use axletree_core::{BufferType, BufferTypeInfo, Device, DeviceInfo, DeviceKind, HostMemory, Node, Operand, Program};
use axletree_core::{Result, RunOptions, Support, backend};

use super::view::View;

/// A new device of kind CPU that works out each op as its documentation says, in `f64`, on one thread.
///
/// It runs every node whose result has an encoder, and works in any host memory.
pub fn reference() -> Device {
    Device::new("Reference", Arc::new(Reference)).expect("it has a buffer type")
}

/// The [`reference()`] device for a registry. For Axletree's own command, and no part of the stable interface.
#[doc(hidden)]
pub fn reference_backend() -> impl backend::Backend {
    Reference
}

struct Reference;

impl backend::Backend for Reference {
    fn name(&self) -> &str {
        "Reference"
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        vec![Ok(Arc::new(Reference))]
    }
}

// SAFETY: it computes through slices of exactly its operands, in host memory.
unsafe impl backend::Device for Reference {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("Reference", DeviceKind::Cpu);
        info.description = "plain interpreter".into();
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(Reference)]
    }

    fn supports(&self, node: &Node) -> Support {
        super::supports(node)
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Reference))
    }

    fn can_use(&self, foreign: &BufferType) -> bool {
        foreign.info().is_host
    }
}

// SAFETY: the memory has the size asked for, and nothing is repacked.
unsafe impl backend::BufferType for Reference {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Reference").host(true)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        self.import(HostMemory::zeroed(size)?)
    }

    fn import(&self, memory: HostMemory) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(memory))
    }
}

impl backend::Stream for Reference {
    fn compile(&mut self, _: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(()))
    }

    unsafe fn run(&mut self, _: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let bytes = |&Operand { buffer, layout }: &Operand| {
            let memory = program.buffers()[buffer].host_memory().expect("the device uses only host memory");
            slice_from_raw_parts_mut(memory.as_ptr().wrapping_add(layout.offset()), layout.size())
        };
        super::each_node(program.nodes(), options, |node| {
            // SAFETY: each operand lies in its buffer, and the caller keeps other work off it.
            let view = |input: &Operand| View { layout: input.layout, bytes: unsafe { &*bytes(input) } };
            let computed = super::compute(node, &node.inputs().iter().map(view).collect::<Vec<_>>())?;
            // SAFETY: as above; the result is writable, and the views of the inputs are gone.
            computed.store(&node.output().layout, unsafe { &mut *bytes(node.output()) });
            Ok(())
        })
    }
}
