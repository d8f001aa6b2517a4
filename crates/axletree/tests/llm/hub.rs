//! Downloads, from a small hub of our own.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axletree::llm::Hub;
use axletree::{Cancel, ErrorKind};
use tempfile::TempDir;

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::Gguf;
use crate::support::hub::Server;
use crate::support::{assert_error, logits, open};

fn serve(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> (Hub, Arc<Mutex<Server>>, TempDir) {
    let ((address, server), cache) = (Server::start(files), TempDir::new().unwrap());
    (Hub::default().endpoint(address).cache(cache.path()), server, cache)
}

fn serve_tiny() -> (Hub, Arc<Mutex<Server>>, TempDir) {
    serve([("tiny.gguf".to_owned(), Gguf::tiny().bytes())])
}

fn cached(cache: &TempDir, name: &str) -> PathBuf {
    let snapshot = cache.path().join("models--owner--tiny/snapshots/abc123");
    fs::create_dir_all(&snapshot).unwrap();
    snapshot.join(name)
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
    for name in ["owner/tiny:Q4_K_M", "owner/tiny", "hf.co/owner/tiny:Q4_K_M", "https://huggingface.co/owner/tiny"] {
        hub.open(name).unwrap();
    }
    assert_eq!(server.lock().unwrap().requests.len(), 3, "a cached model needs no network");

    assert_error(hub.open("owner/tiny:Q2_K"), ErrorKind::NotFound, &["Q2_K", "tiny-Q8_0.gguf"]);
    assert_error(hub.open("owner/other"), ErrorKind::NotFound, &["owner/other", "no such file", "404"]);
}

#[test]
fn an_interrupted_download_looks_incomplete_and_resumes() {
    for (ignores_ranges, resumed_at) in [(false, 100_000), (true, 0)] {
        let (hub, server, cache) = serve_tiny();
        server.lock().unwrap().ignores_ranges = ignores_ranges;
        server.lock().unwrap().break_after = Some(100_000);
        assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["tiny.gguf", "try again"]);
        assert!(!cached(&cache, "tiny.gguf").exists());

        hub.open("owner/tiny").unwrap();
        assert_eq!(server.lock().unwrap().requests.last().unwrap().1, resumed_at);
        assert_eq!(fs::read(cached(&cache, "tiny.gguf")).unwrap(), Gguf::tiny().bytes());
    }
}

#[test]
fn a_cancelled_or_unverifiable_download_is_not_kept_as_whole() {
    let (hub, server, cache) = serve_tiny();
    let cancel = Cancel::new();
    let fired = cancel.clone();
    let hub = hub.cancel(cancel.clone()).progress(move |_, _, _| fired.cancel());
    assert_error(hub.open("owner/tiny"), ErrorKind::Cancelled, &[]);
    cancel.reset();
    server.lock().unwrap().omits_length = true;
    assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["no length"]);
    assert!(!cached(&cache, "tiny.gguf").exists());
}

#[test]
fn an_overlong_leftover_is_replaced_once_by_racing_downloads() {
    let (hub, server, cache) = serve_tiny();
    fs::write(cached(&cache, "tiny.gguf.incomplete"), vec![7; 1 << 20]).unwrap();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| hub.open("owner/tiny").unwrap()))));
    assert_eq!(fs::read(cached(&cache, "tiny.gguf")).unwrap(), Gguf::tiny().bytes());
    let requests = &server.lock().unwrap().requests;
    assert_eq!(requests.iter().filter(|(path, start)| path.ends_with(".gguf") && *start == 0).count(), 1);
}

#[test]
fn a_checkpoint_is_usable_only_once_all_of_it_has_come() {
    let mut files = Checkpoint { shards: 2, ..Checkpoint::tiny() }.files();
    files.insert("pytorch_model.bin".into(), Vec::new());
    let (hub, server, cache) = serve(files);
    server.lock().unwrap().break_after = Some(10);
    assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["try again"]);
    assert!(!cached(&cache, "config.json").exists());
    assert_eq!(hub.open("owner/tiny").unwrap().tokenizer().unwrap().encode("ab").unwrap(), [6]);
    assert!(!cached(&cache, "pytorch_model.bin").exists());
}

#[test]
fn a_download_stays_cached_when_another_comes_from_a_newer_commit() {
    let (hub, server, _cache) =
        serve(["old/#1 Q4_0.gguf", "Q8_0.gguf"].map(|name| (name.into(), Gguf::tiny().bytes())));
    hub.open("owner/tiny:Q4_0").unwrap();
    server.lock().unwrap().commit = "def456".into();
    for name in ["owner/tiny:Q8_0", "owner/tiny:Q4_0", "owner/tiny:Q8_0"] {
        hub.open(name).unwrap();
    }
    assert_eq!(server.lock().unwrap().requests.len(), 4);
}

#[test]
fn a_gated_model_needs_its_token() {
    let ((address, server), cache) =
        (Server::start([("tiny.gguf".into(), Gguf::tiny().bytes())]), TempDir::new().unwrap());
    server.lock().unwrap().token = Some("made-up");
    let open = |hub: Hub| hub.endpoint(&address).cache(cache.path()).open("owner/tiny");
    assert_error(open(Hub::default()), ErrorKind::NotFound, &["401", "HF_TOKEN"]);
    open(Hub::default().token("made-up")).unwrap();
}

#[cfg(unix)]
#[test]
fn another_clients_symlinked_cache_is_opened_without_a_request_or_a_write() {
    let (hub, server, cache) = serve([]);
    let repository = cache.path().join("models--owner--tiny");
    for folder in ["blobs", "refs"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    fs::write(repository.join("refs/main"), "abc123").unwrap();
    for (number, (name, bytes)) in (Checkpoint { shards: 2, ..Checkpoint::tiny() }).files().iter().enumerate() {
        fs::write(repository.join(format!("blobs/{number}")), bytes).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{number}"), cached(&cache, name)).unwrap();
    }
    let entries = || ["", "refs", "snapshots/abc123"].map(|name| fs::read_dir(repository.join(name)).unwrap().count());
    let before = entries();
    assert_eq!(hub.open("owner/tiny").unwrap().tokenizer().unwrap().encode("ab").unwrap(), [6]);
    assert_eq!((entries(), server.lock().unwrap().requests.len()), (before, 0));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_cache_is_an_error_and_works_once_there_is_room() {
    let (hub, _server, cache) = serve_tiny();
    let partial = cached(&cache, "tiny.gguf.incomplete");
    std::os::unix::fs::symlink("/dev/full", &partial).unwrap();
    assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["tiny.gguf", "No space left", "make room"]);
    assert!(!cached(&cache, "tiny.gguf").exists());
    fs::remove_file(partial).unwrap();
    hub.open("owner/tiny").unwrap();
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
