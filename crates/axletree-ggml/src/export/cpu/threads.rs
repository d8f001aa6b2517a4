//! The host's thread pools. Stock's are made as ever, for the nodes that it runs, and ours copy their settings.

use std::ffi::c_int;
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axletree_core::PoolSettings;

use super::stock_device;
use crate::abi::Word;
use crate::export::{lock, stream};

/// `struct ggml_threadpool_params`
#[repr(C)]
pub(super) struct Parameters {
    mask: [u8; 512],
    threads: c_int,
    priority: c_int,
    poll: u32,
    is_strict: bool,
    is_paused: bool,
}

/// Each living pool's address, and its settings.
static POOLS: Mutex<Vec<(usize, Arc<PoolSettings>)>> = Mutex::new(Vec::new());
static IS_ISOLATED: AtomicBool = AtomicBool::new(false);

pub(super) unsafe extern "C" fn new(parameters: &Parameters) -> Word {
    let settings = PoolSettings {
        cpus: (0..parameters.mask.len()).filter(|&cpu| parameters.mask[cpu] != 0).collect(),
        is_strict: parameters.is_strict,
        priority: parameters.priority,
        poll: Some(parameters.poll),
        stays_on_node: IS_ISOLATED.load(Ordering::Relaxed),
    };
    // SAFETY: this is ggml's declaration.
    let pool = unsafe {
        stock_device()
            .extension::<unsafe extern "C" fn(&Parameters) -> Word>(c"ggml_threadpool_new")
            .map_or(null(), |new| new(parameters))
    };
    lock(&POOLS).push((pool.addr(), Arc::new(settings)));
    pool
}

pub(super) unsafe extern "C" fn free(pool: Word) {
    lock(&POOLS).retain(|known| known.0 != pool.addr());
    // SAFETY: this is ggml's declaration.
    unsafe {
        stock_device().extension::<unsafe extern "C" fn(Word)>(c"ggml_threadpool_free").inspect(|free| free(pool))
    };
}

pub(super) unsafe extern "C" fn set(stream: &stream::Exported, pool: Word) {
    let settings = lock(&POOLS).iter().find(|known| known.0 == pool.addr()).map(|known| known.1.clone());
    stream.change_options(|options| options.pool_settings(settings));
    // SAFETY: this is ggml's declaration, and our backend passes for the stock one.
    unsafe {
        let set = stock_device().extension::<unsafe extern "C" fn(Word, Word)>(c"ggml_backend_cpu_set_threadpool");
        set.inspect(|set| set(stream.as_word(), pool));
    }
}

/// We spread over the nodes that the process may use anyway, which is what the other strategies ask for.
pub(super) unsafe extern "C" fn numa_init(strategy: c_int) {
    const ISOLATE: c_int = 2;
    IS_ISOLATED.store(strategy == ISOLATE, Ordering::Relaxed);
    // SAFETY: this is ggml's declaration.
    unsafe {
        stock_device()
            .extension::<unsafe extern "C" fn(c_int)>(c"ggml_backend_cpu_numa_init")
            .inspect(|init| init(strategy))
    };
}
