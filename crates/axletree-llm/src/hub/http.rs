//! GET requests that can be cancelled. A blocked socket cannot be interrupted, so each runs on a thread of its own.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use axletree_core::{Cancel, Error, ErrorKind, Result};
use ureq::http::{HeaderMap, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::variable;
use crate::errors::invalid_input;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may fetch a large file before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
/// How soon a wait notices that it was cancelled.
pub(super) const POLL: Duration = Duration::from_millis(50);
const MAX_REDIRECTS: usize = 10;
const CHUNK_BYTES: usize = 1 << 18;
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

#[derive(Clone)]
pub(super) struct Http {
    agent: Agent,
    token: Option<String>,
    cancel: Cancel,
}

/// A response whose body is still arriving.
pub(super) struct Reply {
    pub(super) status: u16,
    /// With the `X-Linked-` headers of the redirects that led here, in which the hub describes a large file.
    headers: HeaderMap,
    /// An empty chunk is the end.
    chunks: Receiver<Result<Vec<u8>>>,
    cancel: Cancel,
}

impl Http {
    pub(super) fn new(token: Option<String>, cancel: &Cancel) -> Result<Self> {
        // `ureq` would pass over one that it cannot read, and connect directly.
        if let Some((name, address)) = PROXY_VARIABLES.iter().find_map(|name| Some((name, variable(name)?)))
            && Proxy::new(&address).is_err()
        {
            return Err(invalid_input(format!(
                "{name} is not the address of an HTTP or SOCKS proxy; correct or unset it"
            )));
        }
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        Ok(Http { agent: config.build().into(), token, cancel: cancel.clone() })
    }

    pub(super) fn get(&self, url: &str, range: Option<&str>) -> Result<Reply> {
        let ((send_head, head), (send_chunk, chunks)) = (sync_channel(1), sync_channel(8));
        let (http, url, range) = (self.clone(), url.to_owned(), range.map(String::from));
        let transfer = move || match http.follow(&url, range.as_deref()).map(Response::into_parts) {
            Ok((parts, body)) => {
                let _ = send_head.send(Ok((parts.status.as_u16(), parts.headers)));
                pump(body, &send_chunk);
            }
            Err(error) => drop(send_head.send(Err(error))),
        };
        thread::Builder::new().spawn(transfer).map_err(failed)?;
        let (status, headers) = receive(&head, &self.cancel)?;
        Ok(Reply { status, headers, chunks, cancel: self.cancel.clone() })
    }

    fn follow(&self, url: &str, range: Option<&str>) -> Result<Response<Body>> {
        let first: Uri = url.parse().map_err(failed)?;
        let (mut uri, mut linked) = (first.clone(), HeaderMap::new());
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&uri);
            if let Some(token) = self.token.as_ref().filter(|_| is_same_host(&first, &uri)) {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header(header::RANGE, range);
            }
            let mut response = request.call().map_err(|error| self.unreachable(&uri, &error))?;
            let location = response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else {
                response.headers_mut().extend(linked);
                return Ok(response);
            };
            uri = resolve(&uri, location.to_str().map_err(failed)?).parse().map_err(failed)?;
            let kept = response.headers().iter().filter(|(name, _)| name.as_str().starts_with("x-linked-"));
            linked.extend(kept.map(|(name, value)| (name.clone(), value.clone())));
        }
        Err(failed("there are too many redirects"))
    }

    fn unreachable(&self, uri: &Uri, error: &ureq::Error) -> Error {
        match self.agent.config().proxy().filter(|proxy| !proxy.is_no_proxy(uri)) {
            Some(proxy) => failed(format!("{error}, through the proxy at {}:{}", proxy.host(), proxy.port())),
            None => failed(error),
        }
    }
}

/// Whether the token may go along. It may from HTTP to HTTPS, but not back.
fn is_same_host(first: &Uri, next: &Uri) -> bool {
    first.authority() == next.authority() && (first.scheme() == next.scheme() || next.scheme_str() == Some("https"))
}

fn resolve(base: &Uri, location: &str) -> String {
    let (scheme, host) = (base.scheme_str().unwrap_or("https"), base.authority().map_or("", |host| host.as_str()));
    let folder = base.path().rsplit_once('/').unwrap_or_default().0;
    match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{folder}/{location}"),
    }
}

/// Sends the body on, until it ends or nobody listens.
fn pump(body: Body, chunks: &SyncSender<Result<Vec<u8>>>) {
    let (mut reader, mut buffer) = (body.into_reader(), vec![0; CHUNK_BYTES]);
    loop {
        let chunk = reader.read(&mut buffer).map(|len| buffer[..len].to_vec()).map_err(failed);
        let is_last = !chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
        if chunks.send(chunk).is_err() || is_last {
            return;
        }
    }
}

impl Reply {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    /// The next bytes of the body, or `None` at its end.
    pub(super) fn chunk(&self) -> Result<Option<Vec<u8>>> {
        Ok(Some(receive(&self.chunks, &self.cancel)?).filter(|chunk| !chunk.is_empty()))
    }
}

fn receive<T>(from: &Receiver<Result<T>>, cancel: &Cancel) -> Result<T> {
    while !cancel.is_cancelled() {
        match from.recv_timeout(POLL) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(failed("the transfer ended unexpectedly")),
        }
    }
    Err(Error::cancelled())
}

pub(super) fn sleep(time: Duration, cancel: &Cancel) -> Result<()> {
    let start = Instant::now();
    while !cancel.is_cancelled() {
        let Some(left) = time.checked_sub(start.elapsed()) else { return Ok(()) };
        thread::sleep(left.min(POLL));
    }
    Err(Error::cancelled())
}

pub(super) fn failed(cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("the download failed: {cause}"))
}
