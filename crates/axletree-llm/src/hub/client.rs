//! The two requests that a download needs.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Response, StatusCode, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Hub;
use super::cache::Partial;
use crate::errors::not_found;

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may fetch a large file before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    repository: &'a str,
    token: Option<String>,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, repository: &'a str) -> Self {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        Client { hub, repository, token: hub.access_token(), agent: config.build().into() }
    }

    /// The newest commit and its files.
    pub(super) fn list(&self) -> Result<(String, Vec<String>)> {
        let endpoint = &self.hub.endpoint;
        let text = (self.get(&format!("api/models/{}/revision/main", self.repository), 0))
            .and_then(|response| response.into_body().read_to_vec())
            .map_err(|error| {
                explain(error).context(format_args!("no such file or cached model, so {endpoint} was asked"))
            })?;
        let listing: Listing = serde_json::from_slice(&text)
            .map_err(|error| failed(format!("{endpoint} did not answer with a list of files ({error})")))?;
        Ok((listing.sha, listing.siblings.into_iter().map(|file| file.rfilename).collect()))
    }

    /// Appends what `partial` lacks. The file belongs to a commit, so its start cannot have changed.
    pub(super) fn download(&self, commit: &str, name: &str, partial: &mut Partial) -> Result<()> {
        let path = format!("{}/resolve/{commit}/{}", self.repository, utf8_percent_encode(name, ESCAPED_IN_PATHS));
        let response = match self.get(&path, partial.len()) {
            Err(ureq::Error::StatusCode(416)) => self.get(&path, 0),
            response => response,
        }
        .map_err(|error| explain(error).context(name))?;
        let rest = response.body().content_length();
        if rest.is_none() && !response.headers().contains_key(header::TRANSFER_ENCODING) {
            return Err(failed(format!("{name}: the server gave no length, so a broken download would look whole")));
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.clear()?;
        }
        let size = rest.map_or(0, |rest| rest.saturating_add(partial.len()));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        while !self.hub.cancel.is_cancelled() {
            (self.hub.progress)(name, partial.len(), size);
            match body.read(&mut buffer).map_err(|error| failed(format!("{name}: {error}; try again to resume")))? {
                0 => return Ok(()),
                count => partial.append(&buffer[..count])?,
            }
        }
        Err(Error::cancelled())
    }

    fn get(&self, path: &str, from_byte: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{path}", self.hub.endpoint.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header(header::RANGE, format!("bytes={from_byte}-"));
        }
        request.call()
    }
}

fn explain(error: ureq::Error) -> Error {
    match error {
        ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
            not_found(format!("not found (status {status}); check the name, and set HF_TOKEN for a gated model"))
        }
        error => failed(error),
    }
}

fn failed(cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("the download failed: {cause}"))
}
