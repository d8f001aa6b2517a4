//! A Rust device as a table.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use axletree_core::backend::Device;
use axletree_core::{BufferType, Error, ErrorKind, Support};

use super::buffer::{self, ExportedType};
use super::{Features, Owned, borrow, done, give, stream};
use crate::message::{answer, c_string, caught};
use crate::raw::{AXLETREE_KIND_SOFTWARE, AXLETREE_SUPPORT_NO, AXLETREE_SUPPORT_OFFLOAD, AXLETREE_SUPPORT_YES};
use crate::raw::{AxletreeBufferType, AxletreeDevice, AxletreeMessage, AxletreeNode, AxletreeStatus};
use crate::sized::SizePrefixed;
use crate::{KINDS, node};

pub(super) struct Exported {
    pub(super) table: AxletreeDevice,
    _strings: [Option<CString>; 3],
    _features: Features,
    _list: Vec<*const AxletreeBufferType>,
    _buffer_types: Vec<Owned<ExportedType>>,
    device: Arc<dyn Device>,
}

pub(super) fn export(device: Arc<dyn Device>) -> Owned<Exported> {
    let info = device.info();
    let strings = [Some(info.name), Some(info.description), info.physical_id].map(|text| text.as_deref().map(c_string));
    let [name, description, physical_id] = strings.each_ref().map(|text| text.as_ref().map_or(null(), |s| s.as_ptr()));
    let features = Features::new(&info.features);
    let address = |memory: &Owned<ExportedType>| &raw const memory.get().table;
    let mut buffer_types: Vec<_> = device.buffer_types().into_iter().map(buffer::export).collect();
    let list: Vec<_> = buffer_types.iter().map(address).chain([null()]).collect();
    let pinned = device.pinned_buffer_type().map(buffer::export);
    let table = AxletreeDevice {
        size: AxletreeDevice::SIZE,
        context: null_mut(),
        name,
        description,
        physical_id,
        features: features.list.as_ptr(),
        total_memory: info.total_memory.unwrap_or(0),
        kind: KINDS.iter().find(|known| known.1 == info.kind).map_or(AXLETREE_KIND_SOFTWARE, |known| known.0),
        asynchronous: info.asynchronous,
        buffer_types: list.as_ptr(),
        supports: Some(supports),
        open: Some(open),
        free_memory: Some(free_memory),
        pinned_buffer_type: pinned.as_ref().map_or(null(), address),
        can_use: Some(can_use),
        scratch_size: Some(scratch_size),
    };
    buffer_types.extend(pinned);
    let exported =
        Exported { table, _strings: strings, _features: features, _list: list, _buffer_types: buffer_types, device };
    Owned::new(exported, |exported| &mut exported.table.context)
}

/// # Safety
/// The context is that of an exported device.
unsafe fn device<'a>(context: *mut c_void) -> &'a dyn Device {
    // SAFETY: the caller's promise.
    &*unsafe { borrow::<Exported>(context) }.device
}

unsafe extern "C" fn supports(context: *mut c_void, node: *const AxletreeNode, reason: *mut AxletreeMessage) -> u32 {
    let mut support = AXLETREE_SUPPORT_NO;
    answer(reason, || {
        // SAFETY: the context is ours, and the node the host's.
        support = match unsafe { device(context).supports(&node::decode(node, |_| Ok(0))?) } {
            Support::No(reason) => return Err(Error::new(ErrorKind::Unsupported, reason)),
            Support::Offload => AXLETREE_SUPPORT_OFFLOAD,
            _ => AXLETREE_SUPPORT_YES,
        };
        Ok(())
    });
    support
}

unsafe extern "C" fn open(
    context: *mut c_void,
    stream: *mut *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the context is ours, and `stream` has room for the result.
    answer(error, || unsafe {
        stream.write(give(stream::Exported::new(device(context).open()?)));
        Ok(())
    })
}

unsafe extern "C" fn free_memory(context: *mut c_void, bytes: *mut u64, error: *mut AxletreeMessage) -> AxletreeStatus {
    // SAFETY: the context is ours, and `bytes` has room for the result.
    answer(error, || unsafe { done(device(context).free_memory()?.map(|free| bytes.write(free)).is_some()) })
}

unsafe extern "C" fn can_use(context: *mut c_void, memory: *const AxletreeBufferType) -> bool {
    // SAFETY: the context is ours, and so is the memory unless it is null.
    caught(|| unsafe {
        let own = memory.as_ref().map(|table| borrow::<ExportedType>(table.context).handle.clone());
        Ok(device(context).can_use(&own.unwrap_or_else(BufferType::host)))
    })
    .unwrap_or(false)
}

unsafe extern "C" fn scratch_size(context: *mut c_void, node: *const AxletreeNode) -> usize {
    // SAFETY: the context is ours, and the node the host's.
    caught(|| unsafe { Ok(device(context).scratch_size(&node::decode(node, |_| Ok(0))?)) }).unwrap_or(0)
}
