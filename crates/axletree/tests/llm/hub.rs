//! Downloads, from a small hub of our own.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axletree::llm::{Hub, Placement};
use axletree::{Cancel, ErrorKind};
use serde_json::json;
use tempfile::TempDir;

use crate::support::checkpoint::Checkpoint;
use crate::support::gguf::{Gguf, array, number, text};
use crate::support::hub::{Fault, Hashes, Server};
use crate::support::{assert_error, logits, open, options, registry};

fn serve(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> (Hub, Arc<Mutex<Server>>, TempDir) {
    let ((address, server), cache) = (Server::start(files), TempDir::new().unwrap());
    (Hub::default().endpoint(address).cache(cache.path()).offline(false), server, cache)
}

fn serve_tiny() -> (Hub, Arc<Mutex<Server>>, TempDir) {
    serve([("tiny.gguf".to_owned(), Gguf::tiny().bytes())])
}

fn starts(server: &Mutex<Server>) -> Vec<usize> {
    server.lock().unwrap().downloads.iter().map(|(_, start)| *start).collect()
}

#[track_caller]
fn assert_nothing_kept(cache: &TempDir) {
    assert_eq!(fs::read_dir(cached(cache, "")).unwrap().count(), 0);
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
    let requests = server.lock().unwrap().requests;
    for name in ["owner/tiny:Q4_K_M", "owner/tiny", "hf.co/owner/tiny:Q4_K_M", "https://huggingface.co/owner/tiny"] {
        hub.open(name).unwrap();
    }
    assert_eq!(server.lock().unwrap().requests, requests, "a cached model needs no network");

    assert_error(hub.open("owner/tiny:Q2_K"), ErrorKind::NotFound, &["Q2_K", "tiny-Q8_0.gguf"]);
    assert_error(hub.open("owner/other"), ErrorKind::NotFound, &["owner/other", "no such file", "404"]);
}

#[test]
fn a_transfer_that_goes_wrong_is_resumed_or_restarted() {
    use Fault::*;
    let cases: [(&[Fault], &[usize]); 6] = [
        (&[Break(100_000)], &[0, 100_000]),
        (&[Break(100_000), IgnoreRange], &[0, 100_000]),
        (&[Break(100_000), Shift(16)], &[0, 100_000, 0]),
        (&[Break(100_000), EndEarly(50)], &[0, 100_000, 100_050]),
        (&[Status(429), Status(503), Break(9), Status(500)], &[0, 0, 0, 9, 9]),
        (&[Break(9), Status(416)], &[0, 9, 0]),
    ];
    for (faults, expected) in cases {
        let (hub, server, cache) = serve_tiny();
        // No hash stands behind the checks of the range.
        server.lock().unwrap().hashes = Hashes::Nowhere;
        server.lock().unwrap().faults.extend(faults);
        hub.open("owner/tiny").unwrap();
        assert_eq!(starts(&server), expected, "{faults:?}");
        assert_eq!(fs::read(cached(&cache, "tiny.gguf")).unwrap(), Gguf::tiny().bytes());
    }
}

#[test]
fn nothing_that_fails_a_check_is_kept() {
    let cases = [
        (Hashes::InListing, Fault::FlipLastByte, "SHA-256"),
        (Hashes::InRedirect, Fault::FlipLastByte, "SHA-256"),
        (Hashes::Nowhere, Fault::Html, "HTML page"),
        (Hashes::Nowhere, Fault::Status(502), "status 502"),
        (Hashes::Nowhere, Fault::Status(429), "limiting requests"),
    ];
    for (hashes, fault, cause) in cases {
        let (hub, server, cache) = serve_tiny();
        server.lock().unwrap().hashes = hashes;
        server.lock().unwrap().faults.extend([fault; 6]);
        assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["tiny.gguf", cause]);
        assert_nothing_kept(&cache);
        server.lock().unwrap().faults.clear();
        hub.open("owner/tiny").unwrap();
    }
    for (fault, cause) in [(Fault::Html, "HTML page"), (Fault::OmitLength, "no length")] {
        let (hub, server, cache) = serve(Checkpoint::tiny().files());
        server.lock().unwrap().lasting_fault = Some(fault);
        assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["config.json", cause]);
        assert_nothing_kept(&cache);
    }
}

#[test]
fn cancelling_ends_every_wait_and_leaves_what_can_be_resumed() {
    let soon = || {
        let start = Instant::now();
        Cancel::when(move || start.elapsed() > Duration::from_millis(100))
    };
    let (hub, server, cache) = serve_tiny();
    let other_download = File::create(cached(&cache, "tiny.gguf.incomplete")).unwrap();
    other_download.lock().unwrap();
    let hub = hub.cancel(soon());
    assert_error(hub.open("owner/tiny"), ErrorKind::Cancelled, &[]);
    drop(other_download);

    server.lock().unwrap().faults.extend([Fault::Break(1000), Fault::Stall]);
    let watched = server.clone();
    let hub = hub.cancel(Cancel::when(move || starts(&watched).len() == 2));
    assert_error(hub.open("owner/tiny"), ErrorKind::Cancelled, &[]);
    assert!(!cached(&cache, "tiny.gguf").exists());
    hub.cancel(Cancel::new()).open("owner/tiny").unwrap();
    assert_eq!(starts(&server), [0, 1000, 1000]);
}

#[test]
fn a_wrong_leftover_is_replaced_once_by_racing_downloads() {
    for (len, expected) in [(1 << 20, &[0][..]), (500, &[500, 0])] {
        for hashes in [Hashes::InListing, Hashes::Nowhere] {
            let (hub, server, cache) = serve_tiny();
            server.lock().unwrap().hashes = hashes;
            fs::write(cached(&cache, "tiny.gguf.incomplete"), vec![7; len]).unwrap();
            std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| hub.open("owner/tiny").unwrap()))));
            assert_eq!(fs::read(cached(&cache, "tiny.gguf")).unwrap(), Gguf::tiny().bytes());
            assert_eq!(starts(&server), expected);
        }
    }
}

#[test]
fn a_checkpoint_is_usable_only_once_all_of_it_has_come() {
    let mut files = Checkpoint { shards: 2, ..Checkpoint::tiny() }
        .with("special_tokens_map.json", "eos_token", json!("<stop>"))
        .files();
    files.extend(["pytorch_model.bin", "model.fp32.safetensors"].map(|name| (name.into(), Vec::new())));
    let (hub, _server, cache) = serve(files);
    hub.inspect("owner/tiny").unwrap();
    let hub = hub.offline(true);
    assert_error(hub.open("owner/tiny"), ErrorKind::NotFound, &["cache"]);
    let file = hub.offline(false).open("owner/tiny").unwrap();
    assert!(file.tokenizer().unwrap().is_stop(3) && file.tokenizer().unwrap().encode("ab").unwrap() == [6]);
    assert!(!cached(&cache, "pytorch_model.bin").exists() && !cached(&cache, "model.fp32.safetensors").exists());
}

#[test]
fn no_weights_are_fetched_for_a_plan_or_for_a_model_that_cannot_run() {
    let long_header = Gguf::tiny().with("padding", array(vec![number(0); 50_000]));
    let (hub, server, _cache) = serve([("tiny.gguf".to_owned(), long_header.bytes())]);
    let placement = Placement::new(&registry(&[]), &hub.inspect("owner/tiny").unwrap(), &options()).unwrap();
    assert_error(placement.load(), ErrorKind::NotFound, &["only the header"]);
    let hub = hub.screen(|_| Err(axletree::Error::new(ErrorKind::Unsupported, "not this one")));
    assert_error(hub.open("owner/tiny"), ErrorKind::Unsupported, &["not this one"]);
    assert!(starts(&server).is_empty());

    let mut shards = Gguf::tiny().shards(2);
    shards[1].1.tensors.values_mut().for_each(|tensor| tensor.type_id = 31);
    let gguf = |models: Vec<(String, Gguf)>| models.into_iter().map(|(name, model)| (name, model.bytes())).collect();
    let cases = [
        (gguf(vec![("tiny.gguf".into(), Gguf::tiny().with("general.architecture", text("mamba")))]), "mamba", 0),
        (gguf(shards), "Q4_0_4_4", 0),
        (Checkpoint::tiny().with("config.json", "model_type", json!("mamba")).files(), "mamba", 1),
    ];
    for (files, cause, downloads) in cases {
        let (hub, server, _cache) = serve(files);
        assert_error(hub.open("owner/tiny"), ErrorKind::Unsupported, &[cause]);
        assert_eq!(starts(&server).len(), downloads);
    }
}

#[test]
fn a_model_larger_than_the_disk_is_not_started() {
    let (hub, server, _cache) = serve_tiny();
    server.lock().unwrap().claimed_size = Some(1 << 60);
    assert_error(hub.open("owner/tiny"), ErrorKind::Io, &["needs 1152921504606846976 bytes", "HF_HUB_CACHE"]);
    assert!(starts(&server).is_empty());
}

#[test]
fn a_download_stays_cached_when_another_comes_from_a_newer_commit() {
    let (hub, server, _cache) =
        serve(["old/#1 Q4_0.gguf", "Q8_0.gguf"].map(|name| (name.into(), Gguf::tiny().bytes())));
    hub.open("owner/tiny:Q4_0").unwrap();
    server.lock().unwrap().commit = "def456".into();
    hub.open("owner/tiny:Q8_0").unwrap();
    let hub = hub.offline(true);
    for name in
        ["owner/tiny:Q4_0", "owner/tiny:Q8_0", "owner/tiny@abc123", "hf.co/owner/tiny/blob/main/old/%231%20Q4_0.gguf"]
    {
        hub.open(name).unwrap();
    }
}

#[test]
fn a_revision_is_kept_apart_and_a_refresh_fetches_only_what_changed() {
    let version = |len| Gguf::tiny().with("llama.context_length", number(len)).bytes();
    let (hub, server, cache) = serve([("tiny.gguf".to_owned(), version(1))]);
    let publish = |revision: &str, commit: &str, len| {
        let mut server = server.lock().unwrap();
        (server.revision, server.commit) = (revision.into(), commit.into());
        server.files.insert("tiny.gguf".into(), version(len));
    };
    let seen = |hub: &Hub, name| hub.open(name).unwrap().trained_context_len();
    publish("refs/pr/1", "c1", 1);
    assert_eq!(seen(&hub, "https://huggingface.co/owner/tiny/resolve/refs%2Fpr%2F1/tiny.gguf?download=true"), 1);
    assert_error(hub.open("owner/tiny@v9"), ErrorKind::NotFound, &["no branch", "v9"]);
    publish("main", "abc123", 2);
    assert_eq!([seen(&hub, "owner/tiny"), seen(&hub, "owner/tiny@refs/pr/1")], [2, 1]);

    fs::write(cached(&cache, "tiny.gguf"), "<html>").unwrap();
    assert_error(hub.open("owner/tiny"), ErrorKind::InvalidModel, &["HTML", "--refresh"]);
    let hub = hub.refresh(true);
    assert_eq!((seen(&hub, "owner/tiny"), starts(&server).len()), (2, 3));
    publish("main", "c3", 2);
    assert_eq!((seen(&hub, "owner/tiny"), starts(&server).len()), (2, 3));
    publish("main", "c4", 4);
    let hub = hub.refresh(false);
    assert_eq!(seen(&hub, "owner/tiny"), 2);
    let hub = hub.refresh(true);
    assert_eq!([seen(&hub, "owner/tiny"), seen(&hub.refresh(false), "owner/tiny")], [4, 4]);
}

#[test]
fn a_gated_model_needs_its_token() {
    let ((address, server), cache) =
        (Server::start([("tiny.gguf".into(), Gguf::tiny().bytes())]), TempDir::new().unwrap());
    server.lock().unwrap().token = Some("made-up");
    let open = |hub: Hub| hub.endpoint(&address).cache(cache.path()).open("owner/tiny");
    assert_error(open(Hub::default()), ErrorKind::NotFound, &["401", "HF_TOKEN"]);
    server.lock().unwrap().lasting_fault = Some(Fault::Status(403));
    assert_error(open(Hub::default().token("made-up")), ErrorKind::NotFound, &["403", "gated", "accept its terms"]);
    server.lock().unwrap().lasting_fault = None;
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
    assert_eq!((entries(), server.lock().unwrap().requests), (before, 0));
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

    let (hub, _server, cache) = serve_tiny();
    fs::write(cache.path().join("file"), "").unwrap();
    let message = hub.cache(cache.path().join("file")).open("owner/tiny").unwrap_err().to_string();
    assert!(message.contains("HF_HUB_CACHE"), "{message}");
}
