//! One repository's folder in the hub's cache: `refs/main` names a commit, and `snapshots/<commit>` holds its files.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use axletree_core::Result;

use crate::errors::{invalid_input, io_error};

pub(super) struct RepositoryCache(PathBuf);

impl RepositoryCache {
    pub(super) fn new(cache: &Path, repository: &str) -> Self {
        RepositoryCache(cache.join(format!("models--{}", repository.replace('/', "--"))))
    }

    pub(super) fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        inside(&self.0.join("snapshots"), commit)
    }

    /// The current snapshot, and the files in it and in its folders.
    pub(super) fn current(&self) -> Option<(PathBuf, Vec<String>)> {
        let snapshot = self.snapshot(fs::read_to_string(self.0.join("refs/main")).ok()?.trim()).ok()?;
        let names = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        };
        let mut files = Vec::new();
        for name in names(&snapshot) {
            files.extend(names(&snapshot.join(&name)).map(|inner| format!("{name}/{inner}")));
            files.push(name);
        }
        Some((snapshot, files))
    }

    pub(super) fn set_current(&self, commit: &str) -> Result<()> {
        let refs = self.0.join("refs");
        fs::create_dir_all(&refs)
            .and_then(|()| fs::write(refs.join("main"), commit))
            .map_err(|error| io_error("write to", &refs, &error))
    }
}

/// Has `complete` append to a partial file, which takes its real name only when it is whole.
pub(super) fn store(snapshot: &Path, name: &str, complete: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let path = inside(snapshot, name)?;
    if path.exists() {
        return Ok(());
    }
    let partial_path = path.with_added_extension("incomplete");
    let failed =
        |error| io_error("write to the cache (HF_HUB_CACHE can name another folder) at", &partial_path, &error);
    fs::create_dir_all(path.parent().unwrap_or(snapshot)).map_err(failed)?;
    let mut partial = File::options().create(true).read(true).append(true).open(&partial_path).map_err(failed)?;
    partial.lock().map_err(failed)?;
    // Another process may have held the lock, and finished.
    if !path.exists() {
        complete(&mut partial)?;
        partial.sync_all().and_then(|()| fs::rename(&partial_path, &path)).map_err(failed)?;
    }
    Ok(())
}

/// Names come from the server, so they must not lead out of `folder`.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| folder.join(name)).ok_or_else(|| invalid_input(format!("{name:?} is not a usable file name")))
}
