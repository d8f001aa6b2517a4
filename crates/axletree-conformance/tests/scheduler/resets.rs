//! A reset waits for work in flight, and leaves no handle that points to what the backend has forgotten.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use axletree_conformance::Activity;
use axletree_core::{BufferTypeInfo, Device, DeviceInfo, DeviceKind, Error, ErrorKind, HostMemory, Layout, Node};
use axletree_core::{Program, Result, RunOptions, Support, backend};

use crate::simulator;
use crate::soundness::{LEN, increment, vector};

/// A backend that keeps a note on each tensor, as ggml's do in `extra`, and fails where they would crash.
struct Noting;

struct Noted(HostMemory, Mutex<HashMap<Layout, Arc<()>>>);

fn forgotten() -> Error {
    Error::new(ErrorKind::Backend, "there is no note on this tensor")
}

impl Noted {
    fn note(&self, tensor: &Layout) -> Result<Weak<()>> {
        self.1.lock().unwrap().get(tensor).map(Arc::downgrade).ok_or_else(forgotten)
    }
}

// SAFETY: it offers no host memory. Each caller's promise is passed on.
unsafe impl backend::Buffer for Noted {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: as above.
        self.note(tensor).and_then(|_| unsafe { self.0.write(tensor, offset, data) })
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: as above.
        self.note(tensor).and_then(|_| unsafe { self.0.read(tensor, offset, data) })
    }

    fn init_tensor(&self, tensor: &Layout) -> Result<()> {
        self.1.lock().unwrap().entry(*tensor).or_default();
        Ok(())
    }

    fn reset(&self) -> Result<()> {
        self.1.lock().unwrap().clear();
        Ok(())
    }
}

// SAFETY: the memory has the size asked for.
unsafe impl backend::BufferType for Noting {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Noting")
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(Noted(HostMemory::zeroed(size)?, Mutex::default())))
    }
}

// SAFETY: its stream touches no memory.
unsafe impl backend::Device for Noting {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Noting", DeviceKind::Gpu)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(Noting)]
    }

    fn supports(&self, _: &Node) -> Support {
        Support::Yes
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Noting))
    }
}

impl backend::Stream for Noting {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(program.buffers()[0].downcast::<Noted>().unwrap().note(&program.nodes()[0].output().layout)?))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), _: &Program, _: &RunOptions) -> Result<()> {
        compiled.downcast_ref::<Weak<()>>().unwrap().upgrade().map(drop).ok_or_else(forgotten)
    }
}

#[test]
fn tensors_and_executables_from_before_a_reset_still_work() {
    let device = Device::new("Noting", Arc::new(Noting)).unwrap();
    let (stream, [old, other]) = (device.stream().unwrap(), [(); 2].map(|()| vector(device.buffer_type())));
    let executable = stream.compile(&increment(&old)).unwrap();
    let uses: [&dyn Fn() -> Result<()>; 8] = [
        &|| old.write(&[1f32; LEN]),
        &|| old.fill(0, 4, 0),
        &|| old.to_vec::<f32>().map(drop),
        &|| old.copy_from(&other),
        &|| other.copy_from(&old),
        &|| stream.copy(&old, &other)?.wait(),
        &|| stream.compile(&increment(&old)).map(drop),
        &|| stream.run(&executable, &RunOptions::new())?.wait(),
    ];
    for (index, work) in uses.into_iter().enumerate() {
        old.buffer().reset().unwrap();
        work().unwrap_or_else(|error| panic!("use {index}: {error}"));
    }
}

#[test]
fn a_reset_waits_for_work_in_flight_and_a_new_tensor_does_not() {
    let gpu = simulator("GPU");
    let (counter, stream) = (vector(gpu.device().buffer_type()), gpu.device().stream().unwrap());
    let has_finished = || gpu.take_log().iter().any(|activity| matches!(activity, Activity::Finished { .. }));
    gpu.take_log();
    drop(stream.run(&stream.compile(&increment(&counter)).unwrap(), &RunOptions::new()).unwrap());
    stream.compile(&increment(&counter.buffer().tensor(*counter.layout()).unwrap())).unwrap();
    assert!(!has_finished());
    counter.buffer().reset().unwrap();
    assert!(has_finished());
}
