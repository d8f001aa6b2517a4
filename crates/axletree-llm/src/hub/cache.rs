//! One repository's folder in the hub's cache: `refs/main` names a commit, and `snapshots/<commit>` holds its files.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use axletree_core::{Error, ErrorKind, Result};

use crate::errors::invalid_input;

const OUR_REF: &str = "axletree-";

pub(super) struct RepositoryCache(PathBuf);

impl RepositoryCache {
    pub(super) fn new(cache: &Path, repository: &str) -> Self {
        RepositoryCache(cache.join(format!("models--{}", repository.replace('/', "--"))))
    }

    pub(super) fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        inside(&self.0.join("snapshots"), commit)
    }

    /// The snapshot of `main`, and then those of our earlier downloads, each with its files.
    pub(super) fn snapshots(&self) -> impl Iterator<Item = (PathBuf, Vec<String>)> {
        let ours = names_in(&self.0.join("refs")).filter(|name| name.starts_with(OUR_REF));
        ["main".to_owned()].into_iter().chain(ours).filter_map(|name| {
            let snapshot = self.snapshot(fs::read_to_string(self.0.join("refs").join(name)).ok()?.trim()).ok()?;
            Some((snapshot.clone(), files_in(&snapshot)))
        })
    }

    /// The second ref keeps this download usable after `main` has moved on.
    pub(super) fn set_current(&self, commit: &str) -> Result<()> {
        let refs = self.0.join("refs");
        fs::create_dir_all(&refs)
            .and_then(|()| fs::write(refs.join(format!("{OUR_REF}{commit}")), commit))
            .and_then(|()| fs::write(refs.join("main"), commit))
            .map_err(|error| unwritable(&refs, &error))
    }
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// Repositories keep large models one folder down.
fn files_in(snapshot: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for name in names_in(snapshot) {
        files.extend(names_in(&snapshot.join(&name)).map(|inner| format!("{name}/{inner}")));
        files.push(name);
    }
    files
}

/// A file that is being downloaded.
pub(super) struct Partial {
    file: File,
    path: PathBuf,
    len: u64,
}

impl Partial {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn clear(&mut self) -> Result<()> {
        if std::mem::take(&mut self.len) > 0 {
            self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(|error| unwritable(&self.path, &error))?;
        }
        Ok(())
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|error| unwritable(&self.path, &error))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    let remedy = "make room, or set HF_HUB_CACHE to another folder";
    Error::new(ErrorKind::Io, format!("cannot write to the cache at {}: {error}; {remedy}", path.display()))
}

/// Has `complete` append to a partial file, which takes its real name only when it is whole.
pub(super) fn store(snapshot: &Path, name: &str, complete: impl FnOnce(&mut Partial) -> Result<()>) -> Result<()> {
    let path = inside(snapshot, name)?;
    if path.exists() {
        return Ok(());
    }
    let partial_path = path.with_added_extension("incomplete");
    let failed = |error| unwritable(&partial_path, &error);
    fs::create_dir_all(path.parent().unwrap_or(snapshot)).map_err(failed)?;
    // Not opened for appending, which on Windows gives no right to truncate.
    let mut file = File::options().create(true).write(true).truncate(false).open(&partial_path).map_err(failed)?;
    file.lock().map_err(failed)?;
    // Another process may have held the lock, and finished.
    if !path.exists() {
        let len = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let mut partial = Partial { file, path: partial_path.clone(), len };
        complete(&mut partial)?;
        partial.file.sync_all().and_then(|()| fs::rename(&partial_path, &path)).map_err(failed)?;
    }
    Ok(())
}

/// Names come from the server, so they must not lead out of `folder`.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| folder.join(name)).ok_or_else(|| invalid_input(format!("{name:?} is not a usable file name")))
}
