//! A read-only view of a file.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use axletree_core::Result;
use memmap2::Mmap;

use crate::errors::{invalid_input, io_error};

#[derive(Debug)]
pub(crate) struct MappedFile {
    path: PathBuf,
    map: Mmap,
}

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        if path.exists() && !path.is_file() {
            return Err(invalid_input(format!("{} is a folder, pipe or device, not a file", path.display())));
        }
        let file = File::open(path).map_err(|error| io_error("open", path, &error))?;
        // SAFETY: the mapping is read-only. As with any mapped file, other programs must leave it alone while it is
        // open, which `ModelFile` documents.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| io_error("map", path, &error))?;
        Ok(MappedFile { path: path.to_owned(), map })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Takes `range` out of this process's resident memory. Reading it again is still allowed.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub(crate) fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the pages of a read-only file mapping come back from the file with the same contents.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}
