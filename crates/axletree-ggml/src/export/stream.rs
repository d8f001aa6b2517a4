//! `ggml_backend_i`: runs the host's graphs.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex};

use axletree_core::{Buffer, Cancel, ErrorKind, Result, RunOptions, Stream};

use super::cache::Cache;
use super::program::Translation;
use super::{Object, device, event, host, lock, log, logged, release, reorder};
use crate::abi::{AbortCallback, BackendTable, Graph, Level, Status, Word};

const GUID: &[u8; 16] = b"axletree-backend";

pub(super) type Exported = Object<State>;

pub(super) struct State {
    device: &'static device::Exported,
    cache: Arc<Mutex<Cache>>,
    pub(super) stream: Stream,
    scratch: Mutex<Option<Buffer>>,
    options: Mutex<RunOptions>,
    work: Mutex<Work>,
}

/// What a stream has done. llama.cpp logs layers as offloaded even when they are not, so this is logged as proof.
#[derive(Default)]
struct Work {
    graphs: u64,
    nodes: u64,
}

pub(super) extern "C" fn open(device: &'static device::Exported, _: *const c_char) -> Option<Box<Exported>> {
    let table = BackendTable {
        guid: GUID,
        name: name as Word,
        free: free as Word,
        compute: compute as Word,
        record_event: event::record as Word,
        wait_for_event: event::wait as Word,
        optimize: optimize as Word,
        device: device.as_word(),
    };
    let stream = logged(|| device.device.stream()).ok()?;
    let state = State {
        device,
        cache: device.caches.add(),
        stream,
        scratch: Mutex::default(),
        options: Mutex::default(),
        work: Mutex::default(),
    };
    Some(Object::new(table.words(&host().geometry), state))
}

impl State {
    /// The host's `synchronize` has no status. So this waits for the run, and a failure reaches the call that caused it.
    fn run(&self, graph: &Graph) -> Result<()> {
        let translate = |nodes| Translation::new(self.device, &self.stream, graph, nodes, &mut lock(&self.scratch));
        let (parts, options) = (lock(&self.cache).get_or_insert(graph, translate)?, lock(&self.options).clone());
        parts.iter().try_for_each(|part| part.run(&self.stream, &options))?;
        let mut work = lock(&self.work);
        work.graphs += 1;
        work.nodes += parts.iter().map(|part| part.node_count() as u64).sum::<u64>();
        Ok(())
    }

    fn change_options(&self, change: impl FnOnce(RunOptions) -> RunOptions) {
        let mut options = lock(&self.options);
        *options = change(options.clone());
    }
}

extern "C" fn name(stream: &Exported) -> *const c_char {
    stream.device.c_name.as_ptr()
}

extern "C" fn free(stream: Box<Exported>) {
    let Work { graphs, nodes } = *lock(&stream.work);
    let Cache { translations, patches, .. } = *lock(&stream.cache);
    if graphs > 0 {
        let name = stream.device.name();
        log(Level::Info, format_args!("{name} ran {nodes} nodes in {graphs} graphs; translations: {translations}"));
        if patches > 0 {
            log(Level::Info, format_args!("{name} translated only the changed nodes of {patches} more graphs"));
        }
    }
    release(stream);
}

unsafe extern "C" fn compute(stream: &Exported, graph: Word) -> Status {
    // SAFETY: the host passes a graph, and leaves it alone until this returns.
    let graph = unsafe { Graph::new(host(), graph) };
    match logged(|| stream.run(&graph)).map_err(|error| error.kind()) {
        Ok(()) => Status::Success,
        Err(ErrorKind::Cancelled) => Status::Aborted,
        Err(ErrorKind::OutOfMemory) => Status::AllocationFailed,
        Err(_) => Status::Failed,
    }
}

/// ggml 1.0 passes a third argument, which is not needed.
unsafe extern "C" fn optimize(_: &Exported, graph: Word) {
    // SAFETY: the host passes a graph whose memory it has yet to plan, to have it reordered.
    let nodes = unsafe { Graph::nodes_to_reorder(graph) };
    let _ = logged(|| {
        reorder::gather_products(nodes, |tensor| host().op_name(tensor));
        Ok(())
    });
}

pub(super) extern "C" fn set_threads(stream: &Exported, threads: c_int) {
    stream.change_options(|options| options.threads(usize::try_from(threads).unwrap_or(0)));
}

pub(super) unsafe extern "C" fn set_abort_callback(stream: &Exported, abort: Option<AbortCallback>, data: *mut c_void) {
    let data = data.expose_provenance();
    let cancel = abort.map_or_else(Cancel::new, |abort| {
        // SAFETY: the host keeps the callback and its data valid while they are set, for any computing thread.
        Cancel::when(move || unsafe { abort(std::ptr::with_exposed_provenance_mut(data)) })
    });
    stream.change_options(|options| options.cancel(cancel));
}
