//! Measures a host's structs, which neither its version nor its API number identifies.
//!
//! ggml's accessors each read or call one field. Given a decoy whose words are numbered, they tell which.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null;

use axletree_core::{Error, ErrorKind, Result};

use super::graph::Header;
use super::{ContextParameters, Library, Word};

/// The sizes, in slots, of the host's tables that vary, and what else differs between versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) api_version: c_int,
    pub(super) device_slots: usize,
    pub(super) buffer_type_slots: usize,
    pub(super) buffer_slots: usize,
    pub(super) backend_slots: usize,
    pub(super) graph_has_identifier: bool,
    /// Whether nodes without the compute flag must be skipped. Older hosts never set it.
    pub(super) selects_nodes: bool,
}

const DECOY_WORDS: usize = 32;
pub(super) const OLLAMA_DEVICE_SLOTS: usize = 16;

/// Where `graph_compute` lies in a backend, whose first word is not a slot.
pub(super) fn compute_word(backend_slots: usize) -> usize {
    if backend_slots == 16 { 13 } else { 11 }
}

impl Geometry {
    /// # Safety
    /// The library is ggml.
    pub(super) unsafe fn measure(library: &Library) -> Result<Geometry> {
        // SAFETY: each function is called as ggml declares it, on a decoy larger than its object.
        unsafe {
            let tensor = library.function::<unsafe extern "C" fn() -> usize>("ggml_tensor_overhead")?();
            expect("a tensor's size", tensor, &[368])?;
            let device_slots = field_read_by(library, "ggml_backend_dev_backend_reg")?;
            // Ollama appends a slot to this table and to the buffer type's, and three to the backend's.
            let is_ollama = library.has("ggml_backend_dev_reset");
            expect("the device table's size", device_slots, if is_ollama { &[OLLAMA_DEVICE_SLOTS] } else { &[15] })?;
            let size = |what, accessor, fields_between: usize, known: &[usize]| {
                expect(what, field_read_by(library, accessor)?.saturating_sub(fields_between), known)
            };
            let buffer_type_slots = size(
                "the buffer type table's size",
                "ggml_backend_buft_get_device",
                0,
                if is_ollama { &[7] } else { &[6, 8] },
            )?;
            let buffer_slots = size("the buffer table's size", "ggml_backend_buffer_get_size", 2, &[9, 11, 14])?;
            let backend_slots = size(
                "the backend table's size",
                "ggml_backend_get_device",
                1,
                if is_ollama { &[17] } else { &[14, 16] },
            )?;

            // Tables of a known size could still be in another order.
            let slot = |caller, known| expect(&format!("{caller}'s slot"), slot_called_by(library, caller)?, &[known]);
            slot("ggml_backend_buft_get_alignment", if buffer_type_slots == 8 { 3 } else { 2 })?;
            slot("ggml_backend_buft_is_host", if buffer_type_slots == 8 { 7 } else { 5 })?;
            slot("ggml_backend_buffer_init_tensor", 2)?;
            slot("ggml_backend_buffer_reset", if buffer_slots == 9 { 8 } else { 10 })?;
            slot("ggml_backend_graph_compute_async", compute_word(backend_slots))?;
            slot("ggml_backend_dev_supports_op", 9)?;

            let api_version = registered_api_version(library).unwrap_or(if buffer_type_slots == 8 { 3 } else { 2 });
            expect("the backend API version", api_version as usize, &[2, 3])?;
            Ok(Geometry {
                api_version,
                device_slots,
                buffer_type_slots,
                buffer_slots,
                backend_slots,
                graph_has_identifier: expect("a graph header's size", graph_header_size(library)?, &[88, 96])? == 96,
                selects_nodes: library.has("ggml_build_forward_select"),
            })
        }
    }
}

fn expect(what: &str, measured: usize, known: &[usize]) -> Result<usize> {
    if known.contains(&measured) {
        return Ok(measured);
    }
    let known: Vec<String> = known.iter().map(usize::to_string).collect();
    Err(Error::new(ErrorKind::Unsupported, format_args!("{what} is {measured}, not {}", known.join(" or "))))
}

/// # Safety
/// `accessor` takes an object and returns one of its words.
unsafe fn field_read_by(library: &Library, accessor: &str) -> Result<usize> {
    let decoy: [usize; DECOY_WORDS] = std::array::from_fn(|index| index);
    // SAFETY: the caller vouches for the function.
    Ok(unsafe { library.function::<unsafe extern "C" fn(*const usize) -> usize>(accessor)?(decoy.as_ptr()) })
}

/// # Safety
/// `caller` takes an object and at most one other pointer, and only passes them to one of the object's functions.
unsafe fn slot_called_by(library: &Library, caller: &str) -> Result<usize> {
    thread_local!(static CALLED: Cell<usize> = const { Cell::new(DECOY_WORDS) });
    extern "C" fn slot<const INDEX: usize>() -> usize {
        CALLED.set(INDEX);
        0
    }
    macro_rules! slots {
        ($($index:literal)*) => { [$(slot::<$index> as Word),*] };
    }
    let decoy: [Word; DECOY_WORDS] =
        slots!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    // SAFETY: the caller vouches for the function, and a C function may ignore its arguments.
    unsafe { library.function::<unsafe extern "C" fn(*const Word, Word)>(caller)?(decoy.as_ptr(), null()) };
    Ok(CALLED.replace(DECOY_WORDS))
}

/// The version that the host accepted from its first backend, if it has one.
///
/// # Safety
/// The library is ggml.
unsafe fn registered_api_version(library: &Library) -> Option<c_int> {
    // SAFETY: these are ggml's declarations, and a registry starts with its version.
    unsafe {
        let count = library.function::<unsafe extern "C" fn() -> usize>("ggml_backend_reg_count").ok()?;
        let get = library.function::<unsafe extern "C" fn(usize) -> *const c_int>("ggml_backend_reg_get").ok()?;
        (count() > 0).then(|| get(0).read())
    }
}

/// A new graph's array of nodes lies right behind its header.
///
/// # Safety
/// The library is ggml.
unsafe fn graph_header_size(library: &Library) -> Result<usize> {
    // SAFETY: these are ggml's declarations, and the context has room for a graph of one node.
    unsafe {
        let init = library.function::<unsafe extern "C" fn(ContextParameters) -> Word>("ggml_init")?;
        let new =
            library.function::<unsafe extern "C" fn(Word, usize, bool) -> *const Header>("ggml_new_graph_custom")?;
        let free = library.function::<unsafe extern "C" fn(Word)>("ggml_free")?;
        let context = init(ContextParameters::without_data(1 << 16));
        let graph = new(context, 1, false);
        let size = (*graph).nodes.addr().wrapping_sub(graph.addr());
        free(context);
        Ok(size)
    }
}
