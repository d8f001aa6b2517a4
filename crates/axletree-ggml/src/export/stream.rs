//! `ggml_backend_i`: runs the host's graphs.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axletree_core::{Cancel, ErrorKind, Result, RunOptions, Stream};

use super::buffer::Memory;
use super::cache::Cache;
use super::program::{Step, Translation, Workspace};
use super::progress::{Mark, Progress};
use super::stock::StockBackend;
use super::transfer::{self, Staging};
use super::{Object, device, event, host, lock, log, logged, registry, release, reorder};
use crate::abi::{AbortCallback, BackendTable, BackgroundTable, Graph, Level, Status, Tensor, Word};

static GUID: [u8; 16] = *b"axletree-backend";

pub(super) type Exported = Object<State>;

pub(super) struct State {
    pub(super) device: &'static device::Exported,
    cache: Arc<Mutex<Cache>>,
    pub(super) stream: Stream,
    pub(super) progress: Progress,
    has_events: AtomicBool,
    pub(super) staging: Mutex<Staging>,
    /// Opened when a node is first left to it, unless this stream passes for it.
    stock: Mutex<Option<StockBackend>>,
    is_all_stock: AtomicBool,
    workspace: Mutex<Workspace>,
    options: Mutex<RunOptions>,
    /// The host's callback, and the address of its data.
    abort: Mutex<(Option<AbortCallback>, usize)>,
    pub(super) work: Mutex<Work>,
}

/// What a stream has done. llama.cpp logs layers as offloaded even when they are not, so this is logged as proof.
#[derive(Default)]
pub(super) struct Work {
    graphs: u64,
    nodes: u64,
    /// Those that were left running.
    graphs_ahead: u64,
    /// In the background.
    pub(super) copied_bytes: u64,
}

pub(super) extern "C" fn open(device: &'static device::Exported, _: *const c_char) -> Option<Box<Exported>> {
    let table = BackendTable {
        guid: &GUID,
        name: name as Word,
        free: free as Word,
        compute: compute as Word,
        record_event: event::record as Word,
        wait_for_event: event::wait as Word,
        optimize: optimize as Word,
        device: device.as_word(),
        background: device.is_asynchronous().then_some(BackgroundTable {
            write: transfer::write as Word,
            read: transfer::read as Word,
            copy: transfer::copy as Word,
            synchronize: synchronize as Word,
        }),
    };
    Some(Object::new(table.words(&host().geometry), logged(|| State::new(device, None)).ok()?))
}

/// # Safety
/// `backend` is one of the host's, and lives for `'a`.
pub(super) unsafe fn own<'a>(backend: Word) -> Option<&'a Exported> {
    // SAFETY: a backend starts with the address of its identity, and only `open` gives it this one.
    unsafe { std::ptr::eq(backend.cast::<*const [u8; 16]>().read(), &GUID).then(|| &*backend.cast()) }
}

impl State {
    pub(super) fn new(device: &'static device::Exported, stock: Option<StockBackend>) -> Result<State> {
        Ok(State {
            device,
            cache: device.caches.add(),
            stream: device.device.stream()?,
            stock: Mutex::new(stock),
            is_all_stock: AtomicBool::new(false),
            progress: device.streams.add(),
            has_events: AtomicBool::new(false),
            staging: Mutex::default(),
            workspace: Mutex::default(),
            options: Mutex::default(),
            abort: Mutex::default(),
            work: Mutex::default(),
        })
    }

    pub(super) fn marks(&self) -> Vec<Mark> {
        self.progress.marks(&self.stream)
    }

    /// Says whether all went well.
    pub(super) fn synchronize(&self) -> bool {
        self.progress.synchronize(&self.stream)
    }

    /// The core orders access to our own memory.
    pub(super) fn synchronize_unless_ours(&self, tensor: &Tensor) {
        if Memory::holding(self.device, tensor).is_err() {
            self.synchronize();
        }
    }

    pub(super) fn expect_events(&self) {
        self.has_events.store(true, Ordering::Relaxed);
    }

    /// Only a run that is waited for can give its own call a status. So a run is left going only if the host has
    /// something else to do meanwhile: if it keeps track by events, or is using another of our GPUs.
    fn runs_ahead(&self) -> bool {
        let is_peer = |other: &&device::Exported| {
            !std::ptr::eq(*other, self.device) && other.is_asynchronous() && other.streams.any_is_open()
        };
        self.device.is_asynchronous()
            && (self.has_events.load(Ordering::Relaxed) || registry::devices().iter().any(is_peer))
    }

    fn run(&self, graph: &Graph) -> Result<()> {
        self.progress.take_failure()?;
        let mut options = lock(&self.options).clone();
        if let Some(stock) = lock(&self.stock).as_ref().filter(|_| self.device.is_host_cpu) {
            // SAFETY: it is a stock CPU backend, which has been seen to keep its count there.
            options = options.threads(usize::try_from(unsafe { host().cpu_threads(stock.backend) }).unwrap_or(0));
        }
        if self.is_all_stock.load(Ordering::Relaxed) {
            return self.run_on_stock(graph, 0..graph.nodes().len(), &options);
        }
        let translate = |nodes| Translation::new(self.device, &self.stream, graph, nodes, &mut lock(&self.workspace));
        let (parts, mut nodes) = (lock(&self.cache).get_or_insert(graph, translate)?, 0);
        let (runs_ahead, mut is_ahead) = (self.runs_ahead(), false);
        for part in parts.iter() {
            part.check_memory()?;
            for step in &part.steps {
                let (executable, stream, waits) = match step {
                    Step::Ours(executable) => (executable, &self.stream, !runs_ahead),
                    Step::Split(executable, stream) => (executable, &**stream, true),
                    Step::Stock(range) => {
                        self.run_on_stock(graph, range.clone(), &options)?;
                        continue;
                    }
                };
                let fence = stream.run(executable, &options)?;
                if waits {
                    fence.wait()?;
                }
                nodes += executable.program().nodes().len() as u64;
                super::report::ran();
                is_ahead = !waits;
            }
        }
        let mut work = lock(&self.work);
        work.graphs += 1;
        work.nodes += nodes;
        work.graphs_ahead += u64::from(is_ahead);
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
    stream.synchronize();
    let Work { graphs, nodes, graphs_ahead, copied_bytes } = *lock(&stream.work);
    let Cache { translations, patches, .. } = *lock(&stream.cache);
    if graphs > 0 {
        let name = stream.device.name();
        log(Level::Info, format_args!("{name} ran {nodes} nodes in {graphs} graphs; translations: {translations}"));
        if patches > 0 {
            log(Level::Info, format_args!("{name} translated only the changed nodes of {patches} more graphs"));
        }
        if graphs_ahead + copied_bytes > 0 {
            log(
                Level::Info,
                format_args!("{name} left {graphs_ahead} graphs and {copied_bytes} bytes of copies in flight"),
            );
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

extern "C" fn synchronize(stream: &Exported) {
    stream.synchronize();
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
    // Work in flight may still call the old one.
    stream.synchronize();
    let data = data.expose_provenance();
    *lock(&stream.abort) = (abort, data);
    let cancel = abort.map_or_else(Cancel::new, |abort| {
        // SAFETY: the host keeps the callback and its data valid while they are set, for any computing thread.
        Cancel::when(move || unsafe { abort(std::ptr::with_exposed_provenance_mut(data)) })
    });
    stream.change_options(|options| options.cancel(cancel));
}
