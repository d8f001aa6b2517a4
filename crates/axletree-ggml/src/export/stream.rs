//! `ggml_backend_i`: runs the host's graphs.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axletree_core::{Buffer, Cancel, ErrorKind, Result, RunOptions, Stream};

use super::cache::Cache;
use super::program::{Step, Translation};
use super::stock::StockBackend;
use super::{Object, device, event, host, lock, log, logged, release, reorder};
use crate::abi::{AbortCallback, BackendTable, Graph, Level, Status, Word};

const GUID: &[u8; 16] = b"axletree-backend";

pub(super) type Exported = Object<State>;

pub(super) struct State {
    device: &'static device::Exported,
    cache: Arc<Mutex<Cache>>,
    pub(super) stream: Stream,
    /// Opened when a node is first left to it, unless this stream passes for it.
    stock: Mutex<Option<StockBackend>>,
    is_all_stock: AtomicBool,
    scratch: Mutex<Option<Buffer>>,
    options: Mutex<RunOptions>,
    /// The host's callback, and the address of its data.
    abort: Mutex<(Option<AbortCallback>, usize)>,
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
    Some(Object::new(table.words(&host().geometry), logged(|| State::new(device, None)).ok()?))
}

impl State {
    pub(super) fn new(device: &'static device::Exported, stock: Option<StockBackend>) -> Result<State> {
        Ok(State {
            device,
            cache: device.caches.add(),
            stream: device.device.stream()?,
            stock: Mutex::new(stock),
            is_all_stock: AtomicBool::new(false),
            scratch: Mutex::default(),
            options: Mutex::default(),
            abort: Mutex::default(),
            work: Mutex::default(),
        })
    }

    /// The host's `synchronize` has no status. So this waits for the run, and a failure reaches the call that caused it.
    fn run(&self, graph: &Graph) -> Result<()> {
        let mut options = lock(&self.options).clone();
        if let Some(stock) = lock(&self.stock).as_ref().filter(|_| self.device.is_host_cpu) {
            // SAFETY: it is a stock CPU backend, which has been seen to keep its count there.
            options = options.threads(usize::try_from(unsafe { host().cpu_threads(stock.backend) }).unwrap_or(0));
        }
        if self.is_all_stock.load(Ordering::Relaxed) {
            return self.run_on_stock(graph, 0..graph.nodes().len(), &options);
        }
        let translate = |nodes| Translation::new(self.device, &self.stream, graph, nodes, &mut lock(&self.scratch));
        let (parts, mut nodes) = (lock(&self.cache).get_or_insert(graph, translate)?, 0);
        for part in parts.iter() {
            part.check_memory()?;
            for step in &part.steps {
                match step {
                    Step::Ours(executable) => {
                        self.stream.run(executable, &options)?.wait()?;
                        nodes += executable.program().nodes().len() as u64;
                        super::report::ran();
                    }
                    Step::Stock(range) => self.run_on_stock(graph, range.clone(), &options)?,
                }
            }
        }
        let mut work = lock(&self.work);
        *work = Work { graphs: work.graphs + 1, nodes: work.nodes + nodes };
        Ok(())
    }

    fn run_on_stock(&self, graph: &Graph, nodes: Range<usize>, options: &RunOptions) -> Result<()> {
        let (mut stock, (abort, data)) = (lock(&self.stock), *lock(&self.abort));
        let stock = match &mut *stock {
            Some(stock) => stock,
            none => none.insert(self.device.stock().expect("only a device that has one leaves nodes to it").open()?),
        };
        // SAFETY: the host keeps the callback and its data valid while they are set, and they are set before each run.
        unsafe { stock.configure(options.thread_count(), abort, std::ptr::with_exposed_provenance(data)) };
        stock.run(self.device, graph, nodes)
    }

    pub(super) fn leave_all_to_stock(&self, all: bool) {
        self.is_all_stock.store(all, Ordering::Relaxed);
    }

    pub(super) fn change_options(&self, change: impl FnOnce(RunOptions) -> RunOptions) {
        let mut options = lock(&self.options);
        *options = change(options.clone());
    }
}

extern "C" fn name(stream: &Exported) -> *const c_char {
    stream.device.c_name.as_ptr()
}

pub(super) extern "C" fn free(stream: Box<Exported>) {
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

pub(super) unsafe extern "C" fn compute(stream: &Exported, graph: Word) -> Status {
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
pub(super) unsafe extern "C" fn optimize(_: &Exported, graph: Word) {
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
    *lock(&stream.abort) = (abort, data);
    let cancel = abort.map_or_else(Cancel::new, |abort| {
        // SAFETY: the host keeps the callback and its data valid while they are set, for any computing thread.
        Cancel::when(move || unsafe { abort(std::ptr::with_exposed_provenance_mut(data)) })
    });
    stream.change_options(|options| options.cancel(cancel));
}
