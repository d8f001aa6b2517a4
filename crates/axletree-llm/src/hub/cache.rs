//! One repository's folder in the hub's cache: `refs/<revision>` names a commit, and `snapshots/<commit>` holds its
//! files.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use axletree_core::{Cancel, Error, ErrorKind, Result};

use super::http::{POLL, sleep};
use super::name::{MAIN, Name};
use crate::errors::invalid_input;

pub(super) struct RepositoryCache<'a> {
    folder: PathBuf,
    revision: &'a str,
    /// The start of the names of our own refs, which keep a download usable after its revision has moved on.
    our_ref: String,
}

impl<'a> RepositoryCache<'a> {
    pub(super) fn new(cache: &Path, Name { repository, revision, .. }: &'a Name) -> Self {
        let folder = cache.join(format!("models--{}", repository.replace('/', "--")));
        let our_ref =
            if revision == MAIN { "axletree-".into() } else { format!("{}@axletree-", revision.replace('/', "--")) };
        RepositoryCache { folder, revision, our_ref }
    }

    pub(super) fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        inside(&self.folder.join("snapshots"), commit)
    }

    /// The snapshot of the revision, and then those of our earlier downloads of it.
    pub(super) fn snapshots(&self) -> impl Iterator<Item = PathBuf> {
        let refs = self.folder.join("refs");
        let ours = names_in(&refs).filter(|name| name.starts_with(&self.our_ref));
        let names = [self.revision.to_owned()].into_iter().chain(ours);
        let commits = names.filter_map(move |name| fs::read_to_string(inside(&refs, &name).ok()?).ok());
        // The revision may itself be a commit.
        commits.chain([self.revision.to_owned()]).filter_map(|commit| self.snapshot(commit.trim()).ok())
    }

    pub(super) fn set_current(&self, commit: &str) -> Result<()> {
        for name in
            [&format!("{}{commit}", self.our_ref), self.revision].into_iter().filter(|_| commit != self.revision)
        {
            let path = inside(&self.folder.join("refs"), name)?;
            create_parent(&path)?;
            fs::write(&path, commit).map_err(|error| unwritable(&path, &error))?;
        }
        Ok(())
    }
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// Its files, down to `depth` folders. Repositories keep large models in folders.
pub(super) fn files_in(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for name in names_in(folder) {
        let inner = if depth > 0 { files_in(&folder.join(&name), depth - 1) } else { Vec::new() };
        files.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
        files.push(name);
    }
    files
}

/// A file that is being downloaded, and that no other process is. It takes its real name only when it is whole.
pub(super) struct Partial {
    file: File,
    path: PathBuf,
    target: PathBuf,
    len: u64,
}

impl Partial {
    pub(super) fn path_for(target: &Path) -> PathBuf {
        target.with_added_extension("incomplete")
    }

    /// `None` if `target` exists, perhaps after a wait for the process that was downloading it.
    pub(super) fn claim(target: &Path, cancel: &Cancel) -> Result<Option<Partial>> {
        let (path, mut has_waited) = (Partial::path_for(target), false);
        let failed = |error| unwritable(&path, &error);
        create_parent(target)?;
        while !target.exists() {
            // Not opened for appending, which on Windows gives no right to truncate.
            let mut file = File::options().create(true).write(true).truncate(false).open(&path).map_err(failed)?;
            match file.try_lock() {
                // Its last holder may have just renamed or removed it.
                Ok(()) if target.exists() || !path.exists() => {}
                Ok(()) => {
                    let len = file.seek(SeekFrom::End(0)).map_err(failed)?;
                    return Ok(Some(Partial { file, path, target: target.to_owned(), len }));
                }
                Err(TryLockError::WouldBlock) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::warn!("waiting for another download of {}", target.display());
                    }
                    sleep(POLL, cancel)?;
                }
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Ok(None)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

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

    pub(super) fn finish(self) -> Result<()> {
        self.file
            .sync_all()
            .and_then(|()| fs::rename(&self.path, &self.target))
            .map_err(|error| unwritable(&self.path, &error))
    }

    /// Leaves what can be resumed, and no empty file.
    pub(super) fn abandon(self) {
        if self.len == 0 {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Refuses to start on `bytes` that the disk cannot hold. Some network file systems cannot say.
pub(super) fn check_room(folder: &Path, bytes: u64) -> Result<()> {
    let free = folder.ancestors().find_map(|folder| fs4::statvfs(folder).ok()).filter(|disk| disk.total_space() > 0);
    match free.map(|disk| disk.available_space()) {
        Some(free) if free < bytes => {
            Err(unwritable(folder, &format!("the download needs {bytes} bytes of disk space, and {free} are free")))
        }
        _ => Ok(()),
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error: io::Error| unwritable(path, &error))
}

fn unwritable(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    let remedy = "make room, or set HF_HUB_CACHE to another folder";
    Error::new(ErrorKind::Io, format!("cannot write to the cache at {}: {cause}; {remedy}", path.display()))
}

/// Names come from the server, so they must not lead out of `folder`.
pub(super) fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| folder.join(name)).ok_or_else(|| invalid_input(format!("{name:?} is not a usable file name")))
}
