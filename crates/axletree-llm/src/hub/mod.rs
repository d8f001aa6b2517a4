//! Models by their name on the Hugging Face hub, kept in the cache that its other clients use.

mod cache;
mod choose;
mod client;
mod download;
mod http;
mod name;
mod verify;

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use axletree_core::{Cancel, Error, ErrorKind, Result};

use crate::errors::not_found;
use crate::{ModelFile, read_text};
use cache::{RepositoryCache, files_in};
use choose::choose;
use client::Client;
use download::Download;
use name::Name;

type Progress = dyn Fn(&str, u64, u64) + Send + Sync;
type Screen = dyn Fn(&ModelFile) -> Result<()> + Send + Sync;

/// How deep in a snapshot's folders a model is looked for.
const MAX_DEPTH: usize = 4;

/// Finds models on disk, or downloads them.
///
/// The defaults follow `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_HUB_OFFLINE`, and `HF_TOKEN` or else the token that
/// `hf auth login` saved. A wait for a busy hub or for another download is reported as a `tracing` warning.
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    /// Where the user's own token is saved, if it may be sent to the endpoint.
    login: Option<PathBuf>,
    offline: bool,
    refresh: bool,
    cancel: Cancel,
    progress: Box<Progress>,
    screen: Box<Screen>,
}

impl Default for Hub {
    fn default() -> Self {
        let folder = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let user_cache = || folder("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home = folder("HF_HOME").unwrap_or_else(|| user_cache().unwrap_or_default().join("huggingface"));
        Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: None,
            login: Some(home.join("token")),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())),
            refresh: false,
            cancel: Cancel::new(),
            screen: Box::new(|_| Ok(())),
            progress: Box::new(|_, _, _| {}),
        }
    }
}

impl Hub {
    /// Downloads from this address, such as a mirror's. It is sent no token but one from [`Hub::token`].
    #[must_use]
    pub fn endpoint(self, endpoint: impl Into<String>) -> Self {
        Hub { endpoint: endpoint.into(), login: None, ..self }
    }

    /// Sends this access token, which gated and private models need.
    #[must_use]
    pub fn token(self, token: impl Into<String>) -> Self {
        Hub { token: Some(token.into()), ..self }
    }

    /// Keeps downloads in this folder.
    #[must_use]
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Hub { cache: folder.into(), ..self }
    }

    /// Uses only the cache.
    #[must_use]
    pub fn offline(self, offline: bool) -> Self {
        Hub { offline, ..self }
    }

    /// Asks the hub even for a cached model, and downloads whatever has changed or is damaged.
    #[must_use]
    pub fn refresh(self, refresh: bool) -> Self {
        Hub { refresh, ..self }
    }

    /// Shows `accept` a model before its weights are downloaded. Its error stops the download.
    #[must_use]
    pub fn screen(self, accept: impl Fn(&ModelFile) -> Result<()> + Send + Sync + 'static) -> Self {
        Hub { screen: Box::new(accept), ..self }
    }

    /// Stops a download when this fires. The next one continues from there.
    #[must_use]
    pub fn cancel(self, cancel: Cancel) -> Self {
        Hub { cancel, ..self }
    }

    /// Calls `report` during downloads with a file's name, the bytes that have arrived, and its size (0 if unknown).
    #[must_use]
    pub fn progress(self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Hub { progress: Box::new(report), ..self }
    }

    /// Opens `name`: a path, `owner/name[@revision][:tag]`, or the address of a repository or of a file in one. The tag
    /// is a quantization such as `Q4_K_M`, or `/` and a GGUF file's path.
    ///
    /// A model that is in the cache is opened without using the network. One that cannot be run is refused before its
    /// weights are downloaded.
    pub fn open(&self, name: &str) -> Result<ModelFile> {
        self.find(name, true)
    }

    /// Like [`Hub::open`], but downloads no weights. The result can be planned and can tokenize, and loads only if it
    /// was here already.
    pub fn inspect(&self, name: &str) -> Result<ModelFile> {
        self.find(name, false)
    }

    fn find(&self, text: &str, wants_weights: bool) -> Result<ModelFile> {
        let Some(name) = Name::parse(text, &self.endpoint).filter(|_| !Path::new(text).exists()) else {
            return ModelFile::open(text);
        };
        let cache = RepositoryCache::new(&self.cache, &name);
        match (self.refresh, self.offline) {
            (true, true) => return Err(not_found(format!("{text} cannot be refreshed offline; unset HF_HUB_OFFLINE"))),
            (true, false) => {}
            (false, _) if let Some(opened) = open_cached(&cache, name.tag.as_deref()) => return opened,
            (false, true) => {
                return Err(not_found(format!(
                    "{text} is neither a file nor in the cache, and HF_HUB_OFFLINE or --offline is set"
                )));
            }
            (false, false) => {}
        }
        self.download(&name, &cache, wants_weights).map_err(|error| error.context(text))
    }

    fn download(&self, name: &Name, cache: &RepositoryCache<'_>, wants_weights: bool) -> Result<ModelFile> {
        let why = if self.refresh { "" } else { "no such file or cached model, so " };
        let client = Client::connect(self, name)
            .map_err(|error| error.context(format_args!("{why}{} was asked", self.endpoint)))?;
        let download = Download::new(self, client, cache)?;
        let (headers, path) = download.headers(name.tag.as_deref())?;
        if !wants_weights {
            return Ok(headers);
        }
        (self.screen)(&headers)?;
        drop(headers);
        download.weights(&path)
    }

    fn access_token(&self) -> Option<String> {
        let saved = |login| variable("HF_TOKEN").or_else(|| read_text(login).ok());
        let token = self.token.clone().or_else(|| self.login.as_ref().and_then(saved))?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("endpoint", &self.endpoint).field("cache", &self.cache).finish_non_exhaustive()
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// `None` if no snapshot has all of the model.
fn open_cached(cache: &RepositoryCache<'_>, tag: Option<&str>) -> Option<Result<ModelFile>> {
    cache.snapshots().find_map(|snapshot| {
        let files = files_in(&snapshot, MAX_DEPTH);
        let file = choose(&Vec::from_iter(files.iter().map(String::as_str)), tag).ok()?;
        match ModelFile::open(file.map_or(snapshot.clone(), |file| snapshot.join(file))) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) if error.kind() == ErrorKind::InvalidModel => {
                Some(Err(Error::new(error.kind(), format!("{error} (--refresh repairs a cached model)"))))
            }
            opened => Some(opened),
        }
    })
}
