//! Downloads, from a small hub of our own.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use axletree::ErrorKind;
use axletree::llm::Hub;
use serde_json::json;
use tempfile::TempDir;

use crate::support::gguf::Gguf;
use crate::support::{assert_error, logits, open};

#[derive(Default)]
struct Server {
    files: BTreeMap<String, Vec<u8>>,
    /// Ends the next file's response after this many bytes.
    break_after: Option<usize>,
    /// Each request's path and first byte.
    requests: Vec<(String, usize)>,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let path = lines[0].split(' ').nth(1).unwrap();
        let range = |line: &String| line.to_lowercase().strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok();
        let start = lines.iter().find_map(range).unwrap_or(0);
        self.requests.push((path.to_owned(), start));

        let file = path.strip_prefix("/owner/tiny/resolve/abc123/").and_then(|name| self.files.get(name));
        let (status, body) = match file {
            Some(bytes) => (if start > 0 { 206 } else { 200 }, bytes[start..].to_vec()),
            None if path == "/api/models/owner/tiny/revision/main" => {
                let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
                (200, json!({"sha": "abc123", "siblings": siblings}).to_string().into_bytes())
            }
            None => (404, Vec::new()),
        };
        let sent = file.and_then(|_| self.break_after.take()).unwrap_or(body.len());
        let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }
}

fn serve(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> (Hub, Arc<Mutex<Server>>, TempDir) {
    let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    let hub = Hub::default().endpoint(format!("http://{}", listener.local_addr().unwrap())).cache(cache.path());
    let server = Arc::new(Mutex::new(Server { files: files.into_iter().collect(), ..Server::default() }));
    let shared = server.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            shared.lock().unwrap().answer(stream.unwrap());
        }
    });
    (hub, server, cache)
}

#[test]
fn a_tag_downloads_its_shards_once() {
    let shards = Gguf::tiny().shards(2).into_iter().map(|(name, shard)| (name, shard.bytes()));
    let (hub, server, _cache) = serve(shards.chain([("tiny-Q8_0.gguf".to_owned(), b"not wanted".to_vec())]));
    let finished = Arc::new(Mutex::new(Vec::new()));
    let seen = finished.clone();
    let hub =
        hub.progress(move |name, done, size| seen.lock().unwrap().extend((done == size).then(|| name.to_owned())));

    let (whole, _folder) = open(&Gguf::tiny());
    assert_eq!(logits(&hub.open("owner/tiny:q4_k_m").unwrap()), logits(&whole.unwrap()));
    assert_eq!(finished.lock().unwrap().len(), 2);
    hub.open("owner/tiny:Q4_K_M").unwrap();
    assert_eq!(server.lock().unwrap().requests.len(), 3, "a cached model needs no network");

    assert_error(hub.open("owner/tiny:Q2_K"), ErrorKind::NotFound, &["Q2_K", "tiny-Q8_0.gguf"]);
    assert_error(hub.open("owner/other"), ErrorKind::NotFound, &["owner/other", "404"]);
}

#[test]
fn an_interrupted_download_looks_incomplete_and_resumes() {
    let (hub, server, cache) = serve([("tiny.gguf".to_owned(), Gguf::tiny().bytes())]);
    server.lock().unwrap().break_after = Some(100_000);
    assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["tiny.gguf", "try again"]);
    let path = cache.path().join("models--owner--tiny/snapshots/abc123/tiny.gguf");
    assert!(!path.exists());

    hub.open("owner/tiny").unwrap();
    assert_eq!(server.lock().unwrap().requests.last().unwrap().1, 100_000);
    assert_eq!(fs::read(path).unwrap(), Gguf::tiny().bytes());
}

#[test]
fn an_unusable_cache_and_a_name_that_leaves_it_are_errors() {
    let (hub, _server, _cache) = serve([("../../../outside.gguf".to_owned(), Vec::new())]);
    assert_error(hub.open("owner/tiny"), ErrorKind::InvalidInput, &["outside.gguf"]);

    let (hub, _server, cache) = serve([("tiny.gguf".to_owned(), Vec::new())]);
    fs::write(cache.path().join("file"), "").unwrap();
    let message = hub.cache(cache.path().join("file")).open("owner/tiny").unwrap_err().to_string();
    assert!(message.contains("HF_HUB_CACHE"), "{message}");
}
