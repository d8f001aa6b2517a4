//! Brings one model into the cache: its configuration and headers first, and its weights only once those are accepted.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use axletree_core::Result;

use super::Hub;
use super::cache::{Partial, RepositoryCache, check_room, inside};
use super::choose::{CHECKPOINT_FILES, choose};
use super::client::{Client, Facts, Sink};
use super::verify::Expected;
use crate::errors::not_found;
use crate::files::{Disk, Source, TensorFile};
use crate::{ModelFile, checkpoint, gguf};

/// A header's length is unknown until it is read, so each request for it is four times the last.
const FIRST_HEADER_BYTES: u64 = 1 << 16;
/// Stands for the size of a file until the server tells.
const UNKNOWN_SIZE: u64 = 1 << 62;

pub(super) struct Download<'a> {
    hub: &'a Hub,
    client: Client<'a>,
    cache: &'a RepositoryCache<'a>,
    snapshot: PathBuf,
    /// The tensor files that the model has asked for, and that are not here.
    missing: RefCell<BTreeMap<String, Expected>>,
}

impl<'a> Download<'a> {
    pub(super) fn new(hub: &'a Hub, client: Client<'a>, cache: &'a RepositoryCache<'a>) -> Result<Self> {
        Ok(Download { hub, snapshot: cache.snapshot(&client.commit)?, client, cache, missing: RefCell::default() })
    }

    /// The model without its weights, and the path that will open it whole.
    pub(super) fn headers(&self, tag: Option<&str>) -> Result<(ModelFile, PathBuf)> {
        let files: Vec<&str> = self.client.files.keys().map(String::as_str).collect();
        let path = match choose(&files, tag)? {
            Some(file) => inside(&self.snapshot, file)?,
            None => self.checkpoint_files()?,
        };
        Ok((ModelFile::open_from(self, &path)?, path))
    }

    pub(super) fn weights(&self, path: &Path) -> Result<ModelFile> {
        let missing = self.missing.take();
        let lacking = |(name, expected): (&String, &Expected)| {
            let had = fs::metadata(Partial::path_for(&self.snapshot.join(name))).map_or(0, |partial| partial.len());
            expected.facts.size.unwrap_or(0).saturating_sub(had)
        };
        check_room(&self.snapshot, missing.iter().map(lacking).fold(0, u64::saturating_add))?;
        for (name, expected) in missing {
            self.store(&name, expected)?;
        }
        let file = ModelFile::open(path)?;
        self.cache.set_current(&self.client.commit).map(|()| file)
    }

    /// They all come before the weights, so that a folder that has those is complete.
    fn checkpoint_files(&self) -> Result<PathBuf> {
        for name in CHECKPOINT_FILES {
            let Some(facts) = self.client.files.get(name) else { continue };
            let expected = Expected { facts: facts.clone(), start: Vec::new() };
            if !self.is_here(name, &expected)? {
                self.store(name, expected)?;
            }
            if name == "config.json" {
                checkpoint::read_config(&self.snapshot)?;
            }
        }
        Ok(self.snapshot.clone())
    }

    /// Removes a copy that is not the hub's file, and links an earlier commit's if that is.
    fn is_here(&self, name: &str, expected: &Expected) -> Result<bool> {
        let target = inside(&self.snapshot, name)?;
        let is_right = |path: &Path| -> Result<bool> {
            Ok(path.is_file() && expected.fault(path, name, &self.hub.cancel)?.is_none())
        };
        if target.symlink_metadata().is_ok() {
            if is_right(&target)? {
                return Ok(true);
            }
            let _ = fs::remove_file(&target);
        }
        for earlier in self.cache.snapshots().filter(|_| expected.facts.sha256.is_some()) {
            let earlier = earlier.join(name);
            let link = || {
                target.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::hard_link(earlier.canonicalize()?, &target)
            };
            if is_right(&earlier)? && link().is_ok() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn store(&self, name: &str, mut expected: Expected) -> Result<()> {
        let Some(partial) = Partial::claim(&inside(&self.snapshot, name)?, &self.hub.cancel)? else { return Ok(()) };
        let mut sink = Reporting { partial, name, hub: self.hub };
        match self.complete(&mut sink, &mut expected) {
            Ok(()) => sink.partial.finish(),
            Err(error) => {
                sink.partial.abandon();
                Err(error.context(name))
            }
        }
    }

    fn complete(&self, sink: &mut Reporting<'_>, expected: &mut Expected) -> Result<()> {
        loop {
            let is_resumed = sink.len() > 0;
            self.client.fetch(sink.name, sink, None, &mut expected.facts)?;
            let Some(fault) = expected.fault(sink.partial.path(), sink.name, &self.hub.cancel)? else { return Ok(()) };
            sink.clear()?;
            // The fault may have been in what an earlier run left.
            if !is_resumed {
                return Err(super::http::failed(format!("{fault}, so it was not kept; try again")));
            }
        }
    }

    fn listed(&self, path: &Path) -> Option<(&String, &Facts)> {
        self.client.files.iter().find(|(name, _)| self.snapshot.join(name) == path)
    }

    fn header(&self, name: &str, mut facts: Facts) -> Result<Expected> {
        let (mut start, mut end) = (Vec::new(), FIRST_HEADER_BYTES);
        loop {
            self.client.fetch(name, &mut start, Some(end), &mut facts).map_err(|error| error.context(name))?;
            if (start.len() as u64) < end
                || !(gguf::Header::continues_past(&start) || checkpoint::header_continues_past(&start))
            {
                return Ok(Expected { facts, start });
            }
            end = 4 * start.len() as u64;
        }
    }
}

impl Source for Download<'_> {
    fn has(&self, path: &Path) -> bool {
        self.listed(path).is_some()
    }

    fn open(&self, path: &Path) -> Result<TensorFile> {
        let (name, facts) =
            self.listed(path).ok_or_else(|| not_found(format!("the repository lacks {}", path.display())))?;
        let mut missing = self.missing.borrow_mut();
        if !missing.contains_key(name) {
            let expected = self.header(name, facts.clone())?;
            if self.is_here(name, &expected)? {
                return Disk.open(path);
            }
            missing.insert(name.clone(), expected);
        }
        let Expected { facts, start } = &missing[name];
        Ok(TensorFile::header_only(path, start.clone(), facts.size.unwrap_or(UNKNOWN_SIZE)))
    }
}

/// A partial file that tells the hub's user of its progress.
struct Reporting<'a> {
    partial: Partial,
    name: &'a str,
    hub: &'a Hub,
}

impl Sink for Reporting<'_> {
    fn len(&self) -> u64 {
        self.partial.len()
    }

    fn clear(&mut self) -> Result<()> {
        self.partial.clear()
    }

    fn append(&mut self, bytes: &[u8], size: Option<u64>) -> Result<()> {
        self.partial.append(bytes)?;
        (self.hub.progress)(self.name, self.len(), size.unwrap_or(0));
        Ok(())
    }
}
