//! Finds libraries, and chooses among them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt, fs, io};

use axletree_core::backend::{Backend, Device};
use axletree_core::{Error, ErrorKind, Registry, Result};

use crate::library::{Opened, Started};
use crate::names::Family;
use crate::stock::StockBackend;
use crate::{Candidate, Fate};

const UNSUPPORTED: &str = "it cannot run on this machine; use another build of it";
const RPC_FILE: &str = if cfg!(windows) { "ggml-rpc.dll" } else { "libggml-rpc.so" };

type Screen = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;

/// Backends that are loaded from shared libraries, and a record of every library that was considered.
///
/// Loading a library runs its code, with all the rights of the program. One that cannot be loaded never stops the
/// others. No file is considered twice, under whatever name.
///
/// ```
/// let mut plugins = axletree_plugin::Plugins::new();
/// plugins.load_all();
/// plugins.candidates().for_each(|candidate| println!("{candidate}"));
/// let registry = plugins.register(axletree_core::Registry::new());
/// ```
#[derive(Default)]
pub struct Plugins {
    screen: Option<Screen>,
    searched: Vec<PathBuf>,
    entries: Vec<Entry>,
    servers: Vec<StockBackend>,
}

struct Entry {
    candidate: Candidate,
    /// The path without links.
    identity: PathBuf,
    family: Option<Family>,
    backend: Option<Started>,
}

impl Plugins {
    /// Nothing is loaded yet.
    pub fn new() -> Plugins {
        Plugins::default()
    }

    /// Asks `screen` before opening any file. An error becomes the reason that the file [failed](Fate::Failed).
    #[must_use]
    pub fn screen(self, screen: impl Fn(&Path) -> Result<()> + Send + Sync + 'static) -> Plugins {
        Plugins { screen: Some(Box::new(screen)), ..self }
    }

    /// Loads from the files and folders in `AXLETREE_BACKEND_PATH` and `GGML_BACKEND_PATH`, the executable's folder,
    /// and `axletree/backends` in the user's data folder. The working directory is not searched.
    pub fn load_all(&mut self) {
        let listed = env::var_os("AXLETREE_BACKEND_PATH").map(|list| env::split_paths(&list).collect::<Vec<_>>());
        let named = listed.into_iter().flatten().chain(env::var_os("GGML_BACKEND_PATH").map(PathBuf::from));
        let mut folders = Vec::new();
        for path in named.filter(|path| !path.as_os_str().is_empty()) {
            if path.is_dir() {
                folders.push(path);
            } else {
                // Its candidate keeps the error.
                let _ = self.load_file(path);
            }
        }
        folders.extend(env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned())));
        folders.extend(dirs::data_dir().map(|data| data.join("axletree").join("backends")));
        let mut files = Vec::new();
        for folder in folders {
            match self.list(&folder) {
                Ok(listed) => files.extend(listed),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => _ = self.note(&folder, None, Fate::Failed, format_args!("it cannot be listed: {error}")),
            }
        }
        self.load_best(files);
    }

    /// Loads the best build of each backend in a folder: of the files `libaxletree-NAME[-VARIANT].so` and
    /// `libggml-NAME[-VARIANT].so` with one name, the one with the highest score that starts. It fails only if the
    /// folder cannot be listed.
    pub fn load_folder(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let files = self.list(folder.as_ref()).map_err(|error| io_error(error).context(folder.as_ref().display()))?;
        self.load_best(files);
        Ok(())
    }

    /// Loads one library, whatever its name. It fails unless the library ends up [loaded](Fate::Loaded).
    pub fn load_file(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = absolute(path.as_ref());
        self.note_searched(&path);
        // A failure is tried again, since its cause may have been put right.
        let identity = identity(&path);
        self.entries.retain(|entry| entry.identity != identity || entry.backend.is_some());
        if self.entries.iter().any(|entry| entry.identity == identity) {
            return Ok(());
        }
        let refusal = |reason: &str| Error::new(ErrorKind::Unsupported, reason);
        let result = if [&path, &identity].iter().any(|path| Family::of(path) == Some(Family::LlamaPlugin)) {
            Err(refusal(&self.ignore(&path, &Family::LlamaPlugin).candidate.detail))
        } else {
            self.open(&path).and_then(|(library, score)| match score {
                Some(0) => Err(refusal(&self.note(&path, score, Fate::Failed, UNSUPPORTED).candidate.detail)),
                _ => self.start(&path, library, score),
            })
        };
        result.map_err(|error| error.context(path.display()))
    }

    /// Adds the devices of the stock ggml RPC server at `host:port`. ggml's RPC library must have been loaded.
    ///
    /// The protocol has no authentication or encryption. If the server dies, ggml ends this process: see
    /// [`on_fatal_error`](crate::on_fatal_error).
    pub fn connect(&mut self, server: &str) -> Result<()> {
        let rpc = self.entries.iter().find_map(|entry| match &entry.backend {
            Some(Started::Stock(library, backend)) if backend.name() == "ggml:RPC" => Some(library),
            _ => None,
        });
        let rpc = rpc.ok_or_else(|| {
            let family = Family::of(Path::new(RPC_FILE));
            let tried = self.entries.iter().filter(|entry| family.is_some() && entry.family == family);
            let tried: String = tried.map(|entry| format!(" ({})", entry.candidate)).collect();
            let remedy = format!("add llama.cpp's {RPC_FILE} to AXLETREE_BACKEND_PATH");
            Error::new(ErrorKind::NotFound, format_args!("{server} needs ggml's RPC backend{tried}; {remedy}"))
        })?;
        self.servers.push(rpc.connect(server)?);
        Ok(())
    }

    /// Lets go of a loaded library, and says whether it was one.
    ///
    /// Its backend is released, and the file closed, once no registry, device, buffer or stream uses it. The code of
    /// stock libraries and of Rust plugins stays in memory even then, since they may have threads running.
    pub fn unload(&mut self, path: impl AsRef<Path>) -> bool {
        let identity = identity(&absolute(path.as_ref()));
        let mut loaded = self.entries.iter_mut().filter(|entry| entry.backend.is_some());
        let Some(entry) = loaded.find(|entry| entry.identity == identity) else { return false };
        (entry.backend, entry.candidate.fate) = (None, Fate::Unloaded);
        true
    }

    /// The files and folders that were searched.
    pub fn searched(&self) -> &[PathBuf] {
        &self.searched
    }

    /// Every library that was considered.
    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.entries.iter().map(|entry| &entry.candidate)
    }

    /// Adds the loaded backends to a registry. Libraries that failed, or that were unsupported with no other build to
    /// take their place, are among its [`skipped`](Registry::skipped).
    #[must_use]
    pub fn register(&self, registry: Registry) -> Registry {
        let registry = self.entries.iter().fold(registry, |registry, entry| {
            let Candidate { path, fate, detail, .. } = &entry.candidate;
            let is_missed =
                *fate == Fate::Failed || (*fate == Fate::Unsupported && self.winner(&entry.family).is_none());
            match &entry.backend {
                Some(backend) => backend.register(registry),
                None if is_missed => registry.with(Missed { name: path.display().to_string(), reason: detail.clone() }),
                None => registry,
            }
        });
        self.servers.iter().cloned().fold(registry, Registry::with)
    }

    fn list(&mut self, folder: &Path) -> io::Result<Vec<(Family, PathBuf)>> {
        let folder = absolute(folder);
        self.note_searched(&folder);
        let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let mut files: Vec<_> = paths.into_iter().filter_map(|path| Some((Family::of(&path)?, path))).collect();
        files.sort();
        Ok(files)
    }

    fn load_best(&mut self, files: Vec<(Family, PathBuf)>) {
        let mut seen: Vec<PathBuf> = self.entries.iter().map(|entry| entry.identity.clone()).collect();
        let mut families = BTreeMap::<Family, Vec<PathBuf>>::new();
        for (family, path) in files {
            let identity = identity(&path);
            if !seen.contains(&identity) {
                seen.push(identity);
                families.entry(family).or_default().push(path);
            }
        }
        for (family, paths) in families {
            match family {
                Family::LlamaPlugin | Family::OtherGgml => paths.iter().for_each(|path| _ = self.ignore(path, &family)),
                _ => self.load_family(&Some(family), paths),
            }
        }
    }

    fn load_family(&mut self, family: &Option<Family>, paths: Vec<PathBuf>) {
        let mut usable = Vec::new();
        for path in paths {
            if let Some(winner) = self.winner(family) {
                self.supersede(&path, None, &winner);
                continue;
            }
            match self.open(&path) {
                Ok((_, Some(0))) => _ = self.note(&path, Some(0), Fate::Unsupported, UNSUPPORTED),
                Ok((library, score)) => usable.push((path, library, score)),
                Err(_) => {}
            }
        }
        // A build without a score comes last, and ties go to the first that was found.
        usable.sort_by_key(|&(_, _, score)| Reverse(score));
        for (path, library, score) in usable {
            match self.winner(family) {
                Some(winner) => _ = self.supersede(&path, score, &winner),
                None => _ = self.start(&path, library, score),
            }
        }
    }

    /// The loaded build of a backend.
    fn winner(&self, family: &Option<Family>) -> Option<PathBuf> {
        let entry = self.entries.iter().find(|entry| entry.backend.is_some() && entry.family == *family)?;
        Some(entry.candidate.path.clone())
    }

    /// Opens and scores a file, or notes why not.
    fn open(&mut self, path: &Path) -> Result<(Opened, Option<u32>)> {
        let opened = fs::metadata(path).map_err(io_error).and_then(|file| {
            // Opening a pipe would wait for ever.
            if !file.is_file() {
                return Err(Error::new(ErrorKind::InvalidInput, "it is not a file"));
            }
            self.screen.iter().try_for_each(|screen| screen(path))?;
            Opened::new(path)
        });
        let library = opened.inspect_err(|error| _ = self.note(path, None, Fate::Failed, error))?;
        let score = library.score();
        Ok((library, score))
    }

    /// Starts a backend, and notes how that went.
    fn start(&mut self, path: &Path, library: Opened, score: Option<u32>) -> Result<()> {
        let backend = library.start().inspect_err(|error| _ = self.note(path, score, Fate::Failed, error))?;
        let is_twin = |entry: &&Entry| entry.backend.as_ref().is_some_and(|loaded| loaded.name() == backend.name());
        if let Some(twin) = self.entries.iter().find(is_twin).map(|twin| twin.candidate.path.clone()) {
            return Err(Error::new(ErrorKind::InvalidInput, &self.supersede(path, score, &twin).candidate.detail));
        }
        let name = backend.name().to_owned();
        self.note(path, score, Fate::Loaded, name).backend = Some(backend);
        Ok(())
    }

    fn supersede(&mut self, path: &Path, score: Option<u32>, winner: &Path) -> &Entry {
        self.note(path, score, Fate::Superseded, format_args!("{} is used in its place", winner.display()))
    }

    fn ignore(&mut self, path: &Path, family: &Family) -> &Entry {
        let reason = match family {
            Family::LlamaPlugin => "it is Axletree's plugin for llama.cpp, whose backends are built in",
            _ => "ggml has no backend of this name; to try it, name the file in AXLETREE_BACKEND_PATH",
        };
        self.note(path, None, Fate::Ignored, reason)
    }

    fn note(&mut self, path: &Path, score: Option<u32>, fate: Fate, detail: impl fmt::Display) -> &mut Entry {
        let candidate = Candidate { path: path.into(), score, fate, detail: detail.to_string() };
        self.entries.push_mut(Entry { candidate, identity: identity(path), family: Family::of(path), backend: None })
    }

    fn note_searched(&mut self, path: &Path) {
        if !self.searched.iter().any(|searched| searched == path) {
            self.searched.push(path.into());
        }
    }
}

impl fmt::Debug for Plugins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.candidates()).finish()
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

fn io_error(error: io::Error) -> Error {
    Error::new(if error.kind() == io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io }, error)
}

/// Stands in a registry for a library that could not be loaded.
struct Missed {
    name: String,
    reason: String,
}

impl Backend for Missed {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> Vec<Result<Arc<dyn Device>>> {
        vec![Err(Error::new(ErrorKind::Backend, &self.reason))]
    }
}
