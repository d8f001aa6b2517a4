//! Keeps a copy of the weights from costing more memory than the host's own file, or from escaping `--mlock`.

use std::ops::Range;

const HUGE_PAGE: usize = 2 << 20;

/// The addresses of a shared, read-only mapping of a file, whose pages can be had again.
pub(super) struct MappedFile(Range<usize>);

impl MappedFile {
    /// `set_tensor` may as well be handed the host's heap.
    pub(super) fn holding(bytes: &[u8]) -> Option<MappedFile> {
        let addresses = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let maps = std::fs::read("/proc/self/maps").ok()?;
        String::from_utf8_lossy(&maps).lines().find_map(|line| MappedFile::parse(line, &addresses))
    }

    fn parse(mapping: &str, within: &Range<usize>) -> Option<MappedFile> {
        let [range, "r--s", _, _, inode] = *mapping.split(' ').collect::<Vec<_>>().first_chunk()? else { return None };
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        Some(MappedFile(start?..end?))
            .filter(|file| inode != "0" && file.0.start <= within.start && within.end <= file.0.end)
    }

    /// Takes these bytes out of resident memory, with the neighbours that a fault may have brought in beside them.
    ///
    /// # Safety
    /// The mapping still exists, and holds the bytes.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) unsafe fn release(&self, bytes: &[u8]) {
        let start = (bytes.as_ptr().addr() / HUGE_PAGE * HUGE_PAGE).max(self.0.start);
        let end = (bytes.as_ptr().addr() + bytes.len()).next_multiple_of(HUGE_PAGE).min(self.0.end);
        #[cfg(target_os = "linux")]
        // SAFETY: the pages come back from the file with the same contents. Locked ones are refused, and stay.
        unsafe {
            libc::madvise(bytes.as_ptr().with_addr(start).cast_mut().cast(), end - start, libc::MADV_DONTNEED)
        };
    }
}

/// Whether the host has been asked to lock its model in memory, which it does not tell a backend.
pub(super) fn host_locks_memory() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let locked = status.lines().find_map(|line| line.strip_prefix("VmLck:")?.split_whitespace().next());
    locked.is_some_and(|kilobytes| kilobytes != "0") || std::env::args_os().any(|argument| argument == "--mlock")
}

#[cfg_attr(not(unix), expect(unused_variables))]
pub(super) fn lock(memory: &axletree_core::HostMemory) -> std::io::Result<()> {
    cfg_select! {
        // SAFETY: locking changes no byte.
        unix => if unsafe { libc::mlock(memory.as_ptr().cast(), memory.size()) } == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) },
        _ => Err(std::io::ErrorKind::Unsupported.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shared_read_only_file_counts() {
        let counts = |line| MappedFile::parse(line, &(0x2000..0x3000)).is_some();
        assert!(counts("1000-3000 r--s 00000000 fe:00 917 /models/a b.gguf"));
        assert!(!counts("1000-2fff r--s 00000000 fe:00 917 /models/a.gguf"));
        assert!(!counts("1000-3000 r--p 00000000 fe:00 917 /models/a.gguf"));
        assert!(!counts("1000-3000 rw-s 00000000 fe:00 917 /models/a.gguf"));
        assert!(!counts("1000-3000 r--s 00000000 00:00 0"));
        assert!(MappedFile::holding(&vec![1; 1 << 20]).is_none());
    }
}
