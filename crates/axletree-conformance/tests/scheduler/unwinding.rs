//! A panic, or a lost fence, never releases memory that a device still uses.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axletree_conformance::{Activity, Simulator};
use axletree_core::backend::{self, Backend as _};
use axletree_core::{Cancel, Device, DeviceInfo, Error, ErrorKind, Node, Program, Result, RunOptions, Support};

use crate::simulator;
use crate::soundness::{LEN, increment, vector};

/// What happens once a run has been queued.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    AsksCancel,
    RunPanics,
    SignalFailsOnce,
    SignalPanics,
    FencePanics,
}

struct Mishapped<T: ?Sized>(Mishap, Box<T>);

// SAFETY: the simulator does the work.
unsafe impl backend::Device for Mishapped<Arc<dyn backend::Device>> {
    fn info(&self) -> DeviceInfo {
        self.1.info()
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        self.1.buffer_types()
    }

    fn supports(&self, node: &Node) -> Support {
        self.1.supports(node)
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Mishapped(self.0, self.1.open()?)))
    }
}

impl backend::Stream for Mishapped<dyn backend::Stream> {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        self.1.compile(program)
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.1.run(compiled, program, &RunOptions::new())? };
        assert_ne!(self.0, Mishap::RunPanics);
        if options.is_cancelled() {
            self.1.signal()?.unwrap().wait()?;
            return Err(Error::cancelled());
        }
        Ok(())
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        match self.0 {
            Mishap::SignalFailsOnce => {
                self.0 = Mishap::AsksCancel;
                Err(Error::new(ErrorKind::OutOfMemory, "no room for a fence"))
            }
            Mishap::SignalPanics => panic!("in signal"),
            Mishap::FencePanics => Ok(Some(Arc::new(Panicking))),
            _ => self.1.signal(),
        }
    }
}

struct Panicking;

impl backend::Fence for Panicking {
    fn wait(&self) -> Result<()> {
        panic!("in wait")
    }
}

/// Runs one node and drops every handle. Returns the error, whether the work had ended by then, and the bytes kept.
fn suffer(mishap: Mishap, options: &RunOptions) -> (ErrorKind, bool, u64) {
    let gpu = simulator("GPU");
    let inner = Simulator::backend("GPU", std::slice::from_ref(&gpu)).devices().remove(0).unwrap();
    let device = Device::new("GPU", Arc::new(Mishapped(mishap, Box::new(inner)))).unwrap();
    let stream = device.stream().unwrap();
    let executable = stream.compile(&increment(&vector(device.buffer_type()))).unwrap();
    gpu.take_log();
    let error = stream.run(&executable, options).and_then(|fence| fence.wait()).unwrap_err();
    let has_ended = gpu.take_log().iter().any(|activity| matches!(activity, Activity::Finished { .. }));
    drop((executable, stream));
    (error.kind(), has_ended, gpu.used_bytes())
}

#[test]
fn a_callback_that_panics_cancels_the_run() {
    // The core asks once before the backend does.
    let asked = AtomicBool::new(false);
    let cancel = Cancel::when(move || asked.swap(true, Relaxed) && panic!("in the callback"));
    assert_eq!(suffer(Mishap::AsksCancel, &RunOptions::new().cancel(cancel)), (ErrorKind::Cancelled, true, 0));
}

#[test]
fn work_without_a_fence_is_waited_for() {
    assert_eq!(suffer(Mishap::RunPanics, &RunOptions::new()), (ErrorKind::Backend, true, 0));
    assert_eq!(suffer(Mishap::SignalFailsOnce, &RunOptions::new()), (ErrorKind::OutOfMemory, true, 0));
}

#[test]
fn work_that_cannot_be_waited_for_keeps_its_memory() {
    for mishap in [Mishap::SignalPanics, Mishap::FencePanics] {
        assert_eq!(suffer(mishap, &RunOptions::new()), (ErrorKind::Backend, false, 4 * LEN as u64), "{mishap:?}");
    }
}
