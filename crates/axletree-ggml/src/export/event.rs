//! `ggml_backend_event`: a fence that can be recorded again.

use std::sync::Mutex;

use super::progress::Mark;
use super::{Object, device, host, lock, registry, release, stream};
use crate::abi::{Word, Words};

type Exported = Object<Mutex<Vec<Mark>>>;

pub(super) extern "C" fn new(device: &device::Exported) -> Box<Exported> {
    Object::new(Words::event(device.as_word()), Mutex::default())
}

pub(super) extern "C" fn free(_: &device::Exported, event: Box<Exported>) {
    release(event);
}

pub(super) extern "C" fn record(stream: &stream::Exported, event: &Exported) {
    stream.expect_events();
    *lock(event) = stream.marks();
}

pub(super) extern "C" fn synchronize(_: &device::Exported, event: &Exported) {
    let marks = lock(event).clone();
    marks.iter().for_each(|mark| _ = mark.wait());
}

pub(super) unsafe extern "C" fn wait(stream: &stream::Exported, event: Word) {
    stream.expect_events();
    // SAFETY: the host passes one of its events. Each starts with its device, and those of our devices are ours.
    unsafe {
        let is_ours = registry::devices().iter().any(|device| device.as_word() == event.cast::<Word>().read());
        if is_ours && stream.device.is_asynchronous() {
            stream.progress.follow(lock(&*event.cast::<Exported>()).clone());
        } else {
            host().synchronize_event(event);
        }
    }
}
