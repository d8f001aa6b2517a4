//! The hub's two requests: for a revision's list of files, and for some bytes of one.

use std::collections::BTreeMap;
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::Hub;
use super::http::{Http, Reply, failed, sleep};
use super::name::Name;
use crate::errors::not_found;

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED_IN_NAMES.remove(b'/');
const MAX_LISTING_BYTES: usize = 32 << 20;
/// For a busy server, and for transfers that bring nothing new.
const MAX_RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
    size: Option<u64>,
    lfs: Option<Facts>,
}

/// What the hub has said of a file. Only large ones have a SHA-256, and some mirrors say nothing.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Facts {
    pub(super) size: Option<u64>,
    pub(super) sha256: Option<String>,
}

/// Takes a file's bytes in order.
pub(super) trait Sink {
    fn len(&self) -> u64;

    fn clear(&mut self) -> Result<()>;

    /// `size` is the whole file's.
    fn append(&mut self, bytes: &[u8], size: Option<u64>) -> Result<()>;
}

impl Sink for Vec<u8> {
    fn len(&self) -> u64 {
        Vec::len(self) as u64
    }

    fn clear(&mut self) -> Result<()> {
        Vec::clear(self);
        Ok(())
    }

    fn append(&mut self, bytes: &[u8], _: Option<u64>) -> Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }
}

/// One commit of a repository.
pub(super) struct Client<'a> {
    hub: &'a Hub,
    name: &'a Name,
    http: Http,
    pub(super) commit: String,
    pub(super) files: BTreeMap<String, Facts>,
}

/// How a response's body ended.
enum Transfer {
    Complete,
    /// For this reason; another request may bring the rest.
    Short(Error),
}

impl<'a> Client<'a> {
    /// Asks for the revision's commit and files.
    pub(super) fn connect(hub: &'a Hub, name: &'a Name) -> Result<Self> {
        let http = Http::new(hub.access_token(), &hub.cancel)?;
        let client = Client { hub, name, http, commit: String::new(), files: BTreeMap::new() };
        let revision = utf8_percent_encode(&name.revision, ESCAPED_IN_NAMES);
        let reply = client.get(&format!("api/models/{}/revision/{revision}?blobs=true", name.repository), None)?;
        let mut text = Vec::new();
        while text.len() <= MAX_LISTING_BYTES
            && let Some(chunk) = reply.chunk()?
        {
            text.extend(chunk);
        }
        let listing: Listing = serde_json::from_slice(&text)
            .map_err(|error| failed(format!("the answer is not a list of files ({error})")))?;
        let files = listing
            .siblings
            .into_iter()
            .map(|ListedFile { rfilename, size, lfs }| (rfilename, lfs.unwrap_or(Facts { size, sha256: None })));
        Ok(Client { commit: listing.sha, files: files.collect(), ..client })
    }

    /// Fills `sink` up to `end` bytes or else the whole file, and adds to `facts` what the responses say.
    /// The file belongs to a commit, so what `sink` holds already cannot have changed.
    pub(super) fn fetch(&self, file: &str, sink: &mut dyn Sink, end: Option<u64>, facts: &mut Facts) -> Result<()> {
        let path =
            format!("{}/resolve/{}/{}", self.name.repository, self.commit, utf8_percent_encode(file, ESCAPED_IN_PATHS));
        let (mut retries, mut furthest) = (0, sink.len());
        loop {
            if facts.size.is_some_and(|size| sink.len() > size) {
                sink.clear()?;
            }
            if facts.size == Some(sink.len()) {
                return Ok(());
            }
            let last = end.map_or_else(String::new, |end| (end - 1).to_string());
            let range = (sink.len() > 0 || end.is_some()).then(|| format!("bytes={}-{last}", sink.len()));
            let reply = self.get(&path, range.as_deref())?;
            let Transfer::Short(error) = receive(&reply, sink, end, facts)? else { return Ok(()) };
            if sink.len() > furthest {
                (retries, furthest) = (0, sink.len());
            } else if retries == MAX_RETRIES {
                return Err(Error::new(error.kind(), format!("{error}; try again to resume")));
            } else {
                sleep(FIRST_PAUSE * retries, &self.hub.cancel)?;
                retries += 1;
            }
        }
    }

    /// Waits for a busy server, and explains a refusal.
    fn get(&self, path: &str, range: Option<&str>) -> Result<Reply> {
        let url = format!("{}/{path}", self.hub.endpoint.trim_end_matches('/'));
        let mut retries = 0;
        loop {
            let reply = self.http.get(&url, range)?;
            let pause = reply.number("retry-after").map_or(FIRST_PAUSE * (1 << retries), Duration::from_secs);
            match reply.status {
                200 | 206 => return Ok(reply),
                416 if range.is_some() => return Ok(reply),
                status @ (408 | 429 | 500..) if retries < MAX_RETRIES && pause <= MAX_PAUSE => {
                    tracing::warn!("the hub answered with status {status}; trying again in {pause:?}");
                    sleep(pause, &self.hub.cancel)?;
                    retries += 1;
                }
                _ => return Err(self.explain(&reply)),
            }
        }
    }

    fn explain(&self, reply: &Reply) -> Error {
        let Name { repository, revision, .. } = self.name;
        let (status, page) = (reply.status, format!("{}/{repository}", self.hub.endpoint.trim_end_matches('/')));
        match (status, reply.header("x-error-code")) {
            (_, Some("GatedRepo")) | (403, _) => not_found(format!(
                "access is refused (status {status}): the model is gated or private; accept its terms at {page}, and set \
                 HF_TOKEN to a token of that account that may read gated models"
            )),
            (_, Some("RevisionNotFound")) => {
                not_found(format!("there is no branch, tag or commit {revision:?} at {page}"))
            }
            (401 | 404, _) => not_found(format!(
                "not found (status {status}); check the name, and set HF_TOKEN for a gated or private model"
            )),
            (429, _) => {
                failed("the hub is limiting requests (status 429); try again later, or set HF_TOKEN for a higher limit")
            }
            _ => failed(format!("the hub answered with status {status}; try again later")),
        }
    }
}

/// Checks a response's headers, and passes its body to `sink`. After anything doubtful, the file starts afresh.
fn receive(reply: &Reply, sink: &mut dyn Sink, end: Option<u64>, facts: &mut Facts) -> Result<Transfer> {
    let range = reply.header("content-range");
    let (start, size) = match (reply.status, range.and_then(parse_content_range)) {
        (200, _) => (Some(0), reply.number("content-length")),
        (206, Some((start, size))) => (Some(start), size),
        // No range of an empty file can be had.
        (416, _) if sink.len() == 0 && end.is_some() => (Some(0), Some(0)),
        _ => (None, None),
    };
    if start != Some(sink.len()) {
        sink.clear()?;
    }
    if start != Some(sink.len()) {
        return Ok(Transfer::Short(failed(format!("the server sent the wrong range, {}", range.unwrap_or("unnamed")))));
    }
    let etag = reply.header("x-linked-etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
    facts.sha256 = facts.sha256.take().or(etag.filter(|etag| etag.len() == 64).map(String::from));
    let expected = facts.size.or(reply.number("x-linked-size")).or(size);
    if expected.is_none() && reply.header("transfer-encoding").is_none() {
        return Err(failed("the server gave no length, so a broken download would look whole"));
    }

    let mut is_first = true;
    while reply.status != 416 && end.is_none_or(|end| sink.len() < end) {
        let chunk = match reply.chunk() {
            Ok(Some(chunk)) => chunk,
            Ok(None) if expected.is_none() && reply.status == 206 => {
                return Ok(Transfer::Short(failed("the server gave no length")));
            }
            Ok(None) => break,
            Err(error) if error.kind() == ErrorKind::Io => return Ok(Transfer::Short(error)),
            Err(error) => return Err(error),
        };
        if std::mem::take(&mut is_first) {
            if sink.len() == 0 && is_html(&chunk) {
                return Err(failed(
                    "the server sent an HTML page in place of the file; a proxy or portal may be in the way",
                ));
            }
            if let Some((size, expected)) = size.zip(expected).filter(|(size, expected)| size != expected) {
                return Err(failed(format!("the server sent a file of {size} bytes, not {expected}")));
            }
        }
        if expected.is_some_and(|expected| sink.len() + chunk.len() as u64 > expected) {
            sink.clear()?;
            return Err(failed("the server sent more than the file holds"));
        }
        facts.size = expected;
        sink.append(&chunk, expected)?;
    }
    let wanted = expected.map(|size| size.min(end.unwrap_or(size)));
    Ok(if wanted.is_some_and(|wanted| sink.len() < wanted) {
        Transfer::Short(failed("it ended early"))
    } else {
        Transfer::Complete
    })
}

/// The start and the file's size, from `bytes 100-199/1000`.
fn parse_content_range(range: &str) -> Option<(u64, Option<u64>)> {
    let (span, size) = range.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.trim().parse().ok()?, size.trim().parse().ok()))
}

fn is_html(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&start[..start.len().min(1024)]).to_lowercase();
    let start = start.trim_start_matches('\u{FEFF}').trim_start();
    start.starts_with('<') && ["<!doctype html", "<html", "<head", "<body"].iter().any(|tag| start.contains(tag))
}
