//! Real libraries, good and bad, through the loader.

#![cfg(target_os = "linux")]

mod support;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use axletree_conformance::Suite;
use axletree_core::{DType, Error, ErrorKind, Layout, Registry, Result};
use axletree_plugin::{Fate, Plugins};

use support::Shelf;

fn load(shelf: &Shelf) -> Plugins {
    let mut plugins = Plugins::new();
    plugins.load_folder(shelf.path()).unwrap();
    plugins
}

fn device_names(plugins: &Plugins) -> Vec<String> {
    plugins.register(Registry::new()).devices().iter().map(|device| device.name().into()).collect()
}

#[track_caller]
fn assert_fate(plugins: &Plugins, file: &str, score: Option<u32>, fate: Fate, detail: &str) {
    let candidate = plugins.candidates().find(|candidate| candidate.path.ends_with(file)).expect(file);
    assert!((candidate.score, candidate.fate) == (score, fate) && candidate.detail.contains(detail), "{candidate}");
}

#[test]
fn the_highest_score_wins_and_the_others_are_never_started() {
    let shelf = Shelf::new();
    shelf.plugin("libaxletree-acme.so", &["-DON_INIT=abort()"]);
    shelf.plugin("libaxletree-acme-a.so", &["-DSCORE=3", "-DON_INIT=abort()"]);
    shelf.plugin("libaxletree-acme-b.so", &["-DSCORE=9"]);
    shelf.plugin("libaxletree-acme-c.so", &["-DSCORE=9", "-DON_INIT=abort()"]);
    shelf.plugin("libaxletree-acme-d.so", &["-DSCORE=0", "-DON_INIT=abort()"]);
    let plugins = load(&shelf);
    assert_fate(&plugins, "libaxletree-acme-b.so", Some(9), Fate::Loaded, "Acme");
    for (file, score) in [("acme.so", None), ("acme-a.so", Some(3)), ("acme-c.so", Some(9))] {
        assert_fate(&plugins, &format!("libaxletree-{file}"), score, Fate::Superseded, "acme-b.so is used");
    }
    assert_fate(&plugins, "libaxletree-acme-d.so", Some(0), Fate::Unsupported, "cannot run on this machine");
    let skipped = plugins.register(Registry::new()).skipped();
    assert_eq!(skipped.iter().map(|skip| &skip.reason).collect::<Vec<_>>(), ["the second card has no power"]);
}

#[test]
fn an_unsupported_build_is_reported_if_it_is_alone_and_is_an_error_if_forced() {
    let shelf = Shelf::new();
    let library = shelf.plugin("libaxletree-acme-wide.so", &["-DSCORE=0", "-DON_INIT=abort()"]);
    let mut plugins = load(&shelf);
    assert!(plugins.register(Registry::new()).skipped()[0].reason.contains("cannot run on this machine"));
    let error = plugins.load_file(&library).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("acme-wide.so"), "{error}");
}

#[test]
fn another_major_version_is_refused_with_both_named_and_the_next_build_is_used() {
    let shelf = Shelf::new();
    // Nothing after the version may be trusted, not even the function that would release it.
    shelf.logging_plugin("libaxletree-acme-next.so", &["-DSCORE=2", "-DMAJOR=2", "-DMINOR=5"]);
    shelf.plugin("libaxletree-acme-now.so", &["-DSCORE=1"]);
    let plugins = load(&shelf);
    assert_fate(&plugins, "libaxletree-acme-next.so", Some(2), Fate::Failed, "has ABI 2.5, but Axletree has 1.");
    assert_fate(&plugins, "libaxletree-acme-now.so", Some(1), Fate::Loaded, "Acme");
    assert_eq!(shelf.log(), "load init");
}

#[test]
fn other_minor_versions_work_with_shorter_and_longer_tables() -> Result<()> {
    for flags in [["-DMINOR=0", "-DSHORT"], ["-DMINOR=7", "-DON_INIT=table.backend.size = sizeof table"]] {
        let shelf = Shelf::new();
        shelf.plugin("libaxletree-acme.so", &flags);
        let device = load(&shelf).register(Registry::new()).best()?;
        assert_eq!((device.free_memory()?, device.pinned_buffer_type()), (None, None));
        for group in ["buffer/", "stream/"] {
            let report = Suite::new().filter(group).run(&device);
            assert!(report.is_ok() && report.passed() >= 2, "{report}");
        }
    }
    Ok(())
}

#[test]
fn no_bad_file_stops_the_others_and_each_cause_is_named() {
    let shelf = Shelf::new();
    shelf.orphan("libaxletree-a.so");
    fs::write(shelf.path().join("libaxletree-b.so"), "<html>".repeat(50)).unwrap();
    fs::create_dir(shelf.path().join("libaxletree-c.so")).unwrap();
    std::os::unix::fs::symlink("gone.so", shelf.path().join("libaxletree-d.so")).unwrap();
    shelf.plugin("libaxletree-e.so", &["-DON_INIT=strcpy(error->text, \"the driver is too old\"); return NULL"]);
    shelf.plugin("libaxletree-f.so", &["-DON_INIT=streams.size = 0"]);
    shelf.plugin("libaxletree-g.so", &["-DON_INIT=void acme_start(void); acme_start()"]);
    shelf.plugin("libggml-blas.so", &["-Daxletree_backend_init=other"]);
    shelf.plugin("libaxletree-z.so", &[]);
    let plugins = load(&shelf);
    let causes = [
        ("libaxletree-a.so", "libvendor.so"),
        ("libaxletree-b.so", "invalid ELF header"),
        ("libaxletree-c.so", "not a file"),
        ("libaxletree-d.so", "No such file"),
        ("libaxletree-e.so", "the driver is too old"),
        ("libaxletree-f.so", "lacks AxletreeStreamTable.run"),
        ("libaxletree-g.so", "undefined symbol: acme_start"),
        ("libggml-blas.so", "no axletree_backend_init"),
    ];
    let skipped = plugins.register(Registry::new()).skipped();
    for (file, cause) in causes {
        assert_fate(&plugins, file, None, Fate::Failed, cause);
        assert!(skipped.iter().any(|skip| skip.name.ends_with(file) && skip.reason.contains(cause)), "{file}");
    }
    assert_eq!(device_names(&plugins), ["Acme0"]);
    assert_eq!(Plugins::new().load_folder(shelf.path().join("absent")).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn what_is_not_for_us_or_fails_the_screen_is_never_opened() {
    let shelf = Shelf::new();
    let own = shelf.plugin("libggml-axletree.so", &["-DON_LOAD=abort()"]);
    for name in ["libggml-htp-v73.so", "libggml-base.so", "libother.so", "libaxletree-acme.so"] {
        fs::copy(&own, shelf.path().join(name)).unwrap();
    }
    let mut plugins = Plugins::new().screen(|_| Err(Error::new(ErrorKind::Backend, "it is not signed")));
    plugins.load_folder(shelf.path()).unwrap();
    assert_eq!(plugins.candidates().count(), 3);
    assert_fate(&plugins, "libggml-axletree.so", None, Fate::Ignored, "plugin for llama.cpp");
    assert_fate(&plugins, "libggml-htp-v73.so", None, Fate::Ignored, "no backend of this name");
    assert_fate(&plugins, "libaxletree-acme.so", None, Fate::Failed, "it is not signed");

    let link = shelf.path().join("link.so");
    std::os::unix::fs::symlink(own, &link).unwrap();
    assert!(Plugins::new().load_file(link).unwrap_err().to_string().contains("plugin for llama.cpp"));
}

#[test]
fn a_backend_is_loaded_once_whatever_its_files_are_called() -> Result<()> {
    let shelf = Shelf::new();
    let library = shelf.logging_plugin("libaxletree-acme.so", &[]);
    std::os::unix::fs::symlink(&library, shelf.path().join("libaxletree-link.so")).unwrap();
    shelf.plugin("libaxletree-copy.so", &[]);
    let mut plugins = load(&shelf);
    plugins.load_folder(shelf.path())?;
    plugins.load_file(&library)?;
    assert_fate(&plugins, "libaxletree-copy.so", None, Fate::Superseded, "acme.so is used");
    assert_eq!((device_names(&plugins), shelf.log()), (vec!["Acme0".into()], "load init".into()));
    Ok(())
}

#[test]
fn one_card_through_two_plugins_is_one_device() {
    let shelf = Shelf::new();
    shelf.plugin("libaxletree-a.so", &["-DNAME=\"A\"", "-DID=\"0000:0A:00.0\""]);
    shelf.plugin("libaxletree-b.so", &["-DNAME=\"B\"", "-DID=\"0000:0a:00.0\""]);
    let registry = load(&shelf).register(Registry::new());
    assert_eq!((registry.devices().len(), registry.ranked()), (2, vec![registry.device("A0").unwrap()]));
}

#[test]
fn a_library_is_closed_only_when_nothing_uses_it_and_can_be_loaded_again() -> Result<()> {
    let shelf = Shelf::new();
    let (library, mut plugins) = (shelf.logging_plugin("acme.so", &[]), Plugins::new());
    plugins.load_file(&library)?;
    let tensor = plugins.register(Registry::new()).best()?.buffer_type().tensor(Layout::new(DType::F32, &[1])?)?;
    assert!(plugins.unload(&library) && !plugins.unload(&library));
    assert_fate(&plugins, "acme.so", None, Fate::Unloaded, "Acme");
    assert!(device_names(&plugins).is_empty());

    tensor.write(&[7f32])?;
    assert_eq!((tensor.to_vec::<f32>()?, shelf.log()), (vec![7.0], "load init allocate".into()));
    drop(tensor);
    assert_eq!(shelf.log(), "load init allocate release unload");
    plugins.load_file(&library)?;
    assert_eq!(device_names(&plugins), ["Acme0"]);
    Ok(())
}

#[test]
fn a_library_that_asks_to_stay_loaded_does() {
    let shelf = Shelf::new();
    shelf.logging_plugin("libaxletree-acme.so", &["-DON_INIT=table.backend.keep_loaded = true"]);
    drop(load(&shelf));
    assert_eq!(shelf.log(), "load init release");
}

#[test]
fn a_path_may_hold_any_bytes() -> Result<()> {
    let shelf = Shelf::new();
    let library = shelf.plugin(OsStr::from_bytes(b"caf\xe9 \n'/libaxletree-\xff.so"), &[]);
    let mut plugins = Plugins::new();
    plugins.load_folder(library.parent().unwrap())?;
    assert_eq!((&plugins.candidates().next().unwrap().path, device_names(&plugins)), (&library, vec!["Acme0".into()]));
    assert!(plugins.load_file("a\0b.so").is_err() && plugins.load_file("").is_err());
    Ok(())
}
