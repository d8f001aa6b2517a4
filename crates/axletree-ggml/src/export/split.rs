//! `ggml_backend_split_buffer_type`: memory that divides each matrix's rows among our GPUs, for `-sm row`.

use std::ffi::c_int;
use std::sync::Mutex;

use axletree_core::{DeviceKind, Split};

use super::{buffer_type, device, lock, logged, registry};
use crate::abi::Word;

/// `llama_max_devices()`, the length of a host's list of shares.
const MAX_SHARES: usize = 16;

/// The split buffer types that have one device as their main one, by their shares.
#[derive(Default)]
pub(super) struct Splits(Mutex<Vec<(Vec<f32>, &'static buffer_type::Exported)>>);

impl Splits {
    pub(super) fn at(&self, address: Word) -> Option<&'static buffer_type::Exported> {
        lock(&self.0).iter().map(|known| known.1).find(|known| known.as_word() == address)
    }
}

/// As in ggml, the shares go by the order of our devices, and if there are none, by their memory. Null makes the host
/// keep matrices whole.
pub(super) unsafe extern "C" fn buffer_type(main: c_int, shares: *const f32) -> Option<&'static buffer_type::Exported> {
    let main: &'static device::Exported = registry::devices().get(usize::try_from(main).ok()?)?;
    let kind = Some(main.device.info().kind).filter(|&kind| kind < DeviceKind::Cpu)?;
    let devices = registry::devices().iter().map(|exported| &exported.device).take(MAX_SHARES).enumerate();
    // SAFETY: the host passes null, or a share for each device that it could have.
    let share = |index| if shares.is_null() { 0.0 } else { unsafe { shares.add(index).read() } };
    let peers = devices.filter(|(_, device)| device.info().kind == kind);
    let mut members: Vec<_> = peers.map(|(index, device)| (device.clone(), share(index))).collect();
    if members.iter().all(|(_, share)| *share == 0.0) {
        members.iter_mut().for_each(|(device, share)| *share = device.info().total_memory.unwrap_or(1) as f32);
    }
    let shares: Vec<f32> = members.iter().map(|(_, share)| *share).collect();
    members.retain(|(device, share)| *share != 0.0 || *device == main.device);
    if members.len() < 2 {
        return None;
    }
    let mut splits = lock(&main.splits.0);
    if let Some((_, known)) = splits.iter().find(|(known, _)| *known == shares) {
        return Some(known);
    }
    let split = logged(|| Split::new(&members, &main.device)).ok()?;
    Some(splits.push_mut((shares, buffer_type::export_split(main, split))).1)
}
