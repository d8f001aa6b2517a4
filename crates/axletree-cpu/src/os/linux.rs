//! What the backend asks of Linux about threads and pages.

use std::io;
use std::ptr::null_mut;

fn checked(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Gives the thread its earlier CPUs back when dropped.
pub(crate) struct Pinned(Option<libc::cpu_set_t>);

impl Pinned {
    pub(crate) fn for_good(mut self) {
        self.0 = None;
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the set has the size given.
        self.0.inspect(|before| _ = unsafe { libc::sched_setaffinity(0, size_of_val(before), before) });
    }
}

/// Keeps the calling thread on these CPUs.
pub(crate) fn pin(cpus: &[usize]) -> io::Result<Pinned> {
    // SAFETY: zeros are the empty set, each CPU is within it, and the sets have the size given.
    unsafe {
        let [mut before, mut set]: [libc::cpu_set_t; 2] = std::mem::zeroed();
        cpus.iter().filter(|&&cpu| cpu < 8 * size_of_val(&before)).for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        checked(libc::sched_getaffinity(0, size_of_val(&before), &mut before))?;
        checked(libc::sched_setaffinity(0, size_of_val(&set), &set))?;
        Ok(Pinned(Some(before)))
    }
}

/// Gives the calling thread the policy that ggml's level stands for.
pub(crate) fn set_priority(level: i32) -> io::Result<()> {
    // SAFETY: zeros are valid parameters, and the thread is alive.
    let failure = unsafe {
        let (policy, mut parameters): (_, libc::sched_param);
        parameters = std::mem::zeroed();
        (policy, parameters.sched_priority) = match level {
            ..0 => (libc::SCHED_BATCH, 0),
            0 => (libc::SCHED_OTHER, 0),
            1 => (libc::SCHED_FIFO, 40),
            2 => (libc::SCHED_FIFO, 80),
            3.. => (libc::SCHED_FIFO, 90),
        };
        libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters)
    };
    if failure == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(failure)) }
}

pub(crate) fn current_cpu() -> Option<usize> {
    // SAFETY: it takes no arguments.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

/// `threads` reads more than this from sysfs.
pub(crate) fn fast_cores() -> Option<usize> {
    None
}

pub(crate) fn page_size() -> usize {
    // SAFETY: the name is valid.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Leaves the pages alone if the user has chosen a policy, as with `numactl --interleave`.
pub(crate) fn move_pages(pages: &[usize], nodes: &[i32]) {
    const MPOL_MF_MOVE: libc::c_long = 2;
    let (mut policy, mut statuses, none) = (0, vec![0_i32; pages.len()], null_mut::<u8>());
    assert_eq!(pages.len(), nodes.len());
    // SAFETY: the arrays have the length given, and a page's contents move with it.
    unsafe {
        if libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, 0_usize, none, 0_usize) == 0 && policy == 0 {
            libc::syscall(
                libc::SYS_move_pages,
                0_usize,
                pages.len(),
                pages.as_ptr(),
                nodes.as_ptr(),
                statuses.as_mut_ptr(),
                MPOL_MF_MOVE,
            );
        }
    }
}

/// Zeroes memory without making any more of it resident, so that an unused context costs nothing.
///
/// # Safety
/// The bytes are private anonymous memory that starts on a page, with exclusive access.
pub(crate) unsafe fn zero(start: *mut u8, len: usize) {
    const PAGES: usize = 512;
    let (page, mut residency) = (page_size(), [0; PAGES]);
    for offset in (0..len).step_by(PAGES * page) {
        // SAFETY: the chunk is within the bytes, and is dropped only if it is whole pages, which come back as zeros.
        unsafe {
            let (chunk, len) = (start.add(offset), (len - offset).min(PAGES * page));
            // What is resident stays so, because a fault costs more than the writing.
            let is_dropped = len == PAGES * page
                && libc::mincore(chunk.cast(), len, residency.as_mut_ptr()) == 0
                && residency.iter().any(|state| state & 1 == 0)
                && libc::madvise(chunk.cast(), len, libc::MADV_DONTNEED) == 0;
            if !is_dropped {
                chunk.write_bytes(0, len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use axletree_core::HostMemory;

    use super::*;

    #[test]
    fn zeroing_clears_what_was_written_and_touches_nothing_else() {
        let len = (64 << 20) + 100;
        let memory = HostMemory::zeroed(len).unwrap();
        let written = [0, 5 << 20, len - 1];
        let mut residency = vec![0; len.div_ceil(page_size())];
        // SAFETY: the memory is ours, and all offsets are within it.
        unsafe {
            written.iter().for_each(|&at| memory.as_ptr().add(at).write(7));
            zero(memory.as_ptr(), len);
            checked(libc::mincore(memory.as_ptr().cast(), len, residency.as_mut_ptr())).unwrap();
            assert_eq!(written.map(|at| memory.as_ptr().add(at).read()), [0; 3]);
        }
        assert!(residency.iter().filter(|state| *state & 1 == 1).count() < residency.len() / 4);
    }
}
