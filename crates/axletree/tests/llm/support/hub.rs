//! A small hub of our own, on the loopback interface. Its one repository is `owner/tiny`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use ring::digest::{SHA256, digest};
use serde_json::json;

/// What goes wrong with one response.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The connection ends after this many bytes.
    Break(usize),
    /// A sound range that ends after this many bytes.
    EndEarly(usize),
    /// A range that starts this much later than was asked.
    Shift(usize),
    IgnoreRange,
    OmitLength,
    Html,
    FlipLastByte,
    Status(u16),
    /// No answer at all.
    Stall,
}

/// Where the hub gives a file's SHA-256.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hashes {
    #[default]
    InListing,
    InRedirect,
    Nowhere,
}

#[derive(Default)]
pub struct Server {
    pub revision: String,
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// For the next requests for all the rest of a file.
    pub faults: VecDeque<Fault>,
    /// For every request that has none of those.
    pub lasting_fault: Option<Fault>,
    pub hashes: Hashes,
    /// Claims this size for every file, while it serves only their starts.
    pub claimed_size: Option<usize>,
    /// Answers nothing but 401 without this token.
    pub token: Option<&'static str>,
    pub requests: usize,
    /// The file and first byte of each request for all the rest of a file.
    pub downloads: Vec<(String, usize)>,
    stalled: Vec<TcpStream>,
}

impl Server {
    /// Its address, and its state.
    pub fn start(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> (String, Arc<Mutex<Server>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let files = files.into_iter().collect();
        let server = Server { revision: "main".into(), commit: "abc123".into(), files, ..Server::default() };
        let server = Arc::new(Mutex::new(server));
        let shared = server.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                shared.lock().unwrap().answer(stream.unwrap());
            }
        });
        (address, server)
    }

    pub fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(target) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        let name = path.strip_prefix(&format!("/owner/tiny/resolve/{}/", self.commit));
        let name = name.map(|name| name.replace("%20", " ").replace("%23", "#"));
        self.requests += 1;

        let response = match name.filter(|name| self.files.contains_key(name)) {
            _ if self.token.is_some() && self.token != header("authorization: Bearer ") => response(401, "", b""),
            Some(name) if self.hashes == Hashes::InRedirect && query.is_empty() => response(
                302,
                &format!("Location: {path}?cdn\r\nX-Linked-Etag: \"{}\"\r\n", sha256(&self.files[&name])),
                b"",
            ),
            Some(name) => self.file(name, header("range: bytes=")),
            None if path == format!("/api/models/owner/tiny/revision/{}", self.revision.replace('/', "%2F")) => {
                self.listing()
            }
            None if path.starts_with("/api/models/owner/tiny/") => {
                response(404, "X-Error-Code: RevisionNotFound\r\n", b"")
            }
            None => response(404, "", b""),
        };
        let _ = stream.write_all(&response);
        self.stalled.extend(response.is_empty().then_some(stream));
    }

    fn listing(&self) -> Vec<u8> {
        let describe = |(name, bytes): (&String, &Vec<u8>)| match self.hashes {
            Hashes::InListing if !name.ends_with(".json") => {
                json!({"rfilename": name, "lfs": {"size": self.claimed_size.unwrap_or(bytes.len()), "sha256": sha256(bytes)}})
            }
            _ => json!({"rfilename": name}),
        };
        let siblings: Vec<_> = self.files.iter().map(describe).collect();
        response(200, "", json!({"sha": self.commit, "siblings": siblings}).to_string().as_bytes())
    }

    fn file(&mut self, name: String, range: Option<&str>) -> Vec<u8> {
        let mut bytes = self.files[&name].clone();
        let (first, last) = range.and_then(|range| range.split_once('-')).unwrap_or(("0", ""));
        let (mut start, mut end) =
            (first.parse().unwrap(), last.parse().map_or(bytes.len(), |last: usize| bytes.len().min(last + 1)));
        self.downloads.extend(last.is_empty().then_some((name, start)));
        let fault = last.is_empty().then(|| self.faults.pop_front()).flatten().or(self.lasting_fault);
        match fault {
            Some(Fault::EndEarly(len)) => end = end.min(start + len),
            Some(Fault::Shift(len)) => start += len,
            Some(Fault::IgnoreRange) => return response(200, "", &bytes),
            Some(Fault::OmitLength) => return [b"HTTP/1.1 200 X\r\nConnection: close\r\n\r\n", &*bytes].concat(),
            Some(Fault::Html) => return response(200, "", b"\n<!DOCTYPE html><html>Log in</html>"),
            Some(Fault::FlipLastByte) => *bytes.last_mut().unwrap() ^= 1,
            Some(Fault::Status(status)) => return response(status, "Retry-After: 0\r\n", b""),
            Some(Fault::Stall) => return Vec::new(),
            Some(Fault::Break(_)) | None => {}
        }
        let size = self.claimed_size.unwrap_or(bytes.len());
        let mut whole = match bytes.get(start..end) {
            Some(part) if range.is_none() && part.len() == size => response(200, "", part),
            Some(part @ [_, ..]) => {
                response(206, &format!("Content-Range: bytes {start}-{}/{size}\r\n", end - 1), part)
            }
            _ => return response(416, "", b""),
        };
        if let Some(Fault::Break(len)) = fault {
            whole.truncate(whole.len() - (end - start) + len);
        }
        whole
    }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
