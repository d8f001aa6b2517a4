//! A GGUF or safetensors file: mapped from disk, or only its header if it has not been downloaded.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use axletree_core::Result;
use memmap2::Mmap;

use crate::errors::{invalid_input, io_error};

const HUGE_PAGE: usize = 2 << 20;

/// Where a model's tensor files are.
pub(crate) trait Source {
    fn has(&self, path: &Path) -> bool;

    fn open(&self, path: &Path) -> Result<TensorFile>;
}

pub(crate) struct Disk;

impl Source for Disk {
    fn has(&self, path: &Path) -> bool {
        path.exists()
    }

    fn open(&self, path: &Path) -> Result<TensorFile> {
        if path.exists() && !path.is_file() {
            return Err(invalid_input(format!("{} is a folder, pipe or device, not a file", path.display())));
        }
        let file = File::open(path).map_err(|error| io_error("open", path, &error))?;
        // SAFETY: the mapping is read-only. As with any mapped file, other programs must leave it alone while it is
        // open, which `ModelFile` documents.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| io_error("map", path, &error))?;
        Ok(TensorFile { path: path.to_owned(), contents: Contents::Mapped(map) })
    }
}

#[derive(Debug)]
pub(crate) struct TensorFile {
    path: PathBuf,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    Mapped(Mmap),
    #[cfg(feature = "hub")]
    Header {
        bytes: Vec<u8>,
        file_len: u64,
    },
}

impl TensorFile {
    /// The start of a file of `file_len` bytes.
    #[cfg(feature = "hub")]
    pub(crate) fn header_only(path: &Path, bytes: Vec<u8>, file_len: u64) -> Self {
        TensorFile { path: path.to_owned(), contents: Contents::Header { bytes, file_len } }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// All that is here: the file, or its start.
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.contents {
            Contents::Mapped(map) => map,
            #[cfg(feature = "hub")]
            Contents::Header { bytes, .. } => bytes,
        }
    }

    /// The length of the whole file.
    pub(crate) fn len(&self) -> u64 {
        match &self.contents {
            Contents::Mapped(map) => map.len() as u64,
            #[cfg(feature = "hub")]
            Contents::Header { file_len, .. } => *file_len,
        }
    }

    /// Takes `range` out of this process's resident memory. Reading it again is still allowed.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub(crate) fn release(&self, range: Range<usize>) {
        match &self.contents {
            Contents::Mapped(map) => {
                // A fault may have brought in a whole huge page, with neighbours that were released before.
                let range = range.start / HUGE_PAGE * HUGE_PAGE..range.end.next_multiple_of(HUGE_PAGE).min(map.len());
                #[cfg(unix)]
                // SAFETY: the pages of a read-only file mapping come back from the file with the same contents.
                let _ =
                    unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
            }
            #[cfg(feature = "hub")]
            Contents::Header { .. } => {}
        }
    }
}
