//! A small hub of our own, on the loopback interface. Its one repository is `owner/tiny`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

#[derive(Default)]
pub struct Server {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Ends the next file's response after this many bytes.
    pub break_after: Option<usize>,
    pub ignores_ranges: bool,
    pub omits_length: bool,
    /// Answers nothing but 401 without this token.
    pub token: Option<&'static str>,
    /// Each request's path and first byte.
    pub requests: Vec<(String, usize)>,
}

impl Server {
    /// Its address, and its state.
    pub fn start(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> (String, Arc<Mutex<Server>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let server = Server { commit: "abc123".into(), files: files.into_iter().collect(), ..Server::default() };
        let server = Arc::new(Mutex::new(server));
        let shared = server.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                shared.lock().unwrap().answer(stream.unwrap());
            }
        });
        (address, server)
    }

    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let path = lines[0].split(' ').nth(1).unwrap().replace("%20", " ").replace("%23", "#");
        let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((path.clone(), start));

        let file =
            path.strip_prefix(&format!("/owner/tiny/resolve/{}/", self.commit)).and_then(|name| self.files.get(name));
        let (status, body) = match file {
            _ if self.token.is_some() && self.token != header("authorization: Bearer ") => (401, Vec::new()),
            Some(bytes) if start > 0 && start >= bytes.len() => (416, Vec::new()),
            Some(bytes) => (if start > 0 { 206 } else { 200 }, bytes[start..].to_vec()),
            None if path == "/api/models/owner/tiny/revision/main" => {
                let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
                (200, json!({"sha": self.commit, "siblings": siblings}).to_string().into_bytes())
            }
            None => (404, Vec::new()),
        };
        let sent = file.and_then(|_| self.break_after.take()).unwrap_or(body.len());
        let length = if self.omits_length { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let head = format!("HTTP/1.1 {status} X\r\n{length}Connection: close\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }
}
