//! Models by their name on the Hugging Face hub, kept in the cache that its other clients use.

mod cache;
mod choose;
mod client;

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use axletree_core::{Cancel, ErrorKind, Result};

use crate::errors::not_found;
use crate::{ModelFile, read_text};
use cache::RepositoryCache;
use choose::choose;
use client::Client;

type Progress = dyn Fn(&str, u64, u64) + Send + Sync;

/// Finds models on disk, or downloads them.
///
/// The defaults follow `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_HUB_OFFLINE`, and `HF_TOKEN` or else the token that
/// `hf auth login` saved.
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    /// Where the user's own token is saved, if it may be sent to the endpoint.
    login: Option<PathBuf>,
    offline: bool,
    cancel: Cancel,
    progress: Box<Progress>,
}

impl Default for Hub {
    fn default() -> Self {
        let user_cache =
            || variable("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")));
        let home =
            variable("HF_HOME").map_or_else(|| user_cache().unwrap_or_default().join("huggingface"), PathBuf::from);
        Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            token: None,
            login: Some(home.join("token")),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())),
            cancel: Cancel::new(),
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

    /// Opens `name`: a path, `owner/name` or its address, or `owner/name:Q4_K_M` for one file of a GGUF repository.
    /// A model that is in the cache is opened without using the network.
    pub fn open(&self, name: &str) -> Result<ModelFile> {
        let Some((repository, tag)) = parse_name(name).filter(|_| !Path::new(name).exists()) else {
            return ModelFile::open(name);
        };
        let cache = RepositoryCache::new(&self.cache, repository);
        for (snapshot, files) in cache.snapshots() {
            match choose(&files, tag).and_then(|choice| ModelFile::open(snapshot.join(choice.entry))) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                opened => return opened,
            }
        }
        if self.offline {
            return Err(not_found(format!("{name} is neither a file nor in the cache, and HF_HUB_OFFLINE is set")));
        }
        self.download(repository, tag, &cache).map_err(|error| error.context(name)).and_then(ModelFile::open)
    }

    fn access_token(&self) -> Option<String> {
        let saved = |login| variable("HF_TOKEN").or_else(|| read_text(login).ok());
        let token = self.token.clone().or_else(|| self.login.as_ref().and_then(saved))?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }

    fn download(&self, repository: &str, tag: Option<&str>, cache: &RepositoryCache) -> Result<PathBuf> {
        let client = Client::new(self, repository);
        let (commit, files) = client.list()?;
        let choice = choose(&files, tag)?;
        let snapshot = cache.snapshot(&commit)?;
        for file in &choice.files {
            cache::store(&snapshot, file, |partial| client.download(&commit, file, partial))?;
        }
        cache.set_current(&commit)?;
        Ok(snapshot.join(choice.entry))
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

/// The repository and the tag, unless this can only be a path.
fn parse_name(name: &str) -> Option<(&str, Option<&str>)> {
    let address = name.strip_prefix("https://").unwrap_or(name);
    let name = ["huggingface.co/", "hf.co/"].iter().find_map(|host| address.strip_prefix(host)).unwrap_or(name);
    let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
    let is_part = |part: &str| {
        part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let (owner, model) = repository.split_once('/')?;
    (is_part(owner) && is_part(model) && !model.ends_with(".gguf")).then_some((repository, tag))
}
