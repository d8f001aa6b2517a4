//! Builds the stand-in driver, and gives each test a copy of its own.

use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use axletree_core::{Device, Registry};
use axletree_cuda::{CudaBackend, Vendor, tooling};

/// Skips the test if there is no C++ compiler, except in CI.
macro_rules! stand_in {
    ($($name:literal = $value:expr),*) => {{
        let Some(stand_in) = $crate::stand_in::StandIn::new() else { return eprintln!("skipped: g++ is not installed") };
        $(stand_in.set($name, $value);)*
        stand_in
    }};
}
pub(crate) use stand_in;

/// Whether prompts use the tensor-core kernels, and BLAS.
pub fn fast_paths(device: &Device) -> [bool; 2] {
    tooling::fast_paths(device.downcast().unwrap()).unwrap()
}

pub struct StandIn {
    library: libloading::Library,
    pub folder: tempfile::TempDir,
}

impl StandIn {
    pub fn new() -> Option<StandIn> {
        static BUILT: LazyLock<Option<PathBuf>> = LazyLock::new(build);
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::copy(BUILT.as_ref()?, folder.path().join("stand_in.so")).unwrap();
        // SAFETY: it is the library that was just built.
        let library = unsafe { libloading::Library::new(folder.path().join("stand_in.so")) }.unwrap();
        Some(StandIn { library, folder })
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("stand_in.so")
    }

    pub fn cache(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    pub fn backend(&self, vendor: Vendor, tuning: &str) -> CudaBackend {
        // SAFETY: the stand-in has the functions of all three libraries.
        unsafe { tooling::backend(vendor, [(); 3].map(|()| self.path()), self.cache(), tuning) }
    }

    pub fn registry(&self, vendor: Vendor, tuning: &str) -> Registry {
        Registry::new().virtual_devices(0).with(self.backend(vendor, tuning))
    }

    /// The first NVIDIA device.
    pub fn device(&self, tuning: &str) -> Device {
        self.registry(Vendor::Nvidia, tuning).device("CUDA0").unwrap()
    }

    pub fn set(&self, name: &str, value: i64) {
        // SAFETY: this is its type in driver.cpp.
        unsafe {
            let set = self.library.get::<unsafe extern "C" fn(*const c_char, i64)>("stand_in_set").unwrap();
            set(CString::new(name).unwrap().as_ptr(), value);
        }
    }

    pub fn get(&self, name: &str) -> i64 {
        // SAFETY: this is its type in driver.cpp.
        unsafe {
            let get = self.library.get::<unsafe extern "C" fn(*const c_char) -> i64>("stand_in_get").unwrap();
            get(CString::new(name).unwrap().as_ptr())
        }
    }

    /// How much a counter grows during `work`.
    pub fn count(&self, name: &str, work: impl FnOnce()) -> i64 {
        let before = self.get(name);
        work();
        self.get(name) - before
    }
}

fn build() -> Option<PathBuf> {
    if Command::new("g++").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "CI must install g++");
        return None;
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (own, kernels, out) =
        (root.join("tests/stand_in"), root.join("kernels"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand_in"));
    let modules = tooling::modules(true).into_iter().map(|(_, text)| text + "#undef FORMAT\n#undef BLOCK_LEN\n");
    let all_kernels = format!("#include \"platform.h\"\n{}", modules.collect::<String>());
    let mut flags =
        vec!["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"];
    // Unique symbols would be shared between the tests' copies.
    flags.extend(["-fcf-protection=none", "-fno-gnu-unique", "-march=native", "-shared"]);

    let mut files: Vec<_> = [&own, &kernels]
        .into_iter()
        .flat_map(|folder| folder.read_dir().unwrap())
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    let machine = Command::new("g++").args(["-march=native", "-Q", "--help=target"]).output().unwrap().stdout;
    (&all_kernels, &flags, machine, files.iter().map(|file| std::fs::read(file).unwrap()).collect::<Vec<_>>())
        .hash(&mut hasher);
    let library = out.join(format!("{:016x}.so", hasher.finish()));

    std::fs::create_dir_all(&out).unwrap();
    let lock = std::fs::File::create(out.join("lock")).unwrap();
    lock.lock().unwrap();
    if !library.exists() {
        std::fs::write(out.join("kernels.cpp"), all_kernels).unwrap();
        let mut command = Command::new("g++");
        command.args(flags).arg("-I").arg(&own).arg("-I").arg(&kernels).arg("-o").arg(out.join("unfinished.so"));
        command
            .args(["simt.cpp", "driver.cpp", "libraries.cpp"].map(|file| own.join(file)))
            .arg(out.join("kernels.cpp"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        std::fs::rename(out.join("unfinished.so"), &library).unwrap();
    }
    Some(library)
}
