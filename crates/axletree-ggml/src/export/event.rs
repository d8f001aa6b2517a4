//! `ggml_backend_event`: a fence that can be recorded again.

use std::sync::Mutex;

use axletree_core::Fence;

use super::{Object, device, lock, logged, release, stream};
use crate::abi::Words;

type Exported = Object<Mutex<Option<Fence>>>;

pub(super) extern "C" fn new(device: &device::Exported) -> Box<Exported> {
    Object::new(Words::event(device.as_word()), Mutex::new(None))
}

pub(super) extern "C" fn free(_: &device::Exported, event: Box<Exported>) {
    release(event);
}

pub(super) extern "C" fn record(stream: &stream::Exported, event: &Exported) {
    *lock(event) = Some(stream.stream.fence());
}

pub(super) extern "C" fn synchronize(_: &device::Exported, event: &Exported) {
    let fence = lock(event).clone();
    let _ = logged(|| fence.as_ref().map_or(Ok(()), Fence::wait));
}

/// The event may be another backend's, so the host has to do the waiting.
pub(super) unsafe extern "C" fn wait(_: &stream::Exported, event: crate::abi::Word) {
    // SAFETY: the host passes one of its events.
    unsafe { super::host().synchronize_event(event) }
}
