//! `struct ggml_cgraph`.

use std::ffi::c_int;

use super::{Host, Tensor, Word};

/// A graph, or a slice of one, that the host owns. From 0.10 on a 64-bit identifier follows these fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    /// 0 in a slice.
    capacity: c_int,
    node_count: c_int,
    leaf_count: c_int,
    pub(super) nodes: *mut *const Tensor,
    gradients: [Word; 2],
    leaves: Word,
    use_counts: *const i32,
    table_size: usize,
    table_used: *const u32,
    table_keys: *const *const Tensor,
    order: c_int,
}

const _: () = assert!(size_of::<Header>() == 88);

impl Header {
    fn node_list<'a>(&self) -> *mut [&'a Tensor] {
        match usize::try_from(self.node_count) {
            Ok(count @ 1..) => std::ptr::slice_from_raw_parts_mut(self.nodes.cast(), count),
            _ => std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0),
        }
    }
}

/// A graph that the host has asked for.
pub(crate) struct Graph<'a> {
    header: &'a Header,
    identifier: u64,
}

impl<'a> Graph<'a> {
    /// # Safety
    /// `pointer` is one of `host`'s graphs, which stays as it is for `'a`.
    pub(crate) unsafe fn new(host: &Host, pointer: Word) -> Graph<'a> {
        let pointer = pointer.cast::<Header>();
        // SAFETY: the caller vouches for the graph, and the host's header has been measured.
        unsafe {
            let identified = host.geometry.graph_has_identifier && (*pointer).capacity == 0;
            Graph { header: &*pointer, identifier: if identified { pointer.add(1).cast::<u64>().read() } else { 0 } }
        }
    }

    /// A number that the scheduler renews whenever anything in this slice may have changed.
    pub(crate) fn identifier(&self) -> Option<u64> {
        Some(self.identifier).filter(|&identifier| identifier != 0)
    }

    /// Gives a graph the number by which backends know it again, if this ggml has such numbers.
    ///
    /// # Safety
    /// `pointer` is one of `host`'s graphs, which nothing else uses.
    pub(crate) unsafe fn identify(host: &Host, pointer: Word, identifier: u64) {
        if host.geometry.graph_has_identifier {
            // SAFETY: the caller vouches for the graph, and the host's header has been measured.
            unsafe { pointer.cast::<Header>().add(1).cast::<u64>().cast_mut().write(identifier) }
        }
    }

    /// Calls `work` with a slice of this graph that has these nodes, and no identifier.
    pub(crate) fn with_nodes<T>(&self, nodes: &[&Tensor], work: impl FnOnce(Word) -> T) -> T {
        #[repr(C)]
        struct Slice(Header, u64);
        let (node_count, nodes) = (nodes.len() as c_int, nodes.as_ptr().cast_mut().cast());
        let mut slice = Slice(Header { capacity: 0, node_count, leaf_count: 0, nodes, ..*self.header }, 0);
        work((&raw mut slice).cast_const().cast())
    }

    pub(crate) fn nodes(&self) -> &'a [&'a Tensor] {
        // SAFETY: the graph stays as it is.
        unsafe { &*self.header.node_list() }
    }

    /// # Safety
    /// `pointer` is one of the host's graphs, which nothing else uses for `'a`.
    pub(crate) unsafe fn nodes_to_reorder(pointer: Word) -> &'a mut [&'a Tensor] {
        // SAFETY: the caller vouches for the graph.
        unsafe { &mut *(*pointer.cast::<Header>()).node_list() }
    }

    /// How often the whole graph, of which this may be a slice, has the tensor as a source. 0 if that is not known.
    pub(crate) fn uses(&self, tensor: &Tensor) -> usize {
        let Header { use_counts, table_size, table_used, table_keys, .. } = *self.header;
        if table_size == 0 || use_counts.is_null() {
            return 0;
        }
        // The counts lie beside an open-addressed table of tensors. Should its hash ever change, the search ends at
        // a free slot, which costs fusion but not correctness.
        let first = (tensor.address() >> 4) % table_size;
        // SAFETY: the three arrays have a bit or an entry for each slot, and a used slot's key and count are set.
        unsafe {
            (first..table_size)
                .chain(0..first)
                .take_while(|slot| table_used.add(slot / 32).read() >> (slot % 32) & 1 == 1)
                .find(|&slot| std::ptr::eq(table_keys.add(slot).read(), tensor))
                .map_or(0, |slot| usize::try_from(use_counts.add(slot).read()).unwrap_or(0))
        }
    }
}
