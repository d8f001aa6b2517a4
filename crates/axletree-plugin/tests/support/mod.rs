//! Builds plugins with the system's C compiler.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A folder of plugins.
pub struct Shelf(TempDir);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

impl Shelf {
    pub fn new() -> Shelf {
        Shelf(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn compile(&self, source: &Path, name: impl AsRef<Path>, flags: &[impl AsRef<OsStr>]) -> PathBuf {
        let library = self.path().join(name);
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-I"]).arg(repository().join("crates/axletree-abi/include"));
        let output = cc.arg(source).arg("-o").arg(&library).args(flags).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        library
    }

    /// `fixture.c` lists the flags.
    pub fn plugin(&self, name: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
        self.compile(&repository().join("crates/axletree-plugin/tests/support/fixture.c"), name, flags)
    }

    /// A plugin whose doings [`Shelf::log`] lists.
    pub fn logging_plugin(&self, name: &str, flags: &[&str]) -> PathBuf {
        self.plugin(name, &[flags, &[&format!("-DLOG={:?}", self.path().join("log"))]].concat())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path().join("log")).unwrap_or_default().trim().into()
    }

    /// A plugin that needs `libvendor.so`, which is gone.
    pub fn orphan(&self, name: &str) -> PathBuf {
        let dependency = self.plugin("libvendor.so", &[]);
        let library = self.plugin(name, &["-Wl,--no-as-needed", &format!("-L{}", self.path().display()), "-lvendor"]);
        fs::remove_file(dependency).unwrap();
        library
    }
}
