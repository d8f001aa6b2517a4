//! The same requests on other systems, where threads are left to the scheduler.

use std::io;

pub(crate) enum Pinned {}

impl Pinned {
    pub(crate) fn for_good(self) {}
}

pub(crate) fn pin(_: &[usize]) -> io::Result<Pinned> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn set_priority(_: i32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn current_cpu() -> Option<usize> {
    None
}

/// The physical cores of the fastest kind.
#[cfg(target_vendor = "apple")]
pub(crate) fn fast_cores() -> Option<usize> {
    let (name, mut cores, mut size) = (c"hw.perflevel0.physicalcpu", 0_i32, size_of::<i32>());
    // SAFETY: the value has the size given, and nothing is set.
    let result =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut cores).cast(), &mut size, std::ptr::null_mut(), 0) };
    cores.try_into().ok().filter(|_| result == 0)
}

/// The physical cores of the fastest kind.
#[cfg(windows)]
pub(crate) fn fast_cores() -> Option<usize> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetLogicalProcessorInformationEx(relation: i32, records: *mut u64, size: &mut u32) -> i32;
    }
    const PROCESSOR_CORE: i32 = 0;
    let mut size = 0;
    // SAFETY: the first call only reports the size, and the second has that much room.
    let words = unsafe {
        GetLogicalProcessorInformationEx(PROCESSOR_CORE, std::ptr::null_mut(), &mut size);
        let mut words = vec![0_u64; (size as usize).div_ceil(8)];
        (GetLogicalProcessorInformationEx(PROCESSOR_CORE, words.as_mut_ptr(), &mut size) != 0).then_some(words)?
    };
    // A core's record has its size in bytes 4 to 7, and in byte 9 its efficiency class, which is higher for faster.
    let (mut rest, mut classes): (&[u8], _) = (bytemuck::cast_slice(&words), Vec::new());
    while let [_, _, _, _, a, b, c, d, _, class, ..] = *rest {
        classes.push(class);
        rest = rest.get((u32::from_le_bytes([a, b, c, d]) as usize).max(1)..)?;
    }
    let fastest = classes.iter().max()?;
    Some(classes.iter().filter(|class| *class == fastest).count())
}

#[cfg(not(any(target_vendor = "apple", windows)))]
pub(crate) fn fast_cores() -> Option<usize> {
    None
}

pub(crate) fn page_size() -> usize {
    4096
}

pub(crate) fn move_pages(_: &[usize], _: &[i32]) {}

/// Writes only where something is not zero yet, so that an unused context is never made dirty.
///
/// # Safety
/// The bytes are initialized, with exclusive access.
pub(crate) unsafe fn zero(start: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the bytes.
    let pages = unsafe { std::slice::from_raw_parts_mut(start, len) }.chunks_mut(page_size());
    pages.filter(|page| page.iter().fold(0, |any, byte| any | byte) != 0).for_each(|page| page.fill(0));
}
